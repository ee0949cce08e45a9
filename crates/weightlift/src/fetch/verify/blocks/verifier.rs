//! Compares the blocks that a load reads with their checksums, in the memory that its reads fill.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use super::{BlockHasher, ExpectedBlocks};
use crate::base::error::{Error, Result};
use crate::base::memory::{Loan, Observer, Part};
use crate::base::runtime::{Task, blocking, spawn};
use crate::fetch::cache::{BLOCK, Proof};
use crate::fetch::transfer::{self, Reads, Transfer};
use crate::fetch::verify::gaps::GapMemory;
use crate::fetch::verify::header::damaged_header;
use crate::fetch::verify::proved;
use crate::store::{Medium, Object};

/// Reads parts of one file, and verifies each block that they touch.
///
/// It also reads the *gaps*: the rest of those blocks, and the blocks that hold the file's header.
pub(crate) struct BlockVerifier {
    checker: Arc<Checker>,
    /// Whether the blocks that nothing else needs are read too, so that the file can be remembered as verified.
    reads_all: bool,
    /// The offset up to which reads have been started or passed over.
    offset: u64,
    gap_memory: GapMemory,
}

/// What the batches of one file share.
struct Checker {
    transfer: Arc<Transfer>,
    object: Arc<Object>,
    expected: ExpectedBlocks,
    hasher: Arc<BlockHasher>,
    /// The ranges that the header was read from when the file was opened, with their checksums then.
    headers: Vec<(Range<u64>, u32)>,
    /// Whether a batch has found the whole file verified.
    is_proved: AtomicBool,
    began: SystemTime,
}

/// A range that is read into the caller's memory, or else only to be verified.
enum Piece {
    Wanted(Part),
    Gap(Range<u64>),
}

impl Observer for BlockHasher {
    fn observe(&self, offset: u64, bytes: &[u8]) {
        self.update(offset, bytes);
    }
}

impl BlockVerifier {
    /// Makes a verifier that holds at most `memory` bytes of gaps at once. That is clamped to between 1 MiB and 1 GiB.
    pub(crate) fn new(
        transfer: &Arc<Transfer>,
        object: &Arc<Object>,
        expected: ExpectedBlocks,
        headers: &[(Range<u64>, u32)],
        reads_all: bool,
        memory: u64,
    ) -> Self {
        let mut cuts: Vec<_> = headers.iter().flat_map(|(range, _)| [range.start, range.end]).collect();
        if reads_all && transfer.caches(object) {
            cuts.extend((0..object.size).step_by(BLOCK as usize));
        }
        let checker = Checker {
            transfer: Arc::clone(transfer),
            object: Arc::clone(object),
            hasher: Arc::new(BlockHasher::with_cuts(Arc::clone(&expected.file.layout), cuts)),
            expected,
            headers: headers.to_vec(),
            is_proved: (!reads_all).into(),
            began: SystemTime::now(),
        };
        Self { checker: Arc::new(checker), reads_all, offset: 0, gap_memory: GapMemory::new(memory) }
    }

    /// As [`Transfer::start`], but the reads fail if a block that they complete does not match its checksum.
    ///
    /// The parts must lie after all earlier ones. `next` is where those of the next call will start at the earliest, or
    /// `None` if this call is the last. A block that two calls share is verified by the one whose reads end later.
    pub(crate) async fn start(
        &mut self,
        parts: Vec<Part>,
        next: Option<u64>,
        medium: Medium,
        remaining: u64,
    ) -> Result<Reads> {
        let mut pieces = Vec::new();
        for part in parts.into_iter().filter(|part| part.window.len() > 0) {
            if part.offset < self.offset {
                return Err(Error::bug("the reads of a file that is being verified overlap"));
            }
            self.add_gaps(part.offset, &mut pieces);
            self.offset = part.end();
            pieces.push(Piece::Wanted(part));
        }
        let size = self.checker.object.size;
        let open_block = self.checker.expected.file.layout.blocks(self.offset..size).next();
        match (next, open_block) {
            (None, _) => self.add_gaps(size, &mut pieces),
            (Some(next), Some((_, block))) if block.start < self.offset && block.end <= next => {
                self.add_gaps(block.end, &mut pieces);
            }
            _ => {}
        }

        let mut reads = Vec::new();
        let mut batch = Vec::new();
        let mut gap_bytes = 0;
        for piece in pieces {
            if let Piece::Gap(gap) = &piece {
                gap_bytes += gap.end - gap.start;
                if gap_bytes > self.gap_memory.batch_bytes {
                    reads.push(self.start_batch(std::mem::take(&mut batch), medium, remaining).await?);
                    gap_bytes = gap.end - gap.start;
                }
            }
            batch.push(piece);
        }
        reads.push(self.start_batch(batch, medium, remaining).await?);
        Ok(reads)
    }

    /// Moves on to `end`, and adds those of the bytes before it that must be read although nobody wants them.
    fn add_gaps(&mut self, end: u64, pieces: &mut Vec<Piece>) {
        let Checker { expected, headers, .. } = &*self.checker;
        for (_, block) in expected.file.layout.blocks(self.offset..end) {
            let gap = block.start.max(self.offset)..block.end.min(end);
            if self.reads_all || gap != block || headers.iter().any(|(header, _)| overlap(header, &block)) {
                let most = self.gap_memory.batch_bytes;
                let starts = gap.clone().step_by(most as usize);
                pieces.extend(starts.map(|start| Piece::Gap(start..gap.end.min(start + most))));
            }
        }
        self.offset = end;
    }

    /// Allocates memory for the gaps and starts the reads. The returned task ends once they are verified.
    async fn start_batch(&mut self, pieces: Vec<Piece>, medium: Medium, remaining: u64) -> Result<Task<Result<()>>> {
        let mut parts = Vec::new();
        let mut gaps = Vec::new();
        for piece in pieces {
            match piece {
                Piece::Wanted(part) => parts.push(part),
                Piece::Gap(gap) => gaps.push(gap),
            }
        }
        let permit = self.gap_memory.allocate(&gaps, &mut parts).await?;
        let ranges: Vec<_> = parts.iter().map(|part| part.offset..part.end()).collect();

        // Bytes are hashed as they land, while they are in the processor's cache. But the node cache may fill a window
        // twice, if its own copy proves damaged. So its reads only borrow the windows, which are hashed afterwards.
        let checker = Arc::clone(&self.checker);
        let is_cached = checker.transfer.caches(&checker.object);
        let mut loans = Vec::new();
        let prepare = |Part { offset, mut window }| {
            if is_cached {
                let loan;
                (loan, window) = Loan::new(window);
                loans.push((offset, loan));
            } else {
                window.set_observer(Arc::clone(&checker.hasher) as _);
            }
            Part { offset, window }
        };
        let parts = parts.into_iter().map(prepare).collect();
        let reads = checker.transfer.start(&checker.object, parts, medium, remaining).await;
        Ok(spawn(async move {
            transfer::finish(reads).await?;
            if is_cached {
                let checker = Arc::clone(&checker);
                blocking(move || {
                    let _lap = checker.transfer.counters.hashing.lap();
                    for (offset, loan) in loans {
                        checker.hasher.update(offset, loan.reclaim()?.as_mut());
                    }
                    Ok(())
                })
                .await?;
            }
            drop(permit);
            checker.check(&ranges).await?;
            checker.remember_if_whole().await
        }))
    }
}

impl Checker {
    /// Compares the blocks and the headers that these ranges, which have been read, may have completed.
    async fn check(&self, ranges: &[Range<u64>]) -> Result<()> {
        let Self { transfer, object, expected, hasher, .. } = self;
        if !ranges.iter().all(|range| hasher.has(range.clone())) {
            return Err(Error::bug("bytes were read without being verified"));
        }
        let (Some(first), Some(last)) = (ranges.first(), ranges.last()) else { return Ok(()) };
        let read = first.start..last.end;
        expected.compare(transfer, object, hasher, read.clone()).await?;
        self.check_headers(&read).await
    }

    async fn check_headers(&self, read: &Range<u64>) -> Result<()> {
        let differs = |(range, opened): &(Range<u64>, u32)| {
            overlap(range, read) && self.hasher.checksum(range.clone()).is_some_and(|now| now != *opened)
        };
        if self.headers.iter().any(differs) { Err(damaged_header(&self.transfer, &self.object).await) } else { Ok(()) }
    }

    /// Records that this version of the file is verified, once all of it has been read.
    async fn remember_if_whole(&self) -> Result<()> {
        let Self { transfer, object, expected, hasher, .. } = self;
        let whole = 0..object.size;
        if hasher.hashed_bytes() < object.size || self.is_proved.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        // Another batch may have hashed its bytes and not yet compared them.
        expected.compare(transfer, object, hasher, whole.clone()).await?;
        self.check_headers(&whole).await?;
        let starts = whole.step_by(BLOCK as usize).filter(|_| transfer.caches(object));
        let blocks = starts.filter_map(|start| hasher.checksum(start..object.size.min(start + BLOCK))).collect();
        let proof = Proof { sha256: expected.file.sha256.clone(), blocks, headers: self.headers.clone() };
        proved::add(transfer, object, proof, self.began).await
    }
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}
