//! A block in memory, between its fetch and its write to the disk.
//!
//! The bytes that a read asked for arrive straight in that read's own memory, and are written to the disk from there,
//! which saves a copy of the whole model. The read cannot end while its memory is borrowed like this. So if the disk is
//! slow, the bytes are copied after all, and the memory is given back.

use std::ops::Range;
use std::sync::Mutex;

use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use crate::base::error::Result;
use crate::base::memory::{self, Loan, Part, Window, lock};

/// The memory of a block that is being fetched.
pub(crate) struct PendingBlock {
    start: u64,
    buffer: Loan<memory::Block>,
    /// Each with its offset in the file.
    borrowed: Vec<(u64, Loan<Window>)>,
    permit: OwnedSemaphorePermit,
}

impl PendingBlock {
    /// Also returns the parts to fetch, which cover the block: the `borrowed` ones, and parts of `buffer` between them.
    ///
    /// `buffer` has the block's length. The pages of it that are never written take no memory.
    pub(super) fn new(
        start: u64,
        buffer: memory::Block,
        borrowed: Vec<Part>,
        permit: OwnedSemaphorePermit,
    ) -> (Self, Vec<Part>) {
        let (buffer, window) = Loan::new(buffer);
        let mut rest = Part { offset: start, window };
        let mut pending = Self { start, buffer, borrowed: Vec::new(), permit };
        let mut parts = Vec::new();
        for part in borrowed {
            parts.push(rest.split_to(part.offset));
            rest.split_to(part.end());
            let (loan, window) = Loan::new(part.window);
            pending.borrowed.push((part.offset, loan));
            parts.push(Part { offset: part.offset, window });
        }
        parts.push(rest);
        parts.retain(|part| part.window.len() > 0);
        (pending, parts)
    }

    /// To be called once all the parts are full. `checksums` are those of the block's chunks.
    pub(crate) fn finish(self, checksums: Vec<u32>) -> Result<FetchedBlock> {
        let reclaim = |(offset, loan): (u64, Loan<Window>)| Ok(Part { offset, window: loan.reclaim()? });
        let borrowed = self.borrowed.into_iter().map(reclaim).collect::<Result<_>>()?;
        let bytes = BlockBytes { start: self.start, buffer: self.buffer.reclaim()?, borrowed, lost: Vec::new() };
        Ok(FetchedBlock {
            bytes: Mutex::new(bytes),
            checksums,
            written: CancellationToken::new(),
            _permit: self.permit,
        })
    }
}

pub(crate) struct FetchedBlock {
    /// Never locked during I/O, so that a disk that hangs cannot keep the borrowed memory.
    bytes: Mutex<BlockBytes>,
    /// Computed from the bytes as the store sent them. If a program changes its own memory before that is written, the
    /// cached block fails its check, and is not taken for the file's bytes.
    pub(crate) checksums: Vec<u32>,
    /// Set when the write has ended, well or badly.
    pub(super) written: CancellationToken,
    _permit: OwnedSemaphorePermit,
}

struct BlockBytes {
    /// The offset in the file of the buffer's first byte.
    start: u64,
    /// Has all of the block but for what is borrowed or lost.
    buffer: memory::Block,
    /// In file order.
    borrowed: Vec<Part>,
    /// The ranges whose memory was given back without a copy, because they are on the disk.
    lost: Vec<Range<u64>>,
}

impl FetchedBlock {
    /// Fills `target` with the file's bytes from `offset` on. Returns false if they are only on the disk by now.
    pub(crate) fn copy_out(&self, mut offset: u64, mut target: &mut [u8]) -> bool {
        let BlockBytes { start, buffer, borrowed, lost } = &mut *lock(&self.bytes);
        let end = offset + target.len() as u64;
        if lost.iter().any(|range| range.start < end && offset < range.end) {
            return false;
        }
        let mut next = borrowed.partition_point(|part| part.end() <= offset);
        while !target.is_empty() {
            let source = match borrowed.get_mut(next) {
                Some(part) if part.offset <= offset => {
                    next += 1;
                    &part.window.as_mut()[(offset - part.offset) as usize..]
                }
                Some(part) => &buffer.as_ref()[(offset - *start) as usize..(part.offset - *start) as usize],
                None => &buffer.as_ref()[(offset - *start) as usize..],
            };
            let (filled, rest) = target.split_at_mut(source.len().min(target.len()));
            filled.copy_from_slice(&source[..filled.len()]);
            offset += filled.len() as u64;
            target = rest;
        }
        true
    }

    /// Gives the borrowed memory back, and keeps a copy of its bytes.
    pub(crate) fn copy_and_give_back(&self) {
        let BlockBytes { start, buffer, borrowed, .. } = &mut *lock(&self.bytes);
        for mut part in borrowed.drain(..) {
            let place = (part.offset - *start) as usize..(part.end() - *start) as usize;
            buffer.as_mut()[place].copy_from_slice(part.window.as_mut());
        }
    }

    /// Gives the borrowed memory back once the block is on the disk.
    pub(super) fn give_back(&self) {
        let BlockBytes { borrowed, lost, .. } = &mut *lock(&self.bytes);
        lost.extend(borrowed.drain(..).map(|part| part.offset..part.end()));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::sync::Semaphore;

    use super::*;
    use crate::base::memory::{Arena, Request, Sink};

    const START: u64 = 1000;

    /// A block of the bytes 0 to 99, of which 10 to 29 and 30 to 39 are in the returned memory.
    fn fetched() -> (FetchedBlock, Loan<Vec<u8>>) {
        let (own, mut window) = Loan::new(vec![0; 30]);
        let borrowed =
            vec![Part { offset: START + 10, window: window.split_to(20) }, Part { offset: START + 30, window }];
        let buffer = Arena::new(0).allocate(&[Request { len: 100, file_offset: None }], 0).unwrap().remove(0);
        let permit = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
        let (pending, parts) = PendingBlock::new(START, buffer, borrowed, permit);
        Sink::new(parts).write(START, &Vec::from_iter(0..100));
        (pending.finish(Vec::new()).unwrap(), own)
    }

    fn copy(block: &FetchedBlock, range: Range<u8>) -> Option<Vec<u8>> {
        let mut target = vec![0; range.len()];
        block.copy_out(START + u64::from(range.start), &mut target).then_some(target)
    }

    #[test]
    fn every_range_reads_the_same_before_and_after_the_borrowed_memory_is_copied() {
        let (block, own) = fetched();
        for _ in 0..2 {
            for range in (0..100).flat_map(|start| (start..=100).map(move |end| start..end)) {
                assert_eq!(copy(&block, range.clone()), Some(range.collect()));
            }
            block.copy_and_give_back();
        }
        assert_eq!(own.reclaim().unwrap(), Vec::from_iter(10..40));
    }

    #[test]
    fn bytes_that_were_given_back_are_refused() {
        let (block, own) = fetched();
        block.give_back();
        assert_eq!(own.reclaim().unwrap(), Vec::from_iter(10..40));
        assert_eq!(copy(&block, 5..11), None);
        assert_eq!(copy(&block, 40..100), Some((40..100).collect()));
    }
}
