//! Writes fetched blocks to the disk in the background, and decides when a load stops waiting for that.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::claim::BlockClaim;
use super::eviction::{Oversized, WriteAllowance};
use super::fetched::{FetchedBlock, PendingBlock};
use super::lease::Lease;
use super::{BLOCK, CacheBlock, CachePolicy};
use crate::base::env;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::memory::{Arena, Part, Request, lock};
use crate::base::runtime::blocking;
use crate::base::setting::parse_duration;

/// How long in all a lone load waits for the disk before it skips blocks.
const MAX_WAIT: Duration = Duration::from_secs(1);
/// How long a read lends its memory to a write, before the bytes are copied so that the read can end.
const LONGEST_LOAN: Duration = Duration::from_millis(250);
/// The page cache takes a block in a few milliseconds. A write that takes this long is waiting for the disk itself.
const SLOW_WRITE: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_millis(20);
const THREADS: usize = 4;

pub(crate) struct BlockWriter {
    shared: Arc<WriteState>,
    /// The most blocks that may be in memory at once.
    capacity: usize,
    buffers: Arc<Semaphore>,
    arena: Mutex<Arena>,
    writes: Mutex<JoinSet<()>>,
    /// How long the load has waited for the disk. One waiter holds it at a time, so that it is time on the clock.
    waited: tokio::sync::Mutex<Duration>,
    max_wait: Duration,
    always_waits: bool,
    skipped: AtomicU64,
}

/// What the writing threads share.
struct WriteState {
    lease: Arc<Lease>,
    threads: Arc<Semaphore>,
    allowance: Mutex<WriteAllowance>,
    oversized: Mutex<Oversized>,
    /// Read-locked by each write under way. Measuring the cache waits for them, or it would miss their bytes.
    writing: RwLock<()>,
    /// The blocks that are queued or being written.
    backlog: AtomicUsize,
    /// When a write last ended, or the backlog began.
    last_progress: Mutex<Instant>,
    /// Whether the last block that was written, or waited for, took long.
    is_slow: AtomicBool,
    timeout: Duration,
    /// Why nothing more is written.
    stopped: OnceLock<Error>,
}

impl BlockWriter {
    pub(super) fn new(lease: Arc<Lease>, policy: &CachePolicy) -> Self {
        let capacity = (policy.memory / BLOCK).clamp(2, 256) as usize;
        let shared = WriteState {
            stopped: lease.check_writable().map_or_else(OnceLock::from, |()| OnceLock::new()),
            lease,
            threads: Arc::new(Semaphore::new(THREADS)),
            allowance: Mutex::default(),
            oversized: Mutex::new(Oversized::KeepPart),
            writing: RwLock::default(),
            backlog: AtomicUsize::new(0),
            last_progress: Mutex::new(Instant::now()),
            is_slow: false.into(),
            timeout: policy.timeout,
        };
        let wait_for_tests = env::DISK_WAIT.parse(parse_duration).ok().flatten().filter(|_| cfg!(debug_assertions));
        Self {
            shared: Arc::new(shared),
            capacity,
            buffers: Arc::new(Semaphore::new(capacity)),
            arena: Mutex::new(Arena::new(0)),
            writes: Mutex::default(),
            waited: Duration::ZERO.into(),
            max_wait: wait_for_tests.unwrap_or(MAX_WAIT),
            always_waits: policy.always_waits,
            skipped: AtomicU64::new(0),
        }
    }

    /// From now on, blocks are written even if the cache then passes its limit.
    pub(crate) fn allow_past_limit(&self) {
        *lock(&self.shared.oversized) = Oversized::KeepWhole;
    }

    pub(crate) fn always_waits(&self) -> bool {
        self.always_waits
    }

    /// Whether a read that lends its memory to a write can expect it back soon.
    pub(crate) fn is_keeping_up(&self) -> bool {
        !self.shared.is_slow.load(Relaxed)
    }

    /// Waits for the right to hold one more block in memory. `None` means that the block is not to be cached.
    pub(crate) async fn admit(&self) -> Option<OwnedSemaphorePermit> {
        let mut waited = self.waited.lock().await;
        while self.shared.stopped.get().is_none() {
            if let Ok(permit) = Arc::clone(&self.buffers).try_acquire_owned() {
                return Some(permit);
            }
            // The disk lags if half of the buffers wait for it. If fewer do, the network is what holds the load up.
            let disk_lags = 2 * self.shared.backlog.load(Relaxed) >= self.capacity;
            if disk_lags && !self.will_wait(*waited).await {
                break;
            }
            let began = Instant::now();
            drop(timeout(POLL, self.buffers.acquire()).await);
            *waited += if disk_lags { began.elapsed() } else { Duration::ZERO };
        }
        self.skipped.fetch_add(1, Relaxed);
        None
    }

    async fn will_wait(&self, waited: Duration) -> bool {
        if lock(&self.shared.last_progress).elapsed() > self.shared.timeout {
            let stuck = std::io::Error::other(format!("no write ended in {:?}", self.shared.timeout));
            let _ = self.shared.stopped.set(self.shared.lease.root.failure(&stuck));
            return false;
        }
        if self.always_waits || waited < self.max_wait {
            return true;
        }
        // A block that is skipped would be fetched again by each of the other loads.
        let lease = Arc::clone(&self.shared.lease);
        matches!(timeout(MAX_WAIT, blocking(move || Ok(lease.has_concurrent_load()))).await, Ok(Ok(true)))
    }

    /// Returns the block's memory and the parts to fetch it into, of which `borrowed` are a read's own.
    pub(crate) fn allocate(
        &self,
        block: &CacheBlock,
        borrowed: Vec<Part>,
        permit: OwnedSemaphorePermit,
    ) -> Result<(PendingBlock, Vec<Part>)> {
        let request = Request { len: block.len() as usize, file_offset: None };
        let pool_capacity = (self.buffers.available_permits() as u64 + 1) * BLOCK;
        let buffer = lock(&self.arena).allocate(&[request], pool_capacity)?.remove(0);
        Ok(PendingBlock::new(block.range.start, buffer, borrowed, permit))
    }

    /// Queues the block. `keep_alive` is dropped once it is on the disk, or has been given up.
    pub(crate) fn queue(
        &self,
        block: CacheBlock,
        fetched: Arc<FetchedBlock>,
        claim: BlockClaim,
        keep_alive: impl Send + 'static,
    ) {
        let shared = Arc::clone(&self.shared);
        if shared.backlog.fetch_add(1, Relaxed) == 0 {
            *lock(&shared.last_progress) = Instant::now();
        }
        let mut writes = lock(&self.writes);
        while writes.try_join_next().is_some() {}
        writes.spawn(async move {
            let written = fetched.written.clone();
            let mut write = std::pin::pin!(Arc::clone(&shared).write_when_free(block, fetched));
            // Once the heartbeat ends, other processes fetch the block themselves.
            let outcome = match timeout(shared.timeout, claim.with_heartbeat(&mut write)).await {
                Ok(outcome) => outcome,
                Err(_) => write.await,
            };
            let _ = outcome.map_err(|error| shared.stopped.set(error));
            drop(claim);
            drop(keep_alive);
            *lock(&shared.last_progress) = Instant::now();
            shared.backlog.fetch_sub(1, Relaxed);
            // The token is used as a one-time signal that the write has ended. Nothing is cancelled.
            written.cancel();
        });
    }

    /// Waits for a queued block's write, but not for long.
    pub(crate) async fn wait_briefly_for(&self, fetched: &FetchedBlock) {
        if timeout(LONGEST_LOAN, fetched.written.cancelled()).await.is_err() {
            self.shared.is_slow.store(true, Relaxed);
        }
    }

    /// Waits for the queued blocks as long as it would for a buffer. Fails if any block was left out.
    pub(crate) async fn flush(&self) -> Result<()> {
        let mut waited = self.waited.lock().await;
        while self.shared.backlog.load(Relaxed) > 0 && self.will_wait(*waited).await {
            let began = Instant::now();
            sleep(POLL / 10).await;
            *waited += began.elapsed();
        }
        let left_out = self.skipped.load(Relaxed) + self.shared.backlog.load(Relaxed) as u64;
        match self.shared.stopped.get() {
            // A cache that can only be read is no fault while it has everything.
            Some(_) if left_out == 0 && self.shared.lease.check_writable().is_err() => Ok(()),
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
    pub(super) async fn stop(&self) {
        let _ =
            self.shared.stopped.set(Error::new(ErrorCode::Cancelled, "caching was stopped", "load the model again"));
        let _ = timeout(self.shared.timeout, self.shared.threads.acquire_many(THREADS as u32)).await;
    }
}

impl WriteState {
    async fn write_when_free(self: Arc<Self>, block: CacheBlock, fetched: Arc<FetchedBlock>) -> Result<()> {
        let thread = Arc::clone(&self.threads).acquire_owned().await;
        blocking(move || {
            let _thread = thread;
            self.write(&block, &fetched)
        })
        .await
    }

    fn write(&self, block: &CacheBlock, fetched: &FetchedBlock) -> Result<()> {
        if self.stopped.get().is_some() {
            return Ok(());
        }
        let _writing = {
            let mut allowance = lock(&self.allowance);
            let oversized = *lock(&self.oversized);
            let wait_for_writes = || drop(self.writing.write());
            allowance.take(&self.lease.root, &self.lease.held, block.len(), oversized, wait_for_writes)?;
            self.writing.read()
        };
        let _turn = lock(&block.file.write_turn);
        let began = Instant::now();
        // `copy_out` cannot fail here: a read that takes its memory back before `give_back` leaves a copy behind.
        let write = || block.write(&fetched.checksums, |offset, piece| _ = fetched.copy_out(offset, piece));
        self.lease.evict_if_full(block.len(), write).map_err(|error| self.lease.root.failure(&error))?;
        fetched.give_back();
        self.is_slow.store(began.elapsed() > SLOW_WRITE, Relaxed);
        Ok(())
    }
}
