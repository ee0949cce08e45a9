//! Computes the checksums of a file's blocks from bytes that come in any order, on any thread.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crc32fast::Hasher;

use super::{BlockLayout, FileChecksums};
use crate::base::error::{Error, Result};
use crate::base::memory::lock;

/// Builds one file's entry of a block manifest.
pub(crate) struct BlockHasher {
    layout: Arc<BlockLayout>,
    /// Further offsets, ascending, at which a range may start or end and still have a checksum.
    cuts: Vec<u64>,
    /// The ranges that have been hashed, by their start. Neighbours are merged, except across a block's end or a cut.
    pieces: Mutex<BTreeMap<u64, Piece>>,
    /// The total length of the pieces.
    hashed_bytes: AtomicU64,
}

#[derive(Clone, Copy)]
struct Piece {
    end: u64,
    crc32: u32,
}

impl BlockHasher {
    pub(crate) fn new(layout: impl Into<Arc<BlockLayout>>) -> Self {
        Self::with_cuts(layout.into(), Vec::new())
    }

    /// A hasher whose [`Self::checksum`] also knows ranges that start or end at one of `cuts`.
    pub(crate) fn with_cuts(layout: Arc<BlockLayout>, mut cuts: Vec<u64>) -> Self {
        cuts.sort_unstable();
        Self { layout, cuts, pieces: Mutex::default(), hashed_bytes: 0.into() }
    }

    /// Hashes `bytes`, which start at `offset` in the file. Several threads may do so at once.
    ///
    /// Bytes that it has had already, as when a part is sent again, are ignored. So are those past the file's end.
    pub(crate) fn update(&self, offset: u64, bytes: &[u8]) {
        let end = offset.saturating_add(bytes.len() as u64);
        for (_, block) in self.layout.blocks(offset..end) {
            let mut start = block.start.max(offset);
            while start < block.end.min(end) {
                let next_cut = self.cuts.partition_point(|&cut| cut <= start);
                let before = next_cut.checked_sub(1).map_or(0, |index| self.cuts[index]);
                let bounds =
                    block.start.max(before)..block.end.min(self.cuts.get(next_cut).copied().unwrap_or(u64::MAX));
                let stop = bounds.end.min(end);
                self.add(start, &bytes[(start - offset) as usize..(stop - offset) as usize], &bounds);
                start = stop;
            }
        }
    }

    /// Adds bytes that lie within `bounds`, and merges them with their neighbours there.
    fn add(&self, offset: u64, bytes: &[u8], bounds: &Range<u64>) {
        let range = offset..offset + bytes.len() as u64;
        let piece = Piece { end: range.end, crc32: crc32fast::hash(bytes) };
        let mut pieces = lock(&self.pieces);
        while let Some(gap) = first_gap(&pieces, range.clone()) {
            let mut start = gap.start;
            let mut merged = piece;
            if gap != range {
                let new_bytes = &bytes[(gap.start - offset) as usize..(gap.end - offset) as usize];
                merged = Piece { end: gap.end, crc32: crc32fast::hash(new_bytes) };
            }
            if let Some((&before_start, &before)) = pieces.range(bounds.start..start).next_back()
                && before.end == start
            {
                merged.crc32 = append(before.crc32, start, merged);
                start = before_start;
            }
            if merged.end < bounds.end
                && let Some(after) = pieces.remove(&merged.end)
            {
                merged = Piece { end: after.end, crc32: append(merged.crc32, merged.end, after) };
            }
            pieces.insert(start, merged);
            self.hashed_bytes.fetch_add(gap.end - gap.start, Ordering::Release);
        }
    }

    pub(super) fn hashed_bytes(&self) -> u64 {
        self.hashed_bytes.load(Ordering::Acquire)
    }

    /// Whether every byte of `range` has been hashed.
    pub(super) fn has(&self, range: Range<u64>) -> bool {
        first_gap(&lock(&self.pieces), range).is_none()
    }

    /// The CRC-32 of a range that starts and ends where blocks do, or at cuts. `None` until all of it has been hashed.
    pub(crate) fn checksum(&self, range: Range<u64>) -> Option<u32> {
        let pieces = lock(&self.pieces);
        let mut offset = range.start;
        let mut crc32 = 0;
        while offset < range.end {
            let piece = *pieces.get(&offset)?;
            crc32 = if offset == range.start { piece.crc32 } else { append(crc32, offset, piece) };
            offset = piece.end;
        }
        (offset == range.end).then_some(crc32)
    }

    /// The file's entry, given its SHA-256 in lower-case hex. Every byte must have been hashed.
    pub(crate) fn finish(&self, sha256: String) -> Result<FileChecksums> {
        let blocks = self.layout.blocks(0..self.layout.size()).map(|(_, block)| self.checksum(block));
        let crc32 = blocks.collect::<Option<_>>().ok_or_else(|| Error::bug("part of a file has no checksum"))?;
        Ok(FileChecksums { sha256, layout: Arc::clone(&self.layout), crc32 })
    }
}

/// The first part of `range` that no piece covers.
fn first_gap(pieces: &BTreeMap<u64, Piece>, range: Range<u64>) -> Option<Range<u64>> {
    let mut start = pieces.range(..=range.start).next_back().map_or(0, |(_, piece)| piece.end).max(range.start);
    for (&piece_start, piece) in pieces.range(start..) {
        if piece_start > start || start >= range.end {
            return (start < range.end).then(|| start..piece_start.min(range.end));
        }
        start = piece.end;
    }
    (start < range.end).then_some(start..range.end)
}

/// The CRC-32 of bytes whose own is `crc32`, followed by those of `piece`, which starts at `start`.
fn append(crc32: u32, start: u64, piece: Piece) -> u32 {
    let mut whole = Hasher::new_with_initial(crc32);
    whole.combine(&Hasher::new_with_initial_len(piece.crc32, piece.end - start));
    whole.finalize()
}
