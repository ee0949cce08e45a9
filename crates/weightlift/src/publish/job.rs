//! What all the requests of one upload share: limits, retries, progress and cancellation.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::hash_pairs::HashPairs;
use crate::base::error::{Error, ErrorCode, Result};
use crate::fetch::transfer::WriteRetrier;
use crate::request::options::{LoadSettings, TransferSettings};
use crate::request::report::Counters;

/// How long a destination has to clean up after a failure or a cancellation.
pub(super) const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(15);
const DEFAULT_CONCURRENCY: usize = 64;

/// One run of [`publish`](super::publish).
pub(crate) struct Job {
    pub(crate) overwrite: bool,
    pub(crate) is_whole_model: bool,
    pub(crate) tuning: TransferSettings,
    /// Its `bytes` are those that the progress bar shows as done. It also collects the warnings.
    pub(crate) counters: Arc<Counters>,
    /// Has a permit for each KiB that parts may hold.
    pub(super) memory: Arc<Semaphore>,
    pub(super) memory_kib: u32,
    pub(super) hash_pairs: Arc<HashPairs>,
    pub(super) writes: WriteRetrier,
    cancellation: CancellationToken,
}

impl Job {
    pub(super) fn new(options: &super::PublishOptions, settings: &LoadSettings, stop: CancellationToken) -> Self {
        // The rest is left for what the source and the connections hold.
        let memory_kib = (settings.memory_limit / 4 * 3 / 1024).clamp(1, 1 << 28) as u32;
        let concurrency = settings.tuning.concurrency.unwrap_or(DEFAULT_CONCURRENCY);
        let counters = Arc::<Counters>::default();
        Self {
            overwrite: options.overwrite,
            is_whole_model: options.is_whole_model,
            tuning: settings.tuning,
            counters: Arc::clone(&counters),
            memory: Arc::new(Semaphore::new(memory_kib as usize)),
            memory_kib,
            hash_pairs: HashPairs::new(settings.tuning.cores),
            writes: WriteRetrier::new(settings.tuning.timeout, concurrency, counters),
            cancellation: stop,
        }
    }

    /// Runs `work` unless the caller gives up first. A destination then has a few seconds to clean up.
    pub(crate) async fn unless_cancelled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let stopped = || Err(Error::new(ErrorCode::Cancelled, "the upload was stopped", "start it again"));
        self.cancellation.run_until_cancelled(work).await.unwrap_or_else(stopped)
    }

    /// Shows `bytes` more as done.
    pub(crate) fn advance(&self, bytes: u64) {
        self.counters.bytes.fetch_add(bytes, Relaxed);
    }

    /// See [`WriteRetrier::run`]. The server may be silent for as long as the timeout.
    pub(crate) async fn retry<T, F>(&self, what: &str, send: impl Fn(Arc<AtomicU64>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.writes.run(self.tuning.timeout, what, send).await
    }
}
