//! Decides when a load has waited too long for the shared cache, or for another machine.
//!
//! No fixed time would do, since a block takes a tenth of a second from one origin and minutes from another. So the
//! limit follows what the origin would take now, from this machine. If that is not known, a short read measures it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

use crate::base::memory::{Loan, Part, Sink, lock};
use crate::fetch::cache::BLOCK;
use crate::fetch::transfer::Transfer;
use crate::store::{Medium, Object};

/// Long enough to show more than the latency, and short enough that the probes of many machines cost the origin little.
const PROBE_BYTES: u64 = BLOCK / 16;
/// The lead at which the origin has shown itself to be the faster.
const DECISIVE_LEAD: u64 = 4 * BLOCK;

pub(super) struct Deadlines {
    origin: Arc<Transfer>,
    /// The unit of the waits that are allowed whatever the origin's speed.
    pub(super) grace: Duration,
    /// How long the latest block from the origin took.
    last_block: Mutex<Duration>,
    /// When the latest probe ended, and how long a block would take by it.
    probe: tokio::sync::Mutex<Option<(Instant, Duration)>>,
}

impl Deadlines {
    /// A user who allows the origin more time allows the shared cache more too.
    pub(super) fn grace(timeout: Duration) -> Duration {
        (timeout / 10).clamp(Duration::from_secs(1), Duration::from_secs(15))
    }

    pub(super) fn new(origin: Arc<Transfer>) -> Self {
        let (last_block, probe) = Default::default();
        Self { grace: Self::grace(origin.timeout()), origin, last_block, probe }
    }

    /// Notes how long the origin took to send `bytes`. The short end of a file says little about a block.
    pub(super) fn record(&self, bytes: u64, duration: Duration) {
        if bytes >= BLOCK / 2 {
            *lock(&self.last_block) = duration;
        }
    }

    /// Returns once `grace` has passed, and then twice the time that the origin would take for a block of `object`.
    pub(super) async fn expiry(&self, object: &Arc<Object>, grace: Duration) {
        let began = Instant::now();
        let mut probed = Duration::ZERO;
        let due = |probed: Duration| began + grace + 2 * probed.max(*lock(&self.last_block));
        loop {
            sleep_until(due(probed)).await;
            probed = self.probed_block_time(object).await;
            if due(probed) <= Instant::now() {
                return;
            }
        }
    }

    async fn probed_block_time(&self, object: &Arc<Object>) -> Duration {
        let mut latest = self.probe.lock().await;
        if let Some((_, time)) = latest.filter(|(ended, time)| ended.elapsed() < self.grace.max(*time)) {
            return time;
        }
        let len = PROBE_BYTES.min(object.size);
        let sink = Sink::new(vec![Part { offset: 0, window: Loan::new(vec![0; len as usize]).1 }]);
        let permit = self.origin.limiter.acquire(Medium::Network).await;
        let began = Instant::now();
        let time = match self.origin.fetch(object, Arc::new(sink), None, permit).await {
            Ok(()) => began.elapsed() * (BLOCK / PROBE_BYTES) as u32,
            // An origin that fails is no better than a wait.
            Err(_) => self.origin.timeout(),
        };
        *latest = Some((Instant::now(), time));
        time
    }
}

/// Limits how many overdue downloads from the shared cache are raced by the origin, and keeps the score.
///
/// An origin may be quick for one request and slow for many. So one race runs at first, each that it wins allows one
/// more, and each that it loses one fewer.
pub(super) struct RaceLimiter {
    turns: Semaphore,
    score: Mutex<Score>,
}

#[derive(Default)]
struct Score {
    extra_turns: usize,
    /// The bytes that the origin has won, less twice those that the shared cache has sent meanwhile.
    lead: u64,
    /// How many bytes the shared cache had sent at the latest win.
    downloaded: u64,
}

impl RaceLimiter {
    pub(super) fn new() -> Self {
        Self { turns: Semaphore::new(1), score: Mutex::default() }
    }

    pub(super) async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        self.turns.acquire().await.ok()
    }

    /// Records a win of the origin's, and returns whether it is now clearly the faster. `downloaded` is all that the
    /// shared cache has sent.
    pub(super) fn origin_won(&self, downloaded: u64) -> bool {
        let score = &mut *lock(&self.score);
        self.turns.add_permits(1);
        score.extra_turns += 1;
        score.lead = (score.lead + BLOCK).saturating_sub(2 * downloaded.saturating_sub(score.downloaded));
        score.downloaded = downloaded;
        score.lead >= DECISIVE_LEAD
    }

    pub(super) fn origin_lost(&self, turn: SemaphorePermit<'_>) {
        let score = &mut *lock(&self.score);
        if score.extra_turns > 0 {
            score.extra_turns -= 1;
            turn.forget();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_origin_takes_over_only_by_sending_more_than_twice_as_much() {
        let wins_needed = |downloaded_per_win: u64| {
            let races = RaceLimiter::new();
            (1..1000).find(|win| races.origin_won(win * downloaded_per_win))
        };
        assert_eq!([0, BLOCK / 4, BLOCK / 2, 100 * BLOCK].map(wins_needed), [Some(4), Some(8), None, None]);
    }
}
