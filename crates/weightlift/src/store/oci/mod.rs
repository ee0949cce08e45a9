//! OCI registries: artifacts whose layers are a model's files or tar archives of them, and images with `/models`.
//!
//! A raw layer, or a file in a plain tar, is read by ranges. What an archive holds is known only once it has been read,
//! which takes many requests. So `fetch::transfer::layers` does that, and hands the result to
//! [`Registry::read_archives`].

pub(crate) mod archive;
mod auth;
mod credentials;
mod layers;
mod manifest;
pub(crate) mod modelpack;
mod repository;
mod tree;
pub(crate) mod upload;
mod version;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use archive::Entry;
use async_trait::async_trait;
use layers::Layer;
pub(crate) use layers::{Archive, Blob, Compression};
use repository::Repository;
use tokio::sync::OnceCell;
pub(crate) use tree::Contents;
use tree::Tree;
pub(crate) use version::{BlobVersion, Member, by_archive};

use super::local::Local;
use super::net::Remote;
use super::source::reference::Reference;
use super::{Feed, FileIdentity, Listing, Medium, Object, StorageOptions, Store, Version, keep_unless_transient};
use crate::base::error::{Error, Result};
use crate::base::memory::lock;
use crate::base::runtime::blocking;

pub(super) fn connect(reference: &Reference, options: &StorageOptions) -> Result<Arc<dyn Store>> {
    Ok(Arc::new(Registry {
        remote: Remote::new(Repository::new(reference, options, "pull")?),
        unpacked: Local::new(Default::default()),
        pinned: OnceLock::new(),
        layers: OnceCell::new(),
        tree: OnceCell::new(),
        blobs: Mutex::default(),
        checked: Mutex::default(),
        has_read: false.into(),
    }))
}

/// One artifact or image in a registry.
pub(crate) struct Registry {
    remote: Remote<Repository>,
    /// Reads the files of compressed layers.
    unpacked: Local,
    /// The digest that the tag stood for when it was first looked up.
    pinned: OnceLock<String>,
    /// A permanent error is kept too, so that each lookup of a file does not ask again.
    layers: OnceCell<Result<Vec<Layer>>>,
    tree: OnceCell<Result<Arc<Tree>>>,
    /// One object for each blob, since a reply is resumed only for the same object.
    blobs: Mutex<HashMap<Blob, Arc<Object>>>,
    /// The entries of the plain tar layers that have matched their digests.
    checked: Mutex<HashMap<Archive, Arc<[Entry]>>>,
    /// Whether a read of a blob has succeeded.
    has_read: AtomicBool,
}

impl Registry {
    /// Makes this store show the version that another has opened, wherever the tag points by now.
    pub(crate) fn pin(&self, digest: &str) {
        self.pinned.get_or_init(|| digest.into());
    }

    /// Whether it is known to send blobs itself. Most public registries redirect to a bucket or a CDN instead.
    pub(crate) fn sends_blobs_itself(&self) -> bool {
        self.has_read.load(Relaxed) && !self.remote.service.redirects.has_followed_any()
    }

    async fn layers(&self) -> Result<&[Layer]> {
        let repository = &self.remote.service;
        let resolve = async || {
            let version = self.pinned.get().map_or(repository.reference.version(), String::as_str);
            let (digest, manifest) = manifest::resolve(repository, version).await?;
            self.pin(&digest);
            layers::classify(&manifest, &self.url(""))
        };
        let layers = self.layers.get_or_try_init(async || keep_unless_transient(resolve().await)).await?;
        layers.as_deref().map_err(Error::clone)
    }

    async fn tree(&self) -> Result<Arc<Tree>> {
        if self.layers().await?.iter().all(|layer| matches!(layer, Layer::File { .. })) {
            self.read_archives(|_| async { Ok(HashMap::new()) }).await?;
        }
        let unread = || Err(Error::bug(format!("{} was listed before its layers were read", self.url(""))));
        self.tree.get().cloned().unwrap_or_else(unread)
    }

    /// Whether the manifest has archives that [`Self::read_archives`] must read before anything can be listed.
    pub(crate) fn has_archives(&self) -> bool {
        matches!(self.layers.get(), Some(Ok(layers)) if layers.iter().any(|layer| matches!(layer, Layer::Archive(_))))
    }

    /// Has `read` find what each archive holds, unless that has been done.
    pub(crate) async fn read_archives<F>(&self, read: impl FnOnce(HashSet<Archive>) -> F) -> Result<()>
    where
        F: Future<Output = Result<HashMap<Archive, Contents>>>,
    {
        let layers = self.layers().await?;
        let archives = layers.iter().filter_map(|it| if let Layer::Archive(it) = it { Some(it.clone()) } else { None });
        let archives = archives.collect();
        let build = || async {
            let tree = read(archives).await.and_then(|contents| Tree::new(self.url(""), layers, contents));
            keep_unless_transient(tree.map(Arc::new))
        };
        self.tree.get_or_try_init(build).await.map(drop)
    }

    /// A whole blob as a file. Its path is for messages.
    pub(crate) fn blob_object(&self, blob: &Blob) -> Arc<Object> {
        let object = || {
            let version = Version::Blob(BlobVersion { blob: blob.clone(), member: None });
            Arc::new(Object { path: format!("(layer sha256:{})", &blob.sha256[..12]), size: blob.size, version })
        };
        Arc::clone(lock(&self.blobs).entry(blob.clone()).or_insert_with(object))
    }

    pub(crate) fn checked_entries(&self, archive: &Archive) -> Option<Arc<[Entry]>> {
        lock(&self.checked).get(archive).cloned()
    }

    pub(crate) fn set_checked_entries(&self, archive: &Archive, entries: Arc<[Entry]>) {
        lock(&self.checked).insert(archive.clone(), entries);
    }
}

#[async_trait]
impl Store for Registry {
    fn url(&self, path: &str) -> String {
        self.remote.url(path)
    }

    fn registry(&self) -> Option<&Registry> {
        Some(self)
    }

    async fn list(&self, folder: &str, _: Option<&str>) -> Result<Option<Listing>> {
        let (tree, folder) = (self.tree().await?, folder.to_owned());
        blocking(move || Ok(Some(tree.list(&folder)))).await
    }

    async fn stat(&self, path: &str) -> Result<Option<Object>> {
        let (tree, path) = (self.tree().await?, path.to_owned());
        blocking(move || Ok(tree.stat(&path))).await
    }

    async fn read(&self, object: &Arc<Object>, feed: Arc<Feed>) -> Result<()> {
        match &object.version {
            Version::Blob(BlobVersion { blob, member: Some(member) }) => {
                self.remote.read_from(&self.blob_object(blob), member.offset, feed).await?;
            }
            Version::Blob(_) => self.remote.read(object, feed).await?,
            _ => return self.unpacked.read(object, feed).await,
        }
        self.has_read.store(true, Relaxed);
        Ok(())
    }

    async fn medium(&self, object: &Arc<Object>, range: Range<u64>) -> Medium {
        if object.is_file() {
            self.unpacked.medium(object, range).await
        } else {
            self.remote.medium(object, range).await
        }
    }

    /// A file keeps its identity across the tags of its repository.
    fn identity(&self, object: &Object) -> Option<FileIdentity> {
        let Version::Blob(BlobVersion { blob, member }) = &object.version else { return None };
        let place = member.as_ref().map(|member| format!("+{}", member.offset)).unwrap_or_default();
        Some(FileIdentity::new(&self.address("")?, object.size, format!("sha256:{}{place}", blob.sha256)))
    }

    async fn sha256(&self, object: &Object) -> Option<String> {
        match &object.version {
            Version::Blob(BlobVersion { blob, member: None }) => Some(blob.sha256.clone()),
            _ => object.stamp()?.sha256.clone(),
        }
    }

    fn address(&self, path: &str) -> Option<String> {
        let Reference { registry, repository, .. } = &self.remote.service.reference;
        Some(format!("oci://{registry}/{repository}:/{path}"))
    }

    fn commit(&self) -> Option<String> {
        self.pinned.get().cloned()
    }
}
