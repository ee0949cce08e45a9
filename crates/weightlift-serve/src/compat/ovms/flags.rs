//! OVMS's command line, and the graph that it describes for a model that has no graph.pbtxt.

use std::fmt::Write;
use std::path::PathBuf;

use clap::Args;
use clap::builder::BoolishValueParser;
use serde_json::{Map, Value};
use weightlift::internal::parse_switch;
use weightlift::{Error, ErrorCode, Result};

use super::calculator::{EMBEDDINGS, LLM, RERANK};
use crate::log::Level;
use crate::spec::name_problem;

/// The flags of `weightlift ovms`.
#[derive(Args)]
#[command(rename_all = "snake_case", args_override_self = true, version)]
pub struct OvmsFlags {
    /// OVMS's config.json, which lists the models
    #[arg(long, value_name = "FILE", conflicts_with_all = ["source_model", "GraphFlags"])]
    pub(super) config_path: Option<PathBuf>,
    /// The name of the one model to serve
    #[arg(long)]
    pub(super) model_name: Option<String>,
    /// Its folder
    #[arg(long, value_name = "DIR", conflicts_with = "source_model")]
    pub(super) model_path: Option<String>,
    /// A Hub model to download into the repository, and then serve
    #[arg(long, value_name = "ORG/NAME")]
    pub(super) source_model: Option<String>,
    /// Where downloads go [default: $OVMS_MODEL_REPOSITORY_PATH]
    #[arg(long, value_name = "DIR")]
    pub(super) model_repository_path: Option<PathBuf>,
    /// The GGUF file to download; the first part, if it is split
    #[arg(long, value_name = "FILE", requires = "source_model")]
    pub(super) gguf_filename: Option<String>,
    /// Download again what is in the repository already
    #[arg(long, num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(super) overwrite_models: bool,
    /// Download and write the graph, and serve nothing
    #[arg(long, requires = "source_model", num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(super) pull: bool,
    /// Print the names of the models in the repository, and serve nothing
    #[arg(long, num_args = 0..=1, default_value = "false", default_missing_value = "true", group = "action")]
    #[arg(action = clap::ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(super) list_models: bool,
    /// Write the graph of --model_path from the flags, and serve nothing
    #[arg(long, num_args = 0..=1, default_value = "false", default_missing_value = "true", group = "action")]
    #[arg(action = clap::ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(super) configure: bool,
    /// Add --model_name to the config, which may be given here, and serve nothing
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "true", group = "action")]
    pub(super) add_to_config: Option<String>,
    /// Remove --model_name from the config, which may be given here, and serve nothing
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "true", group = "action")]
    pub(super) remove_from_config: Option<String>,
    /// The HTTP port
    #[arg(long, value_name = "PORT", default_value_t = 0, hide_default_value = true)]
    pub(super) rest_port: u16,
    /// The addresses to listen on, with commas between them
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0")]
    pub(super) rest_bind_address: String,
    /// How often the config and the graphs are read again; 0 is never
    #[arg(long, value_name = "SECONDS", default_value_t = 1)]
    pub(super) file_system_poll_wait_seconds: u32,
    /// A file whose first line is the API key [default: the key in $API_KEY, or none]
    #[arg(long, value_name = "FILE")]
    pub(super) api_key_file: Option<PathBuf>,
    /// Where OpenVINO keeps compiled models
    #[arg(long, value_name = "DIR")]
    pub(super) cache_dir: Option<PathBuf>,
    /// Serve /metrics
    #[arg(long, num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(super) metrics_enable: bool,
    /// TRACE, DEBUG, INFO, WARNING or ERROR
    #[arg(long, value_name = "LEVEL", default_value = "INFO")]
    log_level: String,
    /// A file that gets the log too
    #[arg(long, value_name = "FILE")]
    pub(super) log_path: Option<PathBuf>,
    #[command(flatten)]
    pub(super) graph: GraphFlags,
    #[command(flatten)]
    ignored: IgnoredFlags,
    /// Accepted with a warning: no model is converted
    #[arg(long = "weight-format", alias = "weight_format", value_name = "VALUE")]
    weight_format: Option<String>,
}

/// Declares a group of flags that each take one value. Its method `given` lists the names and values of those in use.
macro_rules! flags {
    ($group:ident, $heading:literal, $($flag:ident)*) => {
        #[derive(Args, Default, PartialEq)]
        #[command(rename_all = "snake_case", next_help_heading = $heading)]
        pub(super) struct $group {
            $(#[arg(long, value_name = "VALUE", num_args = 0..=1, default_missing_value = "true")]
            #[arg(allow_negative_numbers = true)]
            pub(super) $flag: Option<String>,)*
        }

        impl $group {
            fn given(&self) -> impl Iterator<Item = (&'static str, &str)> {
                let all = [$((stringify!($flag), self.$flag.as_deref())),*].into_iter();
                all.filter_map(|(name, value)| Some((name, value?.trim())).filter(|(_, value)| !value.is_empty()))
            }
        }
    };
}

flags!(GraphFlags, "For a model with no graph.pbtxt, as in OVMS",
    task target_device plugin_config pipeline_type cache_size max_num_seqs max_num_batched_tokens enable_prefix_caching
    dynamic_split_fuse cache_interval_multiplier tool_parser reasoning_parser enable_tool_guided_generation
    draft_source_model kv_cache_precision max_prompt_len model_distribution_policy num_streams normalize truncate
    pooling mean_pooling max_allowed_chunks
);
flags!(IgnoredFlags, "Accepted with a warning",
    port grpc_bind_address grpc_workers grpc_max_threads grpc_memory_quota grpc_channel_arguments rest_workers
    metrics_list verbose_response allow_credentials allowed_origins allowed_methods allowed_headers
    allowed_media_domains allowed_local_media_path cpu_extension trace_path extra_quantization_params
    custom_node_resources_cleaner_interval_seconds sequence_cleaner_poll_wait_minutes
    batch_size shape layout mean scale color_format precision model_version_policy nireq stateful idle_sequence_cleanup
    low_latency_transformation max_sequence_number
    source_loras resolution max_resolution default_resolution num_images_per_prompt max_num_images_per_prompt
    guidance_scale default_num_inference_steps max_num_inference_steps model_type vocoder
);

pub(super) fn invalid(message: impl AsRef<str>, hint: &str) -> Error {
    Error::new(ErrorCode::InvalidArgument, message, hint)
}

impl OvmsFlags {
    /// Checks the flags of a server, or of `--pull`.
    pub(super) fn check(&self) -> Result<()> {
        if self.config_path.is_some() && (self.model_name.is_some() || self.model_path.is_some()) {
            let message = "--config_path cannot be used with --model_name or --model_path";
            return Err(invalid(message, "give only one of them, or --add_to_config to add the model to the config"));
        }
        if self.rest_port == 0 && !self.pull {
            return Err(invalid("there is no --rest_port, and weightlift has no gRPC", "give one, such as 8000"));
        }
        self.checked_model_name().map(drop)
    }

    pub(super) fn checked_model_name(&self) -> Result<Option<&str>> {
        let Some(name) = self.model_name.as_deref().map(str::trim) else { return Ok(None) };
        match name_problem(name) {
            Some(problem) => Err(invalid(format!("--model_name `{name}` {problem}"), "give another name")),
            None => Ok(Some(name)),
        }
    }

    pub(super) fn log_level(&self) -> Result<Level> {
        match self.log_level.trim().to_ascii_uppercase().as_str() {
            "TRACE" | "DEBUG" | "INFO" => Ok(Level::Info),
            "WARNING" => Ok(Level::Warning),
            "ERROR" => Ok(Level::Error),
            other => Err(invalid(format!("--log_level is `{other}`"), "write TRACE, DEBUG, INFO, WARNING or ERROR")),
        }
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let reason = |name: &str| match name {
            "rest_workers" => "the number of threads follows the cores",
            "verbose_response" => "replies have no such part",
            "metrics_list" => "/metrics has weightlift's own metrics",
            "allowed_media_domains" | "allowed_local_media_path" => "requests have only text, so nothing is fetched",
            "cpu_extension" => "no custom layers are loaded",
            "trace_path" => "no trace is written",
            "weight-format" | "extra_quantization_params" => "no model is converted; use `optimum-cli export openvino`",
            "source_loras" | "guidance_scale" => "images are not served",
            "model_type" | "vocoder" => "speech is not served",
            _ if ["resolution", "_per_prompt", "_steps"].iter().any(|end| name.ends_with(end)) => {
                "images are not served"
            }
            _ if name.starts_with("allow") => "weightlift sends no CORS headers; put a proxy in front",
            _ if name == "port" || name.starts_with("grpc_") => "weightlift has no gRPC",
            _ => "it is for classic models, which are not served",
        };
        let names =
            self.ignored.given().map(|(name, _)| name).chain(self.weight_format.iter().map(|_| "weight-format"));
        names.map(|name| format!("--{name} is ignored: {}", reason(name))).collect()
    }
}

impl GraphFlags {
    /// The text of a graph.pbtxt for these flags. It leaves out the input and output streams, which only OVMS needs.
    pub(super) fn render(&self, models_path: &str, draft_path: Option<&str>) -> Result<String> {
        let for_embeddings = [&self.normalize, &self.truncate, &self.pooling, &self.mean_pooling];
        let kind = match self.task.as_deref().map(|task| task.trim().to_ascii_lowercase()).as_deref() {
            Some("text_generation") => &LLM,
            Some("embeddings") => &EMBEDDINGS,
            Some("rerank") => &RERANK,
            None if for_embeddings.iter().any(|flag| flag.is_some()) => &EMBEDDINGS,
            None if self.max_allowed_chunks.is_some() => &RERANK,
            None => &LLM,
            Some(other) => {
                let message = format!("the task `{other}` is not served");
                return Err(Error::new(ErrorCode::Unsupported, message, "give text_generation, embeddings or rerank"));
            }
        };
        let mut properties: Map<String, Value> = serde_json::from_str(self.plugin_config.as_deref().unwrap_or("{}"))
            .map_err(|error| invalid(format!("--plugin_config is not a JSON object: {error}"), "write '{\"A\": 1}'"))?;
        let quoted = |text: &str| Value::from(text).to_string();
        let is_llm = kind.name == LLM.name;
        let mut fields = vec![("models_path", quoted(models_path))];
        fields.extend(draft_path.map(|path| ("draft_models_path", quoted(path))));
        fields
            .extend((is_llm && self.enable_prefix_caching.is_none()).then(|| ("enable_prefix_caching", "true".into())));
        for (name, value) in self.given() {
            let word = || {
                if value.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') { value.into() } else { quoted(value) }
            };
            match name {
                "task" | "plugin_config" => {}
                "draft_source_model" if draft_path.is_some() => {}
                "draft_source_model" => fields.push(("draft_models_path", quoted(value))),
                "kv_cache_precision" | "max_prompt_len" | "model_distribution_policy" | "num_streams" => {
                    properties
                        .insert(name.to_ascii_uppercase(), value.parse::<u32>().map_or(value.into(), Value::from));
                }
                "target_device" if is_llm => fields.push(("device", quoted(value))),
                "target_device" | "tool_parser" | "reasoning_parser" => fields.push((name, quoted(value))),
                "mean_pooling" => {
                    let is_on = parse_switch("--mean_pooling", value)?;
                    fields.extend((is_on && self.pooling.is_none()).then(|| ("pooling", "MEAN".into())));
                }
                "normalize" => fields.push(("normalize_embeddings", word())),
                _ => fields.push((name, word())),
            }
        }
        fields.extend(
            (!properties.is_empty()).then(|| ("plugin_config", quoted(&Value::Object(properties).to_string()))),
        );

        let mut text = format!("node {{\n  calculator: \"{}\"\n", kind.name);
        let _ = writeln!(text, "  node_options {{\n    [type.googleapis.com/mediapipe.{}] {{", kind.options);
        fields.iter().for_each(|(name, value)| _ = writeln!(text, "      {name}: {value}"));
        Ok(text + "    }\n  }\n}\n")
    }
}
