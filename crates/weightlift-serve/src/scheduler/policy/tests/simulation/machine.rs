//! The simulated machine's memory, and the measurements of it.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::{Occurrence, World};
use crate::memory::{GpuMemory, MemoryNeed, Pool};
use crate::scheduler::policy::tests::POOL_BYTES;
use crate::scheduler::policy::{Input, Measurement};

pub(super) struct SimulatedMachine {
    pub(super) gpus: u32,
    /// The server's `memory` setting.
    pub(super) host_limit: Option<u64>,
    /// What other programs hold of each pool. It never changes, since no scheduler could foresee that.
    other_programs: BTreeMap<Pool, u64>,
    /// Whether a measurement shows what each engine holds on the GPUs, as it does outside containers.
    pub(super) shows_gpu_processes: bool,
    monitor: MonitorState,
}

/// Only one measurement is taken at a time.
enum MonitorState {
    Idle,
    Measuring,
    /// Another measurement was asked for during this one.
    MeasuringWithAnotherDue,
}

impl SimulatedMachine {
    pub(super) fn random(rng: &mut Rng) -> Self {
        let gpus = rng.u32(0..=3);
        let pools = (0..gpus).map(Pool::Gpu).chain([Pool::Host]);
        Self {
            gpus,
            other_programs: pools.map(|pool| (pool, if rng.bool() { 0 } else { rng.u64(1..=40) })).collect(),
            host_limit: rng.bool().then(|| rng.u64(70..POOL_BYTES)),
            shows_gpu_processes: rng.bool(),
            monitor: MonitorState::Idle,
        }
    }

    /// Returns what all engines together may take of a pool.
    pub(super) fn available(&self, pool: Pool) -> u64 {
        let limit = self.host_limit.filter(|_| pool == Pool::Host).unwrap_or(POOL_BYTES);
        limit.min(POOL_BYTES - self.other_programs[&pool])
    }

    /// Whether a model would fit if no other were running.
    pub(super) fn can_hold(&self, need: &MemoryNeed) -> bool {
        let gpus = need.gpus.iter().filter(|(gpu, amount)| amount.least <= self.available(Pool::Gpu(**gpu)));
        gpus.count() >= need.count && need.host.least <= self.available(Pool::Host)
    }
}

impl World {
    pub(super) fn measure(&self) -> Measurement {
        let free = |pool: Pool| {
            let engines: u64 = self.runs.values().filter_map(|run| run.held.get(&pool)).sum();
            (POOL_BYTES - self.machine.other_programs[&pool]).saturating_sub(engines)
        };
        let mut runs: BTreeMap<_, _> = self.runs.iter().map(|(id, run)| (*id, run.held.clone())).collect();
        for held in runs.values_mut() {
            held.retain(|pool, _| *pool == Pool::Host || self.machine.shows_gpu_processes);
        }
        let gpu = |number| GpuMemory::Own { free: free(Pool::Gpu(number)), total: POOL_BYTES };
        Measurement {
            began: self.instant(),
            host: Some((free(Pool::Host), POOL_BYTES)),
            gpus: Some((0..self.machine.gpus).map(gpu).collect()),
            runs,
        }
    }

    pub(super) fn request_measurement(&mut self) {
        self.machine.monitor = match self.machine.monitor {
            MonitorState::Idle => {
                self.plan(0..=5, Occurrence::MeasurementBegins);
                MonitorState::Measuring
            }
            _ => MonitorState::MeasuringWithAnotherDue,
        };
    }

    /// The result arrives late, so that runs can have started or ended since it was true.
    pub(super) fn begin_measurement(&mut self) {
        self.plan(0..=200, Occurrence::MeasurementArrives(self.measure()));
    }

    pub(super) fn deliver_measurement(&mut self, measurement: Measurement) {
        if let MonitorState::MeasuringWithAnotherDue = std::mem::replace(&mut self.machine.monitor, MonitorState::Idle)
        {
            self.request_measurement();
        }
        self.send(Input::Measured(measurement));
    }
}
