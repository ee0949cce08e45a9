//! The memory of the host and of each GPU: what there is, what a model needs, and who must leave for it.

mod estimate;
mod ledger;
mod nvml;
mod survey;

use std::collections::BTreeMap;
use std::fmt;

pub(crate) use estimate::{check_weights, estimate};
pub(crate) use ledger::{Standing, Tenant, Verdict, place};
pub(crate) use nvml::{Gpu, GpuMemory, gpus};
pub(crate) use survey::Survey;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pool {
    Host,
    /// By its number among the visible ones.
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

/// Bytes in each pool.
pub(crate) type Claim = BTreeMap<Pool, u64>;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Room {
    /// What the engines could have on an otherwise empty machine.
    pub(crate) total: u64,
    /// That, less what other programs hold.
    pub(crate) usable: u64,
}

/// A GPU whose memory is the host's, or cannot be read, has an empty room. What runs there is counted on the host.
pub(crate) type Rooms = BTreeMap<Pool, Room>;

/// The size of each GPU that has memory of its own, by its number.
pub(crate) fn gpu_sizes(rooms: &Rooms) -> BTreeMap<u32, u64> {
    let sizes = rooms.iter().filter_map(|(pool, room)| match pool {
        Pool::Gpu(number) if room.total > 0 => Some((*number, room.total)),
        _ => None,
    });
    sizes.collect()
}

/// `held` is what the engines hold now, and `limit` the most that the config lets them.
pub(crate) fn host_room(free_and_total: Option<(u64, u64)>, held: u64, limit: Option<u64>) -> Room {
    // Where the system does not say, only the config bounds the engines.
    let (free, total) = free_and_total.unwrap_or((1 << 60, 1 << 60));
    let total = total.min(limit.unwrap_or(u64::MAX));
    Room { total, usable: (free + held).min(total) }
}

/// An estimate is no reason to refuse a model, so only `least` must fit.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Amount {
    pub(crate) least: u64,
    pub(crate) wanted: u64,
}

#[derive(Debug, Clone)]
pub(crate) struct Need {
    pub(crate) host: Amount,
    /// What it would take on each GPU that it may use.
    pub(crate) gpus: BTreeMap<u32, Amount>,
    /// How many of those it takes.
    pub(crate) count: usize,
}

pub(crate) fn gpus_in(claim: &Claim) -> impl Iterator<Item = u32> {
    claim.keys().filter_map(|pool| if let Pool::Gpu(number) = pool { Some(*number) } else { None })
}
