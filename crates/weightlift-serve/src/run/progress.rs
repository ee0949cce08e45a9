//! Detects a start that has stalled. A start may take any time, as long as it prints something or its memory changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use crate::diagnosis::Ending;
use crate::process::{GroupId, OutputClock, Process, Standby, StandbyState, members};

const HINT: &str = "read the engine's last lines for what it waits on, or raise `stall_timeout`";
/// A process that uses less of a core than this is only polling while it waits.
const MIN_BUSY_CORES: f64 = 0.2;
/// Resident memory must change by more bytes than this to count as progress.
const MIN_MEMORY_CHANGE: u64 = 4 << 20;
/// A process that is busy but silent may be compiling, or spinning in a deadlock. It is allowed this many times the
/// usual timeout.
pub(super) const BUSY_TIMEOUT_FACTOR: u32 = 10;

/// Watches one start for signs of progress.
pub(super) struct Progress {
    group: GroupId,
    output_clock: OutputClock,
    standby: Option<Arc<Standby>>,
}

impl Progress {
    pub(super) fn of(process: &Process, standby: Option<Arc<Standby>>) -> Self {
        Self { group: process.group(), output_clock: process.output.clock(), standby }
    }

    /// The engine's processes, or its standby's while the engine is waiting for that to finish its imports.
    fn working_group(&self) -> GroupId {
        let importing = self.standby.as_ref().filter(|standby| standby.state() == StandbyState::Starting);
        importing.map_or(self.group, |standby| standby.group)
    }

    /// Returns only if the start stalls. The watch begins once `fetched` is set, since the fetch has its own timeout.
    pub(super) async fn stalled(&self, timeout: Duration, fetched: &CancellationToken) -> Ending {
        fetched.cancelled().await;
        let interval = (timeout / 4).min(Duration::from_secs(1));
        let mut last_progress = Instant::now();
        let mut last_busy = Instant::now();
        let mut activity = Activity::default();
        loop {
            tokio::time::sleep(interval).await;
            let now = Instant::now();
            let work = activity.measure(self.working_group(), interval);
            last_progress = last_progress.max(self.output_clock.last_output().unwrap_or(last_progress));
            if work.has_changed_memory {
                last_progress = now;
            }
            if work.was_busy {
                last_busy = now;
            }
            let silence = now.saturating_duration_since(last_progress);
            if silence > timeout && (now - last_busy > timeout || silence > BUSY_TIMEOUT_FACTOR * timeout) {
                let reason = format!("stalled: it printed nothing and loaded nothing for {} s", silence.as_secs());
                return Ending::Abandoned(reason, HINT);
            }
        }
    }
}

/// What a group of processes had used when it was last measured.
#[derive(Default)]
pub(super) struct Activity {
    cpu_seconds: f64,
    resident_bytes: u64,
}

/// What they have done since then.
struct Work {
    was_busy: bool,
    has_changed_memory: bool,
}

impl Activity {
    /// `interval` is the time since the last measurement.
    fn measure(&mut self, group: GroupId, interval: Duration) -> Work {
        let processes = members(group);
        let cpu_seconds = processes.iter().map(|process| process.cpu).sum();
        let resident_bytes: u64 = processes.iter().map(|process| process.resident).sum();
        let was_busy = cpu_seconds - self.cpu_seconds > MIN_BUSY_CORES * interval.as_secs_f64();
        let has_changed_memory = resident_bytes.abs_diff(self.resident_bytes) > MIN_MEMORY_CHANGE;
        self.cpu_seconds = cpu_seconds;
        if has_changed_memory {
            self.resident_bytes = resident_bytes;
        }
        Work { was_busy, has_changed_memory }
    }

    /// Whether the processes have computed, or paged anything in, since they were measured `interval` ago.
    ///
    /// It is true on a system that does not show them.
    pub(super) fn has_worked(&mut self, group: GroupId, interval: Duration) -> bool {
        let work = self.measure(group, interval);
        work.was_busy || work.has_changed_memory || self.resident_bytes == 0
    }
}
