//! Decides which models run. All its state is under one lock, which is never held across a wait.
//!
//! Whatever happens changes that state, and `settle` then does what follows from it.

mod admission;
mod entry;
mod handle;
mod monitor;
mod refusal;
mod settle;
mod timeline;
mod view;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, broadcast};

use crate::failure::Failure;
use crate::memory::{Gpu, GpuMemory, Pool, Rooms};
use crate::process::{Standby, Standbys};
use crate::spec::{Engine, Launch, ModelSpec, Server, Setup};
use crate::{lock, log};
pub(crate) use admission::Ticket;
use entry::Entry;
pub(crate) use handle::Handle;
pub(crate) use refusal::Refusal;
pub(crate) use view::{Event, ModelState, View};

/// Carries out what the scheduler decides. Each function spawns a task, and returns at once.
pub(crate) struct Runner {
    /// One life of a model.
    pub(crate) run: fn(Handle),
    /// Prepares for the first start of a model that is new or has changed.
    pub(crate) stand_by: fn(Arc<Scheduler>, Arc<ModelSpec>),
}

pub(crate) struct Scheduler {
    runner: Runner,
    state: Mutex<State>,
    pub(crate) standbys: Standbys,
    events: broadcast::Sender<Event>,
    /// Asks the monitor to look at the memory now.
    resurvey: Notify,
}

struct State {
    server: Arc<Server>,
    models: BTreeMap<String, Entry>,
    rooms: Rooms,
    gpus: Vec<Gpu>,
    closing: bool,
    tickets: u64,
    /// When an engine last gave memory back.
    released: Option<Instant>,
    /// Why the config was last not reloaded, until it is.
    config_error: Option<Failure>,
}

impl Scheduler {
    pub(crate) async fn start(setup: Setup, runner: Runner) -> Arc<Self> {
        let state = State {
            server: Arc::new(setup.server.clone()),
            models: BTreeMap::new(),
            rooms: Rooms::new(),
            gpus: Vec::new(),
            closing: false,
            tickets: 0,
            released: None,
            config_error: None,
        };
        let (state, events) = (Mutex::new(state), broadcast::Sender::new(256));
        let scheduler =
            Arc::new(Self { runner, state, standbys: Standbys::default(), events, resurvey: Notify::new() });
        scheduler.survey().await;
        scheduler.apply(setup);
        tokio::spawn(Arc::clone(&scheduler).monitor());
        tokio::spawn(Arc::clone(&scheduler).tick());
        scheduler
    }

    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let outcome = change(&mut state);
        let starts = state.settle(self);
        drop(state);
        // A runtime that is shutting down drops a task at once, and a handle takes the lock as it is dropped.
        starts.into_iter().for_each(self.runner.run);
        outcome
    }

    pub(crate) fn server(&self) -> Arc<Server> {
        Arc::clone(&lock(&self.state).server)
    }

    /// Follows a new setup. A model whose engine would start as before keeps running.
    pub(crate) fn apply(self: &Arc<Self>, Setup { server, models, .. }: Setup) {
        let fresh = self.update(|state| {
            state.server = Arc::new(server);
            for (name, entry) in &mut state.models {
                if !entry.is_removed && models.iter().all(|spec| spec.name != *name) {
                    entry.remove();
                }
            }
            let mut fresh = Vec::new();
            for spec in models.into_iter().map(Arc::new) {
                let is_fresh = match state.models.get_mut(&spec.name) {
                    Some(entry) => entry.respecify(Arc::clone(&spec)),
                    None => state.models.insert(spec.name.clone(), Entry::new(Arc::clone(&spec))).is_none(),
                };
                fresh.extend(is_fresh.then_some(spec));
            }
            fresh
        });
        fresh.into_iter().for_each(|spec| (self.runner.stand_by)(Arc::clone(self), spec));
        self.resurvey.notify_one();
    }

    /// `found` is the engine that a start of `spec` would choose, with its standby if it has one.
    pub(crate) fn keep_standby(self: &Arc<Self>, spec: &ModelSpec, found: Option<(Engine, Option<Arc<Standby>>)>) {
        self.update(|state| {
            let Some(entry) = state.models.get_mut(&spec.name).filter(|entry| entry.is_current(spec)) else { return };
            let (engine, standby) = found.unzip();
            // Until now it kept the standby of its last config, which may well be the same one.
            if entry.run.as_ref().is_none_or(|run| !entry.is_current(&run.spec)) || entry.standby.is_none() {
                entry.standby = standby.flatten().filter(|_| entry.trusts_standby);
            }
            (entry.engine, entry.changed) = (entry.engine.or(engine), true);
        });
    }

    pub(crate) fn set_config_error(&self, failure: Option<Failure>) {
        let mut state = lock(&self.state);
        if state.config_error != failure {
            failure.iter().for_each(|failure| log::failure("", failure));
            state.config_error = failure;
            let _ = self.events.send(state.config_event());
        }
    }

    pub(crate) fn has_config_error(&self) -> bool {
        lock(&self.state).config_error.is_some()
    }

    pub(crate) fn has_unified_gpu(&self) -> bool {
        lock(&self.state).gpus.iter().any(|gpu| gpu.memory == GpuMemory::Unified)
    }

    /// What neither a model nor another program has of a pool.
    pub(crate) fn unclaimed(&self, pool: Pool) -> u64 {
        let state = lock(&self.state);
        let claimed = state.models.values().filter_map(|entry| entry.run.as_ref()?.claim.get(&pool)).sum();
        state.rooms.get(&pool).map_or(0, |room| room.usable.saturating_sub(claimed))
    }

    /// The value of `CUDA_VISIBLE_DEVICES` for a model on these GPUs, or `None` to leave it as it is.
    pub(crate) fn visible_gpus(&self, launch: &Launch, numbers: &[u32]) -> Option<String> {
        let (state, order) = (lock(&self.state), launch.devices.as_deref().unwrap_or(numbers));
        let has_no_room = |n: u32| state.rooms.get(&Pool::Gpu(n)).is_some_and(|room| room.total == 0);
        let names = order
            .iter()
            .filter(|n| numbers.contains(n) || has_no_room(**n))
            .filter_map(|&n| state.gpus.get(n as usize));
        let names: Vec<_> = names.map(|gpu| gpu.name.as_str()).collect();
        (!names.is_empty() || launch.devices.is_some()).then(|| names.join(","))
    }

    /// Whether the server takes requests, and has tried each model that it preloads.
    pub(crate) fn is_ready(&self) -> bool {
        let state = lock(&self.state);
        !state.closing && state.models.values().all(|entry| !entry.is_preloading)
    }

    /// One model's failure, if every model is preloaded and has failed.
    pub(crate) fn outage(&self) -> Option<Failure> {
        let state = lock(&self.state);
        let failures = state.models.values().filter(|entry| !entry.is_removed).map(Entry::outage);
        failures.collect::<Option<Vec<_>>>()?.first().copied().cloned()
    }

    /// Looks again at each preloaded model that has failed. No engine starts on files that one has failed on.
    pub(crate) fn retry_failed(self: &Arc<Self>) {
        let has_failed = |entry: &&mut Entry| entry.spec.preload && entry.setback.is_some() && !entry.is_removed;
        self.update(|state| state.models.values_mut().filter(has_failed).for_each(|entry| entry.is_wanted = true));
    }

    /// Waits until each model that is to start has done so or failed, and each that has left the config is gone.
    pub(crate) async fn settled(&self) {
        let is_backing_off = |entry: &Entry| entry.setback.as_ref().is_some_and(|setback| setback.until.is_some());
        let is_settled = |entry: &Entry| !entry.is_removed && (!entry.is_wanted || is_backing_off(entry));
        let settled = self.until(|state| state.closing || state.models.values().all(is_settled));
        let _ = tokio::time::timeout(self.server().max_wait, settled).await;
    }

    /// Refuses new requests. Each model stops once those that it has are answered.
    pub(crate) fn close(self: &Arc<Self>) {
        self.update(|state| state.closing = true);
    }

    /// Stops every model now.
    pub(crate) fn abort(self: &Arc<Self>) {
        self.update(|state| {
            state.closing = true;
            for entry in state.models.values_mut() {
                entry.refuse_all(&Refusal::closing());
                entry.stop("the server is shutting down");
            }
        });
    }

    /// Waits until no model runs and no request is left.
    pub(crate) async fn emptied(&self) {
        let is_empty = |entry: &Entry| entry.run.is_none() && entry.waiters.is_empty() && entry.holders.is_empty();
        self.until(|state| state.models.values().all(is_empty)).await;
    }

    /// Stops a model once its requests are answered, and forgets its failure.
    pub(crate) async fn unload(self: &Arc<Self>, name: &str) {
        let Some(run) = self.update(|state| state.models.get_mut(name).map(Entry::unload)) else { return };
        let is_over =
            |state: &State| state.models.get(name).is_none_or(|entry| entry.run.is_none() || entry.runs != run);
        let _ = tokio::time::timeout(self.server().max_wait, self.until(is_over)).await;
    }

    async fn until(&self, holds: impl Fn(&State) -> bool) {
        while !holds(&lock(&self.state)) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Timers are only ever compared with the clock, so this is all that they need.
    async fn tick(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            self.update(|state| {
                // These change too often for an event each time.
                for entry in state.models.values_mut() {
                    let figures = (entry.waiters.len(), entry.holders.len(), entry.standby.as_ref().map(|s| s.state()));
                    entry.changed |= std::mem::replace(&mut entry.published, figures) != figures;
                }
            });
        }
    }
}
