//! Tells an engine how much of each GPU it may take, and waits for that memory to come back after it has exited.

use std::time::Duration;

use crate::engines::{GpuAllocation, Install};
use crate::memory::{self, GpuMemory, Pool, Reservation};
use crate::process::{Process, physical_memory};
use crate::scheduler::RunHandle;

const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
const RELEASE_POLL: Duration = Duration::from_millis(50);

/// Returns the fraction of each GPU that is reserved, for an engine that takes a fixed fraction as it starts.
pub(super) fn share(handle: &RunHandle, install: &Install, reservation: &Reservation) -> Option<f64> {
    let GpuAllocation::Preallocated(plan) = install.engine.driver().gpu_allocation(&handle.spec.launch) else {
        return None;
    };
    if !install.uses_gpus() {
        return None;
    }
    let capacities = handle.scheduler.capacities();
    let shares = memory::gpus_in(reservation).map(Pool::Gpu).filter_map(|pool| {
        // The engine needs some free memory beside its share. Whatever the GPU lacks of that comes out of the share.
        let lacking = plan.outside_share.saturating_sub(handle.scheduler.unreserved(pool));
        Some(reservation[&pool].saturating_sub(lacking) as f64 / capacities.get(&pool)?.total as f64)
    });
    shares.reduce(f64::min).or_else(|| {
        // A GPU that uses the host's memory reports the machine's whole memory as its size, whatever the limits are.
        let size = physical_memory().filter(|_| handle.scheduler.has_unified_gpu())?;
        Some((*reservation.get(&Pool::Host)? as f64 / size as f64).min(plan.default_share))
    })
}

/// Ends the engine's processes, which get `grace` to end by themselves, and waits for the GPU memory that they `held`.
pub(super) async fn end_and_await_release(process: &mut Process, grace: Duration, held: &Reservation) {
    let free_before = free_bytes(held).await;
    process.end(grace).await;
    wait_for_release(held, free_before).await;
}

/// Returns the free bytes of the reserved GPUs together, or `None` if there are none or the driver does not answer.
async fn free_bytes(reservation: &Reservation) -> Option<u64> {
    if reservation.is_empty() {
        return None;
    }
    let gpus = memory::gpus().await?;
    let free = memory::gpus_in(reservation).filter_map(|number| match gpus.get(number as usize)?.memory {
        GpuMemory::Own { free, .. } => Some(free),
        GpuMemory::Unified | GpuMemory::Unreadable => None,
    });
    Some(free.sum())
}

/// Waits until the free memory of the reserved GPUs has moved from `free_before` and has then stopped changing.
///
/// A driver frees a process's memory some time after the process has gone.
async fn wait_for_release(reservation: &Reservation, free_before: Option<u64>) {
    let wait = async {
        let mut previous = free_before;
        while let Some(free) = free_bytes(reservation).await {
            if previous == Some(free) && previous != free_before {
                return;
            }
            previous = Some(free);
            tokio::time::sleep(RELEASE_POLL).await;
        }
    };
    let _ = tokio::time::timeout(RELEASE_TIMEOUT, wait).await;
}
