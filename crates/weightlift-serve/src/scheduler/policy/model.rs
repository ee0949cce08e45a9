//! What the policy knows of one model, and how the config and the operator change that.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use axum::http::StatusCode;
use weightlift::ErrorCode;

use super::admission::QueuedRequest;
use super::health::Health;
use super::run::{Run, StopReason};
use super::{Action, LogEntry, RequestId, RunId, Step};
use crate::engines::Engine;
use crate::failure::Failure;
use crate::memory::Reservation;
use crate::scheduler::Refusal;
use crate::scheduler::timeline::StartHistory;
use crate::scheduler::view::Counts;
use crate::spec::ModelSpec;

pub(super) struct ManagedModel {
    pub(super) spec: Arc<ModelSpec>,
    pub(super) goal: Goal,
    pub(super) health: Health,
    /// Each run has its own config, state, memory and requests, so several can be alive together. Only `needs_run`
    /// limits them to one.
    pub(super) runs: BTreeMap<RunId, Run>,
    /// The requests that wait for a ready run, the oldest first.
    pub(super) queue: VecDeque<QueuedRequest>,
    /// The requests that were admitted and have not ended, each with its run. A request can outlast a run that crashes.
    pub(super) admitted: BTreeMap<RequestId, RunId>,
    /// The engine that the config names, or else the one that was last chosen for the model's files.
    pub(super) engine: Option<Engine>,
    /// The most at which a ready engine was measured since the config last changed.
    pub(super) peak_memory: Reservation,
    pub(super) starts: StartHistory,
    pub(super) counts: Counts,
}

/// What is to become of a model, apart from what its requests ask for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Goal {
    /// It starts only when a request waits for it.
    OnDemand,
    /// It starts without a request.
    Start,
    /// It starts without a request, and the server is not ready until that start has succeeded or failed.
    Preload,
    /// It has left the config, and is forgotten when its last run and its last request have ended.
    Remove,
}

impl ManagedModel {
    pub(super) fn new(spec: Arc<ModelSpec>, step: &mut Step) -> Self {
        for warning in &spec.warnings {
            step.log(&spec.name, LogEntry::Warning(warning.clone()));
        }
        step.act(Action::PrepareStandby(Arc::clone(&spec)));
        step.model_changed(&spec.name);
        Self {
            goal: if spec.preload { Goal::Preload } else { Goal::OnDemand },
            health: Health::default(),
            runs: BTreeMap::new(),
            queue: VecDeque::new(),
            admitted: BTreeMap::new(),
            engine: spec.launch.engine,
            peak_memory: Reservation::new(),
            starts: StartHistory::default(),
            counts: Counts::default(),
            spec,
        }
    }

    /// Whether the config still asks for the engine that `spec` would start.
    pub(super) fn is_current(&self, spec: &ModelSpec) -> bool {
        self.goal != Goal::Remove && self.spec.launch == spec.launch
    }

    /// Whether it has no run and no request.
    pub(super) fn is_empty(&self) -> bool {
        self.runs.is_empty() && self.queue.is_empty() && self.admitted.is_empty()
    }

    /// A start that has failed and waits to be tried again counts as done, since it may never succeed.
    pub(super) fn has_reached_goal(&self) -> bool {
        match self.goal {
            Goal::OnDemand => true,
            Goal::Start | Goal::Preload => self.health.retry_at().is_some(),
            Goal::Remove => false,
        }
    }

    /// Returns the failure of a preloaded model, until the model is ready again or is unloaded.
    pub(super) fn outage(&self) -> Option<&Failure> {
        let is_unloaded = !self.health.has_failed() && self.runs.is_empty();
        self.health.last_error().filter(|_| self.spec.preload && !self.health.has_served() && !is_unloaded)
    }

    /// Takes a new config. The model's runs go on if their engines would be started in the same way.
    pub(super) fn reconfigure(&mut self, spec: Arc<ModelSpec>, step: &mut Step) {
        let must_restart = !self.is_current(&spec);
        if must_restart {
            self.drain_all(StopReason::Reconfigured, step);
            self.health = Health::default();
            self.engine = spec.launch.engine;
            self.peak_memory.clear();
            step.act(Action::PrepareStandby(Arc::clone(&spec)));
        }
        let is_to_start = spec.preload && (must_restart || !self.spec.preload);
        self.goal = match self.goal {
            Goal::Preload if spec.preload => Goal::Preload,
            Goal::Preload | Goal::Start => Goal::Start,
            Goal::OnDemand | Goal::Remove if is_to_start && !self.has_ready_run() => Goal::Start,
            Goal::OnDemand | Goal::Remove => Goal::OnDemand,
        };
        for warning in spec.warnings.iter().filter(|warning| !self.spec.warnings.contains(warning)) {
            step.log(&spec.name, LogEntry::Warning(warning.clone()));
        }
        if must_restart || self.spec != spec {
            step.model_changed(&spec.name);
        }
        self.spec = spec;
    }

    pub(super) fn remove(&mut self, step: &mut Step) {
        let message = format!("the model `{}` has left the config", self.spec.name);
        let failure = Failure::new(ErrorCode::NotFound, message, "ask for one that GET /v1/models lists");
        self.refuse_queued(&Refusal::new(StatusCode::NOT_FOUND, failure), step);
        self.drain_all(StopReason::Removed, step);
        self.goal = Goal::Remove;
        step.act(Action::ReleaseStandby(self.spec.name.clone()));
    }

    pub(super) fn unload(&mut self, step: &mut Step) {
        let message = format!("the model `{}` was unloaded", self.spec.name);
        let failure = Failure::new(ErrorCode::Cancelled, message, "send the request again").retryable();
        self.refuse_queued(&failure.into(), step);
        self.drain_all(StopReason::Unloaded, step);
        self.health.clear_failure();
        if self.goal != Goal::Remove {
            self.goal = Goal::OnDemand;
        }
        step.model_changed(&self.spec.name);
    }

    pub(super) fn retry_if_failed(&mut self) {
        if self.goal == Goal::OnDemand && self.spec.preload && self.health.has_failed() {
            self.goal = Goal::Start;
        }
    }
}
