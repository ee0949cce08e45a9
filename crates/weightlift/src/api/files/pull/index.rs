//! Writes the index that lets transformers and vLLM find weights which they would otherwise miss or misread.

use std::collections::{BTreeMap, HashSet};

use serde_json::json;

use crate::discover::open::Origin;
use crate::discover::resolve::Catalog;
use crate::format::Format;

/// Engines find these by conventions of their own.
const OTHER_CONVENTIONS: [&str; 3] = ["consolidated", "adapter_model", "diffusion_pytorch_model"];

pub(super) struct GeneratedIndex {
    pub(super) name: String,
    pub(super) text: String,
}

/// Makes an index for a variant, an odd name, or shards whose own index is absent or out of date.
pub(super) fn make(origin: &Origin, catalog: &Catalog) -> Option<GeneratedIndex> {
    let first = origin.files.first()?;
    let plain = match first.format? {
        Format::Safetensors => "model.safetensors",
        Format::Pytorch => "pytorch_model.bin",
        Format::Tensorizer | Format::Gguf | Format::OpenVino => return None,
    };
    let name = format!("{plain}.index.json");
    let is_stale = catalog.warnings.iter().any(|warning| matches!(warning.code(), "stale_index" | "unindexed_tensor"));
    let is_found = match &origin.index {
        Some(index) => *index == name && !is_stale,
        None => first.name == plain,
    };
    if is_found || first.name.contains("-rank-") || OTHER_CONVENTIONS.iter().any(|stem| first.name.starts_with(stem)) {
        return None;
    }
    let extras: HashSet<_> = origin.files.iter().filter(|file| file.extra).map(|file| file.name.as_str()).collect();
    let tensors = catalog.tensors.iter().filter(|tensor| !extras.contains(tensor.file()));
    let total_size: u64 = tensors.clone().map(|tensor| tensor.nbytes()).sum();
    let weight_map: BTreeMap<_, _> = tensors.map(|tensor| (tensor.name(), tensor.file())).collect();
    let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
    Some(GeneratedIndex { name, text: format!("{index:#}\n") })
}
