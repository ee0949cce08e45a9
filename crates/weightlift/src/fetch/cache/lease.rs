//! Leases, which keep the entries that a process needs from being evicted. `locks.rs` has the protocol.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use super::eviction::evict_if_full;
use super::layout::{Area, CacheRoot, EntryId, children, is_locked, no_cache};
use super::legacy;
use super::locks::{LONGEST_EVICTION, LeaseFile, OwnEntries};
use crate::base::digest::short_digest;
use crate::base::error::Result;
use crate::base::memory::lock;
use crate::request::options::{CacheSettings, OpenOptions};

/// Enough free space for a few folders and small files.
pub(super) const SMALL_WRITE: u64 = 1 << 20;

/// Keeps entries of the cache from being evicted until it is dropped. Its methods block.
pub struct Lease {
    pub(super) root: CacheRoot,
    /// The error says why the cache can only be read.
    file: Result<LeaseFile>,
    /// The same list as in the file.
    pub(super) held: OwnEntries,
    /// Whether an eviction has kept its lock too long. No more time is spent on waiting until the lock is seen free.
    gave_up_waiting: AtomicBool,
    /// An inference engine can hold its entries for days, so they count as used when it ends. A load is too short for
    /// that to matter.
    marks_use_on_drop: bool,
}

impl Lease {
    /// A lease on nothing yet, in the cache that the options or the environment name. That cache need not be writable.
    pub fn new(options: &OpenOptions) -> Result<Self> {
        let mut lease = Self::with_prefix(&options.cache()?.ok_or_else(no_cache)?, "holder".into())?;
        lease.marks_use_on_drop = true;
        // The last release's `serve` left copies of models here that other users could read.
        legacy::close_manager_leftovers(&lease.root.settings.dir);
        Ok(lease)
    }

    /// A lease that other loads of the same source can recognise.
    pub(super) fn for_load(settings: &CacheSettings, source: &str) -> Result<Self> {
        Self::with_prefix(settings, short_digest(source))
    }

    fn with_prefix(settings: &CacheSettings, prefix: String) -> Result<Self> {
        let root = CacheRoot::open(settings)?;
        let file = evict_if_full(&root, None, SMALL_WRITE, || LeaseFile::create(&root, &prefix));
        // Another user may have made the root in the meantime.
        root.check_owner()?;
        let file = file.map_err(|error| root.failure(&error));
        Ok(Self { root, file, held: OwnEntries::default(), gave_up_waiting: false.into(), marks_use_on_drop: false })
    }

    /// Leases the compile cache of this name. The engine that writes there makes the folder.
    pub fn hold_compile_cache(&self, name: &str) {
        self.hold(&EntryId::new(Area::Compiled, name));
    }

    /// Fails if nothing can be written in the cache.
    pub(super) fn check_writable(&self) -> Result<()> {
        self.file.as_ref().map(drop).map_err(Clone::clone)
    }

    /// Adds an entry, which need not exist yet, and marks it as just used.
    ///
    /// A failure is not reported: it only risks an eviction, which no reader can mistake for data.
    pub(super) fn hold(&self, id: &EntryId) {
        lock(&self.held).insert(id.relative_path());
        if let Ok(LeaseFile { file, .. }) = &self.file {
            // The newline comes first, so that a write that a full disk cut short cannot spoil the next line.
            let line = format!("\n{}", id.relative_path());
            let _ = self.evict_if_full(SMALL_WRITE, || (&*file).write_all(line.as_bytes()));
            self.wait_for_eviction();
        }
        mark_used(&self.root.entry(id));
    }

    fn wait_for_eviction(&self) {
        let began = Instant::now();
        while is_locked(&self.root.eviction_lock()) {
            if self.gave_up_waiting.load(Relaxed) || began.elapsed() > LONGEST_EVICTION {
                return self.gave_up_waiting.store(true, Relaxed);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        self.gave_up_waiting.store(false, Relaxed);
    }

    /// Runs a write of about `bytes`. If the disk is full, it evicts entries that are not in use and tries again.
    pub(super) fn evict_if_full<T>(&self, bytes: u64, write: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        evict_if_full(&self.root, Some(&self.held), bytes, write)
    }

    /// Whether another load of the same source is under way.
    pub(super) fn has_concurrent_load(&self) -> bool {
        let Ok(own) = &self.file else { return false };
        let mut leases = children(&self.root.leases()).into_iter().flatten();
        leases.any(|lease| {
            let is_same_source = lease.file_name().to_string_lossy().starts_with(&own.prefix);
            is_same_source && lease.path() != own.path && is_locked(&lease.path())
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.marks_use_on_drop {
            lock(&self.held).iter().for_each(|entry| mark_used(&self.root.path.join(entry)));
        }
    }
}

fn mark_used(entry: &Path) {
    let _ = File::open(entry).and_then(|folder| folder.set_modified(SystemTime::now()));
}
