//! Bounds what is read ahead and not yet handed out.

use std::sync::Arc;

use tokio::sync::watch;

use crate::base::memory::Pool;
use crate::store::Medium;

pub(super) struct Budget {
    limit: u64,
    cores: u64,
    state: watch::Sender<BudgetState>,
    pool: Arc<Pool>,
}

#[derive(Default)]
struct BudgetState {
    ahead: u64,
    caller_waits: bool,
}

impl Budget {
    pub(super) fn new(limit: u64, cores: usize, pool: Arc<Pool>) -> Self {
        Self { limit, cores: cores as u64, state: watch::Sender::default(), pool }
    }

    /// How far reads may run ahead. The rest of the limit is kept for recycled pages.
    pub(super) fn window_of(limit: u64) -> u64 {
        limit - limit / 4
    }

    /// Waits until `bytes` more may be read, and returns how much of the limit is then left.
    pub(super) async fn take(&self, bytes: u64, medium: Medium) -> u64 {
        let window = match medium {
            // Cached bytes need no head start, and a short one recycles the same few pages.
            Medium::PageCache => Self::window_of(self.limit).min(self.cores * (64 << 20)),
            _ => Self::window_of(self.limit),
        };
        // A tensor past the limit is read alone, and only once the caller has had the chance to drop the last one.
        let fits = |state: &BudgetState| match state.ahead {
            0 => bytes <= self.limit || state.caller_waits,
            ahead => bytes == 0 || ahead.saturating_add(bytes) <= window,
        };
        let _ = self.state.subscribe().wait_for(fits).await;
        self.state.send_modify(|state| state.ahead += bytes);
        self.limit.saturating_sub(self.state.borrow().ahead)
    }

    pub(super) fn give_back(&self, bytes: u64) {
        if bytes > 0 {
            // Reads from a network end in bursts, whose pages come back before the next reads begin. This goes first,
            // so that those bytes are not counted twice if `take` runs in between.
            self.pool.widen(bytes);
            self.state.send_modify(|state| state.ahead -= bytes);
        }
    }

    pub(super) fn set_caller_waits(&self, waits: bool) {
        self.state.send_if_modified(|state| std::mem::replace(&mut state.caller_waits, waits) != waits && waits);
    }
}
