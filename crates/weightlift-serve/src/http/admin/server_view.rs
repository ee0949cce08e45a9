//! What the events show of the server as a whole.

use std::collections::BTreeMap;

use futures_util::FutureExt;
use serde::Serialize;

use crate::failure::Failure;
use crate::log;
use crate::memory::Pool;
use crate::scheduler::Scheduler;

/// The data of a `server` event.
#[derive(Serialize)]
pub(super) struct ServerView {
    /// In seconds since 1970.
    time: f64,
    memory: BTreeMap<Pool, PoolView>,
    /// Whether a reload would still be waiting for a rollout, or for a check of a model's files.
    rolling_out: bool,
    /// The error with which that reload would end.
    rollout_error: Option<Failure>,
}

/// In bytes.
#[derive(Serialize)]
struct PoolView {
    total: u64,
    /// `total`, less what other programs hold.
    usable: u64,
    /// `usable`, less what the models have reserved.
    free: u64,
}

impl ServerView {
    /// Leaves out a GPU that has no memory of its own, or whose memory cannot be read.
    pub(super) fn of(scheduler: &Scheduler) -> Self {
        let pools = scheduler.capacities().into_iter().filter(|(_, capacity)| capacity.total > 0);
        let memory = pools.map(|(pool, capacity)| {
            (pool, PoolView { total: capacity.total, usable: capacity.usable, free: scheduler.unreserved(pool) })
        });
        let outcome = scheduler.wait_for_rollouts().now_or_never();
        Self {
            time: log::now(),
            memory: memory.collect(),
            rolling_out: outcome.is_none(),
            rollout_error: outcome.and_then(Result::err),
        }
    }
}
