//! Tells whether the process forked during some piece of work.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

static REGISTERED: AtomicBool = AtomicBool::new(false);
static BEGUN: AtomicU64 = AtomicU64::new(0);
static ENDED: AtomicU64 = AtomicU64::new(0);

pub(crate) struct ForkWatch(u64);

impl ForkWatch {
    pub(crate) fn start() -> Self {
        extern "C" fn before() {
            BEGUN.fetch_add(1, SeqCst);
        }
        extern "C" fn in_parent() {
            ENDED.fetch_add(1, SeqCst);
        }
        // Forks that other threads had begun never end in the child.
        extern "C" fn in_child() {
            ENDED.store(BEGUN.load(SeqCst), SeqCst);
        }
        // A thread must not go on before the handlers are there. Two threads may both add them, which is harmless, where
        // a lock could be left held in a child.
        if !REGISTERED.load(SeqCst) {
            // SAFETY: the handlers touch only atomics, which is safe at any point of a fork.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
            REGISTERED.store(true, SeqCst);
        }
        Self(ENDED.load(SeqCst))
    }

    pub(crate) fn saw_fork(&self) -> bool {
        BEGUN.load(SeqCst) > self.0
    }
}
