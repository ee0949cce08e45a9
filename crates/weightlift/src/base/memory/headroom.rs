//! Refuses work whose many small allocations would exhaust the memory, since Rust aborts when one of those fails.

use rustix::process::{Resource, getrlimit};

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::machine;
use crate::base::text::Size;

/// glibc reserves 128 MiB of addresses when a thread's heap must grow. The rest is for other threads' work.
const ADDRESS_MARGIN: u64 = 160 << 20;
/// Less than this is not worth reading the cgroup's files for.
const WORTH_ASKING: u64 = 16 << 20;
/// A growing table is checked once for this many items.
const CHECK_EVERY: usize = 1024;

/// Fails unless the process can have `bytes` more. The error's message is what follows a name in a sentence.
pub(crate) fn check(bytes: u64) -> Result<()> {
    let refuse = |free: u64, under: &str, hint: &str| {
        let message = format!("needs {} more to list its tensors, and {} is free{under}", Size(bytes), Size(free));
        Err(Error::new(ErrorCode::OutOfMemory, message, hint))
    };
    for (resource, used, flag) in [(Resource::As, "VmSize:", "-v"), (Resource::Data, "VmData:", "-d")] {
        let Some(limit) = getrlimit(resource).current else { continue };
        let free = limit.saturating_sub(machine::own_bytes(used).unwrap_or(0)).saturating_sub(ADDRESS_MARGIN);
        if bytes > free {
            return refuse(free, &format!(" under `ulimit {flag}`"), &format!("raise `ulimit {flag}`"));
        }
    }
    match (bytes >= WORTH_ASKING).then(machine::free_memory).flatten() {
        Some(free) if bytes > free.bytes => refuse(free.bytes, "", "give the process more memory"),
        _ => Ok(()),
    }
}

/// For a table that has reached `items`, of about `item_bytes` each: fails unless it could double.
pub(crate) fn check_growth(items: usize, item_bytes: usize) -> Result<()> {
    // Large tables are checked less often, but before they have grown by a sixteenth.
    let is_due = items >= CHECK_EVERY && items.is_multiple_of(CHECK_EVERY.max(items.next_power_of_two() / 32));
    if is_due { check(items as u64 * item_bytes as u64) } else { Ok(()) }
}

/// As [`check`], for a step that needs `item_bytes` for each of `items`. A small one always passes.
pub(crate) fn check_each(items: usize, item_bytes: usize) -> Result<()> {
    if items >= CHECK_EVERY { check(items as u64 * item_bytes as u64) } else { Ok(()) }
}
