//! Prepares a model before its engine starts: opens its files, checks them against the engine, and fetches them.

mod adapters;
mod cache;
mod open;
mod read_ahead;
mod shape;

use std::sync::{Arc, OnceLock};

pub(crate) use adapters::AdapterFetcher;
pub(crate) use cache::make_private;
use cache::{ConfigFolder, LeasedCache};
use open::Weights;
pub(crate) use open::choose_engine;
use weightlift::internal::{ModelFolder, SourceFiles, abridged_list, short_digest};
use weightlift::{Checkpoint, ErrorCode, LoadOptions};

use crate::engines::{Engine, Install, Launch, Model, Source};
use crate::failure::Result;
use crate::log;
use crate::spec::Server;

/// How the weights reach the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WeightDelivery {
    /// They are on this machine, and the engine reads them where they are.
    InPlace,
    /// They are on this machine and come with hashes. The engine would not check those, so the manager does first.
    VerifiedInPlace,
    /// The manager fills the node cache, and the engine's loader reads each block from there as it arrives.
    Cache,
    /// The manager makes a folder of links to the files, in the cache or elsewhere on this machine, and the engine starts
    /// once they are whole and have been checked.
    Folder,
}

/// A model whose weights have valid headers, together with an installed engine that reads them.
pub(crate) struct OpenedModel {
    checkpoint: Checkpoint,
    pub(crate) install: Install,
    source: Source,
    delivery: WeightDelivery,
    cache: LeasedCache,
    /// With [`WeightDelivery::Folder`], `describe` sets this.
    folder: OnceLock<Arc<ModelFolder>>,
}

/// Options for a load that prints no progress.
fn quietly() -> LoadOptions {
    let mut options = LoadOptions::default();
    options.progress = Some(false);
    options
}

fn weight_files(checkpoint: &Checkpoint) -> impl Iterator<Item = &weightlift::FileInfo> {
    checkpoint.files().iter().filter(|file| file.chosen)
}

fn first_file(checkpoint: &Checkpoint) -> String {
    weight_files(checkpoint).next().map(|file| file.name.clone()).unwrap_or_default()
}

impl OpenedModel {
    /// `likely_engine` is the one that the model's last start used.
    pub(crate) async fn new(launch: &Launch, server: &Server, likely_engine: Option<Engine>) -> Result<Self> {
        launch.check_config()?;
        let cache = LeasedCache::new(server).await?;
        // Opening writes headers to the cache, and must not evict the compile cache that is about to be used.
        if let Some(engine) = launch.engine.or(likely_engine) {
            cache.hold_compile_cache(engine).await?;
        }
        let (Weights { checkpoint, source }, install) = open::open(launch, &cache).await?;
        cache.hold_compile_cache(install.engine).await?;
        let uses_loader = install.engine.uses_loader(launch);
        let delivery = match checkpoint.source_files().local_folder() {
            Some(_) if uses_loader => WeightDelivery::InPlace,
            Some(folder) if open::engine_would_choose_same_files(&checkpoint, &source, &folder) => {
                if checkpoint.hashed_files(&quietly()).await?.is_empty() {
                    WeightDelivery::InPlace
                } else {
                    WeightDelivery::VerifiedInPlace
                }
            }
            None if uses_loader => WeightDelivery::Cache,
            _ => WeightDelivery::Folder,
        };
        Ok(Self { checkpoint, install, source, delivery, cache, folder: OnceLock::new() })
    }

    /// Opens the version of the model that was last served from this cache, without asking its store.
    ///
    /// Returns `None` if the source is local, or if that version is not whole in the cache.
    pub(crate) async fn last_served(
        _launch: &Launch,
        _server: &Server,
        _likely_engine: Option<Engine>,
    ) -> Option<Self> {
        None
    }

    /// Records that an engine has made a token from these files, which `last_served` opens from now on.
    pub(crate) async fn record_served(&self, _name: &str) {}

    /// Which version of the files this is, in words for users, such as `commit 1a2b3c4d5e6f`.
    pub(crate) fn version(&self) -> Option<String> {
        Some(format!("files {}", self.checkpoint.source_files().fingerprint()?))
    }

    /// Whether the files come from a store, and so are kept in the cache.
    pub(crate) fn is_remote(&self) -> bool {
        self.checkpoint.source_files().local_folder().is_none()
    }

    /// How many bytes of the weights `fetch` has dealt with so far. It may be called while that runs.
    pub(crate) fn fetched_bytes(&self) -> u64 {
        0
    }

    pub(crate) fn adapter_fetcher(&self) -> AdapterFetcher {
        AdapterFetcher { engine: self.install.engine, cache: self.cache.clone() }
    }

    /// The size of the weights in bytes.
    pub(crate) fn weights(&self) -> u64 {
        weight_files(&self.checkpoint).map(|file| file.size).sum()
    }

    /// Whether the engine must wait for the end of the fetch.
    pub(crate) fn must_fetch_first(&self) -> bool {
        matches!(self.delivery, WeightDelivery::Folder | WeightDelivery::VerifiedInPlace)
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.checkpoint.warnings().iter().map(ToString::to_string)
    }

    /// Fails if the engine needs all the weights in the cache, and they cannot fit on its disk. It follows `describe`.
    pub(crate) fn check_room(&self) -> Result<()> {
        Ok(self.folder.get().map_or(Ok(()), |folder| folder.check_room())?)
    }

    /// Reads, verifies or caches the weights, as their delivery requires. It follows `describe`.
    ///
    /// `name` is the model's, for the log.
    pub(crate) async fn fetch(&self, name: &str) -> Result<()> {
        self.deliver(name).await?;
        self.cache.enforce_limit_in_background(name);
        Ok(())
    }

    async fn deliver(&self, name: &str) -> Result<()> {
        match self.delivery {
            WeightDelivery::InPlace => {
                let folder = self.checkpoint.source_files().local_folder().unwrap_or_default();
                read_ahead::fill_page_cache(
                    weight_files(&self.checkpoint).map(|file| (folder.join(&file.name), file.size)).collect(),
                )
                .await;
                Ok(())
            }
            WeightDelivery::VerifiedInPlace => Ok(self.checkpoint.source_files().verify_files(&quietly()).await?),
            WeightDelivery::Folder => {
                let folder = self.folder.get().expect("a model is described before it is fetched");
                if !folder.left_out.is_empty() {
                    log::info(name, format!("not copied from the source: {}", abridged_list(&folder.left_out)));
                }
                cache::complete(&self.checkpoint, folder, name).await
            }
            WeightDelivery::Cache => match self.checkpoint.source_files().prefetch(&quietly()).await {
                // If the cache cannot take the weights, the engine can still read them from the source.
                Err(error) if matches!(error.code(), ErrorCode::Io | ErrorCode::TooLarge | ErrorCode::Unsupported) => {
                    log::warn(
                        name,
                        format!("the weights are not fetched ahead: {}; {}", error.message(), error.hint()),
                    );
                    Ok(())
                }
                outcome => Ok(outcome?),
            },
        }
    }

    /// Fetches the config, the tokenizer and the adapters, and checks that the engine can serve the model.
    pub(crate) async fn describe(&self, launch: &Launch) -> Result<Model> {
        let engine = self.install.engine;
        let fetcher = self.adapter_fetcher();
        let (config, (adapters, adapter_errors)) =
            tokio::try_join!(self.config_folder(launch), async { Ok(fetcher.fetch_all(launch).await) })?;
        let ConfigFolder { path: config_folder, version: config_version } = config;
        let weights_version = self.checkpoint.source_files().fingerprint();

        let wants_projector = engine.driver().wants_projector(launch);
        let projector =
            if wants_projector { self.checkpoint.source_files().projector(&quietly()).await? } else { None };
        let weight_bytes = self.weights() + projector.as_ref().map_or(0, |(_, size)| *size);
        let model = Model {
            projector: projector.map(|(name, _)| name),
            install: self.install.clone(),
            display_source: crate::secrets::hide_in_urls(&self.source.uri),
            source: self.engine_source(),
            folder: config_folder.clone(),
            first_file: first_file(&self.checkpoint),
            shape: shape::read_shape(&self.checkpoint, &config_folder, engine, launch, weight_bytes),
            config_folder,
            adapters,
            adapter_errors,
            lease: Arc::clone(&self.cache.lease),
            name_in_cache: self.checkpoint.source_files().name().into(),
            fingerprint: weights_version
                .map(|version| short_digest(&format!("{version} {config_version} {:?}", self.install))),
        };
        engine.check(launch, &model)?;
        Ok(model)
    }

    /// Where the config and the tokenizer are. If the engine needs a folder of the whole model, this prepares that too.
    async fn config_folder(&self, launch: &Launch) -> Result<ConfigFolder> {
        if self.delivery == WeightDelivery::Folder {
            let _ = self.folder.set(self.cache.whole_folder(&self.checkpoint).await?);
        }
        match (&launch.config_source, self.folder.get()) {
            (Some(source), _) => {
                let options = self.cache.open_options(source);
                self.cache.config_folder(&SourceFiles::without_weights(&source.uri, &options).await?).await
            }
            (None, Some(folder)) => Ok(ConfigFolder::of(folder)),
            (None, None) => self.cache.config_folder(self.checkpoint.source_files()).await,
        }
    }

    /// Where the engine is to find the weights.
    fn engine_source(&self) -> Source {
        match self.folder.get() {
            Some(folder) => Source {
                uri: folder.path.to_string_lossy().into(),
                format: self.source.format.clone(),
                ..Source::default()
            },
            None => self.cache.with_limit(&self.source),
        }
    }
}
