//! Lets other threads write to borrowed memory for the duration of one call.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::sync::mpsc;

/// A buffer that tells a [`Barrier`] when it is dropped.
pub(crate) struct Tracked<B> {
    /// It comes first, so that it has been dropped when the barrier hears of that.
    buffer: B,
    _alive: mpsc::Sender<Infallible>,
}

impl<B: AsMut<[u8]>> AsMut<[u8]> for Tracked<B> {
    fn as_mut(&mut self) -> &mut [u8] {
        self.buffer.as_mut()
    }
}

/// A guard whose `drop` blocks until all of its [`Tracked`] buffers have been dropped.
pub(crate) struct Barrier(mpsc::Receiver<Infallible>);

impl Barrier {
    /// Wraps each buffer so that the returned barrier waits for it. The keys pass through unchanged.
    pub(crate) fn track<K, B>(buffers: impl IntoIterator<Item = (K, B)>) -> (Self, Vec<(K, Tracked<B>)>) {
        let (alive, released) = mpsc::channel();
        let tracked = buffers.into_iter().map(|(key, buffer)| (key, Tracked { buffer, _alive: alive.clone() }));
        (Self(released), tracked.collect())
    }
}

impl Drop for Barrier {
    fn drop(&mut self) {
        let _ = self.0.recv();
    }
}

/// A `&mut [u8]` with its lifetime erased, so that it can be sent to other threads. See [`Borrowed::scope`].
pub(crate) struct Borrowed(&'static mut [u8]);

impl AsMut<[u8]> for Borrowed {
    fn as_mut(&mut self) -> &mut [u8] {
        self.0
    }
}

impl Borrowed {
    /// Calls `work` with the buffers, and returns only when all of them have been dropped.
    pub(crate) fn scope<'a, T>(
        buffers: impl IntoIterator<Item = (&'a str, &'a mut [u8])>,
        work: impl FnOnce(Vec<(String, Tracked<Self>)>) -> T,
    ) -> T {
        // SAFETY: the barrier outlives every `Borrowed`, on a panic too, and is dropped before `'a` ends.
        let erase = |bytes: &'a mut [u8]| Self(unsafe { &mut *std::ptr::from_mut(bytes) });
        let (_barrier, buffers) =
            Barrier::track(buffers.into_iter().map(|(name, bytes)| (name.to_owned(), erase(bytes))));
        work(buffers)
    }
}
