//! Gives a starting run the engine of one that would be stopped for it, so that only the weights have to be loaded.
//!
//! The run that has the engine is the *donor*. It serves until the new weights are on this machine, and then drains.
//! Its engine and its memory pass to the new run in one step, when it has no request left. If the swap fails, the new
//! run ends that engine and asks for memory again, so all that follows is an ordinary start.

use std::collections::BTreeSet;

use weightlift::internal::abridged_list;

use super::model::ManagedModel;
use super::run::{MemoryRequest, Run, RunMemory, RunState, StopReason, SwapProgress};
use super::{Action, LogEntry, Policy, RunId, Step};
use crate::memory::gpus_in;

impl Policy {
    /// Returns the one among the `evicted` whose engine `run` can take, if any.
    pub(super) fn choose_donor(&self, run: &Run, evicted: &[RunId]) -> Option<RunId> {
        // An adapter that is on its way into an engine could arrive after the swap. A rollout waits for that, since
        // one reload begins both and they fetch the same files.
        let is_settled = |donor: &Run| donor.adapters.syncing_to.is_none() || donor.spec.name == run.spec.name;
        let mut candidates = evicted.iter().filter_map(|id| self.run(*id));
        candidates.find(|donor| self.can_swap(run, donor) && is_settled(donor)).map(|donor| donor.id)
    }

    fn can_swap(&self, run: &Run, donor: &Run) -> bool {
        self.server.swap_weights
            && !self.models[&run.spec.name].avoids_swaps
            && run.swap.progress != SwapProgress::Failed
            && donor.swap.can_donate
            && run.swap.key.is_some()
            && run.swap.key == donor.swap.key
    }

    /// Says what keeps `run` from taking the engine of `holder`, if their tensors would allow it.
    pub(super) fn why_no_swap(run: &Run, holder: &Run) -> Option<String> {
        let (ours, theirs) = (run.swap.key.as_ref()?, holder.swap.key.as_ref()?);
        let differs = |name: &&String| ours.others.get(*name) != theirs.others.get(*name);
        let differing: BTreeSet<_> = ours.others.keys().chain(theirs.others.keys()).filter(differs).collect();
        let is_near = holder.is_ready() && ours.tensors == theirs.tensors && !differing.is_empty();
        is_near
            .then(|| format!("it needs a new engine, not a weight swap, for a change in {}", abridged_list(differing)))
    }

    /// Whether the run has no memory yet, and might get it together with an engine.
    pub(in crate::scheduler) fn may_swap(&self, id: RunId) -> bool {
        let waiting = self.run(id).filter(|run| matches!(run.state, RunState::Opening | RunState::WaitingForMemory(_)));
        waiting.is_some_and(|run| self.all_runs().any(|donor| donor.is_ready() && self.can_swap(run, donor)))
    }

    /// Has `donor` drain for the run `id`, unless it is too early for that. Returns whether it does.
    pub(super) fn claim_engine(&mut self, id: RunId, donor: RunId, step: &mut Step) -> bool {
        let (Some(run), Some(holder)) = (self.run(id), self.run(donor)) else { return false };
        if !run.is_fetched || holder.adapters.syncing_to.is_some() {
            return false;
        }
        let name = run.spec.name.clone();
        let Some(model) = self.model_with_run(donor) else { return false };
        let is_rollout = model.spec.name == name;
        if is_rollout {
            model.begin_drain(donor, StopReason::Displaced, step);
            model.runs.entry(donor).and_modify(|donor| donor.is_superseded = true);
        } else {
            model.record_eviction(donor);
            model.begin_drain(donor, StopReason::EvictedFor(&name), step);
        }
        let Some(run) = self.run_mut(id) else { return false };
        run.has_displaced_live_run |= is_rollout;
        run.swap.progress = SwapProgress::Awaits(donor);
        true
    }

    /// Returns the donor that is draining for `run`.
    pub(super) fn donor_of(&self, run: &Run) -> Option<&Run> {
        let (SwapProgress::Awaits(donor), Some(_)) = (run.swap.progress, run.memory_request()) else { return None };
        self.run(donor).filter(|donor| matches!(donor.state, RunState::Draining { .. }))
    }

    /// Returns the runs that are draining for another. Their memory will not become free.
    pub(super) fn donors(&self) -> BTreeSet<RunId> {
        self.all_runs().filter_map(|run| Some(self.donor_of(run)?.id)).collect()
    }

    /// Passes the donor's engine and memory to the run `id`, once the donor has no request left.
    ///
    /// A swap takes its turn on a GPU as a start does, since the buffers of its load would mislead an engine that is
    /// measuring the free memory. `kept_gpus` are those on which an earlier run is to be next.
    pub(super) fn hand_over_engine(&mut self, id: RunId, kept_gpus: &mut BTreeSet<u32>, step: &mut Step) {
        let Some(run) = self.run(id) else { return };
        let Some(donor) = self.donor_of(run).filter(|donor| donor.requests == 0) else { return };
        let launching = self.all_runs().filter(|other| matches!(other.state, RunState::Launching));
        let taken: BTreeSet<_> = launching.flat_map(|other| gpus_in(&other.memory.reserved)).collect();
        if gpus_in(&donor.memory.reserved).any(|gpu| taken.contains(&gpu) || kept_gpus.contains(&gpu)) {
            return kept_gpus.extend(gpus_in(&donor.memory.reserved));
        }

        let (from, from_name, name) = (donor.id, donor.spec.name.clone(), run.spec.name.clone());
        let Some(held) = self.model_with_run(from).and_then(|model| model.give_up_engine(from, &name, step)) else {
            return;
        };
        let Some(model) = self.model_with_run(id) else { return };
        model.starts.set_weight_swap(id, true);
        let Some(run) = model.runs.get_mut(&id) else { return };
        let asked = run.memory_request().map_or(step.now(), |request| request.since);
        run.swap.progress = SwapProgress::Received { asked };
        run.state = RunState::Launching;
        run.memory = RunMemory { need: run.memory.need.take(), floor: std::mem::take(&mut run.memory.floor), ..held };
        let whose = if from_name == name { "its old version".into() } else { format!("`{from_name}`") };
        step.log(&name, LogEntry::Info(format!("swapping its weights into the engine of {whose}")));
        step.act(Action::HandOverEngine { from, to: id });
        step.model_changed(&name);
    }
}

impl ManagedModel {
    /// Ends a donor's run, and returns the memory that it held. `heir` is the model that gets its engine.
    fn give_up_engine(&mut self, id: RunId, heir: &str, step: &mut Step) -> Option<RunMemory> {
        let run = self.runs.get_mut(&id)?;
        run.state = RunState::Stopping;
        self.health.reset_backoff();
        if heir != self.spec.name {
            step.log(&self.spec.name, LogEntry::Info(format!("stopping: `{heir}` takes over its engine")));
        }
        step.model_changed(&self.spec.name);
        Some(std::mem::take(&mut run.memory))
    }

    /// Puts a run whose swap has failed, and whose engine has exited, back in line for memory.
    pub(super) fn record_swap_failure(&mut self, id: RunId, reason: &str, step: &mut Step) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        let (SwapProgress::Received { asked }, Some(need)) = (run.swap.progress, run.memory.need.clone()) else {
            return;
        };
        run.swap.progress = SwapProgress::Failed;
        run.state = RunState::WaitingForMemory(MemoryRequest { need, since: asked, short_since: None });
        let floor = std::mem::take(&mut run.memory.floor);
        run.memory = RunMemory { need: run.memory.need.take(), floor, ..RunMemory::default() };
        self.counts.weight_swap_failures += 1;
        self.starts.set_weight_swap(id, false);
        step.log(
            &self.spec.name,
            LogEntry::Warning(format!("the weight swap failed, so a new engine starts: {reason}")),
        );
        step.act(Action::MeasureMemory);
    }

    /// Notes how a run that has become ready got its engine.
    pub(super) fn record_swap_outcome(&mut self, id: RunId, step: &mut Step) {
        match self.runs[&id].swap.progress {
            SwapProgress::Received { .. } => self.counts.weight_swaps += 1,
            // The weights were not to blame, so the next swap would probably fail too, and delay its start.
            SwapProgress::Failed => {
                self.avoids_swaps = true;
                let message = "it starts only in a new engine, so its weights are not swapped in until the next reload";
                step.log(&self.spec.name, LogEntry::Warning(message.into()));
            }
            SwapProgress::NotBegun | SwapProgress::Awaits(_) => {}
        }
    }
}
