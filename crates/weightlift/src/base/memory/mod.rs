//! The buffers that reads write into. All of the library's raw memory is owned here, behind safe types.

mod arena;
mod borrowed;
pub(crate) mod forks;
pub(crate) mod headroom;
mod huge_pages;
mod loan;
mod pages;
mod sink;

pub(crate) use arena::{Arena, Block, Request, Scratch};
pub(crate) use borrowed::{Barrier, Borrowed};
pub use huge_pages::prefer_huge_pages;
pub(crate) use loan::{Finisher, Loan, Observer, Window};
pub(crate) use pages::Pool;
pub(crate) use sink::{Part, Sink};

/// The alignment of addresses, offsets and lengths that direct I/O needs.
pub(crate) const SECTOR: usize = 4096;

/// Locks a mutex and ignores poisoning. Use it only for data that a panic cannot leave half-changed.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
