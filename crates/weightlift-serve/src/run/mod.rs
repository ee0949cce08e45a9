//! Carries out one run of a model: opens its files, gets memory, starts its engine, and ends the engine's processes
//! when it fails or the scheduler says so. A run may instead be given the engine of another, or pass its own on.

mod adapters;
mod attempt;
mod dry_run;
mod gpu_memory;
mod liveness;
mod open;
mod prefetch;
mod progress;
mod readiness;
mod reports;
mod standby;
mod weight_swap;

use std::sync::Arc;
use std::time::Duration;

use adapters::EngineAdapters;
use attempt::{Attempt, ReadyEngine};
pub(crate) use dry_run::DryRun;
use standby::stand_by;
pub(crate) use standby::wants_standby;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::engines::{Model, WeightSwap, environment};
use crate::failure::{Failure, Phase, Result};
use crate::log;
use crate::memory::{self, Reservation};
use crate::model::OpenedModel;
use crate::process::Process;
use crate::scheduler::{Grant, RunCommand, RunCommands, RunHandle, Runner};
use crate::spec::ModelSpec;

/// How long an engine has between SIGTERM and SIGKILL. It has no requests left by then, so it needs little time.
const EXIT_GRACE: Duration = Duration::from_secs(3);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) const RUNNER: Runner = Runner {
    run: |handle, commands| drop(tokio::spawn(run(handle, commands))),
    prepare_standby: |scheduler, spec| drop(tokio::spawn(stand_by(scheduler, spec))),
};

async fn run(handle: RunHandle, mut commands: RunCommands) {
    let mut process = None;
    let (request_sync, syncs) = mpsc::unbounded_channel();
    // This gives the GPU memory to wait for once the engine has been ended, or `None` if the engine is to live on.
    let stop_command = async {
        loop {
            match commands.recv().await {
                Some(RunCommand::Stop { gpu_memory_to_await }) => return Some(gpu_memory_to_await),
                Some(RunCommand::HandOver) => return None,
                Some(RunCommand::SyncAdapters(spec)) => drop(request_sync.send(spec)),
                None => return Some(Reservation::new()),
            }
        }
    };
    let gpu_memory_to_await = tokio::select! {
        biased;
        gpu_memory_to_await = stop_command => gpu_memory_to_await,
        failure = serve(&handle, &mut process, syncs) => {
            handle.failed(failure);
            Some(Reservation::new())
        }
    };
    let Some(gpu_memory_to_await) = gpu_memory_to_await else { return handle.hand_over(process) };
    // A run that is stopped just as it is given an engine must still end that.
    if let Some(mut process) = process.or(handle.donated_engine().await) {
        gpu_memory::end_and_await_release(&mut process, EXIT_GRACE, &gpu_memory_to_await).await;
    }
}

/// Starts the engine and looks after it. Returns only if it fails. `syncs` brings each config whose adapters it is to
/// have.
///
/// The engine's process is stored in `process`, so that the caller can end it even if this is cancelled.
async fn serve(
    handle: &RunHandle,
    process: &mut Option<Process>,
    mut syncs: mpsc::UnboundedReceiver<Arc<ModelSpec>>,
) -> Failure {
    let started = async {
        let (opened, model) = open::open(handle).await?;
        let swap = weight_swap::prepare(handle, &opened, &model).await;
        let engine = start(handle, &opened, &model, swap.as_ref(), process).await?;
        if let Some(process) = process.as_mut().filter(|process| swap.is_some() && process.config_lease.is_none()) {
            process.config_lease = Some(opened.lease_config(&model).await?);
        }
        Ok((opened, model, swap, engine))
    };
    let (opened, model, swap, engine) = match started.await {
        Ok(started) => started,
        Err(failure) => return failure,
    };
    let take_requests = async {
        let endpoint = &engine.endpoint;
        if let Some(swap) = &swap {
            weight_swap::offer(handle, swap, endpoint).await;
        }
        let (mut adapters, status) =
            EngineAdapters::load_first(opened.adapter_fetcher(), &handle.spec.launch, &model, endpoint).await;
        handle.ready(Arc::clone(endpoint), status).await;
        opened.record_served(&handle.spec.name);
        // This frees the checkpoint's threads and connections.
        drop(opened);
        while let Some(spec) = syncs.recv().await {
            handle.adapters_synced(adapters.sync(&spec.launch, endpoint).await);
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        failure = engine.watch(handle, process.as_mut().expect("a ready engine has a process")) => failure,
        never = take_requests => never,
    }
}

/// Brings the engine to its first token, while the weights are fetched.
async fn start(
    handle: &RunHandle,
    opened: &OpenedModel,
    model: &Model,
    swap: Option<&WeightSwap>,
    process: &mut Option<Process>,
) -> Result<ReadyEngine> {
    let launch = &handle.spec.launch;
    let cache = &handle.server.cache_dir;
    let fetched = CancellationToken::new();
    // This completes only if the fetch fails. If the engine is ready first, the rest of the fetch is dropped.
    let fetch = async {
        handle.during(Phase::Fetch, fetch_with_progress(handle, opened)).await?;
        handle.fetched();
        fetched.cancel();
        std::future::pending().await
    };
    let start_engine = async {
        dry_run::check_new_args(handle, model).await?;
        let (mut grant, kv_cache) = handle.during(Phase::Memory, reserve_memory(handle, model)).await?;
        let reservation = loop {
            let swap = match grant {
                Grant::Memory(reservation) => break reservation,
                Grant::Engine => swap.expect("only a run with a swap key is given an engine"),
            };
            let reason = match weight_swap::swap_in(handle, swap, model, &fetched, process).await {
                Ok(engine) => return Ok(engine),
                Err(reason) => reason,
            };
            let _waiting = handle.begin_phase(Phase::Memory);
            grant = handle.swap_failed(reason).await;
        };
        let gpus: Vec<_> = memory::gpus_in(&reservation).collect();
        let attempt = Attempt {
            handle,
            model,
            environment: environment(&model.install, launch, cache, handle.scheduler.visible_gpus(launch, &gpus)),
            gpu_share: gpu_memory::share(handle, &model.install, &reservation),
            is_on_host: gpus.is_empty(),
            kv_cache,
            fetched: &fetched,
            waits_for_fetch: opened.must_fetch_first(),
        };
        start_from_standby_or_plainly(&attempt, process).await
    };
    tokio::select! {
        biased;
        failure = fetch => failure,
        engine = start_engine => engine,
    }
}

async fn fetch_with_progress(handle: &RunHandle, opened: &OpenedModel) -> Result<()> {
    let report = async {
        loop {
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            handle.fetching(opened.fetched_bytes(), opened.weights());
        }
    };
    let fetch = async {
        opened.fetch(&handle.spec.name).await?;
        // A damaged file must be found before it has cost an engine that is serving.
        if handle.may_swap() { opened.verify_in_place().await } else { Ok(()) }
    };
    tokio::select! {
        outcome = fetch => outcome,
        never = report => never,
    }
}

/// Estimates the model's memory, and waits until the scheduler grants it. Also returns the KV cache's bytes.
async fn reserve_memory(handle: &RunHandle, model: &Model) -> Result<(Grant, u64)> {
    let capacities = handle.scheduler.capacities();
    let estimate =
        memory::estimate(model, &handle.spec.launch, &capacities, handle.is_only_model(), &handle.peak_memory())?;
    Ok((handle.reserve_memory(estimate.need, estimate.floor).await, estimate.kv_cache))
}

/// Forks the engine from a standby if there is one. If that start fails with no known cause, the fork may be to
/// blame, so the engine is started once more as a new process.
async fn start_from_standby_or_plainly(attempt: &Attempt<'_>, process: &mut Option<Process>) -> Result<ReadyEngine> {
    let handle = attempt.handle;
    let install = &attempt.model.install;
    let standby = match wants_standby(install, &handle.spec.launch) {
        true => handle.standby(install, &attempt.environment).filter(|standby| standby.is_alive()),
        false => None,
    };
    if let Some(standby) = &standby {
        match attempt.start(Some(Arc::clone(standby)), process).await {
            Ok(engine) => return Ok(engine),
            Err(diagnosis) if diagnosis.is_certain => return Err(diagnosis.failure),
            Err(diagnosis) => {
                let message = format!("starting again without the standby: {}", diagnosis.failure.message);
                log::warn(&handle.spec.name, message);
            }
        }
    }
    let engine = attempt.start(None, process).await.map_err(|diagnosis| diagnosis.failure)?;
    // If the standby has died, that explains the failure, and another standby may work.
    if standby.is_some_and(|standby| standby.is_alive()) {
        handle.disable_standby();
    }
    Ok(engine)
}
