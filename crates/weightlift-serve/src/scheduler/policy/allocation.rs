//! Gives memory to the runs that wait for it, in the order in which they asked, and evicts other runs to make room.
//!
//! `memory::place` decides where one run goes and which runs leave for it. This file adds what depends on time and
//! order.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weightlift::ErrorCode;
use weightlift::internal::Size;

use super::model::{Goal, ManagedModel};
use super::run::{MemoryRequest, Run, RunState, StopReason};
use super::{Action, LogEntry, Policy, RunId, Step, has_elapsed};
use crate::failure::{Failure, Phase};
use crate::memory::{
    HolderState, MemoryHolder, MemoryNeed, Placement, Pool, PoolCapacities, Reservation, gpus_in, place,
};

/// How long other programs must leave too little memory before a start fails. One measurement may be out of date.
const SHORTAGE_TIMEOUT: Duration = Duration::from_secs(3);
/// For this long after an engine has ended, memory that seems to be another program's may still be that engine's.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

/// What is kept for the runs that have waited longer, so that later ones cannot overtake them for ever.
#[derive(Default)]
struct KeptForEarlierRuns {
    memory: Reservation,
    /// The GPUs on which an earlier run is to be the next to start. Only one engine at a time may start on a GPU.
    gpus: BTreeSet<u32>,
}

/// The memory that pinned models leave, and the runs that hold some of it.
struct Room<'a> {
    capacities: PoolCapacities,
    /// In the order in which they would be evicted.
    holders: Vec<&'a Run>,
}

impl Room<'_> {
    /// Whether `need` fits beside the `promised` memory and the holders that `stays` chooses.
    fn fits_beside(&self, need: &MemoryNeed, stays: &dyn Fn(&Run) -> bool, promised: &Reservation) -> bool {
        let staying = self.holders.iter().filter(|holder| stays(holder));
        let staying: Vec<_> =
            staying.map(|it| MemoryHolder { reservation: &it.memory.reserved, state: HolderState::Busy }).collect();
        matches!(place(need, &self.capacities, &staying, promised), Placement::Granted(_))
    }
}

impl Policy {
    pub(super) fn allocate_memory(&mut self, step: &mut Step) {
        let mut waiting: Vec<_> =
            self.all_runs().filter_map(|run| Some((run.memory_request()?.since, run.id))).collect();
        waiting.sort();
        let mut kept = KeptForEarlierRuns::default();
        for (_, id) in waiting {
            self.allocate_to(id, &mut kept, step);
        }
    }

    fn allocate_to(&mut self, id: RunId, kept: &mut KeptForEarlierRuns, step: &mut Step) {
        let Some(run) = self.run(id) else { return };
        let Some(request) = run.memory_request() else { return };
        if self.donor_of(run).is_some() {
            return self.hand_over_engine(id, &mut kept.gpus, step);
        }
        let spec = Arc::clone(&run.spec);

        let model = &self.models[&spec.name];
        let replaced = model.live_run().map(|live| live.id);
        let room = self.room_for(replaced);
        let fits_with = |stays: &dyn Fn(&Run) -> bool| room.fits_beside(&request.need, stays, &kept.memory);

        if run.is_returning && model.goal == Goal::OnDemand && model.queue.is_empty() && !fits_with(&|_| true) {
            let need = request.need.clone();
            let Some(model) = self.model_with_run(id) else { return };
            model.need_to_return = Some(need);
            return model.discard_start(id, step);
        }
        // A rollout makes room at the cost of idle models only. If that is not enough, it swaps with the run that it
        // replaces, once its weights are here, so that requests wait for no more than the engine's start.
        let donors = self.donors();
        let state_of = |holder: &Run| match donors.contains(&holder.id) {
            true => HolderState::Busy,
            false => self.holder_state(holder, request, step.now()),
        };
        let is_in_use = |holder: &Run| {
            Some(holder.id) == replaced || !matches!(state_of(holder), HolderState::Idle | HolderState::Leaving)
        };
        let starts_beside = replaced.is_some() && fits_with(&is_in_use);
        if replaced.is_some() && !starts_beside && !run.is_fetched {
            return;
        }
        let candidates: Vec<_> = (room.holders.iter())
            .map(|holder| {
                let state = match state_of(holder) {
                    HolderState::Idle | HolderState::Overdue if starts_beside && is_in_use(holder) => HolderState::Busy,
                    _ if !starts_beside && Some(holder.id) == replaced => HolderState::Idle,
                    state => state,
                };
                MemoryHolder { reservation: &holder.memory.reserved, state }
            })
            .collect();

        let (reservation, evicted) = match place(&request.need, &room.capacities, &candidates, &kept.memory) {
            Placement::TooLarge(pool, bytes) => return self.wait_out_shortage(id, pool, bytes, step),
            Placement::Granted(reservation) if gpus_in(&reservation).all(|gpu| !kept.gpus.contains(&gpu)) => {
                return self.grant(id, reservation, step);
            }
            Placement::Granted(reservation) => (reservation, Vec::new()),
            Placement::Wait(reservation, leaving) => {
                (reservation, leaving.into_iter().map(|index| room.holders[index].id).collect())
            }
        };
        let donor = self.choose_donor(run, &evicted);
        let no_swap = evicted.iter().find_map(|holder| Self::why_no_swap(run, self.run(*holder)?));
        if let Some(request) = self.memory_request_mut(id) {
            request.short_since = None;
        }
        // A donor's memory is enough for the same model with other weights, so no other run has to leave.
        if let Some(donor) = donor {
            if self.claim_engine(id, donor, step) {
                self.hand_over_engine(id, &mut kept.gpus, step);
            }
            return;
        }

        if let Some(why) = no_swap {
            step.log(&spec.name, LogEntry::Info(why));
        }
        // A run whose memory is free already waits only for its turn to start.
        let is_free =
            |(pool, bytes): (&Pool, &u64)| bytes + kept.memory.get(pool).unwrap_or(&0) <= self.unreserved(*pool);
        if reservation.iter().all(is_free) {
            kept.gpus.extend(gpus_in(&reservation));
        }
        for (pool, bytes) in reservation {
            *kept.memory.entry(pool).or_default() += bytes;
        }
        for run in evicted {
            let Some(model) = self.model_with_run(run) else { continue };
            if Some(run) == replaced {
                model.supersede(run, StopReason::Displaced, step);
                model.runs.entry(id).and_modify(|run| run.has_displaced_live_run = true);
            } else {
                model.record_eviction(run);
                model.drain(run, StopReason::EvictedFor(&spec.name), step);
            }
        }
    }

    /// Returns the memory that can be had by a run that is to replace the run `replaced`, or none.
    fn room_for(&self, replaced: Option<RunId>) -> Room<'_> {
        let mut room = Room { capacities: self.capacities().clone(), holders: Vec::new() };
        for run in self.all_runs().filter(|run| !run.memory.reserved.is_empty()) {
            if self.is_pinned(run) && Some(run.id) != replaced {
                for (pool, bytes) in &run.memory.reserved {
                    room.capacities.entry(*pool).and_modify(|left| left.usable = left.usable.saturating_sub(*bytes));
                }
            } else {
                room.holders.push(run);
            }
        }
        room.holders.sort_by_key(|holder| (Some(holder.id) != replaced, holder.last_used));
        room
    }

    fn is_pinned(&self, run: &Run) -> bool {
        run.is_ready() && self.models[&run.spec.name].spec.pinned
    }

    /// Returns a preloaded model that was evicted, and would now fit without evicting or delaying any other.
    pub(super) fn model_with_room_to_return(&self) -> Option<String> {
        let mut evicted = self.models.values().filter(|model| model.runs.is_empty());
        let fits = |need: &MemoryNeed| {
            self.all_runs().all(|run| !matches!(run.state, RunState::Opening | RunState::WaitingForMemory(_)))
                && self.room_for(None).fits_beside(need, &|_| true, &Reservation::new())
        };
        evicted.find(|model| model.need_to_return.as_ref().is_some_and(fits)).map(|model| model.spec.name.clone())
    }

    /// Classifies a run that holds memory. It may be evicted for `request` if it is idle, or overdue: busy, but has
    /// kept `request` waiting for longer than `swap_grace`.
    fn holder_state(&self, holder: &Run, request: &MemoryRequest, now: Instant) -> HolderState {
        match holder.state {
            RunState::Opening | RunState::WaitingForMemory(_) | RunState::Launching => HolderState::Starting,
            RunState::Ready { .. } if holder.requests == 0 => HolderState::Idle,
            // `swap_grace` does not run during the holder's own start, so that each start is followed by some service.
            RunState::Ready { since } if has_elapsed(self.server.swap_grace, since.max(request.since), now) => {
                HolderState::Overdue
            }
            RunState::Ready { .. } => HolderState::Busy,
            RunState::Draining { .. } | RunState::Crashed { .. } | RunState::Stopping => HolderState::Leaving,
        }
    }

    fn grant(&mut self, id: RunId, reservation: Reservation, step: &mut Step) {
        let Some(run) = self.run_mut(id) else { return };
        run.state = RunState::Launching;
        run.memory.reserved = reservation.clone();
        step.act(Action::GrantMemory { run: id, reservation });
        step.model_changed(&run.spec.name);
    }

    /// Fails a start that needs more of `pool` than other programs and pinned models leave, once that is sure to be so.
    fn wait_out_shortage(&mut self, id: RunId, pool: Pool, bytes: u64, step: &mut Step) {
        let now = step.now();
        let Some(request) = self.memory_request_mut(id) else { return };
        let short_since = *request.short_since.get_or_insert(now);
        // On a busy server some engine has always just ended, so the wait for its memory needs a limit of its own.
        let awaits_release = self.capacity.last_release().is_some_and(|release| {
            !has_elapsed(RELEASE_TIMEOUT, release, now) && !has_elapsed(RELEASE_TIMEOUT, short_since, now)
        });
        // A pool is uncertain while an engine that is starting or ending cannot be told from other programs in it.
        if !has_elapsed(SHORTAGE_TIMEOUT, short_since, now) || awaits_release || !self.capacity.is_certain(pool) {
            return;
        }
        let replaced = self.model_with_run(id).and_then(|model| model.live_run()).map(|live| live.id);
        let room = self.room_for(replaced).capacities.get(&pool).copied().unwrap_or_default();
        let holds_pool = |run: &&Run| Some(run.id) != replaced && run.memory.reserved.contains_key(&pool);
        let (others, hint) = match self.all_runs().filter(holds_pool).find(|run| self.is_pinned(run)) {
            Some(run) => (
                "pinned models and other programs",
                format!("unload `{}` or remove its `pinned`, or choose a smaller model", run.spec.name),
            ),
            None => ("other programs", "stop those programs, or choose a smaller model".into()),
        };
        let message = format!(
            "the model needs {} on {pool}, where {others} leave {} of {}",
            Size(bytes),
            Size(room.usable),
            Size(room.total)
        );
        let failure = Failure::new(ErrorCode::OutOfMemory, message, hint);
        if let Some(model) = self.model_with_run(id) {
            model.fail_start(id, failure.during(Phase::Memory).retryable(), step);
        }
    }

    /// Returns how many bytes of a pool neither a run nor another program has.
    pub(in crate::scheduler) fn unreserved(&self, pool: Pool) -> u64 {
        let reserved = self.all_runs().filter_map(|run| run.memory.reserved.get(&pool)).sum();
        self.capacities().get(&pool).map_or(0, |room| room.usable.saturating_sub(reserved))
    }

    fn memory_request_mut(&mut self, id: RunId) -> Option<&mut MemoryRequest> {
        match &mut self.run_mut(id)?.state {
            RunState::WaitingForMemory(request) => Some(request),
            _ => None,
        }
    }
}

impl ManagedModel {
    /// Notes that another model is to have this run's memory.
    pub(super) fn record_eviction(&mut self, id: RunId) {
        self.counts.evictions += 1;
        if self.spec.preload {
            self.need_to_return = self.runs[&id].memory.need.clone();
        }
    }
}
