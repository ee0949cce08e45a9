//! Judges a request by how its peers fared.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::base::memory::lock;

const REMEMBERED: usize = 64;

/// The latest requests that succeeded.
#[derive(Default)]
pub(super) struct RecentLatencies(Mutex<VecDeque<Finished>>);

struct Finished {
    at: Instant,
    took: Duration,
    bytes: u64,
}

/// The median time and size of some requests.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    took: Duration,
    bytes: u64,
}

impl Pace {
    /// How long a request for `bytes` should take. A smaller one is not expected sooner, since latency may rule.
    pub(super) fn expected(self, bytes: u64) -> Duration {
        self.took.mul_f64((bytes as f64 / self.bytes.max(1 << 20) as f64).max(1.0))
    }
}

impl RecentLatencies {
    pub(super) fn record(&self, began: Instant, bytes: u64) {
        let mut finished = lock(&self.0);
        finished.truncate(REMEMBERED - 1);
        finished.push_front(Finished { at: Instant::now(), took: began.elapsed(), bytes });
    }

    /// The pace of those that finished after `time`, if there are at least `fewest`.
    pub(super) fn pace(&self, time: Option<Instant>, fewest: usize) -> Option<Pace> {
        let finished = lock(&self.0);
        let recent = finished.iter().take_while(|peer| time.is_none_or(|time| peer.at > time));
        let (mut times, mut sizes): (Vec<_>, Vec<_>) = recent.map(|peer| (peer.took, peer.bytes)).unzip();
        let middle = times.len() / 2;
        (times.len() >= fewest)
            .then(|| Pace { took: *times.select_nth_unstable(middle).1, bytes: *sizes.select_nth_unstable(middle).1 })
    }
}
