//! A run's side of the scheduler: it reports what happens to it, asks for memory, and receives commands.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::policy::{AdapterStatus, Files, Input, RunId, RunReport, SwapKey};
use super::shell::RunLink;
use super::standby::StandbySlot;
use super::view::FetchProgress;
use super::{CompileCache, RunCommand, Scheduler};
use crate::engines::{Engine, Environment, Install};
use crate::failure::{Failure, Phase, Result};
use crate::log;
use crate::memory::{MemoryNeed, Reservation};
use crate::process::{Endpoint, GroupId, Process, Standby};
use crate::spec::{ModelSpec, Server};
use crate::support::lock;

/// The scheduler's commands to one run, in the order in which it gave them.
///
/// A run must listen to these all the time. Once it has been told to stop, the futures of its handle never complete.
pub(crate) type RunCommands = mpsc::UnboundedReceiver<RunCommand>;

/// Dropping the handle tells the scheduler that the run has ended, and that its memory may be given to others.
pub(crate) struct RunHandle {
    id: RunId,
    pub(crate) scheduler: Arc<Scheduler>,
    /// The model's config at the time when the run began.
    pub(crate) spec: Arc<ModelSpec>,
    /// The server's config at the time when the run began.
    pub(crate) server: Arc<Server>,
    /// The fingerprint of the files to serve, if the run brings an earlier version back.
    pub(crate) restores: Option<String>,
}

/// The answer to a run that has asked for memory.
pub(crate) enum Grant {
    /// Start an engine in this.
    Memory(Reservation),
    /// Swap the weights into [`RunHandle::donated_engine`].
    Engine,
}

/// A phase on the start's timeline, which ends when this is dropped.
pub(crate) struct PhaseGuard<'a> {
    handle: &'a RunHandle,
    phase: Phase,
}

impl Drop for PhaseGuard<'_> {
    fn drop(&mut self) {
        self.handle.report(RunReport::PhaseEnded(self.phase));
    }
}

impl RunHandle {
    pub(super) fn new(
        scheduler: &Arc<Scheduler>,
        id: RunId,
        spec: Arc<ModelSpec>,
        server: Arc<Server>,
        restores: Option<String>,
    ) -> Self {
        Self { id, scheduler: Arc::clone(scheduler), spec, server, restores }
    }

    fn report(&self, report: RunReport) {
        self.scheduler.send(Input::Run(self.id, report));
    }

    /// Changes the run's link first, since the actions that follow from the report may use it.
    fn report_with(&self, report: RunReport, change: impl FnOnce(&mut RunLink)) {
        self.scheduler.send_with(|shell| {
            if let Some(link) = shell.runs.get_mut(&self.id) {
                change(link);
            }
            (Some(Input::Run(self.id, report)), ())
        });
    }

    pub(crate) fn begin_phase(&self, phase: Phase) -> PhaseGuard<'_> {
        self.report(RunReport::PhaseBegan(phase));
        PhaseGuard { handle: self, phase }
    }

    /// Reports where one of the engine's workers found its compiled code.
    pub(crate) fn found_compile_cache(&self, found: CompileCache) {
        self.report(RunReport::CompileCache(found));
    }

    /// Does `work` as a phase of the start, and marks its failure with that phase.
    pub(crate) async fn during<T>(&self, phase: Phase, work: impl Future<Output = Result<T>>) -> Result<T> {
        let _phase = self.begin_phase(phase);
        work.await.map_err(|failure| failure.during(phase))
    }

    /// Returns the engine that the config names for the model, or else the one that was last chosen for it.
    pub(crate) fn last_engine(&self) -> Option<Engine> {
        lock(&self.scheduler.shell).policy.engine_of(&self.spec.name)
    }

    /// Whether the run has the settings of the engine that serves, and starts only if the files have changed.
    pub(crate) fn only_looks_for_new_files(&self) -> bool {
        lock(&self.scheduler.shell).policy.only_looks_for_new_files(self.id)
    }

    /// Whether the run is to replace an engine that is serving with other `args`.
    pub(crate) fn changes_args(&self) -> bool {
        lock(&self.scheduler.shell).policy.changes_args(&self.spec)
    }

    pub(crate) fn is_only_model(&self) -> bool {
        lock(&self.scheduler.shell).policy.has_one_model()
    }

    /// Returns the most memory at which the model's earlier runs were measured.
    pub(crate) fn peak_memory(&self) -> Reservation {
        lock(&self.scheduler.shell).policy.peak_memory_of(&self.spec.name)
    }

    /// Reports that the model's files are open, and returns if the start is to go on.
    ///
    /// The run is told to stop instead if an engine has already failed permanently on these files, or serves them.
    pub(crate) async fn opened(&self, engine: Engine, files: Files) {
        self.report(RunReport::Opened { engine, files });
        self.go_on_if_starting().await;
    }

    async fn go_on_if_starting(&self) {
        if !lock(&self.scheduler.shell).policy.is_starting(self.id) {
            std::future::pending().await
        }
    }

    /// Reports how many of the weights' bytes have been fetched.
    pub(crate) fn fetching(&self, done: u64, total: u64) {
        self.report(RunReport::Fetching(FetchProgress { done: done.min(total), total }));
    }

    /// Reports that the weights have been fetched and checked.
    pub(crate) fn fetched(&self) {
        self.report(RunReport::Fetched);
    }

    /// Whether a request that was admitted to this run has not ended.
    pub(crate) fn has_requests(&self) -> bool {
        lock(&self.scheduler.shell).policy.has_requests(self.id)
    }

    /// Waits for memory, and returns what was granted. The run is told to stop instead if it is to get none.
    ///
    /// `floor` is what stays reserved even if the engine is measured at less.
    pub(crate) async fn reserve_memory(&self, need: MemoryNeed, floor: Reservation) -> Grant {
        self.await_grant(RunReport::NeedsMemory { need, floor }).await
    }

    /// Reports that the engine that the run was given has failed to take its weights and has exited, and waits as
    /// `reserve_memory` does.
    pub(crate) async fn swap_failed(&self, reason: String) -> Grant {
        self.await_grant(RunReport::SwapFailed(reason)).await
    }

    async fn await_grant(&self, report: RunReport) -> Grant {
        let (grant, granted) = oneshot::channel();
        self.report_with(report, |link| (link.grant, link.group) = (Some(grant), None));
        match granted.await {
            Ok(grant) => grant,
            Err(_) => std::future::pending().await,
        }
    }

    /// Returns the memory that is reserved for the run.
    pub(crate) fn reservation(&self) -> Reservation {
        lock(&self.scheduler.shell).policy.reservation_of(self.id)
    }

    /// Reports which engines the run could take over, before it asks for memory.
    pub(crate) fn has_swap_key(&self, key: SwapKey) {
        self.report(RunReport::HasSwapKey(key));
    }

    /// Whether the run has no memory yet, and might be given an engine with it.
    pub(crate) fn may_swap(&self) -> bool {
        lock(&self.scheduler.shell).policy.may_swap(self.id)
    }

    /// Reports that the run's engine can take the weights of another with the same key.
    pub(crate) fn accepts_swaps(&self) {
        self.report(RunReport::AcceptsSwaps);
    }

    /// Ends the run, and leaves its engine to the one that was given it.
    pub(crate) fn hand_over(self, engine: Option<Process>) {
        let shell = &mut *lock(&self.scheduler.shell);
        if let Some(heir) = shell.runs.values_mut().find(|link| link.donor == Some(self.id)) {
            heir.donated = engine;
        }
    }

    /// Takes the engine that the run was given, once its donor has ended. It is `None` if the run was given none, has
    /// taken it already, or if the engine died first. Nothing is lost if this is cancelled.
    pub(crate) async fn donated_engine(&self) -> Option<Process> {
        let donor = lock(&self.scheduler.shell).runs.get(&self.id)?.donor?;
        self.scheduler.wait_until(|shell| !shell.runs.contains_key(&donor)).await;
        lock(&self.scheduler.shell).runs.get_mut(&self.id)?.donated.take()
    }

    /// Returns the standby to fork this start from, and keeps it alive for the model's later starts.
    pub(crate) fn standby(&self, install: &Install, environment: &Environment) -> Option<Arc<Standby>> {
        if matches!(lock(&self.scheduler.shell).standbys.get(&self.spec.name)?, StandbySlot::Disabled) {
            return None;
        }
        let standby = self.scheduler.standbys.get(install, environment).ok()?;
        self.change_standby_slot(|slot| slot.hold(Some(Arc::clone(&standby))));
        Some(standby)
    }

    /// Makes the model start without a standby until its config changes.
    pub(crate) fn disable_standby(&self) {
        log::warn(&self.spec.name, "it starts only without a standby, so none is used until its config changes");
        self.change_standby_slot(|slot| *slot = StandbySlot::Disabled);
    }

    /// Does nothing once the run has been told to stop, since the slot may belong to a newer config by then.
    fn change_standby_slot(&self, change: impl FnOnce(&mut StandbySlot)) {
        let shell = &mut *lock(&self.scheduler.shell);
        if let Some(slot) = shell.standbys.get_mut(&self.spec.name).filter(|_| shell.policy.is_starting(self.id)) {
            change(slot);
        }
    }

    /// Reports that the engine's processes are being started in `group`, whose memory is measured from now on.
    pub(crate) fn launched(&self, group: GroupId, from_standby: bool) {
        self.report_with(RunReport::Launched { from_standby }, |link| link.group = Some(group));
    }

    /// Reports that the engine has made a token and has its adapters. It returns if requests go to `endpoint` now.
    pub(crate) async fn ready(&self, endpoint: Arc<Endpoint>, adapters: AdapterStatus) {
        self.report(RunReport::Adapters(adapters));
        self.go_on_if_starting().await;
        self.report_with(RunReport::Ready, |link| link.endpoint = Some(endpoint));
    }

    /// Answers a command to sync the adapters. The error says why that takes a new engine.
    pub(crate) fn adapters_synced(&self, outcome: Result<AdapterStatus, String>) {
        self.report(outcome.map_or_else(RunReport::AdaptersNeedRestart, RunReport::Adapters));
    }

    /// Reports that the engine has died, so that new requests wait for the next one while the cause is looked for.
    pub(crate) fn crashed(&self) {
        self.report(RunReport::Crashed);
    }

    /// Reports why the start has failed or the engine has died. The run then stops without being told to.
    pub(crate) fn failed(&self, failure: Failure) {
        self.report(RunReport::Failed(failure));
    }
}

impl Drop for RunHandle {
    fn drop(&mut self) {
        self.scheduler.send_with(|shell| {
            shell.runs.remove(&self.id);
            (Some(Input::Run(self.id, RunReport::Ended)), ())
        });
    }
}
