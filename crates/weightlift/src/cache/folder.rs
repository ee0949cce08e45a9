//! The cache's layout on disk.
//!
//! ```text
//! weightlift-v1-UID/
//!   loads/SOURCE-RANDOM        one for each load under way, locked while it lives
//!   files/KEY/about.json       the file's name and size; the folder's date is its last use
//!   files/KEY/verified.json    shows that the blocks have matched the file's hash
//!   files/KEY/START-END.block
//! ```

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Proof;
use crate::digest::short_digest;
use crate::memory::lock;
use crate::options::CacheSettings;
use crate::text::shown;
use crate::{Error, ErrorCode, Result};

pub(super) const ABOUT: &str = "about.json";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct About {
    pub(super) url: String,
    pub(super) size: u64,
}

impl CacheSettings {
    /// Each user has a folder, since nobody else may read it.
    pub(super) fn root(&self) -> PathBuf {
        self.dir.join(format!("weightlift-v1-{}", rustix::process::geteuid().as_raw()))
    }

    pub(super) fn failure(&self, error: &io::Error) -> Error {
        let hint = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "free some space there, or lower `cache_limit`",
            _ => "set `cache_dir` to a folder that this user may write to",
        };
        Error::new(
            ErrorCode::Io,
            format!("cannot use the cache in {}: {error}", shown(&self.dir.to_string_lossy())),
            hint,
        )
    }
}

pub(super) struct Folder {
    pub(super) settings: CacheSettings,
    /// Absent, with the reason, if the cache can only be read.
    pub(super) presence: Result<Presence>,
    /// By key. This load evicts none of them.
    shelves: Mutex<HashMap<String, Arc<Shelf>>>,
}

impl Folder {
    pub(super) fn join(settings: &CacheSettings, source: &str) -> Result<Self> {
        let root = settings.root();
        let presence = fs::create_dir_all(&settings.dir).and_then(|()| Presence::new(&root.join("loads"), source));
        // Some mounts give every file one owner, so the folder is compared with a file that was just made.
        let me = presence.as_ref().ok().and_then(|presence| presence.file.metadata().ok());
        let me = me.map_or(rustix::process::geteuid().as_raw(), |made| made.uid());
        let presence = presence.map_err(|error| settings.failure(&error));
        match root.metadata() {
            Ok(found) if found.uid() == me => {
                // A copy or a volume's `fsGroup` may have opened it up. Some mounts keep no modes.
                if found.mode() & 0o077 != 0 {
                    let _ = fs::set_permissions(&root, fs::Permissions::from_mode(0o700));
                }
                Ok(Self { settings: settings.clone(), presence, shelves: Mutex::default() })
            }
            Ok(_) => Err(settings.failure(&io::Error::other("this user's folder there belongs to another user"))),
            Err(error) => Err(presence.err().unwrap_or_else(|| settings.failure(&error))),
        }
    }

    pub(super) fn shelf(&self, identity: &str, url: String, size: u64) -> Arc<Shelf> {
        let key = short_digest(&format!("{size} {identity}"));
        let path = self.settings.root().join("files").join(&key);
        let new = || Arc::new(Shelf { key: key.clone(), path, url, size, proof: OnceLock::new() });
        Arc::clone(lock(&self.shelves).entry(key.clone()).or_insert_with(new))
    }

    pub(super) fn uses(&self, key: &str) -> bool {
        lock(&self.shelves).contains_key(key)
    }
}

/// The folder of one version of one file.
pub(crate) struct Shelf {
    pub(super) key: String,
    pub(super) path: PathBuf,
    pub(super) url: String,
    pub(super) size: u64,
    pub(super) proof: OnceLock<Option<Proof>>,
}

impl Shelf {
    pub(super) fn touch(&self) {
        let _ = File::open(&self.path).and_then(|folder| folder.set_modified(SystemTime::now()));
    }

    /// Runs `create`, making the folder first if it is new or has been evicted.
    pub(super) fn within(&self, create: impl Fn() -> io::Result<File>) -> io::Result<File> {
        match create() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                private_folder(&self.path)?;
                let about = serde_json::to_vec(&About { url: self.url.clone(), size: self.size })?;
                private_file().create(true).open(self.path.join(ABOUT))?.write_all(&about)?;
                create()
            }
            outcome => outcome,
        }
    }
}

/// Shows other processes that a load of this source is under way.
pub(super) struct Presence {
    file: File,
    path: PathBuf,
    source: String,
}

impl Presence {
    fn new(loads: &Path, source: &str) -> io::Result<Self> {
        private_folder(loads)?;
        let source = short_digest(source);
        let path = loads.join(format!("{source}-{:016x}", unique()));
        let file = private_file().create_new(true).open(&path)?;
        let _ = file.try_lock();
        Ok(Self { file, path, source })
    }

    pub(super) fn has_company(&self) -> bool {
        let loads = self.path.parent().and_then(|loads| fs::read_dir(loads).ok()).into_iter().flatten().flatten();
        let mut same = loads.filter(|load| load.file_name().to_string_lossy().starts_with(&self.source));
        same.any(|load| load.path() != self.path && is_locked(&load.path()))
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

pub(super) fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(fs::TryLockError::WouldBlock)))
}

pub(super) fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

fn private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Differs between processes, even where one is a fork of the other or containers number them alike.
pub(super) fn unique() -> u64 {
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}
