//! Keeps the ledger true to what the system measures.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::entry::{Entry, Stage};
use super::{Scheduler, State};
use crate::lock;
use crate::memory::{GpuMemory, Pool, Room, Survey, host_room};

/// A change smaller than this is not worth an event.
const NOTICEABLE: u64 = 8 << 20;

impl Scheduler {
    pub(super) async fn monitor(self: Arc<Self>) {
        loop {
            let began = Instant::now();
            self.survey().await;
            let is_quiet = |entry: &Entry| entry.run.as_ref().is_none_or(|run| matches!(run.stage, Stage::Ready(_)));
            let is_quiet = lock(&self.state).models.values().all(is_quiet);
            // Measuring a large engine takes long, and slows its page faults meanwhile.
            let cost = began.elapsed();
            tokio::select! {
                () = tokio::time::sleep((50 * cost).max(Duration::from_secs(if is_quiet { 5 } else { 1 }))) => {}
                () = self.resurvey.notified() => {}
            }
        }
    }

    pub(super) async fn survey(self: &Arc<Self>) {
        let mut groups = Vec::new();
        for entry in lock(&self.state).models.values() {
            let standby = entry.standby.as_ref().map(|standby| standby.group).filter(|group| !groups.contains(group));
            groups.extend(standby.into_iter().chain(entry.run.as_ref().and_then(|run| run.group)));
        }
        let survey = Survey::of(groups).await;
        self.update(|state| state.record(survey));
    }
}

impl State {
    fn record(&mut self, survey: Survey) {
        for entry in self.models.values_mut() {
            entry.record(&survey);
        }
        let is_fresh = survey.gpus.is_some();
        self.gpus = survey.gpus.unwrap_or(std::mem::take(&mut self.gpus));
        let is_unified = self.gpus.iter().any(|gpu| gpu.memory == GpuMemory::Unified);
        let runs = || self.models.values().filter_map(|entry| entry.run.as_ref());
        // An engine that cannot be seen on a GPU is taken to hold what it was given.
        let on_host =
            runs().filter_map(|run| run.used.get(&Pool::Host).max(run.claim.get(&Pool::Host).filter(|_| is_unified)));
        self.rooms.insert(Pool::Host, host_room(survey.host, on_host.sum(), self.server.memory));
        for (pool, gpu) in (0..).map(Pool::Gpu).zip(&self.gpus).filter(|_| is_fresh) {
            let room = self.rooms.entry(pool).or_default();
            if let GpuMemory::Own { free, total } = gpu.memory {
                let held: u64 = runs().filter_map(|run| run.used.get(&pool).or(run.claim.get(&pool))).sum();
                *room = Room { total, usable: (free + held).min(total) };
            }
        }
    }
}

impl Entry {
    fn record(&mut self, survey: &Survey) {
        let standby = self.standby.as_ref().and_then(|standby| survey.held.get(&standby.group)?.get(&Pool::Host));
        let before = std::mem::replace(&mut self.standby_memory, standby.copied().unwrap_or(0));
        self.changed |= before.abs_diff(self.standby_memory) > NOTICEABLE;

        let is_current = self.run.as_ref().is_some_and(|run| self.is_current(&run.spec));
        let Some(run) = &mut self.run else { return };
        let Some(used) = run.group.and_then(|group| survey.held.get(&group)) else { return };
        self.changed |= used.values().sum::<u64>().abs_diff(run.used.values().sum()) > NOTICEABLE;
        run.used.clone_from(used);
        for (pool, claimed) in &mut run.claim {
            let Some(&bytes) = used.get(pool) else { continue };
            let peak = run.peak.entry(*pool).or_default();
            *peak = bytes.max(*peak);
            // Only a survey that began after the first token has seen the whole engine.
            let is_whole = run.ready_at.is_some_and(|ready| survey.began.is_some_and(|began| began > ready));
            let least = if is_whole { run.floor.get(pool).map_or(0, |floor| *floor.min(claimed)) } else { *claimed };
            let known = self.peak.get(pool).copied().filter(|_| is_current).unwrap_or(0);
            let claim = least.max(*peak).max(known.min(*claimed));
            self.changed |= claim.abs_diff(*claimed) > NOTICEABLE;
            *claimed = claim;
            if is_whole && is_current {
                self.peak.insert(*pool, known.max(*peak));
            }
        }
    }
}
