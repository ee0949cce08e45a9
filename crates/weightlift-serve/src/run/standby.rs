//! Which models get a standby, and its start ahead of their first request.

use std::sync::Arc;

use crate::engines::{Args, Install, environment, ranks};
use crate::model::choose_engine;
use crate::process::Standby;
use crate::scheduler::Scheduler;
use crate::spec::{Engine, Launch, ModelSpec};

/// Unless the config says otherwise, only where forking has been tested: on Linux, with one rank, on a CPU.
pub(super) fn wants_standby(install: &Install, launch: &Launch, has_gpus: bool) -> bool {
    let is_tested = || match install.engine {
        Engine::Vllm => !install.uses_gpus() && ranks(launch) == 1,
        Engine::Transformers => !has_gpus && !std::path::Path::new("/dev/kfd").exists(),
        Engine::OpenVino => Args(&launch.args).value(&["--device"]).is_none_or(|device| device == "CPU"),
        Engine::LlamaCpp => false,
    };
    launch.home(install.engine).standby.unwrap_or_else(|| cfg!(target_os = "linux") && is_tested())
}

/// Starts the standby that the model's first start will use, where that can be known. Any fault is left to that start.
pub(super) async fn stand_by(scheduler: Arc<Scheduler>, spec: Arc<ModelSpec>) {
    let found = standby_for(&scheduler, &spec).await;
    scheduler.keep_standby(&spec, found);
}

async fn standby_for(scheduler: &Scheduler, spec: &ModelSpec) -> Option<(Engine, Option<Arc<Standby>>)> {
    let (launch, install) = (&spec.launch, choose_engine(&spec.launch).await.ok()?);
    let usable = if install.uses_gpus() { scheduler.gpu_count() } else { 0 };
    // The ledger chooses among several GPUs only when the model starts.
    let devices = launch.devices.clone().or_else(|| (usable as usize <= ranks(launch)).then(|| (0..usable).collect()));
    let standby = devices.filter(|devices| wants_standby(&install, launch, !devices.is_empty())).and_then(|devices| {
        let gpus = scheduler.visible_gpus(launch, &devices);
        crate::model::make_private(&scheduler.server().cache_dir).ok()?;
        scheduler.standbys.get(&install, &environment(&install, launch, &scheduler.server().cache_dir, gpus)).ok()
    });
    Some((install.engine, standby))
}
