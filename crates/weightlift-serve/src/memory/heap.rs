//! Gives the manager's own freed memory back to the system.
#![allow(unsafe_code)]

/// Releases the pages of the heap that hold nothing. It blocks.
///
/// Opening a model parses megabytes of headers and tokenizers on threads of its own. glibc keeps what those free in a
/// heap for each thread, so without this the manager would grow with every start.
pub(crate) fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: this is the signature in malloc.h. It is thread-safe, and changes no memory that is in use.
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}
