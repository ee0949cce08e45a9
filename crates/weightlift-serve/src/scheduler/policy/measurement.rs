//! Corrects the size of each memory pool, and each run's reservation, by what the system measures.

use std::collections::BTreeSet;
use std::time::Instant;

use super::model::ManagedModel;
use super::run::{Run, RunState};
use super::{Measurement, Policy, Step};
use crate::memory::{GpuMemory, Pool, PoolCapacities, PoolCapacity, Reservation, host_room};

/// A change of fewer bytes than this is not published as an event.
pub(in crate::scheduler) const NOTICEABLE_BYTES: u64 = 8 << 20;

/// How much memory the engines may take in all.
#[derive(Default)]
pub(super) struct Capacity {
    capacities: PoolCapacities,
    /// The pools in which the last measurement could not tell an engine's memory from that of other programs.
    uncertain: BTreeSet<Pool>,
    /// Whether a GPU uses the host's memory.
    has_unified_gpu: bool,
    /// When a run that held memory last ended.
    last_release: Option<Instant>,
}

/// The bounds on what all engines together held of a pool while it was measured.
#[derive(Default)]
struct HeldByEngines {
    least: u64,
    most: u64,
}

impl Capacity {
    pub(super) fn last_release(&self) -> Option<Instant> {
        self.last_release
    }

    pub(super) fn record_release(&mut self, now: Instant) {
        self.last_release = Some(now);
    }

    pub(super) fn is_certain(&self, pool: Pool) -> bool {
        !self.uncertain.contains(&pool)
    }

    /// Applies a lower limit at once, so that nothing is granted beyond it before the next measurement.
    pub(super) fn limit_host(&mut self, limit: Option<u64>) {
        if let (Some(room), Some(limit)) = (self.capacities.get_mut(&Pool::Host), limit) {
            room.total = room.total.min(limit);
            room.usable = room.usable.min(limit);
        }
    }

    /// Sets a pool's size. `room_if_held` gives that size for a number of bytes that the engines hold.
    ///
    /// The engines may use what is free and what they hold already. If it is not known how much they hold, other
    /// programs are taken to have changed as little as the measurement allows.
    fn resize(&mut self, pool: Pool, held: &HeldByEngines, room_if_held: impl Fn(u64) -> PoolCapacity) {
        let smallest = room_if_held(held.least);
        let largest = room_if_held(held.most);
        let room = self.capacities.entry(pool).or_default();
        *room = PoolCapacity { total: smallest.total, usable: room.usable.clamp(smallest.usable, largest.usable) };
        if room.usable < largest.usable {
            self.uncertain.insert(pool);
        } else {
            self.uncertain.remove(&pool);
        }
    }
}

impl Policy {
    pub(in crate::scheduler) fn capacities(&self) -> &PoolCapacities {
        &self.capacity.capacities
    }

    pub(in crate::scheduler) fn has_unified_gpu(&self) -> bool {
        self.capacity.has_unified_gpu
    }

    /// Whether a run is starting or stopping, so that the memory in use is changing.
    pub(in crate::scheduler) fn is_memory_changing(&self) -> bool {
        self.all_runs().any(|run| !matches!(run.state, RunState::Ready { .. }))
    }

    pub(super) fn record_measurement(&mut self, measurement: &Measurement, step: &mut Step) {
        for model in self.models.values_mut() {
            model.record_measurement(measurement, step);
        }
        if let Some(gpus) = &measurement.gpus {
            self.capacity.has_unified_gpu = gpus.contains(&GpuMemory::Unified);
        }
        let held = self.held_by_engines(Pool::Host, measurement);
        self.capacity.resize(Pool::Host, &held, |held| host_room(measurement.host, held, self.server.memory));

        for (number, gpu) in (0..).zip(measurement.gpus.iter().flatten()) {
            let pool = Pool::Gpu(number);
            if let GpuMemory::Own { free, total } = *gpu {
                let held = self.held_by_engines(pool, measurement);
                self.capacity.resize(pool, &held, |held| PoolCapacity { total, usable: (free + held).min(total) });
            } else {
                self.capacity.capacities.entry(pool).or_default();
            }
        }
    }

    fn held_by_engines(&self, pool: Pool, measurement: &Measurement) -> HeldByEngines {
        let mut held = HeldByEngines::default();
        for run in self.all_runs() {
            let reserved = run.memory.reserved.get(&pool).copied().unwrap_or(0);
            let seen = measurement.runs.get(&run.id).and_then(|used| used.get(&pool)).copied();
            // What an engine holds on a GPU that uses the host's memory may be missing from its figure for the host.
            let is_fully_seen = match pool {
                Pool::Host => !self.capacity.has_unified_gpu,
                Pool::Gpu(_) => seen.is_some(),
            };
            let seen = seen.unwrap_or(0);
            let most = if is_fully_seen { seen } else { seen.max(reserved) };
            // An engine that cannot be seen is taken to hold its reservation only while it serves. As it starts or
            // stops it may hold any part of that, and counting all of it would count the free part twice.
            held.least += if run.served_throughout(measurement) { most } else { seen };
            held.most += most;
        }
        held
    }
}

impl ManagedModel {
    fn record_measurement(&mut self, measurement: &Measurement, step: &mut Step) {
        for id in self.run_ids() {
            let is_current = self.is_current(&self.runs[&id].spec);
            let (Some(run), Some(used)) = (self.runs.get_mut(&id), measurement.runs.get(&id)) else { continue };
            // The model's peak belongs to its present config, so a run of an earlier one neither reads nor raises it.
            let mut unrelated_peak = Reservation::new();
            let model_peak = if is_current { &mut self.peak_memory } else { &mut unrelated_peak };
            let has_changed = run.record_use(used, run.served_throughout(measurement), model_peak);
            if has_changed {
                step.model_changed(&self.spec.name);
            }
        }
    }
}

impl Run {
    fn served_throughout(&self, measurement: &Measurement) -> bool {
        self.state.serving_since().is_some_and(|since| since < measurement.began)
    }

    /// Adjusts the reservation to what the engine uses, and returns whether either has changed noticeably.
    ///
    /// A reservation grows at any time. It shrinks only if `is_fully_loaded`, and never below the run's floor or the
    /// model's peak in earlier runs.
    fn record_use(&mut self, used: &Reservation, is_fully_loaded: bool, model_peak: &mut Reservation) -> bool {
        let memory = &mut self.memory;
        let mut has_changed = used.values().sum::<u64>().abs_diff(memory.used.values().sum()) > NOTICEABLE_BYTES;
        memory.used.clone_from(used);
        for (pool, reserved) in &mut memory.reserved {
            let Some(&bytes) = used.get(pool) else { continue };
            let peak = memory.peak.entry(*pool).or_default();
            *peak = bytes.max(*peak);

            let mut kept = *reserved;
            if is_fully_loaded {
                let model_peak = model_peak.entry(*pool).or_default();
                let floor = memory.floor.get(pool).copied().unwrap_or(0);
                kept = kept.min(floor.max(*model_peak));
                *model_peak = (*model_peak).max(*peak);
            }
            let adjusted = kept.max(*peak);
            has_changed |= adjusted.abs_diff(*reserved) > NOTICEABLE_BYTES;
            *reserved = adjusted;
        }
        has_changed
    }
}
