//! What the policy knows of one model.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use weightlift::ErrorCode;

use super::files::Files;
use super::health::Health;
use super::run::{Run, Trigger};
use super::{Action, LogEntry, RequestId, RunId, Step};
use crate::engines::Engine;
use crate::failure::Failure;
use crate::memory::{MemoryNeed, Reservation};
use crate::scheduler::timeline::StartHistory;
use crate::scheduler::view::{Counts, StopView};
use crate::spec::ModelSpec;

pub(super) struct ManagedModel {
    pub(super) spec: Arc<ModelSpec>,
    pub(super) goal: Goal,
    pub(super) health: Health,
    pub(super) rollout: Rollout,
    /// The version that serves, or that last did.
    pub(super) last_good: Option<GoodVersion>,
    /// Whether the live run is to look at its adapters' files again.
    pub(super) must_sync_adapters: bool,
    /// Set when it has started in a new engine after a weight swap had failed. A reload or a new config clears it.
    pub(super) avoids_swaps: bool,
    /// Whether an operator has disabled it. The config may have, too.
    pub(super) is_disabled_by_operator: bool,
    /// Set while a preloaded model that was evicted waits for this much memory to be free.
    pub(super) need_to_return: Option<MemoryNeed>,
    /// At most one is ready, which is the *live* run, and at most one is starting. The others are on their way out.
    pub(super) runs: BTreeMap<RunId, Run>,
    /// The requests that wait for a ready run, the oldest first.
    pub(super) queue: VecDeque<QueuedRequest>,
    /// The requests that were admitted and have not ended, each with its run. A request can outlast a run that crashes.
    pub(super) admitted: BTreeMap<RequestId, RunId>,
    /// The engine that the config names, or else the one that was last chosen for the model's files.
    pub(super) engine: Option<Engine>,
    /// The most at which a ready engine was measured since the config last changed.
    pub(super) peak_memory: Reservation,
    pub(super) starts: StartHistory,
    pub(super) counts: Counts,
    pub(super) last_stop: Option<StopView>,
    /// When the error in `health` happened, in seconds since 1970.
    pub(super) last_error_time: Option<f64>,
}

/// What is to become of a model, apart from what its requests ask for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Goal {
    /// It starts only when a request waits for it.
    OnDemand,
    /// It starts without a request.
    Start,
    /// It starts without a request, and the server is not ready until that start has succeeded or failed.
    Preload,
    /// It has left the config, and is forgotten when its last run and its last request have ended.
    Remove,
}

pub(super) struct QueuedRequest {
    pub(super) id: RequestId,
    /// The adapter that it needs.
    pub(super) adapter: Option<String>,
    pub(super) arrived: Instant,
    /// The server's `max_wait` when the request arrived. A reload does not change it.
    pub(super) max_wait: Duration,
}

/// A version that has made a token.
pub(super) struct GoodVersion {
    pub(super) spec: Arc<ModelSpec>,
    pub(super) files: Files,
}

/// How far the config's version has come in replacing the last good one.
#[derive(Default)]
pub(super) struct Rollout {
    /// Set while a rollout is due and has not begun.
    pub(super) trigger: Option<Trigger>,
    /// The failures of the new version, which are kept apart from those of the version that serves.
    pub(super) health: Health,
    /// When it last failed, in seconds since 1970.
    pub(super) failed_at: f64,
    /// The version of the files on which it failed, for users.
    pub(super) failed_version: Option<String>,
    /// Whether it has just ended with no engine left, so that the next run is to be the last good version's.
    pub(super) must_restore: bool,
    /// Whether the last good settings have come back with other files than they had, since those were overwritten.
    pub(super) has_lost_old_files: bool,
}

impl Rollout {
    pub(super) fn request(&mut self, trigger: Trigger) {
        self.trigger = self.trigger.max(Some(trigger));
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.health.last_error().filter(|_| self.health.has_failed())
    }
}

impl ManagedModel {
    pub(super) fn new(spec: Arc<ModelSpec>, step: &mut Step) -> Self {
        for warning in &spec.warnings {
            step.log(&spec.name, LogEntry::Warning(warning.clone()));
        }
        if !spec.disabled {
            step.act(Action::PrepareStandby(Arc::clone(&spec)));
        }
        step.model_changed(&spec.name);
        Self {
            rollout: Rollout::default(),
            last_good: None,
            must_sync_adapters: false,
            avoids_swaps: false,
            is_disabled_by_operator: false,
            need_to_return: None,
            last_stop: None,
            last_error_time: None,
            goal: if spec.preload && !spec.disabled { Goal::Preload } else { Goal::OnDemand },
            health: Health::default(),
            runs: BTreeMap::new(),
            queue: VecDeque::new(),
            admitted: BTreeMap::new(),
            engine: spec.launch.engine,
            peak_memory: Reservation::new(),
            starts: StartHistory::default(),
            counts: Counts::default(),
            spec,
        }
    }

    /// Whether the config still asks for the engine that `spec` would start.
    pub(super) fn is_current(&self, spec: &ModelSpec) -> bool {
        self.goal != Goal::Remove && self.spec.launch.starts_like(&spec.launch)
    }

    /// Returns the run that takes the model's requests.
    pub(super) fn live_run(&self) -> Option<&Run> {
        self.runs.values().find(|run| run.is_ready())
    }

    pub(super) fn starting_run(&self) -> Option<&Run> {
        self.runs.values().find(|run| run.state.is_starting())
    }

    pub(super) fn is_disabled(&self) -> bool {
        self.is_disabled_by_operator || self.spec.disabled
    }

    /// Returns the failure for a request to a model that is disabled.
    pub(super) fn disabled_failure(&self) -> Failure {
        let name = &self.spec.name;
        let hint = match self.spec.disabled {
            true => "use another model, or remove `disabled` from this one's table in the config".into(),
            false => format!("use another model, or have the operator run `weightlift start {name}`"),
        };
        let mut failure = Failure::new(ErrorCode::Unavailable, format!("the model `{name}` is disabled"), hint);
        failure.retryable = false;
        failure
    }

    /// Whether it has no run and no request.
    pub(super) fn is_empty(&self) -> bool {
        self.runs.is_empty() && self.queue.is_empty() && self.admitted.is_empty()
    }

    /// Whether all that `goal` asks for is done. Rollouts are no part of that.
    ///
    /// A start that has failed and waits to be tried again counts as done, since it may never succeed.
    pub(super) fn has_reached_goal(&self) -> bool {
        match self.goal {
            Goal::OnDemand => true,
            Goal::Start | Goal::Preload => self.health.retry_at().is_some(),
            Goal::Remove => false,
        }
    }

    /// Returns why the model cannot answer: it is disabled, or it has failed and has not been ready or unloaded since.
    pub(super) fn outage(&self) -> Option<Failure> {
        if self.is_disabled() {
            return Some(self.disabled_failure());
        }
        let is_unloaded = !self.health.has_failed() && self.runs.is_empty();
        self.health.last_error().filter(|_| !self.health.has_served() && !is_unloaded).cloned()
    }
}
