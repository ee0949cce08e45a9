//! What the cache holds, and keeping that within its limit.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::folder::{ABOUT, About, Folder, is_locked};
use super::proof::PROOF;
use super::{BLOCK, block};
use crate::options::CacheSettings;
use crate::text::{Size, shown};
use crate::{Error, ErrorCode, OpenOptions, Result};

/// A temporary file of this age was left by a process that died.
const LITTER_AGE: Duration = Duration::from_secs(120);

/// The contents of a cache.
pub struct Usage {
    /// This user's folder in it.
    pub folder: PathBuf,
    /// The most bytes that it may hold.
    pub limit: u64,
    /// The most recently used comes first.
    pub files: Vec<CachedFile>,
}

/// One version of one file, whole or in part.
pub struct CachedFile {
    key: String,
    /// Where it came from.
    pub url: String,
    /// Its size there.
    pub size: u64,
    /// The bytes that it takes here.
    pub stored: u64,
    /// When a load last used it.
    pub used: SystemTime,
}

impl Usage {
    /// Looks at the cache that the options or the environment name.
    pub fn of(options: &OpenOptions) -> Result<Self> {
        let settings = options.cache()?.ok_or_else(no_cache)?;
        Self::scan(&settings).map_err(|error| settings.failure(&error))
    }

    /// The bytes that it holds.
    pub fn stored(&self) -> u64 {
        self.files.iter().map(|file| file.stored).sum()
    }

    /// Removes the least recently used files until at most `most` bytes are left, and returns them.
    pub fn prune(&mut self, most: u64) -> Result<Vec<CachedFile>> {
        self.evict(most, |_| false).map_err(|error| {
            let message = format!("cannot prune {}: {error}", shown(&self.folder.to_string_lossy()));
            Error::new(ErrorCode::Io, message, "check that this user may write there")
        })
    }

    /// Also clears away what dead processes left.
    fn scan(settings: &CacheSettings) -> io::Result<Self> {
        let folder = settings.root();
        entries(&folder.join("loads"))?.for_each(|load| drop(sweep(&load)));
        let mut files: Vec<_> = entries(&folder.join("files"))?.filter_map(|shelf| describe(&shelf).ok()).collect();
        files.sort_by_key(|file| std::cmp::Reverse(file.used));
        let mut usage = Self { folder, limit: 0, files };
        let disk = usage.folder.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
        let free = disk.map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        usage.limit = settings.limit.unwrap_or(free.saturating_add(usage.stored()) / 2);
        Ok(usage)
    }

    fn evict(&mut self, most: u64, spared: impl Fn(&str) -> bool) -> io::Result<Vec<CachedFile>> {
        let (mut stored, mut removed) = (self.stored(), Vec::new());
        for index in (0..self.files.len()).rev() {
            if (stored > most || most == 0) && !spared(&self.files[index].key) {
                let file = self.files.remove(index);
                match fs::remove_dir_all(self.folder.join("files").join(&file.key)) {
                    // Another process is evicting it too, or has begun to fill it again.
                    Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) => {}
                    outcome => outcome?,
                }
                stored -= file.stored;
                removed.push(file);
            }
        }
        Ok(removed)
    }
}

pub(crate) fn no_cache() -> Error {
    Error::invalid("no cache folder is set", "give --cache-dir, or set WEIGHTLIFT_CACHE_DIR")
}

fn entries(folder: &Path) -> io::Result<impl Iterator<Item = fs::DirEntry> + use<>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        found => Ok(found.into_iter().flatten().flatten()),
    }
}

/// Removes a temporary file if it is litter, and returns the bytes that it still takes.
fn sweep(entry: &fs::DirEntry) -> io::Result<u64> {
    let found = entry.metadata()?;
    let is_litter = found.modified()?.elapsed().is_ok_and(|age| age > LITTER_AGE) && !is_locked(&entry.path());
    Ok(if is_litter && fs::remove_file(entry.path()).is_ok() { 0 } else { found.len() })
}

fn describe(shelf: &fs::DirEntry) -> io::Result<CachedFile> {
    let used = shelf.metadata()?.modified()?;
    let size = |entry: fs::DirEntry| match entry.path().extension() {
        _ if entry.file_name() == ABOUT || entry.file_name() == PROOF => Ok(0),
        Some(suffix) if suffix == block::SUFFIX => entry.metadata().map(|found| found.len()),
        _ => sweep(&entry),
    };
    let stored = entries(&shelf.path())?.filter_map(|entry| size(entry).ok()).sum();
    let about = fs::read(shelf.path().join(ABOUT)).ok().and_then(|text| serde_json::from_slice(&text).ok());
    let About { url, size } = about.unwrap_or_default();
    Ok(CachedFile { key: shelf.file_name().to_string_lossy().into(), url: shown(&url), size, stored, used })
}

/// The bytes that a load may still write before it looks at the whole cache again.
#[derive(Default)]
pub(super) struct Room(u64);

impl Room {
    /// Evicts other files until `bytes` fit. `settle` returns once the bytes taken earlier are on the disk.
    pub(super) fn take(&mut self, folder: &Folder, bytes: u64, settle: impl FnOnce()) -> Result<()> {
        if self.0 < bytes {
            settle();
            let failed = |error| folder.settings.failure(&error);
            let mut usage = Usage::scan(&folder.settings).map_err(failed)?;
            usage.evict(usage.limit.saturating_sub(bytes), |key| folder.uses(key)).map_err(failed)?;
            // Other processes write too, so no load takes much at a time.
            self.0 = usage.limit.saturating_sub(usage.stored()).min((usage.limit / 64).max(2 * BLOCK));
            if self.0 < bytes {
                let (dir, limit) = (shown(&folder.settings.dir.to_string_lossy()), Size(usage.limit));
                let message = format!("the model does not fit in the cache in {dir}, whose limit is {limit}");
                return Err(Error::new(ErrorCode::TooLarge, message, "raise `cache_limit`, or use a larger disk"));
            }
        }
        self.0 -= bytes;
        Ok(())
    }
}
