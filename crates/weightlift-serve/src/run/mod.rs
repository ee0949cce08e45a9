//! One life of one model: from the opening of its files, through its start, to the end of its last process.

mod attempt;
mod progress;
mod readiness;
mod standby;

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::engines::{Engine, GpuAllocation, environment};
use crate::failure::{Phase, Result};
use crate::log;
use crate::memory::{self, Claim, Gpu, GpuMemory, Pool};
use crate::model::Opened;
use crate::process::{Process, physical_memory};
use crate::scheduler::{Handle, Runner};
use attempt::{Attempt, Running};
use standby::{stand_by, wants_standby};

/// An engine that is stopped has no requests left, so it needs little time.
const GRACE: Duration = Duration::from_secs(3);
const RELEASE: Duration = Duration::from_secs(2);

pub(crate) const RUNNER: Runner = Runner {
    run: |handle| drop(tokio::spawn(run(handle))),
    stand_by: |scheduler, spec| drop(tokio::spawn(stand_by(scheduler, spec))),
};

async fn run(handle: Handle) {
    let mut process = None;
    let living = async {
        match start(&handle, &mut process).await {
            Ok(running) => running.serve(&handle, process.as_mut().expect("a start leaves its process")).await,
            Err(failure) => failure,
        }
    };
    tokio::select! {
        biased;
        () = handle.stop.cancelled() => {}
        failure = living => handle.failed(failure),
    }
    if let Some(process) = &mut process {
        let gpus = handle.gpus();
        let before = free_on(&gpus).await;
        process.end(GRACE).await;
        let _ = tokio::time::timeout(RELEASE, released(&gpus, before)).await;
    }
}

async fn free_on(gpus: &Claim) -> Option<u64> {
    if gpus.is_empty() {
        return None;
    }
    let all = memory::gpus().await?;
    let free = |gpu: &Gpu| if let GpuMemory::Own { free, .. } = gpu.memory { free } else { 0 };
    Some(memory::gpus_in(gpus).filter_map(|number| all.get(number as usize)).map(free).sum())
}

/// A driver frees a GPU's memory some time after its process has gone. This waits until no more comes back.
async fn released(gpus: &Claim, before: Option<u64>) {
    let mut last = before;
    while let Some(free) = free_on(gpus).await {
        if last == Some(free) && last != before {
            return;
        }
        last = Some(free);
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// The process is left in `slot`, so that it is ended properly however this ends.
async fn start(handle: &Handle, slot: &mut Option<Process>) -> Result<Running> {
    let (name, launch, cache) = (&handle.spec.name, &handle.spec.launch, &handle.server.cache_dir);
    let open = async {
        let opened = Opened::new(launch, cache, handle.last_engine()).await?;
        memory::check_weights(&opened.install, launch, opened.weights(), &handle.scheduler.rooms())?;
        // The engine cannot start without the small files, which the weights would crowd off a slow link.
        let model = opened.describe(launch, cache).await?;
        Ok((opened, model))
    };
    let (opened, model) = handle.during(Phase::Open, open).await?;
    handle.described(model.install.engine, model.fingerprint.clone())?;
    opened.warnings().for_each(|warning| log::warn(name, warning));

    let fetched = CancellationToken::new();
    let fetch = async {
        handle.during(Phase::Fetch, opened.fetch(name)).await?;
        fetched.cancel();
        std::future::pending().await
    };
    let rest = async {
        let reserve = async {
            let (is_only, peak) = handle.history();
            let estimate = memory::estimate(&model, launch, &handle.scheduler.rooms(), is_only, &peak)?;
            Ok((handle.reserve(estimate.need, estimate.floor).await?, estimate.kv_cache))
        };
        let (claim, kv_cache) = handle.during(Phase::Memory, reserve).await?;
        let gpus = handle.scheduler.visible_gpus(launch, &memory::gpus_in(&claim).collect::<Vec<_>>());
        let attempt = Attempt {
            handle,
            model: &model,
            environment: environment(&model.install, launch, cache, gpus),
            gpu_share: gpu_share(handle, model.install.engine, &claim).filter(|_| model.install.uses_gpus()),
            is_on_host: memory::gpus_in(&claim).next().is_none(),
            kv_cache,
            fetched: &fetched,
            waits_for_fetch: opened.is_awaited(),
        };
        let wanted = wants_standby(&model.install, launch);
        let standby = wanted.then(|| handle.standby(&model.install, &attempt.environment)).flatten();
        let Some(standby) = standby.filter(|standby| standby.is_alive()) else {
            return attempt.make(None, slot).await.map_err(|diagnosis| diagnosis.failure);
        };
        match attempt.make(Some(Arc::clone(&standby)), slot).await {
            Err(diagnosis) if !diagnosis.is_certain => {
                log::warn(name, format!("starting again without the standby: {}", diagnosis.failure.message));
                let running = attempt.make(None, slot).await.map_err(|diagnosis| diagnosis.failure)?;
                if standby.is_alive() {
                    handle.distrust_standby();
                }
                Ok(running)
            }
            outcome => outcome.map_err(|diagnosis| diagnosis.failure),
        }
    };
    tokio::select! {
        biased;
        failure = fetch => failure,
        running = rest => running,
    }
}

fn gpu_share(handle: &Handle, engine: Engine, claim: &Claim) -> Option<f64> {
    let GpuAllocation::Preallocated(plan) = engine.driver().gpu_allocation(&handle.spec.launch) else { return None };
    let rooms = handle.scheduler.rooms();
    let share = |pool: Pool| {
        let lacking = plan.outside_share.saturating_sub(handle.scheduler.unclaimed(pool));
        rooms.get(&pool).map(|room| claim[&pool].saturating_sub(lacking) as f64 / room.total as f64)
    };
    memory::gpus_in(claim).filter_map(|number| share(Pool::Gpu(number))).reduce(f64::min).or_else(|| {
        // Such a GPU's size is that of the machine, whatever limits the engines.
        let size = physical_memory().filter(|_| handle.scheduler.has_unified_gpu())?;
        Some((*claim.get(&Pool::Host)? as f64 / size as f64).min(plan.default_share))
    })
}
