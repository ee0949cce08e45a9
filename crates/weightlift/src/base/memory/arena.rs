//! Gives each tensor a block of its own, packed into huge pages that are freed with their last block.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::SECTOR;
use super::pages::{PAGE, Pool, Run, pointer};
use crate::base::error::Result;

const CACHE_LINE: usize = 64;
/// Address space is mapped in steps, so that a stream can be far larger than memory.
const REGION: usize = 1 << 30;

/// Pages, each with a count of the blocks that touch it. A page leaves when its count reaches zero.
struct Region {
    start: usize,
    users: Box<[AtomicU32]>,
    pool: Arc<Pool>,
}

/// Bytes with one owner. Their contents are arbitrary until written.
pub(crate) struct Block {
    region: Option<Arc<Region>>,
    bytes: Range<usize>,
}

impl Block {
    const EMPTY: Self = Self { region: None, bytes: CACHE_LINE..CACHE_LINE };

    fn over(run: Run, pool: &Arc<Pool>) -> Self {
        let bytes = run.into_raw();
        let users = (0..bytes.len() / PAGE).map(|_| AtomicU32::new(1)).collect();
        Self { region: Some(Arc::new(Region { start: bytes.start, users, pool: Arc::clone(pool) })), bytes }
    }

    /// Splits off the first `len` bytes.
    fn split_to(&mut self, len: usize) -> Self {
        assert!(len <= self.bytes.len());
        let Some(region) = self.region.clone().filter(|_| len > 0) else { return Self::EMPTY };
        if len == self.bytes.len() {
            return std::mem::replace(self, Self::EMPTY);
        }
        let (start, cut) = (self.bytes.start, self.bytes.start + len);
        if !cut.is_multiple_of(PAGE) {
            region.users[(cut - region.start) / PAGE].fetch_add(1, Ordering::Relaxed);
        }
        self.bytes.start = cut;
        Self { region: Some(region), bytes: start..cut }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Some(region) = &self.region else { return };
        let pages = (self.bytes.start - region.start) / PAGE..(self.bytes.end - region.start).div_ceil(PAGE);
        // Only the two end pages can have other users, so the freed ones form a single run.
        let mut freed = pages.filter(|&page| region.users[page].fetch_sub(1, Ordering::AcqRel) == 1);
        if let Some(first) = freed.next() {
            let end = freed.fold(first, usize::max) + 1;
            // SAFETY: the region got these pages from `into_raw`, and their last user is this block.
            region.pool.give(unsafe { Run::from_raw(region.start + first * PAGE..region.start + end * PAGE) });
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

#[derive(Debug, Clone, Copy)]
pub(crate) struct Request {
    pub(crate) len: usize,
    /// A file offset that the address must equal modulo [`SECTOR`]. Without one, the block starts a cache line.
    pub(crate) mirror: Option<u64>,
}

impl Request {
    fn padding_at(self, address: usize) -> usize {
        match self.mirror {
            Some(offset) => (offset as usize).wrapping_sub(address) % SECTOR,
            None => address.wrapping_neg() % CACHE_LINE,
        }
    }
}

/// The memory of one load. Dropping it frees whatever no block holds.
pub(crate) struct Arena {
    fresh: Block,
    pool: Arc<Pool>,
    expected: u64,
}

impl Arena {
    /// `expected` is about how many bytes will be asked for in all.
    pub(crate) fn new(expected: u64) -> Self {
        Self { fresh: Block::EMPTY, pool: Arc::default(), expected }
    }

    pub(crate) fn pool(&self) -> Arc<Pool> {
        Arc::clone(&self.pool)
    }

    /// Lays the requests side by side, in recycled pages if it can. Until the next call, at most `spare` bytes of
    /// dropped blocks are kept for reuse.
    pub(crate) fn allocate(&mut self, requests: &[Request], spare: u64) -> Result<Vec<Block>> {
        let end = requests.iter().fold(0usize, |at, request| at.saturating_add(request.padding_at(at) + request.len));
        let len = end.checked_next_multiple_of(SECTOR).unwrap_or(usize::MAX);
        // A small lot would waste most of a recycled page.
        let recycled = if len >= PAGE / 2 { self.pool.take(len) } else { None };
        self.pool.resize(usize::try_from(spare).unwrap_or(usize::MAX));
        let mut lot = match recycled {
            Some(run) => Block::over(run, &self.pool),
            None => self.fresh_lot(len)?,
        };
        self.expected = self.expected.saturating_sub(len as u64);
        let blocks = requests.iter().map(|request| {
            lot.split_to(request.padding_at(lot.bytes.start).min(lot.bytes.len()));
            lot.split_to(request.len)
        });
        Ok(blocks.collect())
    }

    fn fresh_lot(&mut self, len: usize) -> Result<Block> {
        if self.fresh.bytes.len() < len {
            self.fresh = Block::over(Run::map(len.max(self.expected.min(REGION as u64) as usize))?, &self.pool);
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
    pub(crate) fn get(&mut self, len: usize) -> std::io::Result<&mut [u8]> {
        let block = match self.0.take().filter(|block| block.bytes.len() >= len) {
            Some(block) => block,
            None if len == 0 => Block::EMPTY,
            None => {
                let run = Run::map(len).map_err(|_| std::io::ErrorKind::OutOfMemory)?;
                Block::over(run, &Arc::default())
            }
        };
        Ok(&mut self.0.insert(block).as_mut()[..len])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packed(len: usize) -> Request {
        Request { len, mirror: None }
    }

    #[test]
    fn blocks_are_aligned_or_mirror_their_file_offset() {
        let requests = [packed(3), packed(0), packed(70), Request { len: 9, mirror: Some(8200) }, packed(1)];
        let blocks = Arena::new(0).allocate(&requests, 0).unwrap();
        let placed: Vec<_> = blocks.iter().map(|block| (block.bytes.start % SECTOR, block.bytes.len())).collect();
        assert_eq!(placed, [(0, 3), (64, 0), (64, 70), (8, 9), (64, 1)]);
    }

    #[test]
    fn pages_are_reused_only_after_their_last_block() {
        let mut arena = Arena::new(64 << 20);
        let mut first = arena.allocate(&[packed(PAGE + 64), packed(PAGE - 64)], u64::MAX).unwrap();
        let start = first[0].bytes.start;
        drop(first.remove(0));
        let second = arena.allocate(&[packed(2 * PAGE)], u64::MAX).unwrap();
        assert_eq!(second[0].bytes.start, start + 2 * PAGE);
        drop(first);
        assert_eq!(arena.allocate(&[packed(2 * PAGE)], u64::MAX).unwrap()[0].bytes.start, start);
    }

    #[test]
    fn a_widened_pool_keeps_more_until_its_arena_ends() {
        let mut arena = Arena::new(64 << 20);
        let (pool, blocks) = (arena.pool(), arena.allocate(&[packed(2 * PAGE); 2], PAGE as u64).unwrap());
        let [first, second] = blocks.try_into().ok().unwrap();
        pool.widen(PAGE as u64);
        drop(first);
        assert!(pool.take(2 * PAGE).is_some());
        drop(arena);
        pool.widen(4 * PAGE as u64);
        drop(second);
        assert!(pool.take(PAGE).is_none());
    }

    #[test]
    fn live_blocks_keep_their_bytes_while_others_come_and_go() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut arena = Arena::new(8 << 20);
        let mut live: Vec<(u8, Block)> = Vec::new();
        for round in 0..200 {
            let request =
                |_| Request { len: random.usize(..PAGE) >> random.u8(..3), mirror: random.bool().then_some(24) };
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
