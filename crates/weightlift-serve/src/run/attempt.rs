//! One try at bringing an engine to its first token, and the watch on it after that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use weightlift::ErrorCode;

use super::progress::Progress;
use super::readiness;
use crate::diagnosis::{Diagnosis, Ending, Facts, diagnose};
use crate::engines::{Context, Environment, Install, Model};
use crate::failure::{Failure, Phase};
use crate::process::{Endpoint, Process, Standby, oom_kills};
use crate::scheduler::Handle;
use crate::spec::Engine;

/// An engine that has run for long has logged errors that did it no harm.
const RECENT: Duration = Duration::from_secs(15);

pub(super) struct Attempt<'a> {
    pub(super) handle: &'a Handle,
    pub(super) model: &'a Model,
    pub(super) environment: Environment,
    pub(super) gpu_share: Option<f64>,
    pub(super) is_on_host: bool,
    pub(super) kv_cache: u64,
    /// Set when the fetch has ended.
    pub(super) fetched: &'a CancellationToken,
    pub(super) waits_for_fetch: bool,
}

enum Stop {
    Refused(Failure),
    Ended(Ending),
}

pub(super) struct Running {
    endpoint: Arc<Endpoint>,
    death: watch::Sender<Option<Failure>>,
    oom_kills: u64,
}

async fn explain(engine: Engine, process: &mut Process, ending: Ending, oom_before: u64, from: Instant) -> Diagnosis {
    process.end(Duration::ZERO).await;
    diagnose(Facts { engine, ending, oom_killed: oom_kills() > oom_before, log: process.output.since(from) })
}

impl Attempt<'_> {
    pub(super) async fn make(
        &self,
        standby: Option<Arc<Standby>>,
        slot: &mut Option<Process>,
    ) -> Result<Running, Diagnosis> {
        let (handle, install, began, oom_kills) = (self.handle, &self.model.install, Instant::now(), oom_kills());
        let certain = |failure: Failure| Diagnosis { failure: failure.during(Phase::Load), is_certain: true };
        let process = Process::new(&handle.spec.name, &self.environment).map_err(|error| {
            let message = format!("cannot prepare a process for {}: {error}", install.engine);
            let hint =
                "set TMPDIR to a folder that this user may write to, check that /bin/sh exists, or raise `ulimit -n`";
            certain(Failure::new(ErrorCode::Io, message, hint).passing())
        })?;
        let process = slot.insert(process);
        handle.launched(process.group(), standby.is_some());

        let adapters = self.model.adapters.iter().map(|adapter| adapter.name.clone()).collect();
        let (endpoint, death) = Endpoint::new(install.engine, process, adapters);
        let (progress, mut phase) = (Progress::of(process, standby.clone()), Phase::Imports);
        let outcome = tokio::select! {
            outcome = self.bring_up(process, standby, &endpoint, &mut phase) => outcome,
            ending = progress.stalled(handle.server.stall_timeout, self.fetched) => Err(Stop::Ended(ending)),
        };
        match outcome {
            Ok(()) => Ok(Running { endpoint: Arc::new(endpoint), death, oom_kills }),
            Err(Stop::Refused(failure)) => Err(certain(failure.during(phase))),
            Err(Stop::Ended(ending)) => {
                let Diagnosis { failure, is_certain } =
                    explain(install.engine, process, ending, oom_kills, began).await;
                Err(Diagnosis { failure: failure.during(phase), is_certain })
            }
        }
    }

    async fn bring_up(
        &self,
        process: &mut Process,
        standby: Option<Arc<Standby>>,
        endpoint: &Endpoint,
        phase: &mut Phase,
    ) -> Result<(), Stop> {
        let Self { handle, model, environment, gpu_share, kv_cache, .. } = self;
        let (name, launch, install) = (&handle.spec.name, &handle.spec.launch, &model.install);
        let refused = |error| Stop::Refused(refusal(install, &error));
        if install.engine.is_python() {
            let _span = handle.span(Phase::Imports);
            match standby {
                Some(standby) => process.fork(standby).map_err(|_| Stop::Ended(Ending::Exited(None)))?,
                None => process.begin(install, environment).map_err(refused)?,
            }
            if !process.imported().await {
                return Err(Stop::Ended(Ending::Exited(process.ended().await)));
            }
        }
        if self.waits_for_fetch {
            tokio::select! {
                () = self.fetched.cancelled() => {}
                status = process.ended() => return Err(Stop::Ended(Ending::Exited(status))),
            }
        }

        *phase = Phase::Load;
        let (span, cache) = (handle.span(Phase::Load), &handle.server.cache_dir);
        let context = Context {
            name,
            launch,
            model,
            cache,
            socket: &endpoint.socket,
            gpu_share: *gpu_share,
            is_on_host: self.is_on_host,
            kv_cache: *kv_cache,
        };
        let job = install.engine.job(&context).map_err(Stop::Refused)?;
        process.run(&install.program, environment, &job).await.map_err(refused)?;
        let probe = async {
            readiness::listening(endpoint).await;
            drop(span);
            *phase = Phase::FirstToken;
            let _span = handle.span(Phase::FirstToken);
            readiness::first_token(endpoint, name, model.shape.embeds).await
        };
        tokio::select! {
            outcome = probe => outcome.map_err(Stop::Ended),
            status = process.ended() => Err(Stop::Ended(Ending::Exited(status))),
        }
    }
}

impl Running {
    /// Lets requests in, and returns only if the engine dies.
    pub(super) async fn serve(self, handle: &Handle, process: &mut Process) -> Failure {
        let ready = Instant::now();
        handle.ready(Arc::clone(&self.endpoint));
        let ending = Ending::Exited(process.ended().await);
        handle.dying();
        let from = Instant::now().checked_sub(RECENT).map_or(ready, |recent| recent.max(ready));
        let failure = explain(self.endpoint.engine, process, ending, self.oom_kills, from).await.failure;
        let failure = failure.during(Phase::Serving).passing();
        self.death.send_replace(Some(failure.clone()));
        failure
    }
}

/// For a process that the system refused to start.
fn refusal(install: &Install, error: &std::io::Error) -> Failure {
    let message = format!("cannot start {}: {error}", install.program.display());
    match error.kind() {
        std::io::ErrorKind::NotFound | std::io::ErrorKind::PermissionDenied => {
            let hint = "check that it is a program for this machine and may be run";
            Failure::new(ErrorCode::EngineMissing, message, hint).passing()
        }
        _ => {
            let hint = "check that it is a program for this machine, or raise `ulimit -n` and `ulimit -u`";
            Failure::new(ErrorCode::EngineFailed, message, hint).passing()
        }
    }
}
