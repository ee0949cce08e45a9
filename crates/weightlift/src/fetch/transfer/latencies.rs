//! Tracks how long recent requests took, to tell whether another one is slow.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::base::memory::lock;

const MAX_SAMPLES: usize = 64;

/// The durations and sizes of the latest successful requests, newest first.
#[derive(Default)]
pub(super) struct RecentLatencies(Mutex<VecDeque<LatencySample>>);

struct LatencySample {
    ended: Instant,
    duration: Duration,
    bytes: u64,
}

/// The median duration and the median size of some requests.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    duration: Duration,
    bytes: u64,
}

impl Pace {
    /// How long a request for `bytes` should take. It is never less than the median duration, since latency may
    /// dominate a small request.
    pub(super) fn expected(self, bytes: u64) -> Duration {
        self.duration.mul_f64((bytes as f64 / self.bytes.max(1 << 20) as f64).max(1.0))
    }
}

impl RecentLatencies {
    /// Records a request that started at `began` and has just succeeded.
    pub(super) fn record(&self, began: Instant, bytes: u64) {
        let mut samples = lock(&self.0);
        samples.truncate(MAX_SAMPLES - 1);
        samples.push_front(LatencySample { ended: Instant::now(), duration: began.elapsed(), bytes });
    }

    /// The pace of the requests that ended after `since`, or of all if that is `None`. Returns `None` if there are
    /// fewer than `min_samples`.
    pub(super) fn pace(&self, since: Option<Instant>, min_samples: usize) -> Option<Pace> {
        let samples = lock(&self.0);
        let recent = samples.iter().take_while(|sample| since.is_none_or(|since| sample.ended > since));
        let (mut durations, mut sizes): (Vec<_>, Vec<_>) = recent.map(|sample| (sample.duration, sample.bytes)).unzip();
        let middle = durations.len() / 2;
        (durations.len() >= min_samples).then(|| Pace {
            duration: *durations.select_nth_unstable(middle).1,
            bytes: *sizes.select_nth_unstable(middle).1,
        })
    }
}
