//! Removes entries: to keep the cache within its limit, to free a full disk, or because the user asks.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::inventory::{CacheEntry, Inventory, Precision};
use super::layout::{BLOCK, CacheRoot, is_disk_full, unique_name};
use super::legacy;
use super::locks::{EvictionLock, LeasedEntries, OwnEntries};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::Size;

impl Inventory {
    /// Offers each entry that is not leased to `should_evict`, the least recently used first, together with the bytes
    /// that the cache holds by then. Returns the entries that were evicted.
    pub(super) fn evict(
        &mut self,
        own: Option<&OwnEntries>,
        mut should_evict: impl FnMut(&CacheEntry, u64) -> bool,
    ) -> io::Result<Vec<CacheEntry>> {
        let mut bytes = self.bytes();
        if !self.entries.iter().any(|entry| should_evict(entry, bytes)) {
            return Ok(Vec::new());
        }
        // Even the trash may be absent, if only an earlier release has used this cache.
        let _ = self.root.create();
        let lock = EvictionLock::acquire(&self.root);
        let leased = LeasedEntries::read(&self.root, own);
        let is_chosen = |entry: &mut CacheEntry| {
            let is_chosen = !entry.id.as_ref().is_some_and(|id| leased.contains(id)) && should_evict(entry, bytes);
            bytes -= if is_chosen { entry.bytes } else { 0 };
            is_chosen
        };
        let evicted: Vec<_> = self.entries.extract_if(.., is_chosen).collect();
        let folders = evicted.iter().flat_map(|entry| &entry.folders);
        let trashed: Vec<_> = folders.map(|folder| move_to_trash(&self.root, folder)).collect();
        drop(lock);
        // Deleting large files is slow, so it is done once other processes no longer wait.
        let deleted: Vec<_> = trashed.into_iter().map(|trashed| delete(&trashed?)).collect();
        legacy::remove_empty_folders(&self.root);
        deleted.into_iter().collect::<io::Result<()>>().map(|()| evicted)
    }

    /// Evicts the least recently used entries until the cache holds at most `most` bytes, or only leased ones are left.
    pub(super) fn shrink_to(&mut self, most: u64, own: Option<&OwnEntries>) -> io::Result<Vec<CacheEntry>> {
        self.evict(own, |_, bytes| bytes > most)
    }
}

/// Removes an entry's folder whether or not it is leased.
pub(super) fn discard(root: &CacheRoot, folder: &Path) -> io::Result<()> {
    delete(&move_to_trash(root, folder)?)
}

/// Takes the folder away in one step, so that a kill cannot leave half an entry. Returns where it is now.
fn move_to_trash(root: &CacheRoot, folder: &Path) -> io::Result<PathBuf> {
    let trashed = root.trash().join(unique_name());
    // A rename can fail on a full disk, or in a lower layer of a container's file system.
    fs::rename(folder, &trashed).or_else(|_| delete(folder)).map(|()| trashed)
}

fn delete(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        // Another process is deleting it too, or was still writing there. The next scan empties the trash.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) => Ok(()),
        outcome => outcome,
    }
}

/// Runs a write of about `bytes`. For as long as it finds the disk full, entries are evicted and it is tried again.
pub(super) fn evict_if_full<T>(
    root: &CacheRoot,
    own: Option<&OwnEntries>,
    bytes: u64,
    mut write: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    loop {
        match write() {
            Err(error) if is_disk_full(&error) => {}
            outcome => return outcome,
        }
        let evicted = Inventory::scan(root, Precision::Recent)
            .and_then(|mut inventory| inventory.shrink_to(inventory.bytes().saturating_sub(bytes), own));
        if !evicted.is_ok_and(|evicted| !evicted.is_empty()) {
            // Another thread or process may have just evicted all that could go.
            return write();
        }
    }
}

/// What happens to a model that is larger than the cache's limit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Oversized {
    KeepPart,
    /// An engine that opens the files itself needs all of them, so the limit gives way while they are leased.
    KeepWhole,
}

/// The bytes that a load may still write before it measures the whole cache again.
#[derive(Default)]
pub(super) struct WriteAllowance(u64);

impl WriteAllowance {
    /// Evicts other entries until `bytes` fit. `wait_for_writes` must return once the bytes that were taken earlier are
    /// on the disk, so that they are measured.
    pub(super) fn take(
        &mut self,
        root: &CacheRoot,
        own: &OwnEntries,
        bytes: u64,
        oversized: Oversized,
        wait_for_writes: impl FnOnce(),
    ) -> Result<()> {
        if self.0 < bytes {
            wait_for_writes();
            let failure = |error| root.failure(&error);
            let mut inventory = Inventory::scan(root, Precision::Recent).map_err(failure)?;
            let limit = inventory.limit();
            let target = inventory.target();
            inventory.shrink_to(target.saturating_sub(bytes), Some(own)).map_err(failure)?;
            // Other processes write too, so no load takes much at a time.
            let portion = (target / 64).max(2 * BLOCK);
            self.0 = match limit.saturating_sub(inventory.bytes()) {
                room if room >= bytes => room.min(portion),
                _ if oversized == Oversized::KeepWhole => portion,
                _ => return Err(does_not_fit(root, limit)),
            };
        }
        self.0 -= bytes;
        Ok(())
    }
}

fn does_not_fit(root: &CacheRoot, limit: u64) -> Error {
    let message = format!(
        "the model does not fit in the cache in {}, whose limit is {}, beside what is in use",
        root.shown(),
        Size(limit)
    );
    Error::new(ErrorCode::TooLarge, message, "raise `cache_limit`, or use a larger disk")
}
