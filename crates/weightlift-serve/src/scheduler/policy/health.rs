//! Whether a model works, and when one that has failed may be started again.

use std::time::{Duration, Instant};

use crate::failure::{Failure, Phase};

/// An engine that crashes after it has served for longer than this is not in a crash loop.
const STABLE_AFTER: Duration = Duration::from_secs(60);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// Which files a run has opened.
#[derive(Clone, PartialEq)]
pub(super) enum FilesVersion {
    NotOpened,
    /// The source gives its files no version, so a change to them cannot be noticed.
    Unversioned,
    Fingerprint(String),
}

#[derive(Default)]
pub(super) struct Health {
    condition: Condition,
    /// The retryable failures since the model last ran well. Each doubles the back-off.
    failures_in_a_row: u32,
    /// This stays after the model has recovered, so that users can see what had gone wrong.
    last_error: Option<Failure>,
}

#[derive(Default)]
enum Condition {
    /// No engine has become ready since the config last changed, or since the last failure.
    #[default]
    Unproven,
    /// The last start succeeded. The engine may have been stopped since.
    Served,
    /// The last run failed, with the error that `last_error` holds.
    Failed(Retry),
}

/// When a model that has failed is tried again.
enum Retry {
    /// The failure may pass, so the model is tried again after a back-off.
    NotBefore(Instant),
    /// The failure is permanent, but was found before an engine started. Looking for it again costs little.
    OnDemand,
    /// An engine has failed permanently on these files. They may be opened again, but no engine is started on them.
    WhenFilesDifferFrom(FilesVersion),
}

impl Health {
    pub(super) fn last_error(&self) -> Option<&Failure> {
        self.last_error.as_ref()
    }

    pub(super) fn has_served(&self) -> bool {
        matches!(self.condition, Condition::Served)
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.condition, Condition::Failed(_))
    }

    /// Returns the end of the back-off, if the last run had a retryable failure. That time may have passed.
    pub(super) fn retry_at(&self) -> Option<Instant> {
        match self.condition {
            Condition::Failed(Retry::NotBefore(time)) => Some(time),
            _ => None,
        }
    }

    /// Returns what is left of the back-off, or `None` if the model may start.
    pub(super) fn remaining_backoff(&self, now: Instant) -> Option<Duration> {
        self.retry_at().filter(|time| *time > now).map(|time| time - now)
    }

    /// Returns the remembered failure, if an engine has failed permanently on these same files.
    pub(super) fn known_failure_on(&self, files: &FilesVersion) -> Option<&Failure> {
        match &self.condition {
            Condition::Failed(Retry::WhenFilesDifferFrom(failed)) if failed == files => self.last_error.as_ref(),
            _ => None,
        }
    }

    /// Lets the model start at once, on any files.
    pub(super) fn clear_failure(&mut self) {
        if self.has_failed() {
            self.condition = Condition::Unproven;
        }
    }

    /// Makes the next failure count as the first.
    pub(super) fn reset_backoff(&mut self) {
        self.failures_in_a_row = 0;
    }

    pub(super) fn record_ready(&mut self) {
        self.condition = Condition::Served;
    }

    /// Records that a run has failed, and returns the back-off that applies if the failure is retryable.
    ///
    /// `served_for` is how long the run had been ready, or `None` if it failed during its start.
    pub(super) fn record_failure(
        &mut self,
        failure: Failure,
        files: &FilesVersion,
        served_for: Option<Duration>,
        now: Instant,
    ) -> Duration {
        if served_for.is_some_and(|duration| duration > STABLE_AFTER) {
            self.reset_backoff();
        }
        let is_first_crash = served_for.is_some() && self.failures_in_a_row == 0;
        let backoff = match is_first_crash {
            true => Duration::ZERO,
            false => Duration::from_secs(2u64.saturating_pow(self.failures_in_a_row)).min(LONGEST_BACKOFF),
        };
        let is_from_engine = matches!(failure.phase, Some(Phase::Imports | Phase::Load | Phase::FirstToken));
        let retry = if failure.retryable {
            self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
            Retry::NotBefore(now + backoff)
        } else if is_from_engine {
            Retry::WhenFilesDifferFrom(files.clone())
        } else {
            Retry::OnDemand
        };
        self.condition = Condition::Failed(retry);
        self.last_error = Some(failure);
        backoff
    }
}
