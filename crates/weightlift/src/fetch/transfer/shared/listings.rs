//! The latest listing of each folder that a load looks at. One request tells all of its reads about many blocks.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::layout;
use super::{SharedBlock, SharedClient};
use crate::base::error::Result;
use crate::base::memory::lock;
use crate::store::{Object, split};

/// The least time between two listings of a folder. S3 charges as much for one as for an upload.
pub(super) const MIN_INTERVAL: Duration = Duration::from_millis(250);
/// A listing that only saves work is made no sooner than this many times its duration after the last one.
const OPTIONAL_LISTING_SPACING: u32 = 8;

/// The files of one folder, at some moment after `began`.
pub(super) struct Snapshot {
    pub(super) began: Instant,
    took: Duration,
    /// By name.
    pub(super) files: HashMap<String, Arc<Object>>,
    /// For each block that has claims, the last of them.
    claims: HashMap<u64, Claim>,
}

/// A file that says who fetches a block. Whoever takes over from that holder creates the next generation.
#[derive(Clone)]
pub(super) struct Claim {
    pub(super) generation: u32,
    pub(super) object: Arc<Object>,
}

pub(super) enum BlockState {
    Stored(Arc<Object>),
    Claimed(Claim),
    Free,
}

impl Snapshot {
    fn new(began: Instant, objects: Vec<Object>) -> Self {
        let mut snapshot = Self { began, took: began.elapsed(), files: HashMap::new(), claims: HashMap::new() };
        for object in objects.into_iter().map(Arc::new) {
            let name = split(&object.path).1.to_owned();
            if let Some((index, generation)) = layout::parse_claim_name(&name)
                && snapshot.claims.get(&index).is_none_or(|known| known.generation < generation)
            {
                snapshot.claims.insert(index, Claim { generation, object: Arc::clone(&object) });
            }
            snapshot.files.insert(name, object);
        }
        snapshot
    }

    /// Whether it will do for a read that has asked at `asked`.
    fn is_fresh(&self, freshness: Freshness, asked: Instant) -> bool {
        match freshness {
            Freshness::Any => true,
            Freshness::Within(age) => self.began + age >= asked,
            Freshness::PreferablyWithin(age) => self.began + age.max(OPTIONAL_LISTING_SPACING * self.took) >= asked,
            Freshness::After(moment) => self.began >= moment,
        }
    }

    pub(super) fn state(&self, block: &SharedBlock) -> BlockState {
        match (self.files.get(&layout::block_name(block.index)), self.claims.get(&block.index)) {
            (Some(object), _) => BlockState::Stored(Arc::clone(object)),
            (None, Some(claim)) => BlockState::Claimed(claim.clone()),
            (None, None) => BlockState::Free,
        }
    }
}

/// How old a listing may be.
#[derive(Clone, Copy)]
pub(super) enum Freshness {
    Any,
    Within(Duration),
    /// It may be older if listings are slow, so that they do not set the pace of a load that could do without them.
    PreferablyWithin(Duration),
    /// It must show all that happened before this moment.
    After(Instant),
}

#[derive(Default)]
struct ListedFolder {
    latest: Mutex<Option<Arc<Snapshot>>>,
    /// Held by the read that makes the next listing.
    turn: tokio::sync::Mutex<()>,
}

pub(super) struct Listings {
    client: Arc<SharedClient>,
    folders: Mutex<HashMap<String, Arc<ListedFolder>>>,
}

impl Listings {
    pub(super) fn new(client: Arc<SharedClient>) -> Self {
        Self { client, folders: Mutex::default() }
    }

    pub(super) async fn get(&self, path: &str, freshness: Freshness) -> Result<Arc<Snapshot>> {
        let asked = Instant::now();
        let folder = Arc::clone(lock(&self.folders).entry(path.into()).or_default());
        let latest = || lock(&folder.latest).clone();
        let is_fresh = |snapshot: &Arc<Snapshot>| snapshot.is_fresh(freshness, asked);
        if let Some(snapshot) = latest().filter(is_fresh) {
            return Ok(snapshot);
        }
        let _turn = folder.turn.lock().await;
        match latest() {
            Some(snapshot) if is_fresh(&snapshot) => return Ok(snapshot),
            Some(snapshot) => sleep_until(snapshot.began + MIN_INTERVAL).await,
            None => {}
        }
        let began = Instant::now();
        let snapshot = Arc::new(Snapshot::new(began, self.client.list(path).await?.files));
        *lock(&folder.latest) = Some(Arc::clone(&snapshot));
        Ok(snapshot)
    }

    pub(super) async fn state(&self, block: &SharedBlock, freshness: Freshness) -> Result<BlockState> {
        Ok(self.get(&block.folder(), freshness).await?.state(block))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_listing_is_repeated_soon_only_for_reads_that_need_that() {
        let (began, second) = (Instant::now(), Duration::from_secs(1));
        let quick = Snapshot::new(began, Vec::new());
        tokio::time::advance(2 * second).await;
        let slow = Snapshot::new(began, Vec::new());
        let optional = Freshness::PreferablyWithin(second);
        assert!(!quick.is_fresh(optional, began + 3 * second));
        assert!(slow.is_fresh(optional, began + 3 * second));
        assert!(!slow.is_fresh(optional, began + 20 * second));
        assert!(!slow.is_fresh(Freshness::Within(second), began + 3 * second));
    }
}
