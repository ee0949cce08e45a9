//! A shared cache by itself, apart from any load.

use std::sync::Arc;

use crate::base::error::Result;
use crate::base::runtime::Threads;
use crate::fetch::cache::{Prune, Removed};
use crate::fetch::transfer::shared::{SharedClient, SharedLocation, SharedUsage};
use crate::request::options::OpenOptions;

/// A client of the cache that machines share. No part of the stable interface.
///
/// Its futures run on any executor, and dropping one stops the work. It has threads of its own, so a forked child must
/// open another. A request fails once it has made no progress for the options' `timeout`.
pub struct SharedCache {
    client: Arc<SharedClient>,
    threads: Arc<Threads>,
}

impl SharedCache {
    /// Opens the one that the options or the environment name, if any. It makes no request.
    pub async fn open(options: &OpenOptions) -> Result<Option<Self>> {
        let Some(location) = SharedLocation::of(options)? else { return Ok(None) };
        let tuning = options.tuning()?;
        let threads = Threads::start(tuning.cores.min(4), || {})?;
        let folder = threads.spawn(async move { location.connect().await }).await??;
        Ok(Some(Self { client: Arc::new(SharedClient::new(&folder, tuning)), threads }))
    }

    /// Fails unless `text` could name a shared cache.
    pub fn check_location(text: &str) -> Result<()> {
        SharedLocation::parse(text).map(drop)
    }

    /// Its name for messages, which holds no secret.
    pub fn url(&self) -> String {
        self.client.url("")
    }

    /// What it holds.
    pub async fn usage(&self) -> Result<SharedUsage> {
        let client = Arc::clone(&self.client);
        self.threads.spawn(async move { client.usage().await }).await?
    }

    /// Returns what it has removed, and what is left. `limit` is that of [`Prune::ToLimit`].
    ///
    /// It fails if it is asked for a model that is not there.
    pub async fn prune(&self, what: Prune, limit: u64) -> Result<(Removed, SharedUsage)> {
        let client = Arc::clone(&self.client);
        self.threads.spawn(async move { client.prune(&what, limit).await }).await?
    }

    /// See [`SharedClient::examine`].
    pub(crate) async fn examine(&self) -> Result<Result<bool>> {
        let client = Arc::clone(&self.client);
        self.threads.spawn(async move { client.examine().await }).await?
    }

    /// Whether a unit has been published under `key`, which may be any text. Only its digest is stored.
    pub async fn has_unit(&self, key: &str) -> Result<bool> {
        let (client, key) = (Arc::clone(&self.client), key.to_owned());
        self.threads.spawn(async move { client.has_unit(&key).await }).await?
    }

    /// The unit's bytes, once they have matched their checksum. A damaged one is removed, and gives `corrupt`.
    pub async fn get_unit(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let (client, key) = (Arc::clone(&self.client), key.to_owned());
        self.threads.spawn(async move { client.get_unit(&key).await }).await?
    }

    /// Removes a unit that has proved useless, if it is there, so that another can be published under its key.
    pub async fn remove_unit(&self, key: &str) -> Result<()> {
        let (client, key) = (Arc::clone(&self.client), key.to_owned());
        self.threads.spawn(async move { client.remove_unit(&key).await }).await?
    }

    /// Publishes a unit of at most 2 GiB, and returns false if the key has one already, which then stays as it is.
    ///
    /// `cache list --files` shows the `description`, so that must hold no secret.
    pub async fn put_unit(&self, key: &str, description: &str, bytes: Vec<u8>) -> Result<bool> {
        let (client, key, description) = (Arc::clone(&self.client), key.to_owned(), description.to_owned());
        self.threads.spawn(async move { client.put_unit(&key, &description, bytes).await }).await?
    }
}
