//! Claims a block, fetches it from the origin, and uploads it.
//!
//! That runs as a task of its own, so that the reads which want the block share it, and go on before the upload ends.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::Instant;

use super::block::Chunks;
use super::layout::{about_path, file_folder};
use super::listings::{BlockState, Freshness, MIN_INTERVAL};
use super::{SharedBlock, SharedTier};
use crate::base::error::{Error, Result};
use crate::base::memory::{Loan, Part, Sink, lock};
use crate::base::runtime::blocking;
use crate::fetch::transfer::RequestPermit;
use crate::store::Medium;
use crate::store::write::Condition;

/// Why a load may fetch a block for all.
#[derive(Clone, Copy)]
pub(super) enum FetchMode {
    /// The claim of this generation, if the load wins it.
    Claim(u32),
    /// The stored block is damaged. That is too rare to be worth a claim.
    Repair,
}

#[derive(Clone)]
pub(super) enum ContributionOutcome {
    Fetched(Chunks),
    /// The origin has failed.
    Failed(Error),
    /// Another load has stored or claimed the block, which a listing of this freshness shows.
    Lost(Freshness),
    /// This load cannot upload it, or not soon.
    Declined,
}

/// A load's attempt at one block, until its upload has ended.
#[derive(Clone)]
pub(super) struct Contribution(watch::Receiver<Option<ContributionOutcome>>);

impl Contribution {
    pub(super) async fn outcome(mut self) -> ContributionOutcome {
        self.0
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|outcome| outcome.clone())
            .unwrap_or(ContributionOutcome::Declined)
    }
}

/// How many contributions are under way, and how many of those are uploads that have taken too long.
#[derive(Default)]
pub(super) struct Backlog {
    pub(super) all: usize,
    pub(super) overdue: usize,
}

/// Keeps a contribution in the tier's records, however its task ends.
struct Registration {
    tier: Arc<SharedTier>,
    block: SharedBlock,
    is_overdue: bool,
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.tier.contributions).remove(&self.block.key());
        self.tier.backlog.send_modify(|backlog| {
            backlog.all -= 1;
            backlog.overdue -= usize::from(self.is_overdue);
        });
    }
}

impl SharedTier {
    /// Starts an attempt at the block, or joins the one that is under way.
    pub(super) fn contribute(self: &Arc<Self>, block: &SharedBlock, mode: FetchMode) -> Contribution {
        let (sender, receiver) = watch::channel(None);
        let contribution = Contribution(receiver);
        {
            let mut contributions = lock(&self.contributions);
            if let Some(running) = contributions.get(&block.key()) {
                return running.clone();
            }
            contributions.insert(block.key(), contribution.clone());
        }
        self.backlog.send_modify(|backlog| backlog.all += 1);
        let mut registration = Registration { tier: Arc::clone(self), block: block.clone(), is_overdue: false };
        let (tier, block) = (Arc::clone(self), block.clone());
        self.spawn(async move {
            match tier.claim_and_fetch(&block, mode).await {
                Ok((chunks, _buffer)) => {
                    sender.send_replace(Some(ContributionOutcome::Fetched(chunks.clone())));
                    tier.writes_stopped.run_until_cancelled(tier.upload_in_time(chunks, &mut registration)).await;
                }
                Err(outcome) => {
                    // A read that tries again must not find this attempt.
                    drop(registration);
                    sender.send_replace(Some(outcome));
                }
            }
        });
        contribution
    }

    /// Runs `work` in the background until the load ends.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let ended = self.ended.clone();
        tokio::spawn(async move { ended.run_until_cancelled(work).await });
    }

    async fn claim_and_fetch(
        &self,
        block: &SharedBlock,
        mode: FetchMode,
    ) -> Result<(Chunks, OwnedSemaphorePermit), ContributionOutcome> {
        // `run_until_cancelled` would still try the future once.
        if self.writes_stopped.is_cancelled() {
            return Err(ContributionOutcome::Declined);
        }
        let claimed = self.writes_stopped.run_until_cancelled(self.claim(block, mode)).await;
        let (buffer, permit) = claimed.ok_or(ContributionOutcome::Declined)??;
        let fetch = async {
            let (loan, window) = Loan::new(self.allocate(block.stored_size())?);
            let (range, began) = (block.range(), Instant::now());
            self.origin.fetch(&block.file.object, Arc::new(Sink::new(block.parts(window))), None, permit).await?;
            self.deadlines.record(range.end - range.start, began.elapsed());
            let key = block.file.key.clone();
            blocking(move || Ok(Chunks::seal(&key, range.start, loan.reclaim()?))).await
        };
        fetch.await.map(|chunks| (chunks, buffer)).map_err(|error| {
            // Other machines must not wait for a block that will not come.
            self.writes_stopped.cancel();
            ContributionOutcome::Failed(error)
        })
    }

    /// A block is claimed only once there is memory and a connection for it, so that no claim waits in a queue.
    async fn claim(
        &self,
        block: &SharedBlock,
        mode: FetchMode,
    ) -> Result<(OwnedSemaphorePermit, RequestPermit), ContributionOutcome> {
        let buffer = self.buffer_permit().await.ok_or(ContributionOutcome::Declined)?;
        let permit = self.origin.limiter.acquire(Medium::Network).await;
        let FetchMode::Claim(generation) = mode else { return Ok((buffer, permit)) };
        // A claim that is refused costs as much as one that is won.
        match self.listings.state(block, Freshness::PreferablyWithin(2 * MIN_INTERVAL)).await {
            Ok(BlockState::Stored(_)) => return Err(ContributionOutcome::Lost(Freshness::Any)),
            Ok(BlockState::Claimed(claim)) if claim.generation >= generation => {
                return Err(ContributionOutcome::Lost(Freshness::Any));
            }
            Ok(_) => {}
            Err(error) => {
                self.reading_failed(error);
                return Err(ContributionOutcome::Declined);
            }
        }
        match self.claims.try_claim(block, generation).await {
            Ok(true) => Ok((buffer, permit)),
            Ok(false) => Err(ContributionOutcome::Lost(Freshness::After(Instant::now()))),
            Err(error) => {
                self.writing_failed(error);
                Err(ContributionOutcome::Declined)
            }
        }
    }

    /// Uploads a block, and notes in the backlog if that takes too long.
    async fn upload_in_time(&self, chunks: Chunks, registration: &mut Registration) {
        let block = registration.block.clone();
        let mut upload = pin!(self.upload(&block, chunks));
        let outcome = tokio::select! {
            biased;
            outcome = &mut upload => outcome,
            () = self.deadlines.expiry(&block.file.object, self.deadlines.grace) => {
                registration.is_overdue = true;
                self.backlog.send_modify(|backlog| backlog.overdue += 1);
                upload.await
            }
        };
        outcome.unwrap_or_else(|error| self.writing_failed(error));
    }

    /// It needs no condition, since every writer has the same bytes. So it also replaces a damaged block.
    async fn upload(&self, block: &SharedBlock, chunks: Chunks) -> Result<()> {
        let file = &block.file;
        let describe = || async {
            let path = about_path(&file_folder(&file.key));
            // If it fails, so will the block; or else another machine is writing the same.
            let _ = self.client.put(&path, file.about.clone().used_now().into(), Condition::Always).await;
        };
        let path = block.path();
        let put = self.client.put(&path, chunks.stored, Condition::Always);
        tokio::join!(put, file.described.get_or_init(describe)).0?;
        let range = block.range();
        self.origin.counters.bytes_to_shared.fetch_add(range.end - range.start, Relaxed);
        Ok(())
    }

    /// Starts on one of the load's later blocks that no machine has claimed, unless enough are under way.
    pub(super) fn work_ahead(self: &Arc<Self>) {
        let Ok(turn) = Arc::clone(&self.ahead).try_acquire_owned() else { return };
        let tier = Arc::clone(self);
        self.spawn(async move {
            let _turn = turn;
            let pick = || lock(&tier.upcoming).pick().filter(|_| !tier.writes_stopped.is_cancelled());
            while let Some(block) = pick() {
                let Ok(state) = tier.listings.state(&block, Freshness::Any).await else { break };
                if matches!(state, BlockState::Free)
                    && !matches!(
                        tier.contribute(&block, FetchMode::Claim(0)).outcome().await,
                        ContributionOutcome::Lost(_)
                    )
                {
                    break;
                }
            }
        });
    }

    /// Uploads the block unless it was there at `since`, however long that takes. `fill` reads it into the parts.
    pub(crate) async fn ensure_stored<F>(
        &self,
        block: &SharedBlock,
        since: Instant,
        fill: impl FnOnce(Vec<Part>) -> F,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>>,
    {
        let state = self.listings.state(block, Freshness::After(since)).await?;
        if matches!(state, BlockState::Stored(object) if object.size == block.stored_size())
            || self.is_at_origins_site()
        {
            return Ok(());
        }
        let (loan, window) = Loan::new(self.allocate(block.stored_size())?);
        fill(block.parts(window)).await?;
        let (key, start) = (block.file.key.clone(), block.range().start);
        self.upload(block, blocking(move || Ok(Chunks::seal(&key, start, loan.reclaim()?))).await?).await
    }
}
