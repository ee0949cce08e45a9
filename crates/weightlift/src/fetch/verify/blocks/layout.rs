//! Where a file's blocks lie. It does no I/O.

use std::ops::Range;

/// A file's `min_block` is this fraction of its size, within the two bounds below.
const BLOCKS_PER_FILE: u64 = 1024;
const SMALLEST_MIN_BLOCK: u64 = 64 << 10;
const LARGEST_MIN_BLOCK: u64 = 2 << 20;

/// A file as consecutive regions, each cut into a power of two of equal blocks.
///
/// Each large tensor is a region. So a tensor, or one rank's rows of it, starts and ends where blocks do, and can be
/// verified without reading anything else.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct BlockLayout {
    /// A region is halved for as long as its blocks keep at least this length.
    pub(super) min_block: u64,
    /// The length of each region.
    pub(super) regions: Vec<u64>,
    /// The offset at which each block ends.
    ends: Vec<u64>,
}

impl BlockLayout {
    /// Lays out a file of `size` bytes that stores tensors at these ranges, which may overlap and be in any order.
    ///
    /// Any file can be verified without its tensors' ranges, but a slice then reads up to two blocks more than its own.
    pub(crate) fn new(size: u64, tensors: impl IntoIterator<Item = Range<u64>>) -> Self {
        let min_block = (size / BLOCKS_PER_FILE).clamp(SMALLEST_MIN_BLOCK, LARGEST_MIN_BLOCK);
        let is_large = |range: &Range<u64>| range.end <= size && range.end.saturating_sub(range.start) >= min_block;
        let mut large: Vec<_> = tensors.into_iter().filter(is_large).collect();
        large.sort_unstable_by_key(|range| (range.start, u64::MAX - range.end));
        let mut regions = Vec::new();
        let mut offset = 0;
        for range in large {
            if range.start >= offset {
                regions.extend([range.start - offset, range.end - range.start]);
                offset = range.end;
            }
        }
        regions.push(size - offset);
        regions.retain(|&len| len > 0);
        Self::of_regions(min_block, regions)
    }

    /// Returns `None` unless the stored regions make up `size` bytes in exactly `blocks` blocks.
    pub(super) fn from_stored(size: u64, min_block: u64, regions: Vec<u64>, blocks: usize) -> Option<Self> {
        if min_block == 0 || regions.contains(&0) || regions.iter().copied().try_fold(0, u64::checked_add)? != size {
            return None;
        }
        // No region has more blocks than bytes, so this sum cannot overflow either.
        let count: u64 = regions.iter().map(|&len| blocks_in(len, min_block)).sum();
        (count == blocks as u64).then(|| Self::of_regions(min_block, regions))
    }

    fn of_regions(min_block: u64, regions: Vec<u64>) -> Self {
        let mut ends = Vec::new();
        for &len in &regions {
            let start = ends.last().copied().unwrap_or(0);
            let shift = blocks_in(len, min_block).ilog2();
            ends.extend((1..=1u128 << shift).map(|nth| start + ((u128::from(len) * nth) >> shift) as u64));
        }
        Self { min_block, regions, ends }
    }

    /// The file's size in bytes.
    pub(crate) fn size(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The index and the whole range of each block that has a byte of `range`.
    pub(super) fn blocks(&self, range: Range<u64>) -> impl Iterator<Item = (usize, Range<u64>)> {
        let first =
            if range.is_empty() { self.ends.len() } else { self.ends.partition_point(|&end| end <= range.start) };
        let block =
            |index: usize| (index, index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]);
        (first..self.ends.len()).map(block).take_while(move |(_, block)| block.start < range.end)
    }
}

/// How many blocks a region of `len` bytes has.
fn blocks_in(len: u64, min_block: u64) -> u64 {
    1 << (len / min_block).max(1).ilog2()
}
