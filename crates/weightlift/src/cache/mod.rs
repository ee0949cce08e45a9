//! The node cache: checksummed blocks of remote files, shared by the processes of one user.
//!
//! A block is only ever whole or absent, since it is committed by rename, and is checked each time that it is read.
//! Locks only save work, so nothing goes wrong where they do not exclude.

mod block;
mod claim;
mod folder;
mod proof;
mod space;
mod writer;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::{OnceCell, Semaphore};

use crate::memory::{Sink, lock};
use crate::options::CacheSettings;
use crate::session::blocking;
use crate::store::{Medium, Object, Store};
use crate::{Result, Warning};
pub(crate) use block::{BLOCK, Block};
pub(crate) use claim::Standing;
use folder::Folder;
pub(crate) use folder::Shelf;
pub(crate) use proof::Proof;
pub(crate) use space::no_cache;
pub use space::{CachedFile, Usage};
pub(crate) use writer::{Fetched, Writer};

/// Of the reads that wait for other processes, only the earliest look for their blocks.
const WATCHERS: usize = 16;

/// How one load uses the cache.
pub(crate) struct Terms {
    /// Loads of the same source keep each other company.
    pub(crate) source: String,
    /// The most bytes in memory on their way to the disk.
    pub(crate) memory: u64,
    pub(crate) timeout: Duration,
    /// Whether it waits for a slow disk even when alone.
    pub(crate) patient: bool,
}

/// What a read found on the disk.
pub(crate) enum Found {
    Sound,
    Absent,
    /// The block has been removed.
    Damaged(Warning),
}

/// What became of a block that was not on the disk.
pub(crate) enum Outcome {
    Fetched(Arc<Fetched>),
    /// Another process put it there.
    Stored,
    /// The disk lags, is full or has failed.
    Skipped,
}

pub(crate) type Flight = OnceCell<Outcome>;

/// One load's hold on the cache.
pub(crate) struct Cache {
    folder: Arc<Folder>,
    pub(crate) writer: Writer,
    /// So that neighbouring reads share a block without waiting for the disk.
    flights: Mutex<HashMap<PathBuf, Weak<Flight>>>,
    watchers: Semaphore,
    /// They wait until every block is on the disk, or another process could put unchecked bytes in its place.
    proofs: Mutex<Vec<(Arc<Shelf>, Proof)>>,
}

impl Cache {
    pub(crate) async fn open(settings: CacheSettings, terms: Terms) -> Result<Self> {
        let source = terms.source.clone();
        let folder = Arc::new(blocking(move || Folder::join(&settings, &source)).await?);
        let writer = Writer::new(Arc::clone(&folder), &terms);
        Ok(Self {
            folder,
            writer,
            flights: Mutex::default(),
            watchers: Semaphore::new(WATCHERS),
            proofs: Mutex::default(),
        })
    }

    /// The place of this file's blocks, unless its store cannot tell one version of it from another.
    pub(crate) fn shelf(&self, store: &dyn Store, object: &Object) -> Option<Arc<Shelf>> {
        Some(self.folder.shelf(&store.identity(object)?, store.url(&object.path), object.size))
    }

    /// Marks the files as just used.
    pub(crate) async fn touch(shelves: Vec<Arc<Shelf>>) -> Result<()> {
        blocking(move || {
            shelves.iter().for_each(|shelf| shelf.touch());
            Ok(())
        })
        .await
    }

    /// Where the block would be read from, if it is there.
    pub(crate) async fn medium(&self, block: &Block) -> Option<Medium> {
        let block = block.clone();
        blocking(move || Ok(block.medium())).await.ok()?
    }

    /// Fills the sink, which lies within the block, if the block is there and sound.
    pub(crate) async fn read(&self, block: &Block, sink: &Arc<Sink>, medium: Medium) -> Result<Found> {
        let (block, sink) = (block.clone(), Arc::clone(sink));
        blocking(move || match sink.fill(|parts| block.read(parts, medium)) {
            Ok(()) => Ok(Found::Sound),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Found::Absent),
            Err(error) => {
                let _ = std::fs::remove_file(block.path());
                let message = format!("a cached block of {} is fetched again: {error}", block.shelf.url);
                Ok(Found::Damaged(Warning::new("cache_damaged", message)))
            }
        })
        .await
    }

    pub(crate) fn flight(&self, block: &Block) -> Arc<Flight> {
        let mut flights = lock(&self.flights);
        if flights.len() == flights.capacity() {
            flights.retain(|_, flight| flight.strong_count() > 0);
        }
        let known = flights.entry(block.path()).or_default();
        known.upgrade().unwrap_or_else(|| {
            let flight = Arc::default();
            *known = Arc::downgrade(&flight);
            flight
        })
    }

    /// Waits while another process fetches the block. Returns whether that one still showed signs of life.
    pub(crate) async fn watch(&self, block: &Block) -> Result<bool> {
        let _turn = self.watchers.acquire().await;
        claim::watch(block).await
    }

    pub(crate) fn add_proof(&self, shelf: Arc<Shelf>, proof: Proof) {
        lock(&self.proofs).push((shelf, proof));
    }

    pub(crate) async fn store_proofs(&self) -> Result<()> {
        let proofs = std::mem::take(&mut *lock(&self.proofs));
        if proofs.is_empty() {
            return Ok(());
        }
        blocking(move || {
            proofs.iter().for_each(|(shelf, proof)| shelf.store_proof(proof));
            Ok(())
        })
        .await
    }

    /// Drops a file's blocks, which have turned out to be wrong, and caches no more.
    pub(crate) async fn forget(&self, shelf: Arc<Shelf>) {
        self.writer.abandon().await;
        let _ = blocking(move || Ok(std::fs::remove_dir_all(&shelf.path))).await;
    }
}
