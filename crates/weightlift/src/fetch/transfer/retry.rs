//! Sees one request through: tries again after a fault, hedges against a slow reply, and gives up in time.
//!
//! A reply can seem slow only because this machine is busy, so a hedge over a network is just a probe: a short request
//! for the next bytes. The probe meets the same delays as the reply does. Only if the reply makes little progress while
//! the probe runs is it replaced, so a needless hedge wastes no more than the probe's bytes.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::Transfer;
use super::limiter::RequestPermit;
use crate::base::error::{Error, Fault, Result};
use crate::base::memory::Sink;
use crate::base::text::count;
use crate::store::{Feed, Medium};

/// No attempt is judged before this age, since a scheduler's hiccup alone can take that long.
const GRACE: Duration = Duration::from_millis(100);
const TICK: Duration = Duration::from_millis(25);
/// No request that ends sooner is reported as having lagged.
const LAG: Duration = Duration::from_secs(1);
/// Attempts at a store that has never answered.
const FIRST_CONTACTS: u32 = 4;
/// A probe asks for a sixteenth of what is left, within these bounds.
const SHORTEST_PROBE: u64 = 4 << 10;
const LONGEST_PROBE: u64 = 128 << 10;

type NewFeed<'a> = &'a (dyn Fn() -> Arc<Feed> + Sync);

pub(super) struct Job<'a> {
    pub(super) path: &'a str,
    pub(super) permit: RequestPermit,
    /// For a read, its sink, and how to start feeding that from its cursor.
    pub(super) read: Option<(&'a Sink, NewFeed<'a>)>,
}

impl<'a> Job<'a> {
    pub(super) async fn lookup(transfer: &Transfer, path: &'a str) -> Self {
        Self { path, permit: transfer.limiter.enter(transfer.store.usual_medium()).await, read: None }
    }
}

struct Attempt<F> {
    future: Pin<Box<F>>,
    feed: Option<Arc<Feed>>,
    began: Instant,
    received: u64,
    heard: Instant,
    /// Whether it has kept pace with a probe, and so is known to be as fast as a new attempt would be.
    has_won: bool,
    is_probe: bool,
}

impl<F> Attempt<F> {
    fn size(&self) -> u64 {
        self.feed.as_ref().map_or(0, |feed| feed.range.end - feed.range.start)
    }

    /// The offset that it has reached.
    fn position(&self) -> u64 {
        self.feed.as_ref().map_or(0, |feed| feed.range.start + self.received)
    }

    fn listen(&mut self) {
        let received = self.feed.as_ref().map_or(0, |feed| feed.received());
        if received > self.received {
            (self.received, self.heard) = (received, Instant::now());
        }
    }
}

/// Remembers when a counter last moved.
struct Motion {
    value: u64,
    at: Instant,
}

impl Motion {
    fn new(value: u64) -> Self {
        Self { value, at: Instant::now() }
    }

    fn moved(&mut self, value: u64) -> bool {
        let moved = value != self.value;
        if moved {
            *self = Self::new(value);
        }
        moved
    }
}

impl Transfer {
    pub(super) async fn with_retries<T, F>(&self, job: Job<'_>, ask: impl Fn(Option<Arc<Feed>>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let Job { path, mut permit, read } = job;
        let medium = permit.medium;
        let start = |is_probe: bool| {
            self.counters.requests.fetch_add(1, Relaxed);
            let mut feed = read.map(|(_, new_feed)| new_feed());
            if is_probe && let Some(Feed { range, .. }) = feed.as_mut().and_then(Arc::get_mut) {
                let length = ((range.end - range.start) / 16).clamp(SHORTEST_PROBE, LONGEST_PROBE);
                range.end = range.end.min(range.start + length);
            }
            let future = Box::pin(ask(feed.clone()));
            let now = Instant::now();
            Attempt { future, feed, began: now, received: 0, heard: now, has_won: false, is_probe }
        };
        let begin = || start(false);
        let is_unfinished = || read.is_some_and(|(sink, _)| !sink.remaining().is_empty());
        let cursor = || read.map_or(0, |(sink, _)| sink.remaining().start);
        let (mut progress, mut anyone) = (Motion::new(cursor()), Motion::new(self.counters.bytes.load(Relaxed)));
        let (mut failures, began) = (0, Instant::now());
        let mut attempts = vec![begin()];
        let mut next_look = Instant::now() + GRACE;
        loop {
            let ended = tokio::select! {
                biased;
                ended = first_to_end(&mut attempts) => Some(ended),
                () = sleep_until(next_look) => None,
            };
            if progress.moved(cursor()) {
                failures = 0;
            }
            match ended {
                Some((probe, Ok(_))) if probe.is_probe && is_unfinished() => {
                    attempts.iter_mut().for_each(Attempt::listen);
                    attempts.retain(|older| self.kept_pace(older, &probe));
                    attempts.iter_mut().for_each(|older| older.has_won = true);
                    if attempts.is_empty() {
                        tracing::info!("a slow request for {} is replaced", self.store.url(path));
                        attempts.push(begin());
                    }
                    next_look = Instant::now() + GRACE;
                }
                Some((attempt, Ok(value))) => {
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
                    let throttled = matches!(fault, Fault::Throttled(_));
                    if throttled {
                        self.counters.throttles.fetch_add(1, Relaxed);
                        self.limiter.throttled();
                    }
                    let wait = self.back_off(fault, failures, progress.at);
                    if !attempts.is_empty() {
                        next_look = Instant::now() + wait.unwrap_or(GRACE);
                        continue;
                    }
                    let Some(wait) = wait else {
                        let (tries, time) = (count(failures as usize, "attempt"), progress.at.elapsed().as_secs_f64());
                        return Err(error.map_message(|said| format!("{said}; gave up after {tries} in {time:.1} s")));
                    };
                    tracing::info!("retrying in {wait:.0?}: {}", error.message());
                    sleep(wait).await;
                    if throttled {
                        // Queueing again is what lets the lowered limit take hold. That wait is not the server's fault.
                        let queued = Instant::now();
                        drop(permit);
                        permit = self.limiter.enter(medium).await;
                        progress.at += queued.elapsed();
                    }
                    self.counters.retries.fetch_add(1, Relaxed);
                    attempts.push(begin());
                    next_look = Instant::now() + GRACE;
                }
                None => {
                    attempts.iter_mut().for_each(Attempt::listen);
                    anyone.moved(self.counters.bytes.load(Relaxed));
                    let alive = match medium {
                        Medium::Network => progress.at,
                        // Bytes before the range, which a server without ranges must send, are signs of life too.
                        Medium::Sequential => {
                            attempts.iter().map(|attempt| attempt.heard).fold(progress.at, Instant::max)
                        }
                        // A file read shows nothing until it ends, and may just be queued behind the others.
                        _ => anyone.at,
                    };
                    if alive.elapsed() >= self.tuning.timeout {
                        let message = format!("{} gave no data for {:?}", self.store.url(path), self.tuning.timeout);
                        return Err(Error::from_fault(Fault::Transient, message));
                    }
                    if self.race(&mut attempts, medium, anyone.at) {
                        let url = self.store.url(path);
                        tracing::info!("a request for {url} lags after {:.0?}, so it is hedged", began.elapsed());
                        self.counters.hedges.fetch_add(1, Relaxed);
                        attempts.push(start(read.is_some() && medium == Medium::Network));
                    }
                    next_look = Instant::now() + TICK;
                }
            }
        }
    }

    fn note_lag(&self, took: Duration, bytes: u64) {
        if took > LAG && self.latencies.pace(None, 3).is_some_and(|pace| took > 4 * pace.expected(bytes)) {
            self.counters.lagged.store(true, Relaxed);
        }
    }

    /// How long to wait before the next attempt, or `None` to give up.
    fn back_off(&self, fault: Fault, failures: u32, progress_at: Instant) -> Option<Duration> {
        let usual = Duration::from_millis(20 * 3u64.pow(failures.min(6) - 1)).mul_f64(0.5 + fastrand::f64() / 2.0);
        let wait = match fault {
            Fault::Unreachable if failures >= FIRST_CONTACTS && !self.reached.load(Relaxed) => return None,
            Fault::Throttled(Some(asked)) => asked + usual,
            _ => usual,
        };
        (progress_at.elapsed() + wait < self.tuning.timeout).then_some(wait)
    }

    /// Drops attempts that are no longer worth their place, and says whether to start another.
    fn race<F>(&self, attempts: &mut Vec<Attempt<F>>, medium: Medium, anyone_heard: Instant) -> bool {
        if let [older, newer] = &mut attempts[..]
            && !newer.is_probe
        {
            if newer.position() > older.position() {
                attempts.remove(0);
            } else if newer.received > newer.size() / 8 {
                // The older was only late to start, or held up by this machine. Both would fetch the same bytes.
                older.has_won = true;
                attempts.pop();
            }
        }
        let Some(newest) = attempts.last() else { return false };
        let stalled = newest.heard.elapsed() >= self.tuning.timeout / 6;
        let wanted = match medium {
            Medium::Network => stalled || (self.may_hedge() && self.lags(newest, anyone_heard)),
            Medium::Sequential => stalled,
            // A file read cannot be called off, and a second one would only queue behind it.
            _ => false,
        };
        // The oldest stays: on a server that is slow to start, it will be the first to answer.
        if wanted {
            attempts.truncate(1);
        }
        wanted
    }

    /// Whether the older attempt, at its speed while the probe ran, will end about as soon as a new one would.
    fn kept_pace<F>(&self, older: &Attempt<F>, probe: &Attempt<F>) -> bool {
        let probe_start = probe.feed.as_ref().map_or(0, |feed| feed.range.start);
        let gained = older.position().saturating_sub(probe_start);
        let left = older.size().saturating_sub(older.received);
        let window = probe.began.elapsed();
        let fresh_start = self.latencies.pace(None, 1).map_or(window, |pace| pace.expected(left).max(window));
        window.as_secs_f64() * left as f64 <= 2.0 * fresh_start.as_secs_f64() * gained as f64
    }

    fn may_hedge(&self) -> bool {
        self.counters.hedges.load(Relaxed) < 4 + self.counters.requests.load(Relaxed) / 10
    }

    fn lags<F>(&self, attempt: &Attempt<F>, anyone_heard: Instant) -> bool {
        let (age, silence) = (attempt.began.elapsed(), attempt.heard.elapsed());
        let left = attempt.size().saturating_sub(attempt.received);
        // Only peers that shared the link with it count, so a link that is slow all over has no laggards.
        match self.latencies.pace(Some(attempt.began), 3) {
            Some(pace) if age > GRACE.max(pace.expected(attempt.size()).mul_f64(1.5)) => {
                let fresh_start = pace.expected(left);
                let crawls =
                    age.as_secs_f64() * left as f64 > 2.0 * fresh_start.as_secs_f64() * attempt.received as f64;
                silence > fresh_start || (crawls && !attempt.has_won)
            }
            Some(_) => false,
            // With too few peers, it is enough that the whole link is silent for much longer than requests have taken.
            None => self
                .latencies
                .pace(None, 1)
                .is_some_and(|pace| silence.min(anyone_heard.elapsed()) > (pace.expected(0) * 4).max(5 * GRACE)),
        }
    }
}

/// Waits for one of the attempts to end, and takes it out.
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
