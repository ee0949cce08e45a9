//! Lets one machine fetch a block while the others wait for it.
//!
//! A claim is a file that only one writer can create, and that holds the id of its *holder*, which is one load. It is
//! never rewritten or released. It counts for as long as the holder's heartbeat file is there and keeps changing, so a
//! load renews or gives up all of its claims in one request. Each reader times that change by its own clock.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::layout::{self, HOLDERS};
use super::listings::{Claim, Freshness, Listings};
use super::{SharedBlock, SharedClient};
use crate::base::error::{Error, Fault, Result};
use crate::base::memory::lock;
use crate::store::write::{Condition, random_id};

/// GCS allows one write to a name in each second.
const HEARTBEAT: Duration = Duration::from_millis(1500);
const MIN_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a read that waits looks at the heartbeats.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A holder whose blocks this load has twice fetched far sooner is not waited for, until `SLOW_HOLDER_MEMORY` is over.
const MAX_OVERTAKES: u32 = 2;
const SLOW_HOLDER_MEMORY: Duration = Duration::from_secs(30);

/// This load as a holder, from its first claim on.
struct Heartbeat {
    id: String,
    stop: CancellationToken,
    /// It ends once it has removed the file.
    task: JoinHandle<()>,
}

/// What a load has seen of another.
#[derive(Default)]
struct Peer {
    /// The tag of its heartbeat file, and when that was first seen.
    heartbeat: Option<(Option<String>, Instant)>,
    is_removed: bool,
    /// How often this load has overtaken it of late, and when it last did.
    overtakes: Option<(u32, Instant)>,
}

pub(super) struct Claims {
    client: Arc<SharedClient>,
    heartbeat_timeout: Duration,
    /// Cancelled once this load will upload nothing more.
    stop: CancellationToken,
    heartbeat: tokio::sync::Mutex<Option<Heartbeat>>,
    /// The ids that this load has had.
    own_ids: Mutex<Vec<String>>,
    peers: Mutex<HashMap<String, Peer>>,
    /// How many claims the store has answered in time.
    answers: AtomicU64,
}

impl Claims {
    pub(super) fn new(client: Arc<SharedClient>, heartbeat_timeout: Duration, stop: CancellationToken) -> Self {
        let (heartbeat, own_ids, peers, answers) = Default::default();
        let heartbeat_timeout = heartbeat_timeout.max(MIN_HEARTBEAT_TIMEOUT);
        Self { client, heartbeat_timeout, stop, heartbeat, own_ids, peers, answers }
    }

    /// Returns whether this load should fetch the block. A read waits for that, so it takes one timeout at most.
    pub(super) async fn try_claim(&self, block: &SharedBlock, generation: u32) -> Result<bool> {
        let path = format!("{}/{}", block.folder(), layout::claim_name(block.index, generation));
        let create = async { self.client.put(&path, self.holder_id().await?.into(), Condition::Absent).await };
        let limit = self.client.transfer.timeout();
        won_within(limit, &self.answers, create).await.unwrap_or_else(|| {
            let message = format!("{} has answered no claim for {limit:.0?}", self.client.url(""));
            Err(Error::from_fault(Fault::Transient, message))
        })
    }

    /// Starts the heartbeat if need be. Its file is there before any claim names it.
    async fn holder_id(&self) -> Result<String> {
        let mut heartbeat = self.heartbeat.lock().await;
        if let Some(running) = &*heartbeat {
            return Ok(running.id.clone());
        }
        let id = random_id()?;
        let path = layout::heartbeat_path(&id);
        self.client.put(&path, layout::heartbeat_text().into(), Condition::Always).await?;
        lock(&self.own_ids).push(id.clone());
        let stop = self.stop.child_token();
        let task = tokio::spawn(beat(Arc::clone(&self.client), path, stop.clone()));
        *heartbeat = Some(Heartbeat { id: id.clone(), stop, task });
        Ok(id)
    }

    /// Gives up every claim whose block is not stored.
    pub(super) async fn release(&self) {
        let Some(Heartbeat { stop, task, .. }) = self.heartbeat.lock().await.take() else { return };
        stop.cancel();
        let _ = task.await;
    }

    /// Who holds a claim, unless it is damaged, has gone, or is this load's own.
    ///
    /// A load asks only about blocks that it is not fetching. A claim of its own is then one whose reply was lost, or
    /// whose block has been removed.
    pub(super) async fn holder(&self, claim: &Claim) -> Result<Option<String>> {
        let id = self.client.read_small(&claim.object).await?.and_then(|bytes| String::from_utf8(bytes).ok());
        Ok(id.filter(|id| layout::is_holder_id(id) && !lock(&self.own_ids).contains(id)))
    }

    /// Whether the holder of a claim that was found at `found_at` is still worth waiting for.
    pub(super) async fn is_at_work(&self, listings: &Listings, holder: &str, found_at: Instant) -> Result<bool> {
        let mut heartbeats = listings.get(HOLDERS, Freshness::Within(CHECK_INTERVAL)).await?;
        if !heartbeats.files.contains_key(holder) {
            heartbeats = listings.get(HOLDERS, Freshness::After(found_at)).await?;
        }
        let Some(file) = heartbeats.files.get(holder) else { return Ok(false) };
        let was_removed = {
            let mut peers = lock(&self.peers);
            let peer = peers.entry(holder.into()).or_default();
            peer.heartbeat.take_if(|(tag, _)| *tag != file.tag());
            let (_, seen_at) = peer.heartbeat.get_or_insert_with(|| (file.tag(), Instant::now()));
            if heartbeats.began < *seen_at + self.heartbeat_timeout {
                return Ok(peer.recent_overtakes() < MAX_OVERTAKES);
            }
            std::mem::replace(&mut peer.is_removed, true)
        };
        if !was_removed && !self.stop.is_cancelled() {
            // This spares later loads the wait. A holder that was only stopped writes the file again.
            let _ = self.client.remove(&layout::heartbeat_path(holder), Condition::Always).await;
        }
        Ok(false)
    }

    /// Notes that this load has fetched a block in far less time than it had waited for `holder` to.
    pub(super) fn note_overtake(&self, holder: String) {
        let mut peers = lock(&self.peers);
        let peer = peers.entry(holder).or_default();
        peer.overtakes = Some((peer.recent_overtakes() + 1, Instant::now()));
    }
}

impl Peer {
    fn recent_overtakes(&self) -> u32 {
        self.overtakes.filter(|(_, last)| last.elapsed() < SLOW_HOLDER_MEMORY).map_or(0, |(count, _)| count)
    }
}

/// The outcome of a claim, or `None` if neither it nor any other is answered within `limit`.
///
/// One that alone is late counts as won, which at worst has its block fetched twice.
async fn won_within(
    limit: Duration,
    answers: &AtomicU64,
    claim: impl Future<Output = Result<bool>>,
) -> Option<Result<bool>> {
    let before = answers.load(Relaxed);
    match timeout(limit, claim).await {
        Ok(outcome) => {
            answers.fetch_add(1, Relaxed);
            Some(outcome)
        }
        Err(_) => (answers.load(Relaxed) > before).then_some(Ok(true)),
    }
}

/// Rewrites a heartbeat file until it is stopped, and then removes it.
async fn beat(client: Arc<SharedClient>, path: String, stop: CancellationToken) {
    while stop.run_until_cancelled(sleep(HEARTBEAT)).await.is_some() {
        let _ = client.put(&path, layout::heartbeat_text().into(), Condition::Always).await;
    }
    let _ = client.remove(&path, Condition::Always).await;
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_late_claim_counts_as_won_only_if_another_was_answered_meanwhile() {
        let (limit, answers) = (Duration::from_secs(6), AtomicU64::new(0));
        let (late, refused) =
            tokio::join!(won_within(limit, &answers, pending()), won_within(limit, &answers, ready(Ok(false))));
        assert!(matches!((late, refused), (Some(Ok(true)), Some(Ok(false)))));
        assert!(won_within(limit, &answers, pending()).await.is_none());
    }
}
