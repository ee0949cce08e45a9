//! Keeps a tar layer's list of entries, and the files unpacked from it if it is compressed. They go into the cache or,
//! without one, into unlinked temporary files.
//!
//! ```text
//! models/KEY/model/
//!   lock              held by the process that is reading the layer, which only saves the others the work
//!   partial-ID/       what that process has written so far
//!   layer/            the same, renamed once the layer has matched its digest
//!     entries.json    the layer's entries, with their hashes
//!     OFFSET          a compressed layer's file, named by its place in the archive and never by the archive itself
//! ```

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::error::{Error, ErrorCode, Result, Warning};
use crate::base::machine;
use crate::base::runtime::blocking;
use crate::base::text::{Size, shown};
use crate::fetch::cache::{BLOCK, FolderEntry, unique_name};
use crate::fetch::transfer::Transfer;
use crate::store::oci::archive::{Entry, EntryKind};
use crate::store::oci::{Archive, Contents};

const FINISHED: &str = "layer";
const PARTIAL: &str = "partial-";
const ENTRIES: &str = "entries.json";
const POLL: Duration = Duration::from_millis(50);

/// Where one layer's files go. What is unfinished is removed when it is dropped.
pub(super) struct LayerFolder {
    cached: Option<Arc<CachedLayer>>,
    /// Tells other processes that this one is reading the layer.
    lock: Option<File>,
    /// The folder `partial-ID`, once it has been made.
    partial: Option<PathBuf>,
    /// The unlinked files, each with its offset in the archive.
    temporary: Vec<(u64, File)>,
}

struct CachedLayer {
    entry: FolderEntry,
    /// Only then are its files kept. Those of a plain tar are read from the registry by ranges.
    is_compressed: bool,
}

impl LayerFolder {
    pub(super) async fn open(transfer: &Transfer, archive: &Archive) -> Result<Self> {
        let entry = transfer.cache_folder(archive.cache_key()).await.unwrap_or_else(|error| {
            transfer.counters.warn(Warning::of("cache_failed", &error));
            None
        });
        let cached = entry.map(|entry| Arc::new(CachedLayer { entry, is_compressed: archive.compression.is_some() }));
        Ok(Self { cached, lock: None, partial: None, temporary: Vec::new() })
    }

    /// What the cache has of the layer, if that is whole. It blocks.
    pub(super) fn find(&self) -> Option<Contents> {
        self.cached.as_ref()?.find()
    }

    /// As [`Self::find`], but waits while another process reads the layer, unless that writes nothing for `timeout`.
    ///
    /// `None` means that the caller is to read the layer.
    pub(super) async fn find_or_claim(&mut self, timeout: Duration) -> Result<Option<Contents>> {
        let Some(cached) = &self.cached else { return Ok(None) };
        let mut progress = (0, Instant::now());
        loop {
            let cached = Arc::clone(cached);
            let (lock, found, written) =
                blocking(move || Ok((cached.try_lock(), cached.find(), cached.written()))).await?;
            if found.is_some() {
                return Ok(found);
            }
            if written != progress.0 {
                progress = (written, Instant::now());
            }
            if !matches!(lock, Err(TryLockError::WouldBlock)) || progress.1.elapsed() > timeout {
                self.lock = lock.ok();
                return Ok(None);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// Makes the file for this range of the archive, if there is room for it.
    pub(super) fn create_file(&mut self, range: &Range<u64>) -> Result<File> {
        let size = range.end - range.start;
        let mut create = || {
            let path = match self.cached.clone() {
                Some(cached) => {
                    if size >= BLOCK {
                        cached.entry.make_room(size)?;
                    }
                    self.partial_folder(&cached)?.join(range.start.to_string())
                }
                None => std::env::temp_dir().join(format!("weightlift-{}", unique_name())),
            };
            let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
            if self.cached.is_none() {
                fs::remove_file(&path)?;
                self.temporary.push((range.start, file.try_clone()?));
            }
            if let Some(free) = machine::free_space(rustix::fs::fstatvfs(&file)?).filter(|&free| free < size) {
                let message = format!("a file takes {}, and {} is free", Size(size), Size(free));
                return Err(io::Error::new(io::ErrorKind::StorageFull, message));
            }
            Ok(file)
        };
        create().map_err(|error| self.failure(&error))
    }

    /// Makes the folder that files are written to until the layer has matched its digest.
    fn partial_folder(&mut self, cached: &CachedLayer) -> io::Result<&Path> {
        let folder = cached.entry.path();
        if self.partial.is_none() && self.lock.is_some() {
            // Whatever is here was left by a process that was killed, or is damaged.
            fs::read_dir(&folder)?.flatten().for_each(|leftover| _ = fs::remove_dir_all(leftover.path()));
        }
        let partial = self.partial.get_or_insert_with(|| folder.join(format!("{PARTIAL}{}", unique_name())));
        fs::create_dir_all(&*partial)?;
        Ok(partial)
    }

    /// Keeps the files. To be called once the layer has matched its digest.
    pub(super) fn finish(mut self, entries: Vec<Entry>) -> Result<Contents> {
        let Some(cached) = self.cached.clone() else {
            let files = std::mem::take(&mut self.temporary);
            let path = |file: &File| format!("/dev/fd/{}", file.as_raw_fd()).into();
            let unpacked = files.iter().map(|(offset, file)| (*offset, path(file))).collect();
            return Ok(Contents { entries, unpacked, guards: vec![Box::new(files)] });
        };
        let stored = self.partial_folder(&cached).and_then(|partial| {
            fs::write(partial.join(ENTRIES), serde_json::to_vec(&entries)?)?;
            // The files have no checksums that a partial read could use, so a power cut must not leave holes in them.
            fs::read_dir(partial)?.try_for_each(|file| File::open(file?.path())?.sync_data())?;
            fs::rename(partial, cached.entry.path().join(FINISHED))
        });
        // The rename fails if another process was first, whose files are as good.
        match cached.find() {
            Some(contents) => Ok(contents),
            None if !cached.is_compressed => Ok(Contents { entries, ..Contents::default() }),
            None => Err(self.failure(&stored.err().unwrap_or_else(|| io::Error::other("an unpacked layer has gone")))),
        }
    }

    pub(super) fn failure(&self, error: &io::Error) -> Error {
        let Some(cached) = &self.cached else {
            let folder = shown(&std::env::temp_dir().to_string_lossy());
            let message = format!("cannot unpack a compressed layer in {folder}: {error}");
            return Error::new(ErrorCode::Io, message, "set `cache_dir` to a folder with room for the model");
        };
        cached.entry.failure(error)
    }
}

impl Drop for LayerFolder {
    fn drop(&mut self) {
        self.partial.iter().for_each(|partial| _ = fs::remove_dir_all(partial));
        // Closing is not enough while a forked child has the descriptor too.
        self.lock.iter().for_each(|lock| _ = lock.unlock());
    }
}

impl CachedLayer {
    /// The layer's contents, unless a file has gone or has been written to since the layer was finished.
    fn find(self: &Arc<Self>) -> Option<Contents> {
        let folder = self.entry.path().join(FINISHED);
        let entries: Vec<Entry> = serde_json::from_slice(&fs::read(folder.join(ENTRIES)).ok()?).ok()?;
        let finished_at = folder.join(ENTRIES).metadata().ok()?.modified().ok()?;
        let mut unpacked = HashMap::new();
        for entry in entries.iter().filter(|_| self.is_compressed) {
            if let EntryKind::File { range, .. } = &entry.kind {
                let path = folder.join(range.start.to_string());
                let found = path.metadata().ok()?;
                if range.end.checked_sub(range.start) != Some(found.len()) || found.modified().ok()? > finished_at {
                    return None;
                }
                unpacked.insert(range.start, path);
            }
        }
        Some(Contents { entries, unpacked, guards: vec![Box::new(Arc::clone(self))] })
    }

    fn try_lock(&self) -> Result<File, TryLockError> {
        let path = self.entry.path().join("lock");
        let file = File::options().create(true).append(true).open(path).map_err(TryLockError::Error)?;
        file.try_lock().map(|()| file)
    }

    /// The bytes that have been unpacked so far.
    fn written(&self) -> u64 {
        let children = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
        let files = children(self.entry.path()).flat_map(|folder| children(folder.path()));
        files.filter_map(|file| file.metadata().ok()).map(|found| found.len()).sum()
    }
}
