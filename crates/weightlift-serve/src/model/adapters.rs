//! Puts a model's LoRA adapters on the local disk. One that fails does not affect the others.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use weightlift::internal::short_digest;

use super::cache::{self, LeasedCache};
use super::open::Weights;
use super::versions::{Access, CachedVersion, SourceVersions};
use super::{first_file, shape};
use crate::engines::{Adapter, Engine, Launch, Source};
use crate::failure::{Failure, Result};
use crate::log;
use crate::support::lock;

/// Fetches adapters for one engine, and keeps them in the cache for as long as that runs.
#[derive(Clone)]
pub(crate) struct AdapterFetcher {
    engine: Engine,
    cache: LeasedCache,
    /// The model's name, for the log.
    model_name: String,
    /// By name, the adapters that have been fetched and not yet recorded as served.
    fetched: Arc<Mutex<BTreeMap<String, CachedVersion>>>,
}

impl AdapterFetcher {
    pub(super) fn new(engine: Engine, cache: LeasedCache, model_name: &str) -> Self {
        Self { engine, cache, model_name: model_name.into(), fetched: Arc::default() }
    }

    /// Returns the adapters of `launch` that are on the disk now, and the failures of the others by name.
    pub(crate) async fn fetch_all(&self, launch: &Launch) -> (Vec<Adapter>, BTreeMap<String, Failure>) {
        let mut warnings = Vec::new();
        let fetched = self.fetch_with_warnings(launch, &mut warnings).await;
        warnings.into_iter().for_each(|warning| log::warn(&self.model_name, warning));
        fetched
    }

    /// As `fetch_all`, but it adds to `warnings` what that would log.
    pub(super) async fn fetch_with_warnings(
        &self,
        launch: &Launch,
        warnings: &mut Vec<String>,
    ) -> (Vec<Adapter>, BTreeMap<String, Failure>) {
        let outcomes = join_all(launch.adapters.iter().map(|(name, source)| self.fetch(name, source))).await;
        let mut adapters = Vec::new();
        let mut errors = BTreeMap::new();
        for (name, outcome) in launch.adapters.keys().zip(outcomes) {
            match outcome {
                Ok((adapter, warning)) => {
                    adapters.push(adapter);
                    warnings.extend(warning);
                }
                Err(mut failure) => {
                    failure.message = format!("the adapter `{name}`: {}", failure.message);
                    errors.insert(name.clone(), failure);
                }
            }
        }
        (adapters, errors)
    }

    /// Records that the engine has taken those of the fetched adapters for which `is_served` holds.
    pub(crate) fn record_served(&self, is_served: impl Fn(&str) -> bool) {
        let fetched = std::mem::take(&mut *lock(&self.fetched));
        let served = fetched.into_iter().filter(|(name, _)| is_served(name));
        served.for_each(|(_, version)| version.record_served(&self.cache.lease));
    }

    /// Also returns the warning of an outage.
    async fn fetch(&self, name: &str, source: &Source) -> Result<(Adapter, Option<String>)> {
        let versions = SourceVersions::find(name, source, true, &self.cache).await?;
        versions.open_despite_outage(|access| self.fetch_by(name, source, access)).await
    }

    async fn fetch_by(&self, name: &str, source: &Source, access: Access) -> Result<(Adapter, Option<String>)> {
        let weights = Weights::open(source, Some(self.engine), Some(&self.cache), &access).await?;
        weights.check_format(self.engine, &access).await?;
        let checkpoint = weights.checkpoint;
        let files = checkpoint.source_files();
        let folder = match files.local_folder() {
            Some(folder) => files.verify_files(&source.load_options()).await.map(|()| folder)?,
            None => {
                let folder = checkpoint.prepare_folder(&self.cache.lease, &access.load_options(source)).await?;
                cache::complete(&checkpoint, &folder, &source.load_options(), name).await?;
                folder.path.clone()
            }
        };
        let config = shape::read_json(&folder.join("adapter_config.json"));
        let fingerprint = short_digest(&format!("{:?} {} {config}", files.fingerprint(), files.name()));
        lock(&self.fetched).extend(access.version_of(files).map(|version| (name.to_owned(), version)));
        let adapter = Adapter {
            name: name.into(),
            file: first_file(&checkpoint),
            folder,
            rank: config["r"].as_u64(),
            fingerprint,
        };
        Ok((adapter, access.outage_warning(&format!("the adapter `{name}`"))))
    }
}
