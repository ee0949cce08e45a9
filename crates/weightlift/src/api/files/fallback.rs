//! Repeats work whose bytes came from the shared cache and failed their hash.
//!
//! Bytes that were wrong before their upload have sound checksums, so only a file's hash finds them, once they have
//! been read. That failure turns the shared cache off for the checkpoint, so a second attempt reads the origin.

use std::sync::atomic::Ordering::Relaxed;

use crate::base::error::{Error, ErrorCode};
use crate::request::report::Meter;

/// Allows one operation a single second attempt. A stream has none, since it cannot take its tensors back.
#[derive(Default)]
pub(crate) struct OriginFallback {
    is_used: bool,
}

impl OriginFallback {
    /// Whether to repeat the attempt that `meter` has measured, and that ended in `error`.
    pub(crate) fn should_retry(&mut self, error: &Error, meter: &Meter) -> bool {
        let has_read_shared_cache = meter.transfer.bytes_from_shared.load(Relaxed) > 0;
        if self.is_used || error.code() != ErrorCode::Corrupt || !has_read_shared_cache {
            return false;
        }
        self.is_used = true;
        meter.supersede();
        true
    }
}
