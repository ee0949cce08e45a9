//! Writes the index that lets transformers and vLLM find weights which they would otherwise miss or misread.

use std::collections::{BTreeMap, HashSet};

use serde_json::json;

use crate::discover::open::Origin;
use crate::discover::resolve::Catalog;
use crate::format::Format;

/// The stems of weight files that engines find by conventions of their own, so that they need no generated index.
const OTHER_CONVENTIONS: [&str; 3] = ["consolidated", "adapter_model", "diffusion_pytorch_model"];

/// An index that a pull writes itself. It replaces any that the source has.
pub(crate) struct GeneratedIndex {
    pub(crate) name: String,
    pub(crate) text: String,
}

/// Makes an index for a variant, a non-standard name, or shards whose own index is absent or out of date.
///
/// It returns `None` if engines can find the weights as they are.
pub(crate) fn make(origin: &Origin, catalog: &Catalog) -> Option<GeneratedIndex> {
    let first = origin.files.first()?;
    let standard_name = match first.format? {
        Format::Safetensors => "model.safetensors",
        Format::Pytorch => "pytorch_model.bin",
        Format::Tensorizer | Format::Gguf | Format::OpenVino => return None,
    };
    let name = format!("{standard_name}.index.json");
    let is_stale = catalog.warnings.iter().any(|warning| matches!(warning.code(), "stale_index" | "unindexed_tensor"));
    let engines_find_it = match &origin.index {
        Some(index) => *index == name && !is_stale,
        None => first.name == standard_name,
    };
    if engines_find_it
        || first.name.contains("-rank-")
        || OTHER_CONVENTIONS.iter().any(|stem| first.name.starts_with(stem))
    {
        return None;
    }
    let extras: HashSet<_> = origin.files.iter().filter(|file| file.extra).map(|file| file.name.as_str()).collect();
    let tensors = catalog.tensors.iter().filter(|tensor| !extras.contains(tensor.file()));
    let total_size: u64 = tensors.clone().map(|tensor| tensor.nbytes()).sum();
    let weight_map: BTreeMap<_, _> = tensors.map(|tensor| (tensor.name(), tensor.file())).collect();
    let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
    Some(GeneratedIndex { name, text: format!("{index:#}\n") })
}
