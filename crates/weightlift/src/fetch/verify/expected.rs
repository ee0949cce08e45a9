//! The hashes that a source offers for its files.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::sums;
use crate::base::error::{Error, ErrorCode, Result};
use crate::fetch::transfer::Transfer;
use crate::store::{self, Object, normalize_relative_path};

/// A hash that a file should have.
#[derive(Clone)]
pub(crate) struct ExpectedHash {
    pub(crate) sha256: String,
    /// Where the hash comes from, as a message names it.
    pub(crate) origin: &'static str,
    /// The `SHA256SUMS` file that it comes from, if it comes from one.
    pub(crate) list: Option<Arc<Object>>,
}

/// The expected hashes of some files, by each file's path in the store. A file with no hash has no entry.
#[derive(Default, Clone)]
pub(crate) struct ExpectedHashes(HashMap<String, Vec<ExpectedHash>>);

impl ExpectedHashes {
    /// Collects hashes from the store, and from any `SHA256SUMS` in `root` or in a folder between it and one of the
    /// files.
    pub(crate) async fn gather(transfer: &Arc<Transfer>, root: &str, objects: &[Arc<Object>]) -> Result<Self> {
        let mut hashes = Self::of_store(transfer, objects).await;
        let paths = Self::list_paths(root, objects);
        let lists = try_join_all(paths.iter().map(|path| transfer.probe(path)).collect::<Vec<_>>()).await?;
        hashes.add_lists(transfer, lists.into_iter().flatten().map(Arc::new).collect(), objects).await?;
        Ok(hashes)
    }

    /// The hashes that the store's own metadata gives, as the Hub's does.
    pub(crate) async fn of_store(transfer: &Transfer, objects: &[Arc<Object>]) -> Self {
        let mut hashes = Self::default();
        for object in objects {
            if let Some(sha256) = transfer.store.sha256(object).await {
                hashes.0.insert(object.path.clone(), vec![ExpectedHash { sha256, origin: "the Hub", list: None }]);
            }
        }
        hashes
    }

    /// The paths at which a `SHA256SUMS` for these files may be: in `root`, and in each deeper folder that contains
    /// one.
    pub(crate) fn list_paths(root: &str, objects: &[Arc<Object>]) -> Vec<String> {
        let ancestors =
            objects.iter().flat_map(|object| object.path.match_indices('/').map(|(end, _)| &object.path[..end]));
        let folders: BTreeSet<_> = ancestors.filter(|folder| folder.len() > root.len()).chain([root]).collect();
        folders.into_iter().map(|folder| store::join(folder, sums::NAME)).collect()
    }

    /// Reads the `SHA256SUMS` files `lists`, and adds their entries. `objects` are the files that are to be verified.
    pub(crate) async fn add_lists(
        &mut self,
        transfer: &Arc<Transfer>,
        lists: Vec<Arc<Object>>,
        objects: &[Arc<Object>],
    ) -> Result<()> {
        let texts = try_join_all(lists.iter().map(|list| transfer.whole(list)).collect::<Vec<_>>()).await?;
        for (list, text) in lists.iter().zip(texts) {
            // A web server may answer a request for a missing file with any page at all.
            if transfer.store.is_web_server() && !sums::has_entries(&text) {
                continue;
            }
            let url = transfer.store.url(&list.path);
            let sums = sums::parse(&text, &url);
            if sums.is_err() {
                transfer.discard_cached(list).await;
            }
            let sums = sums?;
            let folder = store::split(&list.path).0;
            let folder_name = format!("/{}/", store::split(store::split(&url).0).1);
            for (name, sha256) in &sums {
                let mut path = store::join(folder, name);
                // `sha256sum model/* > model/SHA256SUMS` puts the folder's own name before each file's.
                if let Some((_, inner)) = format!("/{name}").rsplit_once(&folder_name)
                    && !sums.contains_key(inner)
                    && let Some(intended) = objects.iter().find(|object| object.path == store::join(folder, inner))
                    && (normalize_relative_path(name).is_none() || transfer.probe(&path).await?.is_none())
                {
                    path.clone_from(&intended.path);
                }
                let hash = ExpectedHash { sha256: sha256.clone(), origin: sums::NAME, list: Some(Arc::clone(list)) };
                self.0.entry(path).or_default().push(hash);
            }
        }
        Ok(())
    }

    /// The expected hashes of the file at `path`, which may be none.
    pub(crate) fn of(&self, path: &str) -> &[ExpectedHash] {
        self.0.get(path).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn insert(&mut self, path: &str, hashes: &[ExpectedHash]) {
        self.0.insert(path.into(), hashes.into());
    }
}

/// Fails unless `found` equals every expected hash. If it does not, the cache drops both the file and its `SHA256SUMS`,
/// since either may be wrong.
pub(crate) async fn compare(transfer: &Transfer, object: &Object, found: &str, hashes: &[ExpectedHash]) -> Result<()> {
    let Some(ExpectedHash { sha256, origin, list }) = hashes.iter().find(|hash| hash.sha256 != found) else {
        return Ok(());
    };
    transfer.discard_cached(object).await;
    if let Some(list) = list {
        transfer.discard_cached(list).await;
    }
    let url = transfer.store.url(&object.path);
    let retry = if object.is_file() { "" } else { "try again, in case it was damaged on the way; otherwise " };
    Err(Error::new(
        ErrorCode::Corrupt,
        format!("{url} does not match its hash\n  {origin} says {sha256}\n  its bytes give {found}"),
        format!(
            "{retry}copy the file again from its origin, or wait for an upload to end; if it was changed on purpose, \
             update its hash"
        ),
    ))
}
