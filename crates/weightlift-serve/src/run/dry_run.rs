//! Has an engine's own parser read the command line that a start would give it.

use std::io;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attempt::{cannot_prepare, cannot_run};
use super::standby::likely_standby;
use crate::diagnosis::{Diagnosis, Ending, ExitEvidence, diagnose};
use crate::engines::{Environment, Install, Job, Model, StartContext, environment};
use crate::failure::{Failure, Phase, Result};
use crate::log;
use crate::process::{Process, Standby};
use crate::scheduler::RunHandle;
use crate::spec::{ModelSpec, Server};

/// Fails if a rollout has new `args` that the engine is sure to refuse. Otherwise the version that serves might be
/// stopped to make room for a typo.
pub(super) async fn check_new_args(handle: &RunHandle, model: &Model) -> Result<()> {
    if handle.spec.launch.args.is_empty() || !handle.changes_args() {
        return Ok(());
    }
    log::info(&handle.spec.name, format!("having {} parse the new `args`", model.install.engine));
    let dry_run = DryRun::new(&handle.spec, model, &handle.server)?;
    let standby = likely_standby(&handle.scheduler, &handle.spec.launch, &model.install);
    match tokio::time::timeout(handle.server.stall_timeout, dry_run.verdict(standby)).await {
        Ok(Err(Diagnosis { failure, is_certain: true })) => Err(failure),
        _ => Ok(()),
    }
}

/// A start of an engine that ends once its arguments have been parsed.
pub(crate) struct DryRun<'a> {
    name: &'a str,
    pub(crate) install: &'a Install,
    pub(crate) environment: Environment,
    job: Job,
}

impl<'a> DryRun<'a> {
    pub(crate) fn new(
        ModelSpec { name, launch, .. }: &'a ModelSpec,
        model: &'a Model,
        server: &Server,
    ) -> Result<Self> {
        let Model { install, shape, .. } = model;
        let (driver, cache) = (install.engine.driver(), &server.cache_dir);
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

    /// Forks the engine from `standby`, if there is one. Dropping the future kills the engine.
    pub(crate) async fn verdict(&self, standby: Option<Arc<Standby>>) -> Result<(), Diagnosis> {
        if standby.is_some() {
            match self.attempt(standby).await {
                // The standby or the fork may be to blame.
                Err(Diagnosis { is_certain: false, .. }) => {}
                verdict => return verdict,
            }
        }
        self.attempt(None).await
    }

    async fn attempt(&self, standby: Option<Arc<Standby>>) -> Result<(), Diagnosis> {
        let began = Instant::now();
        let uncertain = |failure: Failure| Diagnosis { failure: failure.during(Phase::Load), is_certain: false };
        let prepared = Process::new(self.name, &self.environment);
        let mut process = prepared.map_err(|error| uncertain(cannot_prepare(self.install.engine, &error)))?;
        let ran = self.run(&mut process, standby).await;
        let (phase, status) = ran.map_err(|error| uncertain(cannot_run(self.install, &error)))?;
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
