//! Decides what a pull may do with the files that are in its folder already.
//!
//! It may replace and remove only files that an earlier pull wrote and that nobody has edited since.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use futures_util::{StreamExt, TryStreamExt, stream};
use ring::digest::{Context, SHA256, digest};

use super::record::{Entry, Record};
use super::target::is_plain_name;
use super::{Pull, Wanted};
use crate::digest::hex;
use crate::resolve::is_for_one_rank;
use crate::session::blocking;
use crate::store;
use crate::store::local::FileVersion;
use crate::text::{rows, shown};
use crate::verify::{Verify, sums};
use crate::{Error, Result};

/// A stranger's file with no hash on offer is compared with the source's only up to this size.
const COMPARED: u64 = 16 << 20;

/// What is at a name in the folder.
#[derive(Clone)]
pub(super) struct Existing {
    pub(super) version: FileVersion,
    /// Its hash, where that was worth knowing.
    pub(super) sha256: Option<String>,
    standing: Standing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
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
    pub(super) record: Record,
    /// The files that were looked at. One that is different by the end of the pull is not touched.
    pub(super) existing: BTreeMap<String, Existing>,
    /// The wanted files that are there already.
    pub(super) kept: BTreeSet<String>,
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

fn is_adapter(name: &str) -> bool {
    name.starts_with("adapter")
}

impl Pull {
    /// Fails, naming them, if files that are not the pull's own are in the way. `index` is the one to be written.
    pub(super) async fn changes(&self, wanted: &[Wanted], index: Option<&(String, String)>) -> Result<Changes> {
        let sizes = wanted.iter().map(|file| (file.name.clone(), file.object.size));
        let sizes: BTreeMap<_, _> = sizes.chain(index.map(|(name, text)| (name.clone(), text.len() as u64))).collect();
        let is_model = sizes.keys().any(|name| is_loaded_unasked(name));
        let mut changes = self.look(&sizes, is_model).await?;
        let Changes { record, existing, kept, removed, set_aside } = &mut changes;

        let mut in_the_way = Vec::new();
        for (name, found) in existing.iter() {
            let entry = record.0.get(name);
            let is_replaced = match wanted.iter().find(|file| file.name == *name) {
                Some(file) if self.is_copy(file, found, entry).await? => {
                    kept.insert(name.clone());
                    continue;
                }
                Some(_) => true,
                None => sizes.contains_key(name),
            };
            let is_rival = !is_replaced && is_model && is_loaded_unasked(name) && !self.is_another_ranks(name);
            let is_stale = match entry.filter(|_| !is_replaced && !is_rival && found.standing == Standing::Pulled) {
                Some(entry) => self.is_stale(name, entry, is_model).await?,
                None => false,
            };
            let is_same_index = index.is_some_and(|(index, text)| {
                index == name && found.sha256 == Some(hex(digest(&SHA256, text.as_bytes())))
            });
            // An adapter and its base are two models, and neither is a new version of the other.
            let is_other_kind = is_rival && is_adapter(name) != sizes.keys().any(|name| is_adapter(name));
            match found.standing {
                _ if !(is_replaced || is_rival || is_stale) || is_same_index => continue,
                _ if self.options.overwrite => {}
                _ if is_other_kind => in_the_way.push((name, "is of another model, and could be loaded by mistake")),
                Standing::Pulled => {}
                Standing::Damaged => set_aside.push(name.clone()),
                Standing::Edited => in_the_way.push((name, "has been changed since it was pulled")),
                Standing::Foreign if is_rival => {
                    in_the_way.push((name, "could be loaded in place of the pulled weights"))
                }
                Standing::Foreign => in_the_way.push((name, "was not written by a pull")),
            }
            removed.extend((!is_replaced).then(|| name.clone()));
        }
        let list = sums::NAME.to_owned();
        let path = self.folder.join(&list);
        if !self.options.overwrite
            && blocking(move || Ok(fs::read(path).is_ok_and(|text| sums::parse(&text, "").is_err()))).await?
        {
            in_the_way.push((&list, "is not a list of hashes that can be added to"));
        }
        if in_the_way.is_empty() {
            return Ok(changes);
        }
        let each = rows(in_the_way.iter().map(|(name, why)| format!("{}  {why}", shown(name))));
        let message =
            format!("the pull would replace or remove files in {}{each}", shown(&self.folder.to_string_lossy()));
        Err(Error::invalid(message, "pull into an empty folder, move them away, or give --overwrite to lose them"))
    }

    /// Looks at every file that is wanted or recorded and, for a model that engines find unasked, at its rivals.
    async fn look(&self, sizes: &BTreeMap<String, u64>, is_model: bool) -> Result<Changes> {
        let (folder, wanted) = (self.folder.clone(), sizes.clone());
        let (record, names) = blocking(move || {
            let mut record = Record::read_and_upgrade(&folder, |name| wanted.contains_key(name));
            // The record is a file like any other, and must not lead out of the folder.
            let is_inside = |name: &str| {
                let mut folders = name.match_indices('/').map(|(end, _)| folder.join(&name[..end]));
                is_plain_name(name) && folders.all(|path| !path.is_symlink())
            };
            record.0.retain(|name, _| is_inside(name));
            let there = fs::read_dir(&folder).into_iter().flatten().flatten();
            let there = there.map(|entry| entry.file_name().to_string_lossy().into_owned());
            let rivals = there.filter(|name| is_model && is_loaded_unasked(name));
            let names: BTreeSet<_> = rivals.chain(wanted.into_keys()).chain(record.0.keys().cloned()).collect();
            Ok((record, names))
        })
        .await?;
        let trusts = !self.options.rehash && self.settings.verify != Verify::Everything;
        let look = |name: String| {
            let (path, entry, size) =
                (self.folder.join(&name), record.0.get(&name).cloned(), sizes.get(&name).copied());
            blocking(move || Ok(examine(&path, entry.as_ref(), size, trusts).map(|found| (name, found))))
        };
        let looks = stream::iter(names.into_iter().map(look).collect::<Vec<_>>());
        let found: Vec<_> = looks.buffer_unordered(self.settings.tuning.cores).try_collect().await?;
        Ok(Changes { record, existing: found.into_iter().flatten().collect(), ..Changes::default() })
    }

    /// Whether what is there has the bytes of the source's file.
    async fn is_copy(&self, file: &Wanted, found: &Existing, entry: Option<&Entry>) -> Result<bool> {
        let Some(sha256) = found.sha256.as_ref().filter(|_| found.version.size == file.object.size) else {
            return Ok(false);
        };
        if !file.offers.is_empty() {
            return Ok(file.offers.iter().all(|offer| offer.sha256 == *sha256));
        }
        match entry.filter(|_| found.standing == Standing::Pulled) {
            Some(entry) => Ok(entry.version.is_some() && entry.version == file.version),
            None if file.object.size > COMPARED => Ok(false),
            None => Ok(hex(digest(&SHA256, &self.transfer.whole(&file.object).await?)) == *sha256),
        }
    }

    /// Ranks may be pulled one after another into one folder.
    fn is_another_ranks(&self, name: &str) -> bool {
        is_for_one_rank(name) && self.catalog.files.iter().any(|file| file.name == name)
    }

    /// Whether a pulled file that this pull does not bring has no place in the folder any more.
    async fn is_stale(&self, name: &str, entry: &Entry, is_model: bool) -> Result<bool> {
        if !self.options.weights && (is_loaded_unasked(name) || stands_alone(name)) {
            return Ok(false);
        }
        if entry.source.as_ref() != Some(&self.source_key()) {
            // A template or a config of the model that is being replaced would still be obeyed.
            return Ok((is_model || !self.options.weights) && !stands_alone(name));
        }
        Ok(self.transfer.probe(&store::join(&self.origin.folder, name)).await?.is_none())
    }
}

/// `size` is that of the file which is wanted there. Unless it `trusts`, it hashes even a file that looks unchanged.
fn examine(path: &Path, entry: Option<&Entry>, size: Option<u64>, trusts: bool) -> Option<Existing> {
    let metadata = path.symlink_metadata().ok()?;
    let version = FileVersion::of(&metadata);
    let written = entry.and_then(|entry| entry.written);
    let may_be_pulled = entry.is_some() && written.is_none_or(|written| written.size == version.size);
    let sha256 = match entry {
        Some(entry) if trusts && written == Some(version) => Some(entry.sha256.clone()),
        _ if metadata.is_file() && (may_be_pulled || size == Some(version.size)) => hash(path),
        _ => None,
    };
    let is_small = version.size <= COMPARED;
    let standing = match (entry, written) {
        (None, _) => Standing::Foreign,
        (Some(entry), _) if sha256.as_ref() == Some(&entry.sha256) => Standing::Pulled,
        (_, Some(written)) if written.inode != version.inode || written.size < version.size => Standing::Edited,
        // Weights are cut short by accident, and a config on purpose.
        (_, Some(written)) if written.size > version.size && written.size <= COMPARED => Standing::Edited,
        (_, None) if is_small && size != Some(version.size) => Standing::Edited,
        _ => Standing::Damaged,
    };
    Some(Existing { version, sha256, standing })
}

fn hash(path: &Path) -> Option<String> {
    let (mut file, mut sha256, mut piece) = (File::open(path).ok()?, Context::new(&SHA256), vec![0; 1 << 20]);
    while let read @ 1.. = file.read(&mut piece).ok()? {
        sha256.update(&piece[..read]);
    }
    Some(hex(sha256.finish()))
}
