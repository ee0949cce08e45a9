//! Has the engines check the `args` of all of a setup's models, a few at a time.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

use crate::engines::{Engine, Model};
use crate::failure::Result;
use crate::process::{Standby, Standbys};
use crate::run::{DryRun, wants_standby};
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
        let dry_run = DryRun::new(spec, model, server)?;
        let _permit = self.permits.acquire().await;
        let verdict = dry_run.verdict(self.standby(spec, &dry_run));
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
