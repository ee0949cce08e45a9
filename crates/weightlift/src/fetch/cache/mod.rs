//! The node cache: remote files, model folders and compile caches, shared by the processes of one user.
//!
//! `layout.rs` shows what is where. A remote file is one sparse file, which is fetched in *blocks* of 8 MiB and has a
//! checksum for each *chunk* of 64 KiB. Every read compares the bytes with those checksums, and nothing else is
//! trusted: locks only save work and keep entries in place, so no kill, power cut or mount without locks can give a
//! wrong byte.

mod block;
mod checked_read;
mod claim;
mod eviction;
mod fetched;
mod file;
mod inventory;
mod layout;
mod lease;
mod legacy;
mod locks;
mod manifests;
mod migration;
mod model_folder;
mod proof;
mod record;
mod usage;
mod writer;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

pub(crate) use block::{CacheBlock, Lookup};
pub(crate) use claim::{BlockClaim, ClaimStatus};
pub(crate) use fetched::FetchedBlock;
pub(crate) use file::CachedFile;
use layout::EntryDescription;
pub(crate) use layout::{BLOCK, no_cache, unique_name};
pub use lease::Lease;
pub use manifests::KnownVersions;
pub use model_folder::compile_cache_path;
pub(crate) use model_folder::{FolderDescription, FolderEntry};
pub(crate) use proof::Proof;
use tokio::sync::{OnceCell, Semaphore};
pub use usage::{FileUsage, ModelUsage, Prune, Removed, Usage};
use writer::BlockWriter;

use crate::base::error::Result;
use crate::base::memory::lock;
use crate::base::runtime::blocking;
use crate::request::options::CacheSettings;
use crate::store::{Object, Store};

/// Of the reads that wait for other processes' fetches, only this many poll at a time.
const POLLING_READS: usize = 16;

/// How one load uses the cache.
pub(crate) struct CachePolicy {
    /// The model's source, without secrets. `cache list` shows the files under it, and loads that give the same one
    /// wait for a slow disk so that they can share their fetches.
    pub(crate) model: String,
    /// The most bytes in memory on their way to the disk.
    pub(crate) memory: u64,
    /// How long the disk may go without finishing a write.
    pub(crate) timeout: Duration,
    /// Whether it waits for a slow disk even when no other load needs its blocks.
    pub(crate) always_waits: bool,
}

/// What became of a block that was not on the disk.
pub(crate) enum FetchOutcome {
    Fetched(Arc<FetchedBlock>),
    /// Another process put it on the disk.
    Stored,
    /// It was not fetched for the cache, because the disk lags, is full or has failed.
    Skipped,
}

/// The one fetch of a block that all the reads of a load share.
pub(crate) type BlockFetch = OnceCell<FetchOutcome>;

#[derive(PartialEq, Eq, Hash)]
struct BlockId {
    key: String,
    range: Range<u64>,
}

/// One load's use of the cache. Every file that it touches is leased until it is dropped.
pub(crate) struct Cache {
    lease: Arc<Lease>,
    model: String,
    /// By key.
    files: Mutex<HashMap<String, Arc<CachedFile>>>,
    pub(crate) writer: BlockWriter,
    fetches: Mutex<HashMap<BlockId, Weak<BlockFetch>>>,
    polling: Semaphore,
    /// These are stored once their files' blocks are on the disk.
    proofs: Mutex<Vec<(Arc<CachedFile>, Proof)>>,
}

impl Cache {
    pub(crate) async fn open(settings: CacheSettings, policy: CachePolicy) -> Result<Self> {
        let model = policy.model.clone();
        let lease = Arc::new(blocking(move || Lease::for_load(&settings, &model)).await?);
        // A cache that cannot be written to is of use only if something is there to read.
        if let Err(error) = lease.check_writable() {
            let root = lease.root.clone();
            blocking(move || if root.version_1.is_some() || root.path.is_dir() { Ok(()) } else { Err(error) }).await?;
        }
        Ok(Self {
            writer: BlockWriter::new(Arc::clone(&lease), &policy),
            lease,
            model: policy.model,
            files: Mutex::default(),
            fetches: Mutex::default(),
            polling: Semaphore::new(POLLING_READS),
            proofs: Mutex::default(),
        })
    }

    /// The place of this file in the cache, unless its store cannot tell one version of it from another.
    pub(crate) fn file(&self, store: &dyn Store, object: &Object) -> Option<Arc<CachedFile>> {
        let mut files = lock(&self.files);
        let file = files.entry(store.identity(object)?.cache_key()).or_insert_with_key(|key| {
            let about = EntryDescription {
                model: self.model.clone(),
                url: store.url(&object.path),
                size: object.size,
                ..EntryDescription::default()
            };
            Arc::new(CachedFile::new(&self.lease, key.clone(), about))
        });
        Some(Arc::clone(file))
    }

    /// Makes and leases a folder that is listed under this load's model.
    pub(crate) async fn folder(&self, key: String) -> Result<FolderEntry> {
        let lease = Arc::clone(&self.lease);
        let description = FolderDescription { key, model: self.model.clone(), series: None, files: Vec::new() };
        blocking(move || FolderEntry::create(&lease, description)).await
    }

    /// Leases the files ahead of their first read, so that making room for one does not evict the next.
    pub(crate) async fn mark_in_use(files: Vec<Arc<CachedFile>>) -> Result<()> {
        blocking(move || {
            files.iter().for_each(|file| _ = file.folder());
            Ok(())
        })
        .await
    }

    /// Lets the reads that need the same block share its fetch, without waiting for the disk.
    pub(crate) fn block_fetch(&self, block: &CacheBlock) -> Arc<BlockFetch> {
        let mut fetches = lock(&self.fetches);
        if fetches.len() == fetches.capacity() {
            fetches.retain(|_, fetch| fetch.strong_count() > 0);
        }
        let known = fetches.entry(BlockId { key: block.file.key.clone(), range: block.range.clone() }).or_default();
        known.upgrade().unwrap_or_else(|| {
            let fetch = Arc::default();
            *known = Arc::downgrade(&fetch);
            fetch
        })
    }

    /// Waits while another process fetches the block. Returns false if that process seems to be stopped.
    pub(crate) async fn wait_for_other_process(&self, block: &CacheBlock) -> Result<bool> {
        let _turn = self.polling.acquire().await;
        claim::wait_for_release(block).await
    }

    pub(crate) fn add_proof(&self, file: Arc<CachedFile>, proof: Proof) {
        lock(&self.proofs).push((file, proof));
    }

    pub(crate) async fn store_proofs(&self) -> Result<()> {
        let proofs = std::mem::take(&mut *lock(&self.proofs));
        if proofs.is_empty() {
            return Ok(());
        }
        blocking(move || {
            proofs.iter().for_each(|(file, proof)| file.store_proof(proof));
            Ok(())
        })
        .await
    }

    /// Removes a file whose bytes have turned out to be wrong. This load then caches nothing more.
    pub(crate) async fn discard(&self, file: Arc<CachedFile>) {
        self.writer.stop().await;
        let discard = move || {
            file.discard();
            Ok(())
        };
        let _ = blocking(discard).await;
    }
}
