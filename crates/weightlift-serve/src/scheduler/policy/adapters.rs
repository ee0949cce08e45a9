//! Keeps the live engine's LoRA adapters in step with the config, with a rollout only if the engine needs one.

use std::sync::Arc;

use super::model::ManagedModel;
use super::run::{Role, Trigger};
use super::{Action, AdapterStatus, LogEntry, RunCommand, RunId, Step};

impl ManagedModel {
    /// Gives the live run the present config if that would start the same engine, and has it sync its adapters.
    pub(super) fn sync_adapters(&mut self, step: &mut Step) {
        let Some(live) = self.live_run().filter(|live| live.adapters.syncing_to.is_none()) else { return };
        let is_up_to_date = Arc::ptr_eq(&live.spec, &self.spec) && !self.must_sync_adapters;
        if is_up_to_date || !self.is_current(&live.spec) {
            return;
        }
        let id = live.id;
        let differs = live.spec.launch.adapters != self.spec.launch.adapters;
        // The run has said that it needs a restart for these adapters, and asking again would only repeat that.
        let is_left_to_rollout = self.rollout.trigger == Some(Trigger::Restart)
            || self.rollout.health.has_failed()
            || self.starting_run().is_some_and(|run| run.role == Role::Rollout(Trigger::Restart));
        let is_asked = std::mem::take(&mut self.must_sync_adapters) && !self.spec.launch.adapters.is_empty();
        let Some(live) = self.runs.get_mut(&id) else { return };
        if is_asked || (differs && !is_left_to_rollout) {
            live.adapters.syncing_to = Some(Arc::clone(&self.spec));
            step.act(Action::Command(id, RunCommand::SyncAdapters(Arc::clone(&self.spec))));
        } else if !differs {
            live.spec = Arc::clone(&self.spec);
        }
    }

    /// Takes a run's word on its adapters, which it gives before it is ready and after each sync.
    pub(super) fn record_adapters(&mut self, id: RunId, status: AdapterStatus, step: &mut Step) {
        let is_live = self.live_run().is_some_and(|live| live.id == id);
        // Taking over would lose an adapter that is being served.
        let lost = self.live_run().filter(|_| self.runs[&id].state.is_starting()).and_then(|live| {
            status.errors.iter().find(|(name, _)| live.adapters.status.served.contains(*name)).map(|(_, it)| it.clone())
        });
        if let Some(failure) = lost {
            return self.fail_start(id, failure, step);
        }
        let Some(run) = self.runs.get_mut(&id) else { return };
        for (name, failure) in &status.errors {
            if run.adapters.status.errors.get(name) != Some(failure) {
                step.log(&self.spec.name, LogEntry::Failure(failure.clone()));
                *self.counts.failures.entry(failure.code.clone()).or_default() += 1;
            }
        }
        run.adapters.status = status;
        if let Some(spec) = run.adapters.syncing_to.take() {
            self.last_good.iter_mut().filter(|_| is_live).for_each(|good| good.spec = Arc::clone(&spec));
            run.spec = spec;
        }
    }

    /// Takes a run's word that its engine cannot change to the adapters that it was asked for.
    pub(super) fn restart_for_adapters(&mut self, id: RunId, reason: &str, step: &mut Step) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        let is_still_wanted = run.adapters.syncing_to.take().is_some_and(|spec| spec.launch == self.spec.launch);
        if is_still_wanted && self.live_run().is_some_and(|live| live.id == id) {
            step.log(&self.spec.name, LogEntry::Info(format!("a new engine is needed: {reason}")));
            self.rollout.request(Trigger::Restart);
        }
    }
}
