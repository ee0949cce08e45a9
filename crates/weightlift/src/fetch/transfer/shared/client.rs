//! Makes the requests for a shared cache's files, by their paths from its root, with retries.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::layout::{About, HOLDERS, about_path, heartbeat_path};
use crate::base::error::{ErrorCode, Result};
use crate::fetch::transfer::{Transfer, WriteRetrier, readable};
use crate::request::options::TransferSettings;
use crate::store::write::{Condition, Payload, WritableFolder, Writer, random_id};
use crate::store::{Listing, Object, join};

/// No description or claim is larger, unless it is damaged.
const MAX_SMALL_FILE: u64 = 64 << 10;
/// How long the record of an entry's use may take. It is not worth more.
pub(super) const TOUCH_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct SharedClient {
    /// Its counters are its own, so that they stay apart from those of the origin.
    pub(super) transfer: Arc<Transfer>,
    writer: Arc<dyn Writer>,
    writes: WriteRetrier,
    root: String,
}

impl SharedClient {
    pub(crate) fn new(folder: &WritableFolder, tuning: TransferSettings) -> Self {
        let transfer = Transfer::new(Arc::clone(&folder.store), tuning, Arc::default(), None, false);
        // Callers bound their own writes, so a small one never queues behind large ones.
        let writes = WriteRetrier::new(tuning.timeout, 1 << 20, Arc::clone(&transfer.counters));
        Self { transfer, writer: Arc::clone(&folder.writer), writes, root: folder.path.clone() }
    }

    /// The name of a file, or of the root for "", for use in messages.
    pub(crate) fn url(&self, path: &str) -> String {
        self.transfer.store.url(&join(&self.root, path))
    }

    pub(super) fn local_path(&self, path: &str) -> Option<PathBuf> {
        self.transfer.store.local_path(&join(&self.root, path))
    }

    /// A folder that is yet to be made is empty. The listing's own paths are the store's, and not from the root.
    ///
    /// The future is boxed since its type would contain itself: a transfer reads files to list a registry's.
    pub(super) fn list<'a>(&'a self, folder: &'a str) -> BoxFuture<'a, Result<Listing>> {
        Box::pin(async move {
            let mut listing = match self.transfer.list(&join(&self.root, folder)).await {
                Err(error) if error.code() == ErrorCode::NotFound && self.local_path("").is_some() => None,
                outcome => outcome?,
            };
            // These were removed during the listing.
            listing.iter_mut().for_each(|listing| listing.files.retain(|file| readable(file).is_ok()));
            Ok(listing.unwrap_or_default())
        })
    }

    /// Boxed as [`Self::list`] is.
    pub(super) fn stat<'a>(&'a self, path: &'a str) -> BoxFuture<'a, Result<Option<Arc<Object>>>> {
        Box::pin(async move { Ok(self.transfer.stat(&join(&self.root, path)).await?.map(Arc::new)) })
    }

    /// Reads a description or a claim. One that has been replaced or removed, or is far too large, gives `None`.
    pub(super) async fn read_small(&self, object: &Arc<Object>) -> Result<Option<Vec<u8>>> {
        if object.size > MAX_SMALL_FILE {
            return Ok(None);
        }
        match self.transfer.read_from_store(object, 0..object.size, vec![0; object.size as usize]).await {
            Err(error) if matches!(error.code(), ErrorCode::Changed | ErrorCode::NotFound) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Writes a whole file, and returns whether the condition held.
    pub(super) async fn put(&self, path: &str, bytes: Bytes, condition: Condition) -> Result<bool> {
        // The progress of a disk, or of a server that has been sent all, cannot be seen. So each MiB gets a second.
        let unseen = Duration::from_secs((bytes.len() as u64 >> 20).min(60));
        let full_path = join(&self.root, path);
        let send = |sent| self.writer.put(&full_path, Payload { sent, ..bytes.clone().into() }, &condition);
        match self.writes.run(self.transfer.timeout() + unseen, &self.url(path), send).await {
            Err(error) if error.code() == ErrorCode::Changed => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// Removes a file, unless it is absent or the condition does not hold.
    pub(super) async fn remove(&self, path: &str, condition: Condition) -> Result<()> {
        let full_path = join(&self.root, path);
        let send = |_| self.writer.remove(&full_path, &condition);
        match self.writes.run(self.transfer.timeout(), &self.url(path), send).await {
            Err(error) if matches!(error.code(), ErrorCode::Changed | ErrorCode::NotFound) => Ok(()),
            outcome => outcome,
        }
    }

    /// Lists and writes as a load would. It fails if it cannot list. Otherwise it returns the outcome of the writes:
    /// whether the store keeps a second writer from creating the same file.
    pub(crate) async fn examine(&self) -> Result<Result<bool>> {
        self.list(HOLDERS).await?;
        let path = heartbeat_path(&random_id()?);
        let write = async {
            self.put(&path, "0".into(), Condition::Absent).await?;
            let is_created_twice = self.put(&path, "1".into(), Condition::Absent).await?;
            self.remove(&path, Condition::Always).await.map(|()| !is_created_twice)
        };
        Ok(write.await)
    }

    /// An entry's description, unless that is absent or damaged.
    pub(super) async fn about(&self, entry: &str) -> Result<Option<About>> {
        let Some(object) = self.stat(&about_path(entry)).await? else { return Ok(None) };
        Ok(self.read_small(&object).await?.and_then(|text| serde_json::from_slice(&text).ok()))
    }

    /// Records that an entry is used now, if that can be done at once. A reader need not be allowed to write.
    pub(super) async fn touch(&self, entry: &str, about: About) {
        let payload = Payload::from(Bytes::from(about.used_now()));
        let path = join(&self.root, &about_path(entry));
        let _ = tokio::time::timeout(TOUCH_TIMEOUT, self.writer.put(&path, payload, &Condition::Always)).await;
    }
}
