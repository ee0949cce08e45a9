//! Limits the memory that holds bytes which were read ahead and not yet handed out.

use std::sync::Arc;

use tokio::sync::watch;

use crate::base::memory::Pool;
use crate::store::Medium;

/// A load's `memory_limit`. Each span, which is a group of neighbouring tensors, takes a share before it is read, and
/// releases it once it is handed out.
pub(super) struct Budget {
    limit: u64,
    cores: u64,
    state: watch::Sender<BudgetState>,
    pool: Arc<Pool>,
}

#[derive(Default)]
struct BudgetState {
    /// The bytes that have been taken and not yet released.
    ahead: u64,
    /// Whether the program that consumes the tensors is waiting for one while no span is queued.
    caller_waits: bool,
}

impl Budget {
    pub(super) fn new(limit: u64, cores: usize, pool: Arc<Pool>) -> Self {
        Self { limit, cores: cores as u64, state: watch::Sender::default(), pool }
    }

    /// How many bytes several spans may read ahead together. The rest of `limit` is kept for recycled pages.
    pub(super) fn max_read_ahead(limit: u64) -> u64 {
        limit - limit / 4
    }

    /// Waits until `bytes` more may be read ahead, and takes them. Only the load's feeder task calls this.
    ///
    /// Returns how much of the limit is then left, which the feeder makes the capacity of the pool of recycled pages.
    pub(super) async fn take(&self, bytes: u64, medium: Medium) -> u64 {
        let max_ahead = match medium {
            // Bytes in the page cache need little read-ahead, and a short one keeps reusing the same few pages.
            Medium::PageCache => Self::max_read_ahead(self.limit).min(self.cores * (64 << 20)),
            _ => Self::max_read_ahead(self.limit),
        };
        // A tensor that is larger than the limit is read alone, and only once the caller has asked for it, and so has
        // had the chance to drop the previous one.
        let fits = |state: &BudgetState| match state.ahead {
            0 => bytes <= self.limit || state.caller_waits,
            ahead => bytes == 0 || ahead.saturating_add(bytes) <= max_ahead,
        };
        let _ = self.state.subscribe().wait_for(fits).await;
        self.state.send_modify(|state| state.ahead += bytes);
        self.limit.saturating_sub(self.state.borrow().ahead)
    }

    /// Returns `bytes` to the budget.
    pub(super) fn release(&self, bytes: u64) {
        if bytes > 0 {
            // Network reads finish in bursts, so their pages are freed before the next reads start, and the pool needs
            // room to keep them. It grows first, since once the bytes are released the feeder may set its capacity
            // anew, and growing after that would count them twice.
            self.pool.grow_capacity(bytes);
            self.state.send_modify(|state| state.ahead -= bytes);
        }
    }

    /// Records whether the caller is waiting with no span queued. Only a change to `true` wakes `take`.
    pub(super) fn set_caller_waits(&self, waits: bool) {
        self.state.send_if_modified(|state| std::mem::replace(&mut state.caller_waits, waits) != waits && waits);
    }
}
