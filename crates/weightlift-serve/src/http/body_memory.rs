//! Counts the memory that the bodies of all requests hold together.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::Notify;

use super::connections::STALL_GRACE;
use super::listener::BUFFER_BYTES;

/// How long a body waits for memory, which is long enough for one that has just stalled to be given up.
const LONGEST_WAIT: Duration = STALL_GRACE.saturating_add(Duration::from_millis(500));
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct BodyMemory {
    used: AtomicU64,
    /// Asks the bodies whose clients have stalled to give their memory up.
    pub(super) shortage: Notify,
}

impl BodyMemory {
    pub(super) fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }
}

/// One body's share of the memory, which dropping gives back.
///
/// A body that fits a connection's buffer takes none. The number of connections bounds those, and so large bodies
/// cannot keep ordinary requests out.
pub(super) struct BodyPermit {
    memory: Arc<BodyMemory>,
    bytes: u64,
}

impl BodyPermit {
    pub(super) fn new(memory: &Arc<BodyMemory>) -> Self {
        Self { memory: Arc::clone(memory), bytes: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Grows to `size` if all bodies then stay within `limit`, and returns whether it did.
    fn try_grow(&mut self, size: usize, limit: u64) -> bool {
        let added = if size > BUFFER_BYTES { (size as u64).saturating_sub(self.bytes) } else { 0 };
        let add = |used: u64| used.checked_add(added).filter(|sum| *sum <= limit);
        let has_grown = added == 0 || self.memory.used.try_update(Relaxed, Relaxed, add).is_ok();
        self.bytes += if has_grown { added } else { 0 };
        has_grown
    }

    /// As `try_grow`, but waits briefly for room. Bodies that waited without limit could be waiting for each other.
    pub(super) async fn grow(&mut self, size: usize, limit: u64) -> bool {
        let mut began = None;
        while !self.try_grow(size, limit) {
            if began.get_or_insert_with(Instant::now).elapsed() > LONGEST_WAIT {
                return false;
            }
            self.memory.shortage.notify_waiters();
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        true
    }

    /// Counts `bytes`, even beyond the limit, until the last copy of the result has been sent or dropped.
    pub(super) fn attach(mut self, bytes: Bytes) -> Bytes {
        self.try_grow(bytes.len(), u64::MAX);
        if self.is_empty() { bytes } else { Bytes::from_owner(CountedBytes { bytes, _permit: self }) }
    }
}

impl Drop for BodyPermit {
    fn drop(&mut self) {
        if !self.is_empty() {
            self.memory.used.fetch_sub(self.bytes, Relaxed);
        }
    }
}

struct CountedBytes {
    bytes: Bytes,
    _permit: BodyPermit,
}

impl AsRef<[u8]> for CountedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
