//! Prepares a model before its engine starts: opens its files, checks them against the engine, and fetches them.

mod copy;
mod open;
mod read_ahead;
mod shape;

use std::path::Path;

use weightlift::internal::{short_digest, some_of};
use weightlift::{Checkpoint, ErrorCode, LoadOptions};

use crate::engines::{Adapter, Engine, Install, Model};
use crate::failure::{Failure, Result};
use crate::log;
use crate::spec::{Launch, Source};
use copy::Copies;
pub(crate) use copy::make_private;
use open::Weights;
pub(crate) use open::choose_engine;

/// How the weights reach the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WeightDelivery {
    /// They are on this machine, and the engine reads them where they are.
    InPlace,
    /// They are on this machine and come with hashes. The engine would not check those, so the manager does first.
    VerifiedInPlace,
    /// The manager fills the node cache, and the engine's loader reads each block from there as it arrives.
    Cache,
    /// The manager copies the files to a folder, and the engine starts when the copy is whole.
    Copy,
}

/// A model whose weights have valid headers, together with an installed engine that reads them.
pub(crate) struct Opened {
    checkpoint: Checkpoint,
    pub(crate) install: Install,
    source: Source,
    delivery: WeightDelivery,
    copies: Copies,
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

impl Opened {
    /// `likely_engine` is the one that the model's last start used.
    pub(crate) async fn new(launch: &Launch, cache: &Path, likely_engine: Option<Engine>) -> Result<Self> {
        launch.check_config()?;
        make_private(cache)?;
        let (Weights { checkpoint, source }, install) = open::open(launch, cache, likely_engine).await?;
        let uses_loader = install.engine.uses_loader(launch);
        let delivery = match checkpoint.local_folder() {
            Some(_) if uses_loader => WeightDelivery::InPlace,
            Some(folder) if open::engine_would_choose_same_files(&checkpoint, &source, &folder) => {
                if checkpoint.hashed_files(&quietly()).await?.is_empty() {
                    WeightDelivery::InPlace
                } else {
                    WeightDelivery::VerifiedInPlace
                }
            }
            None if uses_loader => WeightDelivery::Cache,
            _ => WeightDelivery::Copy,
        };
        Ok(Self { copies: Copies::new(cache, &source, &checkpoint), checkpoint, install, source, delivery })
    }

    /// The size of the weights in bytes.
    pub(crate) fn weights(&self) -> u64 {
        weight_files(&self.checkpoint).map(|file| file.size).sum()
    }

    /// Whether the engine must wait for the end of the fetch.
    pub(crate) fn is_awaited(&self) -> bool {
        matches!(self.delivery, WeightDelivery::Copy | WeightDelivery::VerifiedInPlace)
    }

    fn is_copied(&self) -> bool {
        self.delivery == WeightDelivery::Copy
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.checkpoint.warnings().iter().map(ToString::to_string)
    }

    /// Fails if a copy of the weights is needed, and would not fit on the cache's disk.
    pub(crate) fn check_room(&self) -> Result<()> {
        if self.is_copied() { self.copies.check_room(self.weights()) } else { Ok(()) }
    }

    /// Reads, verifies, copies or caches the weights, as their delivery requires. `name` is the model's, for the log.
    pub(crate) async fn fetch(&self, name: &str) -> Result<()> {
        match self.delivery {
            WeightDelivery::InPlace => {
                let folder = self.checkpoint.local_folder().unwrap_or_default();
                read_ahead::fill_page_cache(
                    weight_files(&self.checkpoint).map(|file| (folder.join(&file.name), file.size)).collect(),
                )
                .await;
                Ok(())
            }
            WeightDelivery::VerifiedInPlace => Ok(self.checkpoint.verify_files(&quietly()).await?),
            WeightDelivery::Copy => {
                let left_out = self.copies.whole(&self.checkpoint).await?;
                if !left_out.is_empty() {
                    log::info(name, format!("not copied from the source: {}", some_of(left_out)));
                }
                Ok(())
            }
            WeightDelivery::Cache => match self.checkpoint.prefetch(&quietly()).await {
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
    pub(crate) async fn describe(&self, launch: &Launch, cache: &Path) -> Result<Model> {
        let engine = self.install.engine;
        let small_files = async {
            let Some(source) = &launch.config_source else { return self.copies.small(&self.checkpoint).await };
            let mut options = source.open_options();
            options.weightless = true;
            let checkpoint = Checkpoint::open_async(&source.uri, &options).await?;
            Copies::new(cache, source, &checkpoint).small(&checkpoint).await
        };
        let adapters = launch.adapters.iter().map(|(name, source)| fetch_adapter(name, source, engine, cache));
        let (small_files, adapters) = tokio::try_join!(small_files, futures_util::future::try_join_all(adapters))?;
        let (config_version, config_folder) = small_files;
        let (adapters, adapter_versions): (Vec<_>, Vec<_>) = adapters.into_iter().unzip();
        let versions: Option<Vec<_>> = adapter_versions.into_iter().chain([self.checkpoint.fingerprint()]).collect();

        let wants_projector = engine.driver().wants_projector(launch);
        let projector = if wants_projector { self.checkpoint.projector(&quietly()).await? } else { None };
        let weight_bytes = self.weights() + projector.as_ref().map_or(0, |(_, size)| *size);
        let model = Model {
            projector: projector.map(|(name, _)| name),
            install: self.install.clone(),
            display_source: crate::secrets::hide_in_urls(&self.source.uri),
            source: if self.is_copied() { self.copies.as_source(&self.source) } else { self.source.clone() },
            folder: if self.is_copied() && launch.config_source.is_none() {
                self.copies.whole_folder().into()
            } else {
                config_folder.clone()
            },
            first_file: first_file(&self.checkpoint),
            shape: shape::read_shape(&self.checkpoint, &config_folder, engine, launch, weight_bytes),
            config_folder,
            adapters,
            fingerprint: versions
                .map(|versions| short_digest(&format!("{versions:?} {config_version} {:?}", self.install))),
        };
        engine.check(launch, &model)?;
        Ok(model)
    }
}

/// Puts a LoRA adapter on the local disk. Also returns the version of its files, if their source gives one.
async fn fetch_adapter(name: &str, source: &Source, engine: Engine, cache: &Path) -> Result<(Adapter, Option<String>)> {
    let fetch = async {
        let weights = Weights::open(source, Some(engine), None).await?;
        weights.check_format(engine)?;
        let Weights { checkpoint, source } = weights;
        let copies = Copies::new(cache, &source, &checkpoint);
        let folder = match checkpoint.local_folder() {
            Some(folder) => checkpoint.verify_files(&quietly()).await.map(|()| folder)?,
            None => copies.whole(&checkpoint).await.map(|_| copies.whole_folder().into())?,
        };
        let rank = shape::read_json(&folder.join("adapter_config.json"))["r"].as_u64();
        Ok((Adapter { name: name.into(), file: first_file(&checkpoint), folder, rank }, checkpoint.fingerprint()))
    };
    fetch.await.map_err(|mut failure: Failure| {
        failure.message = format!("the adapter `{name}`: {}", failure.message);
        failure
    })
}
