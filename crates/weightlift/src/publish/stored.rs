//! Files in a store as [`Content`]: those that are pushed, and those that are at a destination already.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;

use super::content::{Content, SourceHashes};
use crate::base::error::Result;
use crate::base::memory::{Arena, Loan, Part, Request, lock};
use crate::base::runtime::{Threads, spawn};
use crate::base::segments::Segments;
use crate::fetch::transfer::{self, Transfer};
use crate::fetch::verify::blocks::BlockLayout;
use crate::fetch::verify::{self, ExpectedHash};
use crate::store::Object;

/// How much of the memory of parts that have been uploaded is kept for the next ones.
const RECYCLED_BYTES: u64 = 128 << 20;

/// What the files of one store share.
pub(crate) struct StoredFiles {
    pub(crate) transfer: Arc<Transfer>,
    /// The threads that the store's connections belong to, if they are not those of the upload.
    threads: Option<Arc<Threads>>,
    arena: Mutex<Arena>,
}

impl StoredFiles {
    pub(crate) fn new(transfer: Arc<Transfer>, threads: Option<Arc<Threads>>) -> Arc<Self> {
        Arc::new(Self { transfer, threads, arena: Mutex::new(Arena::new(0)) })
    }
}

/// One version of a file in a store.
pub(crate) struct StoredFile {
    pub(crate) files: Arc<StoredFiles>,
    pub(crate) object: Arc<Object>,
    pub(crate) hashes: Vec<ExpectedHash>,
    pub(crate) layout: Arc<BlockLayout>,
    pub(crate) is_sequential: bool,
}

#[async_trait]
impl Content for StoredFile {
    fn size(&self) -> u64 {
        self.object.size
    }

    async fn read(&self, range: Range<u64>) -> Result<Segments> {
        transfer::readable(&self.object)?;
        let request = Request { len: (range.end - range.start) as usize, file_offset: Some(range.start) };
        let block = lock(&self.files.arena).allocate(&[request], RECYCLED_BYTES)?.remove(0);
        let (transfer, object) = (Arc::clone(&self.files.transfer), Arc::clone(&self.object));
        let read = async move {
            let (loan, window) = Loan::new(block);
            let medium = transfer.medium(&object, range.clone()).await;
            let parts = vec![Part { offset: range.start, window }];
            // Other parts keep the other connections busy, so this one is not split as the end of a load would be.
            transfer::finish(transfer.start(&object, parts, medium, u64::MAX).await).await?;
            Ok(Bytes::from_owner(loan.reclaim()?).into())
        };
        match &self.files.threads {
            Some(threads) => threads.spawn(read).await?,
            None => spawn(read).await?,
        }
    }

    fn layout(&self) -> Arc<BlockLayout> {
        Arc::clone(&self.layout)
    }

    fn version(&self) -> Option<String> {
        self.files.transfer.store.version_digest(&self.object)
    }

    fn is_sequential(&self) -> bool {
        self.is_sequential
    }

    fn source_hashes(&self) -> Option<&dyn SourceHashes> {
        (!self.hashes.is_empty()).then_some(self)
    }
}

#[async_trait]
impl SourceHashes for StoredFile {
    async fn verify(&self, sha256: &str) -> Result<()> {
        verify::compare(&self.files.transfer, &self.object, sha256, &self.hashes).await
    }
}
