//! The files by which leases and evictions, in any process, keep out of each other's way.
//!
//! A lease is one file that lists entries, and that its holder keeps locked. The system drops the lock when the holder
//! dies, so nothing stays leased after a crash. One file for all of a holder's entries costs one file descriptor,
//! however many shards a model has.
//!
//! An evicting process locks `eviction.lock`, reads the leases, and moves entries to the trash. A holder adds an entry
//! to its lease and then waits until that lock is free. So either the eviction sees the lease, or it has ended before
//! the holder first looks at the entry. Neither side waits for the lock longer than a second, in case its holder is
//! stopped.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::layout::{CacheRoot, EntryId, children, is_locked, private_file, unique_name};
use crate::base::memory::lock;

/// An eviction only renames folders while it holds its lock. One that takes this long is in a stopped process.
pub(super) const LONGEST_EVICTION: Duration = Duration::from_secs(1);

/// The entries of the caller's own lease, which it spares even where locks do not work.
pub(super) type OwnEntries = Mutex<HashSet<String>>;

pub(super) struct LeaseFile {
    pub(super) file: File,
    pub(super) path: PathBuf,
    /// The start of the file's name, which the loads of one source have in common.
    pub(super) prefix: String,
    process: u32,
}

impl LeaseFile {
    pub(super) fn create(root: &CacheRoot, prefix: &str) -> io::Result<Self> {
        root.create()?;
        let path = root.leases().join(format!("{prefix}-{}", unique_name()));
        let file = private_file().append(true).create_new(true).open(&path)?;
        // Another process may be testing the lock at this very moment.
        lock_soon(&file);
        Ok(Self { file, path, prefix: prefix.into(), process: std::process::id() })
    }
}

impl Drop for LeaseFile {
    fn drop(&mut self) {
        // A forked child must not end its parent's lease.
        if self.process == std::process::id() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// The entries that live processes have leased.
#[derive(Default)]
pub(super) struct LeasedEntries(HashSet<String>);

impl LeasedEntries {
    pub(super) fn read(root: &CacheRoot, own: Option<&OwnEntries>) -> Self {
        let mut leased = own.map(|own| lock(own).clone()).unwrap_or_default();
        for lease in children(&root.leases()).into_iter().flatten().filter(|lease| is_locked(&lease.path())) {
            let list = fs::read(lease.path()).unwrap_or_default();
            leased.extend(String::from_utf8_lossy(&list).lines().map(String::from));
        }
        Self(leased)
    }

    pub(super) fn contains(&self, id: &EntryId) -> bool {
        self.0.contains(&id.relative_path())
    }
}

/// While it lives, new leases wait before they use their entries.
pub(super) struct EvictionLock(Option<File>);

impl EvictionLock {
    /// Goes on without the lock if the cache has none, or a stopped process holds it.
    pub(super) fn acquire(root: &CacheRoot) -> Self {
        Self(private_file().create(true).open(root.eviction_lock()).ok().inspect(lock_soon))
    }
}

impl Drop for EvictionLock {
    fn drop(&mut self) {
        // Closing is not enough while a forked child has the descriptor too.
        let _ = self.0.as_ref().map(File::unlock);
    }
}

/// Locks the file exclusively, unless another process keeps it locked for long or the mount has no locks.
fn lock_soon(file: &File) {
    let began = Instant::now();
    while matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) && began.elapsed() < LONGEST_EVICTION {
        std::thread::sleep(Duration::from_millis(1));
    }
}
