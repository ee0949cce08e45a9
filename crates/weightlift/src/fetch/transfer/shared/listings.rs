//! The latest listing of each folder that a load looks at. One request tells all of its reads about many blocks.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::layout;
use super::{Client, SharedBlock};
use crate::base::error::Result;
use crate::base::memory::lock;
use crate::store::{Object, split};

/// The least time between two listings of a folder. S3 charges as much for one as for an upload.
pub(super) const MIN_INTERVAL: Duration = Duration::from_millis(250);

/// The files of one folder, at some moment after `began`.
pub(super) struct Snapshot {
    pub(super) began: Instant,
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
        let mut snapshot = Self { began, files: HashMap::new(), claims: HashMap::new() };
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
    /// It must show all that happened before this moment.
    After(Instant),
}

#[derive(Default)]
struct Folder {
    latest: Mutex<Option<Arc<Snapshot>>>,
    /// Held by the read that makes the next listing.
    turn: tokio::sync::Mutex<()>,
}

pub(super) struct Listings {
    client: Arc<Client>,
    folders: Mutex<HashMap<String, Arc<Folder>>>,
}

impl Listings {
    pub(super) fn new(client: Arc<Client>) -> Self {
        Self { client, folders: Mutex::default() }
    }

    pub(super) async fn get(&self, path: &str, freshness: Freshness) -> Result<Arc<Snapshot>> {
        let oldest = match freshness {
            Freshness::Any => None,
            Freshness::Within(age) => Instant::now().checked_sub(age),
            Freshness::After(moment) => Some(moment),
        };
        let folder = Arc::clone(lock(&self.folders).entry(path.into()).or_default());
        let latest = || lock(&folder.latest).clone();
        let is_fresh = |snapshot: &Arc<Snapshot>| Some(snapshot.began) >= oldest;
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
