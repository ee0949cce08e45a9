//! Small helpers that any module may use.

use std::sync::{Mutex, MutexGuard, PoisonError};

use weightlift::{Error, ErrorCode};

/// The error for a resource that the system refused. `action` follows "the manager cannot".
pub(crate) fn os_failure(action: &str, error: &std::io::Error) -> Error {
    Error::new(ErrorCode::Io, format!("the manager cannot {action}: {error}"), "raise `ulimit -n` and `ulimit -u`")
}

/// Locks `mutex` even if it is poisoned, so that one task's panic does not stop the others from serving.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Compiles a pattern that is a constant of this crate.
pub(crate) fn regex(pattern: &str) -> regex_lite::Regex {
    regex_lite::Regex::new(pattern).expect("patterns are constants")
}
