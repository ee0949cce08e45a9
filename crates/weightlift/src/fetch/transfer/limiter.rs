//! How many requests run at once, and how large they are.

use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::base::memory::lock;
use crate::request::options::TransferSettings;
use crate::store::oci::Registry;
use crate::store::{Medium, Store};

const MIB: u64 = 1 << 20;
/// The size of the semaphore. A request takes this many permits divided by its medium's limit, so that limits can
/// change and requests to different media can share one semaphore.
const TOTAL_PERMITS: u32 = 1 << 24;
/// The network's starting limit. It is enough for 25 Gbit/s from S3, where one connection gives about 90 MB/s after 40
/// ms.
const INITIAL_CONNECTIONS: f64 = 64.0;
/// The same for a registry that sends blobs itself. It is one process, which keeps a buffer of 4 MiB for each request,
/// and sends less in all when it has many.
const INITIAL_REGISTRY_CONNECTIONS: f64 = 12.0;

/// Limits the requests in flight. The network's limit adapts to throughput and throttling, and the others are fixed.
pub(super) struct ConcurrencyLimiter {
    permits: Arc<Semaphore>,
    tuning: TransferSettings,
    network: Mutex<NetworkLimit>,
}

/// Permission to have one request in flight, which is released when dropped.
pub(super) struct RequestPermit {
    pub(super) medium: Medium,
    _permit: Option<OwnedSemaphorePermit>,
}

/// The adaptive limit on network requests in flight.
struct NetworkLimit {
    /// The current limit. It falls under throttling, and climbs back to `ceiling` as requests succeed.
    limit: f64,
    /// The limit without throttling. It grows up to `max_ceiling` for as long as that raises the throughput.
    ceiling: f64,
    max_ceiling: f64,
    /// The highest throughput of any round so far, in bytes per second.
    best_rate: f64,
    round: Round,
}

/// A period over which throughput is measured. It ends once as many reads have succeeded as may run at once.
struct Round {
    began: Instant,
    reads: f64,
    bytes: u64,
}

impl Round {
    fn new() -> Self {
        Self { began: Instant::now(), reads: 0.0, bytes: 0 }
    }
}

/// The size of a read over one of so many connections.
///
/// Equal reads that start together also end together, and then the link is idle while all the next ones wait for their
/// first byte. So sizes grow evenly over the first read of each connection, which staggers them. They shrink in the
/// same way over the last, so that all connections finish at once.
fn network_read_size(connections: u64, started: u64, remaining: u64) -> u64 {
    // A small model still gives each connection a read.
    let full = (started.saturating_add(remaining) / connections).min(16 * MIB);
    // The first n reads of an even ramp up to `full` cover n² × full ÷ (2 × connections) bytes.
    let on_ramp = (started.min(remaining) / connections).saturating_mul(2 * full).isqrt();
    on_ramp.min(full).max(4 * MIB)
}

impl ConcurrencyLimiter {
    pub(super) fn new(tuning: TransferSettings, store: &dyn Store) -> Self {
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
        let default_max = (tuning.cores as u64 * 32).clamp(64, 512).min(descriptors / 4).max(1) as f64;
        let is_registry = store.registry().is_some_and(Registry::sends_blobs_itself);
        let default = if is_registry { INITIAL_REGISTRY_CONNECTIONS } else { INITIAL_CONNECTIONS };
        let initial = tuning.concurrency.map_or(default.min(default_max), |n| n as f64);
        let max_ceiling = tuning.concurrency.map_or(default_max, |n| n as f64);
        let network =
            NetworkLimit { limit: initial, ceiling: initial, max_ceiling, best_rate: 0.0, round: Round::new() };
        Self { permits: Arc::new(Semaphore::new(TOTAL_PERMITS as usize)), tuning, network: Mutex::new(network) }
    }

    /// How many requests to `medium` may now run at once.
    pub(super) fn limit(&self, medium: Medium) -> usize {
        let TransferSettings { concurrency, cores, .. } = self.tuning;
        match medium {
            // A few more than the cores, so that none idles while the next read is handed out.
            Medium::PageCache => concurrency.unwrap_or(cores.min(64) + 2),
            // The kernel divides a direct read into parallel requests, so fewer and larger reads keep a disk as busy.
            Medium::Disk => concurrency.unwrap_or(32),
            Medium::Mount => concurrency.unwrap_or(64),
            Medium::Network => lock(&self.network).limit as usize,
            Medium::Sequential => 1,
        }
    }

    /// How many bytes one read should ask for, when `started` bytes have been asked for and `remaining` are left.
    pub(super) fn read_size(&self, medium: Medium, started: u64, remaining: u64) -> u64 {
        match medium {
            Medium::Network => network_read_size(self.limit(medium) as u64, started, remaining),
            Medium::PageCache | Medium::Disk => 8 * MIB,
            Medium::Mount | Medium::Sequential => 4 * MIB,
        }
    }

    /// Waits for a permit to make a request. Callers are served in order of arrival.
    pub(super) async fn acquire(&self, medium: Medium) -> RequestPermit {
        let share = TOTAL_PERMITS / self.limit(medium) as u32;
        RequestPermit { medium, _permit: Arc::clone(&self.permits).acquire_many_owned(share).await.ok() }
    }

    /// Records a successful network request, which raises the limit slightly. A round at the ceiling that clearly beats
    /// the best throughput so far raises the ceiling too.
    pub(super) fn succeeded(&self, bytes: u64) {
        let network = &mut *lock(&self.network);
        network.limit = (network.limit * 1.005 + 0.05).min(network.ceiling);
        network.round.reads += 1.0;
        network.round.bytes += bytes;
        if network.round.reads >= network.limit {
            let round = std::mem::replace(&mut network.round, Round::new());
            let rate = round.bytes as f64 / round.began.elapsed().as_secs_f64().max(1e-6);
            if rate > 1.15 * network.best_rate && network.limit == network.ceiling {
                network.ceiling = (network.ceiling * 1.5).min(network.max_ceiling);
                network.limit = network.ceiling;
            }
            network.best_rate = network.best_rate.max(rate);
        }
    }

    /// Lowers the limit after a throttling reply. The step is small, so that only a burst of them has much effect.
    pub(super) fn throttled(&self) {
        let network = &mut *lock(&self.network);
        network.limit = (network.limit * 0.93).max(1.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size in MiB of each read of a model, over 64 connections.
    fn sizes(model: u64) -> Vec<u64> {
        let mut sizes = Vec::new();
        let mut started = 0;
        while started < model {
            let size = network_read_size(64, started, model - started);
            sizes.push(size / MIB);
            started += size;
        }
        sizes
    }

    #[test]
    fn a_large_models_first_and_last_reads_are_staggered_and_the_rest_are_full() {
        let sizes = sizes(10_000 * MIB);
        let (first, last) = (&sizes[..64], &sizes[sizes.len() - 64..]);
        assert!(first.is_sorted() && last.iter().rev().is_sorted());
        for ramp in [first, last] {
            assert!((4..15).all(|size| ramp.contains(&size)), "{ramp:?}");
        }
        assert!(sizes[70..sizes.len() - 70].iter().all(|&size| size == 16));
    }

    #[test]
    fn a_small_model_gives_every_connection_a_read() {
        assert_eq!(sizes(256 * MIB), [4; 64]);
    }

    #[test]
    fn a_read_with_no_end_in_sight_is_full() {
        assert_eq!(network_read_size(1, u64::MAX, u64::MAX), 16 * MIB);
    }
}
