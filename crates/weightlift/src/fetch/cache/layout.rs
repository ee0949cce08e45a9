//! Where things are in the cache's folder.
//!
//! ```text
//! weightlift-v2-UID/
//!   files/KEY/        one version of one remote file; see `file.rs`
//!   models/KEY/       a folder that an engine is given; see `model_folder.rs`
//!   manifests/KEY/    what a store said about one version of a model; see `manifests.rs`
//!   compiled/NAME/    what an engine has compiled
//!   leases/           a locked file for each user of the cache, which lists the entries that it needs
//!   eviction.lock     locked while entries are being evicted
//!   trash/            evicted entries that are being deleted
//! ```
//!
//! Each folder in one of the first four areas is an *entry*: it is leased and evicted as a whole, and its date is
//! that of its last use.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::machine;
use crate::base::text::shown;
use crate::request::options::CacheSettings;

/// Every process cuts a file at multiples of this, so that all ask for the same ranges and can share each fetch.
pub(crate) const BLOCK: u64 = 8 << 20;

/// A kind of entry, with a folder of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Area {
    Files,
    Models,
    Manifests,
    Compiled,
}

impl Area {
    pub(super) const ALL: [Self; 4] = [Self::Files, Self::Models, Self::Manifests, Self::Compiled];

    pub(super) fn folder_name(self) -> &'static str {
        match self {
            Self::Files => "files",
            Self::Models => "models",
            Self::Manifests => "manifests",
            Self::Compiled => "compiled",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct EntryId {
    pub(super) area: Area,
    pub(super) name: String,
}

impl EntryId {
    pub(super) fn new(area: Area, name: impl Into<String>) -> Self {
        Self { area, name: name.into() }
    }

    /// The entry's path from the root, which is also how a lease lists it.
    pub(super) fn relative_path(&self) -> String {
        format!("{}/{}", self.area.folder_name(), self.name)
    }
}

/// An entry's `about.json`. It is used for listing and pruning, and never decides which bytes a load gets.
#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct EntryDescription {
    /// The source that the entry was made for, without secrets.
    pub(super) model: String,
    /// For a file, its URL without secrets.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) url: String,
    /// For a file, its size at the source.
    pub(super) size: u64,
    /// For a model's folder, a digest that it shares with the folders of the same model's other versions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) series: Option<String>,
    /// For a model's folder or a served version, the keys of the cached files that it is made from.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) files: Vec<String>,
}

impl EntryDescription {
    const FILE_NAME: &str = "about.json";

    pub(super) fn read(entry: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(entry.join(Self::FILE_NAME)).ok()?).ok()
    }

    /// Makes the entry's folder, and describes it unless it has a readable description already.
    pub(super) fn create_entry(&self, entry: &Path) -> io::Result<()> {
        if Self::read(entry).is_some() { Ok(()) } else { self.replace_entry(entry) }
    }

    /// Makes the entry's folder if it is new, and replaces its description.
    pub(super) fn replace_entry(&self, entry: &Path) -> io::Result<()> {
        create_private_folder(entry)?;
        write_atomically(&entry.join(Self::FILE_NAME), &serde_json::to_vec(self)?)
    }
}

/// One user's part of a cache folder. It need not exist yet.
#[derive(Clone)]
pub(super) struct CacheRoot {
    pub(super) settings: CacheSettings,
    pub(super) path: PathBuf,
    /// The same user's root in version 1 of the layout, if there is one.
    pub(super) version_1: Option<PathBuf>,
}

impl CacheRoot {
    /// Fails if the root belongs to another user, who could have put anything in it.
    pub(super) fn open(settings: &CacheSettings) -> Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        let path = root_path(&settings.dir);
        let version_1 = Some(settings.dir.join(format!("weightlift-v1-{user}"))).filter(|path| is_own_folder(path));
        let root = Self { settings: settings.clone(), path, version_1 };
        root.version_1.iter().for_each(|path| close_to_others(path));
        root.check_owner()?;
        Ok(root)
    }

    /// Makes the root, which only this user may enter.
    pub(super) fn create(&self) -> io::Result<()> {
        fs::create_dir_all(&self.settings.dir)?;
        // These are made ahead of their use, because eviction needs them just when the disk is full.
        create_private_folder(&self.trash())?;
        create_private_folder(&self.leases())?;
        private_file().create(true).open(self.eviction_lock()).map(drop)
    }

    pub(super) fn check_owner(&self) -> Result<()> {
        if self.path.is_dir() && !is_own_folder(&self.path) {
            return Err(self.failure(&io::Error::other("this user's folder there belongs to another user")));
        }
        close_to_others(&self.path);
        Ok(())
    }

    pub(super) fn entry(&self, id: &EntryId) -> PathBuf {
        self.path.join(id.relative_path())
    }

    pub(super) fn leases(&self) -> PathBuf {
        self.path.join("leases")
    }

    pub(super) fn trash(&self) -> PathBuf {
        self.path.join("trash")
    }

    pub(super) fn eviction_lock(&self) -> PathBuf {
        self.path.join("eviction.lock")
    }

    /// The bytes that this user may still write on the cache's disk, unless the mount does not say.
    pub(super) fn free_space(&self) -> Option<u64> {
        machine::free_space(self.path.ancestors().find_map(|path| rustix::fs::statvfs(path).ok())?)
    }

    /// The cache folder as a message names it.
    pub(super) fn shown(&self) -> String {
        shown(&self.settings.dir.to_string_lossy())
    }

    pub(super) fn failure(&self, error: &io::Error) -> Error {
        let hint = if is_disk_full(error) {
            "free some space there, or set `cache_dir` to a folder on another disk"
        } else {
            "set `cache_dir` to a folder that this user may write to"
        };
        Error::new(ErrorCode::Io, format!("cannot use the cache in {}: {error}", self.shown()), hint)
    }
}

/// Each user has a root of their own, since nobody else may read it.
pub(super) fn root_path(cache_dir: &Path) -> PathBuf {
    cache_dir.join(format!("weightlift-v2-{}", rustix::process::geteuid().as_raw()))
}

pub(crate) fn no_cache() -> Error {
    Error::invalid("no cache folder is set", "give --cache-dir, or set WEIGHTLIFT_CACHE_DIR")
}

pub(super) fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// Whether `path` is a folder of this user's. If it is a link, the link must be this user's too.
pub(super) fn is_own_folder(path: &Path) -> bool {
    let (Ok(link), Ok(folder)) = (path.symlink_metadata(), path.metadata()) else { return false };
    let belongs_to = |user: u32| link.uid() == user && folder.uid() == user;
    // Some mounts give every file the same owner, so the folder is also compared with a file that is made now.
    let owner_of_new_files = || {
        let probe = temporary_in(path);
        let made = private_file().create_new(true).open(&probe).ok()?.metadata();
        let _ = fs::remove_file(probe);
        made.ok().map(|made| made.uid())
    };
    folder.is_dir() && (belongs_to(rustix::process::geteuid().as_raw()) || owner_of_new_files().is_some_and(belongs_to))
}

/// A copy, or a Kubernetes volume's `fsGroup`, can open a folder up. Some mounts keep no modes, so this may fail.
pub(super) fn close_to_others(folder: &Path) {
    if folder.metadata().is_ok_and(|found| found.mode() & 0o077 != 0) {
        let _ = fs::set_permissions(folder, fs::Permissions::from_mode(0o700));
    }
}

pub(super) fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

pub(super) fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Replaces a file so that other processes see either the old bytes or all of the new ones.
pub(super) fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace(path, |temporary| private_file().create_new(true).open(temporary)?.write_all(bytes))
}

/// Makes `path` a symbolic link to `target`, with no moment at which a link that was there is absent.
pub(super) fn link_atomically(path: &Path, target: &Path) -> io::Result<()> {
    if fs::read_link(path).is_ok_and(|found| found == target) {
        return Ok(());
    }
    replace(path, |temporary| std::os::unix::fs::symlink(target, temporary))
}

fn replace(path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let temporary = temporary_in(path.parent().unwrap_or(path));
    create(&temporary).and_then(|()| fs::rename(&temporary, path)).inspect_err(|_| _ = fs::remove_file(&temporary))
}

pub(super) fn temporary_in(folder: &Path) -> PathBuf {
    folder.join(format!(".{}.tmp", unique_name()))
}

/// Differs between processes, even where one is a fork of the other or containers number them alike.
pub(crate) fn unique_name() -> String {
    format!("{:016x}", RandomState::new().hash_one((std::process::id(), SystemTime::now())))
}

/// What is in a folder. One that is absent is empty.
pub(super) fn children(folder: &Path) -> io::Result<impl Iterator<Item = fs::DirEntry> + use<>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        found => Ok(found.into_iter().flatten().flatten()),
    }
}

/// Whether a live process holds an exclusive lock on the file.
pub(super) fn is_locked(path: &Path) -> bool {
    let Ok(file) = File::open(path) else { return false };
    let outcome = file.try_lock_shared();
    // Closing is not enough if the process forks while the file is open.
    let _ = file.unlock();
    matches!(outcome, Err(fs::TryLockError::WouldBlock))
}
