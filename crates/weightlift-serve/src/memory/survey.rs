//! Asks the system how much memory is free, and how much each engine holds.

use std::collections::HashMap;
use std::time::Instant;

use super::{Gpu, GpuMemory, Pool, Reservation, gpus};
use crate::process::{GroupId, members};

/// One measurement of the machine's memory.
#[derive(Default)]
pub(crate) struct MemorySnapshot {
    /// When the measurement began. Memory that was freed later may still show as used.
    pub(crate) began: Option<Instant>,
    /// The host's free and total bytes, if the system reports them.
    pub(crate) host: Option<(u64, u64)>,
    /// `None` if NVML is absent or has failed.
    pub(crate) gpus: Option<Vec<Gpu>>,
    /// What each process group holds, in the pools where that can be seen.
    pub(crate) held: HashMap<GroupId, Reservation>,
}

impl MemorySnapshot {
    pub(crate) async fn of(groups: Vec<GroupId>) -> Self {
        let began = Some(Instant::now());
        let gpus = gpus().await;
        let survey = move || {
            let held = |group| {
                let mut reservation = Reservation::new();
                for member in members(group) {
                    *reservation.entry(Pool::Host).or_default() += member.memory();
                    // In most containers NVML gives the host's process ids, so none matches and no GPU memory is seen.
                    for (number, gpu) in (0..).zip(gpus.iter().flatten()) {
                        let pool = if gpu.memory == GpuMemory::Unified { Pool::Host } else { Pool::Gpu(number) };
                        for (_, bytes) in gpu.processes.iter().filter(|(pid, _)| *pid == member.pid as u32) {
                            *reservation.entry(pool).or_default() += bytes;
                        }
                    }
                }
                (group, reservation)
            };
            Self { began, held: groups.into_iter().map(held).collect(), host: weightlift::internal::memory(), gpus }
        };
        tokio::task::spawn_blocking(survey).await.unwrap_or_default()
    }
}
