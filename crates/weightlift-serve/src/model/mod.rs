//! Prepares a model before its engine starts: opens its files, checks them against the engine, and fetches them.

mod adapters;
mod cache;
mod completion;
mod label;
mod open;
mod read_ahead;
mod shape;
mod swap_key;
mod task;
mod versions;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

pub(crate) use adapters::AdapterFetcher;
pub(crate) use cache::make_private;
use cache::{ConfigFolder, LeasedCache, unblock};
use open::Weights;
pub(crate) use open::choose_engine;
use versions::CachedVersion;
pub(crate) use versions::{Access, SourceVersions, is_refusal};
use weightlift::internal::{Format, Handover, Lease, ModelFolder, SourceFiles, abridged_list, is_on_hub, short_digest};
use weightlift::{Checkpoint, ErrorCode, Reporter};

use crate::engines::{Engine, Install, Launch, Model, Source};
use crate::failure::Result;
use crate::spec::Server;
use crate::{hints, log};

/// How the weights reach the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WeightDelivery {
    /// They are on this machine, and the engine reads them where they are.
    InPlace,
    /// They are on this machine and come with hashes. The engine would not check those, so the manager does first.
    VerifiedInPlace,
    /// The manager fills the node cache, and the engine's loader reads each block from there as it arrives.
    Cache,
    /// The manager makes a folder of links to the files, in the cache or elsewhere on this machine, and the engine
    /// starts once they are whole and have been checked.
    Folder,
}

/// A model whose weights have valid headers, together with an installed engine that reads them.
pub(crate) struct OpenedModel {
    checkpoint: Arc<Checkpoint>,
    pub(crate) install: Install,
    source: Source,
    access: Access,
    delivery: WeightDelivery,
    cache: LeasedCache,
    adapters: AdapterFetcher,
    /// With [`WeightDelivery::Folder`], `describe` sets this.
    folder: OnceLock<Arc<ModelFolder>>,
    description: OnceLock<Description>,
    /// Counts the reads of `fetch`, after those that opened the checkpoint.
    reporter: Reporter,
    /// The bytes that `fetch` has read ahead, with [`WeightDelivery::InPlace`].
    read_ahead: Arc<AtomicU64>,
    /// Whether `fetch` has put all of the weights in the cache, with [`WeightDelivery::Cache`].
    is_prefetched: AtomicBool,
}

/// What `describe` has learnt, apart from what the engine is told.
struct Description {
    version: Option<String>,
    /// Those about the config, and about outages of its store and the adapters'.
    warnings: Vec<String>,
    /// The version of the weights, and that of the config if it has a source of its own, where the cache keeps them.
    cached: Vec<CachedVersion>,
}

/// The folder of the config and the tokenizer, with what is known of their own source if they have one.
struct ModelConfig {
    folder: ConfigFolder,
    cached: Option<CachedVersion>,
    outage_warning: Option<String>,
}

fn weight_files(checkpoint: &Checkpoint) -> impl Iterator<Item = &weightlift::FileInfo> {
    checkpoint.files().iter().filter(|file| file.chosen)
}

fn first_file(checkpoint: &Checkpoint) -> String {
    weight_files(checkpoint).next().map(|file| file.name.clone()).unwrap_or_default()
}

impl OpenedModel {
    /// Opens what is at the source now. `likely_engine` is the one that the model's last start used.
    pub(crate) async fn new(launch: &Launch, server: &Server, likely_engine: Option<Engine>) -> Result<Self> {
        Self::with_access(launch, server, likely_engine, Access::default()).await
    }

    /// As `new`, but opens the version that `access` leads to.
    pub(crate) async fn with_access(
        launch: &Launch,
        server: &Server,
        likely_engine: Option<Engine>,
        access: Access,
    ) -> Result<Self> {
        launch.check_config()?;
        let cache = LeasedCache::new(server).await?;
        // Opening writes headers to the cache, and must not evict the compile cache that is about to be used.
        if let Some(engine) = launch.engine.or(likely_engine) {
            cache.hold_compile_cache(engine).await?;
        }
        let (Weights { checkpoint, source }, install) = open::open(launch, &cache, &access).await?;
        cache.hold_compile_cache(install.engine).await?;
        let uses_loader = install.engine.uses_loader(launch);
        let delivery = match checkpoint.source_files().local_folder() {
            Some(_) if uses_loader => WeightDelivery::InPlace,
            Some(folder) if open::engine_would_choose_same_files(&checkpoint, &source, &folder) => {
                if checkpoint.needs_verifying(&source.load_options()).await? {
                    WeightDelivery::VerifiedInPlace
                } else {
                    WeightDelivery::InPlace
                }
            }
            None if uses_loader => WeightDelivery::Cache,
            _ => WeightDelivery::Folder,
        };
        Ok(Self {
            adapters: AdapterFetcher::new(install.engine, cache.clone(), access.name().unwrap_or_default()),
            reporter: checkpoint.reporter(),
            checkpoint: Arc::new(checkpoint),
            install,
            source,
            access,
            delivery,
            cache,
            folder: OnceLock::new(),
            description: OnceLock::new(),
            read_ahead: Arc::default(),
            is_prefetched: false.into(),
        })
    }

    /// Records that an engine has made a token from these files, which makes them the version last served.
    ///
    /// The work goes on in the background. `name` is the model's, for the log.
    pub(crate) fn record_served(&self, name: &str) {
        let lease = &self.cache.lease;
        let cached = self.description.get().into_iter().flat_map(|description| &description.cached);
        cached.for_each(|version| version.clone().record_served(lease));
        let is_cacheable = self.delivery == WeightDelivery::Cache && self.version().is_some();
        if is_cacheable && !self.is_prefetched.load(Relaxed) {
            let checkpoint = Arc::clone(&self.checkpoint);
            let mut options = self.source.load_options();
            options.reporter = Some(self.reporter.clone());
            completion::complete_in_background(name, checkpoint, options, Arc::downgrade(lease));
        }
    }

    /// Which version of the files this is, in words for users, such as `commit 1a2b3c4d5e6f`. It follows `describe`.
    pub(crate) fn version(&self) -> Option<String> {
        self.description.get()?.version.clone()
    }

    /// Whether the files come from a store, and so are kept in the cache.
    pub(crate) fn is_remote(&self) -> bool {
        self.checkpoint.source_files().local_folder().is_none()
    }

    /// Whether the cache has supplied the files because their store was unavailable.
    pub(crate) fn is_from_outage(&self) -> bool {
        self.access.outage_warning("").is_some()
    }

    /// How many bytes of the weights `fetch` has dealt with so far. It may be called while that runs.
    pub(crate) fn fetched_bytes(&self) -> u64 {
        let [opening, now] = [self.checkpoint.reporter().report(), self.reporter.report()]
            .map(|report| report.bytes_read + report.bytes_cached + report.bytes_from_shared);
        now.saturating_sub(opening) + self.read_ahead.load(Relaxed)
    }

    /// Keeps the model's config and tokenizer in the cache for an engine that outlives this run, and not its weights.
    pub(crate) async fn lease_config(&self, model: &Model) -> Result<Lease> {
        self.cache.lease_folder(&model.config_folder).await
    }

    pub(crate) fn adapter_fetcher(&self) -> AdapterFetcher {
        self.adapters.clone()
    }

    /// The size of the weights in bytes.
    pub(crate) fn weights(&self) -> u64 {
        weight_files(&self.checkpoint).map(|file| file.size).sum()
    }

    /// Whether the engine must wait for the end of the fetch.
    pub(crate) fn must_fetch_first(&self) -> bool {
        matches!(self.delivery, WeightDelivery::Folder | WeightDelivery::VerifiedInPlace)
    }

    /// They are complete only after `describe`.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let outage = self.access.outage_warning(&self.version().unwrap_or_else(|| "the model".into()));
        let others = self.description.get().into_iter().flat_map(|description| description.warnings.clone());
        let of_files = self.checkpoint.warnings().iter().map(|warning| hints::reword(warning.message()));
        outage.into_iter().chain(others).chain(of_files)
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
        cache::log_sharing(&self.reporter.report(), name);
        self.cache.enforce_limit_in_background(name);
        Ok(())
    }

    /// Checks local weights against their hashes, which `fetch` leaves to the engine's loader.
    pub(crate) async fn verify_in_place(&self) -> Result<()> {
        let options = self.source.load_options();
        if self.delivery == WeightDelivery::InPlace && self.checkpoint.needs_verifying(&options).await? {
            self.checkpoint.source_files().verify_files(&options).await?;
        }
        Ok(())
    }

    async fn deliver(&self, name: &str) -> Result<()> {
        let mut options = self.source.load_options();
        options.reporter = Some(self.reporter.clone());
        match self.delivery {
            WeightDelivery::InPlace => {
                let folder = self.checkpoint.source_files().local_folder().unwrap_or_default();
                read_ahead::fill_page_cache(
                    weight_files(&self.checkpoint).map(|file| (folder.join(&file.name), file.size)).collect(),
                    Arc::clone(&self.read_ahead),
                )
                .await;
                Ok(())
            }
            WeightDelivery::VerifiedInPlace => Ok(self.checkpoint.source_files().verify_files(&options).await?),
            WeightDelivery::Folder => {
                let folder = self.folder.get().expect("a model is described before it is fetched");
                if !folder.left_out.is_empty() {
                    log::info(name, format!("not copied from the source: {}", abridged_list(&folder.left_out)));
                }
                self.make_room(folder, name).await;
                cache::complete(&self.checkpoint, folder, &options, name).await
            }
            WeightDelivery::Cache => match self.checkpoint.source_files().prefetch(&options).await {
                // If the cache cannot take the weights, the engine can still read them from the source.
                Err(error) if matches!(error.code(), ErrorCode::Io | ErrorCode::TooLarge | ErrorCode::Unsupported) => {
                    log::warn(
                        name,
                        format!(
                            "the weights are not fetched ahead: {}; {}",
                            error.message(),
                            hints::reword(error.hint())
                        ),
                    );
                    Ok(())
                }
                outcome => Ok(outcome.inspect(|()| self.is_prefetched.store(true, Relaxed))?),
            },
        }
    }

    /// Gives up the version last served, if the cache's disk has room for this one only without it.
    async fn make_room(&self, folder: &Arc<ModelFolder>, name: &str) {
        let folder = Arc::clone(folder);
        let access = self.access.clone();
        let give_up = move || {
            let is_needed = access.has_last_served() && folder.check_room().is_err();
            Ok(is_needed && access.release_last_served() && folder.check_room().is_ok())
        };
        if unblock(give_up).await.unwrap_or(false) {
            log::warn(name, "the cache's disk has no room for two versions, so the last one cannot be brought back");
        }
    }

    /// Fetches the config, the tokenizer and the adapters, and checks that the engine can serve the model.
    pub(crate) async fn describe(&self, launch: &Launch) -> Result<Model> {
        let engine = self.install.engine;
        let files = self.checkpoint.source_files();
        let mut warnings = Vec::new();
        let fetch_adapters = async { Ok(self.adapters.fetch_with_warnings(launch, &mut warnings).await) };
        let (config, (adapters, adapter_errors)) = tokio::try_join!(self.config(launch), fetch_adapters)?;
        let ConfigFolder { path: config_folder, version: config_version } = config.folder;
        let weights_version = files.fingerprint();

        let options = self.access.load_options(&self.source);
        let projector = if engine.driver().wants_projector(launch) { files.projector(&options).await? } else { None };
        let cached = self.access.version_of(files);
        let weight_bytes = self.weights() + projector.as_ref().map_or(0, |(_, size)| *size);
        let model = Model {
            projector: projector.map(|(name, _)| name),
            install: self.install.clone(),
            display_source: crate::secrets::hide_in_urls(&self.source.uri),
            source: self.engine_source(),
            handover: self.handover(launch, cached.clone()).await,
            folder: config_folder.clone(),
            format: self.checkpoint.format(),
            first_file: first_file(&self.checkpoint),
            shape: shape::read_shape(&self.checkpoint, &config_folder, engine, launch, weight_bytes),
            config_folder,
            adapters,
            adapter_errors,
            lease: Arc::clone(&self.cache.lease),
            name_in_cache: files.name().into(),
            fingerprint: weights_version
                .map(|version| short_digest(&format!("{version} {config_version} {:?}", self.install))),
        };
        engine.check(launch, &model)?;
        warnings.extend(config.outage_warning);
        if model.format != Format::Gguf {
            warnings.extend(shape::config_warning(&model.config_folder));
        }
        let version = label::version_label(files, &config_version);
        let cached = cached.into_iter().chain(config.cached).collect();
        let _ = self.description.set(Description { version, warnings, cached });
        Ok(model)
    }

    /// Fetches the config and the tokenizer. If the engine needs a folder of the whole model, this prepares that too.
    async fn config(&self, launch: &Launch) -> Result<ModelConfig> {
        let files = self.checkpoint.source_files();
        let options = self.access.load_options(&self.source);
        let folder = match (self.delivery, &launch.config_source) {
            (WeightDelivery::InPlace | WeightDelivery::VerifiedInPlace, Some(source)) => {
                return self.config_from(source).await;
            }
            (WeightDelivery::Folder, _) => {
                let folder = self.checkpoint.prepare_folder(&self.cache.lease, &options).await?;
                ConfigFolder::of(self.folder.get_or_init(|| folder))
            }
            // An engine's loader looks beside the weights too, even if the config is elsewhere.
            _ => self.cache.config_folder(files, &options).await?,
        };
        match &launch.config_source {
            Some(source) => self.config_from(source).await,
            None => Ok(ModelConfig { folder, cached: None, outage_warning: None }),
        }
    }

    /// Fetches the config and the tokenizer from a source of their own.
    async fn config_from(&self, source: &Source) -> Result<ModelConfig> {
        let open = |access: Access| async move {
            let options = access.open_options(self.cache.open_options(source));
            let files = SourceFiles::without_weights(&source.uri, &options).await?;
            access.refuse_stale_copy(&files)?;
            let folder = self.cache.config_folder(&files, &access.load_options(source)).await?;
            let outage_warning = access.outage_warning("the config and the tokenizer");
            Ok(ModelConfig { folder, cached: access.version_of(&files), outage_warning })
        };
        let name = self.access.name().unwrap_or_default();
        SourceVersions::find(name, source, false, &self.cache).await?.open_despite_outage(open).await
    }

    /// Tells an engine's loader which version was opened, and the storage options, if it needs to know either.
    async fn handover(&self, launch: &Launch, cached: Option<CachedVersion>) -> Option<String> {
        if !self.install.engine.uses_loader(launch) || (cached.is_none() && self.source.storage.is_empty()) {
            return None;
        }
        let manifest = match cached {
            Some(version) => version.publish(&self.cache.lease).await,
            None => None,
        };
        let handover = Handover {
            source: self.source.uri.clone(),
            storage_options: self.source.storage.clone(),
            manifest: manifest.filter(|path| path.to_str().is_some()),
            offline: self.checkpoint.source_files().is_offline(),
        };
        serde_json::to_string(&handover).ok()
    }

    /// Where the engine is to find the weights.
    fn engine_source(&self) -> Source {
        match self.folder.get() {
            Some(folder) => Source {
                uri: folder.path.to_string_lossy().into(),
                format: self.source.format.clone(),
                // The manager has verified the files, if that was wanted.
                verify: self.source.verify.filter(|verify| !verify),
                shared_cache: self.cache.shared.clone(),
                ..Source::default()
            },
            None => {
                let mut source = self.cache.with_limit(&self.source);
                // A snapshot in the Hub's cache has no manifest, and its branch may move before the engine opens it.
                if !self.is_remote() && is_on_hub(source.uri.as_ref()) && !source.uri.contains('@') {
                    source.revision = self.checkpoint.source_files().commit().or(source.revision);
                }
                source
            }
        }
    }
}
