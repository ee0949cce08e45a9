//! What the loads of one checkpoint share of a shared cache: its connections, and what they have learnt about it.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokio::sync::OnceCell;

use super::SharedLocation;
use crate::base::error::Result;
use crate::base::memory::lock;
use crate::store::write::WritableFolder;

/// How long later loads do without what has failed. A program may make thousands of small ones, and each would
/// otherwise wait for the same timeout.
const COOLDOWN: Duration = Duration::from_secs(60);

pub(crate) struct SharedConnection {
    location: SharedLocation,
    folder: OnceCell<WritableFolder>,
    pub(super) reads: Cooldown,
    pub(super) writes: Cooldown,
    /// The keys of the files whose use has been recorded.
    pub(super) touched: Mutex<HashSet<String>>,
}

#[derive(Default)]
pub(super) struct Cooldown(Mutex<Option<Instant>>);

impl Cooldown {
    pub(super) fn begin(&self) {
        *lock(&self.0) = Some(Instant::now());
    }

    pub(super) fn is_on(&self) -> bool {
        lock(&self.0).is_some_and(|began| began.elapsed() < COOLDOWN)
    }
}

impl SharedConnection {
    pub(crate) fn new(location: SharedLocation) -> Self {
        let (reads, writes, touched) = Default::default();
        Self { location, folder: OnceCell::new(), reads, writes, touched }
    }

    pub(super) async fn folder(&self) -> Result<&WritableFolder> {
        self.folder.get_or_try_init(|| self.location.connect()).await
    }
}
