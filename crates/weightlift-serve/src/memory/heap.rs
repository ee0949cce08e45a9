//! Keeps the manager's own memory from growing, by tuning glibc's allocator. Other C libraries are left as they are.
//!
//! Opening a model parses megabytes of headers and tokenizers on threads of its own, and frees nearly all of it.
#![allow(unsafe_code)]

/// Makes all threads share one heap. It must be called before they start.
///
/// By default glibc has up to eight heaps ("arenas") for each core. The few allocations that outlive a start pin pages
/// in each of them, so the manager would grow by about 0.4 MiB with every start.
pub(crate) fn share_one_heap() {
    // SAFETY: it only sets a limit, under the allocator's own lock.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Gives the pages of the heap that hold nothing back to the system. It blocks.
pub(crate) fn release_free_memory() {
    // SAFETY: it is thread-safe, and changes no memory that is in use.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}
