//! Gives each tensor a block of its own, packed into huge pages that are freed with their last block.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::SECTOR;
use super::pages::{HUGE_PAGE, PageRun, Pool, pointer};
use crate::base::error::Result;

const CACHE_LINE: usize = 64;
/// The most address space that is mapped at once, unless one allocation needs more. Mapping in steps lets a stream be
/// far larger than memory.
const MAX_REGION_BYTES: usize = 1 << 30;

/// Contiguous pages, each with a count of the blocks that overlap it. When its count reaches zero, a page is given to
/// the pool, which keeps or unmaps it.
struct Region {
    start: usize,
    ref_counts: Box<[AtomicU32]>,
    pool: Arc<Pool>,
}

/// An exclusively owned range of bytes within a region. Its contents are arbitrary until written.
pub(crate) struct Block {
    region: Option<Arc<Region>>,
    bytes: Range<usize>,
}

impl Block {
    /// Its address is aligned and not null, as even an empty slice's must be.
    const EMPTY: Self = Self { region: None, bytes: CACHE_LINE..CACHE_LINE };

    /// Makes a block in pages of its own. Unlike those of `malloc`, they are huge, and leave the process with it.
    pub(crate) fn alone(len: usize) -> Result<Self> {
        Ok(Arena::new(0).allocate(&[Request { len, file_offset: None }], 0)?.remove(0))
    }

    /// Makes one block that covers all of `run`. Its pages go to `pool` as they are freed.
    fn from_run(run: PageRun, pool: &Arc<Pool>) -> Self {
        let bytes = run.into_raw();
        let ref_counts = (0..bytes.len() / HUGE_PAGE).map(|_| AtomicU32::new(1)).collect();
        Self { region: Some(Arc::new(Region { start: bytes.start, ref_counts, pool: Arc::clone(pool) })), bytes }
    }

    /// Splits off the first `len` bytes.
    fn split_to(&mut self, len: usize) -> Self {
        assert!(len <= self.bytes.len());
        let Some(region) = self.region.clone().filter(|_| len > 0) else { return Self::EMPTY };
        if len == self.bytes.len() {
            return std::mem::replace(self, Self::EMPTY);
        }
        let start = self.bytes.start;
        let cut = start + len;
        if !cut.is_multiple_of(HUGE_PAGE) {
            region.ref_counts[(cut - region.start) / HUGE_PAGE].fetch_add(1, Ordering::Relaxed);
        }
        self.bytes.start = cut;
        Self { region: Some(region), bytes: start..cut }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Some(region) = &self.region else { return };
        let pages = (self.bytes.start - region.start) / HUGE_PAGE..(self.bytes.end - region.start).div_ceil(HUGE_PAGE);
        // Only the two end pages can be shared with other blocks, so the freed ones form a single run.
        let mut freed = pages.filter(|&page| region.ref_counts[page].fetch_sub(1, Ordering::AcqRel) == 1);
        if let Some(first) = freed.next() {
            let end = freed.fold(first, usize::max) + 1;
            // SAFETY: the region got these pages from `into_raw`, and their last user is this block.
            region
                .pool
                .give(unsafe { PageRun::from_raw(region.start + first * HUGE_PAGE..region.start + end * HUGE_PAGE) });
        }
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped while the block lives, and belong to no other block.
        unsafe { std::slice::from_raw_parts(pointer(self.bytes.start), self.bytes.len()) }
    }
}

impl AsMut<[u8]> for Block {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `as_ref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(pointer(self.bytes.start), self.bytes.len()) }
    }
}

/// The length and alignment of one block to allocate.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Request {
    pub(crate) len: usize,
    /// If set, the block's address equals this file offset modulo [`SECTOR`], so that direct I/O can read into it.
    /// Otherwise the block is aligned to a cache line.
    pub(crate) file_offset: Option<u64>,
}

impl Request {
    /// How many bytes to skip from `address` to reach the required alignment.
    fn padding_at(self, address: usize) -> usize {
        match self.file_offset {
            Some(offset) => (offset as usize).wrapping_sub(address) % SECTOR,
            None => address.wrapping_neg() % CACHE_LINE,
        }
    }
}

/// The allocator of one load. Dropping it frees every page that no block is using.
pub(crate) struct Arena {
    /// The part of the latest mapping that has not been allocated yet.
    fresh: Block,
    pool: Arc<Pool>,
    /// About how many more bytes will be allocated.
    expected_bytes: u64,
}

impl Arena {
    /// `expected_bytes` estimates the total that will be allocated, and sets the size of the mappings.
    pub(crate) fn new(expected_bytes: u64) -> Self {
        Self { fresh: Block::EMPTY, pool: Arc::default(), expected_bytes }
    }

    pub(crate) fn pool(&self) -> Arc<Pool> {
        Arc::clone(&self.pool)
    }

    /// Allocates one block for each request, side by side, in recycled pages if possible.
    ///
    /// Until the next call, at most `pool_capacity` bytes of dropped blocks are kept for reuse.
    pub(crate) fn allocate(&mut self, requests: &[Request], pool_capacity: u64) -> Result<Vec<Block>> {
        let end = requests
            .iter()
            .fold(0usize, |at, request| at.saturating_add(request.padding_at(at)).saturating_add(request.len));
        let len = end.checked_next_multiple_of(SECTOR).unwrap_or(usize::MAX);
        // A small batch would waste most of a recycled page.
        let recycled = if len >= HUGE_PAGE / 2 { self.pool.take(len) } else { None };
        self.pool.resize(usize::try_from(pool_capacity).unwrap_or(usize::MAX));
        let mut batch = match recycled {
            Some(run) => Block::from_run(run, &self.pool),
            None => self.take_fresh(len)?,
        };
        self.expected_bytes = self.expected_bytes.saturating_sub(len as u64);
        let blocks = requests.iter().map(|request| {
            let padding = request.padding_at(batch.bytes.start).min(batch.bytes.len());
            drop(batch.split_to(padding));
            batch.split_to(request.len)
        });
        Ok(blocks.collect())
    }

    /// Takes `len` bytes that were never used, mapping a new region if the current one has too few left.
    fn take_fresh(&mut self, len: usize) -> Result<Block> {
        if self.fresh.bytes.len() < len {
            let region_len = len.max(self.expected_bytes.min(MAX_REGION_BYTES as u64) as usize);
            self.fresh = Block::from_run(PageRun::map(region_len)?, &self.pool);
        }
        Ok(self.fresh.split_to(len))
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.pool.resize(0);
    }
}

/// A reusable buffer, aligned for direct I/O.
#[derive(Default)]
pub(crate) struct Scratch(Option<Block>);

impl Scratch {
    /// The buffer's first `len` bytes, after reallocating it if it is too short. Their contents are arbitrary.
    pub(crate) fn get(&mut self, len: usize) -> std::io::Result<&mut [u8]> {
        let block = match self.0.take().filter(|block| block.bytes.len() >= len) {
            Some(block) => block,
            None if len == 0 => Block::EMPTY,
            None => {
                let run = PageRun::map(len).map_err(|_| std::io::ErrorKind::OutOfMemory)?;
                Block::from_run(run, &Arc::default())
            }
        };
        Ok(&mut self.0.insert(block).as_mut()[..len])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packed(len: usize) -> Request {
        Request { len, file_offset: None }
    }

    #[test]
    fn blocks_are_aligned_or_mirror_their_file_offset() {
        let requests = [packed(3), packed(0), packed(70), Request { len: 9, file_offset: Some(8200) }, packed(1)];
        let blocks = Arena::new(0).allocate(&requests, 0).unwrap();
        let placed: Vec<_> = blocks.iter().map(|block| (block.bytes.start % SECTOR, block.bytes.len())).collect();
        assert_eq!(placed, [(0, 3), (64, 0), (64, 70), (8, 9), (64, 1)]);
    }

    #[test]
    fn pages_are_reused_only_after_their_last_block() {
        let mut arena = Arena::new(64 << 20);
        let mut first = arena.allocate(&[packed(HUGE_PAGE + 64), packed(HUGE_PAGE - 64)], u64::MAX).unwrap();
        let start = first[0].bytes.start;
        drop(first.remove(0));
        let second = arena.allocate(&[packed(2 * HUGE_PAGE)], u64::MAX).unwrap();
        assert_eq!(second[0].bytes.start, start + 2 * HUGE_PAGE);
        drop(first);
        assert_eq!(arena.allocate(&[packed(2 * HUGE_PAGE)], u64::MAX).unwrap()[0].bytes.start, start);
    }

    #[test]
    fn a_widened_pool_keeps_more_until_its_arena_ends() {
        let mut arena = Arena::new(64 << 20);
        let (pool, blocks) = (arena.pool(), arena.allocate(&[packed(2 * HUGE_PAGE); 2], HUGE_PAGE as u64).unwrap());
        let [first, second] = blocks.try_into().ok().unwrap();
        pool.grow_capacity(HUGE_PAGE as u64);
        drop(first);
        assert!(pool.take(2 * HUGE_PAGE).is_some());
        drop(arena);
        pool.grow_capacity(4 * HUGE_PAGE as u64);
        drop(second);
        assert!(pool.take(HUGE_PAGE).is_none());
    }

    #[test]
    fn live_blocks_keep_their_bytes_while_others_come_and_go() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut arena = Arena::new(8 << 20);
        let mut live: Vec<(u8, Block)> = Vec::new();
        for round in 0..200 {
            let request = |_| Request {
                len: random.usize(..HUGE_PAGE) >> random.u8(..3),
                file_offset: random.bool().then_some(24),
            };
            let requests: Vec<_> = (0..3).map(request).collect();
            for mut block in arena.allocate(&requests, 16 << 20).unwrap() {
                block.as_mut().fill(round);
                live.push((round, block));
            }
            while live.len() > 12 {
                let (mark, block) = live.swap_remove(random.usize(..live.len()));
                assert!(block.as_ref() == vec![mark; block.bytes.len()]);
            }
        }
    }
}
