//! Puts a model's LoRA adapters on the local disk. One that fails does not affect the others.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use weightlift::internal::short_digest;

use super::cache::{self, LeasedCache};
use super::open::Weights;
use super::{first_file, quietly, shape};
use crate::engines::{Adapter, Engine, Launch, Source};
use crate::failure::{Failure, Result};

/// Fetches adapters for one engine, and keeps them in the cache for as long as that runs.
pub(crate) struct AdapterFetcher {
    pub(super) engine: Engine,
    pub(super) cache: LeasedCache,
}

impl AdapterFetcher {
    /// Returns the adapters of `launch` that are on the disk now, and the failures of the others by name.
    pub(crate) async fn fetch_all(&self, launch: &Launch) -> (Vec<Adapter>, BTreeMap<String, Failure>) {
        let outcomes = join_all(launch.adapters.iter().map(|(name, source)| self.fetch(name, source))).await;
        let mut adapters = Vec::new();
        let mut errors = BTreeMap::new();
        for (name, outcome) in launch.adapters.keys().zip(outcomes) {
            match outcome {
                Ok(adapter) => adapters.push(adapter),
                Err(mut failure) => {
                    failure.message = format!("the adapter `{name}`: {}", failure.message);
                    errors.insert(name.clone(), failure);
                }
            }
        }
        (adapters, errors)
    }

    async fn fetch(&self, name: &str, source: &Source) -> Result<Adapter> {
        let weights = Weights::open(source, Some(self.engine), Some(&self.cache)).await?;
        weights.check_format(self.engine)?;
        let checkpoint = weights.checkpoint;
        let files = checkpoint.source_files();
        let folder = match files.local_folder() {
            Some(folder) => files.verify_files(&quietly()).await.map(|()| folder)?,
            None => {
                let folder = self.cache.whole_folder(&checkpoint).await?;
                cache::complete(&checkpoint, &folder, name).await?;
                folder.path.clone()
            }
        };
        let config = shape::read_json(&folder.join("adapter_config.json"));
        let fingerprint = short_digest(&format!("{:?} {} {config}", files.fingerprint(), files.name()));
        Ok(Adapter {
            name: name.into(),
            file: first_file(&checkpoint),
            folder,
            rank: config["r"].as_u64(),
            fingerprint,
        })
    }
}
