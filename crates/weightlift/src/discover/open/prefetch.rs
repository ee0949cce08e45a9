//! Starts reading a folder's lists of hashes as soon as its listing shows them, so that they cost no round trip.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::base::error::Result;
use crate::base::memory::lock;
use crate::base::runtime::{Task, spawn};
use crate::discover::resolve::SourceFacts;
use crate::fetch::transfer::Transfer;
use crate::fetch::verify::{blocks, sums};
use crate::store::{self, Object};

/// The reads that have been started, by the path of their file.
#[derive(Default)]
pub(super) struct Prefetch(Mutex<HashMap<String, Task<Result<Vec<u8>>>>>);

impl Prefetch {
    /// Starts on the remote lists that are known to be in `folder`, unless that has begun already.
    pub(super) fn start(&self, transfer: &Arc<Transfer>, known: &SourceFacts, folder: &str) {
        let lists = [sums::NAME, blocks::NAME].map(|name| known.peek(&store::join(folder, name)).flatten());
        for list in lists.into_iter().flatten().filter(|list| !list.is_file()) {
            let transfer = Arc::clone(transfer);
            lock(&self.0).entry(list.path.clone()).or_insert_with(|| spawn(async move { transfer.whole(&list).await }));
        }
    }

    /// The bytes of a list, which is read now if that was not started.
    pub(super) async fn take(&self, transfer: &Arc<Transfer>, list: &Arc<Object>) -> Result<Vec<u8>> {
        let started = lock(&self.0).remove(&list.path);
        match started {
            Some(read) => read.await?,
            None => transfer.whole(list).await,
        }
    }
}
