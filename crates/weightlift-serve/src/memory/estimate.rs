//! Estimates the memory that a model will need, from its headers, its config and any earlier run.

use std::collections::BTreeMap;

use weightlift::ErrorCode;
use weightlift::internal::{Size, count};

use super::{Amount, MemoryNeed, Pool, PoolCapacities, Reservation, gpu_sizes};
use crate::engines::{GpuAllocation, Install, Launch, Model, Preallocation};
use crate::failure::{Failure, Result};

pub(crate) struct Estimate {
    pub(crate) need: MemoryNeed,
    /// The bytes in `need` that are for the KV cache.
    pub(crate) kv_cache: u64,
    /// What stays reserved even if the engine is measured at less, as it will be until its KV cache has been used.
    pub(crate) floor: Reservation,
}

/// Refuses weights that fit nowhere, before any of them is fetched. The model's own `memory` overrides this.
pub(crate) fn check_weights(
    install: &Install,
    launch: &Launch,
    weights: u64,
    capacities: &PoolCapacities,
) -> Result<()> {
    let on_gpus: u64 = candidate_gpus(install, launch, capacities)?.values().sum();
    let total = capacities[&Pool::Host].total.saturating_add(on_gpus);
    if weights > total && launch.memory.is_none() {
        return Err(too_large("the weights take", weights, "this machine", total, SMALLER_MODEL));
    }
    Ok(())
}

/// `is_only_model` says that the server has no other model. `peak` is the most that an earlier run was measured at.
pub(crate) fn estimate(
    model: &Model,
    launch: &Launch,
    capacities: &PoolCapacities,
    is_only_model: bool,
    peak: &Reservation,
) -> Result<Estimate> {
    let driver = model.install.engine.driver();
    let estimator = Estimator {
        launch,
        peak,
        is_only_model,
        weights: model.shape.weight_bytes,
        kv_cache: driver.kv_cache_bytes(launch, &model.shape),
        overhead: driver.memory_overhead(&model.install, &model.shape),
    };
    let candidates = candidate_gpus(&model.install, launch, capacities)?;
    if candidates.is_empty() {
        estimator.on_host(capacities[&Pool::Host].total)
    } else {
        estimator.on_gpus(&candidates, &driver.gpu_allocation(launch))
    }
}

/// The size of each GPU that the model may be given, by its number.
fn candidate_gpus(install: &Install, launch: &Launch, capacities: &PoolCapacities) -> Result<BTreeMap<u32, u64>> {
    let mut gpus = gpu_sizes(capacities);
    let Some(devices) = &launch.devices else { return Ok(if install.uses_gpus() { gpus } else { BTreeMap::new() }) };
    if let Some(device) = devices.iter().find(|device| !capacities.contains_key(&Pool::Gpu(**device))) {
        let visible = count(capacities.len() - 1, "GPU");
        let message = format!("`devices` names GPU {device}, and NVIDIA's driver shows {visible}");
        let hint = "number them from 0 among the visible ones, or remove `devices`";
        return Err(Failure::new(ErrorCode::BadConfig, message, hint));
    }
    gpus.retain(|number, _| devices.contains(number));
    Ok(gpus)
}

const SMALLER_MODEL: &str = "choose a smaller or quantised model, or give it more memory";

fn too_large(subject: &str, bytes: u64, place: &str, total: u64, hint: &str) -> Failure {
    let message = format!("{subject} {}, and {place} has {} for engines", Size(bytes), Size(total));
    Failure::new(ErrorCode::OutOfMemory, message, hint)
}

/// The figures, in bytes, from which an estimate is made.
struct Estimator<'a> {
    launch: &'a Launch,
    peak: &'a Reservation,
    is_only_model: bool,
    weights: u64,
    kv_cache: u64,
    overhead: u64,
}

impl Estimator<'_> {
    fn on_host(&self, host_size: u64) -> Result<Estimate> {
        let data = self.weights + self.kv_cache;
        let host = self.on_demand(Pool::Host, self.weights, data);
        if host.least > host_size {
            return Err(too_large(self.subject(), host.least, "the host", host_size, self.hint()));
        }
        // Whatever the model's `memory` leaves over goes to the KV cache.
        let spare = self.launch.memory.unwrap_or(0).saturating_sub(self.weights + self.overhead);
        Ok(Estimate {
            need: MemoryNeed { host, gpus: BTreeMap::new(), count: 0 },
            kv_cache: self.kv_cache.max(spare),
            floor: Reservation::from([(Pool::Host, self.launch.memory.unwrap_or(data))]),
        })
    }

    fn on_gpus(&self, candidates: &BTreeMap<u32, u64>, allocation: &GpuAllocation) -> Result<Estimate> {
        let largest = candidates.values().copied().max().unwrap_or(1);
        let shards = match (allocation, &self.launch.devices) {
            (GpuAllocation::Preallocated(plan), _) => plan.ranks,
            (GpuAllocation::OnDemand, Some(_)) => candidates.len(),
            (GpuAllocation::OnDemand, None) => {
                ((self.weights + self.overhead).div_ceil(largest) as usize).min(candidates.len())
            }
        };
        // Any further ranks are on other machines.
        let gpu_count = shards.min(candidates.len());
        let must_fit = matches!(allocation, GpuAllocation::Preallocated(plan) if !plan.can_shrink_weights);
        let least = if must_fit { self.weights / shards as u64 } else { 0 };
        let data = (self.weights + self.kv_cache) / shards as u64;

        let mut gpus = BTreeMap::new();
        let mut first_misfit = None;
        for (&number, &size) in candidates {
            let amount = match allocation {
                GpuAllocation::OnDemand => self.on_demand(Pool::Gpu(number), least, data),
                GpuAllocation::Preallocated(plan) => self.preallocated(plan, size, least, data),
            };
            if amount.least <= size {
                gpus.insert(number, amount);
            } else {
                let subject = format!("on each of {}, {}", count(gpu_count, "GPU"), self.subject());
                first_misfit.get_or_insert_with(|| {
                    too_large(&subject, amount.least, &format!("GPU {number}"), size, self.hint())
                });
            }
        }
        if let Some(mut failure) = first_misfit.filter(|_| gpus.len() < gpu_count) {
            failure.hint = "spread it over more GPUs with `devices`, or choose a smaller or quantised model".into();
            return Err(failure);
        }

        let offloaded = if must_fit { 0 } else { self.weights.saturating_sub(largest.saturating_mul(shards as u64)) };
        let on_host = self.peak.get(&Pool::Host).copied().unwrap_or(offloaded + self.overhead * gpu_count as u64);
        let floor = self.launch.memory.unwrap_or(data);
        Ok(Estimate {
            need: MemoryNeed { host: Amount { least: 0, wanted: on_host }, gpus, count: gpu_count },
            kv_cache: self.kv_cache,
            floor: candidates.keys().map(|&number| (Pool::Gpu(number), floor)).collect(),
        })
    }

    /// What to reserve in `pool` for an engine that allocates as it goes. `data` is its weights and KV cache there.
    ///
    /// The model's `memory` and a measured peak are each trusted over a guess.
    fn on_demand(&self, pool: Pool, least: u64, data: u64) -> Amount {
        let peak = self.peak.get(&pool).copied();
        match self.launch.memory {
            Some(configured) => Amount { least: configured, wanted: configured.max(peak.unwrap_or(0)) },
            None => Amount { least, wanted: peak.map_or(data + self.overhead, |peak| peak.max(data)) },
        }
    }

    /// What to reserve on a GPU for an engine that takes a set share of it. `data` is its weights and KV cache there.
    ///
    /// Its measured peak is ignored, since that only repeats the share that it was given last time.
    fn preallocated(&self, plan: &Preallocation, gpu_size: u64, least: u64, data: u64) -> Amount {
        let bytes_of = |share: f64| (gpu_size as f64 * share.min(1.0)) as u64;
        if let Some(fixed) = plan.requested_share.map(bytes_of).or(self.launch.memory) {
            return Amount { least: fixed, wanted: fixed };
        }
        let most = bytes_of(plan.default_share);
        let enough = data + self.overhead + (plan.working_memory)(gpu_size);
        Amount { least, wanted: if self.is_only_model { most } else { enough.min(most) } }
    }

    /// How an error names the amount that does not fit.
    fn subject(&self) -> &'static str {
        if self.launch.memory.is_some() { "the model's `memory` is" } else { "the weights take" }
    }

    fn hint(&self) -> &'static str {
        if self.launch.memory.is_some() { "lower its `memory`, or remove that for an estimate" } else { SMALLER_MODEL }
    }
}
