//! Hashes a file from front to back in the memory that its reads fill, although those reads finish in any order.
//!
//! The file is cut into segments. Each is hashed once its own bytes are there and the segment before it has been
//! hashed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use ring::digest::{Context, SHA256};

use super::blocks::{BlockHasher, ExpectedBlocks};
use super::expected::{ExpectedHash, compare};
use super::gaps::GapMemory;
use super::header::damaged_header;
use super::proved;
use crate::base::digest::hex;
use crate::base::error::Result;
use crate::base::memory::{Loan, Part};
use crate::base::runtime::{Task, spawn};
use crate::base::sequencer::Sequencer;
use crate::fetch::cache::{BLOCK, Proof};
use crate::fetch::transfer::{self, HeaderChecksums, Reads, Transfer};
use crate::store::{Medium, Object};

/// Reads one file and verifies its SHA-256.
///
/// It starts the caller's reads in file order, and also reads the gaps between them, since the hash covers the whole
/// file.
pub(crate) struct FileVerifier {
    transfer: Arc<Transfer>,
    object: Arc<Object>,
    hashes: Vec<ExpectedHash>,
    /// The offset up to which reads have been started.
    offset: u64,
    state: Sequencer<HashState>,
    gap_memory: GapMemory,
    /// When reading began. A local file that was changed at about this time or later is not remembered as verified.
    began: SystemTime,
}

/// The running hashes of the bytes before `offset`.
struct HashState {
    offset: u64,
    sha256: Context,
    headers: Vec<HeaderRange>,
    /// The CRC-32 of each of the cache's blocks, if the file is cached.
    blocks: Option<Vec<crc32fast::Hasher>>,
    /// The blocks of the file's entry in a block manifest, if it has one.
    listed_blocks: Option<BlockHasher>,
}

/// A range that was read when the file was opened, and that must have the same bytes now.
struct HeaderRange {
    range: Range<u64>,
    checksum_when_opened: u32,
    hasher: crc32fast::Hasher,
}

impl FileVerifier {
    /// Makes a verifier that holds at most `memory` bytes of gaps at once. That is clamped to between 1 MiB and 1 GiB.
    pub(crate) fn new(
        transfer: &Arc<Transfer>,
        object: &Arc<Object>,
        hashes: &[ExpectedHash],
        header_checksums: &HeaderChecksums,
        memory: u64,
    ) -> Self {
        let headers = header_checksums.get(&object.path).into_iter().flatten().map(|(range, checksum)| HeaderRange {
            range: range.clone(),
            checksum_when_opened: *checksum,
            hasher: crc32fast::Hasher::new(),
        });
        let headers = headers.collect();
        let blocks = transfer.caches(object).then(Vec::new);
        let listed_blocks = ExpectedBlocks::among(hashes).map(|it| BlockHasher::new(Arc::clone(&it.file.layout)));
        let mut sha256 = Context::new(&SHA256);
        hashes.iter().flat_map(|hash| &hash.frame).for_each(|frame| sha256.update(&frame.before));
        Self {
            transfer: Arc::clone(transfer),
            object: Arc::clone(object),
            hashes: hashes.to_vec(),
            offset: 0,
            state: Sequencer::new(HashState { offset: 0, sha256, headers, blocks, listed_blocks }),
            gap_memory: GapMemory::new(memory),
            began: SystemTime::now(),
        }
    }

    /// As [`Transfer::start`], but the reads end only once their bytes have been hashed.
    ///
    /// The parts must lie after all earlier ones.
    pub(crate) async fn start(&mut self, mut parts: Vec<Part>, medium: Medium) -> Result<Reads> {
        parts.retain(|part| part.window.len() > 0);
        assert!(parts.first().is_none_or(|first| first.offset >= self.offset), "bytes are hashed once, in order");
        let end = parts.last().map_or(self.offset, Part::end);
        self.read_up_to(end, parts.into(), medium).await
    }

    /// Reads the rest of the file. The last of the returned reads fails if a hash does not match, and otherwise records
    /// that this version of the file is verified.
    pub(crate) async fn finish(mut self, medium: Medium) -> Result<Reads> {
        let mut reads = self.read_up_to(self.object.size, VecDeque::new(), medium).await?;
        let Self { transfer, object, hashes, state, began, .. } = self;
        reads.push(spawn(async move {
            let proof = state.finish().await?.compare(&transfer, &object, &hashes).await?;
            if hashes.is_empty() { Ok(()) } else { proved::add(&transfer, &object, proof, began).await }
        }));
        Ok(reads)
    }

    /// Starts the segments from the current offset to `end`, each made of `wanted` parts and the gaps between them.
    async fn read_up_to(&mut self, end: u64, mut wanted: VecDeque<Part>, medium: Medium) -> Result<Reads> {
        let mut reads = Vec::new();
        while self.offset < end {
            let segment_end = end.min((self.offset + 1).next_multiple_of(self.gap_memory.batch_bytes));
            let mut parts = Vec::new();
            let mut gaps = Vec::new();
            while self.offset < segment_end {
                match wanted.pop_front_if(|part| part.offset == self.offset) {
                    Some(mut part) => {
                        self.offset = part.end().min(segment_end);
                        parts.push(part.split_to(self.offset));
                        if part.window.len() > 0 {
                            wanted.push_front(part);
                        }
                    }
                    None => {
                        let gap_end = wanted.front().map_or(segment_end, |part| part.offset.min(segment_end));
                        gaps.push(self.offset..gap_end);
                        self.offset = gap_end;
                    }
                }
            }
            reads.push(self.start_segment(parts, &gaps, medium).await?);
        }
        Ok(reads)
    }

    /// Allocates memory for the gaps and starts one segment's reads. The returned task ends once the segment is hashed.
    async fn start_segment(
        &mut self,
        mut parts: Vec<Part>,
        gaps: &[Range<u64>],
        medium: Medium,
    ) -> Result<Task<Result<()>>> {
        let permit = self.gap_memory.allocate(gaps, &mut parts).await?;

        // The reads only borrow each window, so that it comes back here to be hashed before its tensor is handed out.
        let lend = |Part { offset, window }| {
            let (loan, window) = Loan::new(window);
            (loan, Part { offset, window })
        };
        let (loans, parts): (Vec<_>, Vec<_>) = parts.into_iter().map(lend).unzip();
        let reads = self.transfer.start(&self.object, parts, medium, self.object.size - self.offset).await;
        let turn = self.state.reserve();
        let counters = Arc::clone(&self.transfer.counters);
        let hash = move |state: &mut HashState, ()| {
            let _lap = counters.hashing.lap();
            for loan in loans {
                let mut window = loan.reclaim()?;
                state.update(window.as_mut());
            }
            drop(permit);
            Ok(())
        };
        Ok(spawn(async move { turn.run(transfer::finish(reads).await, hash).await }))
    }
}

impl HashState {
    /// Feeds the file's next bytes to the SHA-256, and to the checksums of the headers and blocks that they overlap.
    fn update(&mut self, mut bytes: &[u8]) {
        // No piece crosses a block's boundary, and each is small enough to still be in the CPU cache for the CRCs.
        const PIECE_BYTES: u64 = BLOCK / 32;
        while let Some(piece) = bytes.split_off(..bytes.len().min((PIECE_BYTES - self.offset % PIECE_BYTES) as usize))
            && !piece.is_empty()
        {
            self.sha256.update(piece);
            let start = self.offset;
            let end = self.offset + piece.len() as u64;
            for HeaderRange { range, hasher, .. } in &mut self.headers {
                if range.start < end && range.end > start {
                    let overlap_start = range.start.saturating_sub(start) as usize;
                    let overlap_end = (range.end.min(end) - start) as usize;
                    hasher.update(&piece[overlap_start..overlap_end]);
                }
            }
            if let Some(blocks) = &mut self.blocks {
                blocks.resize_with((start / BLOCK) as usize + 1, Default::default);
                blocks[(start / BLOCK) as usize].update(piece);
            }
            self.listed_blocks.iter().for_each(|hasher| hasher.update(start, piece));
            self.offset = end;
        }
    }

    /// Checks the SHA-256 against `hashes`, and the headers against their checksums from when the file was opened.
    async fn compare(mut self, transfer: &Transfer, object: &Object, hashes: &[ExpectedHash]) -> Result<Proof> {
        hashes.iter().flat_map(|hash| &hash.frame).for_each(|frame| self.sha256.update(&frame.after));
        let sha256 = hex(self.sha256.finish());
        compare(transfer, object, &sha256, hashes).await?;
        if let Some((expected, hasher)) = ExpectedBlocks::among(hashes).zip(self.listed_blocks.as_ref()) {
            expected.check_size(transfer, object).await?;
            expected.compare(transfer, object, hasher, 0..object.size).await?;
        }
        if self.headers.iter().any(|header| header.hasher.clone().finalize() != header.checksum_when_opened) {
            return Err(damaged_header(transfer, object).await);
        }
        let blocks = self.blocks.into_iter().flatten().map(crc32fast::Hasher::finalize).collect();
        Ok(Proof {
            sha256,
            blocks,
            headers: self.headers.into_iter().map(|header| (header.range, header.checksum_when_opened)).collect(),
        })
    }
}
