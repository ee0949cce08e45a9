//! Chooses the files that make up a copy of a model.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::companions::{self, Companions};
use super::index::{self, GeneratedIndex};
use crate::base::error::{ErrorCode, Result, Warning};
use crate::discover::open::Origin;
use crate::discover::resolve::Catalog;
use crate::fetch::transfer::Transfer;
use crate::fetch::verify::blocks::{BlockLayout, ExpectedBlocks};
use crate::fetch::verify::{ExpectedHash, ExpectedHashes};
use crate::format::Format;
use crate::request::options::Verify;
use crate::store::Object;

/// A file of the source that belongs in the copy.
pub(crate) struct PlannedFile {
    /// Its path from the model's folder.
    pub(crate) name: String,
    pub(crate) object: Arc<Object>,
    /// Whether it is one of the chosen weight files, or their projector.
    pub(crate) is_weights: bool,
    /// A digest that changes with the file's bytes, if the source can tell one version from another.
    pub(crate) version: Option<String>,
    pub(crate) hashes: Vec<ExpectedHash>,
    /// Where its blocks lie: as in the source's block manifest, or else as its tensors suggest.
    pub(crate) layout: Arc<BlockLayout>,
    /// Whether it has a hole that makes it look half-downloaded, and no hash that could show whether it is.
    pub(crate) has_hole: bool,
}

/// The files that make up a copy of a model, and those that are left out of it.
pub(crate) struct PullContents {
    /// The files to copy, weights first.
    pub(crate) files: Vec<PlannedFile>,
    pub(crate) index: Option<GeneratedIndex>,
    /// The source's other files, and its folders, which end with `/`.
    pub(crate) left_out: Vec<String>,
}

impl PullContents {
    /// Chooses the files and collects their hashes. Without the catalog of the `weights`, it leaves the weights out.
    pub(crate) async fn choose(
        transfer: &Arc<Transfer>,
        origin: &Origin,
        weights: Option<&Catalog>,
        verify: Verify,
    ) -> Result<Self> {
        let with_weights = weights.is_some();
        let mut tensor_ranges: HashMap<&str, Vec<Range<u64>>> = HashMap::new();
        for tensor in weights.iter().flat_map(|catalog| &catalog.tensors) {
            tensor_ranges.entry(&tensor.object().path).or_default().push(tensor.entry().range.clone());
        }
        let Companions { needed: mut beside, configured_weights, projector, left_out } =
            companions::find(transfer, origin).await?;
        let has_config = beside.contains_key("config.json") && origin.components.is_empty();
        let index = weights.filter(|_| has_config).and_then(|catalog| index::make(origin, catalog));
        // transformers opens an index that the config names, whatever other index lies beside it.
        let is_superseded = |name: &String| {
            index.as_ref().is_some_and(|index| index.name == *name || configured_weights.as_ref() != Some(name))
        };
        beside.retain(|name, _| Some(name) != origin.index.as_ref() || (with_weights && !is_superseded(name)));
        if beside.is_empty() && origin.format != Some(Format::Gguf) {
            let message =
                format!("{} has no config or tokenizer, which an engine needs", transfer.store.url(&origin.folder));
            transfer.counters.warn(Warning::new("no_config", message));
        }
        let weights = origin.files.iter().map(|file| (file.name.clone(), Arc::clone(&file.object))).chain(projector);
        let mut files: Vec<_> = weights.filter(|_| with_weights).collect();
        let weight_count = files.len();
        files.extend(beside);

        let objects: Vec<_> = files.iter().map(|(_, object)| Arc::clone(object)).collect();
        let verifies = verify != Verify::Nothing;
        if verifies {
            origin.check_hash_list()?;
        }
        // Gathering reads a registry's tar layers through, which is only worth it to verify them.
        let is_wanted = |object: &&Arc<Object>| verifies || object.place_in_archive().is_none();
        let hashes =
            match origin.gather_hashes(transfer, &Vec::from_iter(objects.iter().filter(is_wanted).cloned())).await {
                Err(error) if !verifies && error.code() == ErrorCode::Corrupt => ExpectedHashes::default(),
                hashes => hashes?,
            };
        let holes = companions::holes(origin, &objects).await?;
        let hole = |object: &Object| holes.get(&object.path).filter(|_| hashes.of(&object.path).is_empty());
        if let Some(error) = objects.iter().filter(|_| verifies).find_map(|object| hole(object)) {
            return Err(error.clone());
        }
        let mut layout = |object: &Object| match ExpectedBlocks::among(hashes.of(&object.path)) {
            Some(expected) if expected.file.size() == object.size => Arc::clone(&expected.file.layout),
            _ => Arc::new(BlockLayout::new(object.size, tensor_ranges.remove(&*object.path).unwrap_or_default())),
        };
        let files = files.into_iter().enumerate().map(|(position, (name, object))| PlannedFile {
            name,
            is_weights: position < weight_count,
            version: transfer.store.version_digest(&object),
            hashes: hashes.of(&object.path).to_vec(),
            layout: layout(&object),
            has_hole: hole(&object).is_some(),
            object,
        });
        Ok(Self { files: files.collect(), index, left_out })
    }
}
