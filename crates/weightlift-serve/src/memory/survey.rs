//! Asks the system how much memory is free, and how much each engine holds.

use std::collections::HashMap;
use std::time::Instant;

use super::{Claim, Gpu, GpuMemory, Pool, gpus};
use crate::process::{GroupId, members};

#[derive(Default)]
pub(crate) struct Survey {
    pub(crate) began: Option<Instant>,
    /// Free and total bytes, where the system says.
    pub(crate) host: Option<(u64, u64)>,
    /// `None` if NVML is absent or has failed.
    pub(crate) gpus: Option<Vec<Gpu>>,
    /// What each group holds, in the pools where that can be seen.
    pub(crate) held: HashMap<GroupId, Claim>,
}

impl Survey {
    pub(crate) async fn of(groups: Vec<GroupId>) -> Self {
        let (began, gpus) = (Some(Instant::now()), gpus().await);
        let survey = move || {
            let held = |group| {
                let mut claim = Claim::new();
                for member in members(group) {
                    *claim.entry(Pool::Host).or_default() += member.memory();
                    // Inside most containers NVML gives the host's process ids, and none is found.
                    for (number, gpu) in (0..).zip(gpus.iter().flatten()) {
                        let pool = if gpu.memory == GpuMemory::Unified { Pool::Host } else { Pool::Gpu(number) };
                        for (_, bytes) in gpu.processes.iter().filter(|(pid, _)| *pid == member.pid as u32) {
                            *claim.entry(pool).or_default() += bytes;
                        }
                    }
                }
                (group, claim)
            };
            Self { began, held: groups.into_iter().map(held).collect(), host: weightlift::internal::memory(), gpus }
        };
        tokio::task::spawn_blocking(survey).await.unwrap_or_default()
    }
}
