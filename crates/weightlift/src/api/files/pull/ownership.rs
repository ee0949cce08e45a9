//! Decides what a pull may do with the files that are in its folder already.
//!
//! It may replace and remove only files that an earlier pull wrote and that nobody has edited since. It never
//! leaves one model's weights with another's config or projector.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use futures_util::{StreamExt, TryStreamExt, stream};
use ring::digest::{Context, SHA256, digest};

use super::index::GeneratedIndex;
use super::projector::is_projector;
use super::target::is_plain_name;
use super::{PlannedFile, Pull, companions};
use crate::base::digest::hex;
use crate::base::error::{Error, Result};
use crate::base::runtime::blocking;
use crate::base::text::{rows, shown};
use crate::discover::resolve::is_for_one_rank;
use crate::fetch::verify::pull_record::{PullRecord, RecordedFile};
use crate::fetch::verify::sums;
use crate::format::has_weights_suffix;
use crate::store;
use crate::store::local::FileVersion;

/// A file that no pull wrote, and for which the source gives no hash, is compared with the source's only up to this size.
const COMPARED: u64 = 16 << 20;

/// What is at a name in the folder.
#[derive(Clone)]
pub(super) struct Existing {
    pub(super) version: FileVersion,
    /// Its hash, where that was worth knowing.
    pub(super) sha256: Option<String>,
    provenance: Provenance,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Provenance {
    /// As a pull wrote it.
    Pulled,
    /// Pulled, and then changed in place without growing, as a fault of the disk would change it.
    Damaged,
    Edited,
    Foreign,
}

/// What becomes of the folder's files.
#[derive(Default)]
pub(super) struct Changes {
    pub(super) record: PullRecord,
    /// The files that were looked at. One that is different by the end of the pull is not touched.
    pub(super) existing: BTreeMap<String, Existing>,
    /// The wanted files that are there already.
    pub(super) kept: BTreeSet<String>,
    /// The wanted files that are there with the right bytes, though no pull wrote those.
    pub(super) adopted: BTreeSet<String>,
    /// The user's own entries in `SHA256SUMS`, which the pull must not contradict.
    pub(super) listed: BTreeMap<String, String>,
    /// Files that are no longer part of the model.
    pub(super) removed: Vec<String>,
    /// Damaged files. They are moved out of the way, in case the change was meant.
    pub(super) set_aside: Vec<String>,
}

/// Whether an engine that is given the folder could load this file without being told to.
fn is_loaded_unasked(name: &str) -> bool {
    let is_pytorch = name.starts_with("pytorch_model") && name.ends_with(".bin");
    let is_weights = name.ends_with(".safetensors") || name.ends_with(".index.json") || is_pytorch;
    is_weights && !name.starts_with('.') && !name.contains('/')
}

/// Whether it is a model in one file, several of which may share a folder.
fn stands_alone(name: &str) -> bool {
    [".gguf", ".tensors"].iter().any(|suffix| name.ends_with(suffix))
}

/// Whether it is a model's own weights or their index, and not a file that serves those.
fn is_weights(name: &str) -> bool {
    let is_at_top = has_weights_suffix(name) && !name.contains('/');
    (is_at_top || is_loaded_unasked(name) || stands_alone(name)) && !is_projector(name)
}

/// Whether its name says only that it is the folder's model, or a shard or the index of that.
fn is_anonymous(name: &str) -> bool {
    const STEMS: [&str; 5] = ["model", "pytorch_model", "consolidated", "adapter_model", "diffusion_pytorch_model"];
    let is_shard = name.contains("-of-") || is_for_one_rank(name);
    let is_plain = |word: &str| match word {
        "safetensors" | "bin" | "index" | "json" | "of" | "rank" | "part" => true,
        _ => STEMS.contains(&word) || (is_shard && word.parse::<u32>().is_ok()),
    };
    name.split(['-', '.']).all(is_plain)
}

fn is_adapter(name: &str) -> bool {
    name.starts_with("adapter")
}

impl Pull {
    /// Fails, naming them, if files that are not the pull's own are in the way. `index` is the one to be written.
    pub(super) async fn changes(&self, wanted: &[PlannedFile], index: Option<&GeneratedIndex>) -> Result<Changes> {
        let sizes = wanted.iter().map(|file| (file.name.clone(), file.object.size));
        let sizes: BTreeMap<_, _> =
            sizes.chain(index.map(|index| (index.name.clone(), index.text.len() as u64))).collect();
        let is_model = sizes.keys().any(|name| is_loaded_unasked(name));
        let mut changes = self.look(&sizes).await?;
        let Changes { record, existing, kept, adopted, listed, removed, set_aside } = &mut changes;
        let is_rival = |name: &str| is_model && is_loaded_unasked(name) && !self.is_another_ranks(name);

        // Of the files that this pull does not bring, those that are no part of its source.
        let mut strangers = BTreeSet::new();
        for (name, found) in existing.iter() {
            let entry = record.0.get(name);
            match wanted.iter().find(|file| file.name == *name) {
                Some(file) if self.is_copy(file, found, entry).await? => drop(kept.insert(name.clone())),
                None if !sizes.contains_key(name) && !self.is_of_source(name, found, entry).await? => {
                    strangers.insert(name.as_str());
                }
                _ => {}
            }
        }
        let is_neighbour = |name: &str| self.weights.is_some() && is_weights(name) && !is_rival(name);
        let neighbours: Vec<_> = strangers.iter().copied().filter(|name| is_neighbour(name)).collect();
        // An engine would take another model's template or config for this one's.
        let is_obeyed = |name: &&str| is_model && !is_weights(name) && !is_projector(name);
        let is_mixed = !neighbours.is_empty()
            && (strangers.iter().any(is_obeyed) || self.disturbs(&neighbours, wanted, existing, kept).await?);

        let mut in_the_way = Vec::new();
        for (name, found) in existing.iter() {
            let is_same_index = index.is_some_and(|index| {
                index.name == *name && found.sha256 == Some(hex(digest(&SHA256, index.text.as_bytes())))
            });
            if kept.contains(name) || is_same_index {
                adopted.extend((found.provenance != Provenance::Pulled && !self.overwrite).then(|| name.clone()));
                continue;
            }
            let is_replaced = sizes.contains_key(name);
            let is_stranger = strangers.contains(name.as_str());
            let is_rival = !is_replaced && is_rival(name);
            let is_evicted = is_mixed && neighbours.contains(&name.as_str());
            let source = |name: &str| record.0.get(name).map(|entry| &entry.source);
            // Whether it has no place in the folder any more.
            let is_stale = match found.provenance {
                _ if is_replaced => false,
                Provenance::Edited | Provenance::Foreign => false,
                Provenance::Damaged if !is_rival => false,
                _ if !self.weights.is_some() => {
                    !is_loaded_unasked(name) && !stands_alone(name) && (is_stranger || self.has_left(name).await?)
                }
                _ if is_rival && is_anonymous(name) && self.brings_the_folders_model() => true,
                _ if !is_stranger => self.has_left(name).await?,
                _ if is_weights(name) || !(neighbours.is_empty() || is_mixed) => false,
                _ if is_model && companions::SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) => true,
                // It goes with the weights that it came with.
                _ => existing.keys().any(|other| is_weights(other) && source(other) == source(name)),
            };
            // An adapter and its base are two models, and neither is a new version of the other.
            let is_other_kind = is_rival && is_adapter(name) != sizes.keys().any(|name| is_adapter(name));
            match found.provenance {
                _ if !(is_replaced || is_rival || is_stale || is_evicted) => continue,
                _ if self.overwrite => {}
                _ if is_evicted => {
                    in_the_way.push((name, "is of another model, whose other files would mix with this one's"))
                }
                Provenance::Edited => in_the_way.push((name, "has been changed since it was pulled")),
                Provenance::Foreign if is_rival && !is_other_kind => {
                    in_the_way.push((name, "could be loaded in place of the pulled weights"))
                }
                _ if is_other_kind || (is_rival && !is_stale) => {
                    in_the_way.push((name, "is of another model, and could be loaded by mistake"))
                }
                Provenance::Pulled => {}
                Provenance::Damaged => set_aside.push(name.clone()),
                Provenance::Foreign => in_the_way.push((name, "was not written by a pull")),
            }
            removed.extend((!is_replaced).then(|| name.clone()));
        }
        let list = sums::NAME.to_owned();
        let path = self.folder.join(&list);
        let text = blocking(move || Ok(fs::read(path).unwrap_or_default())).await?;
        match sums::parse(&text, "") {
            _ if self.overwrite => {}
            Ok(_) if sums::is_signed(&text) => in_the_way.push((&list, "is signed, and cannot be added to")),
            Ok(hashes) => listed.extend(hashes.into_iter().filter(|(name, _)| !record.0.contains_key(name))),
            Err(_) => in_the_way.push((&list, "is not a list of hashes that can be added to")),
        }
        if in_the_way.is_empty() {
            return Ok(changes);
        }
        let each = rows(in_the_way.iter().map(|(name, why)| format!("{}  {why}", shown(name))));
        let message =
            format!("the pull would replace or remove files in {}{each}", shown(&self.folder.to_string_lossy()));
        Err(Error::invalid(message, "pull into an empty folder, move them away, or give --overwrite to lose them"))
    }

    /// Looks at every file that is wanted or recorded, or that an engine would load unasked.
    async fn look(&self, sizes: &BTreeMap<String, u64>) -> Result<Changes> {
        let folder = self.folder.clone();
        let wanted = sizes.clone();
        let (record, names) = blocking(move || {
            let mut record = PullRecord::read_and_upgrade(&folder, |name| wanted.contains_key(name));
            // The record is a file like any other, and must not lead out of the folder.
            let is_inside = |name: &str| {
                let mut folders = name.match_indices('/').map(|(end, _)| folder.join(&name[..end]));
                is_plain_name(name) && folders.all(|path| !path.is_symlink())
            };
            record.0.retain(|name, _| is_inside(name));
            let there = fs::read_dir(&folder).into_iter().flatten().flatten();
            let there = there.map(|entry| entry.file_name().to_string_lossy().into_owned());
            let rivals = there.filter(|name| is_loaded_unasked(name));
            let names: BTreeSet<_> = rivals.chain(wanted.into_keys()).chain(record.0.keys().cloned()).collect();
            Ok((record, names))
        })
        .await?;
        let look = |name: String| {
            let path = self.folder.join(&name);
            let entry = record.0.get(&name).cloned();
            let size = sizes.get(&name).copied();
            blocking(move || Ok(examine(&path, entry.as_ref(), size).map(|found| (name, found))))
        };
        let looks = stream::iter(names.into_iter().map(look).collect::<Vec<_>>());
        let found: Vec<_> = looks.buffer_unordered(self.settings.tuning.cores).try_collect().await?;
        Ok(Changes { record, existing: found.into_iter().flatten().collect(), ..Changes::default() })
    }

    /// Whether what is there has the bytes of the source's file.
    async fn is_copy(&self, file: &PlannedFile, found: &Existing, entry: Option<&RecordedFile>) -> Result<bool> {
        let Some(sha256) = found.sha256.as_ref().filter(|_| found.version.size == file.object.size) else {
            return Ok(false);
        };
        if !file.hashes.is_empty() {
            return Ok(file.hashes.iter().all(|hash| hash.sha256 == *sha256));
        }
        match entry.filter(|_| found.provenance == Provenance::Pulled) {
            Some(entry) => Ok(entry.version.is_some() && entry.version == file.version),
            None if file.object.size > COMPARED => Ok(false),
            None => Ok(hex(digest(&SHA256, &self.transfer.whole(&file.object).await?)) == *sha256),
        }
    }

    /// Ranks may be pulled one after another into one folder.
    fn is_another_ranks(&self, name: &str) -> bool {
        is_for_one_rank(name) && self.weights.iter().flat_map(|catalog| &catalog.files).any(|file| file.name == name)
    }

    /// Whether this pull is of a whole model whose files have no name of their own, of which a folder holds one.
    fn brings_the_folders_model(&self) -> bool {
        let is_one_shard = |name: &str| self.origin.alone && self.origin.index.is_none() && name.contains("-of-");
        self.origin.files.first().is_some_and(|file| is_anonymous(&file.name) && !is_one_shard(&file.name))
    }

    /// Whether a file came from this pull's source. Where the record does not say, its name and size do.
    async fn is_of_source(&self, name: &str, found: &Existing, entry: Option<&RecordedFile>) -> Result<bool> {
        if let Some(source) = entry.and_then(|entry| entry.source.as_ref()) {
            return Ok(*source == self.source_key());
        }
        let theirs = self.transfer.probe(&store::join(&self.origin.folder, name)).await?;
        Ok(theirs.is_some_and(|file| file.size == found.version.size))
    }

    async fn has_left(&self, name: &str) -> Result<bool> {
        Ok(self.transfer.probe(&store::join(&self.origin.folder, name)).await?.is_none())
    }

    /// Whether the pull would give the `neighbours`, weights of other models, a config or the like that is not theirs.
    async fn disturbs(
        &self,
        neighbours: &[&str],
        wanted: &[PlannedFile],
        existing: &BTreeMap<String, Existing>,
        kept: &BTreeSet<String>,
    ) -> Result<bool> {
        let need_a_config = neighbours.iter().any(|name| !name.ends_with(".gguf"));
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

/// `size` is that of the file which is wanted there. Even a file that looks unchanged is hashed, to find a disk's damage.
fn examine(path: &Path, entry: Option<&RecordedFile>, size: Option<u64>) -> Option<Existing> {
    let metadata = path.symlink_metadata().ok()?;
    let version = FileVersion::of(&metadata);
    let written = entry.and_then(|entry| entry.written);
    let may_be_pulled = entry.is_some() && written.is_none_or(|written| written.size == version.size);
    let sha256 = if metadata.is_file() && (may_be_pulled || size == Some(version.size)) { hash(path) } else { None };
    let is_small = version.size <= COMPARED;
    let provenance = match (entry, written) {
        (None | Some(RecordedFile { adopted: true, .. }), _) => Provenance::Foreign,
        (Some(entry), _) if sha256.as_ref() == Some(&entry.sha256) => Provenance::Pulled,
        (_, Some(written)) if written.inode != version.inode || written.size < version.size => Provenance::Edited,
        // Weights are cut short by accident, and a config on purpose.
        (_, Some(written)) if written.size > version.size && written.size <= COMPARED => Provenance::Edited,
        (_, None) if is_small && size != Some(version.size) => Provenance::Edited,
        _ => Provenance::Damaged,
    };
    Some(Existing { version, sha256, provenance })
}

fn hash(path: &Path) -> Option<String> {
    let mut file = File::open(path).ok()?;
    let mut sha256 = Context::new(&SHA256);
    let mut piece = vec![0; 1 << 20];
    while let read @ 1.. = file.read(&mut piece).ok()? {
        sha256.update(&piece[..read]);
    }
    Some(hex(sha256.finish()))
}
