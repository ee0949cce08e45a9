//! Reads OVMS's config.json.
//!
//! OVMS serves two kinds of model. A graph is a MediaPipe pipeline, which is how it runs LLMs. A classic model takes
//! and returns plain tensors, and is not served here.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use weightlift::{Error, ErrorCode, Result};

use super::graph::{Servable, resolve_location};
use super::subconfig::ClassicModel;
use crate::config::read_text;
use crate::spec::{ModelSpec, name_problem};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `model_config_list`")]
struct ConfigFile {
    model_config_list: Option<Vec<ModelConfigItem>>,
    mediapipe_config_list: Option<Vec<ServableConfig>>,
    monitoring: Option<Monitoring>,
    #[serde(default)]
    pipeline_config_list: Vec<BTreeMap<String, Value>>,
    #[serde(default)]
    custom_node_library_config_list: Vec<Value>,
    #[serde(default)]
    custom_loader_config_list: Vec<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `config`")]
struct ModelConfigItem {
    config: ServableConfig,
}

/// Declares `ServableConfig`. The arguments are the keys that only a classic model uses, and that are ignored here.
macro_rules! servable_config {
    ($($classic:ident)*) => {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, expecting = "an object with a `name`")]
        struct ServableConfig {
            name: String,
            base_path: Option<String>,
            graph_path: Option<String>,
            subconfig: Option<String>,
            idle_unload_timeout_seconds: Option<u32>,
            $($classic: Option<Value>,)*
        }

        impl ServableConfig {
            fn classic_keys(&self) -> impl Iterator<Item = &'static str> {
                [$(self.$classic.as_ref().map(|_| stringify!($classic))),*].into_iter().flatten()
            }
        }
    };
}

servable_config!(
    target_device plugin_config model_version_policy nireq batch_size shape layout allow_cache custom_loader_options
    mean scale color_format precision stateful idle_sequence_cleanup low_latency_transformation max_sequence_number
);

impl ServableConfig {
    /// The model's folder. `folder` is that of the config.
    fn location(&self, folder: &Path) -> PathBuf {
        resolve_location(non_empty(&self.base_path).unwrap_or(&self.name), folder)
    }

    fn as_classic(&self, folder: &Path) -> ClassicModel {
        ClassicModel {
            name: self.name.clone(),
            base_path: Some(self.location(folder)),
            target_device: self.target_device.as_ref().and_then(Value::as_str).map(String::from),
            plugin_config: self.plugin_config.clone(),
            model_version_policy: self.model_version_policy.clone(),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Monitoring {
    metrics: Metrics,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Metrics {
    enable: bool,
    metrics_list: Option<Vec<String>>,
}

pub(super) struct OvmsConfig {
    /// Each model and, if it is of a kind that is not served, a description of that kind.
    servables: Vec<(Servable, Option<&'static str>)>,
    warnings: Vec<String>,
    pub(super) has_metrics: bool,
}

fn non_empty(value: &Option<String>) -> Option<&str> {
    value.as_deref().map(str::trim).filter(|text| !text.is_empty())
}

pub(super) fn read(path: &Path) -> Result<OvmsConfig> {
    let text = read_text(path)?;
    let folder = path.parent().unwrap_or(Path::new(""));
    let refuse = |message: String, hint| Error::new(ErrorCode::BadConfig, format!("{}{message}", path.display()), hint);
    let file: ConfigFile = serde_json::from_str(&text).map_err(|error| {
        let message = error.to_string();
        let place = format!(":{}:{}", error.line(), error.column().max(1));
        let hint = match error.is_data() {
            true => "correct that key or value; keys are in lower case, and numbers and switches have no quotes",
            false => "write strict JSON: straight double quotes, no comments, and no comma after a last item",
        };
        refuse(format!("{place}: {}", message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message)), hint)
    })?;
    if file.model_config_list.is_none() && file.mediapipe_config_list.is_none() {
        return Err(refuse(" has no `model_config_list`".into(), "add it, even if it is only []"));
    }

    let listed = file.model_config_list.iter().flatten();
    let classic_models: Vec<_> = listed.map(|item| item.config.as_classic(folder)).collect();
    let models = file.model_config_list.into_iter().flatten().map(|wrapped| (wrapped.config, true));
    let graphs = file.mediapipe_config_list.into_iter().flatten().map(|entry| (entry, false));
    let mut servables: Vec<_> =
        models.chain(graphs).map(|(entry, may_be_classic)| servable(&entry, may_be_classic, folder)).collect();
    servables.iter_mut().for_each(|(servable, _)| servable.classic_models.clone_from(&classic_models));
    for pipeline in &file.pipeline_config_list {
        let name = pipeline.get("name").and_then(Value::as_str).unwrap_or_default();
        servables.push((Servable::new(name, folder.into(), None), Some("a pipeline of classic models")));
    }
    if let Some((name, problem)) = servables.iter().find_map(|(it, _)| Some((&it.name, name_problem(&it.name)?))) {
        return Err(refuse(format!(": the name `{name}` {problem}"), "choose another name"));
    }

    let mut names = HashSet::new();
    let mut warnings = Vec::new();
    servables.retain(|(Servable { name, .. }, _)| {
        let is_first = names.insert(name.clone());
        warnings.extend((!is_first).then(|| format!("`{name}` is listed twice, and only the first is served")));
        is_first
    });
    for entry in file.custom_node_library_config_list.iter().chain(&file.custom_loader_config_list) {
        let name = entry["name"].as_str().or(entry["config"]["loader_name"].as_str()).unwrap_or_default();
        warnings.push(format!("the custom library `{name}` is not supported, and is not loaded"));
    }
    let metrics = file.monitoring.map(|monitoring| monitoring.metrics);
    if metrics.as_ref().is_some_and(|metrics| metrics.metrics_list.is_some()) {
        warnings.push("`metrics_list` is ignored: /metrics has weightlift's own metrics".into());
    }
    Ok(OvmsConfig { servables, warnings, has_metrics: metrics.is_some_and(|metrics| metrics.enable) })
}

fn servable(entry: &ServableConfig, may_be_classic: bool, folder: &Path) -> (Servable, Option<&'static str>) {
    let mut servable = Servable::new(&entry.name, entry.location(folder), non_empty(&entry.graph_path));
    servable.idle = entry.idle_unload_timeout_seconds.filter(|&n| n > 0).map(|n| Duration::from_secs(n.into()));
    if may_be_classic && servable.graph_file().is_none() && is_classic(servable.base()) {
        return (servable, Some("a classic tensor model, since it has no graph.pbtxt"));
    }
    let ignored = entry.classic_keys().map(|key| format!("`{key}` in the config does nothing for a graph, as in OVMS"));
    servable.warnings.extend(ignored);
    if let Some(subconfig) = non_empty(&entry.subconfig) {
        servable.subconfig = subconfig.into();
    }
    (servable, None)
}

/// Whether a model with no graph file looks like a classic one, which has numbered folders for its versions. So does
/// any model in a bucket, since OVMS never reads a graph from one.
pub(super) fn is_classic(base: &Path) -> bool {
    let mut inside = std::fs::read_dir(base).into_iter().flatten().flatten();
    base.to_string_lossy().contains("://") || inside.any(|it| it.file_name().to_string_lossy().parse::<u64>().is_ok())
}

impl OvmsConfig {
    /// Reads each model's graph. Also returns the warnings that are about the config as a whole.
    pub(super) fn into_models(self, compile_cache: Option<&Path>) -> (Vec<ModelSpec>, Vec<String>) {
        let model = |(servable, kind): &(Servable, Option<&str>)| match kind {
            Some(kind) => {
                let hint =
                    "only graphs are served, for text generation, embeddings and reranking; keep this one on OVMS";
                servable.failing_spec(Error::new(
                    ErrorCode::Unsupported,
                    format!("`{}` is {kind}", servable.name),
                    hint,
                ))
            }
            None => servable.model(None, compile_cache),
        };
        (self.servables.iter().map(model).collect(), self.warnings)
    }
}
