//! Uploads the blobs that a repository lacks, with retries.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;

use super::body;
use crate::base::error::Result;
use crate::base::memory::lock;
use crate::fetch::verify::blocks::FileChecksums;
use crate::publish::content::OutputFile;
use crate::publish::job::{CLEAN_UP_TIMEOUT, Job};
use crate::publish::parts::{self, FilePart};
use crate::store::oci::Blob;
use crate::store::oci::upload::{BlobUpload, RegistryWriter};
use crate::store::write::MIN_PART_BYTES;

/// A registry may hash a blob again, and copy it within its own store, before it answers the last request.
const COMPLETION_TIMEOUT: Duration = Duration::from_secs(600);

/// A file, with its checksums if they have been found without uploading it.
pub(super) struct PlannedFile {
    pub(super) file: OutputFile,
    pub(super) checksums: Option<Arc<FileChecksums>>,
}

impl PlannedFile {
    pub(super) fn sha256(&self) -> Option<&String> {
        self.checksums.as_ref().map(|checksums| &checksums.sha256).or(self.file.sha256.as_ref())
    }
}

pub(super) struct BlobUploader<'a> {
    writer: &'a RegistryWriter,
    job: &'a Arc<Job>,
    /// The uploads that have begun and not ended, those of failed attempts included.
    unfinished: Mutex<HashMap<u64, BlobUpload>>,
    next_id: AtomicU64,
}

impl<'a> BlobUploader<'a> {
    pub(super) fn new(writer: &'a RegistryWriter, job: &'a Arc<Job>) -> Self {
        Self { writer, job, unfinished: Mutex::default(), next_id: AtomicU64::new(0) }
    }

    /// Returns the file's checksums, and whether it was there already.
    pub(super) async fn put(&self, plan: &PlannedFile) -> Result<(Arc<FileChecksums>, bool)> {
        let file = &plan.file;
        match plan.sha256() {
            Some(sha256) if self.has_blob(&file.name, sha256).await? => {
                let checksums = match &plan.checksums {
                    Some(checksums) => Arc::clone(checksums),
                    None => parts::checksums(self.job, &file.content).await?,
                };
                file.verify(&checksums.sha256).await?;
                self.job.advance(checksums.size());
                Ok((checksums, true))
            }
            _ => Ok((self.upload(file, 0).await?, false)),
        }
    }

    /// Stores a small file that the progress does not count.
    pub(super) async fn put_text(&self, name: &str, text: String) -> Result<Blob> {
        let blob = Blob::of(text.as_bytes());
        if !self.has_blob(name, &blob.sha256).await? {
            self.upload(&OutputFile::from_bytes(name, text), blob.size).await?;
        }
        Ok(blob)
    }

    async fn has_blob(&self, name: &str, sha256: &str) -> Result<bool> {
        self.job.retry(&self.writer.url(name), |_| self.writer.has_blob(name, sha256)).await
    }

    /// Streams a file while it is hashed. Its first `counted` bytes do not advance the progress.
    async fn upload(&self, file: &OutputFile, counted: u64) -> Result<Arc<FileChecksums>> {
        let OutputFile { name, content, .. } = file;
        let url = self.writer.url(name);
        let counted = &Arc::new(AtomicU64::new(counted));
        let attempt = |sent: Arc<AtomicU64>| async move {
            let id = self.next_id.fetch_add(1, Relaxed);
            let begun = self.writer.begin(name).await?;
            lock(&self.unfinished).insert(id, begun.clone());
            let (job, counted) = (Arc::clone(self.job), Arc::clone(counted));
            let (activity, total) = (Arc::clone(&sent), AtomicU64::new(0));
            let count = move |bytes| {
                activity.fetch_add(bytes, Relaxed);
                // An earlier attempt may have come further.
                let total = total.fetch_add(bytes, Relaxed) + bytes;
                job.advance(total.saturating_sub(counted.fetch_max(total, Relaxed)));
            };
            let is_starved = Arc::new(AtomicBool::new(false));
            let (feeder, body) = body::ordered(count, Arc::clone(&is_starved));
            let feed = move |part: FilePart| feeder.clone().feed(part.offset, part.bytes);
            let read = async {
                let (checksums, _) = parts::consume_parts(self.job, content, MIN_PART_BYTES, feed).await?;
                checksums.await
            };
            let send = async {
                match content.size() {
                    0 => Ok(begun),
                    size => self.writer.send(name, &begun, size, body).await,
                }
            };
            // A failed read also breaks the request, so its error must come first.
            let both = async { tokio::try_join!(biased; read, send) };
            let (checksums, upload) = tokio::select! {
                outcome = both => outcome?,
                () = self.excuse_waits(&is_starved, &sent) => unreachable!("it never ends"),
            };
            lock(&self.unfinished).insert(id, upload.clone());
            Ok((id, upload, checksums))
        };
        let (id, upload, checksums) = self.job.retry(&url, attempt).await?;
        let sha256 = &checksums.sha256;
        file.verify(sha256).await?;
        match self.job.writes.run(COMPLETION_TIMEOUT, &url, |_| self.writer.complete(name, &upload, sha256)).await {
            // An attempt whose reply was lost may have ended the upload.
            Err(error) if !self.has_blob(name, sha256).await.unwrap_or(false) => return Err(error),
            _ => lock(&self.unfinished).remove(&id),
        };
        Ok(checksums)
    }

    /// Keeps a request that waits for its source, which has a timeout of its own, from counting as stalled.
    async fn excuse_waits(&self, is_starved: &AtomicBool, activity: &AtomicU64) {
        loop {
            tokio::time::sleep(self.job.tuning.timeout / 8).await;
            activity.fetch_add(is_starved.load(Relaxed).into(), Relaxed);
        }
    }

    /// A failure is not reported, since a registry removes abandoned uploads by itself in time.
    pub(super) async fn abort_unfinished(&self) {
        let uploads = std::mem::take(&mut *lock(&self.unfinished));
        let aborts = uploads.values().map(|upload| self.writer.abort(upload));
        let _ = tokio::time::timeout(CLEAN_UP_TIMEOUT / 2, join_all(aborts.collect::<Vec<_>>())).await;
    }
}
