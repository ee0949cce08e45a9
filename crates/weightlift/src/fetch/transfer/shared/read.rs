//! Reads part of a block: from the shared cache if it is or soon will be there, and otherwise from the origin.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, SemaphorePermit};
use tokio::time::{Instant, sleep};

use super::block::Chunks;
use super::contribute::{ContributionOutcome, FetchMode};
use super::listings::{BlockState, Claim, Freshness, MIN_INTERVAL};
use super::{SharedBlock, SharedFile, SharedTier};
use crate::base::error::{ErrorCode, Result, Warning};
use crate::base::memory::{Loan, Part, Sink, lock};
use crate::base::runtime::blocking;
use crate::store::chunks::ChunkHasher;
use crate::store::{Feed, Medium, Object};

/// How often a block's state may change under a read before that turns to the origin. Three times is usual.
const MAX_ROUNDS: usize = 8;
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// One read, which lies within its block.
struct BlockRead<'a> {
    block: SharedBlock,
    sink: Arc<Sink>,
    hasher: Option<&'a Arc<Mutex<ChunkHasher>>>,
}

/// What a read does after a look at its block.
enum NextStep<'a> {
    Done,
    /// Copies these chunks into the sink. The permit counts their memory until then.
    Deliver(Chunks, OwnedSemaphorePermit),
    LookAgain,
    AskOrigin,
    Contribute(FetchMode),
    TakeOver(FetchMode, Takeover<'a>),
}

/// A takeover from a holder that is alive, and has taken too long.
struct Takeover<'a> {
    holder: String,
    waited: Duration,
    _turn: Option<SemaphorePermit<'a>>,
}

impl BlockRead<'_> {
    /// Copies in what the sink still lacks.
    ///
    /// The copy goes on if this is cancelled, so no request for the same sink may follow that: it could find nothing
    /// left to ask for.
    async fn deliver(&self, chunks: Chunks) -> Result<()> {
        let feed = Feed::new(Arc::clone(&self.sink), Medium::Network, Arc::default()).with_hasher(self.hasher.cloned());
        blocking(move || {
            let wanted = chunks.iter().filter(|(offset, chunk)| offset + chunk.len() as u64 > feed.range.start);
            let wanted = wanted.take_while(|(offset, _)| *offset < feed.range.end);
            wanted.for_each(|(offset, chunk)| feed.write(offset, chunk));
            Ok(())
        })
        .await
    }
}

impl SharedTier {
    /// Fills a sink that lies within one block. Only the origin can make it fail.
    pub(crate) async fn read(
        self: &Arc<Self>,
        file: &Arc<SharedFile>,
        sink: Arc<Sink>,
        hasher: Option<&Arc<Mutex<ChunkHasher>>>,
    ) -> Result<()> {
        let read = BlockRead { block: SharedBlock::at(file, sink.remaining().start), sink, hasher };
        lock(&self.upcoming).remove(&read.block);
        // A server that ignores ranges would send the file from its start for each block.
        if self.origin.store.medium(&file.object, read.sink.remaining()).await == Medium::Network {
            file.access.get_or_try_init(|| self.prove_access(&file.object)).await?;
            self.try_read(&read).await?;
        }
        if read.sink.remaining().is_empty() {
            return Ok(());
        }
        self.origin.fetch_when_free(&file.object, read.sink, hasher).await
    }

    /// Whoever may read the shared cache may not be allowed this file. So even a pinned version is asked for.
    async fn prove_access(&self, object: &Arc<Object>) -> Result<()> {
        self.origin.read_from_store(object, 0..1, [0]).await.map(drop)
    }

    /// Fills the sink, or leaves that to the origin.
    async fn try_read(self: &Arc<Self>, read: &BlockRead<'_>) -> Result<()> {
        let mut freshness = Freshness::Any;
        for _ in 0..MAX_ROUNDS {
            let own = lock(&self.contributions).get(&read.block.key()).cloned();
            let (contribution, takeover) = match own {
                Some(contribution) => (Some(contribution), None),
                None => match self.reads_stopped.run_until_cancelled(self.look(read, freshness)).await {
                    None | Some(Ok(NextStep::Done | NextStep::AskOrigin)) => break,
                    Some(Ok(NextStep::Deliver(chunks, _buffer))) => {
                        let left = read.sink.remaining();
                        self.origin.counters.bytes_from_shared.fetch_add(left.end - left.start, Relaxed);
                        self.touch(&read.block.file);
                        return read.deliver(chunks).await;
                    }
                    Some(Ok(NextStep::LookAgain)) => (None, None),
                    Some(Ok(NextStep::Contribute(mode))) => (Some(self.contribute(&read.block, mode)), None),
                    Some(Ok(NextStep::TakeOver(mode, from))) => (Some(self.contribute(&read.block, mode)), Some(from)),
                    Some(Err(error)) => {
                        self.reading_failed(error);
                        break;
                    }
                },
            };
            let Some(contribution) = contribution else { continue };
            let began = Instant::now();
            match contribution.outcome().await {
                ContributionOutcome::Fetched(chunks) => {
                    if let Some(takeover) = takeover.filter(|takeover| 2 * began.elapsed() < takeover.waited) {
                        self.claims.note_overtake(takeover.holder);
                    }
                    return read.deliver(chunks).await;
                }
                ContributionOutcome::Failed(error) => return Err(error),
                ContributionOutcome::Lost(needed) => freshness = needed,
                ContributionOutcome::Declined => break,
            }
        }
        Ok(())
    }

    /// Does what the block's state calls for, as far as that needs no fetch of the block. An error is the shared
    /// cache's.
    async fn look(self: &Arc<Self>, read: &BlockRead<'_>, freshness: Freshness) -> Result<NextStep<'_>> {
        let mut state = self.listings.state(&read.block, freshness).await?;
        if matches!(state, BlockState::Free) && self.writes_stopped.is_cancelled() {
            // A load that makes no claims learns of other machines' blocks only in this way.
            state = self.listings.state(&read.block, Freshness::PreferablyWithin(MAX_POLL_INTERVAL)).await?;
        }
        match state {
            _ if self.is_at_origins_site() => Ok(NextStep::AskOrigin),
            BlockState::Stored(object) => self.download_or_race(read, &object).await,
            BlockState::Claimed(claim) => self.wait_for_holder(&read.block, &claim).await,
            BlockState::Free => Ok(NextStep::Contribute(FetchMode::Claim(0))),
        }
    }

    async fn download_or_race(&self, read: &BlockRead<'_>, stored: &Arc<Object>) -> Result<NextStep<'static>> {
        let BlockRead { block, sink, hasher } = read;
        let Some(buffer) = self.buffer_permit().await else { return Ok(NextStep::AskOrigin) };
        let transfer = &self.client.transfer;
        let permit = transfer.limiter.acquire(stored.usual_medium()).await;
        let range = block.chunks_around(&sink.remaining());
        let download = async {
            if stored.size != block.stored_size() {
                return Ok(None);
            }
            let place = block.stored_range(&range);
            let (loan, window) = Loan::new(self.allocate(place.end - place.start)?);
            let parts = vec![Part { offset: place.start, window }];
            transfer.fetch(stored, Arc::new(Sink::new(parts)), None, permit).await?;
            let (key, start) = (block.file.key.clone(), range.start);
            blocking(move || Ok(Chunks::check(&key, start, Bytes::from_owner(loan.reclaim()?)))).await
        };
        let mut turn = None;
        let race = async {
            self.deadlines.expiry(&block.file.object, self.deadlines.grace / 2).await;
            turn = self.races.turn().await;
            self.origin.fetch_when_free(&block.file.object, Arc::clone(sink), *hasher).await
        };
        let downloaded = tokio::select! {
            biased;
            downloaded = download => downloaded,
            Ok(()) = race => {
                self.note_origin_won();
                return Ok(NextStep::Done);
            }
        };
        turn.into_iter().for_each(|turn| self.races.origin_lost(turn));
        match downloaded {
            Ok(Some(chunks)) => Ok(NextStep::Deliver(chunks, buffer)),
            Ok(None) => {
                let message = format!("{} is damaged, so it is fetched again", self.client.url(&block.path()));
                self.warn(Warning::new("shared_cache_damaged", message));
                Ok(NextStep::Contribute(FetchMode::Repair))
            }
            // It was pruned or replaced after the listing.
            Err(error) if matches!(error.code(), ErrorCode::Changed | ErrorCode::NotFound) => {
                self.listings.state(block, Freshness::After(Instant::now())).await.map(|_| NextStep::LookAgain)
            }
            Err(error) => Err(error),
        }
    }

    fn note_origin_won(&self) {
        if self.races.origin_won(self.client.transfer.counters.bytes.load(Relaxed)) {
            let message = format!(
                "the shared cache {} is far slower than the source, so the rest comes from the source",
                self.client.url("")
            );
            self.stop_reading(Warning::new("shared_cache_slow", message));
        }
    }

    /// Waits until the block is stored, its claim has passed to another, or this load should take that over.
    async fn wait_for_holder(self: &Arc<Self>, block: &SharedBlock, claim: &Claim) -> Result<NextStep<'_>> {
        let found_at = Instant::now();
        let mode = FetchMode::Claim(claim.generation.saturating_add(1));
        let is_unchanged = async |freshness| {
            let state = self.listings.state(block, freshness).await;
            state.map(|state| matches!(state, BlockState::Claimed(now) if now.generation == claim.generation))
        };
        let holder = self.claims.holder(claim).await?;
        let watch = async {
            while let Some(holder) = &holder
                && self.claims.is_at_work(&self.listings, holder, found_at).await?
            {
                self.work_ahead();
                let interval = (found_at.elapsed() / 8).clamp(MIN_INTERVAL, MAX_POLL_INTERVAL);
                sleep(interval).await;
                if !is_unchanged(Freshness::Within(interval)).await? {
                    return Ok(NextStep::LookAgain);
                }
            }
            // A holder that has ended well stored the block before it removed its heartbeat.
            let is_abandoned = is_unchanged(Freshness::After(Instant::now())).await;
            is_abandoned.map(|is_abandoned| if is_abandoned { NextStep::Contribute(mode) } else { NextStep::LookAgain })
        };
        let overdue = async {
            self.deadlines.expiry(&block.file.object, 2 * self.deadlines.grace).await;
            self.takeovers.acquire().await.ok()
        };
        tokio::select! {
            biased;
            next = watch => next,
            turn = overdue => {
                let holder = holder.clone().unwrap_or_default();
                Ok(NextStep::TakeOver(mode, Takeover { holder, waited: found_at.elapsed(), _turn: turn }))
            }
        }
    }
}
