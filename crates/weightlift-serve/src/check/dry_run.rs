//! Has an engine's own parser read the command line that a start would give it.

use std::collections::BTreeMap;
use std::io;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;
use weightlift::ErrorCode;

use crate::diagnosis::{Diagnosis, Ending, ExitEvidence, diagnose};
use crate::engines::{Engine, Environment, Install, Job, Model, StartContext, environment};
use crate::failure::{Failure, Phase, Result};
use crate::process::{Process, Standby, Standbys};
use crate::run::wants_standby;
use crate::spec::{ModelSpec, Setup};
use crate::support::lock;

/// A Python engine's imports take much memory, so no more than this many engines run at once.
const MAX_CONCURRENT: usize = 4;

/// Checks the `args` of one setup's models.
pub(super) struct DryRuns<'a> {
    setup: &'a Setup,
    permits: Semaphore,
    standbys: Standbys,
    /// Keeps each engine's latest standby for the next model, since the imports take far longer than the parsing.
    kept: Mutex<BTreeMap<Engine, Arc<Standby>>>,
}

impl<'a> DryRuns<'a> {
    pub(super) fn new(setup: &'a Setup) -> Self {
        let permits = Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from).min(MAX_CONCURRENT));
        Self { setup, permits, standbys: Standbys::default(), kept: Mutex::default() }
    }

    /// Fails as a start would if the engine refuses its arguments. Returns a warning if the engine gives no verdict.
    pub(super) async fn check(&self, spec: &ModelSpec, model: &Model) -> Result<Option<String>> {
        if spec.launch.args.is_empty() {
            return Ok(None);
        }
        let server = &self.setup.server;
        let dry_run = DryRun::new(spec, model, self.setup)?;
        let _permit = self.permits.acquire().await;
        let verdict = async {
            if let Some(standby) = self.standby(spec, &dry_run) {
                match dry_run.attempt(Some(standby)).await {
                    // The standby or the fork may be to blame.
                    Err(Diagnosis { is_certain: false, .. }) => {}
                    verdict => return verdict,
                }
            }
            dry_run.attempt(None).await
        };
        let Ok(verdict) = tokio::time::timeout(server.stall_timeout, verdict).await else {
            let (engine, seconds) = (model.install.engine, server.stall_timeout.as_secs_f64());
            return Ok(Some(format!(
                "`args` were not checked: {engine} took longer than `stall_timeout`, {seconds} s"
            )));
        };
        verdict.map(|()| None).map_err(|diagnosis| diagnosis.failure)
    }

    /// A standby imports more than a dry run needs, so it pays only if several models may share it.
    fn standby(&self, spec: &ModelSpec, DryRun { install, environment, .. }: &DryRun<'_>) -> Option<Arc<Standby>> {
        let is_shared = self.setup.models.iter().filter(|other| !other.launch.args.is_empty()).count() > 1;
        let standby =
            (is_shared && wants_standby(install, &spec.launch)).then(|| self.standbys.get(install, environment));
        let standby = standby?.ok()?;
        lock(&self.kept).insert(install.engine, Arc::clone(&standby));
        Some(standby)
    }
}

struct DryRun<'a> {
    name: &'a str,
    install: &'a Install,
    environment: Environment,
    job: Job,
}

impl<'a> DryRun<'a> {
    fn new(ModelSpec { name, launch, .. }: &'a ModelSpec, model: &'a Model, setup: &Setup) -> Result<Self> {
        let Model { install, shape, .. } = model;
        let (driver, cache) = (install.engine.driver(), &setup.server.cache_dir);
        let mut job = install.engine.job(&StartContext {
            name,
            launch,
            model,
            cache,
            // Nothing listens in a dry run, and nothing could here.
            socket: "/dev/null/engine.sock".as_ref(),
            gpu_share: None,
            is_on_host: true,
            kv_cache: driver.kv_cache_bytes(launch, shape),
        })?;
        let mut environment = environment(install, launch, cache, None);
        driver.make_dry_run(&mut job, &mut environment);
        Ok(Self { name, install, environment, job })
    }

    /// Dropping the future kills the engine.
    async fn attempt(&self, standby: Option<Arc<Standby>>) -> Result<(), Diagnosis> {
        let began = Instant::now();
        let cannot_run = |error: io::Error| {
            let message = format!("cannot start {}: {error}", self.install.program.display());
            let hint = "check that it is a program for this machine and may be run, and that TMPDIR can be written to";
            let failure = Failure::new(ErrorCode::EngineMissing, message, hint).during(Phase::Load);
            Diagnosis { failure, is_certain: false }
        };
        let mut process = Process::new(self.name, &self.environment).map_err(cannot_run)?;
        let (phase, status) = self.run(&mut process, standby).await.map_err(cannot_run)?;
        process.end(Duration::ZERO).await;
        if phase == Phase::Load && status.is_some_and(|status| status.success()) {
            return Ok(());
        }
        let (engine, log) = (self.install.engine, process.output.since(began));
        let diagnosis = diagnose(ExitEvidence { engine, ending: Ending::Exited(status), oom_killed: false, log });
        Err(Diagnosis { failure: diagnosis.failure.during(phase), ..diagnosis })
    }

    /// Returns the phase of a start in which the engine ended, and how.
    async fn run(
        &self,
        process: &mut Process,
        standby: Option<Arc<Standby>>,
    ) -> io::Result<(Phase, Option<ExitStatus>)> {
        if self.install.engine.is_python() {
            match standby {
                Some(standby) => process.fork(standby)?,
                None => process.begin(self.install, &self.environment)?,
            }
            if !process.imported().await {
                return Ok((Phase::Imports, process.ended().await));
            }
        }
        process.run(&self.install.program, &self.environment, &self.job).await?;
        Ok((Phase::Load, process.ended().await))
    }
}
