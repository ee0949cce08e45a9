//! What the API, the events and the metrics show of a model. Taking a view starts no model and resets no timer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;

use super::timeline::Timeline;
use crate::engines::Engine;
use crate::failure::Failure;
use crate::memory::Reservation;
use crate::process::StandbyState;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
pub(crate) enum ModelState {
    Stopped,
    Starting,
    Ready,
    Draining,
    Failed,
}

impl ModelState {
    pub(crate) const ALL: [Self; 5] = [Self::Stopped, Self::Starting, Self::Ready, Self::Draining, Self::Failed];
}

impl From<ModelState> for &str {
    fn from(state: ModelState) -> Self {
        match state {
            ModelState::Stopped => "stopped",
            ModelState::Starting => "starting",
            ModelState::Ready => "ready",
            ModelState::Draining => "draining",
            ModelState::Failed => "failed",
        }
    }
}

/// A snapshot of one model. Its JSON form is an item of `GET /api/models`.
#[derive(Serialize)]
pub(crate) struct ModelView {
    pub(crate) name: String,
    pub(crate) state: ModelState,
    /// The address of the source that is being served, or else of the config's, with its secrets hidden.
    pub(super) source: String,
    /// The version of the files that are being served, or that last were.
    pub(crate) version: Option<String>,
    /// Set while the config's version is on its way to replace the one that serves, or has failed to.
    pub(crate) rollout: Option<RolloutView>,
    pub(super) engine: Option<Engine>,
    pub(crate) aliases: Vec<String>,
    pub(crate) adapters: Vec<String>,
    /// Why the engine lacks an adapter, or still has its earlier files.
    pub(crate) adapter_errors: BTreeMap<String, Failure>,
    pub(crate) pinned: bool,
    /// Whether the config or an operator keeps it stopped.
    pub(crate) disabled: bool,
    /// Set while a start fetches the weights.
    pub(crate) fetch: Option<FetchProgress>,
    /// Why it last stopped taking requests. It is cleared when the model is ready again.
    pub(crate) stopped: Option<StopView>,
    /// The requests that wait for the model.
    pub(crate) queued: usize,
    /// The requests that its engine is answering.
    pub(crate) running: usize,
    pub(crate) memory: MemoryView,
    pub(crate) standby: Option<StandbyView>,
    pub(crate) last_error: Option<Failure>,
    /// When that happened, in seconds since 1970.
    pub(crate) last_error_time: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) warnings: Vec<String>,
    /// The most recent starts, the oldest first.
    pub(crate) starts: Vec<Timeline>,
    #[serde(skip)]
    pub(crate) counts: Counts,
    /// Whether the model has left the config, and stays only until its requests have ended.
    #[serde(rename = "removed", skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_removed: bool,
    /// Whether a version of it has been ready, and has not failed since.
    #[serde(skip)]
    pub(crate) has_served: bool,
}

#[derive(Serialize)]
pub(crate) struct RolloutView {
    pub(crate) state: RolloutState,
    /// The new source's address, with its secrets hidden.
    pub(super) source: String,
    /// The version of the new files, once they are open.
    pub(super) version: Option<String>,
    pub(crate) error: Option<Failure>,
    /// When it failed, in seconds since 1970.
    pub(super) error_time: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum RolloutState {
    /// The old version serves meanwhile.
    Starting,
    /// The two do not fit in memory together, so requests wait for the new one.
    Swapping,
    Failed,
}

/// In bytes of weights.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct FetchProgress {
    pub(super) done: u64,
    pub(super) total: u64,
}

#[derive(Clone, Serialize)]
pub(crate) struct StopView {
    /// Words that follow "because", such as "it is idle".
    pub(super) reason: String,
    /// In seconds since 1970.
    pub(super) time: f64,
}

#[derive(Default, Serialize)]
pub(crate) struct MemoryView {
    pub(crate) reserved: Reservation,
    /// The latest measurement.
    pub(crate) used: Reservation,
}

#[derive(Clone, Serialize)]
pub(crate) struct StandbyView {
    pub(super) state: StandbyState,
    /// The bytes of host memory that the standby process holds.
    pub(crate) memory: u64,
}

/// A model's counters for the metrics, since it was added to the config.
#[derive(Clone, Default)]
pub(crate) struct Counts {
    /// The requests that have ended, by HTTP status.
    pub(crate) requests: BTreeMap<u16, u64>,
    /// The time that those requests spent in the queue.
    pub(crate) wait_seconds: f64,
    /// The engine processes that were started.
    pub(crate) starts: u64,
    pub(crate) evictions: u64,
    /// The starts that took over a running engine, and those that tried to and then needed a new one.
    pub(crate) weight_swaps: u64,
    pub(crate) weight_swap_failures: u64,
    /// The times that a new version took over from one that was serving.
    pub(crate) rollouts: u64,
    /// The new versions that failed, by error code.
    pub(crate) rollout_failures: BTreeMap<String, u64>,
    /// The failed starts and crashes, by error code.
    pub(crate) failures: BTreeMap<String, u64>,
}

impl Counts {
    pub(super) fn add_request(&mut self, status: u16, waited: Duration) {
        *self.requests.entry(status).or_default() += 1;
        self.wait_seconds += waited.as_secs_f64();
    }
}

/// The text of one server-sent event.
#[derive(Clone)]
pub(crate) struct ServerSentEvent(pub(crate) Arc<str>);

impl ServerSentEvent {
    pub(crate) fn new(kind: &str, data: &impl Serialize) -> Self {
        Self(format!("event: {kind}\ndata: {}\n\n", serde_json::to_string(data).unwrap_or_default()).into())
    }

    pub(super) fn model(view: &ModelView) -> Self {
        Self::new("model", view)
    }

    pub(super) fn removed(name: &str) -> Self {
        Self::new("removed", &json!({"name": name}))
    }

    pub(super) fn config(error: Option<&Failure>) -> Self {
        Self::new("config", &json!({"error": error}))
    }
}
