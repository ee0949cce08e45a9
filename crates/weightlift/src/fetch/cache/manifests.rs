//! The manifests in the cache, by which a version of a model is found without its store.
//!
//! ```text
//! manifests/KEY/
//!   about.json    the model's source and, for a version that was served, the cached files that it is made from
//!   manifest      see `store::manifest`
//! ```

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;
use std::{fs, io};

use super::block::CacheBlock;
use super::eviction::discard;
use super::file::CachedFile;
use super::inventory::{CacheEntry, Inventory, Precision};
use super::layout::{Area, EntryDescription, EntryId, write_atomically};
use super::lease::{Lease, SMALL_WRITE};
use crate::base::digest::short_digest;
use crate::base::error::Result;
use crate::store::Object;
use crate::store::manifest::Manifest;

const MANIFEST: &str = "manifest";
/// The role of the version that was last loaded, filled or served.
const LATEST: &str = "latest";
/// The role of the last whole version before one that is not whole yet.
const PREVIOUS: &str = "previous";

/// The versions of one source that the cache knows, each in a role. Its methods block. No part of the stable interface.
#[derive(Clone)]
pub struct KnownVersions {
    /// A digest of the source's address, and of the options but `revision` that choose among its files.
    pub(crate) address: String,
    /// The Hub's revision, or a registry's tag or digest. Empty for other sources.
    pub(crate) revision: String,
    /// The source without secrets, which is what the cache lists the entries under.
    pub(crate) model: String,
}

impl KnownVersions {
    /// What a manifest of this source has as its `source`.
    pub(crate) fn source(&self) -> String {
        short_digest(&format!("{}\n{}", self.address, self.revision))
    }

    fn entry(&self, role: &str) -> EntryId {
        EntryId::new(Area::Manifests, short_digest(&format!("{}\n{role}", self.source())))
    }

    fn served_entry(&self, name: &str) -> EntryId {
        self.entry(&format!("served as {name}"))
    }

    /// The newest version whose weights are whole in the cache. The lease then holds it.
    pub(crate) fn latest(&self, lease: &Arc<Lease>) -> Option<Manifest> {
        [LATEST, PREVIOUS].into_iter().find_map(|role| self.hold_if_whole(lease, &self.entry(role)))
    }

    /// When the latest version was recorded.
    pub(crate) fn recorded_at(&self, lease: &Lease) -> Option<SystemTime> {
        lease.root.entry(&self.entry(LATEST)).join(MANIFEST).metadata().ok()?.modified().ok()
    }

    /// The version that was last served under `name` or, if none ever was, the latest. The lease then holds it.
    ///
    /// Returns `None` unless its weights are whole in the cache. An older version never stands in for a served one.
    pub fn last_served(&self, lease: &Arc<Lease>, name: &str) -> Option<Manifest> {
        let served = self.served_entry(name);
        if lease.root.entry(&served).exists() { self.hold_if_whole(lease, &served) } else { self.latest(lease) }
    }

    /// Records a version as the latest, which it need not be whole for. A commit can then be found by its hash too.
    pub(crate) fn set_latest(&self, lease: &Arc<Lease>, manifest: &Manifest) -> Result<()> {
        self.replace_latest(lease, manifest.clone())?;
        match manifest.commit.clone().filter(|commit| *commit != self.revision) {
            Some(revision) => Self { revision, ..self.clone() }.replace_latest(lease, manifest.clone()),
            None => Ok(()),
        }
    }

    fn replace_latest(&self, lease: &Arc<Lease>, mut manifest: Manifest) -> Result<()> {
        manifest.source = self.source();
        if let Some(earlier) = read(lease, &self.entry(LATEST)) {
            manifest.add_from(&earlier);
            // Inspecting a new version, or a load of it that is cut short, must not cost the one that works offline.
            if manifest != earlier {
                // Looking at a file leases it, and the caller's lease must not keep the earlier version.
                let brief = Arc::new(Lease::for_load(&lease.root.settings, MANIFEST)?);
                if !self.is_whole(&brief, &manifest) && self.is_whole(&brief, &earlier) {
                    self.write(&brief, &self.entry(PREVIOUS), &earlier, Vec::new())?;
                }
            }
        }
        self.write(lease, &self.entry(LATEST), &manifest, Vec::new()).map(drop)
    }

    /// Records a version as the one that was last served under `name`, and makes the lease hold all its files.
    ///
    /// Returns the keys of the files that only the version before it had, for [`Lease::evict_replaced`].
    pub fn set_served(&self, lease: &Arc<Lease>, name: &str, manifest: &Manifest) -> Result<Vec<String>> {
        let served = self.served_entry(name);
        let keys = manifest.cache_keys();
        let mut replaced = read(lease, &served).map(|earlier| earlier.cache_keys()).unwrap_or_default();
        replaced.retain(|key| !keys.contains(key));
        hold_files(lease, manifest);
        self.write(lease, &served, manifest, keys)?;
        self.set_latest(lease, manifest)?;
        Ok(replaced)
    }

    /// Stores a manifest for another process to open, and returns its path. The lease holds it and its files.
    pub fn publish(&self, lease: &Arc<Lease>, manifest: &Manifest) -> Result<PathBuf> {
        hold_files(lease, manifest);
        self.write(lease, &self.entry(&manifest.to_text().unwrap_or_default()), manifest, Vec::new())
    }

    /// Records whether the store's last answer to the caller with these credentials was a refusal.
    pub fn set_refused(&self, lease: &Lease, credentials: &str, is_refused: bool) {
        let entry = lease.root.entry(&self.refusal_entry(credentials));
        // A cache that cannot be written to forgets the refusal, which matters only in an outage that follows.
        if is_refused {
            let _ = self.description(Vec::new()).create_entry(&entry);
        } else if entry.exists() {
            let _ = discard(&lease.root, &entry);
        }
    }

    /// See [`Self::set_refused`].
    pub fn is_refused(&self, lease: &Lease, credentials: &str) -> bool {
        lease.root.entry(&self.refusal_entry(credentials)).exists()
    }

    /// Only 16 bits of a digest of the credentials reach the disk, which is too few to test guesses of a password with.
    fn refusal_entry(&self, credentials: &str) -> EntryId {
        self.entry(&format!("refused to {}", &short_digest(credentials)[..4]))
    }

    fn hold_if_whole(&self, lease: &Arc<Lease>, id: &EntryId) -> Option<Manifest> {
        let manifest = read(lease, id).filter(|manifest| self.is_whole(lease, manifest))?;
        lease.hold(id);
        hold_files(lease, &manifest);
        Some(manifest)
    }

    /// Whether every block of the weights is there. Their bytes are checked when they are read.
    fn is_whole(&self, lease: &Arc<Lease>, manifest: &Manifest) -> bool {
        let is_stored = |object: Object| match (object.stamp(), manifest.identity(&object)) {
            (Some(stamp), _) => stamp.path().metadata().is_ok_and(|found| stamp.matches(&found)),
            (None, Some(identity)) => {
                let about = EntryDescription { size: object.size, ..self.description(Vec::new()) };
                let file = Arc::new(CachedFile::new(lease, identity.cache_key(), about));
                CacheBlock::all(&file).all(|block| block.is_stored())
            }
            (None, None) => false,
        };
        manifest.weights().all(is_stored)
    }

    fn description(&self, files: Vec<String>) -> EntryDescription {
        EntryDescription { model: self.model.clone(), files, ..EntryDescription::default() }
    }

    /// Leases the entry, and makes it hold the manifest. Returns the manifest's path.
    fn write(&self, lease: &Lease, id: &EntryId, manifest: &Manifest, files: Vec<String>) -> Result<PathBuf> {
        lease.hold(id);
        let entry = lease.root.entry(id);
        let path = entry.join(MANIFEST);
        if read(lease, id).as_ref() == Some(manifest) {
            return Ok(path);
        }
        lease.check_writable()?;
        let about = self.description(files);
        let write = || {
            let text =
                manifest.to_text().ok_or_else(|| io::Error::other("the Hub's cache has a path that is not text"))?;
            about.replace_entry(&entry)?;
            write_atomically(&path, text.as_bytes())
        };
        lease.evict_if_full(SMALL_WRITE, write).map_err(|error| lease.root.failure(&error))?;
        Ok(path)
    }
}

fn read(lease: &Lease, id: &EntryId) -> Option<Manifest> {
    Manifest::from_text(&fs::read_to_string(lease.root.entry(id).join(MANIFEST)).ok()?)
}

fn hold_files(lease: &Lease, manifest: &Manifest) {
    manifest.cache_keys().into_iter().for_each(|key| lease.hold(&EntryId::new(Area::Files, key)));
    // What was found in a registry's tar layers is kept among the models' folders.
    let folders = lease.root.path.join(Area::Models.folder_name());
    let layer_folder = |object: Object| match object.stamp() {
        Some(stamp) => Some(stamp.path().strip_prefix(&folders).ok()?.iter().next()?.to_str()?.to_owned()),
        None => Some(object.place_in_archive()?.0.cache_key()),
    };
    let keys: HashSet<_> = manifest.listed_files().filter_map(layer_folder).collect();
    keys.into_iter().for_each(|key| lease.hold(&EntryId::new(Area::Models, key)));
}

impl Lease {
    /// Evicts the files with these keys, and the folders made from them, unless another served version has them.
    ///
    /// Returns whether that is done. Otherwise some are still in use, and it is worth calling again.
    pub fn evict_replaced(&self, keys: &[String]) -> bool {
        let Ok(mut inventory) = Inventory::scan(&self.root, Precision::Recent) else { return true };
        let area = |entry: &CacheEntry| entry.id.as_ref().map(|id| id.area);
        let mut unneeded: HashSet<_> = keys.iter().cloned().collect();
        let served = inventory.entries.iter().filter(|entry| area(entry) == Some(Area::Manifests));
        served.flat_map(|entry| &entry.about.files).for_each(|key| _ = unneeded.remove(key));
        let is_unneeded = |entry: &CacheEntry| match &entry.id {
            Some(EntryId { area: Area::Files, name }) => unneeded.contains(name),
            _ => entry.about.files.iter().any(|key| unneeded.contains(key)),
        };
        inventory.evict(Some(&self.held), |entry, _| is_unneeded(entry)).is_err()
            || !inventory.entries.iter().any(is_unneeded)
    }
}
