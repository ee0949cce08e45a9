//! Tells whether the process forked during some piece of work.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

static HANDLERS_REGISTERED: AtomicBool = AtomicBool::new(false);
static FORKS_BEGUN: AtomicU64 = AtomicU64::new(0);
static FORKS_ENDED: AtomicU64 = AtomicU64::new(0);

/// Detects forks that overlap its lifetime. It holds the number of forks that had ended when it was started.
pub(crate) struct ForkWatch(u64);

impl ForkWatch {
    pub(crate) fn start() -> Self {
        extern "C" fn before() {
            FORKS_BEGUN.fetch_add(1, SeqCst);
        }
        extern "C" fn in_parent() {
            FORKS_ENDED.fetch_add(1, SeqCst);
        }
        // Forks that other threads had begun never end in the child.
        extern "C" fn in_child() {
            FORKS_ENDED.store(FORKS_BEGUN.load(SeqCst), SeqCst);
        }
        // The handlers must be registered before this returns. There is no lock, since a fork could leave it held in
        // the child. Two threads may therefore both register them, which is harmless.
        if !HANDLERS_REGISTERED.load(SeqCst) {
            // SAFETY: the handlers touch only atomics, which is safe at any point of a fork.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
            HANDLERS_REGISTERED.store(true, SeqCst);
        }
        Self(FORKS_ENDED.load(SeqCst))
    }

    /// Whether a fork was in progress at any time since `start`.
    pub(crate) fn saw_fork(&self) -> bool {
        FORKS_BEGUN.load(SeqCst) > self.0
    }
}
