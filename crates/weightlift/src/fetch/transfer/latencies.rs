//! Tracks how long recent requests took and how long they paused, to tell whether another one is slow.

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

/// The pauses after which replies went on by themselves, each with the time when it ended.
///
/// Only those are kept that no later pause has exceeded, so the oldest is the longest.
#[derive(Default)]
pub(super) struct RecentPauses(Mutex<VecDeque<(Instant, Duration)>>);

impl RecentPauses {
    /// Records that a reply has just gone on after giving no data for `pause`.
    pub(super) fn record(&self, pause: Duration) {
        let mut pauses = lock(&self.0);
        while pauses.pop_back_if(|(_, earlier)| *earlier <= pause).is_some() {}
        if pauses.len() == MAX_SAMPLES {
            pauses.pop_front();
        }
        pauses.push_back((Instant::now(), pause));
    }

    /// The longest pause that ended after `since`.
    pub(super) fn longest(&self, since: Instant) -> Duration {
        lock(&self.0).iter().find(|(ended, _)| *ended > since).map_or(Duration::ZERO, |&(_, pause)| pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_longest_pause_is_that_of_the_time_asked_about() {
        let pauses = RecentPauses::default();
        let mut times = Vec::new();
        for seconds in [2, 9, 1, 4, 3] {
            times.push(Instant::now());
            tokio::time::sleep(Duration::from_secs(1)).await;
            pauses.record(Duration::from_secs(seconds));
        }
        times.push(Instant::now());
        assert_eq!(Vec::from_iter(times.into_iter().map(|since| pauses.longest(since).as_secs())), [9, 9, 4, 4, 3, 0]);
    }
}
