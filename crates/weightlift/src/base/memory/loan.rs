//! Lends disjoint parts of one buffer to several reads at once.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::Arc;

use crate::base::error::{Error, Result};

/// Keeps a buffer at a fixed address while windows point into it. A shared reference gives no access to the buffer.
struct LentBuffer<B>(UnsafeCell<B>);

// SAFETY: a shared `LentBuffer` gives no access to its contents.
unsafe impl<B: Send> Sync for LentBuffer<B> {}

/// Exclusive access to part of a buffer, which stays alive as long as the window does.
pub(crate) struct Window {
    start: *mut u8,
    len: usize,
    owner: Arc<dyn Send + Sync>,
    finisher: Option<Arc<dyn Finisher>>,
    observer: Option<Arc<dyn Observer>>,
}

/// Sees the bytes that a read has put in a window, before any [`Finisher`] changes them, on the thread that read them.
pub(crate) trait Observer: Send + Sync {
    /// `offset` is where the bytes start in their file.
    fn observe(&self, offset: u64, bytes: &[u8]);
}

/// Post-processes bytes that were just read in place, on the thread that read them.
pub(crate) trait Finisher: Send + Sync {
    fn finish(&self, bytes: &mut [u8]);
}

// SAFETY: a window is a `&mut [u8]` together with its owner, and both may cross threads.
unsafe impl Send for Window {}

impl Window {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.len
    }

    /// Splits off the first `len` bytes.
    pub(crate) fn split_to(&mut self, len: usize) -> Self {
        assert!(len <= self.len);
        let front = Self {
            start: self.start,
            len,
            owner: Arc::clone(&self.owner),
            finisher: self.finisher.clone(),
            observer: self.observer.clone(),
        };
        self.start = self.start.wrapping_add(len);
        self.len -= len;
        front
    }

    /// Sets the finisher of this window, and of the windows that are later split off it.
    pub(crate) fn set_finisher(&mut self, finisher: Arc<dyn Finisher>) {
        self.finisher = Some(finisher);
    }

    /// Sets the observer of this window, and of the windows that are later split off it.
    pub(crate) fn set_observer(&mut self, observer: Arc<dyn Observer>) {
        self.observer = Some(observer);
    }

    /// Passes a filled window to its observer, at most once. `offset` is where its bytes start in their file.
    pub(super) fn notify_observer(&mut self, offset: u64) {
        if let Some(observer) = self.observer.take() {
            observer.observe(offset, self.as_mut());
        }
    }

    /// Consumes a window that has been filled, and runs its finisher if it has one.
    pub(super) fn finish(mut self) {
        if let Some(finisher) = self.finisher.take() {
            finisher.finish(self.as_mut());
        }
    }
}

impl AsMut<[u8]> for Window {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: `owner` keeps the bytes alive and in place, and windows never overlap.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

/// The owner's handle on a buffer that is lent out as windows, with which it takes the buffer back.
pub(crate) struct Loan<B>(Arc<LentBuffer<B>>);

impl<B: AsMut<[u8]> + Send + 'static> Loan<B> {
    /// Lends out `buffer`. Returns the loan and one window over the whole buffer.
    pub(crate) fn new(buffer: B) -> (Self, Window) {
        let lent = Arc::new(LentBuffer(UnsafeCell::new(buffer)));
        // SAFETY: this is the only borrow of the buffer until `reclaim` has seen every window dropped.
        let bytes = unsafe { &mut *lent.0.get() }.as_mut();
        let window = Window {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
            owner: Arc::clone(&lent) as _,
            finisher: None,
            observer: None,
        };
        (Self(lent), window)
    }

    /// Takes the buffer back. Fails if any window still exists, which is a bug: a finished read drops all of its
    /// windows.
    pub(crate) fn reclaim(self) -> Result<B> {
        Arc::into_inner(self.0)
            .map(|lent| lent.0.into_inner())
            .ok_or_else(|| Error::bug("a read ended before its last byte"))
    }
}
