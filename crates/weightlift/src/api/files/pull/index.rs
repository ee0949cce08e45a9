//! Writes the index that lets transformers and vLLM find weights which they would otherwise miss or misread.

use std::collections::HashSet;

use crate::discover::open::Origin;
use crate::discover::resolve::{Catalog, Index, OTHER_LIBRARIES_STEMS};
use crate::format::Format;

/// An index that a pull writes itself. It replaces the source's, unless the config names that.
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
        || OTHER_LIBRARIES_STEMS.iter().any(|stem| first.name.starts_with(stem))
    {
        return None;
    }
    let extras: HashSet<_> = origin.files.iter().filter(|file| file.extra).map(|file| file.name.as_str()).collect();
    let tensors = catalog.tensors.iter().filter(|tensor| !extras.contains(tensor.file()));
    let text = Index::text(tensors.map(|tensor| (tensor.name(), tensor.file(), tensor.nbytes())));
    Some(GeneratedIndex { name, text })
}
