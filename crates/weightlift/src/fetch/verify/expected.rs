//! The hashes that a source offers for its files.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::blocks::{self, ExpectedBlocks, FoundManifests};
use super::sums;
use crate::base::error::{Error, ErrorCode, Result, Warning};
use crate::fetch::transfer::Transfer;
use crate::fetch::transfer::layers::{self, Frame};
use crate::format::has_weights_suffix;
use crate::store::{self, Object, normalize_relative_path};

const REGISTRY: &str = "the registry";

/// A hash that a file should have.
#[derive(Clone)]
pub(crate) struct ExpectedHash {
    pub(crate) sha256: String,
    /// Where the hash comes from, as a message names it.
    pub(crate) origin: &'static str,
    /// The `SHA256SUMS` file that it comes from, if it comes from one.
    pub(crate) list: Option<Arc<Object>>,
    /// The checksums of the file's blocks, if it comes from a block manifest.
    pub(crate) blocks: Option<ExpectedBlocks>,
    /// The bytes around the file, if the hash is that of its whole tar layer. The file then has no other hash.
    pub(super) frame: Option<Arc<Frame>>,
}

impl ExpectedHash {
    fn new(sha256: String, origin: &'static str) -> Self {
        Self { sha256, origin, list: None, blocks: None, frame: None }
    }
}

impl ExpectedBlocks {
    /// The entry among a file's `hashes`, if there is one. All of those then give the same SHA-256.
    pub(crate) fn among(hashes: &[ExpectedHash]) -> Option<&Self> {
        hashes.iter().find_map(|hash| hash.blocks.as_ref())
    }
}

/// The expected hashes of some files, by each file's path in the store. A file with no hash has no entry.
#[derive(Default, Clone)]
pub(crate) struct ExpectedHashes(HashMap<String, Vec<ExpectedHash>>);

impl ExpectedHashes {
    /// Collects hashes from the store, from `manifests`, and from the `SHA256SUMS` files `lists`.
    pub(crate) async fn gather(
        transfer: &Arc<Transfer>,
        lists: &[Arc<Object>],
        manifests: &FoundManifests,
        objects: &[Arc<Object>],
    ) -> Result<Self> {
        let mut hashes = Self::of_store(transfer, objects).await;
        hashes.add_layers(transfer, objects).await?;
        let texts = try_join_all(lists.iter().map(|list| transfer.whole(list)).collect::<Vec<_>>()).await?;
        hashes.add_lists(transfer, lists, texts, objects).await?;
        hashes.add_manifests(transfer, manifests, objects)?;
        Ok(hashes)
    }

    /// The hashes that the store's own metadata gives, as the Hub's does.
    pub(crate) async fn of_store(transfer: &Transfer, objects: &[Arc<Object>]) -> Self {
        let origin = if transfer.store.registry().is_some() { REGISTRY } else { "the Hub" };
        let mut hashes = Self::default();
        for object in objects {
            if let Some(sha256) = transfer.store.sha256(object).await {
                hashes.0.insert(object.path.clone(), vec![ExpectedHash::new(sha256, origin)]);
            }
        }
        hashes
    }

    /// The paths at which a list of this name may cover these files: in `root`, and in each deeper folder that
    /// contains one.
    pub(crate) fn list_paths(root: &str, objects: &[Arc<Object>], name: &str) -> Vec<String> {
        let ancestors =
            objects.iter().flat_map(|object| object.path.match_indices('/').map(|(end, _)| &object.path[..end]));
        let folders: BTreeSet<_> = ancestors.filter(|folder| folder.len() > root.len()).chain([root]).collect();
        folders.into_iter().map(|folder| store::join(folder, name)).collect()
    }

    /// Adds the entries of the `SHA256SUMS` files `lists`, given their texts. `objects` are the files to be verified.
    pub(crate) async fn add_lists(
        &mut self,
        transfer: &Arc<Transfer>,
        lists: &[Arc<Object>],
        texts: Vec<Vec<u8>>,
        objects: &[Arc<Object>],
    ) -> Result<()> {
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
                let hash =
                    ExpectedHash { list: Some(Arc::clone(list)), ..ExpectedHash::new(sha256.clone(), sums::NAME) };
                self.0.entry(path).or_default().push(hash);
            }
        }
        Ok(())
    }

    /// Adds the manifests' entries for `objects`. It must come after every other source of hashes.
    ///
    /// Other tools update `SHA256SUMS` and know nothing of the manifest. So an entry that disagrees with another hash
    /// is left out, and the file is held to that hash.
    pub(crate) fn add_manifests(
        &mut self,
        transfer: &Transfer,
        manifests: &FoundManifests,
        objects: &[Arc<Object>],
    ) -> Result<()> {
        manifests.check_readable()?;
        for object in objects {
            let Some((manifest, file)) = manifests.entry(&object.path) else { continue };
            let hashes = self.0.entry(object.path.clone()).or_default();
            match hashes.iter().find(|hash| hash.sha256 != file.sha256) {
                None => hashes.push(ExpectedHash {
                    blocks: Some(ExpectedBlocks { file: Arc::clone(file), manifest: Arc::clone(manifest) }),
                    ..ExpectedHash::new(file.sha256.clone(), blocks::NAME)
                }),
                Some(ExpectedHash { origin, .. }) if has_weights_suffix(&object.path) => {
                    let message = format!(
                        "{} and {origin} disagree about {}, so the whole file is compared with {origin}; if it was \
                         changed on purpose, delete {}",
                        blocks::NAME,
                        store::split(&object.path).1,
                        transfer.store.url(&manifest.path),
                    );
                    transfer.counters.warn(Warning::new("stale_manifest", message));
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Adds the hashes of those `objects` that are in a registry's tar layers. That may read all of those layers.
    async fn add_layers(&mut self, transfer: &Arc<Transfer>, objects: &[Arc<Object>]) -> Result<()> {
        for (path, sha256) in layers::hashes(transfer, objects).await? {
            self.0.entry(path).or_default().push(ExpectedHash::new(sha256, REGISTRY));
        }
        Ok(())
    }

    /// As [`Self::add_layers`], for hashes that go to a `FileVerifier`, which can check some layers as it reads.
    pub(crate) async fn add_layers_for_load(
        &mut self,
        transfer: &Arc<Transfer>,
        mut objects: Vec<Arc<Object>>,
    ) -> Result<()> {
        let unhashed: Vec<_> = objects.iter().filter(|object| self.of(&object.path).is_empty()).cloned().collect();
        for (path, frame) in layers::frames(transfer, &unhashed).await? {
            objects.retain(|object| object.path != path);
            let hash = ExpectedHash::new(frame.sha256.clone(), REGISTRY);
            self.0.insert(path, vec![ExpectedHash { frame: Some(Arc::new(frame)), ..hash }]);
        }
        self.add_layers(transfer, &objects).await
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

/// Fails unless `found` equals every expected hash. If it does not, the cache drops both the file and the hash's list,
/// since either may be wrong.
pub(crate) async fn compare(transfer: &Transfer, object: &Object, found: &str, hashes: &[ExpectedHash]) -> Result<()> {
    let Some(ExpectedHash { sha256, origin, list, blocks, .. }) = hashes.iter().find(|hash| hash.sha256 != found)
    else {
        return Ok(());
    };
    transfer.discard_cached(object).await;
    let manifest = blocks.as_ref().map(|blocks| &blocks.manifest);
    if let Some(list) = list.as_ref().or(manifest) {
        transfer.discard_cached(list).await;
    }
    let url = transfer.store.url(&object.path);
    let retry = if object.is_file() { "" } else { "try again, in case it was damaged on the way; otherwise " };
    let mend = manifest.map_or("update its hash".into(), |it| format!("delete {}", transfer.store.url(&it.path)));
    Err(Error::new(
        ErrorCode::Corrupt,
        format!("{url} does not match its hash\n  {origin} says {sha256}\n  its bytes give {found}"),
        format!(
            "{retry}copy the file again from its origin, or wait for an upload to end; if it was changed on purpose, \
             {mend}"
        ),
    ))
}
