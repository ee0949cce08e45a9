//! Records when each phase of a model's recent starts began and ended. The time is always passed in.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::ids::{RunId, Time};
use crate::failure::Phase;

/// How many starts of each model are shown.
const STARTS_KEPT: usize = 10;

/// The phases of one start.
#[derive(Clone, Serialize)]
pub(crate) struct Timeline {
    #[serde(skip)]
    origin: Instant,
    /// When the start began, in seconds since 1970.
    began: f64,
    /// How long the start took, or has taken so far.
    pub(crate) seconds: f64,
    /// `ready`, `failed` or `cancelled`, or `None` while the start goes on.
    pub(crate) outcome: Option<&'static str>,
    /// Whether the engine was forked from a standby.
    standby: bool,
    /// Whether the weights were swapped into an engine that was running.
    weight_swap: bool,
    /// The version of the files, once the start has succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<String>,
    /// The version that served before, if that was another.
    #[serde(skip_serializing_if = "Option::is_none")]
    previous_version: Option<String>,
    /// Where the engine's compiled code came from, if it has said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) compile_cache: Option<CompileCache>,
    phases: Vec<PhaseTimes>,
}

/// Where a worker found its compiled code. The later of two is the slower, which is the one that a start shows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CompileCache {
    Local,
    Shared,
    Miss,
}

/// Both times are in seconds since the start began.
#[derive(Clone, Serialize)]
struct PhaseTimes {
    phase: Phase,
    start: f64,
    end: Option<f64>,
}

pub(super) enum Outcome {
    Ready,
    Failed,
    Cancelled,
}

/// The timelines of a model's latest starts. One that has an outcome no longer changes.
#[derive(Default)]
pub(super) struct StartHistory(BTreeMap<RunId, Timeline>);

impl StartHistory {
    pub(super) fn begin(&mut self, run: RunId, time: Time) {
        // One more is stored than is shown, so that a start that is discarded pushes no other out.
        if self.0.len() > STARTS_KEPT {
            self.0.pop_first();
        }
        let timeline = Timeline {
            origin: time.monotonic,
            began: time.unix_seconds,
            seconds: 0.0,
            outcome: None,
            standby: false,
            weight_swap: false,
            version: None,
            previous_version: None,
            compile_cache: None,
            phases: Vec::new(),
        };
        self.0.insert(run, timeline);
    }

    fn unfinished(&mut self, run: RunId) -> Option<&mut Timeline> {
        self.0.get_mut(&run).filter(|timeline| timeline.outcome.is_none())
    }

    pub(super) fn begin_phase(&mut self, run: RunId, phase: Phase, now: Instant) {
        if let Some(timeline) = self.unfinished(run) {
            timeline.phases.push(PhaseTimes { phase, start: timeline.seconds_at(now), end: None });
        }
    }

    pub(super) fn end_phase(&mut self, run: RunId, phase: Phase, now: Instant) {
        let Some(timeline) = self.unfinished(run) else { return };
        let seconds = timeline.seconds_at(now);
        for times in timeline.phases.iter_mut().filter(|times| times.phase == phase) {
            times.end.get_or_insert(seconds);
        }
    }

    pub(super) fn set_from_standby(&mut self, run: RunId, from_standby: bool) {
        if let Some(timeline) = self.unfinished(run) {
            timeline.standby = from_standby;
        }
    }

    pub(super) fn note_compile_cache(&mut self, run: RunId, found: CompileCache) {
        if let Some(timeline) = self.unfinished(run) {
            timeline.compile_cache = timeline.compile_cache.max(Some(found));
        }
    }

    pub(super) fn set_weight_swap(&mut self, run: RunId, is_swap: bool) {
        if let Some(timeline) = self.unfinished(run) {
            timeline.weight_swap = is_swap;
        }
    }

    pub(super) fn set_version(&mut self, run: RunId, version: String, previous: Option<String>) {
        if let Some(timeline) = self.unfinished(run) {
            timeline.version = Some(version);
            timeline.previous_version = previous;
        }
    }

    /// Ends the start and all its phases. Returns `None` if it had ended before.
    pub(super) fn finish(&mut self, run: RunId, outcome: Outcome, now: Instant) -> Option<&Timeline> {
        let timeline = self.unfinished(run)?;
        timeline.seconds = timeline.seconds_at(now);
        timeline.outcome = Some(match outcome {
            Outcome::Ready => "ready",
            Outcome::Failed => "failed",
            Outcome::Cancelled => "cancelled",
        });
        for times in &mut timeline.phases {
            times.end.get_or_insert(timeline.seconds);
        }
        Some(timeline)
    }

    pub(super) fn discard(&mut self, run: RunId) {
        self.0.remove(&run);
    }

    /// Returns the timelines as they are at `now`, the oldest first, without that of the run `left_out`.
    pub(super) fn snapshot(&self, now: Instant, left_out: Option<RunId>) -> Vec<Timeline> {
        let shown = self.0.iter().rev().filter(|(run, _)| Some(**run) != left_out).take(STARTS_KEPT);
        let mut timelines: Vec<_> = shown.map(|(_, timeline)| timeline.clone()).collect();
        timelines.reverse();
        for timeline in timelines.iter_mut().filter(|timeline| timeline.outcome.is_none()) {
            timeline.seconds = timeline.seconds_at(now);
        }
        timelines
    }
}

impl Timeline {
    /// Returns the time since the start began, cut to whole milliseconds.
    fn seconds_at(&self, now: Instant) -> f64 {
        now.saturating_duration_since(self.origin).as_millis() as f64 / 1000.0
    }

    /// Returns the name of each phase that has ended, with the seconds that it took over all its spans.
    pub(crate) fn phases(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let mut totals: Vec<(Phase, f64)> = Vec::new();
        for times in &self.phases {
            let Some(seconds) = times.end.map(|end| end - times.start) else { continue };
            match totals.iter_mut().find(|(phase, _)| *phase == times.phase) {
                Some((_, total)) => *total += seconds,
                None => totals.push((times.phase, seconds)),
            }
        }
        totals.into_iter().map(|(phase, seconds)| (phase.into(), seconds))
    }
}

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let phases: Vec<_> = self.phases().map(|(phase, seconds)| format!("{phase} {seconds:.2}")).collect();
        write!(f, "{:.2} s ({})", self.seconds, phases.join(", "))
    }
}
