//! How a new config, and an operator's commands, change a model.

use std::sync::Arc;

use axum::http::StatusCode;
use weightlift::ErrorCode;

use super::health::Health;
use super::model::{Goal, ManagedModel, Rollout};
use super::run::{Role, Run, StopReason, Trigger};
use super::{Action, LogEntry, Step};
use crate::failure::Failure;
use crate::scheduler::Refusal;
use crate::spec::ModelSpec;

impl ManagedModel {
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

    /// Ends what belongs to the config before `spec`, but for the runs that serve, or bring back, the last good
    /// version.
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
