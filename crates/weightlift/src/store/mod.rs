//! Layer 3: lists folders and reads byte ranges. A store knows nothing of tensors, and tries each request once.

#[cfg(feature = "azure")]
mod azure;
pub(crate) mod chunks;
pub(crate) mod destination;
#[cfg(feature = "gcs")]
mod gcs;
mod http;
pub(crate) mod hub;
mod identity;
pub(crate) mod local;
pub(crate) mod manifest;
pub(crate) mod net;
#[cfg(any(feature = "gcs", feature = "azure"))]
mod oauth;
pub(crate) mod oci;
mod options;
#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
mod renewal;
#[cfg(feature = "s3")]
mod s3;
pub(crate) mod source;
pub(crate) mod write;

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use async_trait::async_trait;
use chunks::ChunkHasher;
pub(crate) use identity::FileIdentity;
use manifest::Manifest;
use options::StorageOptions;
pub use options::{StorageOptionKind, storage_option};

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::limits;
use crate::base::memory::{Part, Sink, lock};
use crate::store::source::Source;

/// The hint of the error for a listing that disagrees with its files. `discover::open` knows the error by it.
pub(crate) const WRONG_LISTING_HINT: &str = "set the storage option `ignore_listed_etags`";

/// A place that holds files: a disk, a bucket, a Hub repository, an artifact in a registry or a web server.
///
/// Paths are relative to the store's root, with `/` between their parts and none at either end.
#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// The name of `path` for use in messages. It holds no secret.
    fn url(&self, path: &str) -> String;

    /// The file system path of `path`, if the store is on this machine.
    fn local_path(&self, _path: &str) -> Option<std::path::PathBuf> {
        None
    }

    /// Whether it is a plain web server, which may give any answer at all for a file that it does not have.
    fn is_web_server(&self) -> bool {
        false
    }

    /// The registry that this store is, or passes its requests on to.
    fn registry(&self) -> Option<&oci::Registry> {
        None
    }

    /// The medium that serves listings and lookups.
    fn usual_medium(&self) -> Medium {
        Medium::Network
    }

    /// Lists one page of the files and folders directly inside `folder`, or returns `None` if this store cannot list.
    ///
    /// `page` is the previous listing's `next_page`. An absent folder gives either an empty listing or a `not_found`
    /// error.
    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>>;

    /// Looks up the file at `path`. Returns `None` if there is none.
    async fn stat(&self, path: &str) -> Result<Option<Object>>;

    /// Makes one attempt to read the feed's range into the feed, from exactly the version of the file that `object`
    /// names. It may succeed having read only the start of the range.
    async fn read(&self, object: &Arc<Object>, feed: Arc<Feed>) -> Result<()>;

    /// The medium that would serve a read of `range` now.
    async fn medium(&self, object: &Arc<Object>, range: Range<u64>) -> Medium;

    /// The identity under which the file may be cached.
    ///
    /// `None` for a local file, or where the source gives no version that is sure to change with the bytes.
    fn identity(&self, _object: &Object) -> Option<FileIdentity> {
        None
    }

    /// A digest that changes whenever the file's bytes do, for a local file too. It holds no secret.
    fn version_digest(&self, object: &Object) -> Option<String> {
        object.stamp().map(local::Stamp::digest).or_else(|| Some(self.identity(object)?.digest()))
    }

    /// The SHA-256 of the whole file in lower-case hex, if the store itself records one.
    async fn sha256(&self, _object: &Object) -> Option<String> {
        None
    }

    /// Text that identifies `path` among all paths on all servers, whatever its version. It may hold secrets.
    ///
    /// It is known without a request, and is `None` for a local store.
    fn address(&self, _path: &str) -> Option<String> {
        None
    }

    /// Text that two object stores have in common if one is as near and as cheap to read as the other.
    fn site(&self) -> Option<String> {
        None
    }

    /// The Hub's commit or the registry's digest that every file is read from, once the store has been asked for a
    /// file.
    fn commit(&self) -> Option<String> {
        None
    }

    /// The answers that this store has given, if it records or replays them.
    fn manifest(&self) -> Option<Manifest> {
        None
    }
}

/// One version of one file.
#[derive(Debug)]
pub(crate) struct Object {
    pub(crate) path: String,
    pub(crate) size: u64,
    pub(crate) version: Version,
}

/// What pins an [`Object`] to one version of its file.
#[derive(Debug)]
pub(crate) enum Version {
    /// A file on a disk or a mount.
    File(local::Stamp),
    /// A listed file that is known not to open, such as a dangling link. The error matters only if the file is chosen.
    Unreadable(Error),
    /// A remote file's ETag and date. The listing sets them or, if it gives none, the first reply does.
    Http(OnceLock<net::Validators>),
    Commit(CommitVersion),
    Blob(oci::BlobVersion),
}

/// The version of a file in a Hub repository.
///
/// Each object holds its own, since a forked child reads through a new store that has not listed the repository.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct CommitVersion {
    /// The commit that the file was listed at.
    commit: String,
    /// The hash of its content as the Hub listed it. A gated repository may give stars in its place.
    listed_hash: String,
}

impl Object {
    /// Whether it is read from a file system.
    pub(crate) fn is_file(&self) -> bool {
        matches!(self.version, Version::File(_))
    }

    pub(crate) fn stamp(&self) -> Option<&local::Stamp> {
        if let Version::File(stamp) = &self.version { Some(stamp) } else { None }
    }

    /// What a conditional write names this version by: its ETag without quotes, its generation, or its stamp.
    pub(crate) fn tag(&self) -> Option<String> {
        match &self.version {
            Version::File(stamp) => Some(stamp.version().tag()),
            Version::Http(pinned) => Some(pinned.get()?.strong()?.trim_matches('"').into()),
            _ => None,
        }
    }

    /// Whether its server has replied with neither an ETag nor a date, so that its versions cannot be told apart.
    pub(crate) fn is_unversioned(&self) -> bool {
        matches!(&self.version, Version::Http(pinned) if pinned.get().is_some_and(net::Validators::is_empty))
    }

    /// The medium to assume without asking the store.
    pub(crate) fn usual_medium(&self) -> Medium {
        match self.version {
            Version::File(_) | Version::Unreadable(_) => Medium::Mount,
            Version::Http(_) | Version::Commit(_) | Version::Blob(_) => Medium::Network,
        }
    }
}

/// One page of a folder's contents.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    pub(crate) files: Vec<Object>,
    pub(crate) folders: Vec<String>,
    /// The token that asks for the next page, if there is one.
    pub(crate) next_page: Option<String>,
}

/// Follows the pages of one listing, and ends one that would go on for ever.
#[derive(Default)]
pub(crate) struct Paging {
    seen_tokens: HashSet<String>,
    entries: usize,
}

impl Paging {
    /// The token for the page after this one, if there is any. `url` names the folder.
    pub(crate) fn after(&mut self, page: &Listing, url: &str) -> Result<Option<String>> {
        let Some(next) = &page.next_page else { return Ok(None) };
        self.entries += page.files.len() + page.folders.len();
        if self.entries + self.seen_tokens.len() > limits::LISTING || !self.seen_tokens.insert(next.clone()) {
            let message = format!("the listing of {url} goes on past {} entries", limits::LISTING);
            return Err(Error::new(ErrorCode::TooLarge, message, "give the model's own folder, or its file"));
        }
        Ok(Some(next.clone()))
    }
}

/// What serves a read, which decides its size, how many run at once, and the layout of its destination.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Medium {
    PageCache,
    /// A local file that is not cached, read with direct I/O.
    Disk,
    /// A local file that is not known to be cached, read through the page cache.
    Mount,
    Network,
    /// A file that must be read in one reply, since its server ignores ranges or gives no version.
    Sequential,
}

/// Passes the bytes of one request to a sink, and counts them.
pub(crate) struct Feed {
    sink: Arc<Sink>,
    pub(crate) range: Range<u64>,
    pub(crate) medium: Medium,
    received: AtomicU64,
    /// The byte counter that all feeds of one load share.
    total: Arc<AtomicU64>,
    hasher: Option<Arc<Mutex<ChunkHasher>>>,
}

impl Feed {
    /// Makes a feed for the range that the sink still lacks. Bytes that arrive are also added to `total`.
    pub(crate) fn new(sink: Arc<Sink>, medium: Medium, total: Arc<AtomicU64>) -> Self {
        Self { range: sink.remaining(), sink, medium, received: AtomicU64::new(0), total, hasher: None }
    }

    /// Also hashes the bytes that `write` gives the sink. All the feeds of one sink must share the hasher.
    pub(crate) fn with_hasher(self, hasher: Option<Arc<Mutex<ChunkHasher>>>) -> Self {
        Self { hasher, ..self }
    }

    /// A weak pointer that identifies the feed's load. It can no longer be upgraded once that load has ended.
    fn load(&self) -> Weak<AtomicU64> {
        Arc::downgrade(&self.total)
    }

    pub(crate) fn received(&self) -> u64 {
        self.received.load(Ordering::Relaxed)
    }

    /// Writes `bytes`, which start at `offset` in the file, to the sink and the hasher.
    ///
    /// They must follow the previous write, or start at or before the start of the range.
    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) {
        // The lock is held across both writes, so that when two requests race, the sink and the hasher get each byte
        // from the same one.
        let mut hasher = self.hasher.as_deref().map(lock);
        self.sink.write(offset, bytes);
        hasher.iter_mut().for_each(|hasher| hasher.update(offset, bytes));
        self.count(bytes.len() as u64);
    }

    /// Lets `fill` write the whole range in place.
    fn fill(&self, fill: impl FnOnce(&mut [Part]) -> Result<()>) -> Result<()> {
        self.sink.fill(fill)?;
        self.count(self.range.end - self.range.start);
        Ok(())
    }

    fn count(&self, bytes: u64) {
        self.received.fetch_add(bytes, Ordering::Relaxed);
        self.total.fetch_add(bytes, Ordering::Relaxed);
    }
}

/// Returns the source's store, and its path in that store. It makes no request.
pub(crate) async fn connect(source: &Source, options: &BTreeMap<String, String>) -> Result<(Arc<dyn Store>, String)> {
    let storage = StorageOptions::new(options)?;
    match source {
        Source::Local(path) => local::connect(path.clone()).await,
        #[cfg(feature = "s3")]
        Source::S3 { bucket, key } => Ok((s3::connect(bucket, &storage).await?, key.clone())),
        #[cfg(feature = "gcs")]
        Source::Gcs { bucket, key } => Ok((gcs::connect(bucket, &storage).await?, key.clone())),
        #[cfg(feature = "azure")]
        Source::Azure(source) => Ok((azure::connect(source, &storage)?, source.path.clone())),
        Source::Http(url) => http::connect(url, &storage),
        Source::Hub(source) => Ok((hub::connect(source, &storage)?, source.path.clone())),
        Source::Oci(reference) => Ok((oci::connect(reference, &storage)?, reference.path.clone())),
        #[allow(unreachable_patterns)]
        _ => Err(Error::new(
            crate::base::error::ErrorCode::Unsupported,
            "this build of weightlift leaves out that kind of store",
            "build it with its default features",
        )),
    }
}

/// Joins two store paths, either of which may be empty.
pub(crate) fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() || name.is_empty() { format!("{folder}{name}") } else { format!("{folder}/{name}") }
}

/// What every path inside `folder` starts with. Its slash keeps `model` from matching `model-v2`.
fn folder_prefix(folder: &str) -> String {
    if folder.is_empty() { String::new() } else { format!("{folder}/") }
}

/// Whether `name`, joined to a folder, is a path inside it, with no part that is empty, `.` or `..`.
pub(crate) fn stays_inside_folder(name: &str) -> bool {
    !name.contains('\0') && !name.split('/').any(|part| matches!(part, "" | "." | ".."))
}

/// Normalises a relative path that a file such as an index names. Returns `None` if the path is empty, holds a NUL or
/// could leave its folder.
///
/// Only the text is checked. Symbolic links are not followed, since those in a cache rightly point outside the folder.
pub(crate) fn normalize_relative_path(path: &str) -> Option<String> {
    let parts: Vec<_> = path.split(['/', '\\']).filter(|part| !matches!(*part, "" | ".")).collect();
    let absolute = path.starts_with(['/', '\\']) || parts.first().is_none_or(|first| first.ends_with(':'));
    (!absolute && !parts.contains(&"..") && !path.contains('\0')).then(|| parts.join("/"))
}

/// Splits a path into its folder and its last part.
pub(crate) fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// Makes a transient error the outer one, which leaves a cell empty for a retry.
fn keep_unless_transient<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(error) if error.retryable() => Err(error),
        outcome => Ok(outcome),
    }
}

#[cfg(all(test, feature = "gcs", feature = "azure"))]
mod tests {
    use super::*;

    async fn identity(source: &str, endpoint: &str, token: &str, version: &str) -> String {
        let storage = [("endpoint_url", endpoint), ("token", token)].map(|(name, value)| (name.into(), value.into()));
        let (store, path) = connect(&Source::parse(source.as_ref()).unwrap(), &storage.into()).await.unwrap();
        store.identity(&Object { path, size: 1, version: net::Validators::listed(Some(version)) }).unwrap().digest()
    }

    #[tokio::test]
    async fn cloud_identity_follows_the_place_and_version_but_not_the_caller() {
        let here = "http://127.0.0.1:1/a";
        let there = "http://127.0.0.1:1/b";
        for scheme in ["gs", "az"] {
            let [file, other_file, other_root] = ["r/f", "r/g", "s/f"].map(|rest| format!("{scheme}://{rest}"));
            let usual = identity(&file, here, "one", "7").await;
            assert_eq!(usual, identity(&file, here, "two", "7").await);
            for (source, endpoint, version) in
                [(&other_file, here, "7"), (&other_root, here, "7"), (&file, there, "7"), (&file, here, "8")]
            {
                assert_ne!(usual, identity(source, endpoint, "one", version).await);
            }
        }
    }
}
