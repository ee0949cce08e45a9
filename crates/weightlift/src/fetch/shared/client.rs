//! Makes the requests for a shared cache's files, by their paths from its root, with retries.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::layout::{About, about_path};
use crate::base::error::{ErrorCode, Result};
use crate::fetch::transfer::{Transfer, WriteRetrier};
use crate::request::options::TransferSettings;
use crate::store::write::{Condition, Payload, WritableFolder, Writer};
use crate::store::{Object, join};

/// No description or claim is larger, unless it is damaged.
const MAX_SMALL_FILE: u64 = 64 << 10;
/// How long the record of an entry's use may take. It is not worth more.
const TOUCH_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Client {
    /// Its counters are its own, so that they stay apart from those of the origin.
    pub(super) transfer: Arc<Transfer>,
    writer: Arc<dyn Writer>,
    writes: WriteRetrier,
    root: String,
}

impl Client {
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

    pub(super) async fn stat(&self, path: &str) -> Result<Option<Arc<Object>>> {
        Ok(self.transfer.stat(&join(&self.root, path)).await?.map(Arc::new))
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
        // A disk's progress cannot be seen, so a large file gets a second for each MiB.
        let is_folder = self.transfer.store.local_path("").is_some();
        let unseen = Duration::from_secs(if is_folder { bytes.len() as u64 >> 20 } else { 0 });
        let full_path = join(&self.root, path);
        let send = |sent| self.writer.put(&full_path, Payload { bytes: bytes.clone(), sent }, &condition);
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

    /// An entry's description, unless that is absent or damaged.
    pub(super) async fn about(&self, entry: &str) -> Result<Option<About>> {
        let Some(object) = self.stat(&about_path(entry)).await? else { return Ok(None) };
        Ok(self.read_small(&object).await?.and_then(|text| serde_json::from_slice(&text).ok()))
    }

    /// Records that an entry is used now, if that can be done at once. A reader need not be allowed to write.
    pub(super) async fn touch(&self, entry: &str, about: About) {
        let payload = Payload { bytes: about.used_now().into(), sent: Arc::default() };
        let path = join(&self.root, &about_path(entry));
        let _ = tokio::time::timeout(TOUCH_TIMEOUT, self.writer.put(&path, payload, &Condition::Always)).await;
    }
}
