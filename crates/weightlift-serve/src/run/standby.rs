//! Which models get a standby, and its start ahead of their first request.

use std::sync::Arc;

use crate::engines::{Install, environment, ranks};
use crate::memory;
use crate::model::choose_engine;
use crate::process::Standby;
use crate::scheduler::Scheduler;
use crate::spec::{Engine, Launch, ModelSpec};

/// By default wherever `standby.py` can see whether a device is open, and so whether a fork is safe.
pub(super) fn wants_standby(install: &Install, launch: &Launch) -> bool {
    install.engine.is_python() && launch.home(install.engine).standby.unwrap_or(cfg!(target_os = "linux"))
}

/// Starts the standby that the model's first start is likely to use. Any fault is left to that start.
pub(super) async fn stand_by(scheduler: Arc<Scheduler>, spec: Arc<ModelSpec>) {
    let found = standby_for(&scheduler, &spec).await;
    scheduler.keep_standby(&spec, found);
}

async fn standby_for(scheduler: &Scheduler, spec: &ModelSpec) -> Option<(Engine, Option<Arc<Standby>>)> {
    let (launch, install) = (&spec.launch, choose_engine(&spec.launch).await.ok()?);
    let usable = if install.uses_gpus() { memory::gpus_with_room(&scheduler.rooms()) } else { Vec::new() };
    // The ledger chooses only when the model starts, and of equal GPUs takes the first.
    let devices =
        launch.devices.clone().unwrap_or_else(|| usable.into_iter().map(|(n, _)| n).take(ranks(launch)).collect());
    let standby = wants_standby(&install, launch).then_some(devices).and_then(|devices| {
        let gpus = scheduler.visible_gpus(launch, &devices);
        crate::model::make_private(&scheduler.server().cache_dir).ok()?;
        scheduler.standbys.get(&install, &environment(&install, launch, &scheduler.server().cache_dir, gpus)).ok()
    });
    Some((install.engine, standby))
}
