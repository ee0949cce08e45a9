//! What the policy knows of one run: its state, and the memory that it holds.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use super::files::Files;
use super::messages::{Action, AdapterStatus, LogEntry, RunCommand, Step, SwapKey};
use crate::engines::Engine;
use crate::memory::{MemoryNeed, Pool, Reservation};
use crate::scheduler::ids::RunId;
use crate::scheduler::view::FetchProgress;
use crate::spec::ModelSpec;

pub(super) struct Run {
    pub(super) id: RunId,
    pub(super) role: Role,
    /// The config that the run began with, or a later one that its engine has been able to follow.
    pub(super) spec: Arc<ModelSpec>,
    pub(super) state: RunState,
    /// Set once the files are open.
    pub(super) engine: Option<Engine>,
    pub(super) files: Files,
    pub(super) fetch: Option<FetchProgress>,
    pub(super) is_fetched: bool,
    pub(super) adapters: RunAdapters,
    pub(super) swap: SwapState,
    /// Whether its version is no longer wanted, so that it only finishes its requests.
    pub(super) is_superseded: bool,
    /// Whether the model's live run was stopped to make room for this one.
    pub(super) has_displaced_live_run: bool,
    /// Whether it brings an evicted model back. Unless a request waits for it, it then evicts no other.
    pub(super) is_returning: bool,
    pub(super) memory: RunMemory,
    /// How many requests were admitted to it and have not ended.
    pub(super) requests: usize,
    /// When it became ready or last finished a request, whichever is later.
    pub(super) last_used: Instant,
}

/// Why a run was begun.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// It starts the config's version of a model that has no engine.
    Start,
    /// It starts the config's version in place of the one that serves.
    Rollout(Trigger),
    /// It starts the last good version, since the config's has failed.
    Restore,
}

/// Why a rollout is to begin. The greater one wins if both apply.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trigger {
    /// Open the files, and go on only if they or the config differ from the live version's.
    Check,
    /// Start a new engine in any case.
    Restart,
}

#[derive(Default)]
pub(super) struct RunAdapters {
    pub(super) status: AdapterStatus,
    /// The config whose adapters the run is fetching and loading.
    pub(super) syncing_to: Option<Arc<ModelSpec>>,
}

/// A run's part in weight swaps.
#[derive(Default)]
pub(super) struct SwapState {
    pub(super) key: Option<SwapKey>,
    /// Whether its own engine has said that it can take other weights.
    pub(super) can_donate: bool,
    pub(super) progress: SwapProgress,
}

/// How far a run has come in taking another's engine.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum SwapProgress {
    #[default]
    NotBegun,
    /// This donor drains for it. That lapses if the donor is stopped or crashes.
    Awaits(RunId),
    /// It has the engine. `asked` is when it asked for memory, which stays its place in line if the swap fails.
    Received {
        asked: Instant,
    },
    Failed,
}

/// A run passes through these in order, and may skip some. Only a failed weight swap leads back, to
/// `WaitingForMemory`. The run is forgotten when it reports that it has ended.
pub(super) enum RunState {
    /// It opens the model's files, and estimates the memory that it needs.
    Opening,
    WaitingForMemory(MemoryRequest),
    /// It has its memory, and its engine is starting.
    Launching,
    /// It takes requests.
    Ready {
        since: Instant,
    },
    /// It takes no more requests, and is stopped when those that it has have ended or `drain_timeout` has passed.
    Draining {
        ready_since: Instant,
        since: Instant,
    },
    /// Its engine has died, and the cause is not known yet.
    Crashed {
        ready_since: Instant,
    },
    /// It has failed or was told to stop, and its processes may still hold memory.
    Stopping,
}

pub(super) struct MemoryRequest {
    pub(super) need: MemoryNeed,
    pub(super) since: Instant,
    /// Since when the run would not have fitted even if every other model had been stopped.
    pub(super) short_since: Option<Instant>,
}

#[derive(Default)]
pub(super) struct RunMemory {
    /// What it asked for.
    pub(super) need: Option<MemoryNeed>,
    /// What no other run may be given. It begins as the estimate, and then follows the measurements.
    pub(super) reserved: Reservation,
    /// The least to which measurements may lower `reserved`.
    pub(super) floor: Reservation,
    /// The latest measurement.
    pub(super) used: Reservation,
    /// The greatest measurement.
    pub(super) peak: Reservation,
}

/// Why a run is drained or stopped.
#[derive(Clone, Copy)]
pub(super) enum StopReason<'a> {
    Idle,
    /// The model with this name needs its memory.
    EvictedFor(&'a str),
    Reconfigured,
    /// A new version has taken over.
    Replaced,
    /// A new version does not fit beside it.
    Displaced,
    Disabled,
    Removed,
    Unloaded,
    Drained,
    /// So many requests are cut short.
    DrainTimedOut(usize),
    Shutdown,
}

impl fmt::Display for StopReason<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Idle => f.write_str("it is idle"),
            Self::EvictedFor(name) => write!(f, "`{name}` needs its memory"),
            Self::Reconfigured => f.write_str("its config has changed"),
            Self::Replaced => f.write_str("a new version has taken over"),
            Self::Displaced => f.write_str("its new version needs its memory"),
            Self::Disabled => f.write_str("it was disabled"),
            Self::DrainTimedOut(requests) => write!(f, "`drain_timeout` has passed, with {requests} still unanswered"),
            Self::Removed => f.write_str("it has left the config"),
            Self::Unloaded => f.write_str("it was unloaded"),
            Self::Drained => f.write_str("its last request has ended"),
            Self::Shutdown => f.write_str("the server is shutting down"),
        }
    }
}

impl RunState {
    pub(super) fn is_starting(&self) -> bool {
        matches!(self, Self::Opening | Self::WaitingForMemory(_) | Self::Launching)
    }

    /// Returns when the engine became ready, if it is still running.
    pub(super) fn serving_since(&self) -> Option<Instant> {
        match *self {
            Self::Ready { since } | Self::Draining { ready_since: since, .. } => Some(since),
            _ => None,
        }
    }
}

impl Run {
    pub(super) fn new(id: RunId, role: Role, spec: Arc<ModelSpec>, now: Instant) -> Self {
        Self {
            id,
            role,
            spec,
            state: RunState::Opening,
            engine: None,
            files: Files::default(),
            fetch: None,
            is_fetched: false,
            adapters: RunAdapters::default(),
            swap: SwapState::default(),
            is_superseded: false,
            has_displaced_live_run: false,
            is_returning: false,
            memory: RunMemory::default(),
            requests: 0,
            last_used: now,
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        matches!(self.state, RunState::Ready { .. })
    }

    pub(super) fn memory_request(&self) -> Option<&MemoryRequest> {
        match &self.state {
            RunState::WaitingForMemory(request) => Some(request),
            _ => None,
        }
    }

    /// Whether it has taken over another run's engine, which holds its memory from the first moment.
    fn has_received_engine(&self) -> bool {
        matches!(self.swap.progress, SwapProgress::Received { .. })
    }

    /// Tells the run to stop, and logs why.
    pub(super) fn command_stop(&mut self, reason: StopReason<'_>, step: &mut Step) {
        // An engine that never became ready may not have taken its memory, so there may be no release to wait for.
        // After a shutdown no engine follows.
        let holds_memory = self.state.serving_since().is_some() || self.has_received_engine();
        let awaits_gpus = holds_memory && !matches!(reason, StopReason::Shutdown);
        let mut gpu_memory_to_await = self.memory.reserved.clone();
        gpu_memory_to_await.retain(|pool, _| awaits_gpus && *pool != Pool::Host);

        self.state = RunState::Stopping;
        step.log(&self.spec.name, LogEntry::Info(format!("stopping: {reason}")));
        step.act(Action::Command(self.id, RunCommand::Stop { gpu_memory_to_await }));
    }
}
