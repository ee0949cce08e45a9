//! Decides which models get a standby, and starts it ahead of their first request.
//!
//! A standby is a process that has already done a Python engine's imports, so that an engine forked from it starts
//! sooner.

use std::sync::Arc;

use crate::engines::{Engine, GpuAllocation, Install, Launch, Runtime, environment};
use crate::memory;
use crate::model::choose_engine;
use crate::process::Standby;
use crate::scheduler::Scheduler;
use crate::spec::ModelSpec;

/// Follows the config's `standby`. The default is off outside Linux, because only there can a standby check that its
/// imports have opened no accelerator, which would make a fork unsafe.
pub(crate) fn wants_standby(install: &Install, launch: &Launch) -> bool {
    let Runtime::Python(package) = install.engine.driver().runtime() else { return false };
    launch.settings_for(install.engine).standby.unwrap_or(package.survives_fork && cfg!(target_os = "linux"))
}

/// Starts the standby that the model's first start is likely to use. Any failure is left for that start to report.
pub(super) async fn stand_by(scheduler: Arc<Scheduler>, spec: Arc<ModelSpec>) {
    let found = standby_for(&scheduler, &spec).await;
    scheduler.keep_standby(&spec, found);
}

async fn standby_for(scheduler: &Scheduler, spec: &ModelSpec) -> Option<(Engine, Option<Arc<Standby>>)> {
    let install = choose_engine(spec, &scheduler.server()).await.ok()?;
    Some((install.engine, likely_standby(scheduler, &spec.launch, &install)))
}

/// Returns the standby that a start is likely to use, and starts it if it is not running.
pub(super) fn likely_standby(scheduler: &Scheduler, launch: &Launch, install: &Install) -> Option<Arc<Standby>> {
    let usable = if install.uses_gpus() { memory::gpu_sizes(&scheduler.capacities()) } else { Default::default() };
    let gpu_count = match install.engine.driver().gpu_allocation(launch) {
        GpuAllocation::Preallocated(plan) => plan.ranks,
        GpuAllocation::OnDemand => 1,
    };
    // A model's GPUs are chosen only when it starts. Among equal ones the first are taken, so guess those.
    let devices = launch.devices.clone().unwrap_or_else(|| usable.into_keys().take(gpu_count).collect());
    wants_standby(install, launch).then_some(devices).and_then(|devices| {
        let gpus = scheduler.visible_gpus(launch, &devices);
        crate::model::make_private(&scheduler.server().cache_dir).ok()?;
        scheduler.standbys.get(install, &environment(install, launch, &scheduler.server().cache_dir, gpus)).ok()
    })
}
