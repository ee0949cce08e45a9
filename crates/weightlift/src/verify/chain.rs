//! Hashes a file from front to back, in the memory that its reads fill, while they go on in any order.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use ring::digest::{Context, SHA256};
use tokio::sync::{Semaphore, oneshot};

use super::{Offer, compare, proved};
use crate::cache::{BLOCK, Proof};
use crate::digest::hex;
use crate::memory::{Arena, Loan, Part, Request};
use crate::session::{Task, blocking, spawn};
use crate::store::{Medium, Object};
use crate::transfer::{self, Glimpses, Reads, Transfer};
use crate::{Error, ErrorCode, Result};

/// The most bytes that are read before any of them is hashed.
const LINK: u64 = 16 << 20;

/// Takes one file's reads in file order, and adds those of the bytes between them.
pub(crate) struct Verifier {
    transfer: Arc<Transfer>,
    object: Arc<Object>,
    offers: Vec<Offer>,
    at: u64,
    /// Gives the state once everything before `at` has been hashed.
    baton: oneshot::Receiver<Result<Hashed>>,
    /// Holds the bytes that nobody asked for, within `spare`.
    arena: Arena,
    spare: Arc<Semaphore>,
    link: u64,
    began: SystemTime,
}

struct Hashed {
    at: u64,
    sha256: Context,
    glimpses: Vec<(Range<u64>, u32, crc32fast::Hasher)>,
    /// The CRC-32 of each of the cache's blocks, if the file is cached.
    blocks: Option<Vec<crc32fast::Hasher>>,
}

impl Verifier {
    /// It holds at most `memory` bytes of its own.
    pub(crate) fn new(
        transfer: &Arc<Transfer>,
        object: &Arc<Object>,
        offers: &[Offer],
        seen: &Glimpses,
        memory: u64,
    ) -> Self {
        let seen = seen.get(&object.path).into_iter().flatten();
        let glimpses = seen.map(|(range, crc)| (range.clone(), *crc, Default::default())).collect();
        let (first, baton) = oneshot::channel();
        let blocks = transfer.caches(object).then(Vec::new);
        let _ = first.send(Ok(Hashed { at: 0, sha256: Context::new(&SHA256), glimpses, blocks }));
        let memory = memory.clamp(1 << 20, 1 << 30);
        Self {
            transfer: Arc::clone(transfer),
            object: Arc::clone(object),
            offers: offers.to_vec(),
            at: 0,
            baton,
            arena: Arena::new(0),
            spare: Arc::new(Semaphore::new(memory as usize)),
            link: LINK.min(memory),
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
        let Self { transfer, object, offers, baton, began, .. } = self;
        reads.push(spawn(async move {
            let proof = take(baton).await?.judge(&transfer, &object, &offers).await?;
            match object.stamp().cloned() {
                _ if offers.is_empty() => {}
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
            let link_end = end.min((self.at / self.link + 1) * self.link);
            let (mut parts, mut gaps) = (Vec::new(), Vec::new());
            while self.at < link_end {
                match wanted.pop_front_if(|part| part.offset == self.at) {
                    Some(mut part) => {
                        self.at = part.end().min(link_end);
                        parts.push(part.split_to(self.at));
                        if part.window.len() > 0 {
                            wanted.push_front(part);
                        }
                    }
                    None => {
                        let gap_end = wanted.front().map_or(link_end, |part| part.offset.min(link_end));
                        gaps.push(Request { len: (gap_end - self.at) as usize, mirror: Some(self.at) });
                        self.at = gap_end;
                    }
                }
            }
            reads.push(self.start_link(parts, &gaps, medium).await?);
        }
        Ok(reads)
    }

    async fn start_link(&mut self, mut parts: Vec<Part>, gaps: &[Request], medium: Medium) -> Result<Task<Result<()>>> {
        let unasked = gaps.iter().map(|gap| gap.len as u32).sum();
        let permit = Arc::clone(&self.spare).acquire_many_owned(unasked).await;
        let blocks = self.arena.allocate(gaps, self.spare.available_permits() as u64)?;
        let offsets = gaps.iter().filter_map(|gap| gap.mirror);
        parts.extend(offsets.zip(blocks).map(|(offset, block)| Part { offset, window: Loan::new(block).1 }));
        parts.sort_unstable_by_key(|part| part.offset);

        // Each window is lent on, so that it comes back to be hashed before its tensor can be handed out.
        let lend = |Part { offset, window }| {
            let (loan, window) = Loan::new(window);
            (loan, Part { offset, window })
        };
        let (loans, parts): (Vec<_>, Vec<_>) = parts.into_iter().map(lend).unzip();
        let reads = self.transfer.start(&self.object, parts, medium, self.object.size - self.at).await;
        let (pass, next) = oneshot::channel();
        let baton = std::mem::replace(&mut self.baton, next);
        let counters = Arc::clone(&self.transfer.counters);
        let hash = async move {
            let ((), mut hashed) = tokio::try_join!(transfer::finish(reads), take(baton))?;
            blocking(move || {
                let _lap = counters.hashing.lap();
                loans
                    .into_iter()
                    .try_for_each(|loan| loan.reclaim().map(|mut window| hashed.update(window.as_mut())))?;
                drop(permit);
                Ok(hashed)
            })
            .await
        };
        Ok(spawn(async move {
            let hashed = hash.await;
            let outcome = hashed.as_ref().map(drop).map_err(Error::clone);
            let _ = pass.send(hashed);
            outcome
        }))
    }
}

async fn take(baton: oneshot::Receiver<Result<Hashed>>) -> Result<Hashed> {
    baton.await.unwrap_or_else(|_| Err(Error::cancelled()))
}

impl Hashed {
    fn update(&mut self, mut bytes: &[u8]) {
        // Pieces end where blocks do, and are small enough for the CRCs to find them in the processor's cache.
        const PIECE: u64 = BLOCK / 32;
        while let Some(piece) = bytes.split_off(..bytes.len().min((PIECE - self.at % PIECE) as usize))
            && !piece.is_empty()
        {
            self.sha256.update(piece);
            let (start, end) = (self.at, self.at + piece.len() as u64);
            for (range, _, crc) in self.glimpses.iter_mut().filter(|(range, ..)| range.start < end && range.end > start)
            {
                crc.update(&piece[range.start.saturating_sub(start) as usize..(range.end.min(end) - start) as usize]);
            }
            if let Some(blocks) = &mut self.blocks {
                blocks.resize_with((start / BLOCK) as usize + 1, Default::default);
                blocks[(start / BLOCK) as usize].update(piece);
            }
            self.at = end;
        }
    }

    async fn judge(self, transfer: &Transfer, object: &Object, offers: &[Offer]) -> Result<Proof> {
        let sha256 = hex(self.sha256.finish());
        compare(transfer, object, &sha256, offers).await?;
        if self.glimpses.iter().any(|(_, seen, now)| now.clone().finalize() != *seen) {
            transfer.forget(object).await;
            let url = transfer.store.url(&object.path);
            let message = format!("{url} matches its hash, but its header was damaged on the way when it was opened");
            let hint = "load it again, and check any proxy between here and the source";
            return Err(Error::new(ErrorCode::Corrupt, message, hint));
        }
        let blocks = self.blocks.into_iter().flatten().map(crc32fast::Hasher::finalize).collect();
        Ok(Proof { sha256, blocks, headers: self.glimpses.into_iter().map(|(range, crc, _)| (range, crc)).collect() })
    }
}
