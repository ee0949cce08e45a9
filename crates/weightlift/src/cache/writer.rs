//! Takes fetched blocks to the disk behind the load's back, and decides when not to wait for that.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::claim::Claim;
use super::folder::Folder;
use super::space::Room;
use super::{BLOCK, Block, Terms};
use crate::memory::{self, Arena, Request, lock};
use crate::session::blocking;
use crate::{Error, ErrorCode, Result};

/// How long in all a lone load waits for the disk before it skips blocks.
const PATIENCE: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(20);
const THREADS: usize = 4;

/// A block's bytes in memory.
pub(crate) struct Fetched {
    pub(crate) bytes: memory::Block,
    _permit: OwnedSemaphorePermit,
}

impl AsMut<[u8]> for Fetched {
    fn as_mut(&mut self) -> &mut [u8] {
        self.bytes.as_mut()
    }
}

pub(crate) struct Writer {
    disk: Arc<Disk>,
    capacity: usize,
    buffers: Arc<Semaphore>,
    arena: Mutex<Arena>,
    writes: Mutex<JoinSet<()>>,
    /// Held by one waiter at a time, so that it adds up to time on the clock.
    waited: tokio::sync::Mutex<Duration>,
    patient: bool,
    skipped: AtomicU64,
}

struct Disk {
    folder: Arc<Folder>,
    threads: Arc<Semaphore>,
    room: Mutex<Room>,
    /// Shared by the writes under way. A look at the cache waits for them, or it would miss their bytes.
    writing: RwLock<()>,
    backlog: AtomicUsize,
    /// When a write last ended, or the backlog began.
    moved: Mutex<Instant>,
    timeout: Duration,
    /// Why nothing more is written.
    stopped: OnceLock<Error>,
}

impl Writer {
    pub(super) fn new(folder: Arc<Folder>, terms: &Terms) -> Self {
        let capacity = (terms.memory / BLOCK).clamp(2, 256) as usize;
        let disk = Disk {
            stopped: folder.presence.as_ref().err().map_or_else(OnceLock::new, |error| error.clone().into()),
            folder,
            threads: Arc::new(Semaphore::new(THREADS)),
            room: Mutex::default(),
            writing: RwLock::default(),
            backlog: AtomicUsize::new(0),
            moved: Mutex::new(Instant::now()),
            timeout: terms.timeout,
        };
        Self {
            disk: Arc::new(disk),
            capacity,
            buffers: Arc::new(Semaphore::new(capacity)),
            arena: Mutex::new(Arena::new(0)),
            writes: Mutex::default(),
            waited: Duration::ZERO.into(),
            patient: terms.patient,
            skipped: AtomicU64::new(0),
        }
    }

    /// Waits for the right to hold one more block in memory. `None` means that the block is to be skipped.
    pub(crate) async fn admit(&self) -> Option<OwnedSemaphorePermit> {
        let mut waited = self.waited.lock().await;
        while self.disk.stopped.get().is_none() {
            if let Ok(permit) = Arc::clone(&self.buffers).try_acquire_owned() {
                return Some(permit);
            }
            // Otherwise the buffers are out with reads, and the network is what holds things up.
            let disk_lags = 2 * self.disk.backlog.load(Relaxed) >= self.capacity;
            if disk_lags && !self.will_wait(*waited).await {
                break;
            }
            let began = Instant::now();
            let freed = timeout(TICK, self.buffers.acquire()).await;
            drop(freed);
            *waited += if disk_lags { began.elapsed() } else { Duration::ZERO };
        }
        self.skipped.fetch_add(1, Relaxed);
        None
    }

    pub(crate) fn is_patient(&self) -> bool {
        self.patient
    }

    async fn will_wait(&self, waited: Duration) -> bool {
        if lock(&self.disk.moved).elapsed() > self.disk.timeout {
            let stuck = std::io::Error::other(format!("no write ended in {:?}", self.disk.timeout));
            let _ = self.disk.stopped.set(self.disk.folder.settings.failure(&stuck));
            return false;
        }
        let folder = Arc::clone(&self.disk.folder);
        let company = move || Ok(folder.presence.as_ref().is_ok_and(|presence| presence.has_company()));
        self.patient || waited < PATIENCE || matches!(timeout(PATIENCE, blocking(company)).await, Ok(Ok(true)))
    }

    pub(crate) fn buffer(&self, block: &Block, permit: OwnedSemaphorePermit) -> Result<Fetched> {
        let (request, spare) =
            (Request { len: block.len() as usize, mirror: None }, self.buffers.available_permits() + 1);
        let bytes = lock(&self.arena).allocate(&[request], spare as u64 * BLOCK)?.remove(0);
        Ok(Fetched { bytes, _permit: permit })
    }

    /// Queues the block. `keep` is dropped once it is on the disk, or has been given up.
    pub(crate) fn store(&self, block: Block, fetched: Arc<Fetched>, claim: Claim, keep: impl Send + 'static) {
        let disk = Arc::clone(&self.disk);
        if disk.backlog.fetch_add(1, Relaxed) == 0 {
            *lock(&disk.moved) = Instant::now();
        }
        let mut writes = lock(&self.writes);
        while writes.try_join_next().is_some() {}
        writes.spawn(async move {
            let write = async {
                let (turn, writing) = (Arc::clone(&disk.threads).acquire_owned().await, Arc::clone(&disk));
                blocking(move || writing.write(&block, fetched.bytes.as_ref()).map(|()| drop(turn))).await
            };
            let mut write = std::pin::pin!(write);
            // After that long, others had better fetch it themselves.
            let outcome = match timeout(disk.timeout, claim.during(&mut write)).await {
                Ok(outcome) => outcome,
                Err(_) => write.await,
            };
            let _ = outcome.map_err(|error| disk.stopped.set(error));
            drop((claim, keep));
            *lock(&disk.moved) = Instant::now();
            disk.backlog.fetch_sub(1, Relaxed);
        });
    }

    /// Waits for the queued blocks as long as it would for a buffer. Fails if any block was left out.
    pub(crate) async fn flush(&self) -> Result<()> {
        let mut waited = self.waited.lock().await;
        while self.disk.backlog.load(Relaxed) > 0 && self.will_wait(*waited).await {
            let began = Instant::now();
            sleep(TICK / 10).await;
            *waited += began.elapsed();
        }
        let left_out = self.skipped.load(Relaxed) + self.disk.backlog.load(Relaxed) as u64;
        match self.disk.stopped.get() {
            // A cache that can only be read is no fault while it has everything.
            Some(_) if left_out == 0 && self.disk.folder.presence.is_err() => Ok(()),
            Some(error) => Err(error.clone()),
            None if left_out == 0 => Ok(()),
            None => Err(Error::new(
                ErrorCode::Unavailable,
                format!("the cache's disk fell behind, so {left_out} blocks were not kept"),
                "the next load adds them, and `weightlift cache fill` waits for the disk",
            )),
        }
    }

    /// Writes nothing more, and waits for the writes under way.
    pub(super) async fn abandon(&self) {
        let _ = self.disk.stopped.set(Error::new(ErrorCode::Cancelled, "caching was stopped", "load the model again"));
        let _ = timeout(self.disk.timeout, self.disk.threads.acquire_many(THREADS as u32)).await;
    }
}

impl Disk {
    fn write(&self, block: &Block, bytes: &[u8]) -> Result<()> {
        if self.stopped.get().is_some() {
            return Ok(());
        }
        let _writing = {
            let mut room = lock(&self.room);
            room.take(&self.folder, block.stored_len(), || drop(self.writing.write()))?;
            self.writing.read()
        };
        // Another process may evict the file's folder in the middle.
        let outcome =
            block.write(bytes).or_else(|e| if e.kind() == ErrorKind::NotFound { block.write(bytes) } else { Err(e) });
        outcome.map_err(|error| self.folder.settings.failure(&error))
    }
}
