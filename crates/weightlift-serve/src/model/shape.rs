//! Works out a model's task and the size of its KV cache, from its config or its GGUF header.

use std::path::Path;

use serde_json::Value;
use weightlift::Checkpoint;
use weightlift::internal::parse_config;

use super::task;
use crate::engines::{Args, Engine, Launch, Shape, Task};

/// No real model comes near this number of tokens, or of bytes for a token. It keeps a wrong config from overflowing.
const MAX_PLAUSIBLE: u64 = 1 << 28;
const DEFAULT_CONTEXT_LENGTH: u64 = 4096;

/// Returns null for a file that is absent or damaged, and leaves it to the engine to report that.
pub(super) fn read_json(path: &Path) -> Value {
    parse_config(&std::fs::read(path).unwrap_or_default()).unwrap_or_default()
}

/// Warns of a config.json that is not JSON. That is no error, since an engine may be given its config in another way.
pub(super) fn config_warning(config_folder: &Path) -> Option<String> {
    let error = parse_config(&std::fs::read(config_folder.join("config.json")).ok()?).err()?;
    let effect = "so the memory estimate has no KV cache, and the engine will probably refuse it";
    Some(format!("the model's config.json is not valid JSON ({error}), {effect}"))
}

/// A count in a config, which Python may have written as a float.
fn whole_number(value: &Value) -> Option<u64> {
    value.as_u64().or(value.as_f64().filter(|number| *number >= 1.0).map(|number| number as u64))
}

pub(super) fn read_shape(
    checkpoint: &Checkpoint,
    config_folder: &Path,
    engine: Engine,
    launch: &Launch,
    weight_bytes: u64,
) -> Shape {
    let config = read_json(&config_folder.join("config.json"));
    let text_config = config.get("text_config").filter(|inner| inner.is_object()).unwrap_or(&config);
    let gguf_architecture = match checkpoint.metadata().get("general.architecture") {
        Some(weightlift::Value::Text(name)) => Some(name),
        _ => None,
    };
    // Each figure has one key in a GGUF header, and any of several in a config.
    let number = |gguf_key: &str, config_keys: &[&str]| match gguf_architecture {
        Some(architecture) => match checkpoint.metadata().get(&format!("{architecture}.{gguf_key}")) {
            Some(weightlift::Value::Int(number)) => u64::try_from(*number).ok(),
            _ => None,
        },
        None => config_keys.iter().find_map(|key| whole_number(&text_config[key])),
    };
    let heads = number("attention.head_count", &["num_attention_heads", "n_head", "n_heads"]);
    let kv_heads = number("attention.head_count_kv", &["num_key_value_heads"]).or(heads);
    let hidden_size = number("embedding_length", &["hidden_size", "n_embd", "d_model", "dim"]);
    let head_size = number("attention.key_length", &["head_dim"]).or_else(|| hidden_size?.checked_div(heads?));
    let elements_per_layer = match number("attention.kv_lora_rank", &["kv_lora_rank"]) {
        // Latent attention keeps one compressed vector for a token. Other kinds keep a key and a value for each head.
        Some(latent) => latent.checked_add(number("rope.dimension_count", &["qk_rope_head_dim"]).unwrap_or(0)),
        None => product([Some(2), kv_heads, head_size]),
    };
    let layers = number("block_count", &["num_hidden_layers", "n_layer", "n_layers"]);
    let bytes_per_element = Some(2);

    let args = Args(&launch.args);
    let flags = engine.driver().flags();
    let task = match gguf_architecture {
        _ if args.has(flags.reranking) => Task::Reranking,
        _ if args.has(flags.embeddings) => Task::Embedding,
        Some(_) => task::from_pooling_type(number("pooling_type", &[])),
        None => task::from_configs(|name| read_json(&config_folder.join(name))),
    };
    let context_length = args
        .number(flags.context_length)
        .or_else(|| number("context_length", &["max_position_embeddings", "n_positions"]));
    Shape {
        weight_bytes,
        task,
        has_vocabulary: text_config.get("vocab_size").is_some(),
        hidden_size: hidden_size.unwrap_or(0).min(MAX_PLAUSIBLE),
        kv_bytes_per_token: product([bytes_per_element, layers, elements_per_layer]).unwrap_or(0).min(MAX_PLAUSIBLE),
        context_length: context_length.unwrap_or(DEFAULT_CONTEXT_LENGTH).min(MAX_PLAUSIBLE),
    }
}

/// Returns `None` if a factor is unknown or the product overflows.
fn product(factors: [Option<u64>; 3]) -> Option<u64> {
    factors.into_iter().try_fold(1u64, |product, factor| product.checked_mul(factor?))
}
