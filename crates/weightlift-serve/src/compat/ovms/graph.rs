//! Translates an OVMS graph.pbtxt into the settings of a model that the `openvino` engine serves.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value as Json;
use weightlift::internal::short_digest;
use weightlift::{Error, ErrorCode, Result};

use super::calculator::Graph;
use super::options::OptionValues;
use super::pbtxt;
use super::subconfig::{self, ClassicModel};
use crate::config::{Document, read_text};
use crate::engines::drivers::openvino;
use crate::engines::{Launch, Source, Task};
use crate::spec::ModelSpec;

/// The formats that python/weightlift/_serve/openvino/tools.py and output.py read.
const TOOL_PARSERS: [&str; 8] = ["none", "devstral", "hermes3", "lfm2", "llama3", "mistral", "phi4", "qwen3coder"];
const REASONING_PARSERS: [&str; 4] = ["none", "gemma4", "lfm2", "qwen3"];

/// One model, as OVMS's config or flags describe it.
pub(super) struct Servable {
    pub(super) name: String,
    /// The model's folder, or a URL.
    base: PathBuf,
    /// The path of its graph, from `base`.
    graph: PathBuf,
    /// The path of its subconfig, from `base`.
    pub(super) subconfig: PathBuf,
    /// The classic models of the config, which its graph may run as it may those of its subconfig.
    pub(super) classic_models: Vec<ClassicModel>,
    pub(super) idle: Option<Duration>,
    pub(super) warnings: Vec<String>,
}

impl Servable {
    pub(super) fn new(name: &str, base: PathBuf, graph: Option<&str>) -> Self {
        let graph = graph.unwrap_or("graph.pbtxt").into();
        Self {
            name: name.trim().into(),
            base,
            graph,
            subconfig: "subconfig.json".into(),
            classic_models: Vec::new(),
            idle: None,
            warnings: Vec::new(),
        }
    }

    pub(super) fn base(&self) -> &Path {
        &self.base
    }

    /// The graph's file, which OVMS looks for in the model's folder and then in the folder of version 1.
    pub(super) fn graph_file(&self) -> Option<PathBuf> {
        [self.base.join(&self.graph), self.base.join("1").join(&self.graph)].into_iter().find(|path| path.is_file())
    }

    /// A model that fails with `error` whenever it is started.
    pub(super) fn failing_spec(&self, error: Error) -> ModelSpec {
        let source = Source { uri: self.base.to_string_lossy().into(), ..Source::default() };
        self.spec(Launch { source, config_error: Some(error.into()), ..Launch::default() }, Vec::new())
    }

    fn spec(&self, launch: Launch, more_warnings: Vec<String>) -> ModelSpec {
        let warnings = self.warnings.iter().cloned().chain(more_warnings).collect();
        ModelSpec { name: self.name.clone(), idle: self.idle, preload: true, launch, warnings, ..ModelSpec::default() }
    }

    /// Reads the graph, or `graph_text` in its place. If that is wrong, the result is a model whose starts say why.
    ///
    /// `compile_cache` is where OpenVINO is to keep compiled models.
    pub(super) fn model(&self, graph_text: Option<&str>, compile_cache: Option<&Path>) -> ModelSpec {
        let translate = || {
            let (name, text) = match (graph_text, self.graph_file()) {
                (Some(text), _) => ("the graph made from the flags".into(), text.into()),
                (None, Some(path)) => (path.to_string_lossy().into_owned(), read_text(&path)?),
                (None, None) => {
                    let message = format!("there is no graph at {}", self.base.join(&self.graph).display());
                    let hint = "check `base_path` and `graph_path`; a graph must be a local file";
                    return Err(Error::new(ErrorCode::NotFound, message, hint));
                }
            };
            let (launch, warnings) = self.translate(Document { name: &name, text: &text }, compile_cache)?;
            Ok(self.spec(Launch { restart_key: short_digest(&text), ..launch }, warnings))
        };
        translate().unwrap_or_else(|error| self.failing_spec(error))
    }

    /// Also returns a warning for each option that is ignored.
    fn translate(&self, document: Document<'_>, compile_cache: Option<&Path>) -> Result<(Launch, Vec<String>)> {
        let fields = pbtxt::parse(document)?;
        let graph = Graph::new(document, &fields)?;
        let mut options = graph.options()?;
        let session_tag = graph.calculator.session_tag;
        if let Some(tag) = session_tag {
            options.extend(self.session_options(&graph, tag)?);
        }
        let path = |value: Json| resolve_location(value.as_str().unwrap_or_default(), &self.base);
        let models_path = options.remove("models_path").map(path).unwrap_or_default();
        refuse_vision(&options, &models_path)?;
        if let Some(Json::Object(properties)) = options.get_mut("plugin_config") {
            *properties = std::mem::take(properties).into_iter().map(modernise_property).collect();
        }
        if let Some(folder) = compile_cache {
            let properties = options.entry("plugin_config").or_insert(Json::Object(OptionValues::new()));
            properties["CACHE_DIR"] = properties.get("CACHE_DIR").cloned().unwrap_or(folder.to_string_lossy().into());
        }
        if let Some(draft) = options.get_mut("draft_models_path") {
            *draft = path(draft.take()).to_string_lossy().into();
        }
        let (args, mut warnings) = arguments(options, graph.calculator.task);
        if session_tag.is_none() && self.base.join(&self.subconfig).is_file() {
            warnings.push("the classic models of its subconfig are not loaded".into());
        }
        let source = Source { uri: models_path.to_string_lossy().into(), ..Source::default() };
        let warnings = warnings.into_iter().map(|warning| format!("{}: {warning}", document.name)).collect();
        Ok((Launch { source, engine: Some(openvino::ENGINE), args, ..Launch::default() }, warnings))
    }

    /// For an earlier graph, the options that a later one has in its node. The model arrives under `tag`.
    fn session_options(&self, graph: &Graph<'_>, tag: &str) -> Result<OptionValues> {
        let path = self.base.join(&self.subconfig);
        let models = [subconfig::read(&path)?, self.classic_models.clone()].concat();
        let find = |tag| -> Result<_> {
            let session = graph.session(tag)?;
            let model = ClassicModel::of_session(&session, &models, &path)?;
            Ok((model, model.version_folder(&session)?))
        };
        let (model, folder) = find(tag)?;
        let tokenizer = subconfig::tokenizer_file(&find("TOKENIZER_SESSION")?.1)?;
        let options = [
            ("models_path", Some(Json::from(folder.to_string_lossy()))),
            ("tokenizer", Some(tokenizer.to_string_lossy().into())),
            ("target_device", Some(model.target_device.as_deref().unwrap_or("CPU").trim().into())),
            ("plugin_config", model.plugin_config.clone().filter(Json::is_object)),
        ];
        Ok(options.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect())
    }
}

/// Resolves a path in one of OVMS's files against `folder`. A URL is left as it is.
pub(super) fn resolve_location(text: &str, folder: &Path) -> PathBuf {
    match text.trim() {
        url if url.contains("://") => url.into(),
        _ if folder.to_string_lossy().contains("://") => folder.into(),
        // Configs that were exported on Windows have its separators.
        path => crate::config::resolve_path(&path.replace('\\', "/"), folder),
    }
}

/// Renames a property that OVMS accepts and OpenVINO no longer does. The number of streams also becomes text, which is
/// the only form that OpenVINO's GPU plugin takes.
fn modernise_property((name, value): (String, Json)) -> (String, Json) {
    match (name.as_str(), &value) {
        ("CPU_THROUGHPUT_STREAMS" | "GPU_THROUGHPUT_STREAMS" | "NUM_STREAMS", _) => match value.as_str() {
            Some(text) if text.ends_with("_THROUGHPUT_AUTO") => ("PERFORMANCE_HINT".into(), "THROUGHPUT".into()),
            text => ("NUM_STREAMS".into(), text.map_or(value.to_string(), String::from).into()),
        },
        ("CPU_THREADS_NUM", _) => ("INFERENCE_NUM_THREADS".into(), value),
        (_, Json::Object(inner)) => (name, Json::Object(inner.clone().into_iter().map(modernise_property).collect())),
        _ => (name, value),
    }
}

fn refuse_vision(options: &OptionValues, folder: &Path) -> Result<()> {
    let is_requested =
        options.get("pipeline_type").is_some_and(|kind| kind == "VLM" || kind == "VLM_CB" || kind == "OMNI");
    if is_requested || folder.join("openvino_text_embeddings_model.xml").exists() {
        let message = format!("{} is set up as a vision model, and only text is served", folder.display());
        return Err(Error::new(ErrorCode::Unsupported, message, "serve it with OVMS, or its safetensors with vllm"));
    }
    Ok(())
}

/// The engine's arguments, and a warning for each option that it cannot honour.
fn arguments(mut options: OptionValues, task: Task) -> (Vec<String>, Vec<String>) {
    let device = options.remove("device").or(options.remove("target_device"));
    let device = device.as_ref().and_then(Json::as_str).map_or("auto".into(), str::to_ascii_uppercase);
    let task_flags = match task {
        Task::Generation => "--default-top-k=40 --default-max-tokens=0",
        Task::Embedding => "--embeddings",
        Task::Reranking => "--rerank",
    };
    let mut args: Vec<String> =
        ["--device", &device].into_iter().chain(task_flags.split(' ')).map(String::from).collect();
    let mut scheduler = OptionValues::new();
    let mut draft = OptionValues::new();
    let mut warnings = Vec::new();
    for (name, value) in options {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        let flag = format!("--{}", name.replace('_', "-"));
        let mut ignore = |why: &str| warnings.push(format!("`{name}: {text}` is not honoured: {why}"));
        match (name.as_str(), text.as_str()) {
            ("block_size" | "draft_block_size", _) => ignore("OpenVINO chooses the size of a block"),
            ("pipeline_type", "LM") => ignore("requests always go through the batching pipeline"),
            ("chat_template_mode", "JINJA") => ignore("chat templates are always run by OpenVINO GenAI"),
            ("draft_eagle3_mode", "true") => ignore("OpenVINO GenAI tells that from the draft model itself"),
            ("pipeline_type" | "chat_template_mode" | "draft_eagle3_mode", _) => {}
            ("tool_parser" | "reasoning_parser", parser) => {
                let known = if name == "tool_parser" { &TOOL_PARSERS[..] } else { &REASONING_PARSERS };
                let found = known.iter().find(|known| parser.eq_ignore_ascii_case(known));
                if found.is_none() {
                    ignore(&format!("the parsers are {}", known.join(", ")));
                }
                args.extend([flag, (*found.unwrap_or(&"none")).into()]);
            }
            ("normalize_embeddings", on) => args.extend((on == "false").then(|| "--no-normalize".into())),
            ("enable_prefix_caching" | "enable_tool_guided_generation" | "truncate", on) => {
                args.extend((on == "true").then_some(flag))
            }
            ("dynamic_split_fuse" | "cache_interval_multiplier", _) => drop(scheduler.insert(name, value)),
            ("cache_eviction_config" | "sparse_attention_config", _) => drop(scheduler.insert(name, value)),
            ("max_position_embeddings", _) => args.extend(["--max-model-len".into(), text]),
            ("draft_device", device) => args.extend([flag, device.to_ascii_uppercase()]),
            (other, _) if other.starts_with("draft_") && other != "draft_models_path" => {
                draft.insert(other["draft_".len()..].into(), value);
            }
            _ => args.extend([flag, text]),
        }
    }
    for (flag, settings) in [("--scheduler-config", scheduler), ("--draft-scheduler-config", draft)] {
        if !settings.is_empty() {
            args.extend([flag.into(), Json::Object(settings).to_string()]);
        }
    }
    (args, warnings)
}
