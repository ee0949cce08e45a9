//! Checks the options of a graph's node against the fields that OVMS's .proto files declare.

use FieldType::*;
use serde_json::{Map, Value as Json};
use weightlift::Result;

use super::pbtxt::{Field, FieldValue, QUOTE_JSON_HINT};
use crate::config::Document;
use crate::failure::nearest;

pub(super) type OptionValues = Map<String, Json>;
/// Each type, with the names of the fields that have it, divided by spaces. A name that ends in `!` is required.
pub(super) type Schema = &'static [(FieldType, &'static str)];

pub(super) enum FieldType {
    Text,
    /// Text that holds a JSON object.
    Object,
    Count,
    Fraction,
    Boolean,
    /// An enum with these members, divided by spaces.
    OneOf(&'static str),
    Message(Schema),
}

pub(super) const LLM: Schema = &[
    (Text, "models_path! device tool_parser reasoning_parser draft_models_path draft_device"),
    (Object, "plugin_config"),
    (Count, "cache_size max_num_batched_tokens max_num_seqs best_of_limit max_tokens_limit block_size"),
    (Count, "draft_cache_size draft_max_num_batched_tokens draft_max_num_seqs draft_block_size"),
    (Count, "cache_interval_multiplier"),
    (Boolean, "dynamic_split_fuse enable_prefix_caching enable_tool_guided_generation"),
    (Boolean, "draft_dynamic_split_fuse draft_eagle3_mode"),
    (OneOf("AUTO LM LM_CB VLM VLM_CB OMNI"), "pipeline_type"),
    (OneOf("MINJA JINJA"), "chat_template_mode"),
    (Message(EVICTION), "cache_eviction_config"),
    (Message(SPARSE), "sparse_attention_config"),
];
const EVICTION: Schema = &[
    (Count, "start_size! recent_size! max_cache_size! snapkv_window_size"),
    (OneOf("SUM NORM_SUM"), "aggregation_mode"),
    (Boolean, "apply_rotation"),
    (
        Message(&[(Count, "budget rng_seed"), (OneOf("RANDOM ZEROS ONES MEAN ALTERNATING"), "anchor_point_mode")]),
        "kv_crush_config",
    ),
];
const SPARSE: Schema = &[
    (OneOf("TRISHAPE XATTENTION"), "mode"),
    (Count, "num_last_dense_tokens_in_prefill num_retained_start_tokens_in_cache num_retained_recent_tokens_in_cache"),
    (Count, "xattention_block_size xattention_stride"),
    (Fraction, "xattention_threshold"),
];
pub(super) const EMBEDDINGS: Schema = &[
    (Text, "models_path! target_device"),
    (Object, "plugin_config"),
    (Boolean, "normalize_embeddings truncate"),
    (OneOf("CLS LAST MEAN"), "pooling"),
];
pub(super) const RERANK: Schema = &[
    (Text, "models_path! target_device"),
    (Object, "plugin_config"),
    (Count, "max_allowed_chunks max_position_embeddings"),
];
pub(super) const SESSION: Schema = &[(Text, "servable_name servable_version service_url server_config")];
pub(super) const SESSION_EMBEDDINGS: Schema = &[(Boolean, "normalize_embeddings")];
pub(super) const SESSION_RERANK: Schema = &[(Count, "max_allowed_chunks max_position_embeddings")];

/// Checks the fields of `message` against `schema`, and converts them to JSON. Empty text counts as not given.
pub(super) fn read(document: Document<'_>, message: &Field, schema: Schema) -> Result<OptionValues> {
    let all = || schema.iter().flat_map(|(kind, names)| names.split(' ').map(move |name| (name, kind)));
    let known = || all().map(|(name, kind)| (name.trim_end_matches('!'), kind));
    let mut options = OptionValues::new();
    for field in message.fields() {
        let Some((name, kind)) = known().find(|(name, _)| field.name.eq_ignore_ascii_case(name)) else {
            let names = || known().map(|(name, _)| name);
            let hint = match nearest(&field.name, names()) {
                Some(near) => format!("did you mean `{near}`?"),
                None => format!("the fields are {}", names().collect::<Vec<_>>().join(", ")),
            };
            return Err(document.error(field.name_offset, format!("unknown field `{}`", field.name), hint));
        };
        let value = match (name, field.scalar()) {
            ("models_path", Some("")) => ".".into(),
            (_, Some("")) => continue,
            _ => typed_value(document, field, kind)?,
        };
        if options.insert(name.into(), value).is_some() {
            return Err(document.error(field.name_offset, format!("`{name}` is given twice"), "give it once"));
        }
    }
    match all().filter_map(|(name, _)| name.strip_suffix('!')).find(|name| !options.contains_key(*name)) {
        Some(name) => Err(document.error(message.value_offset, format!("`{name}` is missing"), "add it here")),
        None => Ok(options),
    }
}

fn typed_value(document: Document<'_>, field: &Field, kind: &FieldType) -> Result<Json> {
    let word = field.scalar();
    let upper = word.map(str::to_ascii_uppercase);
    let (value, expected, hint): (Option<Json>, _, String) = match kind {
        Text => (word.map(Json::from), "text", "write it in quotes".into()),
        Object => {
            let parsed = word.map(serde_json::from_str::<OptionValues>).transpose().map_err(|error| {
                document.error(
                    field.value_offset,
                    format!("`{}` holds no JSON object: {error}", field.name),
                    QUOTE_JSON_HINT,
                )
            })?;
            (parsed.map(Json::Object), "text that holds JSON", QUOTE_JSON_HINT.into())
        }
        Count => {
            (word.and_then(|word| word.parse::<u64>().ok()).map(Json::from), "a whole number", "write digits".into())
        }
        Fraction => {
            let number = word.and_then(|word| word.trim_end_matches('f').parse::<f64>().ok());
            (number.filter(|number| number.is_finite()).map(Json::from), "a number", "write it like 0.8".into())
        }
        Boolean => {
            let is = |words: [&str; 3]| upper.as_deref().is_some_and(|word| words.contains(&word));
            let on = is(["TRUE", "T", "1"]);
            let off = is(["FALSE", "F", "0"]);
            ((on || off).then_some(on.into()), "a switch", "write true or false".into())
        }
        OneOf(members) => {
            let found = upper.filter(|word| members.split(' ').any(|member| member == word));
            (found.map(Json::from), "one of its choices", format!("write one of {}", members.replace(' ', ", ")))
        }
        Message(schema) => {
            let inner = matches!(field.value, FieldValue::Message(_)).then(|| read(document, field, schema));
            (inner.transpose()?.map(Json::Object), "a message", "write its fields between { and }".into())
        }
    };
    value.ok_or_else(|| document.error(field.value_offset, format!("`{}` must be {expected}", field.name), hint))
}
