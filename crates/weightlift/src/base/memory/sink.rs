//! The destination of one read.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Window, lock};

/// A window to fill with the file's bytes that start at `offset`.
pub(crate) struct Part {
    pub(crate) offset: u64,
    pub(crate) window: Window,
}

impl Part {
    pub(crate) fn end(&self) -> u64 {
        self.offset + self.window.len() as u64
    }

    /// Splits off the bytes before the file offset `end`.
    pub(crate) fn split_to(&mut self, end: u64) -> Self {
        let front = Self { offset: self.offset, window: self.window.split_to((end - self.offset) as usize) };
        self.offset = end;
        front
    }
}

/// Scatters a range of a file into windows, dropping the bytes between them.
///
/// It fills from front to back at one cursor, and drops each window once that is full. Several requests may race
/// to feed it, and none can write a byte twice.
pub(crate) struct Sink {
    parts: Mutex<VecDeque<Part>>,
    cursor: AtomicU64,
    end: u64,
}

impl Sink {
    /// `parts` are in file order and do not overlap.
    pub(crate) fn new(parts: Vec<Part>) -> Self {
        let start = parts.first().map_or(0, |part| part.offset);
        let end = parts.last().map_or(0, Part::end);
        Self { parts: Mutex::new(parts.into()), cursor: AtomicU64::new(start), end }
    }

    /// The range of the file from the cursor to the end of the last part.
    pub(crate) fn remaining(&self) -> Range<u64> {
        self.cursor.load(Ordering::Acquire)..self.end
    }

    /// Copies in `bytes`, which start at `offset` in the file, skipping any that were already written.
    ///
    /// Panics if `offset` is past the cursor.
    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) {
        let mut parts = lock(&self.parts);
        assert!(offset <= self.remaining().start, "a write may not leave a hole");
        let end = self.end.min(offset + bytes.len() as u64);
        while let Some(part) = parts.front_mut().filter(|part| part.offset < end) {
            let mut filled = part.split_to(end.min(part.end()));
            let from = &bytes[(filled.offset - offset) as usize..][..filled.window.len()];
            filled.window.as_mut().copy_from_slice(from);
            filled.window.notify_observer(filled.offset);
            if part.window.len() == 0 {
                parts.pop_front();
            }
        }
        self.cursor.fetch_max(end, Ordering::Release);
    }

    /// Lets `fill` write everything that remains, in place, and then runs each window's observer and finisher.
    pub(crate) fn fill<E>(&self, fill: impl FnOnce(&mut [Part]) -> Result<(), E>) -> Result<(), E> {
        let mut parts = lock(&self.parts);
        fill(parts.make_contiguous())?;
        for Part { offset, mut window } in parts.drain(..) {
            window.notify_observer(offset);
            window.finish();
        }
        self.cursor.store(self.end, Ordering::Release);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::memory::Loan;

    #[test]
    fn racing_writes_fill_each_byte_once_and_skip_gaps() {
        let (loan, mut window) = Loan::new(vec![0; 5]);
        let sink = Sink::new(vec![Part { offset: 10, window: window.split_to(3) }, Part { offset: 15, window }]);
        sink.write(10, b"ab");
        sink.write(10, b"XXc-");
        assert_eq!(sink.remaining(), 14..17);
        sink.write(12, b"X--deX");
        sink.write(14, b"XXX");
        assert_eq!(loan.reclaim().unwrap(), b"abcde");
    }
}
