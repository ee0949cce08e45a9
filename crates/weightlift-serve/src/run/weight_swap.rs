//! Swaps a model's weights into an engine that another run has started, and offers a run's own engine for the same.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::attempt::ReadyEngine;
use super::progress::Progress;
use super::{gpu_memory, readiness};
use crate::diagnosis::Ending;
use crate::engines::{ControlRequest, Model, WeightSwap};
use crate::failure::Phase;
use crate::log;
use crate::memory::Pool;
use crate::model::OpenedModel;
use crate::process::{Endpoint, Process, oom_kills};
use crate::scheduler::RunHandle;

/// How long an engine has to say whether it can take other weights. It needs milliseconds.
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns how to swap the model's weights in, if its engine may take them, and reports the run's key.
pub(super) async fn prepare(handle: &RunHandle, opened: &OpenedModel, model: &Model) -> Option<WeightSwap> {
    let (spec, server) = (&handle.spec, &handle.server);
    let swap = model.install.engine.driver().weight_swap(&spec.name, &spec.launch, model, &server.cache_dir);
    let swap = swap.filter(|_| server.swap_weights)?;
    handle.has_swap_key(opened.swap_key(&spec.launch, model, &swap).await?);
    Some(swap)
}

/// Asks the run's engine whether it can take other weights, and tells the scheduler if so.
pub(super) async fn offer(handle: &RunHandle, swap: &WeightSwap, endpoint: &Endpoint) {
    let answer = tokio::time::timeout(CHECK_TIMEOUT, send(&swap.check, endpoint)).await;
    match answer.unwrap_or_else(|_| Err("it did not answer".into())) {
        Ok(()) => handle.accepts_swaps(),
        Err(reason) => log::info(&handle.spec.name, format!("its engine cannot take other weights: {reason}")),
    }
}

/// Takes the engine that the run was given, stores it in `process`, and brings it to a token of the run's model.
///
/// After an error, which says why, that engine has exited and its memory is free.
pub(super) async fn swap_in(
    handle: &RunHandle,
    swap: &WeightSwap,
    model: &Model,
    fetched: &CancellationToken,
    process: &mut Option<Process>,
) -> Result<ReadyEngine, String> {
    let engine = model.install.engine;
    let earlier_oom_kills = oom_kills();
    let donated = handle.donated_engine().await.ok_or_else(|| format!("{engine} had died"))?;
    let running = process.insert(donated);
    running.output.rename(&handle.spec.name);

    let (endpoint, cause_of_death) = Endpoint::new(engine, running, Vec::new());
    let progress = Progress::of(running, None);
    let describe = |ending| match ending {
        Ending::Abandoned(reason, _) => format!("{engine} {reason}"),
        Ending::Exited(status) => format!("{engine} exited{}", status.map(|it| format!(" ({it})")).unwrap_or_default()),
    };
    let load_and_prove = async {
        let loading = handle.begin_phase(Phase::Load);
        send(&swap.swap, &endpoint).await?;
        drop(loading);
        let _first_token = handle.begin_phase(Phase::FirstToken);
        readiness::first_token(&endpoint, &handle.spec.name, model.shape.task).await.map_err(describe)
    };
    let outcome = tokio::select! {
        outcome = load_and_prove => outcome,
        status = running.ended() => Err(describe(Ending::Exited(status))),
        ending = progress.stalled(handle.server.stall_timeout, fetched) => Err(describe(ending)),
    };
    if let Err(reason) = outcome {
        let mut held = handle.reservation();
        held.retain(|pool, _| *pool != Pool::Host);
        gpu_memory::end_and_await_release(running, Duration::ZERO, &held).await;
        *process = None;
        return Err(reason);
    }
    Ok(ReadyEngine::new(endpoint, cause_of_death, model, earlier_oom_kills))
}

/// Returns the engine's own words if it refuses.
async fn send(control: &ControlRequest, endpoint: &Endpoint) -> Result<(), String> {
    readiness::control(endpoint, control)
        .await
        .unwrap_or_else(|| Err(format!("{} broke the connection", endpoint.engine)))
}
