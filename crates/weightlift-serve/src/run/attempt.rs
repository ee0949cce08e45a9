//! Makes one attempt to bring an engine to its first token, and then watches the engine until it fails.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use weightlift::ErrorCode;

use super::progress::Progress;
use super::reports::Reports;
use super::{liveness, prefetch, readiness};
use crate::diagnosis::{Diagnosis, Ending, ExitEvidence, diagnose};
use crate::engines::{Engine, Environment, Install, Model, StartContext, Task};
use crate::failure::{Failure, Phase};
use crate::process::{Endpoint, Process, Standby, oom_kills};
use crate::scheduler::RunHandle;

/// The cause of a crash is looked for only in this last part of the log. Earlier errors did the engine no harm.
const CRASH_LOG_WINDOW: Duration = Duration::from_secs(15);

/// Everything that is needed to start an engine, once its memory has been granted.
pub(super) struct Attempt<'a> {
    pub(super) handle: &'a RunHandle,
    pub(super) model: &'a Model,
    pub(super) environment: Environment,
    /// The fraction of each of its GPUs that the engine may take, if it takes a fixed one.
    pub(super) gpu_share: Option<f64>,
    /// Whether all its memory was reserved on the host.
    pub(super) is_on_host: bool,
    /// The bytes that were reserved for its KV cache.
    pub(super) kv_cache: u64,
    /// Used as a one-time signal: it is "cancelled" when the fetch of the weights has ended.
    pub(super) fetched: &'a CancellationToken,
    /// Whether the engine can load the model only after the fetch has ended.
    pub(super) waits_for_fetch: bool,
}

enum StartError {
    /// The engine could not be started, for a reason that is known.
    NotStarted(Failure),
    /// The engine exited or was given up on, and the cause has to be found in its log.
    Ended(Ending),
}

/// An engine that has made its first token.
pub(super) struct ReadyEngine {
    pub(super) endpoint: Arc<Endpoint>,
    task: Task,
    /// Tells the requests under way why the engine died. Dropping it tells them that it was stopped.
    cause_of_death: watch::Sender<Option<Failure>>,
    /// How many processes the kernel had killed for lack of memory before the engine started.
    earlier_oom_kills: u64,
    /// Keeps the engine's files in the cache.
    _lease: Arc<weightlift::internal::Lease>,
}

impl Attempt<'_> {
    /// Starts the engine, and stores its process in `process`.
    ///
    /// If there is a `standby`, a Python process that has imported the engine already, the engine is forked from it.
    pub(super) async fn start(
        &self,
        standby: Option<Arc<Standby>>,
        process: &mut Option<Process>,
    ) -> Result<ReadyEngine, Diagnosis> {
        let engine = self.model.install.engine;
        let began = Instant::now();
        let earlier_oom_kills = oom_kills();
        let known = |failure: Failure| Diagnosis { failure, is_certain: true };
        let prepared = Process::new(&self.handle.spec.name, &self.environment);
        let process = process.insert(prepared.map_err(|error| known(cannot_prepare(engine, &error)))?);
        self.handle.launched(process.group(), standby.is_some());

        let adapters = self.model.adapters.iter().map(|adapter| adapter.name.clone()).collect();
        let (endpoint, cause_of_death) = Endpoint::new(engine, process, adapters);
        let progress = Progress::of(process, standby.clone());
        let mut phase = Phase::Imports;
        let outcome = tokio::select! {
            outcome = self.reach_first_token(process, standby, &endpoint, &mut phase) => outcome,
            ending = progress.stalled(self.handle.server.stall_timeout, self.fetched) => Err(StartError::Ended(ending)),
        };
        let diagnosis = match outcome {
            Ok(()) => {
                process.note_shared_memory().await;
                return Ok(ReadyEngine::new(endpoint, cause_of_death, self.model, earlier_oom_kills));
            }
            Err(StartError::NotStarted(failure)) => known(failure),
            Err(StartError::Ended(ending)) => {
                kill_and_diagnose(engine, process, ending, earlier_oom_kills, began).await
            }
        };
        Err(Diagnosis { failure: diagnosis.failure.during(phase), ..diagnosis })
    }

    /// Keeps `phase` up to date, so that the caller knows in which phase the start failed or stalled.
    async fn reach_first_token(
        &self,
        process: &mut Process,
        standby: Option<Arc<Standby>>,
        endpoint: &Endpoint,
        phase: &mut Phase,
    ) -> Result<(), StartError> {
        let install = &self.model.install;
        let context = StartContext {
            name: &self.handle.spec.name,
            launch: &self.handle.spec.launch,
            model: self.model,
            cache: &self.handle.server.cache_dir,
            socket: &endpoint.socket,
            gpu_share: self.gpu_share,
            is_on_host: self.is_on_host,
            kv_cache: self.kv_cache,
        };
        let _prefetch = prefetch::begin(&context, &self.environment);
        if install.engine.is_python() {
            self.import(process, standby).await?;
        }
        if self.waits_for_fetch {
            *phase = Phase::Fetch;
            // `ended` never returns for a process that has not been started yet.
            tokio::select! {
                () = self.fetched.cancelled() => {}
                status = process.ended() => return Err(StartError::Ended(Ending::Exited(status))),
            }
        }

        *phase = Phase::Load;
        let loading = self.handle.begin_phase(Phase::Load);
        let mut job = install.engine.job(&context).map_err(StartError::NotStarted)?;
        let reports = Reports::listen(&endpoint.socket, &mut job);
        process
            .run(&install.program, &self.environment, &job)
            .await
            .map_err(|error| StartError::NotStarted(cannot_run(install, &error)))?;
        let probe = async {
            reports.during(self.handle, readiness::listening(endpoint)).await;
            drop(loading);
            *phase = Phase::FirstToken;
            let _first_token = self.handle.begin_phase(Phase::FirstToken);
            readiness::first_token(endpoint, &self.handle.spec.name, self.model.shape.task).await
        };
        tokio::select! {
            outcome = probe => outcome.map_err(StartError::Ended),
            status = process.ended() => Err(StartError::Ended(Ending::Exited(status))),
        }
    }

    /// Starts a Python engine's process, and waits until it has done its imports.
    async fn import(&self, process: &mut Process, standby: Option<Arc<Standby>>) -> Result<(), StartError> {
        let install = &self.model.install;
        let _importing = self.handle.begin_phase(Phase::Imports);
        match standby {
            Some(standby) => process.fork(standby).map_err(|_| StartError::Ended(Ending::Exited(None)))?,
            None => process
                .begin(install, &self.environment)
                .map_err(|error| StartError::NotStarted(cannot_run(install, &error)))?,
        }
        match process.imported().await {
            true => Ok(()),
            false => Err(StartError::Ended(Ending::Exited(process.ended().await))),
        }
    }
}

impl ReadyEngine {
    pub(super) fn new(
        endpoint: Endpoint,
        cause_of_death: watch::Sender<Option<Failure>>,
        model: &Model,
        earlier_oom_kills: u64,
    ) -> Self {
        let (endpoint, _lease) = (Arc::new(endpoint), Arc::clone(&model.lease));
        Self { endpoint, task: model.shape.task, cause_of_death, earlier_oom_kills, _lease }
    }

    /// Returns only if the engine dies or stops answering, and then with the cause.
    pub(super) async fn watch(&self, handle: &RunHandle, process: &mut Process) -> Failure {
        let ready_at = Instant::now();
        let ending = tokio::select! {
            ending = liveness::unresponsive(handle, &self.endpoint, process.group(), self.task) => ending,
            status = process.ended() => Ending::Exited(status),
        };
        handle.crashed();
        let log_since = Instant::now().checked_sub(CRASH_LOG_WINDOW).map_or(ready_at, |recent| recent.max(ready_at));
        let diagnosis =
            kill_and_diagnose(self.endpoint.engine, process, ending, self.earlier_oom_kills, log_since).await;
        // The engine has worked on these files, so another start may well succeed, whatever the cause was.
        let failure = diagnosis.failure.during(Phase::Serving).retryable();
        self.cause_of_death.send_replace(Some(failure.clone()));
        failure
    }
}

/// Kills what is left of the engine, so that its log is complete, and looks for the cause of its end.
async fn kill_and_diagnose(
    engine: Engine,
    process: &mut Process,
    ending: Ending,
    earlier_oom_kills: u64,
    log_since: Instant,
) -> Diagnosis {
    process.end(Duration::ZERO).await;
    let oom_killed = oom_kills() > earlier_oom_kills;
    diagnose(ExitEvidence { engine, ending, oom_killed, log: process.output.since(log_since) })
}

/// Describes a failure to make the socket's folder, the output's pipe or the process group.
pub(super) fn cannot_prepare(engine: Engine, error: &io::Error) -> Failure {
    let message = format!("cannot prepare a process for {engine}: {error}");
    let hint = "set TMPDIR to a folder that this user may write to, check that /bin/sh exists, or raise `ulimit -n`";
    Failure::new(ErrorCode::Io, message, hint).during(Phase::Load).retryable()
}

/// Describes the system's refusal to start the engine's program.
pub(super) fn cannot_run(install: &Install, error: &io::Error) -> Failure {
    let message = format!("cannot start {}: {error}", install.program.display());
    let failure = match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => {
            let hint = "check that it is a program for this machine and may be run";
            Failure::new(ErrorCode::EngineMissing, message, hint)
        }
        _ => {
            let hint = "check that it is a program for this machine, or raise `ulimit -n` and `ulimit -u`";
            Failure::new(ErrorCode::EngineFailed, message, hint)
        }
    };
    failure.retryable()
}
