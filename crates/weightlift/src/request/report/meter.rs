//! Measures one pass through the files, and works out what limited its speed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::counters::{Counters, Stopwatch};
use crate::request::report::{Bottleneck, Report};
use crate::store::Medium;

/// A `memory_limit` below this cannot keep enough reads in flight to saturate a disk or a network.
const LOW_MEMORY_LIMIT: u64 = 256 << 20;

/// The counters and timers of one pass through the files. A load may make several passes.
pub(crate) struct Meter {
    pub(crate) transfer: Arc<Counters>,
    /// The caller's time waiting for tensors.
    pub(crate) waiting: Stopwatch,
    /// The time for which `memory_limit` held reads back.
    pub(crate) memory_wait: Stopwatch,
    cores: usize,
    memory_limit: u64,
    began: Clocks,
    ended: OnceLock<Clocks>,
    tensors: AtomicU64,
    bytes: AtomicU64,
    verified: AtomicBool,
}

/// A reading of the wall clock and of the process's CPU time.
#[derive(Clone, Copy)]
struct Clocks {
    wall: Instant,
    cpu: Duration,
}

impl Clocks {
    fn now() -> Self {
        Self { wall: Instant::now(), cpu: clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default() }
    }
}

impl Meter {
    pub(crate) fn start(cores: usize, memory_limit: u64) -> Arc<Self> {
        Arc::new(Self {
            transfer: Arc::default(),
            waiting: Stopwatch::default(),
            memory_wait: Stopwatch::default(),
            cores,
            memory_limit,
            began: Clocks::now(),
            ended: OnceLock::new(),
            tensors: AtomicU64::new(0),
            bytes: AtomicU64::new(0),
            verified: AtomicBool::new(false),
        })
    }

    /// Records that a tensor of `bytes` was delivered to the caller.
    pub(crate) fn handed_out(&self, bytes: u64) {
        self.tensors.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn set_verified(&self, verified: bool) {
        self.verified.store(verified, Relaxed);
    }

    /// Marks a failed pass that another one repeats. Its time, requests and warnings still count, but not its tensors.
    pub(crate) fn supersede(&self) {
        self.tensors.store(0, Relaxed);
        self.bytes.store(0, Relaxed);
        // A load is verified if all of its passes are.
        self.set_verified(true);
    }

    /// Records the end of the pass. Only the first call has an effect.
    pub(crate) fn stop(&self) {
        self.ended.get_or_init(Clocks::now);
    }

    pub(crate) fn is_verified(&self) -> bool {
        self.verified.load(Relaxed)
    }

    /// The clocks at the end of the pass, or now if it is still running.
    fn end(&self) -> Clocks {
        self.ended.get().copied().unwrap_or_else(Clocks::now)
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.end().wall - self.began.wall
    }

    pub(crate) fn add_to(&self, report: &mut Report) {
        self.transfer.add_to(report);
        report.tensors += self.tensors.load(Relaxed);
        report.bytes += self.bytes.load(Relaxed);
        report.read += self.elapsed();
    }

    /// Estimates what limited the speed of this pass. `report` holds the totals of the load that it is part of.
    pub(crate) fn bottleneck(&self, report: &Report) -> Bottleneck {
        let cpu = self.end().cpu.saturating_sub(self.began.cpu);
        let time_share = |time: Duration| time.as_secs_f64() / self.elapsed().as_secs_f64();
        let is_common = |events: u64| events >= 4 && 10 * events > report.requests;
        match self.transfer.main_medium() {
            _ if report.resolve + report.headers > report.read => Bottleneck::Opening,
            None => Bottleneck::Opening,
            _ if time_share(self.waiting.total()) < 0.3 => Bottleneck::Caller,
            _ if is_common(self.transfer.throttles()) => Bottleneck::Throttling,
            _ if is_common(self.transfer.faults()) => Bottleneck::Faults,
            _ if time_share(cpu) > 0.8 * self.cores as f64 => Bottleneck::Cpu,
            _ if time_share(self.transfer.hashing.total()) > 0.7 => Bottleneck::Hashing,
            Some(Medium::PageCache) => Bottleneck::Memory,
            _ if self.memory_limit < LOW_MEMORY_LIMIT && time_share(self.memory_wait.total()) > 0.5 => {
                Bottleneck::MemoryLimit
            }
            Some(Medium::Disk | Medium::Mount) => Bottleneck::Disk,
            Some(Medium::Network | Medium::Sequential) => Bottleneck::Network,
        }
    }
}
