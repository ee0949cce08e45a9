//! Runs one request to completion: retries transient failures, hedges slow replies, and enforces the timeout.
//!
//! A reply can seem slow only because this machine is busy, so a hedge over a network is just a probe: a short request
//! for the next bytes. The probe meets the same delays as the reply does. Only if the reply makes little progress while
//! the probe runs is it replaced, so a needless hedge wastes no more than the probe's bytes.
//!
//! On a very busy machine or link, replies pause at random and then go on, and a probe may slip through by luck.
//! Replacing a paused reply loses the bytes that it has in flight. So each reply is forgiven a pause like those that
//! the others recover from.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::latencies::RecentPauses;
use super::limiter::RequestPermit;
use super::{Transfer, rate_limit};
use crate::base::error::{Error, Fault, Result};
use crate::base::memory::Sink;
use crate::base::text::count;
use crate::store::{Feed, Medium};

/// How long an attempt runs before it may be judged slow, since a scheduling delay alone can take that long.
const GRACE_PERIOD: Duration = Duration::from_millis(100);
/// How often a running request is checked for a timeout or the need for a hedge.
const CHECK_INTERVAL: Duration = Duration::from_millis(25);
/// A request that ends sooner than this is never reported as having lagged.
const MIN_REPORTED_LAG: Duration = Duration::from_secs(1);
/// How many times to try to connect to a store that has never answered.
pub(super) const MAX_FIRST_CONNECT_ATTEMPTS: u32 = 4;
/// A probe asks for a sixteenth of what is left, within these bounds.
const MIN_PROBE_BYTES: u64 = 4 << 10;
const MAX_PROBE_BYTES: u64 = 128 << 10;

/// Makes the feed for a new attempt, which starts at the sink's cursor.
type NewFeed<'a> = &'a (dyn Fn() -> Arc<Feed> + Sync);

/// One request to run with retries: a read, or a lookup such as a listing.
pub(super) struct Job<'a> {
    pub(super) path: &'a str,
    pub(super) permit: RequestPermit,
    /// For a read, its sink and the function that makes a feed for each attempt. `None` for a lookup.
    pub(super) read: Option<(&'a Sink, NewFeed<'a>)>,
}

impl<'a> Job<'a> {
    /// Waits for a permit, and makes the job of a request that has no sink, such as `list` or `stat`.
    pub(super) async fn lookup(transfer: &Transfer, path: &'a str) -> Self {
        Self { path, permit: transfer.limiter.acquire(transfer.store.usual_medium()).await, read: None }
    }
}

/// One attempt at a request, which is cancelled when dropped. A hedged request has two in flight.
struct Attempt<F> {
    future: Pin<Box<F>>,
    feed: Option<Arc<Feed>>,
    began: Instant,
    received: u64,
    /// When `received` was last seen to grow, or when the attempt began if it has not.
    last_data_at: Instant,
    /// How long it had given no data when it was last checked.
    pause: Duration,
    /// Whether it has kept pace with a hedge, and so is known to be as fast as a new attempt would be.
    survived_hedge: bool,
    /// Whether it is a hedge that asks only for the next few bytes.
    is_probe: bool,
}

impl<F> Attempt<F> {
    /// How many bytes it asked for, which is zero for a lookup.
    fn size(&self) -> u64 {
        self.feed.as_ref().map_or(0, |feed| feed.range.end - feed.range.start)
    }

    /// The file offset that it has reached.
    fn position(&self) -> u64 {
        self.feed.as_ref().map_or(0, |feed| feed.range.start + self.received)
    }

    /// Copies the feed's count of received bytes. If that has grown, it records the time, and the pause that has ended.
    fn update_received(&mut self, pauses: &RecentPauses) {
        let received = self.feed.as_ref().map_or(0, |feed| feed.received());
        if received > self.received {
            self.received = received;
            self.last_data_at = Instant::now();
            pauses.record(self.pause);
        }
        self.pause = self.last_data_at.elapsed();
    }
}

/// What a probe shows about the attempt that it ran beside.
#[derive(PartialEq)]
enum Verdict {
    /// It will end about as soon as a new attempt would.
    KeptPace,
    /// It is slower than requests have been, but so was the probe: the machine or the link has become slow for all.
    Unclear,
    Slow,
}

/// Remembers when a counter last changed.
struct ProgressTracker {
    value: u64,
    changed_at: Instant,
}

impl ProgressTracker {
    fn new(value: u64) -> Self {
        Self { value, changed_at: Instant::now() }
    }

    /// Records the counter's current value, and returns whether it has changed.
    fn update(&mut self, value: u64) -> bool {
        let changed = value != self.value;
        if changed {
            *self = Self::new(value);
        }
        changed
    }
}

impl Transfer {
    /// Runs `job` until an attempt succeeds, a failure is not retryable, or there is no progress within the timeout.
    ///
    /// `send` makes one attempt. For a read, it is given the feed to write to.
    pub(super) async fn with_retries<T, F>(&self, job: Job<'_>, send: impl Fn(Option<Arc<Feed>>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let Job { path, mut permit, read } = job;
        let medium = permit.medium;
        let start = |is_probe: bool| {
            self.counters.requests.fetch_add(1, Relaxed);
            let mut feed = read.map(|(_, new_feed)| new_feed());
            if is_probe && let Some(Feed { range, .. }) = feed.as_mut().and_then(Arc::get_mut) {
                let length = ((range.end - range.start) / 16).clamp(MIN_PROBE_BYTES, MAX_PROBE_BYTES);
                range.end = range.end.min(range.start + length);
            }
            let future = Box::pin(send(feed.clone()));
            let now = Instant::now();
            Attempt {
                future,
                feed,
                began: now,
                received: 0,
                last_data_at: now,
                pause: Duration::ZERO,
                survived_hedge: false,
                is_probe,
            }
        };
        let start_full = || start(false);
        let is_unfinished = || read.is_some_and(|(sink, _)| !sink.remaining().is_empty());
        let cursor = || read.map_or(0, |(sink, _)| sink.remaining().start);
        // These track the progress of this request, and that of all the requests which share its counters.
        let mut progress = ProgressTracker::new(cursor());
        let mut overall_progress = ProgressTracker::new(self.counters.bytes.load(Relaxed));
        let mut failures = 0;
        let mut quota_waits = 0;
        let began = Instant::now();
        let mut attempts = vec![start_full()];
        let mut next_check = Instant::now() + GRACE_PERIOD;
        loop {
            let ended = tokio::select! {
                biased;
                ended = first_to_end(&mut attempts) => Some(ended),
                () = sleep_until(next_check) => None,
            };
            if progress.update(cursor()) {
                failures = 0;
            }
            match ended {
                Some((probe, Ok(_))) if probe.is_probe && is_unfinished() => {
                    attempts.iter_mut().for_each(|attempt| attempt.update_received(&self.pauses));
                    attempts.retain_mut(|older| {
                        let verdict = self.judge(older, &probe);
                        older.survived_hedge |= verdict == Verdict::KeptPace;
                        verdict != Verdict::Slow
                    });
                    if attempts.is_empty() {
                        tracing::info!("a slow request for {} is replaced", self.store.url(path));
                        attempts.push(start_full());
                    }
                    next_check = Instant::now() + GRACE_PERIOD;
                }
                Some((mut attempt, Ok(value))) => {
                    attempt.update_received(&self.pauses);
                    self.reached.store(true, Relaxed);
                    if medium == Medium::Network {
                        self.note_lag(began.elapsed(), attempt.size());
                        self.latencies.record(attempt.began, attempt.size());
                        self.limiter.succeeded(attempt.size());
                    }
                    return Ok(value);
                }
                Some((_, Err(error))) => {
                    let Some(fault) = error.fault() else { return Err(error) };
                    failures += 1;
                    let throttled = matches!(fault, Fault::Throttled(_) | Fault::RateLimited(_));
                    if throttled {
                        self.counters.throttles.fetch_add(1, Relaxed);
                        self.limiter.throttled();
                    }
                    let wait = self.back_off(fault, failures, progress.changed_at);
                    if !attempts.is_empty() {
                        next_check = Instant::now() + wait.unwrap_or(GRACE_PERIOD);
                        continue;
                    }
                    let quota_wait = self.quota_wait(fault, quota_waits);
                    let Some(wait) = quota_wait.or(wait) else {
                        let tries = count(failures as usize, "attempt");
                        let time = if quota_waits > 0 { began } else { progress.changed_at }.elapsed().as_secs_f64();
                        return Err(error.map_message(|cause| format!("{cause}; gave up after {tries} in {time:.1} s")));
                    };
                    tracing::info!("retrying in {wait:.0?}: {}", error.message());
                    if let Fault::RateLimited(asked) = fault {
                        self.rate_limit.give(&error, asked);
                    }
                    sleep(wait).await;
                    if quota_wait.is_some() {
                        quota_waits += 1;
                        progress.changed_at = Instant::now();
                    }
                    if throttled {
                        // Taking a new permit makes the lowered limit apply to this request. The wait for it is not the
                        // server's fault, so it does not count towards the timeout.
                        let queued = Instant::now();
                        drop(permit);
                        permit = self.limiter.acquire(medium).await;
                        progress.changed_at += queued.elapsed();
                    }
                    self.counters.retries.fetch_add(1, Relaxed);
                    attempts.push(start_full());
                    next_check = Instant::now() + GRACE_PERIOD;
                }
                None => {
                    attempts.iter_mut().for_each(|attempt| attempt.update_received(&self.pauses));
                    overall_progress.update(self.counters.bytes.load(Relaxed));
                    let last_activity = match medium {
                        Medium::Network => progress.changed_at,
                        // A server that ignores ranges first sends the bytes before the range, which count as activity.
                        Medium::Sequential => {
                            attempts.iter().map(|attempt| attempt.last_data_at).fold(progress.changed_at, Instant::max)
                        }
                        // A file read shows no progress until it ends, and may just be queued behind the others.
                        _ => overall_progress.changed_at,
                    };
                    if last_activity.elapsed() >= self.tuning.timeout {
                        let message = format!("{} gave no data for {:?}", self.store.url(path), self.tuning.timeout);
                        return Err(Error::from_fault(Fault::Transient, message));
                    }
                    if self.prune_and_decide_hedge(&mut attempts, medium, overall_progress.changed_at) {
                        let url = self.store.url(path);
                        tracing::info!("a request for {url} lags after {:.0?}, so it is hedged", began.elapsed());
                        self.counters.hedges.fetch_add(1, Relaxed);
                        attempts.push(start(read.is_some() && medium == Medium::Network));
                    }
                    next_check = Instant::now() + CHECK_INTERVAL;
                }
            }
        }
    }

    /// Records for the report that a request lagged, if it took far longer than recent ones.
    fn note_lag(&self, duration: Duration, bytes: u64) {
        if duration > MIN_REPORTED_LAG
            && self.latencies.pace(None, 3).is_some_and(|pace| duration > 4 * pace.expected(bytes))
        {
            self.counters.lagged.store(true, Relaxed);
        }
    }

    /// How long to wait before the next attempt, by exponential backoff with jitter, or `None` to give up.
    fn back_off(&self, fault: Fault, failures: u32, progress_at: Instant) -> Option<Duration> {
        let exponential = Duration::from_millis(20 * 3u64.pow(failures.min(6) - 1));
        let jittered = exponential.mul_f64(0.5 + fastrand::f64() / 2.0);
        let wait = match fault {
            Fault::Unreachable if failures >= MAX_FIRST_CONNECT_ATTEMPTS && !self.reached.load(Relaxed) => return None,
            Fault::Throttled(Some(retry_after)) | Fault::RateLimited(retry_after) => retry_after + jittered,
            _ => jittered,
        };
        (progress_at.elapsed() + wait < self.tuning.timeout).then_some(wait)
    }

    /// How long to wait for a used-up quota without regard to the timeout, after having waited `earlier` times.
    fn quota_wait(&self, fault: Fault, earlier: u32) -> Option<Duration> {
        let Fault::RateLimited(wait) = fault else { return None };
        let may_wait = self.tuning.waits_out_rate_limits && earlier < rate_limit::MAX_WAITS;
        // The server rounds its figure down to whole seconds.
        Some(wait + Duration::from_secs(1)).filter(|wait| may_wait && *wait <= rate_limit::MAX_WAIT)
    }

    /// Drops the loser of a race between two full attempts, and returns whether to start a hedge.
    ///
    /// If it returns true, only the oldest attempt is left.
    fn prune_and_decide_hedge<F>(
        &self,
        attempts: &mut Vec<Attempt<F>>,
        medium: Medium,
        overall_progress_at: Instant,
    ) -> bool {
        if let [older, newer] = &mut attempts[..]
            && !newer.is_probe
        {
            if newer.position() > older.position() {
                attempts.remove(0);
            } else if newer.received > newer.size() / 8 {
                // The older attempt only started late, or was delayed by this machine. Keeping both would fetch the
                // same bytes twice.
                older.survived_hedge = true;
                attempts.pop();
            }
        }
        let Some(newest) = attempts.last() else { return false };
        let stalled = newest.last_data_at.elapsed() >= self.tuning.timeout / 6;
        let should_hedge = match medium {
            Medium::Network => stalled || (self.has_hedge_budget() && self.lags(newest, overall_progress_at)),
            Medium::Sequential => stalled,
            // A file read cannot be cancelled, and a second one would only queue behind it.
            _ => false,
        };
        // The oldest stays: on a server that is slow to start, it will be the first to answer.
        if should_hedge {
            attempts.truncate(1);
        }
        should_hedge
    }

    /// Compares the older attempt, at its speed while the probe ran, with what a new one would do.
    fn judge<F>(&self, older: &Attempt<F>, probe: &Attempt<F>) -> Verdict {
        let probe_start = probe.feed.as_ref().map_or(0, |feed| feed.range.start);
        let gained = older.position().saturating_sub(probe_start);
        let left = older.size().saturating_sub(older.received);
        let probe_time = probe.began.elapsed();
        let usual_time = self.latencies.pace(None, 1).map_or(probe_time, |pace| pace.expected(left));
        let restart_time = usual_time.max(probe_time);
        let ends_as_soon = probe_time.as_secs_f64() * left as f64 <= 2.0 * restart_time.as_secs_f64() * gained as f64;
        let is_alive = gained > 0 || older.pause < self.forgiven_pause(older);
        if ends_as_soon {
            Verdict::KeptPace
        } else if gained >= 4 * probe.size() || (probe_time > usual_time && is_alive) {
            Verdict::Unclear
        } else {
            Verdict::Slow
        }
    }

    /// How much of an attempt's time is put down to delays that the others meet too.
    fn forgiven_pause<F>(&self, attempt: &Attempt<F>) -> Duration {
        2 * self.pauses.longest(attempt.began)
    }

    /// Whether another hedge is allowed. The budget is four, plus a tenth of the other requests.
    fn has_hedge_budget(&self) -> bool {
        let hedges = self.counters.hedges.load(Relaxed);
        hedges < 4 + self.counters.requests.load(Relaxed).saturating_sub(hedges) / 10
    }

    /// Whether an attempt is so much slower than other requests that a new one would probably finish first.
    fn lags<F>(&self, attempt: &Attempt<F>, overall_progress_at: Instant) -> bool {
        let forgiven = self.forgiven_pause(attempt);
        let age = attempt.began.elapsed();
        let silence = attempt.last_data_at.elapsed().saturating_sub(forgiven);
        let left = attempt.size().saturating_sub(attempt.received);
        // Only requests that ended while it ran are compared with it, so nothing lags on a link that is slow for all.
        match self.latencies.pace(Some(attempt.began), 3) {
            Some(pace) if age > GRACE_PERIOD.max(pace.expected(attempt.size())) => {
                let restart_time = pace.expected(left);
                let active_time = age.saturating_sub(forgiven);
                let is_too_slow = active_time.as_secs_f64() * left as f64
                    > 2.0 * restart_time.as_secs_f64() * attempt.received as f64;
                silence > restart_time || (is_too_slow && !attempt.survived_hedge)
            }
            Some(_) => false,
            // With too few to compare, it lags if no request has received data for much longer than requests usually
            // take.
            None => self.latencies.pace(None, 1).is_some_and(|pace| {
                silence.min(overall_progress_at.elapsed()) > (pace.expected(0) * 4).max(5 * GRACE_PERIOD)
            }),
        }
    }
}

/// Waits for one of the attempts to end, and removes it from `attempts`.
async fn first_to_end<F: Future>(attempts: &mut Vec<Attempt<F>>) -> (Attempt<F>, F::Output) {
    std::future::poll_fn(|context| {
        for index in 0..attempts.len() {
            if let Poll::Ready(outcome) = attempts[index].future.as_mut().poll(context) {
                return Poll::Ready((attempts.remove(index), outcome));
            }
        }
        Poll::Pending
    })
    .await
}
