//! Lends disjoint parts of one buffer to several reads at once.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::Arc;

use crate::base::error::{Error, Result};

/// Holds a buffer still. Nothing reaches it through a shared reference.
struct Held<B>(UnsafeCell<B>);

// SAFETY: a shared `Held` gives no access to its contents.
unsafe impl<B: Send> Sync for Held<B> {}

/// Exclusive access to part of a buffer, which stays alive as long as the window does.
pub(crate) struct Window {
    start: *mut u8,
    len: usize,
    owner: Arc<dyn Send + Sync>,
    finisher: Option<Arc<dyn Finisher>>,
}

/// Work on bytes that were just read in place, done by the thread that read them.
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
        let front = Self { start: self.start, len, owner: Arc::clone(&self.owner), finisher: self.finisher.clone() };
        (self.start, self.len) = (self.start.wrapping_add(len), self.len - len);
        front
    }

    /// The windows that are split off it inherit the finisher.
    pub(crate) fn set_finisher(&mut self, finisher: Arc<dyn Finisher>) {
        self.finisher = Some(finisher);
    }

    /// Ends a window that is full.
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

/// The claim on a buffer whose bytes are out on loan.
pub(crate) struct Loan<B>(Arc<Held<B>>);

impl<B: AsMut<[u8]> + Send + 'static> Loan<B> {
    /// Returns the claim and a window over the whole buffer.
    pub(crate) fn new(buffer: B) -> (Self, Window) {
        let held = Arc::new(Held(UnsafeCell::new(buffer)));
        // SAFETY: this is the only borrow of the buffer until `reclaim` has seen every window dropped.
        let bytes = unsafe { &mut *held.0.get() }.as_mut();
        let window =
            Window { start: bytes.as_mut_ptr(), len: bytes.len(), owner: Arc::clone(&held) as _, finisher: None };
        (Self(held), window)
    }

    /// Takes the buffer back. It fails while any window is left, which a finished read never leaves.
    pub(crate) fn reclaim(self) -> Result<B> {
        Arc::into_inner(self.0)
            .map(|held| held.0.into_inner())
            .ok_or_else(|| Error::bug("a read ended before its last byte"))
    }
}
