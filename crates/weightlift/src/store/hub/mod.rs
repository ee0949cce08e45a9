//! The Hugging Face Hub, with any files that the user's Hub cache already holds read from there.

mod api;
mod settings;

use std::ops::Range;
use std::sync::Arc;

use api::Api;
pub(crate) use api::is_absent_or_private;
use async_trait::async_trait;
pub(crate) use settings::{cached_snapshot, is_commit, is_offline, ref_written_at};

use super::local::Local;
use super::net::Remote;
use super::{Feed, FileIdentity, Listing, Medium, Object, StorageOptions, Store, Version};
use crate::base::digest::is_sha256;
use crate::base::error::{ErrorCode, Result};
use crate::store::source::HubSource;

pub(super) fn connect(source: &HubSource, options: &StorageOptions) -> Result<Arc<dyn Store>> {
    let cache = Local::new(settings::repo_cache(source));
    Ok(Arc::new(Hub { remote: Remote::new(Api::new(source, options)?), cache }))
}

/// A Hub repository, and its folder in the user's Hub cache.
struct Hub {
    remote: Remote<Api>,
    cache: Local,
}

impl Hub {
    /// The store that `object` is read from: the cache if the listing found a copy there, or else the Hub.
    fn store_for(&self, object: &Object) -> &dyn Store {
        if matches!(object.version, Version::File(_)) { &self.cache } else { &self.remote }
    }
}

#[async_trait]
impl Store for Hub {
    fn url(&self, path: &str) -> String {
        self.remote.url(path)
    }

    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>> {
        self.remote.list(folder, page).await
    }

    async fn stat(&self, path: &str) -> Result<Option<Object>> {
        // Resolve the commit first: a `not_found` here is about the repository, and must not be taken for an absent
        // file.
        self.remote.service.commit().await?;
        let (folder, _) = super::split(path);
        let mut paging = super::Paging::default();
        let mut page = None;
        loop {
            let listing = match self.list(folder, page.as_deref()).await {
                Err(error) if error.code() == ErrorCode::NotFound => return Ok(None),
                listing => listing?,
            };
            let Some(listing) = listing else { return self.remote.service.stat_unlisted(path).await };
            if let Some(position) = listing.files.iter().position(|file| file.path == path) {
                return Ok(listing.files.into_iter().nth(position));
            }
            page = paging.after(&listing, &self.url(folder))?;
            if page.is_none() {
                return Ok(None);
            }
        }
    }

    async fn read(&self, object: &Arc<Object>, feed: Arc<Feed>) -> Result<()> {
        self.store_for(object).read(object, feed).await
    }

    async fn medium(&self, object: &Arc<Object>, range: Range<u64>) -> Medium {
        self.store_for(object).medium(object, range).await
    }

    fn identity(&self, object: &Object) -> Option<FileIdentity> {
        match api::commit_and_hash(object)? {
            // Identified by its hash, a file keeps its identity across commits that do not change it.
            (_, Some(hash)) => Some(FileIdentity::new(&self.address("")?, object.size, hash.into())),
            (_, None) => self.remote.identity(object),
        }
    }

    fn address(&self, path: &str) -> Option<String> {
        self.remote.address(path)
    }

    fn commit(&self) -> Option<String> {
        self.remote.service.resolved_commit()
    }

    async fn sha256(&self, object: &Object) -> Option<String> {
        match api::commit_and_hash(object) {
            Some((_, hash)) => hash.filter(|hash| is_sha256(hash)).map(String::from),
            None => self.cache.sha256(object).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hub() -> Arc<dyn Store> {
        let source = HubSource { repo: "org/name".into(), ..HubSource::default() };
        connect(&source, &StorageOptions::new(&[("anonymous".into(), "true".into())].into()).unwrap()).unwrap()
    }

    fn file(version: Version) -> Object {
        Object { path: "model".into(), size: 1, version }
    }

    #[tokio::test]
    async fn a_file_is_known_by_its_hash_or_else_by_its_commit() {
        let hub = hub();
        let sha = "a".repeat(64);
        let git = "a".repeat(40);
        let masked = "*".repeat(64);
        let identity = |commit, hash| hub.identity(&file(api::version(commit, hash))).unwrap().digest();
        assert_eq!(identity("1", &sha), identity("2", &sha));
        assert_ne!(identity("1", &sha), identity("1", &git));
        assert_ne!(identity("1", &masked), identity("2", &masked));
        for (hash, vouched) in [(&sha, Some(&sha)), (&git, None), (&masked, None)] {
            assert_eq!(hub.sha256(&file(api::version("1", hash))).await.as_ref(), vouched);
        }
    }

    #[tokio::test]
    async fn a_cached_copy_that_is_no_link_has_the_listed_hash() {
        let cache = tempfile::tempdir().unwrap();
        let sha = "a".repeat(64);
        std::fs::create_dir_all(cache.path().join("snapshots/1")).unwrap();
        std::fs::write(cache.path().join("snapshots/1/model"), "x").unwrap();
        let copy = file(settings::cached_file(cache.path(), "1", "model", &sha, 1).unwrap());
        assert_eq!((hub().sha256(&copy).await, hub().identity(&copy).is_none()), (Some(sha), true));
    }
}
