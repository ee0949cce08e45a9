//! What goes into a step of the policy, and what comes out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::files::Files;
use crate::engines::Engine;
use crate::failure::{Failure, Phase};
use crate::memory::{GpuMemory, MemoryNeed, Reservation};
use crate::scheduler::ids::{RequestId, RunId, Time};
use crate::scheduler::view::FetchProgress;
use crate::scheduler::{CompileCache, Refusal};
use crate::spec::{ModelSpec, Server};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RequestKind {
    Inference,
    /// An operator's request to start the model, whatever its last failure was.
    Load,
}

/// What the name in a request stands for.
#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) model: String,
    pub(crate) adapter: Option<String>,
}

/// What the system says about its memory. Measuring takes time, during which runs can start and end.
pub(crate) struct Measurement {
    pub(crate) began: Instant,
    /// The host's free and total bytes, where the system says.
    pub(crate) host: Option<(u64, u64)>,
    /// Each GPU in the order of its number, or `None` if the driver is absent or has failed.
    pub(crate) gpus: Option<Vec<GpuMemory>>,
    /// What each run's processes hold. A pool in which they cannot be seen is left out, and inside most containers
    /// they cannot be seen on any GPU.
    pub(crate) runs: BTreeMap<RunId, Reservation>,
}

/// What has become of each adapter that a run was asked to serve.
#[derive(Default)]
pub(crate) struct AdapterStatus {
    pub(crate) served: BTreeSet<String>,
    /// An adapter whose new files could not be fetched is both here and among those that are served.
    pub(crate) errors: BTreeMap<String, Failure>,
}

/// Two runs have the same key if the engines that they would start differ only in their weights.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct SwapKey {
    /// A digest of the tensors' names, shapes and types.
    pub(crate) tensors: String,
    /// A digest of each other thing that the engine depends on, by the name that the log gives it.
    pub(crate) others: BTreeMap<String, String>,
}

/// Something that has happened outside the policy.
pub(crate) enum Input {
    /// Time has passed. The interval between ticks bounds how late a timeout is noticed.
    Tick,
    /// This is now the whole config.
    Configure {
        server: Box<Server>,
        models: Vec<ModelSpec>,
    },
    /// The config was read again, and this is what was wrong with it, if anything.
    ConfigError(Option<Failure>),
    /// The engine for a model whose config names none was worked out ahead of its first start.
    EngineChosen {
        spec: Arc<ModelSpec>,
        engine: Engine,
    },
    /// The policy answers with one `Admit` or one `Refuse`, unless the request ends first.
    RequestArrived {
        request: RequestId,
        route: Route,
        kind: RequestKind,
    },
    /// The reply is complete, or the client has gone. This follows every `RequestArrived` once.
    RequestEnded {
        request: RequestId,
        model: String,
        /// The HTTP status to count in the metrics, or `None` for a request that is not counted.
        status: Option<u16>,
        /// How long it was queued.
        waited: Duration,
    },
    Run(RunId, RunReport),
    Measured(Measurement),
    /// An operator asks to stop this model once its admitted requests have ended, and to forget its failure.
    Unload {
        model: String,
        /// Whether it is to stay stopped when requests come.
        disables: bool,
    },
    /// An operator asks to start this model whatever its last failure was, and does not wait for that.
    Start(String),
    /// An operator lets this model take requests again.
    Enable(String),
    /// An operator asks to roll out each running model whose files have changed.
    Recheck,
    /// Each model and each rollout that has failed is to be tried again.
    RetryFailed,
    /// A shutdown begins. Requests that have arrived are still served, and new ones are refused.
    Close,
    /// The shutdown waits no longer. Every run is stopped at once.
    Abort,
}

/// What a run tells the policy about itself.
///
/// A start that succeeds reports `Opened`, `NeedsMemory`, `Launched`, `Adapters` and `Ready`, in that order. `Failed`
/// can come at any point, and `Ended` always comes last. A run that is given another's engine leaves out `Launched`.
pub(crate) enum RunReport {
    PhaseBegan(Phase),
    PhaseEnded(Phase),
    CompileCache(CompileCache),
    Opened {
        engine: Engine,
        files: Files,
    },
    Fetching(FetchProgress),
    /// The weights are on this machine and have been checked, as far as that can be done without the engine.
    Fetched,
    /// Which engines the run could take over. It comes before `NeedsMemory`, if at all.
    HasSwapKey(SwapKey),
    /// The run waits for `GrantMemory` or `HandOverEngine`. `floor` is what stays reserved even if the engine is
    /// measured at less.
    NeedsMemory {
        need: MemoryNeed,
        floor: Reservation,
    },
    /// An engine process was started. A start that fails from a standby reports this again for its second attempt.
    Launched {
        from_standby: bool,
    },
    /// The engine that the run was given did not take its weights, and has exited. The run waits for `GrantMemory`.
    SwapFailed(String),
    /// The engine can take the weights of another run with the same key. It comes before `Ready`, if at all.
    AcceptsSwaps,
    /// The engine has these adapters. This also answers `SyncAdapters`.
    Adapters(AdapterStatus),
    /// Answers `SyncAdapters` with the reason why that takes a new engine.
    AdaptersNeedRestart(String),
    /// The engine has made a token, and takes requests.
    Ready,
    /// The engine has died or stopped answering. `Failed` follows, once the cause has been found in its log.
    Crashed,
    /// The run stops by itself after this.
    Failed(Failure),
    /// Its last process has exited, and its memory is free.
    Ended,
}

/// Something that the policy wants done.
pub(crate) enum Action {
    StartRun {
        run: RunId,
        spec: Arc<ModelSpec>,
        /// The fingerprint of the files to serve, if the run brings an earlier version back.
        restores: Option<String>,
    },
    /// Answers `NeedsMemory`. A run that is to get none is told to stop instead.
    GrantMemory {
        run: RunId,
        reservation: Reservation,
    },
    /// Answers the `NeedsMemory` of `to` with the engine of `from`, which has no requests and is to end without it.
    HandOverEngine {
        from: RunId,
        to: RunId,
    },
    Command(RunId, RunCommand),
    /// Forward the request to this run's engine.
    Admit {
        request: RequestId,
        run: RunId,
    },
    Refuse {
        request: RequestId,
        refusal: Refusal,
    },
    /// The model is new or starts differently now, so get a standby process ready for it.
    PrepareStandby(Arc<ModelSpec>),
    /// The model has left the config, and needs its standby no longer.
    ReleaseStandby(String),
    /// Send a `Measured` input soon.
    MeasureMemory,
    /// A start has succeeded after this long.
    CountStart {
        model: String,
        seconds: f64,
    },
    /// `model` is empty for what concerns the whole server.
    Log {
        model: String,
        entry: LogEntry,
    },
    /// Tell the subscribers to events that this model's view has changed.
    PublishModel(String),
    /// Tell them that this model is gone.
    PublishRemoval(String),
    /// Tell them that the config's error has changed.
    PublishConfig,
}

/// An order to a run, which can come at any point in its life.
pub(crate) enum RunCommand {
    /// End the engine's processes, or call the start off.
    Stop {
        /// The GPU memory that the next engine may need. A driver frees it some time after the processes have gone,
        /// and the run waits for that before it ends.
        gpu_memory_to_await: Reservation,
    },
    /// Fetch this config's adapters, and have the running engine serve those and no others.
    SyncAdapters(Arc<ModelSpec>),
    /// End, and leave the engine running for another run. The shell sends this for `HandOverEngine`.
    HandOver,
}

pub(crate) enum LogEntry {
    Info(String),
    Warning(String),
    Failure(Failure),
}

/// The time of the step that is under way, and the actions that it has produced so far.
pub(super) struct Step {
    pub(super) time: Time,
    actions: Vec<Action>,
    changed_models: Vec<String>,
}

impl Step {
    pub(super) fn at(time: Time) -> Self {
        Self { time, actions: Vec::new(), changed_models: Vec::new() }
    }

    pub(super) fn now(&self) -> Instant {
        self.time.monotonic
    }

    pub(super) fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub(super) fn log(&mut self, model: &str, entry: LogEntry) {
        self.act(Action::Log { model: model.into(), entry });
    }

    /// Publishes the model's view at the end of the step, once however often this is called.
    pub(super) fn model_changed(&mut self, name: &str) {
        if self.changed_models.iter().all(|changed| changed != name) {
            self.changed_models.push(name.into());
        }
    }

    pub(super) fn into_actions(mut self) -> Vec<Action> {
        self.actions.extend(self.changed_models.into_iter().map(Action::PublishModel));
        self.actions
    }
}
