//! How many requests run at once, and how large they are.

use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::base::memory::lock;
use crate::request::options::Tuning;
use crate::store::Medium;

const MIB: u64 = 1 << 20;
/// A request takes this many permits divided by its medium's limit, so limits can change and media can mix.
const PERMITS: u32 = 1 << 24;
/// Enough for 25 Gbit/s from S3, where one connection gives about 90 MB/s after 40 ms.
const FIRST_CONNECTIONS: f64 = 64.0;

pub(super) struct ConcurrencyLimiter {
    permits: Arc<Semaphore>,
    tuning: Tuning,
    network: Mutex<Connections>,
}

/// The right to have one request under way.
pub(super) struct RequestPermit {
    pub(super) medium: Medium,
    _permit: Option<OwnedSemaphorePermit>,
}

struct Connections {
    /// Falls under throttling, and climbs back to `ceiling`.
    limit: f64,
    /// Grows up to `most` for as long as that raises the throughput.
    ceiling: f64,
    most: f64,
    best_rate: f64,
    round: Round,
}

/// As many reads as run at once.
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

impl ConcurrencyLimiter {
    pub(super) fn new(tuning: Tuning) -> Self {
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
        let room = (tuning.cores as u64 * 32).clamp(64, 512).min(descriptors / 4).max(1) as f64;
        let (first, most) = tuning.concurrency.map_or((FIRST_CONNECTIONS.min(room), room), |n| (n as f64, n as f64));
        let network = Connections { limit: first, ceiling: first, most, best_rate: 0.0, round: Round::new() };
        Self { permits: Arc::new(Semaphore::new(PERMITS as usize)), tuning, network: Mutex::new(network) }
    }

    pub(super) fn limit(&self, medium: Medium) -> usize {
        let Tuning { concurrency, cores, .. } = self.tuning;
        match medium {
            // A few more than the cores, so that none idles while the next read is handed out.
            Medium::PageCache => concurrency.unwrap_or(cores.min(64) + 2),
            Medium::Disk | Medium::Mount => concurrency.unwrap_or(64),
            Medium::Network => lock(&self.network).limit as usize,
            Medium::Sequential => 1,
        }
    }

    pub(super) fn read_size(&self, medium: Medium, remaining: u64) -> u64 {
        match medium {
            // Smaller reads keep every connection busy through a small model, and through the end of a large one.
            Medium::Network => (remaining / self.limit(medium) as u64).clamp(4 * MIB, 16 * MIB),
            Medium::PageCache => 8 * MIB,
            _ => 4 * MIB,
        }
    }

    /// Waits for room. Those who ask first enter first.
    pub(super) async fn enter(&self, medium: Medium) -> RequestPermit {
        let share = PERMITS / self.limit(medium) as u32;
        RequestPermit { medium, _permit: Arc::clone(&self.permits).acquire_many_owned(share).await.ok() }
    }

    /// Notes that a network request succeeded.
    pub(super) fn succeeded(&self, bytes: u64) {
        let network = &mut *lock(&self.network);
        network.limit = (network.limit * 1.005 + 0.05).min(network.ceiling);
        network.round.reads += 1.0;
        network.round.bytes += bytes;
        if network.round.reads >= network.limit {
            let round = std::mem::replace(&mut network.round, Round::new());
            let rate = round.bytes as f64 / round.began.elapsed().as_secs_f64().max(1e-6);
            if rate > 1.15 * network.best_rate && network.limit == network.ceiling {
                network.ceiling = (network.ceiling * 1.5).min(network.most);
                network.limit = network.ceiling;
            }
            network.best_rate = network.best_rate.max(rate);
        }
    }

    /// Notes that the server asked for fewer requests. One such reply changes little, and a burst of them much.
    pub(super) fn throttled(&self) {
        let network = &mut *lock(&self.network);
        network.limit = (network.limit * 0.93).max(1.0);
    }
}
