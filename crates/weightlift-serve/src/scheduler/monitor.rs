//! Measures the memory of the machine and of each engine, regularly and whenever the policy asks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Scheduler;
use super::policy::{Input, Measurement};
use super::shell::Shell;
use super::standby::StandbySlot;
use crate::memory::{MemorySnapshot, Pool, release_free_memory};
use crate::process::GroupId;
use crate::support::lock;

/// The time between measurements while an engine starts or stops.
const SHORT_INTERVAL: Duration = Duration::from_secs(1);
const LONG_INTERVAL: Duration = Duration::from_secs(5);
/// Measuring a large engine takes long and slows its page faults, so the pause after a measurement is at least this
/// many times as long as the measurement was.
const PAUSE_PER_COST: u32 = 50;

impl Scheduler {
    pub(super) async fn monitor_memory(self: Arc<Self>) {
        loop {
            let began = Instant::now();
            self.measure_memory().await;
            let _ = tokio::task::spawn_blocking(release_free_memory).await;
            let interval = if lock(&self.shell).policy.is_memory_changing() { SHORT_INTERVAL } else { LONG_INTERVAL };
            tokio::select! {
                () = tokio::time::sleep(interval.max(PAUSE_PER_COST * began.elapsed())) => {}
                () = self.measurement_wanted.notified() => {}
            }
        }
    }

    pub(super) async fn measure_memory(self: &Arc<Self>) {
        let began = Instant::now();
        let groups = lock(&self.shell).process_groups();
        let survey = MemorySnapshot::of(groups).await;
        self.send_with(|shell| (Some(Input::Measured(shell.record_survey(survey, began))), ()));
    }
}

impl Shell {
    /// Returns the process group of each engine and each standby, once even if several models share it.
    fn process_groups(&self) -> Vec<GroupId> {
        let mut groups: Vec<_> = self.runs.values().filter_map(|link| link.group).collect();
        for group in self.standbys.values().filter_map(StandbySlot::group) {
            if !groups.contains(&group) {
                groups.push(group);
            }
        }
        groups
    }

    /// Keeps the standbys' memory and the GPUs' names, and returns the part of the survey that the policy needs.
    fn record_survey(&mut self, survey: MemorySnapshot, began: Instant) -> Measurement {
        for slot in self.standbys.values_mut() {
            let bytes = slot.group().and_then(|group| survey.held.get(&group)?.get(&Pool::Host));
            slot.set_memory(bytes.copied().unwrap_or(0));
        }
        if let Some(gpus) = &survey.gpus {
            self.gpu_names = gpus.iter().map(|gpu| gpu.name.clone()).collect();
        }
        let runs = self.runs.iter().filter_map(|(id, link)| Some((*id, survey.held.get(&link.group?)?.clone())));
        Measurement {
            began: survey.began.unwrap_or(began),
            host: survey.host,
            runs: runs.collect(),
            gpus: survey.gpus.map(|gpus| gpus.iter().map(|gpu| gpu.memory).collect()),
        }
    }
}
