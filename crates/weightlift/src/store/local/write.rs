//! Writes to a local folder. Files are made in a hidden folder inside it, flushed, and renamed into place.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use async_trait::async_trait;

use super::{FileVersion, Local, name_of};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::memory::lock;
use crate::base::runtime::blocking;
use crate::store::write::{
    Condition, MultipartUpload, Payload, STAGING, WritableFolder, Writer, random_id, staging_prefix,
};

pub(in crate::store) fn connect(path: &Path) -> Result<WritableFolder> {
    let hint = "write a URL with two slashes, as in s3://bucket/prefix; in Python, give it as a str rather than a Path";
    crate::base::env::refuse_url("the folder to write to", path).map_err(|error| error.with_hint(hint))?;
    let root: PathBuf = std::path::absolute(path).map_err(|error| write_error(path, &error))?.components().collect();
    let writer = Arc::new(LocalFolder { root: root.clone(), lock: OnceLock::new(), unflushed: Mutex::default() });
    Ok(WritableFolder { store: Arc::new(Local::new(root)), writer: Arc::new(writer), path: String::new() })
}

/// The id of each of its uploads is the name of a file in the staging folder.
struct LocalFolder {
    root: PathBuf,
    /// The locked folder, and whether this writer made it.
    lock: OnceLock<(File, bool)>,
    /// By upload. Each stays open until it is flushed, since NFS may report a failed write only to that descriptor.
    unflushed: Mutex<HashMap<String, Arc<File>>>,
}

impl LocalFolder {
    fn staged(&self, upload: &MultipartUpload) -> PathBuf {
        self.root.join(STAGING).join(&upload.id)
    }

    /// The full path of a file that may be changed. Other writers are locked out, so the condition goes on holding.
    fn target(&self, path: &str, condition: &Condition) -> Result<PathBuf> {
        let target = self.root.join(path);
        let mut folders = path.match_indices('/').map(|(end, _)| self.root.join(&path[..end]));
        if let Some(link) = folders.find(|folder| folder.is_symlink()) {
            let message = format!("{} is a link, so a file in it would be outside the folder", name_of(&link));
            return Err(Error::invalid(message, "replace the link by a folder, or write to an empty folder"));
        }
        let found = fs::metadata(&target).ok().map(|metadata| FileVersion::of(&metadata).tag());
        let holds = match condition {
            Condition::Always => true,
            Condition::Absent => found.is_none(),
            Condition::Is(tag) => found.as_ref() == Some(tag),
        };
        if holds { Ok(target) } else { Err(Error::changed(name_of(&target))) }
    }
}

/// Runs `work` on a thread of its own, and names `path` in any error.
async fn run<T: Send + 'static>(path: PathBuf, work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    blocking(move || work().map_err(|error| write_error(&path, &error))).await
}

/// Makes a change to the entries of `file`'s folder outlast a power cut. Not every file system can.
fn flush_parent(file: &Path) {
    let _ = file.parent().map(|folder| File::open(folder)?.sync_all());
}

/// Renames a file unless `target` exists, and returns whether it has. Of writers that race without the lock, one wins.
///
/// A hard link does that on NFS too, which `RENAME_NOREPLACE` does not. A mount without links gets a plain rename.
fn rename_if_absent(file: &Path, target: &Path) -> io::Result<bool> {
    match fs::hard_link(file, target) {
        Ok(()) => fs::remove_file(file).map(|()| true),
        // A link that leads nowhere counts as absent.
        Err(error) if error.kind() == ErrorKind::AlreadyExists && !target.is_symlink() => Ok(false),
        Err(_) => fs::rename(file, target).map(|()| true),
    }
}

#[async_trait]
impl Writer for Arc<LocalFolder> {
    async fn lock(&self) -> Result<()> {
        let this = Arc::clone(self);
        blocking(move || {
            let root = &this.root;
            let is_new = !root.exists();
            if !is_new && !root.is_dir() {
                return Err(Error::invalid(format!("{} is not a folder", name_of(root)), "give a folder to write to"));
            }
            let folder = fs::create_dir_all(root).and_then(|()| File::open(root));
            let folder = folder.map_err(|error| write_error(root, &error))?;
            // A file system without locks is left to the conditions, as a bucket is.
            if matches!(folder.try_lock(), Err(TryLockError::WouldBlock)) {
                let message = format!("another process is writing to {}", name_of(root));
                return Err(Error::new(ErrorCode::Unavailable, message, "wait for it to end, or give another folder"));
            }
            let _ = this.lock.set((folder, is_new));
            Ok(())
        })
        .await
    }

    /// Also removes the folders that this writer made, if they are empty.
    fn unlock(&self) {
        let Some((folder, is_new)) = self.lock.get() else { return };
        let _ = fs::remove_dir(self.root.join(STAGING));
        if *is_new {
            let _ = fs::remove_dir(&self.root);
        }
        // Closing would not do, since a forked child may share the descriptor.
        let _ = folder.unlock();
    }

    async fn put(&self, path: &str, payload: Payload, condition: &Condition) -> Result<String> {
        let upload = self.begin(path).await?;
        let written =
            async { self.complete(&upload, &[self.put_part(&upload, 0, 0, payload).await?], condition).await };
        let tag = written.await;
        if tag.is_err() {
            let _ = self.abort(&upload).await;
        }
        tag
    }

    async fn remove(&self, path: &str, condition: &Condition) -> Result<()> {
        let (this, path, condition) = (Arc::clone(self), path.to_owned(), condition.clone());
        blocking(move || {
            let target = this.target(&path, &condition)?;
            fs::remove_file(&target).map_err(|error| write_error(&target, &error))?;
            flush_parent(&target);
            Ok(())
        })
        .await
    }

    async fn begin(&self, path: &str) -> Result<MultipartUpload> {
        let upload = MultipartUpload { path: path.into(), id: staging_prefix(path) + &random_id()? };
        let (this, path, staged) = (Arc::clone(self), path.to_owned(), self.staged(&upload));
        let file = blocking(move || {
            this.target(&format!("{STAGING}/"), &Condition::Always)?;
            let target = this.target(&path, &Condition::Always)?;
            let made = fs::create_dir_all(this.root.join(STAGING)).and_then(|()| File::create_new(staged));
            made.map_err(|error| write_error(&target, &error))
        })
        .await?;
        lock(&self.unflushed).insert(upload.id.clone(), Arc::new(file));
        Ok(upload)
    }

    async fn put_part(&self, upload: &MultipartUpload, _: u64, offset: u64, payload: Payload) -> Result<String> {
        let file = lock(&self.unflushed).get(&upload.id).cloned();
        let write = move || {
            let file = file.ok_or(ErrorKind::NotFound)?;
            payload.bytes.with_offsets(offset).try_for_each(|(offset, buffer)| file.write_all_at(buffer, offset))
        };
        run(self.root.join(&upload.path), write).await.map(|()| String::new())
    }

    async fn flush(&self, upload: &MultipartUpload) -> Result<()> {
        let Some(file) = lock(&self.unflushed).remove(&upload.id) else { return Ok(()) };
        run(self.root.join(&upload.path), move || file.sync_data()).await
    }

    async fn complete(&self, upload: &MultipartUpload, _: &[String], condition: &Condition) -> Result<String> {
        self.flush(upload).await?;
        let (this, upload, condition) = (Arc::clone(self), upload.clone(), condition.clone());
        blocking(move || {
            let target = this.target(&upload.path, &condition)?;
            let staged = this.staged(&upload);
            let place = || -> io::Result<Option<String>> {
                target.parent().map(fs::create_dir_all).transpose()?;
                if condition != Condition::Absent {
                    fs::rename(&staged, &target)?;
                } else if !rename_if_absent(&staged, &target)? {
                    return Ok(None);
                }
                flush_parent(&target);
                Ok(Some(FileVersion::of(&fs::metadata(&target)?).tag()))
            };
            place().map_err(|error| write_error(&target, &error))?.ok_or_else(|| Error::changed(name_of(&target)))
        })
        .await
    }

    async fn abort(&self, upload: &MultipartUpload) -> Result<()> {
        let (file, staged) = (lock(&self.unflushed).remove(&upload.id), self.staged(upload));
        run(staged.clone(), move || {
            drop(file);
            fs::remove_file(staged)
        })
        .await
    }

    async fn unfinished(&self, path: &str) -> Result<Vec<MultipartUpload>> {
        let (staging, path) = (self.root.join(STAGING), path.to_owned());
        blocking(move || {
            let prefix = staging_prefix(&path);
            let names = fs::read_dir(staging).into_iter().flatten().flatten().map(|entry| entry.file_name());
            let ids = names.filter_map(|name| name.into_string().ok()).filter(|name| name.starts_with(&prefix));
            Ok(ids.map(|id| MultipartUpload { path: path.clone(), id }).collect())
        })
        .await
    }
}

fn write_error(path: &Path, error: &io::Error) -> Error {
    let (code, hint) = match error.kind() {
        ErrorKind::NotFound => (ErrorCode::NotFound, "check the path, and that nothing else changes the folder"),
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            (ErrorCode::AccessDenied, "check the folder's owner and mode, or give another folder")
        }
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => (ErrorCode::Io, "free some room, or give another folder"),
        _ => (ErrorCode::Io, "check the path, and its disk or mount"),
    };
    Error::new(code, format!("cannot write {}: {error}", name_of(path)), hint)
}
