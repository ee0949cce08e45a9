//! What the policy, its shell and the timelines all go by: the ids of requests and runs, and the time.

use std::time::Instant;

/// A moment, on both of the system's clocks.
#[derive(Clone, Copy)]
pub(crate) struct Time {
    /// Every decision uses this clock, which never jumps.
    pub(crate) monotonic: Instant,
    /// Seconds since 1970, which are only shown to users.
    pub(crate) unix_seconds: f64,
}

/// No two requests have the same id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RequestId(pub(crate) u64);

/// No two runs have the same id, and a later run has a greater one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RunId(pub(super) u64);
