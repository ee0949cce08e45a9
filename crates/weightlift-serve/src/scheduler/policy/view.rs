//! Describes a model as users see it.

use std::time::Instant;

use super::Policy;
use super::model::{Goal, ManagedModel};
use super::run::{Role, Run, RunState, Trigger};
use crate::scheduler::view::{MemoryView, ModelState, ModelView, RolloutState, RolloutView};
use crate::secrets::hide_in_urls;

/// These leave out the standby, which the policy does not know.
impl Policy {
    pub(in crate::scheduler) fn views(&self, now: Instant) -> impl Iterator<Item = ModelView> {
        self.models.values().map(move |model| model.view(now))
    }

    pub(in crate::scheduler) fn view(&self, name: &str, now: Instant) -> Option<ModelView> {
        self.models.get(name).map(|model| model.view(now))
    }
}

impl ManagedModel {
    fn view(&self, now: Instant) -> ModelView {
        let mut memory = MemoryView::default();
        for run in self.runs.values() {
            for (pool, bytes) in &run.memory.reserved {
                *memory.reserved.entry(*pool).or_default() += bytes;
            }
            for (pool, bytes) in &run.memory.used {
                *memory.used.entry(*pool).or_default() += bytes;
            }
        }
        let live = self.live_run();
        let check = self.starting_run().filter(|run| run.is_only_checking());
        let file_warnings = live.or(self.starting_run()).into_iter().flat_map(|run| &run.files.warnings);
        ModelView {
            name: self.spec.name.clone(),
            state: self.state(),
            source: hide_in_urls(&live.map_or(&self.spec, |live| &live.spec).launch.source.uri),
            version: self.last_good.as_ref().and_then(|good| good.files.version.clone()),
            rollout: self.rollout_view(),
            engine: live.map_or(self.engine, |live| live.engine),
            aliases: self.spec.aliases.clone(),
            adapter_errors: live.map(|live| live.adapters.status.errors.clone()).unwrap_or_default(),
            pinned: self.spec.pinned,
            disabled: self.is_disabled(),
            fetch: self.starting_run().and_then(|run| run.fetch),
            stopped: self.last_stop.clone(),
            last_error_time: self.health.last_error().and(self.last_error_time),
            adapters: self.spec.launch.adapters.keys().cloned().collect(),
            queued: self.queue.len(),
            running: self.admitted.len(),
            memory,
            standby: None,
            last_error: self.health.last_error().cloned(),
            warnings: self.spec.warnings.iter().chain(file_warnings).cloned().collect(),
            starts: self.starts.snapshot(now, check.map(|run| run.id)),
            counts: self.counts.clone(),
            is_removed: self.goal == Goal::Remove,
            has_served: self.health.has_served(),
        }
    }

    fn rollout_view(&self) -> Option<RolloutView> {
        let source = || hide_in_urls(&self.spec.launch.source.uri);
        if let Some(failure) = self.rollout.failure() {
            return Some(RolloutView {
                state: RolloutState::Failed,
                source: source(),
                version: self.rollout.failed_version.clone(),
                error: Some(failure.clone()),
                error_time: Some(self.rollout.failed_at),
            });
        }
        let run = self.starting_run().filter(|run| matches!(run.role, Role::Rollout(_)) && !run.is_only_checking())?;
        let state = if self.live_run().is_some() { RolloutState::Starting } else { RolloutState::Swapping };
        Some(RolloutView { state, source: source(), version: run.files.version.clone(), error: None, error_time: None })
    }

    /// A model is ready if any of its runs is. Otherwise its newest run gives its state.
    fn state(&self) -> ModelState {
        if self.live_run().is_some() {
            return ModelState::Ready;
        }
        match self.runs.values().next_back().map(|run| &run.state) {
            // A failed model stays failed while its files are checked for a change.
            None | Some(RunState::Opening | RunState::Stopping) if self.health.has_failed() => ModelState::Failed,
            None => ModelState::Stopped,
            Some(state) if state.is_starting() => ModelState::Starting,
            Some(_) => ModelState::Draining,
        }
    }
}

impl Run {
    /// Whether it has yet to find out if there is anything to roll out. Users are not shown such a run.
    fn is_only_checking(&self) -> bool {
        self.role == Role::Rollout(Trigger::Check) && self.files.is_unopened()
    }
}
