//! llama.cpp's `llama-server`.

use serde_json::{Value, json};

use super::{Args, Context, Job};
use crate::spec::Launch;

/// Whether the config leaves it to the manager to find the model's `mmproj`.
pub(super) fn wants_projector(launch: &Launch) -> bool {
    let is_given =
        Args(&launch.args).has(&["--mmproj", "-mm", "--mmproj-url", "-mmu", "--no-mmproj", "--no-mmproj-auto"]);
    !is_given && ["LLAMA_ARG_MMPROJ", "LLAMA_ARG_MMPROJ_URL"].iter().all(|name| launch.variable(name).is_none())
}

pub(super) fn job(Context { name, launch, model, .. }: &Context<'_>) -> Job {
    let mut job = Job { args: launch.args.clone(), folder: None };
    job.add("--model", model.folder.join(&model.first_file).display());
    job.add("--alias", name);
    if let Some(projector) = &model.projector {
        job.add("--mmproj", model.folder.join(projector).display());
    }
    if model.shape.embeds && !Args(&launch.args).has(&["--embedding", "--embeddings", "--rerank", "--reranking"]) {
        job.args.push("--embeddings".into());
    }
    if !model.adapters.is_empty() {
        // It reads the list as a row of CSV.
        let quoted = |path: std::path::PathBuf| format!("\"{}\"", path.to_string_lossy().replace('"', "\"\""));
        let paths: Vec<_> = model.adapters.iter().map(|adapter| quoted(adapter.folder.join(&adapter.file))).collect();
        job.add("--lora", paths.join(","));
    }
    job
}

/// It takes no notice of a request's model, and applies every adapter unless the request gives their scales.
pub(super) fn adapter_field(adapters: usize, chosen: Option<usize>) -> (&'static str, String) {
    let scales = (0..adapters).map(|id| json!({"id": id, "scale": if chosen == Some(id) { 1.0 } else { 0.0 }}));
    ("lora", scales.collect::<Value>().to_string())
}
