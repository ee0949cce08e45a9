//! Decides which models run, and lets requests through to them.
//!
//! Every decision is made in `policy`, a state machine with no clock and no I/O. The other files are the shell around
//! it. They turn what happens into its inputs, and carry out the actions that it returns. The policy and the shell's
//! own state are under one lock, which is never held across an `await`.

mod handle;
mod ids;
mod monitor;
mod policy;
mod refusal;
mod shell;
mod standby;
mod ticket;
mod timeline;
mod view;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub(crate) use handle::{Grant, PhaseGuard, RunCommands, RunHandle};
use policy::Input;
pub(crate) use policy::{AdapterStatus, Files, RunCommand, SwapKey};
pub(crate) use refusal::Refusal;
use shell::Shell;
pub(crate) use ticket::{CLIENT_CLOSED_REQUEST, Ticket};
pub(crate) use timeline::CompileCache;
use tokio::sync::{Notify, broadcast};
pub(crate) use view::{ModelState, ModelView, RolloutState, ServerSentEvent};
use weightlift::ErrorCode;

use crate::engines::Launch;
use crate::failure::Failure;
use crate::histograms::ModelHistograms;
use crate::memory::{Pool, PoolCapacities};
use crate::process::{Endpoint, Standbys};
use crate::spec::{ModelSpec, Server, Setup};
use crate::support::lock;

/// How often the policy is told that time has passed, which is how late a timeout may be noticed.
const TICK_INTERVAL: Duration = Duration::from_millis(100);
/// A subscriber that falls behind by more events than this is disconnected.
const EVENT_BACKLOG: usize = 256;

/// The work that the scheduler hands out. Each function spawns a task, and returns at once.
pub(crate) struct Runner {
    /// Starts a model's engine, and looks after it until it has ended.
    pub(crate) run: fn(RunHandle, RunCommands),
    /// Starts the standby for a model that is new or has changed, and passes it to [`Scheduler::keep_standby`].
    pub(crate) prepare_standby: fn(Arc<Scheduler>, Arc<ModelSpec>),
}

pub(crate) struct Scheduler {
    runner: Runner,
    shell: Mutex<Shell>,
    pub(crate) standbys: Standbys,
    events: broadcast::Sender<ServerSentEvent>,
    /// Wakes the monitor, which then measures the memory.
    measurement_wanted: Notify,
    /// Wakes the tasks that wait for a condition, after each step of the policy.
    stepped: Notify,
}

impl Scheduler {
    pub(crate) async fn start(setup: Setup, runner: Runner) -> Arc<Self> {
        let scheduler = Arc::new(Self {
            runner,
            shell: Mutex::new(Shell::new(setup.server.clone())),
            standbys: Standbys::default(),
            events: broadcast::Sender::new(EVENT_BACKLOG),
            measurement_wanted: Notify::new(),
            stepped: Notify::new(),
        });
        // A preloaded model starts as soon as it is configured, and needs to know the memory by then.
        scheduler.measure_memory().await;
        scheduler.apply(setup);
        tokio::spawn(Arc::clone(&scheduler).monitor_memory());
        tokio::spawn(Arc::clone(&scheduler).send_ticks());
        scheduler
    }

    async fn send_ticks(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TICK_INTERVAL).await;
            self.send(Input::Tick);
            lock(&self.shell).publish_changed_gauges(&self.events);
        }
    }

    /// Follows a new config. A running model whose engine would start differently is rolled out.
    pub(crate) fn apply(self: &Arc<Self>, setup: Setup) {
        self.send(Input::Configure { server: Box::new(setup.server), models: setup.models });
    }

    /// Records why the config could not be reloaded, or with `None` that it could.
    pub(crate) fn set_config_error(self: &Arc<Self>, error: Option<Failure>) {
        self.send(Input::ConfigError(error));
    }

    /// Looks at the files of each running model, and rolls out those that have changed.
    pub(crate) fn recheck(self: &Arc<Self>) {
        self.send(Input::Recheck);
    }

    /// Waits until no rollout is under way, and returns the first that has failed. Gives up after `max_wait`.
    pub(crate) async fn wait_for_rollouts(&self) -> Result<(), Failure> {
        let max_wait = self.server().max_wait;
        if tokio::time::timeout(max_wait, self.wait_until(|shell| shell.policy.is_settled())).await.is_err() {
            let message = format!("a rollout has not ended after {} s", max_wait.as_secs_f64());
            return Err(Failure::new(ErrorCode::Unavailable, message, "it goes on, and GET /api/models shows how"));
        }
        lock(&self.shell).policy.rollout_failure().map_or(Ok(()), Err)
    }

    /// Tries each model and each rollout that has failed again. After a permanent failure, an engine starts only if
    /// the files have changed.
    pub(crate) fn retry_failed(self: &Arc<Self>) {
        self.send(Input::RetryFailed);
    }

    /// Starts a model as `load` does, and returns its name without waiting.
    pub(crate) fn begin_load(self: &Arc<Self>, name: &str) -> Result<String, Refusal> {
        self.send_with(|shell| match shell.policy.loadable(name) {
            Ok(model) => (Some(Input::Start(model.clone())), Ok(model)),
            Err(refusal) => (None, Err(refusal)),
        })
    }

    /// Stops a model once its admitted requests have ended, and forgets its failure. With `disables`, it stays stopped
    /// until it is loaded or enabled.
    ///
    /// This takes effect at once. The future that it returns only waits for the engine's end, up to `max_wait`.
    pub(crate) fn unload<'a>(self: &'a Arc<Self>, name: &str, disables: bool) -> impl Future<Output = ()> + use<'a> {
        let input = Input::Unload { model: name.into(), disables };
        let runs = self.send_with(|shell| (Some(input), shell.policy.runs_of(name)));
        let ended = self.wait_until(move |shell| runs.iter().all(|run| !shell.runs.contains_key(run)));
        async move { drop(tokio::time::timeout(self.server().max_wait, ended).await) }
    }

    /// Lets a model that an operator has disabled take requests again, and returns its name.
    pub(crate) fn enable(self: &Arc<Self>, name: &str) -> Result<String, Refusal> {
        self.send_with(|shell| match shell.policy.loadable(name) {
            Ok(model) => (Some(Input::Enable(model.clone())), Ok(model)),
            Err(refusal) => (None, Err(refusal)),
        })
    }

    /// Refuses new requests. Each model stops once the requests that it has are answered.
    pub(crate) fn close(self: &Arc<Self>) {
        self.send(Input::Close);
    }

    /// Refuses the queued requests too, and stops every model now.
    pub(crate) fn abort(self: &Arc<Self>) {
        self.send(Input::Abort);
    }

    /// Waits until each model that is to start has done so or failed, and each that has left the config is gone.
    /// Gives up after `max_wait`.
    pub(crate) async fn wait_for_config(&self) {
        let applied = self.wait_until(|shell| shell.policy.has_applied_config());
        let _ = tokio::time::timeout(self.server().max_wait, applied).await;
    }

    /// Waits until no model runs and no request is left.
    pub(crate) async fn wait_until_empty(&self) {
        self.wait_until(|shell| shell.policy.is_empty()).await;
    }

    async fn wait_until(&self, condition: impl Fn(&Shell) -> bool) {
        loop {
            // This is made before the check, so that a step just after the check still ends the wait.
            let stepped = self.stepped.notified();
            if condition(&lock(&self.shell)) {
                return;
            }
            stepped.await;
        }
    }
}

/// Questions about the state. None of them changes it.
impl Scheduler {
    pub(crate) fn server(&self) -> Arc<Server> {
        Arc::clone(lock(&self.shell).policy.server())
    }

    pub(crate) fn has_config_error(&self) -> bool {
        lock(&self.shell).policy.config_error().is_some()
    }

    /// Whether the server takes requests, and each preloaded model has started or failed once.
    pub(crate) fn is_ready(&self) -> bool {
        lock(&self.shell).policy.is_ready()
    }

    /// Returns why the first model cannot answer, if none can because each has failed or is disabled.
    pub(crate) fn outage(&self) -> Option<Failure> {
        lock(&self.shell).policy.outage()
    }

    /// Returns the name of the model that serves `name`, which may be one of its aliases or adapters.
    pub(crate) fn resolve_model(&self, name: &str) -> Result<String, Refusal> {
        lock(&self.shell).policy.route(Some(name)).map(|route| route.model)
    }

    /// Returns each model that takes requests, with its engine. Using one starts no model and resets no timer.
    pub(crate) fn live_endpoints(&self) -> Vec<(String, Arc<Endpoint>)> {
        let shell = lock(&self.shell);
        let endpoint = |(name, run): (&str, _)| Some((name.into(), shell.runs.get(&run)?.endpoint.clone()?));
        shell.policy.live_runs().filter_map(endpoint).collect()
    }

    pub(crate) fn histograms(&self, model: &str) -> ModelHistograms {
        lock(&self.shell).histograms.of(model).clone()
    }

    pub(crate) fn views(&self) -> Vec<ModelView> {
        lock(&self.shell).views(Instant::now())
    }

    pub(crate) fn view(&self, name: &str) -> Option<ModelView> {
        lock(&self.shell).view(name, Instant::now())
    }

    /// Returns events that describe the whole present state, and a receiver of every event after them.
    pub(crate) fn subscribe(&self) -> (Vec<ServerSentEvent>, broadcast::Receiver<ServerSentEvent>) {
        let shell = lock(&self.shell);
        let mut events: Vec<_> = shell.views(Instant::now()).iter().map(ServerSentEvent::model).collect();
        events.push(ServerSentEvent::config(shell.policy.config_error()));
        (events, self.events.subscribe())
    }

    /// Returns the size of each memory pool.
    pub(crate) fn capacities(&self) -> PoolCapacities {
        lock(&self.shell).policy.capacities().clone()
    }

    /// Returns how many bytes of a pool neither a model nor another program has.
    pub(crate) fn unreserved(&self, pool: Pool) -> u64 {
        lock(&self.shell).policy.unreserved(pool)
    }

    /// Whether a GPU uses the host's memory.
    pub(crate) fn has_unified_gpu(&self) -> bool {
        lock(&self.shell).policy.has_unified_gpu()
    }

    /// Returns `CUDA_VISIBLE_DEVICES` for a model with memory on the GPUs `granted`, or `None` to leave it as it is.
    pub(crate) fn visible_gpus(&self, launch: &Launch, granted: &[u32]) -> Option<String> {
        let shell = lock(&self.shell);
        // Nothing is granted on a GPU whose memory is the host's or cannot be read, but the config may still name it.
        let is_unmetered =
            |number| shell.policy.capacities().get(&Pool::Gpu(number)).is_some_and(|room| room.total == 0);
        let order = launch.devices.as_deref().unwrap_or(granted);
        let names: Vec<_> = order
            .iter()
            .filter(|number| granted.contains(number) || is_unmetered(**number))
            .filter_map(|&number| shell.gpu_names.get(number as usize).map(String::as_str))
            .collect();
        (!names.is_empty() || launch.devices.is_some()).then(|| names.join(","))
    }
}
