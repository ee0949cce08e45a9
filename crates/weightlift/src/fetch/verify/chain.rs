//! Hashes a file from front to back in the memory that its reads fill, although those reads end in any order.
//!
//! The file is cut into segments. Each waits for its own bytes and for the state of the hash from the segment before it,
//! hashes its bytes, and passes the state on.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use ring::digest::{Context, SHA256};
use tokio::sync::{Semaphore, oneshot};

use super::{ExpectedHash, compare, proved};
use crate::base::digest::hex;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::memory::{Arena, Loan, Part, Request};
use crate::base::runtime::{Task, blocking, spawn};
use crate::fetch::cache::{BLOCK, Proof};
use crate::fetch::transfer::{self, HeaderChecksums, Reads, Transfer};
use crate::store::{Medium, Object};

/// The most bytes that are read before any of them is hashed.
const LARGEST_SEGMENT: u64 = 16 << 20;

/// Starts one file's reads in file order, and also reads the bytes between them, since the hash covers the whole file.
pub(crate) struct FileVerifier {
    transfer: Arc<Transfer>,
    object: Arc<Object>,
    hashes: Vec<ExpectedHash>,
    /// The offset up to which reads have been started.
    at: u64,
    /// Gives the state once everything before `at` has been hashed.
    previous: oneshot::Receiver<Result<HashState>>,
    /// Holds the bytes that nobody asked for.
    arena: Arena,
    /// Has a permit for each byte that the arena may hold.
    gap_memory: Arc<Semaphore>,
    /// The length of a segment.
    segment: u64,
    began: SystemTime,
}

struct HashState {
    at: u64,
    sha256: Context,
    headers: Vec<HeaderRange>,
    /// The CRC-32 of each of the cache's blocks, if the file is cached.
    blocks: Option<Vec<crc32fast::Hasher>>,
}

/// A range that was read when the file was opened, and that must have the same bytes now.
struct HeaderRange {
    range: Range<u64>,
    checksum_when_opened: u32,
    hasher: crc32fast::Hasher,
}

impl FileVerifier {
    /// It holds at most `memory` bytes of its own.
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
        let (first, previous) = oneshot::channel();
        let blocks = transfer.caches(object).then(Vec::new);
        let _ = first.send(Ok(HashState { at: 0, sha256: Context::new(&SHA256), headers, blocks }));
        let memory = memory.clamp(1 << 20, 1 << 30);
        Self {
            transfer: Arc::clone(transfer),
            object: Arc::clone(object),
            hashes: hashes.to_vec(),
            at: 0,
            previous,
            arena: Arena::new(0),
            gap_memory: Arc::new(Semaphore::new(memory as usize)),
            segment: LARGEST_SEGMENT.min(memory),
            began: SystemTime::now(),
        }
    }

    /// As [`Transfer::start`], but the reads end only once their bytes have been hashed.
    ///
    /// The parts must lie after all earlier ones.
    pub(crate) async fn start(&mut self, mut parts: Vec<Part>, medium: Medium) -> Result<Reads> {
        parts.retain(|part| part.window.len() > 0);
        assert!(parts.first().is_none_or(|first| first.offset >= self.at), "bytes are hashed once, in order");
        let end = parts.last().map_or(self.at, Part::end);
        self.read_up_to(end, parts.into(), medium).await
    }

    /// Reads the rest of the file. The last of the reads fails if the file is not what it should be.
    pub(crate) async fn finish(mut self, medium: Medium) -> Result<Reads> {
        let mut reads = self.read_up_to(self.object.size, VecDeque::new(), medium).await?;
        let Self { transfer, object, hashes, previous, began, .. } = self;
        reads.push(spawn(async move {
            let proof = receive(previous).await?.compare(&transfer, &object, &hashes).await?;
            match object.stamp().cloned() {
                _ if hashes.is_empty() => {}
                Some(stamp) => {
                    let remember = move || {
                        proved::remember(&stamp, &proof.sha256, began);
                        Ok(())
                    };
                    blocking(remember).await?;
                }
                None => transfer.add_proof(&object, proof),
            }
            Ok(())
        }));
        Ok(reads)
    }

    async fn read_up_to(&mut self, end: u64, mut wanted: VecDeque<Part>, medium: Medium) -> Result<Reads> {
        let mut reads = Vec::new();
        while self.at < end {
            let segment_end = end.min((self.at / self.segment + 1) * self.segment);
            let mut parts = Vec::new();
            let mut gaps = Vec::new();
            while self.at < segment_end {
                match wanted.pop_front_if(|part| part.offset == self.at) {
                    Some(mut part) => {
                        self.at = part.end().min(segment_end);
                        parts.push(part.split_to(self.at));
                        if part.window.len() > 0 {
                            wanted.push_front(part);
                        }
                    }
                    None => {
                        let gap_end = wanted.front().map_or(segment_end, |part| part.offset.min(segment_end));
                        gaps.push(Request { len: (gap_end - self.at) as usize, mirror: Some(self.at) });
                        self.at = gap_end;
                    }
                }
            }
            reads.push(self.start_segment(parts, &gaps, medium).await?);
        }
        Ok(reads)
    }

    async fn start_segment(
        &mut self,
        mut parts: Vec<Part>,
        gaps: &[Request],
        medium: Medium,
    ) -> Result<Task<Result<()>>> {
        let gap_bytes = gaps.iter().map(|gap| gap.len as u32).sum();
        let permit = Arc::clone(&self.gap_memory).acquire_many_owned(gap_bytes).await;
        let blocks = self.arena.allocate(gaps, self.gap_memory.available_permits() as u64)?;
        let offsets = gaps.iter().filter_map(|gap| gap.mirror);
        parts.extend(offsets.zip(blocks).map(|(offset, block)| Part { offset, window: Loan::new(block).1 }));
        parts.sort_unstable_by_key(|part| part.offset);

        // The reads only borrow each window, so that it comes back here to be hashed before its tensor is handed out.
        let lend = |Part { offset, window }| {
            let (loan, window) = Loan::new(window);
            (loan, Part { offset, window })
        };
        let (loans, parts): (Vec<_>, Vec<_>) = parts.into_iter().map(lend).unzip();
        let reads = self.transfer.start(&self.object, parts, medium, self.object.size - self.at).await;
        let (send_state, next) = oneshot::channel();
        let previous = std::mem::replace(&mut self.previous, next);
        let counters = Arc::clone(&self.transfer.counters);
        let hash = async move {
            let ((), mut state) = tokio::try_join!(transfer::finish(reads), receive(previous))?;
            blocking(move || {
                let _lap = counters.hashing.lap();
                loans
                    .into_iter()
                    .try_for_each(|loan| loan.reclaim().map(|mut window| state.update(window.as_mut())))?;
                drop(permit);
                Ok(state)
            })
            .await
        };
        Ok(spawn(async move {
            let state = hash.await;
            let outcome = state.as_ref().map(drop).map_err(Error::clone);
            let _ = send_state.send(state);
            outcome
        }))
    }
}

async fn receive(previous: oneshot::Receiver<Result<HashState>>) -> Result<HashState> {
    previous.await.unwrap_or_else(|_| Err(Error::cancelled()))
}

impl HashState {
    fn update(&mut self, mut bytes: &[u8]) {
        // Pieces end where blocks do, and are small enough for the CRCs to find them in the processor's cache.
        const PIECE: u64 = BLOCK / 32;
        while let Some(piece) = bytes.split_off(..bytes.len().min((PIECE - self.at % PIECE) as usize))
            && !piece.is_empty()
        {
            self.sha256.update(piece);
            let start = self.at;
            let end = self.at + piece.len() as u64;
            for HeaderRange { range, hasher, .. } in &mut self.headers {
                if range.start < end && range.end > start {
                    hasher.update(
                        &piece[range.start.saturating_sub(start) as usize..(range.end.min(end) - start) as usize],
                    );
                }
            }
            if let Some(blocks) = &mut self.blocks {
                blocks.resize_with((start / BLOCK) as usize + 1, Default::default);
                blocks[(start / BLOCK) as usize].update(piece);
            }
            self.at = end;
        }
    }

    async fn compare(self, transfer: &Transfer, object: &Object, hashes: &[ExpectedHash]) -> Result<Proof> {
        let sha256 = hex(self.sha256.finish());
        compare(transfer, object, &sha256, hashes).await?;
        if self.headers.iter().any(|header| header.hasher.clone().finalize() != header.checksum_when_opened) {
            transfer.discard_cached(object).await;
            let url = transfer.store.url(&object.path);
            let message = format!("{url} matches its hash, but its header was damaged on the way when it was opened");
            let hint = "load it again, and check any proxy between here and the source";
            return Err(Error::new(ErrorCode::Corrupt, message, hint));
        }
        let blocks = self.blocks.into_iter().flatten().map(crc32fast::Hasher::finalize).collect();
        Ok(Proof {
            sha256,
            blocks,
            headers: self.headers.into_iter().map(|header| (header.range, header.checksum_when_opened)).collect(),
        })
    }
}
