//! Follows what runs report about themselves, and decides what a failure leads to.

use super::files::Files;
use super::model::{Goal, ManagedModel};
use super::run::{MemoryRequest, Role, RunState};
use super::{Action, LogEntry, Policy, RunCommand, RunId, RunReport, Step};
use crate::failure::Failure;
use crate::memory::Reservation;
use crate::scheduler::Refusal;
use crate::scheduler::timeline::Outcome;
use crate::scheduler::view::StopView;

impl Policy {
    pub(super) fn record_report(&mut self, id: RunId, report: RunReport, step: &mut Step) {
        let Some(model) = self.models.values_mut().find(|model| model.runs.contains_key(&id)) else { return };
        let frees_memory = matches!(report, RunReport::Ended | RunReport::SwapFailed(_));
        if frees_memory && !model.runs[&id].memory.reserved.is_empty() {
            self.capacity.record_release(step.now());
        }
        model.record_report(id, report, step);
        step.model_changed(&model.spec.name);
    }
}

impl ManagedModel {
    /// A report that does not fit the run's state was sent before the run saw a command to stop, and is ignored.
    fn record_report(&mut self, id: RunId, report: RunReport, step: &mut Step) {
        let now = step.now();
        let Some(run) = self.runs.get_mut(&id) else { return };
        match (report, &run.state) {
            (RunReport::PhaseBegan(phase), _) => self.starts.begin_phase(id, phase, now),
            (RunReport::PhaseEnded(phase), _) => self.starts.end_phase(id, phase, now),
            (RunReport::CompileCache(found), _) => self.starts.note_compile_cache(id, found),
            (RunReport::Fetching(progress), _) => run.fetch = Some(progress),
            (RunReport::Fetched, _) => {
                run.fetch = None;
                run.is_fetched = true;
            }
            (RunReport::Opened { engine, files }, RunState::Opening) => {
                run.engine = Some(engine);
                self.record_opened(id, files, step);
            }
            (RunReport::HasSwapKey(key), _) => run.swap.key = Some(key),
            (RunReport::AcceptsSwaps, _) => run.swap.can_donate = true,
            (RunReport::SwapFailed(reason), RunState::Launching) => self.record_swap_failure(id, &reason, step),
            (RunReport::NeedsMemory { need, floor }, RunState::Opening) => {
                run.memory.floor = floor;
                run.memory.need = Some(need.clone());
                run.state = RunState::WaitingForMemory(MemoryRequest { need, since: now, short_since: None });
            }
            (RunReport::Launched { from_standby }, RunState::Launching) => {
                let engine = run.engine.map_or("its engine", |engine| engine.name());
                let how = if from_standby { " from a standby" } else { "" };
                step.log(&self.spec.name, LogEntry::Info(format!("starting {engine}{how}")));
                self.counts.starts += 1;
                self.starts.set_from_standby(id, from_standby);
            }
            (RunReport::Adapters(status), RunState::Launching | RunState::Ready { .. }) => {
                self.record_adapters(id, status, step);
            }
            (RunReport::AdaptersNeedRestart(reason), _) => self.restart_for_adapters(id, &reason, step),
            (RunReport::Ready, RunState::Launching) => self.record_ready(id, step),
            (RunReport::Crashed, &RunState::Ready { since }) => {
                run.state = RunState::Crashed { ready_since: since };
                self.goal = Goal::Start;
                self.last_stop = Some(StopView { reason: "its engine failed".into(), time: step.time.unix_seconds });
            }
            (RunReport::Crashed, &RunState::Draining { ready_since, .. }) => {
                run.state = RunState::Crashed { ready_since };
            }
            (RunReport::Failed(_), RunState::Stopping) => {}
            (RunReport::Failed(failure), _) => self.record_failure(id, failure, step),
            (RunReport::Ended, state) => {
                // A run ends without a reason only if its task has panicked.
                if !matches!(state, RunState::Stopping) {
                    let failure = Failure::bug("the manager failed while it ran the model").retryable();
                    self.record_failure(id, failure, step);
                }
                self.runs.remove(&id);
                step.act(Action::MeasureMemory);
            }
            (
                RunReport::Opened { .. }
                | RunReport::NeedsMemory { .. }
                | RunReport::Launched { .. }
                | RunReport::SwapFailed(_)
                | RunReport::Adapters(_)
                | RunReport::Ready
                | RunReport::Crashed,
                _,
            ) => {}
        }
    }

    /// Lets the start go on, unless an engine has failed permanently on these files or is serving them already.
    fn record_opened(&mut self, id: RunId, files: Files, step: &mut Step) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        run.files = files;
        let key = run.files.failure_key();
        if run.role != Role::Restore {
            self.engine = run.engine;
            let known = self.health.known_failure_on(&key).or(self.rollout.health.known_failure_on(&key));
            if let Some(failure) = known.cloned() {
                return self.fail_start(id, failure, step);
            }
            self.rollout.health.clear_failure();
        }
        self.health.clear_failure();
        if self.has_found_no_change(&self.runs[&id]) {
            return self.discard_start(id, step);
        }
        for warning in &self.runs[&id].files.warnings {
            step.log(&self.spec.name, LogEntry::Warning(warning.clone()));
        }
    }

    fn record_ready(&mut self, id: RunId, step: &mut Step) {
        let now = step.now();
        let Some(run) = self.runs.get_mut(&id) else { return };
        run.state = RunState::Ready { since: now };
        run.last_used = now;
        self.goal = Goal::OnDemand;
        self.last_stop = None;
        self.need_to_return = None;
        self.health.record_ready();
        self.record_swap_outcome(id, step);
        self.switch_to(id, step);
        if let Some(timeline) = self.starts.finish(id, Outcome::Ready, now) {
            step.log(&self.spec.name, LogEntry::Info(format!("ready in {timeline}")));
            step.act(Action::CountStart { model: self.spec.name.clone(), seconds: timeline.seconds });
        }
        step.act(Action::MeasureMemory);
    }

    /// Ends a start that turned out not to be needed, and leaves no trace of it in the log or the history.
    pub(super) fn discard_start(&mut self, id: RunId, step: &mut Step) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        run.state = RunState::Stopping;
        self.starts.discard(id);
        step.act(Action::Command(id, RunCommand::Stop { gpu_memory_to_await: Reservation::new() }));
        step.model_changed(&self.spec.name);
    }

    /// Ends a start for a reason that the policy has found, and the run does not know.
    pub(super) fn fail_start(&mut self, id: RunId, failure: Failure, step: &mut Step) {
        self.record_failure(id, failure, step);
        step.act(Action::Command(id, RunCommand::Stop { gpu_memory_to_await: Reservation::new() }));
        step.model_changed(&self.spec.name);
    }

    fn record_failure(&mut self, id: RunId, mut failure: Failure, step: &mut Step) {
        let now = step.now();
        let Some(run) = self.runs.get_mut(&id) else { return };
        let state = std::mem::replace(&mut run.state, RunState::Stopping);
        // The failure of a version that has been replaced says nothing about the present one.
        if run.is_superseded {
            return step.log(&self.spec.name, LogEntry::Failure(failure));
        }
        self.report_failure(id, &failure, &state, step);

        let run = &self.runs[&id];
        let role = run.role;
        let mut key = run.files.failure_key();
        if state.is_starting() && role != Role::Restore {
            let is_served = self.live_run().is_some();
            let can_restore = self.can_restore_after(run, &failure);
            if is_served || can_restore || role != Role::Start {
                self.record_rollout_failure(id, failure.clone(), step);
            }
            if is_served {
                return;
            } else if can_restore {
                return self.restore(role, step);
            } else if role != Role::Start {
                self.last_good = None;
            }
        } else if state.is_starting() && !failure.retryable {
            // The old version is gone for good, so the failure that users must mend is the new one's.
            self.last_good = None;
            failure = self.rollout.failure().cloned().unwrap_or(failure);
            key = Files::default().failure_key();
        }

        let ready_since = match state {
            RunState::Crashed { ready_since } => Some(ready_since),
            _ => state.serving_since(),
        };
        let backoff = self.health.record_failure(failure.clone(), &key, ready_since.map(|since| now - since), now);
        self.last_error_time = Some(step.time.unix_seconds);
        self.goal = match self.goal {
            Goal::Start | Goal::Preload if failure.retryable => Goal::Start,
            _ => Goal::OnDemand,
        };
        // Requests that were queued after a crash wait for the next start, which has not been tried yet.
        if state.is_starting() {
            self.refuse_queued(&Refusal { retry_after: backoff, ..failure.into() }, step);
        }
    }

    /// Logs and counts the failure of a run that was in `state`, and ends its timeline.
    fn report_failure(&mut self, id: RunId, failure: &Failure, state: &RunState, step: &mut Step) {
        // The files of a failed model are checked again and again. Finding the same fault would flood the log, and
        // push the start that first failed out of the history.
        let is_before_launch = matches!(state, RunState::Opening | RunState::WaitingForMemory(_));
        let is_repeated = [&self.health, &self.rollout.health].iter().any(|it| it.last_error() == Some(failure));
        if is_before_launch && is_repeated && !failure.retryable {
            return self.starts.discard(id);
        }
        step.log(&self.spec.name, LogEntry::Failure(failure.clone()));
        *self.counts.failures.entry(failure.code.clone()).or_default() += 1;
        self.starts.finish(id, Outcome::Failed, step.now());
        if state.is_starting() && self.live_run().is_some() {
            let message = "the new version has failed, and the old one goes on serving";
            step.log(&self.spec.name, LogEntry::Warning(message.into()));
        }
    }
}
