//! Decides what a pull may do with the files that are in its folder already.
//!
//! Without `--overwrite`, it may replace and remove only files that an earlier pull wrote and that nobody has edited
//! since. It never leaves one pulled model's weights with another's config or projector (a GGUF model's `mmproj` file).

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::contents::PlannedFile;
use super::existing::{ExistingFile, MAX_SMALL_FILE_BYTES, Provenance, examine};
use super::index::GeneratedIndex;
use super::projector::is_projector;
use super::target::{Changes, is_plain_name};
use super::{Pull, companions};
use crate::base::digest::sha256_hex;
use crate::base::error::{Error, Result};
use crate::base::runtime::blocking;
use crate::base::text::{rows, shown};
use crate::discover::resolve::{Component, USUAL_STEMS, is_for_one_rank, is_loaded_by_default, is_self_contained};
use crate::fetch::verify::blocks::{self, BlockManifest};
use crate::fetch::verify::pull_record::{PullRecord, RecordedFile};
use crate::fetch::verify::sums;
use crate::format::{has_gguf_suffix, has_weights_suffix};
use crate::store;

/// Whether a library could load this file, in the folder of one of these components, without being told to.
fn is_loaded_as_component(name: &str, components: &[Component]) -> bool {
    let (folder, own) = store::split(name);
    is_loaded_by_default(own) && components.iter().any(|component| component.folder == folder)
}

/// Whether the name is that of a model's weights or their index, rather than a config, a projector or the like.
fn is_weights(name: &str) -> bool {
    let is_at_top = has_weights_suffix(name) && !name.contains('/');
    (is_at_top || is_loaded_by_default(name) || is_self_contained(name)) && !is_projector(name)
}

/// Whether the name is a generic one for weights, their shards or their index, such as `model.safetensors`.
fn has_generic_name(name: &str) -> bool {
    let is_shard = name.contains("-of-") || is_for_one_rank(name);
    let is_plain = |word: &str| match word {
        "safetensors" | "bin" | "index" | "json" | "of" | "rank" | "part" => true,
        _ => USUAL_STEMS.contains(&word) || (is_shard && word.parse::<u32>().is_ok()),
    };
    store::split(name).1.split(['-', '.']).all(is_plain)
}

fn is_adapter(name: &str) -> bool {
    name.starts_with("adapter")
}

impl Pull {
    /// Decides which existing files are kept, replaced, removed or set aside. `index` is the one to be written.
    ///
    /// It fails, naming the files, if it would have to replace or remove any that are not the pull's own.
    pub(super) async fn plan_changes(&self, wanted: &[PlannedFile], index: Option<&GeneratedIndex>) -> Result<Changes> {
        let sizes = wanted.iter().map(|file| (file.name.clone(), file.object.size));
        let sizes: BTreeMap<_, _> =
            sizes.chain(index.map(|index| (index.name.clone(), index.text.len() as u64))).collect();
        let brings_default_weights = sizes.keys().any(|name| is_loaded_by_default(name));
        let mut changes = self.examine_folder(&sizes).await?;
        let Changes { record, manifest, existing, kept, adopted, listed, removed, set_aside } = &mut changes;
        // A rival is a file that an engine could load in place of the pulled weights.
        let is_rival = |name: &str| {
            (brings_default_weights && is_loaded_by_default(name) && !self.is_another_ranks(name))
                || is_loaded_as_component(name, &self.origin.components)
        };

        // The existing files that this pull does not bring, and that did not come from its source.
        let mut from_other_sources = BTreeSet::new();
        for (name, found) in existing.iter() {
            let entry = record.0.get(name);
            match wanted.iter().find(|file| file.name == *name) {
                Some(file) if self.is_copy(file, found, entry).await? => drop(kept.insert(name.clone())),
                None if !sizes.contains_key(name) && !self.is_of_source(name, found, entry).await? => {
                    from_other_sources.insert(name.as_str());
                }
                _ => {}
            }
        }
        // Other models' weights may stay, unless their companion files would mix with this model's.
        let is_other_weights = |name: &str| self.weights.is_some() && is_weights(name) && !is_rival(name);
        let other_weights: Vec<_> = from_other_sources.iter().copied().filter(|name| is_other_weights(name)).collect();
        // An engine would take another model's template or config for this one's.
        let would_be_picked_up = |name: &&str| brings_default_weights && !is_weights(name) && !is_projector(name);
        let is_mixed = !other_weights.is_empty()
            && (from_other_sources.iter().any(would_be_picked_up)
                || self.would_affect(&other_weights, wanted, existing, kept).await?);

        let mut conflicts = Vec::new();
        for (name, found) in existing.iter() {
            let is_same_index = index
                .is_some_and(|index| index.name == *name && found.sha256 == Some(sha256_hex(index.text.as_bytes())));
            if kept.contains(name) || is_same_index {
                adopted.extend((found.provenance != Provenance::Pulled && !self.overwrite).then(|| name.clone()));
                continue;
            }
            let is_replaced = sizes.contains_key(name);
            let is_from_other_source = from_other_sources.contains(name.as_str());
            let is_rival = !is_replaced && is_rival(name);
            let is_evicted = is_mixed && other_weights.contains(&name.as_str());
            let source = |name: &str| record.0.get(name).map(|entry| &entry.source);
            // Whether it has no place in the folder any more.
            let is_stale = match found.provenance {
                _ if is_replaced => false,
                // Someone may want what they wrote, and damage may have been deliberate.
                Provenance::Edited | Provenance::Foreign => false,
                Provenance::Damaged if !is_rival => false,
                // A pull of the small files alone leaves all weights as they are.
                _ if self.weights.is_none() => {
                    !is_loaded_by_default(name)
                        && !is_self_contained(name)
                        && (is_from_other_source || self.is_gone_from_source(name).await?)
                }
                // An earlier save of the same model, such as its shards before a reshard.
                _ if is_rival && has_generic_name(name) && self.pulls_generically_named_model() => true,
                // A file of this source stays for as long as the source has it.
                _ if !is_from_other_source => self.is_gone_from_source(name).await?,
                // A folder holds one pipeline, whose components would take the last one's files for their own.
                _ if !self.origin.components.is_empty() && name.contains('/') => true,
                // Another model's weights stay, and so do its other files if it can share the folder.
                _ if is_weights(name) || !(other_weights.is_empty() || is_mixed) => false,
                // An engine would take another model's config or template for this one's.
                _ if brings_default_weights && companions::SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) => true,
                // Any other file is removed along with the weights that it was pulled with.
                _ => existing.keys().any(|other| is_weights(other) && source(other) == source(name)),
            };
            // An adapter and its base are two models, and neither is a new version of the other.
            let is_other_kind = is_rival && is_adapter(name) != sizes.keys().any(|name| is_adapter(name));
            // The file is in the way unless the first arm holds. It may then go only if it is the pull's own.
            match found.provenance {
                _ if !(is_replaced || is_rival || is_stale || is_evicted) => continue,
                _ if self.overwrite => {}
                _ if is_evicted => {
                    conflicts.push((name, "is of another model, whose other files would mix with this one's"))
                }
                Provenance::Edited => conflicts.push((name, "has been changed since it was pulled")),
                Provenance::Foreign if is_rival && !is_other_kind => {
                    conflicts.push((name, "could be loaded in place of the pulled weights"))
                }
                _ if is_other_kind || (is_rival && !is_stale) => {
                    conflicts.push((name, "is of another model, and could be loaded by mistake"))
                }
                Provenance::Pulled => {}
                Provenance::Damaged => set_aside.push(name.clone()),
                Provenance::Foreign => conflicts.push((name, "was not written by a pull")),
            }
            removed.extend((!is_replaced).then(|| name.clone()));
        }
        let list = sums::NAME.to_owned();
        let path = self.folder.join(&list);
        let read = blocking(move || Ok(fs::read(path))).await?;
        let is_unreadable = read.as_ref().is_err_and(|error| error.kind() != std::io::ErrorKind::NotFound)
            && self.folder.join(&list).symlink_metadata().is_ok();
        let text = read.unwrap_or_default();
        match sums::parse(&text, "") {
            _ if self.overwrite => {}
            _ if is_unreadable => conflicts.push((&list, "cannot be read, so its entries would be lost")),
            Ok(_) if sums::is_signed(&text) => conflicts.push((&list, "is signed, and cannot be added to")),
            Ok(hashes) => listed.extend(hashes.into_iter().filter(|(name, _)| !record.0.contains_key(name))),
            Err(_) => conflicts.push((&list, "is not a list of hashes that can be added to")),
        }
        let manifest_name = blocks::NAME.to_owned();
        let path = self.folder.join(&manifest_name);
        let read = move || {
            let parse = || fs::read(&path).ok().and_then(|text| BlockManifest::parse(&text, "").ok());
            Ok(path.symlink_metadata().is_ok().then(parse))
        };
        match blocking(read).await? {
            Some(Some(BlockManifest::Complete(files))) => *manifest = files,
            _ if self.overwrite => {}
            Some(Some(BlockManifest::Unfinished { .. })) => {
                conflicts.push((&manifest_name, "says that a push or save into this folder is unfinished"))
            }
            None | Some(Some(BlockManifest::Later(_))) => {}
            // Where a pull has been before, one that cannot be parsed is that pull's own, and is damaged.
            Some(None) if !record.0.is_empty() => {}
            Some(None | Some(BlockManifest::Foreign)) => conflicts.push((&manifest_name, "was not written by a pull")),
        }
        if conflicts.is_empty() {
            return Ok(changes);
        }
        let each = rows(conflicts.iter().map(|(name, why)| format!("{}  {why}", shown(name))));
        let message =
            format!("the pull would replace or remove files in {}{each}", shown(&self.folder.to_string_lossy()));
        Err(Error::invalid(message, "pull into an empty folder, move them away, or give --overwrite to lose them"))
    }

    /// Reads the pull record, and examines every file that is wanted or recorded, or that an engine would load by
    /// default.
    ///
    /// `sizes` has the size of each wanted file.
    async fn examine_folder(&self, sizes: &BTreeMap<String, u64>) -> Result<Changes> {
        let folder = self.folder.clone();
        let wanted = sizes.clone();
        let components = self.origin.components.clone();
        let (record, names) = blocking(move || {
            let mut record = PullRecord::read_and_upgrade(&folder, |name| wanted.contains_key(name));
            // Anyone may have edited the record, so ignore its names that lead out of the folder.
            let is_inside = |name: &str| {
                let mut folders = name.match_indices('/').map(|(end, _)| folder.join(&name[..end]));
                is_plain_name(name) && folders.all(|path| !path.is_symlink())
            };
            record.0.retain(|name, _| is_inside(name));
            let names_in = |inner: &str| {
                let entries = fs::read_dir(folder.join(inner)).into_iter().flatten().flatten();
                entries.map(|entry| store::join(inner, &entry.file_name().to_string_lossy())).collect::<Vec<_>>()
            };
            let nested = components.iter().flat_map(|component| names_in(&component.folder));
            let nested = nested.filter(|name| is_loaded_as_component(name, &components) && is_inside(name));
            let rivals = names_in("").into_iter().filter(|name| is_loaded_by_default(name)).chain(nested);
            let names: BTreeSet<_> = rivals.chain(wanted.into_keys()).chain(record.0.keys().cloned()).collect();
            Ok((record, names))
        })
        .await?;
        let examine_file = |name: String| {
            let path = self.folder.join(&name);
            let entry = record.0.get(&name).cloned();
            let size = sizes.get(&name).copied();
            blocking(move || Ok(examine(&path, entry.as_ref(), size).map(|found| (name, found))))
        };
        let examinations = stream::iter(names.into_iter().map(examine_file).collect::<Vec<_>>());
        let found: Vec<_> = examinations.buffer_unordered(self.settings.tuning.cores).try_collect().await?;
        Ok(Changes { record, existing: found.into_iter().flatten().collect(), ..Changes::default() })
    }

    /// Whether the existing file has the same bytes as the source's.
    async fn is_copy(&self, file: &PlannedFile, found: &ExistingFile, entry: Option<&RecordedFile>) -> Result<bool> {
        let Some(sha256) = found.sha256.as_ref().filter(|_| found.version.size == file.object.size) else {
            return Ok(false);
        };
        if !file.hashes.is_empty() {
            return Ok(file.hashes.iter().all(|hash| hash.sha256 == *sha256));
        }
        match entry.filter(|_| found.provenance == Provenance::Pulled) {
            Some(entry) => Ok(entry.version.is_some() && entry.version == file.version),
            None if file.object.size > MAX_SMALL_FILE_BYTES => Ok(false),
            None => Ok(sha256_hex(&self.transfer.whole(&file.object).await?) == *sha256),
        }
    }

    /// Whether the name is that of a per-rank file of the same source. Ranks may be pulled one by one into one folder.
    fn is_another_ranks(&self, name: &str) -> bool {
        is_for_one_rank(name) && self.weights.iter().flat_map(|catalog| &catalog.files).any(|file| file.name == name)
    }

    /// Whether this pull is of a whole model under generic file names. A folder can hold only one such model.
    fn pulls_generically_named_model(&self) -> bool {
        let is_one_shard =
            |name: &str| self.origin.source_is_file && self.origin.index.is_none() && name.contains("-of-");
        self.origin.files.first().is_some_and(|file| has_generic_name(&file.name) && !is_one_shard(&file.name))
    }

    /// Whether a file came from this pull's source. If the record does not say, a file there of the same name and size
    /// counts.
    async fn is_of_source(&self, name: &str, found: &ExistingFile, entry: Option<&RecordedFile>) -> Result<bool> {
        if let Some(source) = entry.and_then(|entry| entry.source.as_ref()) {
            return Ok(*source == self.source_key());
        }
        let theirs = self.transfer.probe(&store::join(&self.origin.folder, name)).await?;
        Ok(theirs.is_some_and(|file| file.size == found.version.size))
    }

    /// Whether the source no longer has a file of this name.
    async fn is_gone_from_source(&self, name: &str) -> Result<bool> {
        Ok(self.transfer.probe(&store::join(&self.origin.folder, name)).await?.is_none())
    }

    /// Whether the pull would add or change a config or the like that engines would apply to `other_weights` too.
    async fn would_affect(
        &self,
        other_weights: &[&str],
        wanted: &[PlannedFile],
        existing: &BTreeMap<String, ExistingFile>,
        kept: &BTreeSet<String>,
    ) -> Result<bool> {
        let need_a_config = other_weights.iter().any(|name| !has_gguf_suffix(name));
        for file in wanted.iter().filter(|file| !is_weights(&file.name) && !kept.contains(&file.name)) {
            let is_new = match existing.get(&file.name) {
                Some(found) => !self.is_copy(file, found, None).await?,
                None => need_a_config && !is_projector(&file.name),
            };
            if is_new {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
