//! Which version of a source was opened, and how it can be opened again without its store.

use std::ffi::OsStr;
use std::sync::Arc;

use super::SourceFiles;
use super::session::start_threads;
use crate::base::digest::short_digest;
use crate::base::error::{Error, Result};
use crate::base::runtime::blocking;
use crate::discover::open::{self, OpenMode};
use crate::fetch::cache::{KnownVersions, Lease};
use crate::request::options::{ManifestUse, OpenOptions};
use crate::store::hub::is_commit;
use crate::store::manifest::Manifest;
use crate::store::source::Source;

impl SourceFiles {
    /// The versions that a cache may know of a source, or `None` if the source is local. It makes no request.
    ///
    /// `with_weights` is false for a source that is opened by [`Self::without_weights`].
    pub async fn known_versions(
        source: &str,
        options: &OpenOptions,
        with_weights: bool,
    ) -> Result<Option<KnownVersions>> {
        let source = Source::parse(OsStr::new(source))?;
        if matches!(source, Source::Local(_)) {
            return Ok(None);
        }
        let mode = if with_weights { OpenMode::Weights } else { OpenMode::FolderOnly };
        let threads = start_threads(&source, options.tuning()?, None)?;
        threads.spawn(open::known_versions(source, options.clone(), mode)).await?
    }

    /// All that the store has said so far, which opens this version again.
    ///
    /// It is `None` without a cache, for local files, and for weights that have no version.
    pub fn manifest(&self) -> Option<Manifest> {
        self.fingerprint()?;
        let mut manifest = self.connection.get()?.store.manifest()?;
        manifest.source = self.origin.known_versions.as_ref()?.source();
        manifest.set_weights(self.origin.files.iter().map(|file| &*file.object));
        Some(manifest)
    }

    /// Whether it was opened from a manifest, and never asks its store.
    pub fn is_offline(&self) -> bool {
        matches!(self.origin.replay, Some((_, true)))
    }

    /// Why the Hub could not be used, if the copy in the Hub's own cache was opened in its place.
    pub fn hub_error(&self) -> Option<&Error> {
        self.origin.hub_error.as_ref()
    }

    /// The commit of a model on the Hub, or in a snapshot of the Hub's cache. In a registry, its digest.
    pub fn commit(&self) -> Option<String> {
        let of_snapshot = || {
            let folder = self.local_folder()?;
            let snapshot = folder.ancestors().find(|path| path.parent().is_some_and(|it| it.ends_with("snapshots")))?;
            snapshot.file_name()?.to_str().filter(|name| is_commit(name)).map(String::from)
        };
        self.connection.get()?.store.commit().or_else(of_snapshot)
    }

    /// A digest that changes with each push or save to the source, whichever of its files were chosen, on any machine.
    ///
    /// It is `None` for a local folder with no block manifest, which may be a copy of one that has.
    pub fn published_version(&self) -> Option<String> {
        let listed: Vec<_> = self.origin.manifests.listed().collect();
        let tagged = self.origin.commit.as_ref().filter(|_| matches!(self.source, Source::Oci(_)));
        let is_known = !listed.is_empty() || self.local_folder().is_none();
        is_known.then(|| short_digest(&format!("{listed:?} {tagged:?}")))
    }

    /// The version that the store gives each chosen file, which outside the Hub is its ETag. `None` for local files.
    pub fn file_versions(&self) -> Option<Vec<String>> {
        let store = &self.connection.get()?.store;
        self.origin.files.iter().map(|file| Some(store.identity(&file.object)?.version().to_owned())).collect()
    }

    /// Records a Hub model as the latest version of its source, for offline mode to find.
    pub(super) async fn remember_for_offline_mode(&self) {
        if matches!((&self.source, &self.options.manifest), (Source::Hub(_), ManifestUse::Automatic)) {
            // The load has already warned of a cache that cannot be written to.
            let _ = self.remember().await;
        }
    }

    /// Records this version of any remote source for `local_files_only` to find, once its small files are cached.
    ///
    /// Those can then be opened by [`Self::without_weights`], whether or not the weights are cached too.
    pub async fn remember_for_local_loads(&self) {
        // The load has already warned of a cache that cannot be written to.
        let _ = self.remember().await;
        let _ = self.remember_small_files().await;
    }

    async fn remember_small_files(&self) -> Result<()> {
        let is_folder = self.origin.replay.is_none() && !self.origin.source_is_file;
        let Some(mut manifest) = self.manifest().filter(|_| is_folder) else { return Ok(()) };
        manifest.set_weights(std::iter::empty());
        let (source, options) = (self.source.clone(), self.options.clone());
        let write = async move {
            let versions = open::known_versions(source, options.clone(), OpenMode::FolderOnly).await?;
            let Some(versions) = versions else { return Ok(()) };
            blocking(move || versions.set_latest(&Arc::new(Lease::new(&options)?), &manifest)).await
        };
        self.connection().await?.threads.spawn(write).await?
    }

    /// Records this version in the cache as the latest of its source.
    pub(super) async fn remember(&self) -> Result<()> {
        let manifest = self.manifest().filter(|_| self.origin.replay.is_none());
        let Some((manifest, versions)) = manifest.zip(self.origin.known_versions.clone()) else { return Ok(()) };
        let options = self.options.clone();
        let write = blocking(move || versions.set_latest(&Arc::new(Lease::new(&options)?), &manifest));
        self.connection().await?.threads.spawn(write).await?
    }
}
