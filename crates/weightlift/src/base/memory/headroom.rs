//! Refuses work whose many small allocations would exhaust the memory, since Rust aborts when one of those fails.

use rustix::process::{Resource, getrlimit};

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::machine;
use crate::base::text::Size;

/// How much of a `ulimit` to leave unused. glibc reserves 128 MiB of addresses when a thread's heap must grow, and the
/// rest is for other threads' work.
const ADDRESS_MARGIN: u64 = 160 << 20;
/// Smaller amounts are not compared with free memory, since that requires reading the cgroup's files.
const MIN_FREE_MEMORY_CHECK: u64 = 16 << 20;
/// The fewest items between two checks of a growing table. Tables with fewer items are never checked.
const CHECK_EVERY: usize = 1024;

/// Fails unless the process can allocate `bytes` more.
///
/// The error's message has no subject ("needs 1 GiB more to ..."), so the caller must put a name before it.
pub(crate) fn check(bytes: u64) -> Result<()> {
    let refuse = |free: u64, limit_note: &str, hint: &str| {
        let message = format!("needs {} more to list its tensors, and {} is free{limit_note}", Size(bytes), Size(free));
        Err(Error::new(ErrorCode::OutOfMemory, message, hint))
    };
    for (resource, status_field, flag) in [(Resource::As, "VmSize:", "-v"), (Resource::Data, "VmData:", "-d")] {
        let Some(limit) = getrlimit(resource).current else { continue };
        let free = limit
            .saturating_sub(machine::process_status_bytes(status_field).unwrap_or(0))
            .saturating_sub(ADDRESS_MARGIN);
        if bytes > free {
            return refuse(free, &format!(" under `ulimit {flag}`"), &format!("raise `ulimit {flag}`"));
        }
    }
    match (bytes >= MIN_FREE_MEMORY_CHECK).then(machine::free_memory).flatten() {
        Some(free) if bytes > free.bytes => refuse(free.bytes, "", "give the process more memory"),
        _ => Ok(()),
    }
}

/// Fails unless a table of `items` entries, of about `item_bytes` each, has room to double.
///
/// Call it as each entry is added: only an occasional call makes the check.
pub(crate) fn check_growth(items: usize, item_bytes: usize) -> Result<()> {
    // Large tables are checked less often, but before they have grown by a sixteenth.
    let is_due = items >= CHECK_EVERY && items.is_multiple_of(CHECK_EVERY.max(items.next_power_of_two() / 32));
    if is_due { check(items as u64 * item_bytes as u64) } else { Ok(()) }
}

/// Like [`check`], for a step that needs `item_bytes` for each of `items`. Fewer than [`CHECK_EVERY`] items always
/// pass.
pub(crate) fn check_each(items: usize, item_bytes: usize) -> Result<()> {
    if items >= CHECK_EVERY { check(items as u64 * item_bytes as u64) } else { Ok(()) }
}
