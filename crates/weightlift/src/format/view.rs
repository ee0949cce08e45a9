//! The parts of a file that have been read so far.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{ParseStop, Parsed, header_too_large, truncated};
use crate::base::limits;

/// Missing ranges that are at most this many bytes apart are requested as one.
const MERGE_GAP: u64 = 1024;

/// The parts of a file that have been read so far. A parser that needs other parts gets [`ParseStop::Need`].
pub(crate) struct View {
    /// The size of the whole file.
    size: u64,
    /// The bytes that have been read, by offset. The first starts at zero, and no two overlap or are adjacent.
    chunks: BTreeMap<u64, Vec<u8>>,
}

impl View {
    /// Makes a view of a file of `size` bytes. `head` is the file's start: all of it, or a few kilobytes at least.
    pub(crate) fn new(size: u64, head: Vec<u8>) -> Self {
        Self { size, chunks: [(0, head)].into() }
    }

    /// Adds the bytes that were read at `offset`, and merges them with any that they overlap or adjoin.
    pub(crate) fn insert(&mut self, offset: u64, bytes: Vec<u8>) {
        let join = |chunk: &mut Vec<u8>, at: u64, more: &[u8]| {
            chunk.extend_from_slice(more.get(chunk.len() - at as usize..).unwrap_or_default());
        };
        let (start, mut chunk) = match self.chunks.range_mut(..=offset).next_back() {
            Some((&start, before)) if start + before.len() as u64 >= offset => {
                join(before, offset - start, &bytes);
                (start, std::mem::take(before))
            }
            _ => (offset, bytes),
        };
        let end = start + chunk.len() as u64;
        for (at, after) in self.chunks.extract_if(start..=end, |_, _| true) {
            join(&mut chunk, at - start, &after);
        }
        self.chunks.insert(start, chunk);
    }

    pub(super) fn size(&self) -> u64 {
        self.size
    }

    /// Returns the bytes from the start of the file up to the first that has not been read.
    pub(super) fn head(&self) -> &[u8] {
        self.known_from(0)
    }

    /// Returns the bytes from `offset` up to the first that has not been read.
    pub(super) fn known_from(&self, offset: u64) -> &[u8] {
        let nearest = self.chunks.range(..=offset).next_back();
        let known = nearest.and_then(|(start, bytes)| bytes.get(usize::try_from(offset - start).ok()?..));
        known.unwrap_or_default()
    }

    /// Returns `len` bytes from `offset`, or asks for those that are missing.
    ///
    /// Both numbers may come unchecked from the file: they are checked before anything is read.
    pub(super) fn get(&self, offset: u64, len: u64) -> Parsed<&[u8]> {
        if len > limits::HEADER_BYTES {
            return Err(header_too_large());
        }
        self.require(std::iter::once(offset..offset.saturating_add(len)))?;
        Ok(&self.known_from(offset)[..len as usize])
    }

    /// Succeeds if all these ranges have been read, and otherwise asks for all their missing bytes at once.
    pub(super) fn require(&self, ranges: impl Iterator<Item = Range<u64>>) -> Parsed<()> {
        let mut missing = Vec::new();
        for range in ranges {
            if range.end > self.size {
                return Err(truncated(self.size, range.end));
            }
            let start = range.start + self.known_from(range.start).len() as u64;
            missing.extend((start < range.end).then_some(start..range.end));
        }
        missing.sort_unstable_by_key(|range| range.start);
        missing.dedup_by(|next, last| {
            let near = next.start <= last.end.saturating_add(MERGE_GAP);
            last.end = if near { last.end.max(next.end) } else { last.end };
            near
        });
        match missing.iter().map(|range| range.end - range.start).sum() {
            0 => Ok(()),
            1..=limits::HEADER_BYTES => Err(ParseStop::Need(missing)),
            _ => Err(header_too_large()),
        }
    }

    /// Asks for more of the file's start: up to `end` at least, and up to the estimate `likely_end` if that is further.
    ///
    /// Parsing starts over after each read. The head therefore grows fourfold or more, so that all the abandoned
    /// attempts together cost less than the last one.
    pub(super) fn longer_head(&self, end: u64, likely_end: u64) -> ParseStop {
        if end > limits::HEADER_BYTES {
            return header_too_large();
        }
        if end > self.size {
            return truncated(self.size, end);
        }
        let new_end = (4 * end).max(likely_end).min(self.size).min(limits::HEADER_BYTES);
        let missing: Range<u64> = self.head().len() as u64..new_end;
        ParseStop::Need(vec![missing])
    }
}
