//! All that the scheduler knows of one model.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use weightlift::ErrorCode;

use super::Refusal;
use super::timeline::Timeline;
use crate::failure::{Failure, Result};
use crate::log;
use crate::memory::{Claim, Need};
use crate::process::{Endpoint, GroupId, Standby, StandbyState};
use crate::spec::{Engine, ModelSpec};

pub(super) struct Entry {
    pub(super) spec: Arc<ModelSpec>,
    /// It has left the config, and stays only until its requests end.
    pub(super) is_removed: bool,
    pub(super) run: Option<Run>,
    /// How many it has had.
    pub(super) runs: u64,
    pub(super) waiters: VecDeque<Waiter>,
    /// The tickets of the requests that its engine is answering.
    pub(super) holders: HashSet<u64>,
    /// Whether it is to start even with no request.
    pub(super) is_wanted: bool,
    pub(super) is_preloading: bool,
    /// Whether it has been ready since its config last changed, and has not failed since.
    pub(super) has_served: bool,
    pub(super) last_used: Instant,
    pub(super) setback: Option<Setback>,
    /// Passing failures since it last ran well.
    pub(super) streak: u32,
    pub(super) last_error: Option<Failure>,
    pub(super) engine: Option<Engine>,
    /// The most that its engine was ever measured at.
    pub(super) peak: Claim,
    pub(super) standby: Option<Arc<Standby>>,
    pub(super) standby_memory: u64,
    pub(super) trusts_standby: bool,
    pub(super) starts: VecDeque<Timeline>,
    pub(super) counts: Counts,
    /// Whether an event is due.
    pub(super) changed: bool,
    pub(super) published: (usize, usize, Option<StandbyState>),
}

pub(super) struct Waiter {
    pub(super) ticket: u64,
    pub(super) answer: oneshot::Sender<Result<Arc<Endpoint>, Refusal>>,
}

/// The failure that a model is in.
pub(super) struct Setback {
    pub(super) failure: Failure,
    /// A passing failure is not tried again before this.
    pub(super) until: Option<Instant>,
    /// An engine is not started again on files with this fingerprint.
    pub(super) fingerprint: Option<Option<String>>,
}

pub(super) struct Run {
    pub(super) spec: Arc<ModelSpec>,
    pub(super) stage: Stage,
    pub(super) stop: CancellationToken,
    /// Set once its files are known.
    pub(super) fingerprint: Option<Option<String>>,
    pub(super) group: Option<GroupId>,
    pub(super) claim: Claim,
    pub(super) floor: Claim,
    pub(super) used: Claim,
    pub(super) peak: Claim,
    pub(super) ready_at: Option<Instant>,
}

pub(super) enum Stage {
    Opening,
    Queued {
        need: Need,
        since: Instant,
        grant: oneshot::Sender<Result<Claim>>,
    },
    Launching,
    Ready(Arc<Endpoint>),
    /// It takes no more requests, and stops after the last of those that it has.
    Draining,
    Stopping,
}

#[derive(Clone, Default)]
pub(crate) struct Counts {
    /// By HTTP status.
    pub(crate) requests: BTreeMap<u16, u64>,
    /// The time that those spent in the queue.
    pub(crate) wait_seconds: f64,
    /// Engines that were started.
    pub(crate) starts: u64,
    pub(crate) evictions: u64,
    /// By error code.
    pub(crate) failures: BTreeMap<String, u64>,
}

impl Entry {
    pub(super) fn new(spec: Arc<ModelSpec>) -> Self {
        spec.warnings.iter().for_each(|warning| log::warn(&spec.name, warning));
        Self {
            is_removed: false,
            has_served: false,
            run: None,
            runs: 0,
            waiters: VecDeque::new(),
            holders: HashSet::new(),
            is_wanted: spec.preload,
            is_preloading: spec.preload,
            last_used: Instant::now(),
            setback: None,
            streak: 0,
            last_error: None,
            engine: spec.launch.engine,
            peak: Claim::new(),
            standby: None,
            standby_memory: 0,
            trusts_standby: true,
            starts: VecDeque::new(),
            counts: Counts::default(),
            changed: true,
            published: (0, 0, None),
            spec,
        }
    }

    /// Whether an engine started for `spec` is the one that the config now asks for.
    pub(super) fn is_current(&self, spec: &ModelSpec) -> bool {
        !self.is_removed && self.spec.launch == spec.launch
    }

    /// The failure of a preloaded model, until it is ready again or is unloaded.
    pub(super) fn outage(&self) -> Option<&Failure> {
        let is_unloaded = self.setback.is_none() && self.run.is_none();
        self.last_error.as_ref().filter(|_| self.spec.preload && !self.has_served && !is_unloaded)
    }

    /// Returns whether its engine will start differently.
    pub(super) fn respecify(&mut self, spec: Arc<ModelSpec>) -> bool {
        let is_new = !self.is_current(&spec);
        self.is_wanted |= spec.preload && (is_new || !self.spec.preload);
        if is_new {
            self.drain("its config has changed");
            (self.setback, self.streak, self.last_error, self.trusts_standby) = (None, 0, None, true);
            (self.engine, self.peak) = (spec.launch.engine, Claim::new());
            (self.is_removed, self.has_served) = (false, false);
        }
        let fresh = spec.warnings.iter().filter(|warning| !self.spec.warnings.contains(warning));
        fresh.for_each(|warning| log::warn(&spec.name, warning));
        self.changed |= is_new || self.spec != spec;
        self.is_preloading &= spec.preload;
        self.spec = spec;
        is_new
    }

    pub(super) fn remove(&mut self) {
        let message = format!("the model `{}` has left the config", self.spec.name);
        let failure = Failure::new(ErrorCode::NotFound, message, "ask for one that GET /v1/models lists");
        self.refuse_all(&Refusal::new(StatusCode::NOT_FOUND, failure));
        self.drain("it has left the config");
        (self.is_removed, self.is_wanted, self.is_preloading, self.standby) = (true, false, false, None);
    }

    /// Returns the number of the run that will end.
    pub(super) fn unload(&mut self) -> u64 {
        let message = format!("the model `{}` was unloaded", self.spec.name);
        self.refuse_all(&Failure::new(ErrorCode::Cancelled, message, "send the request again").passing().into());
        self.drain("it was unloaded");
        (self.is_wanted, self.is_preloading, self.setback, self.changed) = (false, false, None, true);
        self.runs
    }

    pub(super) fn refuse_all(&mut self, refusal: &Refusal) {
        self.waiters.drain(..).for_each(|waiter| drop(waiter.answer.send(Err(refusal.clone()))));
    }

    /// Stops it when no request holds it.
    pub(super) fn drain(&mut self, why: &str) {
        match &mut self.run {
            Some(Run { stage: stage @ Stage::Ready(_), .. }) if !self.holders.is_empty() => {
                log::info(&self.spec.name, format!("draining: {why}"));
                (*stage, self.changed) = (Stage::Draining, true);
            }
            Some(Run { stage: Stage::Draining, .. }) => {}
            _ => self.stop(why),
        }
    }

    pub(super) fn stop(&mut self, why: &str) {
        if let Some(run) = self.run.as_mut().filter(|run| !matches!(run.stage, Stage::Stopping)) {
            log::info(&self.spec.name, format!("stopping: {why}"));
            run.stop.cancel();
            (run.stage, self.changed) = (Stage::Stopping, true);
            self.starts.back_mut().into_iter().for_each(|timeline| timeline.finish("cancelled"));
        }
    }
}
