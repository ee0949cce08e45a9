//! Memory for *gaps*: the bytes of a file that no caller wants, and that are read only so that it can be verified.

use std::ops::Range;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::base::error::{Error, Result};
use crate::base::memory::{Arena, Loan, Part, Request};

const MAX_BATCH_BYTES: u64 = 16 << 20;

pub(super) struct GapMemory {
    arena: Arena,
    /// Has a permit for each byte that the arena may hold.
    permits: Arc<Semaphore>,
    /// The most bytes that one call of [`Self::allocate`] may ask for.
    pub(super) batch_bytes: u64,
}

impl GapMemory {
    /// It holds at most `limit` bytes at once. That is clamped to between 1 MiB and 1 GiB.
    pub(super) fn new(limit: u64) -> Self {
        let limit = limit.clamp(1 << 20, 1 << 30);
        let permits = Arc::new(Semaphore::new(limit as usize));
        Self { arena: Arena::new(0), permits, batch_bytes: MAX_BATCH_BYTES.min(limit) }
    }

    /// Waits for room, adds a part for each gap to `parts`, and sorts those by offset.
    ///
    /// The room is taken until the permit is dropped.
    pub(super) async fn allocate(
        &mut self,
        gaps: &[Range<u64>],
        parts: &mut Vec<Part>,
    ) -> Result<OwnedSemaphorePermit> {
        let request = |gap: &Range<u64>| Request { len: (gap.end - gap.start) as usize, file_offset: Some(gap.start) };
        let requests: Vec<_> = gaps.iter().map(request).collect();
        let bytes = requests.iter().map(|request| request.len as u32).sum();
        let permit = Arc::clone(&self.permits).acquire_many_owned(bytes).await.map_err(|_| Error::cancelled())?;
        let blocks = self.arena.allocate(&requests, self.permits.available_permits() as u64)?;
        parts
            .extend(gaps.iter().zip(blocks).map(|(gap, block)| Part { offset: gap.start, window: Loan::new(block).1 }));
        parts.sort_unstable_by_key(|part| part.offset);
        Ok(permit)
    }
}
