//! Maps and unmaps runs of huge pages, and pools freed ones for reuse.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use rustix::mm::{MapFlags, ProtFlags};

use super::lock;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::Size;

/// The size of a huge page.
pub(super) const HUGE_PAGE: usize = 2 << 20;

/// The sole owner of some whole, aligned pages, which are unmapped when it is dropped.
pub(super) struct PageRun(Range<usize>);

impl PageRun {
    /// Maps at least `len` bytes. They take memory only once written.
    pub(super) fn map(len: usize) -> Result<Self> {
        let failed = |cause: &dyn std::fmt::Display| {
            Error::new(
                ErrorCode::OutOfMemory,
                format!("cannot allocate {}: {cause}", Size(len as u64)),
                "use `stream` or `select`, free some memory, or raise `ulimit -v`",
            )
        };
        let padded = len.checked_add(2 * HUGE_PAGE - 1).ok_or_else(|| failed(&"too large"))? / HUGE_PAGE * HUGE_PAGE;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the system chooses the address, so no existing memory is touched.
        let mapped = unsafe { rustix::mm::mmap_anonymous(std::ptr::null_mut(), padded, access, MapFlags::PRIVATE) };
        let mapped = mapped.map_err(|error| failed(&error))?.expose_provenance();
        let start = mapped.next_multiple_of(HUGE_PAGE);
        let end = start + padded - HUGE_PAGE;
        // Unmaps the padding on either side of the aligned range.
        drop((Self(mapped..start), Self(end..mapped + padded)));
        #[cfg(target_os = "linux")]
        {
            use rustix::mm::Advice;
            // A huge page for a few small tensors would be mostly wasted, and some systems use huge pages by default.
            let advice = if len >= HUGE_PAGE / 2 { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
            // SAFETY: the range was mapped just above, and this advice changes no contents.
            let _ = unsafe { rustix::mm::madvise(pointer(start).cast(), end - start, advice) };
        }
        Ok(Self(start..end))
    }

    /// # Safety
    /// `addresses` must be whole pages that came from [`PageRun::into_raw`], and that nothing else owns or uses.
    pub(super) unsafe fn from_raw(addresses: Range<usize>) -> Self {
        Self(addresses)
    }

    /// Gives up ownership of the pages without unmapping them, and returns their addresses.
    pub(super) fn into_raw(mut self) -> Range<usize> {
        std::mem::take(&mut self.0)
    }

    /// Keeps the first `at` bytes, and returns the rest.
    fn split_off(&mut self, at: usize) -> Self {
        let cut = self.0.start + at;
        let end = self.0.end;
        self.0.end = cut;
        Self(cut..end)
    }
}

impl Drop for PageRun {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // SAFETY: this run owns the range, and nothing refers to it any more.
            let _ = unsafe { rustix::mm::munmap(pointer(self.0.start).cast(), self.0.len()) };
        }
    }
}

pub(super) fn pointer(address: usize) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address)
}

/// Keeps the pages of dropped tensors for reuse, which saves the system from zeroing new ones.
#[derive(Default)]
pub(crate) struct Pool(Mutex<IdleRuns>);

/// The contents of a [`Pool`].
#[derive(Default)]
struct IdleRuns {
    /// The runs, by start address.
    runs: BTreeMap<usize, PageRun>,
    bytes: usize,
    capacity: usize,
}

impl Pool {
    /// Keeps as much of `run` as there is room for, merged with adjacent runs, and unmaps the rest.
    pub(super) fn give(&self, mut run: PageRun) {
        // This must not wait: in a forked child, the thread that holds the lock may not exist.
        let Ok(mut idle) = self.0.try_lock() else { return };
        let room = idle.capacity.saturating_sub(idle.bytes) / HUGE_PAGE * HUGE_PAGE;
        let excess = run.split_off(room.min(run.0.len()));
        if !run.0.is_empty() {
            idle.bytes += run.0.len();
            if let Some(next) = idle.runs.remove(&run.0.end) {
                run.0.end = next.into_raw().end;
            }
            match idle.runs.range_mut(..run.0.start).next_back() {
                Some((_, previous)) if previous.0.end == run.0.start => previous.0.end = run.into_raw().end,
                _ => drop(idle.runs.insert(run.0.start, run)),
            }
        }
        // The lock is released before the excess is unmapped.
        drop((idle, excess));
    }

    /// Takes `len` bytes, rounded up to whole pages, from the shortest run that is long enough.
    pub(super) fn take(&self, len: usize) -> Option<PageRun> {
        let len = len.checked_next_multiple_of(HUGE_PAGE)?;
        let mut idle = lock(&self.0);
        let start = idle.runs.values().filter(|run| run.0.len() >= len).min_by_key(|run| run.0.len())?.0.start;
        let mut run = idle.runs.remove(&start)?;
        let rest = run.split_off(len);
        if !rest.0.is_empty() {
            idle.runs.insert(rest.0.start, rest);
        }
        idle.bytes -= len;
        Some(run)
    }

    /// Raises the pool's capacity by `bytes`. A capacity of zero, such as after the arena is dropped, stays zero.
    pub(crate) fn grow_capacity(&self, bytes: u64) {
        let mut idle = lock(&self.0);
        if idle.capacity > 0 {
            idle.capacity = idle.capacity.saturating_add(usize::try_from(bytes).unwrap_or(usize::MAX));
        }
    }

    /// Sets how many bytes the pool may hold, and frees the shortest runs until it is within that.
    pub(super) fn resize(&self, capacity: usize) {
        let mut idle = lock(&self.0);
        idle.capacity = capacity;
        while idle.bytes > capacity
            && let Some(start) = idle.runs.values().min_by_key(|run| run.0.len()).map(|run| run.0.start)
        {
            idle.bytes -= idle.runs.remove(&start).map_or(0, |run| run.0.len());
        }
    }
}
