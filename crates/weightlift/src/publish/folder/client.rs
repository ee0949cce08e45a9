//! Makes the requests for a folder's files, by their names, with retries.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::memory::lock;
use crate::fetch::transfer::Transfer;
use crate::fetch::verify::blocks::BlockLayout;
use crate::publish::content::Content;
use crate::publish::job::Job;
use crate::publish::parts::FilePart;
use crate::publish::stored::{StoredFile, StoredFiles};
use crate::store::write::{Condition, MultipartUpload, Payload, WritableFolder, Writer};
use crate::store::{self, Object, Store};

/// S3 may take minutes to join a file's parts, and GCS needs many requests to join or remove them.
const SLOW_CALL_TIMEOUT: Duration = Duration::from_secs(600);
/// How long the clean-up after a failure or a cancellation waits for the reply to a part.
const ABANDONED_PART_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct FolderClient {
    pub(super) job: Arc<Job>,
    pub(super) writer: Arc<dyn Writer>,
    files: Arc<StoredFiles>,
    path: String,
    /// How long a write may go without progress. A disk's progress cannot be seen, so it has no limit.
    patience: Duration,
    /// This writer's uploads that may have parts in the store.
    open_uploads: Mutex<Vec<MultipartUpload>>,
    /// The tag of each file that this writer has put in place, by path.
    written: Mutex<BTreeMap<String, String>>,
    /// The changes in flight. They outlive a cancellation, since what they come to decides what must be cleaned up.
    pub(super) changes: TaskTracker,
}

/// The files in some of a folder's subfolders, and the folders that were seen there, by name.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) files: BTreeMap<String, Arc<Object>>,
    pub(super) folders: BTreeSet<String>,
}

impl FolderClient {
    pub(super) fn new(WritableFolder { store, writer, path }: WritableFolder, job: &Arc<Job>) -> Arc<Self> {
        let patience = if store.local_path("").is_some() { Duration::from_secs(1 << 30) } else { job.tuning.timeout };
        let files = StoredFiles::new(Transfer::new(store, job.tuning, Arc::default(), None, false), None);
        let (open_uploads, written, changes) = Default::default();
        Arc::new(Self { job: Arc::clone(job), writer, files, path, patience, open_uploads, written, changes })
    }

    pub(super) fn store(&self) -> &dyn Store {
        &*self.files.transfer.store
    }

    /// Whether this writer made that version of the file, even by a request whose outcome it no longer waited for.
    pub(super) fn has_written(&self, file: &Object) -> bool {
        file.tag().is_some_and(|tag| lock(&self.written).get(&file.path) == Some(&tag))
    }

    fn path_of(&self, name: &str) -> String {
        store::join(&self.path, name)
    }

    /// The name of a file, or of the folder for "", for use in messages.
    pub(super) fn url(&self, name: &str) -> String {
        self.files.transfer.store.url(&self.path_of(name))
    }

    /// Lists the folder, and the subfolders that would hold files of these names.
    pub(super) async fn list<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Result<Contents> {
        let folders: BTreeSet<_> = names.into_iter().map(|name| store::split(name).0).chain([""]).collect();
        let listings = folders.into_iter().map(|folder| async move {
            match self.files.transfer.list(&self.path_of(folder)).await {
                Err(error) if error.code() == ErrorCode::NotFound && !folder.is_empty() => Ok(None),
                outcome => outcome,
            }
        });
        let name_of = |path: &str| path[self.path.len()..].trim_start_matches('/').to_owned();
        let mut contents = Contents::default();
        for listing in try_join_all(listings.collect::<Vec<_>>()).await?.into_iter().flatten() {
            contents.folders.extend(listing.folders.iter().map(|folder| name_of(folder)));
            contents.files.extend(listing.files.into_iter().map(|file| (name_of(&file.path), Arc::new(file))));
        }
        Ok(contents)
    }

    pub(super) async fn stat(&self, name: &str) -> Result<Option<Arc<Object>>> {
        Ok(self.files.transfer.stat(&self.path_of(name)).await?.map(Arc::new))
    }

    /// Reads a small file, if there is one.
    pub(super) async fn read(&self, object: Option<&Arc<Object>>) -> Result<Option<Vec<u8>>> {
        let Some(object) = object else { return Ok(None) };
        self.files.transfer.whole(object).await.map(Some)
    }

    /// A file that is in the folder, as content.
    pub(super) fn content(&self, object: &Arc<Object>, layout: Arc<BlockLayout>) -> Arc<dyn Content> {
        let (files, object) = (Arc::clone(&self.files), Arc::clone(object));
        Arc::new(StoredFile { files, object, hashes: Vec::new(), layout, is_sequential: false })
    }

    /// Runs a change to its end, even if the caller stops waiting.
    async fn track<T: Send + 'static>(&self, change: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        self.changes.spawn(change).await.map_err(|_| Error::cancelled())?
    }

    /// Writes a whole file, and returns its tag.
    pub(super) async fn put(self: &Arc<Self>, name: &str, bytes: Bytes, condition: Condition) -> Result<String> {
        let (this, path, url) = (Arc::clone(self), self.path_of(name), self.url(name));
        self.track(async move {
            let send = |sent| this.writer.put(&path, Payload { sent, ..bytes.clone().into() }, &condition);
            match this.job.writes.run(this.patience, &url, send).await {
                // S3 answers so if the file that a condition names has been removed.
                Err(error) if error.code() == ErrorCode::NotFound && matches!(condition, Condition::Is(_)) => {
                    Err(Error::changed(url))
                }
                outcome => outcome.inspect(|tag| drop(lock(&this.written).insert(path.clone(), tag.clone()))),
            }
        })
        .await
    }

    /// Removes a file, unless it is absent.
    pub(super) async fn remove(self: &Arc<Self>, name: &str, condition: Condition) -> Result<()> {
        let (this, name) = (Arc::clone(self), name.to_owned());
        self.track(async move {
            let path = this.path_of(&name);
            match this.job.writes.run(this.patience, &this.url(&name), |_| this.writer.remove(&path, &condition)).await
            {
                Err(error) if error.code() == ErrorCode::Changed && this.stat(&name).await?.is_none() => Ok(()),
                outcome => ignore_absence(outcome),
            }
        })
        .await
    }

    pub(super) async fn begin(self: &Arc<Self>, name: &str) -> Result<MultipartUpload> {
        let (this, name) = (Arc::clone(self), name.to_owned());
        self.track(async move {
            let path = this.path_of(&name);
            let attempts = AtomicU32::new(0);
            let send = |_| {
                attempts.fetch_add(1, Relaxed);
                this.writer.begin(&path)
            };
            let upload = this.job.writes.run(this.patience, &this.url(&name), send).await?;
            lock(&this.open_uploads).push(upload.clone());
            // An attempt whose reply was lost has begun an upload too.
            if attempts.into_inner() > 1 {
                let _ = this.abort_others(&name).await;
            }
            Ok(upload)
        })
        .await
    }

    /// If the caller stops waiting, a part that has been sent whole still gets a moment for its reply. The store may be
    /// storing it, and would keep it if the upload were aborted first.
    pub(super) async fn put_part(
        self: &Arc<Self>,
        upload: &MultipartUpload,
        index: u64,
        part: FilePart,
    ) -> Result<String> {
        let (this, upload, abandoned) = (Arc::clone(self), upload.clone(), CancellationToken::new());
        let _guard = abandoned.clone().drop_guard();
        self.track(async move {
            let sent_in_last_attempt = Mutex::new(Arc::<AtomicU64>::default());
            let send = |sent: Arc<AtomicU64>| {
                *lock(&sent_in_last_attempt) = Arc::clone(&sent);
                let payload = Payload { bytes: part.bytes.clone(), sent, crc32: Some(part.crc32) };
                this.writer.put_part(&upload, index, part.offset, payload)
            };
            let url = this.files.transfer.store.url(&upload.path);
            let mut request = pin!(this.job.writes.run(this.patience, &url, send));
            if let Some(outcome) = abandoned.run_until_cancelled(&mut request).await {
                return outcome;
            }
            let sent = lock(&sent_in_last_attempt).load(Relaxed);
            if sent >= part.bytes.len() as u64 {
                drop(tokio::time::timeout(ABANDONED_PART_TIMEOUT, request).await);
            }
            Err(Error::cancelled())
        })
        .await
    }

    /// Makes an upload's parts into the file, and returns its tag.
    pub(super) async fn complete(
        self: &Arc<Self>,
        upload: &MultipartUpload,
        receipts: &[String],
        condition: Condition,
    ) -> Result<String> {
        let (this, upload, receipts) = (Arc::clone(self), upload.clone(), receipts.to_vec());
        self.track(async move {
            let url = this.files.transfer.store.url(&upload.path);
            let send = |_| this.writer.complete(&upload, &receipts, &condition);
            let tag = this.job.writes.run(this.patience.max(SLOW_CALL_TIMEOUT), &url, send).await?;
            lock(&this.written).insert(upload.path.clone(), tag.clone());
            if !this.writer.keeps_parts() {
                lock(&this.open_uploads).retain(|open| *open != upload);
            }
            Ok(tag)
        })
        .await
    }

    pub(super) async fn abort(&self, upload: &MultipartUpload) -> Result<()> {
        let url = self.files.transfer.store.url(&upload.path);
        let patience = self.patience.max(SLOW_CALL_TIMEOUT);
        ignore_absence(self.job.writes.run(patience, &url, |_| self.writer.abort(upload)).await)?;
        lock(&self.open_uploads).retain(|open| open != upload);
        Ok(())
    }

    /// This writer's uploads that may have parts in the store.
    pub(super) fn open_uploads(&self) -> Vec<MultipartUpload> {
        lock(&self.open_uploads).clone()
    }

    /// Aborts the uploads to `name` that are not known to be this writer's.
    pub(super) async fn abort_others(&self, name: &str) -> Result<()> {
        let path = self.path_of(name);
        let found = self.job.writes.run(self.patience, &self.url(name), |_| self.writer.unfinished(&path)).await?;
        let own = self.open_uploads();
        let aborts = found.iter().filter(|upload| !own.contains(upload)).map(|upload| self.abort(upload));
        try_join_all(aborts.collect::<Vec<_>>()).await.map(drop)
    }

    /// The error for a writer that finds another at work.
    pub(super) fn lost_race(&self) -> Error {
        Error::new(
            ErrorCode::Changed,
            format!("another writer changed {} during this upload", self.url("")),
            "wait for it to end; then run this again, with `overwrite` if its model should be replaced",
        )
    }
}

fn ignore_absence(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if error.code() == ErrorCode::NotFound { Ok(()) } else { Err(error) })
}
