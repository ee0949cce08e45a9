//! Bounds the number of clients' connections, and how long each may keep the server waiting.
//!
//! Requests only note how far they are. One task looks at all connections now and then, so a request needs no timer.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use tokio::task::AbortHandle;

use crate::spec::Server;
use crate::support::lock;

/// How many connections are accepted beyond the limit, to answer probes and operators and to refuse the rest.
pub(super) const SPARE_CONNECTIONS: usize = 32;
/// A connection without a request is not closed to make room before this, since one may be on its way.
const IDLE_GRACE: Duration = Duration::from_millis(250);
/// Nor is a request given up to make room until its client has kept the server waiting for this long.
pub(super) const STALL_GRACE: Duration = Duration::from_secs(2);

/// Whose turn it is on a connection.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// The client owes a request's headers, or the rest of a body that has been refused.
    Headers,
    Body,
    /// The server is making or sending a reply.
    Reply,
    /// The last reply has ended, and no further request has begun.
    KeptAlive,
    /// The server gave the client up for this reason, or else one side has simply closed.
    Closed(Option<&'static str>),
}

impl Stage {
    fn has_request(self) -> bool {
        matches!(self, Self::Body | Self::Reply)
    }
}

#[derive(Clone, Copy)]
struct ConnectionState {
    stage: Stage,
    /// Since when the server has waited for the client in this stage.
    since: Instant,
    /// Set while the client takes no more of a reply, whose last bytes may outlast its stage.
    blocked_since: Option<Instant>,
}

impl ConnectionState {
    /// Says which timeout has passed, if any. That of a body is left to its reader, which can still reply.
    fn overdue(self, server: &Server, now: Instant) -> Option<&'static str> {
        let (reason, since, timeout) = match (self.blocked_since, self.stage) {
            (Some(since), _) => ("slow_reader", since, server.client_timeout),
            (None, Stage::Headers) => ("slow_headers", self.since, server.client_timeout),
            (None, Stage::KeptAlive) => ("idle", self.since, server.keep_alive),
            _ => return None,
        };
        (now - since > timeout).then_some(reason)
    }

    /// Ranks a connection that may be closed to make room. The greatest goes first.
    fn eviction_rank(self, now: Instant) -> Option<(bool, Duration)> {
        let (is_idle, waited) = match (self.blocked_since, self.stage) {
            (Some(since), _) => (false, now - since),
            (None, Stage::Body) => (false, now - self.since),
            (None, Stage::Headers | Stage::KeptAlive) => (true, now - self.since),
            _ => return None,
        };
        (waited > if is_idle { IDLE_GRACE } else { STALL_GRACE }).then_some((is_idle, waited))
    }
}

pub(super) struct Connection {
    id: u64,
    all: Arc<Connections>,
    state: Mutex<ConnectionState>,
    task: OnceLock<AbortHandle>,
}

impl Connection {
    pub(super) fn enter(&self, stage: Stage, since: Instant) {
        let mut state = lock(&self.state);
        if matches!(state.stage, Stage::Closed(_)) {
            return;
        }
        match (state.stage.has_request(), stage.has_request()) {
            (false, true) => _ = self.all.requests.fetch_add(1, Relaxed),
            (true, false) => _ = self.all.requests.fetch_sub(1, Relaxed),
            _ => {}
        }
        (state.stage, state.since) = (stage, since);
    }

    pub(super) fn stage(&self) -> Stage {
        lock(&self.state).stage
    }

    /// Notes that bytes have come. The first ones after a reply start the time for the next request's headers.
    pub(super) fn received(&self) {
        let mut state = lock(&self.state);
        if state.stage == Stage::KeptAlive {
            (state.stage, state.since) = (Stage::Headers, Instant::now());
        }
    }

    /// Notes that the client has stopped taking the reply, or goes on again.
    pub(super) fn set_blocked(&self, is_blocked: bool) {
        let mut state = lock(&self.state);
        state.blocked_since = is_blocked.then(Instant::now);
        if state.stage == Stage::KeptAlive {
            state.since = Instant::now();
        }
    }

    /// Gives the task that serves this connection, which is aborted to close it.
    pub(super) fn set_task(&self, task: AbortHandle) {
        let _ = self.task.set(task);
    }

    /// Stops counting this connection. With a `reason`, its task is aborted too.
    pub(super) fn close(&self, reason: Option<&'static str>) {
        if lock(&self.all.open).remove(&self.id).is_none() {
            return;
        }
        self.all.count.fetch_sub(1, Relaxed);
        self.enter(Stage::Closed(reason), Instant::now());
        if let Some(reason) = reason {
            *lock(&self.all.closed).entry(reason).or_default() += 1;
            self.task.get().into_iter().for_each(AbortHandle::abort);
        }
    }
}

/// The connections of all listeners.
#[derive(Default)]
pub(super) struct Connections {
    open: Mutex<HashMap<u64, Arc<Connection>>>,
    last_id: AtomicU64,
    /// The length of `open`, for requests to read without its lock.
    count: AtomicUsize,
    /// How many of them have a request under way.
    requests: AtomicUsize,
    limit: AtomicUsize,
    /// How many the server has closed, by reason.
    closed: Mutex<BTreeMap<&'static str, u64>>,
}

impl Connections {
    pub(super) fn add(self: &Arc<Self>) -> Arc<Connection> {
        let state = Mutex::new(ConnectionState { stage: Stage::Headers, since: Instant::now(), blocked_since: None });
        let id = self.last_id.fetch_add(1, Relaxed);
        let connection = Arc::new(Connection { id, all: Arc::clone(self), state, task: OnceLock::new() });
        self.count.fetch_add(1, Relaxed);
        lock(&self.open).insert(id, Arc::clone(&connection));
        connection
    }

    pub(super) fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    pub(super) fn requests(&self) -> usize {
        self.requests.load(Relaxed)
    }

    pub(super) fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub(super) fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    pub(super) fn closed_counts(&self) -> BTreeMap<&'static str, u64> {
        lock(&self.closed).clone()
    }

    /// Whether every reply has been handed to the system.
    pub(super) fn have_replied(&self) -> bool {
        self.requests() == 0 && lock(&self.open).values().all(|it| lock(&it.state).blocked_since.is_none())
    }

    /// Closes each connection whose client has run out of time.
    pub(super) fn close_overdue(&self, server: &Server) {
        let now = Instant::now();
        let overdue = |it: &Arc<Connection>| lock(&it.state).overdue(server, now).map(|why| (Arc::clone(it), why));
        let overdue: Vec<_> = lock(&self.open).values().filter_map(overdue).collect();
        overdue.into_iter().for_each(|(connection, reason)| connection.close(Some(reason)));
    }

    /// Closes the connection that is of least use, and returns whether there was one. It never ends a request for which
    /// the client is waiting.
    pub(super) fn evict(&self) -> bool {
        let now = Instant::now();
        let worst = {
            let open = lock(&self.open);
            let ranked = open.values().filter_map(|it| Some((lock(&it.state).eviction_rank(now)?, it)));
            ranked.max_by_key(|(rank, _)| *rank).map(|(_, connection)| Arc::clone(connection))
        };
        worst.inspect(|connection| connection.close(Some("crowded_out"))).is_some()
    }
}
