//! The parts of a file that have been read so far.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{ParseStop, Parsed, header_too_large, truncated};
use crate::base::limits;

/// Ranges this close are asked for as one.
const GAP: u64 = 1024;

pub(crate) struct View {
    size: u64,
    /// By offset. The first starts at zero, and no two touch.
    chunks: BTreeMap<u64, Vec<u8>>,
}

impl View {
    /// `head` is the start of a file of `size` bytes: all of it, or a few kilobytes at least.
    pub(crate) fn new(size: u64, head: Vec<u8>) -> Self {
        Self { size, chunks: [(0, head)].into() }
    }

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

    pub(super) fn head(&self) -> &[u8] {
        self.known_from(0)
    }

    /// The bytes from `offset` up to the first that has not been read.
    pub(super) fn known_from(&self, offset: u64) -> &[u8] {
        let nearest = self.chunks.range(..=offset).next_back();
        nearest.and_then(|(start, bytes)| bytes.get(usize::try_from(offset - start).ok()?..)).unwrap_or_default()
    }

    /// `len` bytes from `offset`. Both may come straight from the file: they are checked before anything is read.
    pub(super) fn get(&self, offset: u64, len: u64) -> Parsed<&[u8]> {
        if len > limits::HEADER_BYTES {
            return Err(header_too_large());
        }
        self.require(std::iter::once(offset..offset.saturating_add(len)))?;
        Ok(&self.known_from(offset)[..len as usize])
    }

    /// Asks at once for all that is missing from these ranges.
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
            let near = next.start <= last.end.saturating_add(GAP);
            last.end = if near { last.end.max(next.end) } else { last.end };
            near
        });
        match missing.iter().map(|range| range.end - range.start).sum() {
            0 => Ok(()),
            1..=limits::HEADER_BYTES => Err(ParseStop::Need(missing)),
            _ => Err(header_too_large()),
        }
    }

    /// Asks for the head to reach `end` at least, and `likely` if that is further.
    ///
    /// It grows fourfold or more, so that all the parsing that is thrown away costs less than the last.
    pub(super) fn longer_head(&self, end: u64, likely: u64) -> ParseStop {
        if end > limits::HEADER_BYTES {
            return header_too_large();
        }
        if end > self.size {
            return truncated(self.size, end);
        }
        let missing: Range<u64> =
            self.head().len() as u64..(4 * end).max(likely).min(self.size).min(limits::HEADER_BYTES);
        ParseStop::Need(vec![missing])
    }
}
