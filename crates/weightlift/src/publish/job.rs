//! What all the requests of one upload share: limits, retries, progress and cancellation.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::hash_pairs::HashPairs;
use crate::base::error::{Error, ErrorCode, Fault, Result};
use crate::base::text::count;
use crate::request::options::{LoadSettings, TransferSettings};
use crate::request::report::Counters;

/// How long a destination has to clean up after a failure or a cancellation.
pub(super) const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(15);
const DEFAULT_CONCURRENCY: usize = 64;
/// How many times to try to connect to a destination that has never answered.
const MAX_FIRST_CONNECT_ATTEMPTS: u32 = 4;
/// How many attempts a request gets beyond the timeout, while other requests make progress.
const MAX_ATTEMPTS: u32 = 10;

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
    requests: Semaphore,
    /// Grows whenever a request succeeds.
    successes: AtomicU64,
    cancellation: CancellationToken,
}

impl Job {
    pub(super) fn new(options: &super::PublishOptions, settings: &LoadSettings, stop: CancellationToken) -> Self {
        // The rest is left for what the source and the connections hold.
        let memory_kib = (settings.memory_limit / 4 * 3 / 1024).clamp(1, 1 << 28) as u32;
        Self {
            overwrite: options.overwrite,
            is_whole_model: options.is_whole_model,
            tuning: settings.tuning,
            counters: Arc::default(),
            memory: Arc::new(Semaphore::new(memory_kib as usize)),
            memory_kib,
            hash_pairs: HashPairs::new(settings.tuning.cores),
            requests: Semaphore::new(settings.tuning.concurrency.unwrap_or(DEFAULT_CONCURRENCY)),
            successes: AtomicU64::new(0),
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

    /// Runs a request until it succeeds, fails for good, or has made no progress within the timeout.
    ///
    /// `send` makes one attempt, and adds the bytes that it sends to the counter that it is given, as a
    /// `store::write::Payload` does. `what` names the file in errors.
    pub(crate) async fn retry<T, F>(&self, what: &str, send: impl Fn(Arc<AtomicU64>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.retry_within(self.tuning.timeout, what, send).await
    }

    /// As [`Self::retry`], for a request that the server may work on in silence for as long as `patience`.
    pub(crate) async fn retry_within<T, F>(
        &self,
        patience: Duration,
        what: &str,
        send: impl Fn(Arc<AtomicU64>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        // The permit is kept between attempts, so that a store which throttles gets fewer requests.
        let _permit = self.requests.acquire().await;
        let mut first_failure = None;
        let mut attempts = 0;
        loop {
            let successes = self.successes.load(Relaxed);
            let sent = Arc::new(AtomicU64::new(0));
            self.counters.requests.fetch_add(1, Relaxed);
            attempts += 1;
            let error = match unless_stalled(send(Arc::clone(&sent)), &sent, patience).await {
                Some(Ok(value)) => {
                    self.successes.fetch_add(1, Relaxed);
                    return Ok(value);
                }
                Some(Err(error)) => error,
                None => {
                    first_failure = first_failure.or(Instant::now().checked_sub(patience));
                    let message = format!("the upload of {what} made no progress for {patience:.0?}");
                    Error::from_fault(Fault::Transient, message)
                }
            };
            let Some(fault) = error.fault() else { return Err(error) };
            let backoff = Duration::from_millis(50 << attempts.min(7)).mul_f64(0.5 + fastrand::f64() / 2.0);
            let wait = if let Fault::Throttled(Some(asked)) = fault { asked.max(backoff) } else { backoff };
            let is_late = first_failure.get_or_insert_with(Instant::now).elapsed() + wait > self.tuning.timeout;
            let others_progress = self.successes.load(Relaxed) > successes && wait <= self.tuning.timeout;
            let is_wrong_address = fault == Fault::Unreachable && successes == 0;
            if (is_late && !(others_progress && attempts < MAX_ATTEMPTS))
                || (is_wrong_address && attempts >= MAX_FIRST_CONNECT_ATTEMPTS)
            {
                let attempts = count(attempts as usize, "attempt");
                let error = error.map_message(|message| format!("{message}, after {attempts}"));
                let hint = "try again, or raise `timeout` to wait longer for the destination";
                return Err(if fault == Fault::Transient { error.with_hint(hint) } else { error });
            }
            tracing::info!("retrying: {}", error.message());
            self.counters.retries.fetch_add(1, Relaxed);
            sleep(wait).await;
        }
    }
}

/// Runs an attempt, or returns `None` once `sent` has stood still for `patience`.
async fn unless_stalled<T>(attempt: impl Future<Output = T>, sent: &AtomicU64, patience: Duration) -> Option<T> {
    let mut attempt = pin!(attempt);
    let mut last = (0, Instant::now());
    while last.1.elapsed() < patience {
        if let Ok(outcome) = tokio::time::timeout(patience / 8, &mut attempt).await {
            return Some(outcome);
        }
        if sent.load(Relaxed) != last.0 {
            last = (sent.load(Relaxed), Instant::now());
        }
    }
    None
}
