//! Describes a model as users see it.

use std::time::Instant;

use super::Policy;
use super::model::{Goal, ManagedModel};
use super::run::RunState;
use crate::scheduler::view::{MemoryView, ModelState, ModelView};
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
        ModelView {
            name: self.spec.name.clone(),
            state: self.state(),
            source: hide_in_urls(&self.spec.launch.source.uri),
            engine: self.engine,
            adapters: self.spec.launch.adapters.keys().cloned().collect(),
            queued: self.queue.len(),
            running: self.admitted.len(),
            memory,
            standby: None,
            last_error: self.health.last_error().cloned(),
            warnings: self.spec.warnings.clone(),
            starts: self.starts.snapshot(now),
            counts: self.counts.clone(),
            is_removed: self.goal == Goal::Remove,
            has_served: self.health.has_served(),
        }
    }

    /// A model is ready if any of its runs is. Otherwise its newest run gives its state.
    fn state(&self) -> ModelState {
        if self.has_ready_run() {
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
