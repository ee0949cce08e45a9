//! Accounts for the memory of the host and of each GPU: how much there is, how much a model needs, and which other
//! models must be evicted for it.

mod estimate;
mod heap;
mod ledger;
mod nvml;
mod survey;

use std::collections::BTreeMap;
use std::fmt;

pub(crate) use estimate::{check_weights, estimate};
pub(crate) use heap::{release_free_memory, share_one_heap};
pub(crate) use ledger::{HolderState, MemoryHolder, Placement, place};
pub(crate) use nvml::{Gpu, GpuMemory, gpus};
pub(crate) use survey::MemorySnapshot;

/// A place that has memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pool {
    Host,
    /// A GPU, by its number among the visible ones.
    Gpu(u32),
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Gpu(number) => write!(f, "gpu{number}"),
        }
    }
}

impl serde::Serialize for Pool {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The bytes that one model has reserved, or uses, in each pool.
pub(crate) type Reservation = BTreeMap<Pool, u64>;

/// The capacity of one pool, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct PoolCapacity {
    /// What the engines could have on an otherwise empty machine.
    pub(crate) total: u64,
    /// `total`, less what other programs hold.
    pub(crate) usable: u64,
}

/// The capacity of every pool. It is zero for a GPU that shares the host's memory or whose memory cannot be read, and
/// what runs on such a GPU is counted on the host.
pub(crate) type PoolCapacities = BTreeMap<Pool, PoolCapacity>;

/// The size of each GPU that has memory of its own, by its number.
pub(crate) fn gpu_sizes(capacities: &PoolCapacities) -> BTreeMap<u32, u64> {
    let sizes = capacities.iter().filter_map(|(pool, room)| match pool {
        Pool::Gpu(number) if room.total > 0 => Some((*number, room.total)),
        _ => None,
    });
    sizes.collect()
}

/// The host's capacity. `held` is what the engines hold now, and `limit` is the most that the config allows them.
pub(crate) fn host_room(free_and_total: Option<(u64, u64)>, held: u64, limit: Option<u64>) -> PoolCapacity {
    // Where the system does not say, only the config bounds the engines.
    let (free, total) = free_and_total.unwrap_or((1 << 60, 1 << 60));
    let total = total.min(limit.unwrap_or(u64::MAX));
    PoolCapacity { total, usable: (free + held).min(total) }
}

/// The bytes that a model needs in one pool.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Amount {
    /// What it certainly needs. A model is refused only if this does not fit.
    pub(crate) least: u64,
    /// The estimate, which is reserved as far as the pool's capacity allows.
    pub(crate) wanted: u64,
}

/// The memory that a model needs, before its GPUs have been chosen.
#[derive(Debug, Clone)]
pub(crate) struct MemoryNeed {
    pub(crate) host: Amount,
    /// What it would take on each GPU that it may use.
    pub(crate) gpus: BTreeMap<u32, Amount>,
    /// How many of those GPUs it takes.
    pub(crate) count: usize,
}

/// The numbers of the GPUs in `reservation`.
pub(crate) fn gpus_in(reservation: &Reservation) -> impl Iterator<Item = u32> {
    reservation.keys().filter_map(|pool| if let Pool::Gpu(number) = pool { Some(*number) } else { None })
}
