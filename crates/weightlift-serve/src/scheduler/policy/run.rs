//! What the policy knows of one run: its state, and the memory that it holds.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use super::health::FilesVersion;
use super::{Action, LogEntry, RunCommand, RunId, Step};
use crate::memory::{MemoryNeed, Pool, Reservation};
use crate::spec::ModelSpec;

pub(super) struct Run {
    pub(super) id: RunId,
    /// The model's config at the time when the run began.
    pub(super) spec: Arc<ModelSpec>,
    pub(super) state: RunState,
    pub(super) files: FilesVersion,
    pub(super) memory: RunMemory,
    /// How many requests were admitted to it and have not ended.
    pub(super) requests: usize,
    /// When it became ready or last finished a request, whichever is later.
    pub(super) last_used: Instant,
}

/// A run passes through these in order, and may skip some. It is forgotten when it reports that it has ended.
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
    /// It takes no more requests, and is stopped when those that it has have ended.
    Draining {
        ready_since: Instant,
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
    Removed,
    Unloaded,
    Drained,
    Shutdown,
}

impl fmt::Display for StopReason<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Idle => f.write_str("it is idle"),
            Self::EvictedFor(name) => write!(f, "`{name}` needs its memory"),
            Self::Reconfigured => f.write_str("its config has changed"),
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
            Self::Ready { since } | Self::Draining { ready_since: since } => Some(since),
            _ => None,
        }
    }
}

impl Run {
    pub(super) fn new(id: RunId, spec: Arc<ModelSpec>, now: Instant) -> Self {
        Self {
            id,
            spec,
            state: RunState::Opening,
            files: FilesVersion::NotOpened,
            memory: RunMemory::default(),
            requests: 0,
            last_used: now,
        }
    }

    /// Tells the run to stop, and logs why.
    pub(super) fn command_stop(&mut self, reason: StopReason<'_>, step: &mut Step) {
        // An engine that never became ready may not have taken its memory, so there may be no release to wait for.
        // After a shutdown no engine follows.
        let awaits_gpus = self.state.serving_since().is_some() && !matches!(reason, StopReason::Shutdown);
        let mut gpu_memory_to_await = self.memory.reserved.clone();
        gpu_memory_to_await.retain(|pool, _| awaits_gpus && *pool != Pool::Host);

        self.state = RunState::Stopping;
        step.log(&self.spec.name, LogEntry::Info(format!("stopping: {reason}")));
        step.act(Action::Command(self.id, RunCommand::Stop { gpu_memory_to_await }));
    }
}
