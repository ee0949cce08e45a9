//! Runs writes to a store, with retries. Unlike reads they are never hedged, and their progress is what they have sent.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::retry::MAX_FIRST_CONNECT_ATTEMPTS;
use crate::base::error::{Error, Fault, Result};
use crate::base::text::count;
use crate::request::report::Counters;

/// How many attempts a request gets beyond the timeout, while other requests make progress.
const MAX_ATTEMPTS: u32 = 10;

/// What the writes to one destination share.
pub(crate) struct WriteRetrier {
    timeout: Duration,
    counters: Arc<Counters>,
    requests: Semaphore,
    /// Grows whenever a request succeeds.
    successes: AtomicU64,
}

impl WriteRetrier {
    pub(crate) fn new(timeout: Duration, concurrency: usize, counters: Arc<Counters>) -> Self {
        Self { timeout, counters, requests: Semaphore::new(concurrency), successes: AtomicU64::new(0) }
    }

    /// Runs a request until it succeeds, fails for good, or has made no progress within the timeout. The server may
    /// work on one attempt in silence for as long as `patience`.
    ///
    /// `send` makes one attempt, and adds the bytes that it sends to the counter that it is given, as a
    /// `store::write::Payload` does. `what` names the file in errors.
    pub(crate) async fn run<T, F>(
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
            let is_late = first_failure.get_or_insert_with(Instant::now).elapsed() + wait > self.timeout;
            let others_progress = self.successes.load(Relaxed) > successes && wait <= self.timeout;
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
