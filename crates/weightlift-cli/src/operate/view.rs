//! What the commands read of the manager's description of a model. Its text must be escaped before it is printed.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use weightlift::internal::Size;

use super::failure::Failure;

/// An item of `GET /api/models`. It is serialised as it was received, with the fields that are not read here.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Model {
    fields: ModelFields,
    received: Value,
}

/// Times are in seconds since 1970, and sizes in bytes.
#[derive(Deserialize)]
pub(super) struct ModelFields {
    pub(super) name: String,
    pub(super) state: String,
    pub(super) source: String,
    pub(super) version: Option<String>,
    pub(super) rollout: Option<Rollout>,
    pub(super) engine: Option<String>,
    pub(super) aliases: Vec<String>,
    pub(super) adapters: Vec<String>,
    pub(super) adapter_errors: BTreeMap<String, Failure>,
    pub(super) pinned: bool,
    pub(super) disabled: bool,
    /// Whether it has left the config, and is listed only until its requests and its engine have ended.
    #[serde(default)]
    pub(super) removed: bool,
    pub(super) fetch: Option<Fetch>,
    pub(super) stopped: Option<Stop>,
    pub(super) queued: u64,
    pub(super) running: u64,
    pub(super) memory: Memory,
    pub(super) last_error: Option<Failure>,
    pub(super) last_error_time: Option<f64>,
    #[serde(default)]
    pub(super) warnings: Vec<String>,
    /// The oldest first.
    pub(super) starts: Vec<Start>,
}

#[derive(Deserialize)]
pub(super) struct Rollout {
    pub(super) state: String,
    pub(super) source: String,
    pub(super) version: Option<String>,
    pub(super) error: Option<Failure>,
    pub(super) error_time: Option<f64>,
}

#[derive(Clone, Copy, Deserialize)]
pub(super) struct Fetch {
    done: u64,
    total: u64,
}

#[derive(Deserialize)]
pub(super) struct Stop {
    /// Words that follow "because".
    pub(super) reason: String,
    pub(super) time: f64,
}

/// By device.
#[derive(Deserialize)]
pub(super) struct Memory {
    pub(super) reserved: BTreeMap<String, u64>,
    pub(super) used: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
pub(super) struct Start {
    pub(super) began: f64,
    pub(super) seconds: f64,
    pub(super) outcome: Option<String>,
    pub(super) previous_version: Option<String>,
    pub(super) phases: Vec<Phase>,
}

/// Its times are in seconds since the start began.
#[derive(Deserialize)]
pub(super) struct Phase {
    pub(super) phase: String,
    pub(super) start: f64,
    pub(super) end: Option<f64>,
}

impl Model {
    /// Whether a request for `name` goes to this model.
    pub(super) fn serves(&self, name: &str) -> bool {
        [&self.name].into_iter().chain(&self.aliases).chain(&self.adapters).any(|served| served == name)
    }

    pub(super) fn start_under_way(&self) -> Option<&Start> {
        self.starts.last().filter(|start| start.outcome.is_none())
    }

    /// The latest start that has succeeded since the model was seen as `earlier`.
    pub(super) fn good_start_since(&self, earlier: &Self) -> Option<&Start> {
        let is_good = |start: &&Start| start.outcome.as_deref() == Some("ready");
        let latest = self.starts.iter().rfind(is_good)?;
        earlier.starts.iter().filter(is_good).all(|known| known.began != latest.began).then_some(latest)
    }

    /// What the start under way is doing, as in "fetch 40% of 1.2 GiB, imports".
    pub(super) fn activity(&self) -> Option<String> {
        let phases = self.start_under_way()?.phases.iter().filter(|phase| phase.end.is_none());
        let described = phases.map(|Phase { phase, .. }| match self.fetch {
            Some(fetch) if phase == "fetch" => format!("fetch {fetch}"),
            _ => phase.clone(),
        });
        Some(described.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
    }

    pub(super) fn rollout_error(&self) -> Option<&Failure> {
        self.rollout.as_ref()?.error.as_ref()
    }
}

impl TryFrom<Value> for Model {
    type Error = serde_json::Error;

    fn try_from(received: Value) -> Result<Self, Self::Error> {
        Ok(Self { fields: ModelFields::deserialize(&received)?, received })
    }
}

impl Serialize for Model {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.received.serialize(serializer)
    }
}

impl std::ops::Deref for Model {
    type Target = ModelFields;

    fn deref(&self) -> &ModelFields {
        &self.fields
    }
}

impl Fetch {
    pub(super) fn percent(self) -> u64 {
        self.done.saturating_mul(100).checked_div(self.total).unwrap_or(0).min(100)
    }
}

impl fmt::Display for Fetch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}% of {}", self.percent(), Size(self.total))
    }
}

/// As in "1.52 s (open 0.01, load 1.40)".
impl fmt::Display for Start {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let took = |it: &Phase| format!("{} {:.2}", it.phase, it.end.unwrap_or(self.seconds) - it.start);
        write!(f, "{:.2} s ({})", self.seconds, self.phases.iter().map(took).collect::<Vec<_>>().join(", "))
    }
}
