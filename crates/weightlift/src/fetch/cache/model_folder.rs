//! The folders that engines are given.
//!
//! ```text
//! models/KEY/
//!   about.json    the model's source, and the cached files that the folder is made from
//!   model/        the model's files under their own names: small ones as they are, and large ones as links
//! ```

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use super::file::CachedFile;
use super::inventory::{CacheEntry, Inventory, Precision};
use super::layout::{
    Area, EntryDescription, EntryId, create_private_folder, link_atomically, root_path, write_atomically,
};
use super::lease::{Lease, SMALL_WRITE};
use super::locks::LeasedEntries;
use crate::base::error::{Error, Result};
use crate::base::text::Size;

/// Where the compile cache of this name is, in the cache folder `cache_dir`. See [`Lease::hold_compile_cache`].
pub fn compile_cache_path(cache_dir: &Path, name: &str) -> PathBuf {
    root_path(cache_dir).join(EntryId::new(Area::Compiled, name).relative_path())
}

pub(crate) struct FolderDescription {
    /// A digest that changes with anything that the folder is to hold.
    pub(crate) key: String,
    /// The model's source, without secrets.
    pub(crate) model: String,
    /// A digest that the folders of the same model's other versions share.
    pub(crate) series: Option<String>,
    /// The keys of the cached files that the folder is made from.
    pub(crate) files: Vec<String>,
}

/// A leased entry in the area of model folders. Its methods block.
pub(crate) struct FolderEntry {
    lease: Arc<Lease>,
    entry: PathBuf,
    about: EntryDescription,
}

impl Lease {
    /// Makes and leases a folder for files that belong to `model`, which the caller writes itself.
    ///
    /// Callers that give the same `key`, which must be a digest, share the folder.
    pub fn scratch_folder(self: &Arc<Self>, key: &str, model: &str) -> Result<PathBuf> {
        let description = FolderDescription { key: key.into(), model: model.into(), series: None, files: Vec::new() };
        Ok(FolderEntry::create(self, description)?.path())
    }

    /// Leases a model's folder that another lease holds now. A path that is no such folder is ignored.
    pub fn hold_model_folder(&self, folder: &Path) {
        let Some((entry, name)) = folder.parent().and_then(|entry| Some((entry, entry.file_name()?.to_str()?))) else {
            return;
        };
        let id = EntryId::new(Area::Models, name);
        if self.root.entry(&id) == entry {
            self.hold(&id);
        }
    }

    /// Evicts what is not in use until the cache is within its limit, and all that earlier releases' managers left.
    ///
    /// Returns a warning's text if what is in use passes the limit by itself.
    pub fn enforce_limit(&self) -> Result<Option<String>> {
        let failure = |error| self.root.failure(&error);
        let mut inventory = Inventory::scan(&self.root, Precision::Recent).map_err(failure)?;
        let limit = inventory.limit();
        let target = inventory.target();
        inventory.evict(Some(&self.held), |entry, bytes| entry.id.is_none() || bytes > target).map_err(failure)?;
        Ok((inventory.bytes() > limit).then(|| {
            let folder = self.root.shown();
            let bytes = Size(inventory.bytes());
            let limit = Size(limit);
            format!(
                "{bytes} of the cache in {folder} are in use, which is past its limit of {limit}; raise `cache_limit`"
            )
        }))
    }
}

impl FolderEntry {
    /// Leases the folder and the files that it is made from, and makes the folder if it is new.
    pub(crate) fn create(lease: &Arc<Lease>, description: FolderDescription) -> Result<Self> {
        let FolderDescription { key, model, series, files } = description;
        let id = EntryId::new(Area::Models, key);
        lease.hold(&id);
        files.iter().for_each(|key| lease.hold(&EntryId::new(Area::Files, key)));
        let about = EntryDescription { model, series, files, ..EntryDescription::default() };
        let folder = Self { lease: Arc::clone(lease), entry: lease.root.entry(&id), about };
        // In a cache that can only be read, the folder may be there already with all that it needs.
        if !folder.path().is_dir() {
            lease.check_writable()?;
        }
        folder.write(SMALL_WRITE, || {
            folder.about.create_entry(&folder.entry)?;
            create_private_folder(&folder.path())
        })?;
        Ok(folder)
    }

    /// The folder to give to an engine.
    pub(crate) fn path(&self) -> PathBuf {
        self.entry.join("model")
    }

    /// Where a file waits until it is whole. It is in the entry, but not in the engine's folder.
    pub(crate) fn staging_path(&self, position: usize) -> PathBuf {
        self.entry.join(format!("staged-{position}"))
    }

    /// Makes the file of this name hold these bytes. One that does already is left alone, since it may be in use.
    pub(crate) fn put_bytes(&self, name: &str, bytes: &[u8]) -> Result<()> {
        if fs::read(self.path().join(name)).is_ok_and(|found| found == bytes) {
            return Ok(());
        }
        self.put(name, bytes.len() as u64, |path| write_atomically(path, bytes))
    }

    /// Links to a cached file, all of whose blocks have just been checked.
    pub(crate) fn put_cached_file(&self, name: &str, file: &CachedFile) -> Result<()> {
        let from_root = file.mark_complete().map_err(|error| self.failure(&error))?;
        // The link is relative, so that it holds wherever the cache is mounted. The root is three folders up.
        let to_root = "../".repeat(3 + name.matches('/').count());
        self.put_link(name, &Path::new(&to_root).join(from_root))
    }

    pub(crate) fn put_link(&self, name: &str, target: &Path) -> Result<()> {
        self.put(name, 0, |path| link_atomically(path, target))
    }

    pub(crate) fn put_staged(&self, name: &str, staged: &Path) -> Result<()> {
        self.put(name, 0, |path| fs::rename(staged, path))
    }

    fn put(&self, name: &str, bytes: u64, create: impl Fn(&Path) -> io::Result<()>) -> Result<()> {
        let path = self.path().join(name);
        self.write(bytes + SMALL_WRITE, || {
            path.parent().map_or(Ok(()), create_private_folder)?;
            create(&path)
        })
    }

    fn write(&self, bytes: u64, write: impl FnMut() -> io::Result<()>) -> Result<()> {
        self.lease.evict_if_full(bytes, write).map_err(|error| self.failure(&error))
    }

    pub(crate) fn failure(&self, error: &io::Error) -> Error {
        self.lease.root.failure(error)
    }

    /// Evicts the folders of the model's other versions, and the files that only they need, unless those are in use.
    pub(crate) fn evict_other_versions(&self) -> io::Result<()> {
        let mut inventory = Inventory::scan(&self.lease.root, Precision::Recent)?;
        let is_same_model =
            |entry: &CacheEntry| entry.about.series.is_some() && entry.about.series == self.about.series;
        let evicted = inventory.evict(Some(&self.lease.held), |entry, _| is_same_model(entry))?;
        let mut unneeded: HashSet<_> = evicted.into_iter().flat_map(|folder| folder.about.files).collect();
        inventory.entries.iter().flat_map(|entry| &entry.about.files).for_each(|key| _ = unneeded.remove(key));
        let is_unneeded = |id: &EntryId| id.area == Area::Files && unneeded.contains(&id.name);
        inventory.evict(Some(&self.lease.held), |entry, _| entry.id.as_ref().is_some_and(is_unneeded)).map(drop)
    }

    /// Fails if files of this total size cannot be in the cache even after all that is not in use has been evicted.
    ///
    /// What is stored of the folder's own files counts towards that size.
    pub(crate) fn check_room(&self, size: u64) -> Result<()> {
        let root = &self.lease.root;
        let inventory = Inventory::scan(root, Precision::Recent).map_err(|error| self.failure(&error))?;
        let Some(free) = root.free_space() else { return Ok(()) };
        let leased = LeasedEntries::read(root, Some(&self.lease.held));
        let is_available = |id: &EntryId| !leased.contains(id) || self.about.files.contains(&id.name);
        let available = inventory.entries.iter().filter(|entry| entry.id.as_ref().is_none_or(is_available));
        let room = free.saturating_add(available.map(|entry| entry.bytes).sum());
        if room >= size {
            return Ok(());
        }
        let message = format!("the model takes {}, and {} is free or can be evicted", Size(size), Size(room));
        Err(self.failure(&io::Error::new(io::ErrorKind::StorageFull, message)))
    }

    /// Evicts what is not in use until `bytes` more fit in the cache, or nothing is left to evict.
    pub(crate) fn make_room(&self, bytes: u64) -> io::Result<()> {
        let mut inventory = Inventory::scan(&self.lease.root, Precision::Recent)?;
        inventory.shrink_to(inventory.target().saturating_sub(bytes), Some(&self.lease.held)).map(drop)
    }
}
