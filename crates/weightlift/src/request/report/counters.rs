//! Counters that requests update as they run.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::base::error::Warning;
use crate::base::memory::lock;
use crate::request::report::Report;
use crate::store::Medium;

/// The totals and warnings of a group of requests, such as those of one load.
#[derive(Default)]
pub(crate) struct Counters {
    /// The bytes received from the store, not counting those served by the cache.
    pub(crate) bytes: Arc<AtomicU64>,
    pub(crate) bytes_from_shared: AtomicU64,
    pub(crate) bytes_to_shared: AtomicU64,
    pub(crate) requests: AtomicU64,
    pub(crate) retries: AtomicU64,
    pub(crate) hedges: AtomicU64,
    pub(crate) throttles: AtomicU64,
    /// Whether any request took far longer than other recent ones, whether or not it was hedged.
    pub(crate) lagged: AtomicBool,
    /// The time spent hashing files.
    pub(crate) hashing: Stopwatch,
    cache_hits: AtomicU64,
    bytes_cached: AtomicU64,
    bytes_gds: AtomicU64,
    /// The bytes that were asked of each medium.
    media: Mutex<Vec<(Medium, u64)>>,
    warnings: Mutex<Vec<Warning>>,
}

impl Counters {
    /// The bytes that have arrived, from the store or a cache.
    pub(crate) fn arrived(&self) -> u64 {
        self.bytes.load(Relaxed) + self.bytes_cached.load(Relaxed) + self.bytes_from_shared.load(Relaxed)
    }

    /// Records a read that the cache served.
    pub(crate) fn hit(&self, bytes: u64) {
        self.cache_hits.fetch_add(1, Relaxed);
        self.bytes_cached.fetch_add(bytes, Relaxed);
    }

    /// Records a read that went straight to a GPU by GPUDirect Storage.
    pub(crate) fn record_gds_read(&self, bytes: u64) {
        self.requests.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
        self.bytes_gds.fetch_add(bytes, Relaxed);
        self.asked(Medium::Disk, bytes);
    }

    /// Records that `bytes` were requested from `medium`.
    pub(crate) fn asked(&self, medium: Medium, bytes: u64) {
        let mut media = lock(&self.media);
        match media.iter_mut().find(|(known, _)| *known == medium) {
            Some((_, total)) => *total += bytes,
            None => media.push((medium, bytes)),
        }
    }

    /// The medium from which the most bytes were requested, or `None` before any read.
    pub(crate) fn main_medium(&self) -> Option<Medium> {
        lock(&self.media).iter().max_by_key(|(_, bytes)| *bytes).map(|(medium, _)| *medium)
    }

    pub(crate) fn throttles(&self) -> u64 {
        self.throttles.load(Relaxed)
    }

    /// The number of requests that failed or lagged.
    ///
    /// Hedges count only if some request really lagged, since a busy machine also causes them.
    pub(crate) fn faults(&self) -> u64 {
        self.retries.load(Relaxed) + if self.lagged.load(Relaxed) { self.hedges.load(Relaxed) } else { 0 }
    }

    /// Records a warning, unless one with the same code is already recorded.
    pub(crate) fn warn(&self, warning: Warning) {
        add_warning(&mut lock(&self.warnings), warning);
    }

    pub(crate) fn add_to(&self, report: &mut Report) {
        report.bytes_read += self.bytes.load(Relaxed);
        report.requests += self.requests.load(Relaxed);
        report.retries += self.retries.load(Relaxed);
        report.hedges += self.hedges.load(Relaxed);
        report.cache_hits += self.cache_hits.load(Relaxed);
        report.bytes_cached += self.bytes_cached.load(Relaxed);
        report.bytes_from_shared += self.bytes_from_shared.load(Relaxed);
        report.bytes_to_shared += self.bytes_to_shared.load(Relaxed);
        report.bytes_gds += self.bytes_gds.load(Relaxed);
        for warning in lock(&self.warnings).iter() {
            add_warning(&mut report.warnings, warning.clone());
        }
    }
}

/// Keeps the first warning of each code.
fn add_warning(warnings: &mut Vec<Warning>, warning: Warning) {
    if warnings.iter().all(|known| known.code() != warning.code()) {
        warnings.push(warning);
    }
}

/// A total of time intervals, in nanoseconds, to which several threads may add.
#[derive(Default)]
pub(crate) struct Stopwatch(AtomicU64);

/// A guard that adds the time for which it lived to its [`Stopwatch`].
pub(crate) struct Lap<'a>(&'a Stopwatch, Instant);

impl Stopwatch {
    pub(crate) fn lap(&self) -> Lap<'_> {
        Lap(self, Instant::now())
    }

    pub(crate) fn total(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }
}

impl Drop for Lap<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_add(self.1.elapsed().as_nanos() as u64, Relaxed);
    }
}
