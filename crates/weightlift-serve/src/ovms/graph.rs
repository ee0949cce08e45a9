//! Turns a graph into a model for the OpenVINO worker.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value as Json;
use weightlift::internal::short_digest;
use weightlift::{Error, ErrorCode, Result};

use super::options::{self, Options, Schema};
use super::pbtxt::{self, Field};
use crate::config::{Document, read_text};
use crate::engines::drivers::openvino;
use crate::spec::{Launch, ModelSpec, Source};

pub(super) struct Calculator {
    pub(super) calculator: &'static str,
    pub(super) options: &'static str,
    schema: Schema,
}

pub(super) const LLM: Calculator =
    Calculator { calculator: "HttpLLMCalculator", options: "LLMCalculatorOptions", schema: options::LLM };
pub(super) const EMBEDDINGS: Calculator = Calculator {
    calculator: "EmbeddingsCalculatorOV",
    options: "EmbeddingsCalculatorOVOptions",
    schema: options::EMBEDDINGS,
};
/// The formats that python/weightlift/_serve/openvino/tools.py and output.py read.
const TOOL_PARSERS: [&str; 8] = ["none", "devstral", "hermes3", "lfm2", "llama3", "mistral", "phi4", "qwen3coder"];
const REASONING_PARSERS: [&str; 4] = ["none", "gemma4", "lfm2", "qwen3"];

/// One entry of the config.
pub(super) struct Servable {
    pub(super) name: String,
    /// A folder, or a URL.
    base: PathBuf,
    graph: PathBuf,
    pub(super) idle: Option<Duration>,
    pub(super) warnings: Vec<String>,
}

impl Servable {
    pub(super) fn new(name: &str, base: PathBuf, graph: Option<&str>) -> Self {
        let graph = graph.unwrap_or("graph.pbtxt").into();
        Self { name: name.trim().into(), base, graph, idle: None, warnings: Vec::new() }
    }

    pub(super) fn base(&self) -> &Path {
        &self.base
    }

    pub(super) fn graph_file(&self) -> Option<PathBuf> {
        [self.base.join(&self.graph), self.base.join("1").join(&self.graph)].into_iter().find(|path| path.is_file())
    }

    /// A model that fails with `error` whenever it is started.
    pub(super) fn broken(&self, error: Error) -> ModelSpec {
        let source = Source { uri: self.base.to_string_lossy().into(), ..Source::default() };
        self.spec(Launch { source, config_error: Some(error.into()), ..Launch::default() }, Vec::new())
    }

    fn spec(&self, launch: Launch, more: Vec<String>) -> ModelSpec {
        let warnings = self.warnings.iter().cloned().chain(more).collect();
        ModelSpec { name: self.name.clone(), idle: self.idle, preload: true, launch, warnings }
    }

    /// `given` stands in for its graph file. `compiled` is where compiled models are kept.
    pub(super) fn model(&self, given: Option<&str>, compiled: Option<&Path>) -> ModelSpec {
        let translate = || {
            let (name, text) = match (given, self.graph_file()) {
                (Some(text), _) => ("the graph made from the flags".into(), text.into()),
                (None, Some(path)) => (path.to_string_lossy().into_owned(), read_text(&path)?),
                (None, None) => {
                    let message = format!("there is no graph at {}", self.base.join(&self.graph).display());
                    let hint = "check `base_path` and `graph_path`; a graph must be a local file";
                    return Err(Error::new(ErrorCode::NotFound, message, hint));
                }
            };
            let (launch, warnings) = self.translate(Document { name: &name, text: &text }, compiled)?;
            Ok(self.spec(Launch { restart_key: short_digest(&text), ..launch }, warnings))
        };
        translate().unwrap_or_else(|error| self.broken(error))
    }

    fn translate(&self, document: Document<'_>, compiled: Option<&Path>) -> Result<(Launch, Vec<String>)> {
        let graph = pbtxt::parse(document)?;
        let (calculator, fields) = find_options(document, &graph)?;
        let mut options = options::read(document, fields, calculator.schema)?;
        let path = |value: Json| base(value.as_str().unwrap_or_default(), &self.base);
        let models_path = options.remove("models_path").map(path).unwrap_or_default();
        refuse_vision(&options, &models_path)?;
        if let Some(Json::Object(properties)) = options.get_mut("plugin_config") {
            *properties = std::mem::take(properties).into_iter().map(modernise).collect();
        }
        if let Some(folder) = compiled {
            let properties = options.entry("plugin_config").or_insert(Json::Object(Options::new()));
            properties["CACHE_DIR"] = properties.get("CACHE_DIR").cloned().unwrap_or(folder.to_string_lossy().into());
        }
        if let Some(draft) = options.get_mut("draft_models_path") {
            *draft = path(draft.take()).to_string_lossy().into();
        }
        let (args, warnings) = arguments(options, calculator.calculator == LLM.calculator);
        let source = Source { uri: models_path.to_string_lossy().into(), ..Source::default() };
        let warnings = warnings.into_iter().map(|warning| format!("{}: {warning}", document.name)).collect();
        Ok((Launch { source, engine: Some(openvino::ENGINE), args, ..Launch::default() }, warnings))
    }
}

/// A path from `folder`. A URL stays as it is.
pub(super) fn base(text: &str, folder: &Path) -> PathBuf {
    match text.trim() {
        url if url.contains("://") => url.into(),
        _ if folder.to_string_lossy().contains("://") => folder.into(),
        // Configs that were exported on Windows have its separators.
        path => crate::config::resolve_path(&path.replace('\\', "/"), folder),
    }
}

fn named<'a>(fields: &'a [Field], names: &'a [&str]) -> impl Iterator<Item = &'a Field> {
    fields.iter().filter(|field| names.contains(&field.name.as_str()))
}

/// The one node that runs a model, and the field that holds its options.
fn find_options<'a>(document: Document<'_>, graph: &'a [Field]) -> Result<(&'static Calculator, &'a Field)> {
    let calculator = |node: &'a Field| named(node.fields(), &["calculator"]).next().and_then(Field::scalar);
    let nodes: Vec<_> = named(graph, &["node"]).collect();
    let known = |node: &'a Field| {
        let is_named =
            |known: &&Calculator| calculator(node).is_some_and(|it| it.eq_ignore_ascii_case(known.calculator));
        [&LLM, &EMBEDDINGS].into_iter().find(is_named)
    };
    let (node, kind) = match nodes[..] {
        [] => return Err(document.error(0, "the graph has no `node`", "copy the graph that came with the model")),
        [node] if let Some(kind) = known(node) => (node, kind),
        _ => {
            let all: Vec<_> = nodes.iter().take(5).map(|node| calculator(node).unwrap_or("no calculator")).collect();
            let message = format!("{} runs {}", document.name, all.join(" and "));
            let hint = format!("only a graph of one {} or {} is served", LLM.calculator, EMBEDDINGS.calculator);
            return Err(Error::new(ErrorCode::Unsupported, message, hint));
        }
    };
    let is_own = |field: &&Field| field.name.trim_end_matches(']').trim_end_matches(".ext").ends_with(kind.options);
    let found = named(node.fields(), &["node_options", "options"]).flat_map(Field::fields).find(is_own);
    found.map(|options| (kind, options)).ok_or_else(|| {
        let hint = format!(
            "add node_options {{ [type.googleapis.com/mediapipe.{}] {{ models_path: \"./\" }} }}",
            kind.options
        );
        document.error(node.name_at, format!("the node has no {}", kind.options), hint)
    })
}

/// OVMS still takes OpenVINO's older names. A GPU takes the number of streams only as text.
fn modernise((name, value): (String, Json)) -> (String, Json) {
    match (name.as_str(), &value) {
        ("CPU_THROUGHPUT_STREAMS" | "GPU_THROUGHPUT_STREAMS" | "NUM_STREAMS", _) => match value.as_str() {
            Some(text) if text.ends_with("_THROUGHPUT_AUTO") => ("PERFORMANCE_HINT".into(), "THROUGHPUT".into()),
            text => ("NUM_STREAMS".into(), text.map_or(value.to_string(), String::from).into()),
        },
        ("CPU_THREADS_NUM", _) => ("INFERENCE_NUM_THREADS".into(), value),
        (_, Json::Object(inner)) => (name, Json::Object(inner.clone().into_iter().map(modernise).collect())),
        _ => (name, value),
    }
}

fn refuse_vision(options: &Options, folder: &Path) -> Result<()> {
    let is_asked = options.get("pipeline_type").is_some_and(|kind| kind == "VLM" || kind == "VLM_CB" || kind == "OMNI");
    if is_asked || folder.join("openvino_text_embeddings_model.xml").exists() {
        let message = format!("{} is set up as a vision model, and only text is served", folder.display());
        return Err(Error::new(ErrorCode::Unsupported, message, "serve it with OVMS, or its safetensors with vllm"));
    }
    Ok(())
}

/// The worker's arguments, and a warning for each option that it cannot honour.
fn arguments(mut options: Options, is_llm: bool) -> (Vec<String>, Vec<String>) {
    let device = options.remove("device").or(options.remove("target_device"));
    let device = device.as_ref().and_then(Json::as_str).map_or("auto".into(), str::to_ascii_uppercase);
    let own = if is_llm { "--default-top-k=40 --default-max-tokens=0" } else { "--embeddings" };
    let mut args: Vec<String> = ["--device", &device].into_iter().chain(own.split(' ')).map(String::from).collect();
    let (mut scheduler, mut draft, mut warnings) = (Options::new(), Options::new(), Vec::new());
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
