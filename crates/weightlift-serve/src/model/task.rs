//! Tells from a model's configs what it is for.

use serde_json::Value;

use crate::engines::Task;

const CONFIG: &str = "config.json";
/// sentence-transformers saves these two with each of its models.
pub(super) const MODULES: &str = "modules.json";
const LIBRARY_CONFIG: &str = "config_sentence_transformers.json";
/// The files that decide the task.
pub(super) const FILES: &[&str] = &[CONFIG, MODULES, LIBRARY_CONFIG];

/// `read` gives the contents of one of [`FILES`], which are null if it is absent.
pub(super) fn from_configs(read: impl Fn(&str) -> Value) -> Task {
    let config = read(CONFIG);
    let class = config["architectures"][0].as_str().unwrap_or_default();
    let labels = config["id2label"].as_object().map(|names| names.len() as u64).or(config["num_labels"].as_u64());
    let gives_one_score = class.ends_with("ForSequenceClassification") && labels == Some(1);
    // A bare model's class ends in `Model`, but so do these, and those that a model's own code defines.
    let may_generate = ["LMHeadModel", "OmniModel"].iter().any(|end| class.ends_with(end));
    let is_encoder = class.ends_with("Model") && !may_generate && config.get("auto_map").is_none();
    if gives_one_score || read(LIBRARY_CONFIG)["model_type"] == "CrossEncoder" {
        Task::Reranking
    } else if is_encoder || !read(MODULES).is_null() {
        Task::Embedding
    } else {
        Task::Generation
    }
}

/// The task that the `pooling_type` in a GGUF header stands for.
pub(super) fn from_pooling_type(kind: Option<u64>) -> Task {
    const RANK: u64 = 4;
    match kind {
        None | Some(0) => Task::Generation,
        Some(RANK) => Task::Reranking,
        Some(_) => Task::Embedding,
    }
}
