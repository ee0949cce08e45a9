//! A store that answers from a manifest.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;

use super::{Answer, ListedFile, Manifest, Page};
use crate::base::error::{Error, ErrorCode, Result};
use crate::store::oci::Registry;
use crate::store::{self, Feed, FileIdentity, Listing, Medium, Object, Store};

/// Lists the files as the manifest has them, and gives them the identities under which the cache holds their bytes.
pub(crate) struct Replay {
    store: Arc<dyn Store>,
    manifest: Arc<Manifest>,
    /// Whether `store` is never asked. Otherwise it supplies what the manifest and the cache lack, and a file that it
    /// has replaced since fails with `changed`.
    offline: bool,
}

impl Replay {
    /// `store` must be the remote one that the manifest was recorded from.
    pub(crate) fn new(store: Arc<dyn Store>, manifest: Arc<Manifest>, offline: bool) -> Self {
        if let Some((registry, digest)) = store.registry().zip(manifest.commit.as_ref()) {
            registry.pin(digest);
        }
        Self { store, manifest, offline }
    }

    /// The real store, in order to ask it about `path`.
    fn online(&self, path: &str) -> Result<&dyn Store> {
        if !self.offline {
            return Ok(&*self.store);
        }
        let message = format!("{} is not whole in the cache, and its store is offline", self.url(path));
        let hint = "run `weightlift cache fill` on the model when its store can be reached, with HF_HUB_OFFLINE unset";
        Err(Error::new(ErrorCode::Unavailable, message, hint))
    }

    fn outcome<T, U>(&self, path: &str, answer: &Answer<T>, convert: impl FnOnce(&T) -> U) -> Result<Option<U>> {
        let (code, what) = match answer {
            Answer::Found(found) => return Ok(Some(convert(found))),
            Answer::Nothing => return Ok(None),
            Answer::NotFound => (ErrorCode::NotFound, "did not exist"),
            Answer::Denied => (ErrorCode::AccessDenied, "was denied"),
        };
        let message = format!("{} {what} when this version was first opened", self.url(path));
        Err(Error::new(code, message, "mend that at the source, and open it again"))
    }

    /// Looks for a file in its folder's listing. The outer `None` means that the manifest lacks a part of that.
    fn find_in_listing(&self, path: &str) -> Option<Option<&ListedFile>> {
        let pages = self.manifest.listings.get(store::split(path).0)?;
        let mut token = "";
        // The bound ends a listing that goes round in a circle.
        for _ in 0..pages.len() {
            let Answer::Found(page) = pages.get(token)? else { return None };
            match (page.files.iter().find(|file| file.path == path), &page.next_page) {
                (None, Some(next)) => token = next,
                (found, _) => return Some(found),
            }
        }
        None
    }
}

#[async_trait]
impl Store for Replay {
    fn url(&self, path: &str) -> String {
        self.store.url(path)
    }

    fn is_web_server(&self) -> bool {
        self.store.is_web_server()
    }

    fn registry(&self) -> Option<&Registry> {
        self.store.registry()
    }

    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>> {
        match self.manifest.listings.get(folder).and_then(|pages| pages.get(page.unwrap_or(""))) {
            Some(answer) => self.outcome(folder, answer, Page::listing),
            None if self.is_web_server() => Ok(None),
            None => self.online(folder)?.list(folder, page).await,
        }
    }

    async fn stat(&self, path: &str) -> Result<Option<Object>> {
        if let Some(answer) = self.manifest.lookups.get(path) {
            return self.outcome(path, answer, ListedFile::object);
        }
        match self.find_in_listing(path) {
            Some(found) => Ok(found.map(ListedFile::object)),
            None => self.online(path)?.stat(path).await,
        }
    }

    async fn read(&self, object: &Arc<Object>, feed: Arc<Feed>) -> Result<()> {
        if object.is_file() {
            return self.store.read(object, feed).await;
        }
        self.online(&object.path)?.read(object, feed).await?;
        // A web server's link may lead to another file by now, whose ETag happens to be the same.
        match self.manifest.identity(object) {
            Some(recorded) if self.store.identity(object).as_ref() != Some(recorded) => {
                Err(Error::changed(self.url(&object.path)))
            }
            _ => Ok(()),
        }
    }

    async fn medium(&self, object: &Arc<Object>, range: Range<u64>) -> Medium {
        self.store.medium(object, range).await
    }

    fn identity(&self, object: &Object) -> Option<FileIdentity> {
        self.manifest.identity(object).cloned().or_else(|| self.store.identity(object))
    }

    async fn sha256(&self, object: &Object) -> Option<String> {
        self.store.sha256(object).await
    }

    fn address(&self, path: &str) -> Option<String> {
        self.store.address(path)
    }

    fn site(&self) -> Option<String> {
        self.store.site()
    }

    fn commit(&self) -> Option<String> {
        self.manifest.commit.clone()
    }

    fn manifest(&self) -> Option<Manifest> {
        Some(Manifest::clone(&self.manifest))
    }
}
