//! A model's files and its engine: all that is learnt, and can be found wrong, before a process starts.

mod copy;
mod open;
mod shape;
mod warm;

use std::path::Path;

use weightlift::internal::{short_digest, some_of};
use weightlift::{Checkpoint, ErrorCode, LoadOptions};

use crate::engines::{Adapter, Install, Model, Shape};
use crate::failure::{Failure, Result};
use crate::log;
use crate::spec::{Engine, Launch, Source};
use copy::Copies;
pub(crate) use copy::make_private;
pub(crate) use open::choose_engine;

/// How the weights reach the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    /// They are on this machine, and fit to be read where they are.
    InPlace,
    /// The same, once they have been compared with their hashes, which the engine would not do.
    HashedInPlace,
    /// Through the node cache, from which the engine reads each block as it arrives.
    Cache,
    Copy,
}

/// Weights whose headers are sound, with an engine that reads them.
pub(crate) struct Opened {
    checkpoint: Checkpoint,
    pub(crate) install: Install,
    source: Source,
    way: Way,
    copies: Copies,
}

fn quietly() -> LoadOptions {
    let mut options = LoadOptions::default();
    options.progress = Some(false);
    options
}

fn chosen(checkpoint: &Checkpoint) -> impl Iterator<Item = &weightlift::FileInfo> {
    checkpoint.files().iter().filter(|file| file.chosen)
}

fn first_file(checkpoint: &Checkpoint) -> String {
    chosen(checkpoint).next().map(|file| file.name.clone()).unwrap_or_default()
}

impl Opened {
    /// `likely` is the engine of the model's last start.
    pub(crate) async fn new(launch: &Launch, cache: &Path, likely: Option<Engine>) -> Result<Self> {
        launch.fault.clone().map_or(Ok(()), Err)?;
        make_private(cache)?;
        let (checkpoint, source, install) = open::open(launch, cache, likely).await?;
        let uses_loader = install.engine.uses_loader(launch);
        let way = match checkpoint.local_folder() {
            Some(_) if uses_loader => Way::InPlace,
            Some(folder) if open::is_found_unaided(&checkpoint, &source, &folder) => {
                if checkpoint.hashed_files(&quietly()).await?.is_empty() { Way::InPlace } else { Way::HashedInPlace }
            }
            None if uses_loader => Way::Cache,
            _ => Way::Copy,
        };
        Ok(Self { copies: Copies::new(cache, &source, &checkpoint), checkpoint, install, source, way })
    }

    pub(crate) fn weights(&self) -> u64 {
        chosen(&self.checkpoint).map(|file| file.size).sum()
    }

    /// Whether the engine must wait for the end of the fetch.
    pub(crate) fn is_awaited(&self) -> bool {
        matches!(self.way, Way::Copy | Way::HashedInPlace)
    }

    fn is_copied(&self) -> bool {
        self.way == Way::Copy
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.checkpoint.warnings().iter().map(ToString::to_string)
    }

    /// Fails if a copy of the weights is needed, and would not fit on the cache's disk.
    pub(crate) fn check_room(&self) -> Result<()> {
        if self.is_copied() { self.copies.check_room(self.weights()) } else { Ok(()) }
    }

    /// Brings the weights as near to the engine as they can come before it asks for them.
    pub(crate) async fn fetch(&self, name: &str) -> Result<()> {
        match self.way {
            Way::InPlace => {
                let folder = self.checkpoint.local_folder().unwrap_or_default();
                warm::warm(chosen(&self.checkpoint).map(|file| (folder.join(&file.name), file.size)).collect()).await;
                Ok(())
            }
            Way::HashedInPlace => Ok(self.checkpoint.verify_files(&quietly()).await?),
            Way::Copy => {
                let left_out = self.copies.whole(&self.checkpoint).await?;
                if !left_out.is_empty() {
                    log::info(name, format!("not copied from the source: {}", some_of(left_out)));
                }
                Ok(())
            }
            Way::Cache => match self.checkpoint.prefetch(&quietly()).await {
                // Without a cache the engine still reads from the source.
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

    /// Gets the small files and the adapters, and checks them against the engine.
    pub(crate) async fn describe(&self, launch: &Launch, cache: &Path) -> Result<Model> {
        let beside = async {
            let Some(source) = &launch.companions else { return self.copies.small(&self.checkpoint).await };
            let mut options = source.open_options();
            options.weightless = true;
            let checkpoint = Checkpoint::open_async(&source.uri, &options).await?;
            Copies::new(cache, source, &checkpoint).small(&checkpoint).await
        };
        let adapters = launch.adapters.iter().map(|(name, source)| adapter(name, source, self.install.engine, cache));
        let ((stamps, beside), adapters) = tokio::try_join!(beside, futures_util::future::try_join_all(adapters))?;
        let (adapters, versions): (Vec<_>, Vec<_>) = adapters.into_iter().unzip();
        let versions: Option<Vec<_>> = versions.into_iter().chain([self.checkpoint.fingerprint()]).collect();
        let wants_projector = self.install.engine.wants_projector(launch);
        let projector = if wants_projector { self.checkpoint.projector(&quietly()).await? } else { None };
        let weights = self.weights() + projector.as_ref().map_or(0, |(_, size)| *size);
        let model = Model {
            projector: projector.map(|(name, _)| name),
            install: self.install.clone(),
            shown: crate::secrets::hide_in_urls(&self.source.uri),
            source: match self.way {
                Way::Copy => self.copies.as_source(&self.source),
                Way::InPlace | Way::HashedInPlace | Way::Cache => self.source.clone(),
            },
            folder: if self.is_copied() && launch.companions.is_none() {
                self.copies.whole_folder().into()
            } else {
                beside.clone()
            },
            first_file: first_file(&self.checkpoint),
            shape: Shape::of(&self.checkpoint, &beside, launch, weights),
            beside,
            adapters,
            fingerprint: versions.map(|versions| short_digest(&format!("{versions:?} {stamps} {:?}", self.install))),
        };
        self.install.engine.check(launch, &model)?;
        Ok(model)
    }
}

/// Also returns the version of its files.
async fn adapter(name: &str, source: &Source, engine: Engine, cache: &Path) -> Result<(Adapter, Option<String>)> {
    let get = async {
        let (checkpoint, source, format) = open::find(source, Some(engine), None).await?;
        open::check_format(engine, format, &source)?;
        let copies = Copies::new(cache, &source, &checkpoint);
        let folder = match checkpoint.local_folder() {
            Some(folder) => checkpoint.verify_files(&quietly()).await.map(|()| folder)?,
            None => copies.whole(&checkpoint).await.map(|_| copies.whole_folder().into())?,
        };
        let rank = shape::read_json(&folder.join("adapter_config.json"))["r"].as_u64();
        Ok((Adapter { name: name.into(), file: first_file(&checkpoint), folder, rank }, checkpoint.fingerprint()))
    };
    get.await.map_err(|mut failure: Failure| {
        failure.message = format!("the adapter `{name}`: {}", failure.message);
        failure
    })
}
