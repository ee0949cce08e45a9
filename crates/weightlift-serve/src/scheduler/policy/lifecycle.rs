//! Starts, drains and stops runs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::model::{Goal, ManagedModel};
use super::run::{Role, Run, RunState, StopReason};
use super::{Action, LogEntry, Policy, RunId, Step, has_elapsed};
use crate::scheduler::timeline::Outcome;
use crate::scheduler::view::StopView;
use crate::spec::ModelSpec;

impl Policy {
    /// Starts each model that needs a run, admits requests to those that are ready, and stops the runs that are done.
    pub(super) fn advance_models(&mut self, step: &mut Step) {
        let returning = self.model_with_room_to_return();
        // A shutdown has a deadline of its own.
        let drain_timeout = Some(self.server.drain_timeout).filter(|_| !self.is_closing);
        let donors = self.donors();
        for model in self.models.values_mut() {
            model.sync_adapters(step);
            model.postpone_orphaned_rollout(step);
            let has_room = returning.as_ref() == Some(&model.spec.name);
            if let Some((role, spec)) = model.next_run(self.is_closing, has_room, step) {
                self.last_run.0 += 1;
                model.start_run(self.last_run, role, spec, step);
            }
            model.admit_queued(step);
            if self.is_closing && model.queue.is_empty() {
                model.drain_all(StopReason::Shutdown, step);
            }
            while let Some((run, reason)) = model.finished_run(drain_timeout, &donors, step.now()) {
                model.stop(run, reason, step);
            }
        }
    }
}

impl ManagedModel {
    /// Returns the role and the config of the run that is to begin now, if any.
    ///
    /// `has_room` says that the model was evicted, and would fit again.
    fn next_run(&mut self, is_closing: bool, has_room: bool, step: &mut Step) -> Option<(Role, Arc<ModelSpec>)> {
        // A run that is on its way out may yet fail, which decides when the next may start.
        if !self.runs.values().all(|run| run.is_superseded || run.is_ready()) {
            return None;
        }
        if self.live_run().is_some() {
            let role = if is_closing { None } else { self.due_rollout(step) }?;
            return Some((role, Arc::clone(&self.spec)));
        }
        let starts_unasked = matches!(self.goal, Goal::Start | Goal::Preload) || has_room;
        let is_wanted = (starts_unasked && !is_closing) || !self.queue.is_empty();
        (is_wanted && self.health.remaining_backoff(step.now()).is_none()).then(|| self.next_cold_start())
    }

    fn start_run(&mut self, id: RunId, role: Role, spec: Arc<ModelSpec>, step: &mut Step) {
        let mut run = Run::new(id, role, Arc::clone(&spec), step.now());
        run.is_returning = self.need_to_return.take().is_some();
        self.runs.insert(id, run);
        self.starts.begin(id, step.time);
        let restores = self.last_good.as_ref().filter(|_| role == Role::Restore);
        step.act(Action::StartRun {
            run: id,
            spec,
            restores: restores.and_then(|good| good.files.fingerprint.clone()),
        });
        step.act(Action::MeasureMemory);
        step.model_changed(&self.spec.name);
    }

    /// Returns a run that is to get no more requests, and has none left or no time left for them.
    ///
    /// `drain_timeout` is `None` during a shutdown. The `donors` keep their engines for other runs.
    fn finished_run(
        &self,
        drain_timeout: Option<Duration>,
        donors: &BTreeSet<RunId>,
        now: Instant,
    ) -> Option<(RunId, StopReason<'static>)> {
        let is_idle = |run: &Run| {
            self.spec.idle.is_some_and(|idle| has_elapsed(idle, run.last_used, now))
                && self.queue.is_empty()
                && self.is_settled()
        };
        self.runs.values().find_map(|run| {
            let reason = match run.state {
                RunState::Draining { since, .. } if run.requests > 0 => {
                    has_elapsed(drain_timeout?, since, now).then_some(StopReason::DrainTimedOut(run.requests))?
                }
                RunState::Draining { .. } if donors.contains(&run.id) => return None,
                RunState::Draining { .. } if drain_timeout.is_none() && self.queue.is_empty() => StopReason::Shutdown,
                RunState::Draining { .. } => StopReason::Drained,
                RunState::Ready { .. } if run.requests == 0 && is_idle(run) => StopReason::Idle,
                _ => return None,
            };
            Some((run.id, reason))
        })
    }

    /// Admits no more requests to a run, and stops it when it has none. A start is called off at once.
    pub(super) fn drain(&mut self, id: RunId, reason: StopReason<'_>, step: &mut Step) {
        let Some(run) = self.runs.get(&id) else { return };
        match run.state {
            RunState::Ready { .. } if run.requests > 0 => self.begin_drain(id, reason, step),
            RunState::Draining { .. } => {}
            _ => self.stop(id, reason, step),
        }
    }

    /// Admits no more requests to a run that is ready, and leaves its engine running.
    pub(super) fn begin_drain(&mut self, id: RunId, reason: StopReason<'_>, step: &mut Step) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        let RunState::Ready { since } = run.state else { return };
        run.state = RunState::Draining { ready_since: since, since: step.now() };
        self.record_stop(reason, step);
        step.log(&self.spec.name, LogEntry::Info(format!("draining: {reason}")));
        step.model_changed(&self.spec.name);
    }

    /// Drains a run whose version is no longer wanted. The model's next run need not wait for its end.
    pub(super) fn supersede(&mut self, id: RunId, reason: StopReason<'_>, step: &mut Step) {
        self.drain(id, reason, step);
        self.runs.entry(id).and_modify(|run| run.is_superseded = true);
    }

    pub(super) fn drain_all(&mut self, reason: StopReason<'_>, step: &mut Step) {
        for id in self.run_ids() {
            self.drain(id, reason, step);
        }
    }

    /// Stops every run, even one that has requests.
    pub(super) fn stop_all_for_shutdown(&mut self, step: &mut Step) {
        for id in self.run_ids() {
            self.stop(id, StopReason::Shutdown, step);
        }
    }

    pub(super) fn run_ids(&self) -> Vec<RunId> {
        self.runs.keys().copied().collect()
    }

    fn stop(&mut self, id: RunId, reason: StopReason<'_>, step: &mut Step) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        let was_ready = run.is_ready();
        match run.state {
            // A run that has crashed is left to find the cause, which its requests are waiting to be told.
            RunState::Crashed { .. } | RunState::Stopping => return,
            RunState::Ready { .. } | RunState::Draining { .. } => self.health.reset_backoff(),
            RunState::Opening | RunState::WaitingForMemory(_) | RunState::Launching => {
                self.starts.finish(id, Outcome::Cancelled, step.now());
            }
        }
        run.command_stop(reason, step);
        if was_ready {
            self.record_stop(reason, step);
        }
        step.model_changed(&self.spec.name);
    }

    /// Notes for users why the model no longer takes requests, unless another of its runs does.
    fn record_stop(&mut self, reason: StopReason<'_>, step: &Step) {
        if self.live_run().is_none() {
            self.last_stop = Some(StopView { reason: reason.to_string(), time: step.time.unix_seconds });
        }
    }
}
