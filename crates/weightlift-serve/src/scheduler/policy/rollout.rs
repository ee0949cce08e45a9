//! Replaces the version of a model that is serving, and falls back to the last good one if the new one fails.
//!
//! A *version* is a config together with the files that it named when they were opened. A rollout is a run that starts
//! beside the live one, and takes over its new requests once it has made a token. If both do not fit in memory,
//! `allocation` stops the live one first, or has it hand over its engine.

use std::sync::Arc;

use weightlift::ErrorCode;

use super::health::Health;
use super::model::{Goal, GoodVersion, ManagedModel, Rollout};
use super::run::{Role, Run, StopReason, Trigger};
use super::{LogEntry, RunId, Step};
use crate::failure::Failure;
use crate::spec::ModelSpec;

impl ManagedModel {
    /// Returns the role of a run that is to begin beside the live one, if a rollout is due.
    pub(super) fn due_rollout(&mut self, step: &mut Step) -> Option<Role> {
        let live = self.live_run()?;
        let is_outdated = !Arc::ptr_eq(&live.spec, &self.spec) && !self.is_current(&live.spec);
        if is_outdated && !self.rollout.health.has_failed() {
            self.rollout.request(Trigger::Restart);
        }
        if self.rollout.health.remaining_backoff(step.now()).is_some() {
            return None;
        }
        self.rollout.trigger.take().map(Role::Rollout)
    }

    /// Calls a rollout off if the live run has crashed or been evicted before the new weights are here.
    ///
    /// Requests would otherwise wait for a download, or for a store that is down, while the old version is in the
    /// cache.
    pub(super) fn postpone_orphaned_rollout(&mut self, step: &mut Step) {
        let is_orphaned = |run: &&Run| matches!(run.role, Role::Rollout(_)) && !run.is_fetched;
        let Some(run) = self.starting_run().filter(is_orphaned).filter(|_| self.live_run().is_none()) else { return };
        let id = run.id;
        self.discard_start(id, step);
        self.runs.entry(id).and_modify(|run| run.is_superseded = true);
        self.rollout.request(Trigger::Check);
        self.rollout.must_restore = self.goal == Goal::Start;
    }

    /// Returns the role and the config of a run that begins while no engine serves.
    ///
    /// The config's version is tried first, since a permanent failure is found again at once. One that may pass can
    /// take long to happen, so it is retried only beside the last good version.
    pub(super) fn next_cold_start(&mut self) -> (Role, Arc<ModelSpec>) {
        let restores = std::mem::take(&mut self.rollout.must_restore) || self.rollout.health.retry_at().is_some();
        match self.last_good.as_ref().filter(|_| restores) {
            Some(good) => (Role::Restore, Arc::clone(&good.spec)),
            None => {
                self.rollout.trigger = None;
                (Role::Start, Arc::clone(&self.spec))
            }
        }
    }

    /// Looks at the files again, as an operator's reload asks.
    pub(super) fn recheck(&mut self, step: &mut Step) {
        self.avoids_swaps = false;
        if self.runs.is_empty() {
            self.rollout = Rollout::default();
            if self.spec.preload {
                self.retry_if_failed();
            }
            return step.model_changed(&self.spec.name);
        }
        if self.rollout.health.retry_at().is_some() {
            self.rollout.health = Health::default();
        }
        self.rollout.request(Trigger::Check);
        self.must_sync_adapters = true;
    }

    /// Whether no rollout, fallback or change of adapters is due or under way. A retry that waits does not count.
    pub(super) fn is_settled(&self) -> bool {
        let is_due = self.rollout.trigger.is_some() && self.rollout.health.retry_at().is_none();
        let is_replacing = |run: &Run| run.role != Role::Start && run.state.is_starting();
        let is_syncing = |live: &Run| live.adapters.syncing_to.is_some();
        let is_restore_due = self.rollout.must_restore && self.goal == Goal::Start;
        !self.live_run().is_some_and(|live| is_due || is_syncing(live))
            && !self.runs.values().any(is_replacing)
            && !is_restore_due
    }

    /// Whether `run` has the live run's settings, and is to go on only if it finds other files. It is false if
    /// the status warns already that the live files may be out of date.
    pub(super) fn only_looks_for_new_files(&self, run: &Run) -> bool {
        let is_current = |live: &Run| self.is_current(&live.spec) && !live.files.are_from_outage;
        run.role == Role::Rollout(Trigger::Check) && self.live_run().is_some_and(is_current)
    }

    /// Whether `run` only checks the files, and has found those that the live run serves.
    pub(super) fn has_found_no_change(&self, run: &Run) -> bool {
        let is_same = |live: &Run| self.is_current(&live.spec) && live.files.fingerprint == run.files.fingerprint;
        run.role == Role::Rollout(Trigger::Check) && self.live_run().is_some_and(is_same)
    }

    /// Makes the run that has just become ready the only one that takes requests.
    pub(super) fn switch_to(&mut self, id: RunId, step: &mut Step) {
        for other in self.run_ids().into_iter().filter(|other| *other != id) {
            self.supersede(other, StopReason::Replaced, step);
        }
        let run = &self.runs[&id];
        self.counts.rollouts += u64::from(matches!(run.role, Role::Rollout(_)));
        if run.role == Role::Restore {
            let has_other_files = |good: &GoodVersion| good.files.fingerprint != run.files.fingerprint;
            self.rollout.has_lost_old_files |= self.last_good.as_ref().is_some_and(has_other_files);
        } else {
            // A reload may have asked for a check after this run had opened its files.
            let trigger = self.rollout.trigger.filter(|trigger| *trigger == Trigger::Check);
            self.rollout = Rollout { trigger, ..Rollout::default() };
        }
        if let Some(version) = &run.files.version {
            let previous = self.last_good.as_ref().and_then(|good| good.files.version.clone());
            let previous = previous.filter(|previous| previous != version);
            let change = previous.as_ref().map(|previous| format!(", in place of {previous}")).unwrap_or_default();
            step.log(&self.spec.name, LogEntry::Info(format!("serving {version}{change}")));
            self.starts.set_version(id, version.clone(), previous);
        }
        self.last_good = Some(GoodVersion { spec: Arc::clone(&run.spec), files: run.files.clone() });
    }

    /// Whether the last good version is worth starting after the config's version has failed in `run`.
    pub(super) fn can_restore_after(&self, run: &Run, failure: &Failure) -> bool {
        self.last_good.as_ref().is_some_and(|good| {
            // An outage or a refusal would stop the old files from being opened too.
            let is_about_source = run.files.is_unopened() && (failure.retryable || failure.is(ErrorCode::AccessDenied));
            let has_other_files = good.files.are_cached && good.files.fingerprint != run.files.fingerprint;
            good.spec.launch != run.spec.launch || (has_other_files && !is_about_source)
        })
    }

    /// Records that the config's version has failed to replace the last good one.
    pub(super) fn record_rollout_failure(&mut self, id: RunId, failure: Failure, step: &mut Step) {
        let run = &self.runs[&id];
        // Each retry of a rollout that had to stop the live engine would hold the model's requests again.
        let is_retried = failure.retryable && !run.has_displaced_live_run;
        *self.counts.rollout_failures.entry(failure.code.clone()).or_default() += 1;
        self.rollout.failed_at = step.time.unix_seconds;
        self.rollout.failed_version = run.files.version.clone();
        self.rollout.health.record_failure(failure, &run.files.failure_key(), None, step.now());
        self.rollout.trigger = is_retried.then_some(Trigger::Check);
    }

    /// Has the last good version started next. It replaces an engine that was serving even if no request waits.
    pub(super) fn restore(&mut self, after: Role, step: &mut Step) {
        self.rollout.must_restore = true;
        if after != Role::Start && self.goal == Goal::OnDemand {
            self.goal = Goal::Start;
        }
        step.log(&self.spec.name, LogEntry::Warning("starting the last good version again".into()));
    }

    /// Returns why the config's version is not the one that serves, in words for the reply to a reload.
    pub(super) fn rollout_failure(&self) -> Option<Failure> {
        let name = &self.spec.name;
        let Some(mut failure) = self.rollout.failure().cloned() else {
            return self.live_run()?.adapters.status.errors.values().next().cloned();
        };
        let outcome = match self.last_good {
            Some(_) if self.rollout.has_lost_old_files => "the old settings are back, but with the new files",
            Some(_) => "the old one stays",
            None => "the old one cannot come back",
        };
        failure.message = format!("the new version of `{name}` failed, and {outcome}: {}", failure.message);
        Some(failure)
    }
}
