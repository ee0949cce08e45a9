//! A store that passes every request on, and keeps the answers for a manifest.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use super::{Answer, ListedFile, Manifest, Page};
use crate::base::error::{ErrorCode, Result};
use crate::base::memory::lock;
use crate::store::oci::Registry;
use crate::store::{Feed, FileIdentity, Listing, Medium, Object, Store};

/// Keeps the first answer to each question, which is the one that the files were chosen by.
pub(crate) struct Recorder {
    store: Arc<dyn Store>,
    manifest: Mutex<Manifest>,
}

impl Recorder {
    /// `store` must be remote.
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        Self { store, manifest: Mutex::default() }
    }
}

fn answer<T, U>(outcome: &Result<Option<T>>, convert: impl FnOnce(&T) -> Option<U>) -> Option<Answer<U>> {
    match outcome {
        Ok(Some(found)) => convert(found).map(Answer::Found),
        Ok(None) => Some(Answer::Nothing),
        Err(error) if error.code() == ErrorCode::NotFound => Some(Answer::NotFound),
        Err(error) if error.code() == ErrorCode::AccessDenied => Some(Answer::Denied),
        Err(_) => None,
    }
}

#[async_trait]
impl Store for Recorder {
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
        let outcome = self.store.list(folder, page).await;
        if let Some(answer) = answer(&outcome, |listing| Some(Page::of(listing))) {
            let mut manifest = lock(&self.manifest);
            manifest.listings.entry(folder.into()).or_default().entry(page.unwrap_or("").into()).or_insert(answer);
        }
        outcome
    }

    async fn stat(&self, path: &str) -> Result<Option<Object>> {
        let outcome = self.store.stat(path).await;
        if let Some(answer) = answer(&outcome, ListedFile::of) {
            lock(&self.manifest).lookups.entry(path.into()).or_insert(answer);
        }
        outcome
    }

    async fn read(&self, object: &Arc<Object>, feed: Arc<Feed>) -> Result<()> {
        self.store.read(object, feed).await
    }

    async fn medium(&self, object: &Arc<Object>, range: Range<u64>) -> Medium {
        self.store.medium(object, range).await
    }

    fn identity(&self, object: &Object) -> Option<FileIdentity> {
        let identity = self.store.identity(object)?;
        if let Some(key) = ListedFile::of(object).and_then(|file| file.key()) {
            lock(&self.manifest).identities.entry(key).or_insert_with(|| identity.clone());
        }
        Some(identity)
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
        self.store.commit()
    }

    fn manifest(&self) -> Option<Manifest> {
        Some(Manifest { commit: self.commit(), ..lock(&self.manifest).clone() })
    }
}
