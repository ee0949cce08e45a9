//! What the policy knows of one model, and how the config and the operator change that.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use axum::http::StatusCode;
use weightlift::ErrorCode;

use super::admission::QueuedRequest;
use super::health::Health;
use super::rollout::{GoodVersion, Rollout};
use super::run::{Role, Run, StopReason, Trigger};
use super::{Action, LogEntry, RequestId, RunId, Step};
use crate::engines::Engine;
use crate::failure::Failure;
use crate::memory::{MemoryNeed, Reservation};
use crate::scheduler::Refusal;
use crate::scheduler::timeline::StartHistory;
use crate::scheduler::view::{Counts, StopView};
use crate::spec::ModelSpec;

pub(super) struct ManagedModel {
    pub(super) spec: Arc<ModelSpec>,
    pub(super) goal: Goal,
    pub(super) health: Health,
    pub(super) rollout: Rollout,
    /// The version that serves, or that last did.
    pub(super) last_good: Option<GoodVersion>,
    /// Whether the live run is to look at its adapters' files again.
    pub(super) must_sync_adapters: bool,
    /// Set when it has started in a new engine after a weight swap had failed. A reload or a new config clears it.
    pub(super) avoids_swaps: bool,
    /// Whether an operator has disabled it. The config may have, too.
    is_disabled_by_operator: bool,
    /// Set while a preloaded model that was evicted waits for this much memory to be free.
    pub(super) need_to_return: Option<MemoryNeed>,
    /// At most one is ready, which is the *live* run, and at most one is starting. The others are on their way out.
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
    pub(super) last_stop: Option<StopView>,
    /// When the error in `health` happened, in seconds since 1970.
    pub(super) last_error_time: Option<f64>,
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
        if !spec.disabled {
            step.act(Action::PrepareStandby(Arc::clone(&spec)));
        }
        step.model_changed(&spec.name);
        Self {
            rollout: Rollout::default(),
            last_good: None,
            must_sync_adapters: false,
            avoids_swaps: false,
            is_disabled_by_operator: false,
            need_to_return: None,
            last_stop: None,
            last_error_time: None,
            goal: if spec.preload && !spec.disabled { Goal::Preload } else { Goal::OnDemand },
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
        self.goal != Goal::Remove && self.spec.launch.starts_like(&spec.launch)
    }

    /// Returns the run that takes the model's requests.
    pub(super) fn live_run(&self) -> Option<&Run> {
        self.runs.values().find(|run| run.is_ready())
    }

    pub(super) fn starting_run(&self) -> Option<&Run> {
        self.runs.values().find(|run| run.state.is_starting())
    }

    pub(super) fn is_disabled(&self) -> bool {
        self.is_disabled_by_operator || self.spec.disabled
    }

    /// Returns the failure for a request to a model that is disabled.
    pub(super) fn disabled_failure(&self) -> Failure {
        let name = &self.spec.name;
        let hint = match self.spec.disabled {
            true => "use another model, or remove `disabled` from this one's table in the config".into(),
            false => format!("use another model, or have the operator run `weightlift start {name}`"),
        };
        let mut failure = Failure::new(ErrorCode::Unavailable, format!("the model `{name}` is disabled"), hint);
        failure.retryable = false;
        failure
    }

    /// Whether it has no run and no request.
    pub(super) fn is_empty(&self) -> bool {
        self.runs.is_empty() && self.queue.is_empty() && self.admitted.is_empty()
    }

    /// Whether all that `goal` asks for is done. Rollouts are no part of that.
    ///
    /// A start that has failed and waits to be tried again counts as done, since it may never succeed.
    pub(super) fn has_reached_goal(&self) -> bool {
        match self.goal {
            Goal::OnDemand => true,
            Goal::Start | Goal::Preload => self.health.retry_at().is_some(),
            Goal::Remove => false,
        }
    }

    /// Returns why the model cannot answer: it is disabled, or it has failed and has not been ready or unloaded since.
    pub(super) fn outage(&self) -> Option<Failure> {
        if self.is_disabled() {
            return Some(self.disabled_failure());
        }
        let is_unloaded = !self.health.has_failed() && self.runs.is_empty();
        self.health.last_error().filter(|_| !self.health.has_served() && !is_unloaded).cloned()
    }

    /// Takes a new config. The live run goes on, and is replaced or given new adapters in a later part of the step.
    pub(super) fn reconfigure(&mut self, spec: Arc<ModelSpec>, step: &mut Step) {
        if self.goal != Goal::Remove && self.spec == spec {
            return;
        }
        for warning in spec.warnings.iter().filter(|warning| !self.spec.warnings.contains(warning)) {
            step.log(&spec.name, LogEntry::Warning(warning.clone()));
        }
        let has_changed = self.goal == Goal::Remove || self.spec.launch != spec.launch;
        if !self.is_current(&spec) {
            self.forget_previous_launch(&spec, step);
        }
        if has_changed {
            self.avoids_swaps = false;
            self.rollout = Rollout::default();
            if !self.health.has_served() {
                self.health = Health::default();
            }
        }
        if !spec.disabled && (has_changed || self.spec.disabled) {
            step.act(Action::PrepareStandby(Arc::clone(&spec)));
        }
        let is_to_start = spec.preload && (has_changed || !self.spec.preload || self.spec.disabled);
        self.goal = match self.goal {
            Goal::Preload if spec.preload => Goal::Preload,
            Goal::Preload | Goal::Start => Goal::Start,
            Goal::OnDemand | Goal::Remove if is_to_start && self.live_run().is_none() => Goal::Start,
            Goal::OnDemand | Goal::Remove => Goal::OnDemand,
        };
        if !spec.preload || self.goal != Goal::OnDemand {
            self.need_to_return = None;
        }
        self.spec = spec;
        if self.is_disabled() {
            self.stop_serving(StopReason::Disabled, &self.disabled_failure().into(), step);
        }
        step.model_changed(&self.spec.name);
    }

    /// Ends what belongs to the config before `spec`, but for the runs that serve, or bring back, the last good version.
    fn forget_previous_launch(&mut self, spec: &ModelSpec, step: &mut Step) {
        let is_kept = |run: &Run| run.is_ready() || (run.role == Role::Restore && run.state.is_starting());
        let outdated: Vec<_> = self.runs.values().filter(|run| !is_kept(run)).map(|run| run.id).collect();
        // The model was serving until a rollout stopped it, so it does not wait for a request.
        if self.starting_run().is_some_and(|run| run.has_displaced_live_run) {
            self.goal = Goal::Start;
        }
        for id in outdated {
            self.supersede(id, StopReason::Reconfigured, step);
        }
        self.engine = spec.launch.engine;
        self.peak_memory.clear();
    }

    pub(super) fn remove(&mut self, step: &mut Step) {
        let message = format!("the model `{}` has left the config", self.spec.name);
        let failure = Failure::new(ErrorCode::NotFound, message, "ask for one that GET /v1/models lists");
        self.stop_serving(StopReason::Removed, &Refusal::new(StatusCode::NOT_FOUND, failure), step);
        self.runs.values_mut().for_each(|run| run.is_superseded = true);
        self.goal = Goal::Remove;
        self.health = Health::default();
        self.last_good = None;
        self.is_disabled_by_operator = false;
        step.act(Action::ReleaseStandby(self.spec.name.clone()));
    }

    pub(super) fn unload(&mut self, disables: bool, step: &mut Step) {
        self.is_disabled_by_operator |= disables;
        if self.is_disabled() {
            self.stop_serving(StopReason::Disabled, &self.disabled_failure().into(), step);
        } else {
            let message = format!("the model `{}` was unloaded", self.spec.name);
            let failure = Failure::new(ErrorCode::Cancelled, message, "send the request again").retryable();
            self.stop_serving(StopReason::Unloaded, &failure.into(), step);
        }
        self.health.clear_failure();
        step.model_changed(&self.spec.name);
    }

    /// Refuses the queued requests, drains every run, and calls off any start that was to follow.
    fn stop_serving(&mut self, reason: StopReason<'_>, refusal: &Refusal, step: &mut Step) {
        self.refuse_queued(refusal, step);
        self.drain_all(reason, step);
        self.rollout = Rollout::default();
        self.need_to_return = None;
        if self.goal != Goal::Remove {
            self.goal = Goal::OnDemand;
        }
    }

    /// Lets a model that an operator had disabled take requests again. A preloaded one starts.
    pub(super) fn enable(&mut self, step: &mut Step) {
        let was_disabled = std::mem::take(&mut self.is_disabled_by_operator);
        if was_disabled && self.spec.preload {
            self.start_unasked();
        }
        step.model_changed(&self.spec.name);
    }

    /// Forgets whatever would keep the config's version from starting at once, as an operator's load asks.
    pub(super) fn clear_obstacles(&mut self, step: &mut Step) {
        self.is_disabled_by_operator = false;
        self.health.clear_failure();
        self.health.reset_backoff();
        if self.rollout.health.has_failed() {
            self.rollout = Rollout::default();
            self.rollout.request(Trigger::Check);
        }
        step.model_changed(&self.spec.name);
    }

    /// Has the model started without a request, unless it is running or disabled.
    pub(super) fn start_unasked(&mut self) {
        if self.goal == Goal::OnDemand && self.live_run().is_none() && !self.is_disabled() {
            self.goal = Goal::Start;
        }
    }

    pub(super) fn retry_if_failed(&mut self) {
        if self.health.has_failed() {
            self.start_unasked();
        } else if self.rollout.health.has_failed() && self.rollout.health.retry_at().is_none() {
            self.rollout.request(Trigger::Check);
        }
    }
}
