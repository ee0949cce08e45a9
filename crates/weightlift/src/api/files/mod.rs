//! A model's files at their source, and the work that treats them as whole files: pulling, checking and caching.

mod cached;
pub(crate) mod check;
mod fallback;
pub(crate) mod pull;
pub(crate) mod push;
mod session;
mod verified;
mod versions;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub(crate) use fallback::OriginFallback;
use pull::{Pull, PullOutcome};
use session::start_threads;
pub(crate) use session::{Caching, Connection, Session};

use crate::base::digest::short_digest;
use crate::base::env::expand_home;
use crate::base::error::Result;
use crate::base::memory::lock;
use crate::base::runtime::ProcessBound;
use crate::base::text::count;
use crate::discover::open::{self, OpenMode, Opened, Origin};
use crate::discover::resolve::Catalog;
use crate::fetch::transfer::shared::SharedLocation;
use crate::request::handover::Handover;
use crate::request::options::{CacheSettings, LoadOptions, OpenOptions, TransferSettings};
use crate::request::report::{Report, Reporter};
use crate::store::source::Source;

/// The chosen files of a source, pinned to the versions that were found. No part of the stable interface.
pub struct SourceFiles {
    pub(crate) origin: Arc<Origin>,
    pub(crate) options: OpenOptions,
    connection: ProcessBound<Connection>,
    /// What a forked child needs to make a connection of its own.
    source: Source,
    tuning: TransferSettings,
    cache: Option<CacheSettings>,
    shared_cache: Option<SharedLocation>,
    /// The report on finding the files and reading their headers.
    opening: Report,
    /// The reporter of the session that was started last.
    last_load: Mutex<Option<Reporter>>,
}

impl SourceFiles {
    /// Opens a folder for its config and tokenizer alone. It need not hold any weights.
    pub async fn without_weights(source: impl AsRef<OsStr>, options: &OpenOptions) -> Result<Self> {
        Ok(Self::open(source.as_ref(), options, OpenMode::FolderOnly).await?.0)
    }

    /// Opens a source, and returns its files with the catalog of their tensors.
    pub(crate) async fn open(source: &OsStr, options: &OpenOptions, mode: OpenMode) -> Result<(Self, Catalog)> {
        let options = Handover::apply(source, options);
        let source = Source::parse(source)?;
        let tuning = options.tuning()?;
        let cache = options.cache()?;
        let shared_cache = SharedLocation::of(&options)?;
        let threads = start_threads(&source, tuning, None)?;
        let opening = open::open(source, options.clone(), mode, tuning.with_max_timeout(options.max_timeout));
        let Opened { source, store, catalog, origin, report } = threads.spawn(opening).await??;
        tracing::debug!(
            "opened {}: {} in {}",
            store.url(&origin.folder),
            count(catalog.tensors.len(), "tensor"),
            count(origin.files.len(), "file"),
        );
        let files = Self {
            origin: Arc::new(origin),
            options,
            connection: ProcessBound::new(Connection::new(store, threads, shared_cache.clone())),
            source,
            tuning,
            cache,
            shared_cache,
            opening: report,
            last_load: Mutex::default(),
        };
        files.remember_for_offline_mode().await;
        Ok((files, catalog))
    }

    /// The report on the session that was started last or, before there is one, on opening the source.
    pub(crate) fn report(&self) -> Report {
        lock(&self.last_load).as_ref().map_or_else(|| self.opening.clone(), Reporter::report)
    }

    pub(crate) fn reporter(&self) -> Reporter {
        Reporter::new(self.opening.clone())
    }

    /// The options with a reporter, so that the several sessions of one operation make one report.
    pub(crate) fn with_reporter<'a>(&self, options: &'a LoadOptions) -> Cow<'a, LoadOptions> {
        match options.reporter {
            Some(_) => Cow::Borrowed(options),
            None => Cow::Owned(LoadOptions { reporter: Some(self.reporter()), ..options.clone() }),
        }
    }

    /// Whether a node cache is set.
    pub fn has_cache(&self) -> bool {
        self.cache.is_some()
    }

    /// What the cache lists the model as: its source, without secrets.
    pub fn name(&self) -> &str {
        &self.origin.name
    }

    /// The folder of the chosen files, if they are on this machine.
    pub fn local_folder(&self) -> Option<PathBuf> {
        self.connection.get()?.store.local_path(&self.origin.folder)
    }

    /// A digest that changes whenever a chosen file does, whether it is local or remote.
    ///
    /// It is `None` if the source cannot tell one version of a file from another.
    pub fn fingerprint(&self) -> Option<String> {
        let store = &self.connection.get()?.store;
        let versions = self.origin.files.iter().map(|file| store.version_digest(&file.object));
        Some(short_digest(&versions.collect::<Option<String>>()?))
    }

    /// A digest of the remote files' versions, which differs between two openings of a source if a file was replaced.
    ///
    /// It is `None` if a file is local or has no version.
    pub fn versions(&self) -> Option<String> {
        Some(short_digest(&self.file_versions()?.join("\n")))
    }

    /// What the cache lists a model from this source as. It makes no request.
    pub async fn cached_name(source: &OsStr, options: &OpenOptions) -> Result<String> {
        let source = Source::parse(source)?;
        let threads = start_threads(&source, options.tuning()?, None)?;
        threads.spawn(open::model_name(source, options.clone())).await?
    }

    /// The names of the files, and of the folders, in a folder of a source.
    pub async fn names(source: &OsStr, folder: &str, options: &OpenOptions) -> Result<(Vec<String>, Vec<String>)> {
        let mut options = Handover::apply(source, options);
        let source = Source::parse(source)?;
        let tuning = options.tuning()?;
        options.file = Some(folder.into());
        let threads = start_threads(&source, tuning, None)?;
        threads.spawn(open::names(source, options, tuning)).await?
    }

    /// Reads those of these configs that lie beside the weights, and perhaps others, and returns them by name.
    pub async fn read_beside(
        &self,
        names: &'static [&'static str],
        options: &LoadOptions,
    ) -> Result<BTreeMap<String, Vec<u8>>> {
        let Session { threads, transfer, .. } = self.session(options, Caching::BestEffort).await?;
        let origin = Arc::clone(&self.origin);
        threads.spawn(async move { pull::companions::read_configs(&transfer, &origin, names).await }).await?
    }

    /// Copies the config, the tokenizer and whatever else lies beside the weights into `folder`.
    ///
    /// With `overwrite`, it may replace and remove files that no pull wrote.
    pub async fn pull_small_files(&self, folder: &Path, overwrite: bool, options: &LoadOptions) -> Result<PullOutcome> {
        self.pull(folder, None, overwrite, options).await
    }

    /// Copies the files beside the weights into `folder`, and the weights too if their catalog is given.
    pub(crate) async fn pull(
        &self,
        folder: &Path,
        weights: Option<Arc<Catalog>>,
        overwrite: bool,
        options: &LoadOptions,
    ) -> Result<PullOutcome> {
        let options = self.with_reporter(options);
        let mut fallback = OriginFallback::default();
        let pulled = loop {
            let Session { threads, transfer, settings, meter } = self.session(&options, Caching::BestEffort).await?;
            let origin = Arc::clone(&self.origin);
            let pull = Pull {
                threads: Arc::clone(&threads),
                transfer: Arc::clone(&transfer),
                origin: Arc::clone(&origin),
                weights: weights.clone(),
                settings,
                folder: expand_home(folder.into()),
                overwrite,
            };
            let pulled =
                threads.spawn(async move { origin.manifests.explain(&transfer, pull.run().await).await }).await?;
            meter.stop();
            match pulled {
                Err(error) if fallback.should_retry(&error, &meter) => {}
                pulled => break pulled,
            }
        };
        self.remember_for_offline_mode().await;
        pulled
    }
}
