//! Starts, drains and stops runs, and follows what they report.

use std::sync::Arc;
use std::time::Instant;

use super::health::FilesVersion;
use super::model::{Goal, ManagedModel};
use super::run::{MemoryRequest, Run, RunState, StopReason};
use super::{Action, LogEntry, Policy, RunCommand, RunId, RunReport, Step, has_elapsed};
use crate::failure::Failure;
use crate::memory::Reservation;
use crate::scheduler::Refusal;
use crate::scheduler::timeline::Outcome;

impl Policy {
    /// Starts each model that needs a run, admits requests to those that are ready, and stops the runs that are done.
    pub(super) fn advance_models(&mut self, step: &mut Step) {
        for model in self.models.values_mut() {
            if model.needs_run(self.is_closing, step.now()) {
                self.last_run.0 += 1;
                model.start_run(self.last_run, step);
            }
            model.admit_queued(step);
            if self.is_closing && model.queue.is_empty() {
                model.drain_all(StopReason::Shutdown, step);
            }
            while let Some((run, reason)) = model.finished_run(self.is_closing, step.now()) {
                model.stop(run, reason, step);
            }
        }
    }

    pub(super) fn record_report(&mut self, id: RunId, report: RunReport, step: &mut Step) {
        let Some(model) = self.models.values_mut().find(|model| model.runs.contains_key(&id)) else { return };
        if matches!(report, RunReport::Ended) && !model.runs[&id].memory.reserved.is_empty() {
            self.capacity.record_release(step.now());
        }
        model.record_report(id, report, step);
        step.model_changed(&model.spec.name);
    }
}

impl ManagedModel {
    /// A run begins only when the model's previous run has ended.
    fn needs_run(&self, is_closing: bool, now: Instant) -> bool {
        let starts_unasked = matches!(self.goal, Goal::Start | Goal::Preload) && !is_closing;
        let is_wanted = starts_unasked || !self.queue.is_empty();
        is_wanted && self.runs.is_empty() && self.health.remaining_backoff(now).is_none()
    }

    pub(super) fn start_run(&mut self, id: RunId, step: &mut Step) {
        self.runs.insert(id, Run::new(id, Arc::clone(&self.spec), step.now()));
        self.starts.begin(id, step.time);
        step.act(Action::StartRun { run: id, spec: Arc::clone(&self.spec) });
        step.act(Action::MeasureMemory);
        step.model_changed(&self.spec.name);
    }

    /// Returns a run that has no requests and is to get no more, because it has drained or has been idle for too long.
    fn finished_run(&self, is_closing: bool, now: Instant) -> Option<(RunId, StopReason<'static>)> {
        self.runs.values().filter(|run| run.requests == 0).find_map(|run| {
            let is_idle = || self.spec.idle.is_some_and(|idle| has_elapsed(idle, run.last_used, now));
            match run.state {
                RunState::Draining { .. } if is_closing && self.queue.is_empty() => {
                    Some((run.id, StopReason::Shutdown))
                }
                RunState::Draining { .. } => Some((run.id, StopReason::Drained)),
                RunState::Ready { .. } if is_idle() => Some((run.id, StopReason::Idle)),
                _ => None,
            }
        })
    }

    /// Admits no more requests to a run, and stops it when it has none. A start is called off at once.
    pub(super) fn drain(&mut self, id: RunId, reason: StopReason<'_>, step: &mut Step) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        match run.state {
            RunState::Ready { since } if run.requests > 0 => {
                run.state = RunState::Draining { ready_since: since };
                step.log(&self.spec.name, LogEntry::Info(format!("draining: {reason}")));
                step.model_changed(&self.spec.name);
            }
            RunState::Draining { .. } => {}
            _ => self.stop(id, reason, step),
        }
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
        match run.state {
            // A run that has crashed is left to find the cause, which its requests are waiting to be told.
            RunState::Crashed { .. } | RunState::Stopping => return,
            RunState::Ready { .. } | RunState::Draining { .. } => self.health.reset_backoff(),
            RunState::Opening | RunState::WaitingForMemory(_) | RunState::Launching => {
                self.starts.finish(id, Outcome::Cancelled, step.now());
            }
        }
        run.command_stop(reason, step);
        step.model_changed(&self.spec.name);
    }

    /// A report that does not fit the run's state was sent before the run saw a command to stop, and is ignored.
    fn record_report(&mut self, id: RunId, report: RunReport, step: &mut Step) {
        let now = step.now();
        let Some(run) = self.runs.get_mut(&id) else { return };
        match (report, &run.state) {
            (RunReport::PhaseBegan(phase), _) => self.starts.begin_phase(id, phase, now),
            (RunReport::PhaseEnded(phase), _) => self.starts.end_phase(id, phase, now),
            (RunReport::Opened { engine, fingerprint }, RunState::Opening) => {
                self.engine = Some(engine);
                run.files = fingerprint.map_or(FilesVersion::Unversioned, FilesVersion::Fingerprint);
                match self.health.known_failure_on(&run.files).cloned() {
                    Some(failure) => self.fail_start(id, failure, step),
                    None => self.health.clear_failure(),
                }
            }
            (RunReport::NeedsMemory { need, floor }, RunState::Opening) => {
                run.memory.floor = floor;
                run.state = RunState::WaitingForMemory(MemoryRequest { need, since: now, short_since: None });
            }
            (RunReport::Launched { from_standby }, RunState::Launching) => {
                let engine = self.engine.map_or("its engine", |engine| engine.name());
                let how = if from_standby { " from a standby" } else { "" };
                step.log(&self.spec.name, LogEntry::Info(format!("starting {engine}{how}")));
                self.counts.starts += 1;
                self.starts.set_from_standby(id, from_standby);
            }
            (RunReport::Ready, RunState::Launching) => {
                run.state = RunState::Ready { since: now };
                run.last_used = now;
                self.goal = Goal::OnDemand;
                self.health.record_ready();
                if let Some(timeline) = self.starts.finish(id, Outcome::Ready, now) {
                    step.log(&self.spec.name, LogEntry::Info(format!("ready in {timeline}")));
                }
                step.act(Action::MeasureMemory);
            }
            (RunReport::Crashed, &RunState::Ready { since }) => {
                run.state = RunState::Crashed { ready_since: since };
                self.goal = Goal::Start;
            }
            (RunReport::Crashed, &RunState::Draining { ready_since }) => run.state = RunState::Crashed { ready_since },
            (RunReport::Failed(_), RunState::Stopping) => {}
            (RunReport::Failed(failure), _) => self.record_failure(id, failure, step),
            (RunReport::Ended, state) => {
                // A run ends without a reason only if its task has panicked.
                if !matches!(state, RunState::Stopping) {
                    self.record_failure(
                        id,
                        Failure::bug("the manager failed while it ran the model").retryable(),
                        step,
                    );
                }
                self.runs.remove(&id);
                step.act(Action::MeasureMemory);
            }
            (
                RunReport::Opened { .. }
                | RunReport::NeedsMemory { .. }
                | RunReport::Launched { .. }
                | RunReport::Ready
                | RunReport::Crashed,
                _,
            ) => {}
        }
    }

    /// Ends a start for a reason that the policy has found, and the run does not know.
    pub(super) fn fail_start(&mut self, id: RunId, failure: Failure, step: &mut Step) {
        self.record_failure(id, failure, step);
        step.act(Action::Command(id, RunCommand::Stop { gpu_memory_to_await: Reservation::new() }));
        step.model_changed(&self.spec.name);
    }

    fn record_failure(&mut self, id: RunId, failure: Failure, step: &mut Step) {
        let now = step.now();
        let is_current = self.runs.get(&id).is_some_and(|run| self.is_current(&run.spec));
        let Some(run) = self.runs.get_mut(&id) else { return };
        let state = std::mem::replace(&mut run.state, RunState::Stopping);
        // The failure of an earlier config says nothing about the present one.
        if !is_current {
            return step.log(&self.spec.name, LogEntry::Failure(failure));
        }

        // The files of a failed model are checked again and again. Finding the same fault would flood the log, and
        // push the start that first failed out of the history.
        let is_before_launch = matches!(state, RunState::Opening | RunState::WaitingForMemory(_));
        if is_before_launch && !failure.retryable && self.health.last_error() == Some(&failure) {
            self.starts.discard(id);
        } else {
            step.log(&self.spec.name, LogEntry::Failure(failure.clone()));
            *self.counts.failures.entry(failure.code.clone()).or_default() += 1;
            self.starts.finish(id, Outcome::Failed, now);
        }

        let ready_since = match state {
            RunState::Crashed { ready_since } => Some(ready_since),
            _ => state.serving_since(),
        };
        let served_for = ready_since.map(|since| now - since);
        let backoff = self.health.record_failure(failure.clone(), &run.files, served_for, now);
        self.goal = match self.goal {
            Goal::Start | Goal::Preload if failure.retryable => Goal::Start,
            _ => Goal::OnDemand,
        };
        // Requests that were queued after a crash wait for the next start, which has not been tried yet.
        if state.is_starting() {
            self.refuse_queued(&Refusal { retry_after: backoff, ..failure.into() }, step);
        }
    }
}
