//! Other ways to learn a commit and its files, for the mirrors that serve only a part of the Hub's API.
//!
//! They are tried only when the usual route is refused. Files are still read from one commit, at a known size.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;

use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::header::HeaderMap;
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use tokio::sync::OnceCell;
use url::Url;

use super::{Api, DIRECTORY, Lfs, TreeEntry, check_commit, json, not_the_hub};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::memory::lock;
use crate::store::hub::settings::is_commit;
use crate::store::net::{self, Service};
use crate::store::{self, Object};

const LOOKUPS_AT_ONCE: usize = 16;

/// What has been learnt from a mirror, so that a retry or another folder does not ask again.
#[derive(Default)]
pub(super) struct MirrorState {
    /// All the commit's files, or `None` if the mirror does not tell them.
    siblings: OnceCell<Option<Vec<Sibling>>>,
    /// By path, the size and the hash of a file, or `None` if it is absent.
    described: Mutex<HashMap<String, Option<(u64, String)>>>,
}

/// The description of a model at one commit.
#[derive(Deserialize)]
struct ModelInfo {
    sha: Option<String>,
    siblings: Option<Vec<Sibling>>,
}

/// A file in a model's description. Only `?blobs=true` gives more than its name.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Sibling {
    rfilename: String,
    size: Option<u64>,
    blob_id: Option<String>,
    lfs: Option<Lfs>,
}

impl Api {
    /// The URLs at which the plainest clients ask for the revision's description.
    fn plain_info_urls(&self) -> Vec<Url> {
        let latest = net::append_path(&self.endpoint, &format!("api/models/{}", self.source.repo));
        [self.info_url(self.revision(), None)]
            .into_iter()
            .chain((self.revision() == "main").then_some(latest))
            .collect()
    }

    async fn info(&self, url: &Url) -> Result<Option<ModelInfo>> {
        let Some(mut response) = self.ask(url, "").await? else { return Ok(None) };
        json(&mut response).await.map(Some)
    }

    /// Resolves the revision by the model's description, or else by the header that comes with any of its files.
    pub(super) async fn commit_from_mirror(&self) -> Result<String> {
        for url in self.plain_info_urls() {
            if let Some(commit) = self.info(&url).await?.and_then(|info| info.sha).filter(|sha| is_commit(sha)) {
                return Ok(commit);
            }
        }
        // The Hub sends that header for an absent file too.
        let url = self.file_url(self.revision(), "config.json");
        let response = self.redirects.send(Method::HEAD, &url, HeaderMap::new()).await?;
        let endpoint = net::redacted(&self.endpoint);
        let what = self.url("");
        match net::first_header(&response, "x-repo-commit").filter(|commit| is_commit(commit)) {
            Some(commit) => Ok(commit.into()),
            None if response.status().is_success() => Err(Error::new(
                ErrorCode::Unsupported,
                format!("{endpoint} serves {what} but does not say at which commit, so two versions could be mixed"),
                "give a commit's whole hash as the revision",
            )),
            None if response.status() == StatusCode::NOT_FOUND && net::header(&response, "x-error-code").is_none() => {
                Err(Error::new(
                    ErrorCode::NotFound,
                    format!("{endpoint} answers HTTP 404 to every request for {what}, and gives no reason"),
                    "check that HF_ENDPOINT is the root of the mirror's Hub API, and that the mirror has this model",
                ))
            }
            None => Err(self.explain(&response, "")),
        }
    }

    async fn siblings(&self, commit: &str) -> Result<Option<Vec<Sibling>>> {
        let mut urls = vec![self.info_url(commit, Some("blobs=true")), self.info_url(commit, None)];
        urls.extend(self.plain_info_urls());
        urls.dedup();
        for url in urls {
            // A branch may have moved since it was resolved.
            let info = self.info(&url).await?.filter(|info| info.sha.as_deref() == Some(commit));
            if let Some(siblings) = info.and_then(|info| info.siblings).filter(|siblings| !siblings.is_empty()) {
                return Ok(Some(siblings));
            }
        }
        Ok(None)
    }

    /// The entries of a folder whose `/tree` was refused, or `None` if the mirror lists nothing.
    ///
    /// The result may hold files of other folders too.
    pub(super) async fn entries_from_mirror(
        &self,
        commit: &str,
        folder: &str,
        page: Option<&str>,
    ) -> Result<Option<Vec<TreeEntry>>> {
        if page.is_some() {
            let message = format!("the mirror gives only the first page of the listing of {}", self.url(folder));
            return Err(Error::new(ErrorCode::Io, message, "check that it passes the queries of URLs on to the Hub"));
        }
        let is_treeless = self.mirror.siblings.initialized();
        if !is_treeless && !folder.is_empty() && self.tree(commit, "", None).await?.is_some() {
            // It has the route, so what it lacks is the folder.
            return Ok(Some(Vec::new()));
        }
        let Some(siblings) = self.mirror.siblings.get_or_try_init(|| self.siblings(commit)).await? else {
            return Ok(None);
        };
        let prefix = store::folder_prefix(folder);
        let inner = siblings.iter().filter_map(|file| file.rfilename.strip_prefix(&prefix)?.split_once('/'));
        let folders: BTreeSet<_> = inner.map(|(name, _)| store::join(folder, name)).collect();
        let folders =
            folders.into_iter().map(|path| TreeEntry { r#type: DIRECTORY.into(), path, ..Default::default() });
        let files = siblings.iter().map(|file| TreeEntry {
            path: file.rfilename.clone(),
            size: file.size,
            oid: file.blob_id.clone().unwrap_or_default(),
            lfs: file.lfs.clone(),
            ..TreeEntry::default()
        });
        Ok(Some(folders.chain(files).collect()))
    }

    /// Asks for the size of each file that was listed without one. A file that turns out to be absent stays so.
    pub(super) async fn with_sizes(&self, commit: &str, entries: Vec<TreeEntry>) -> Result<Vec<TreeEntry>> {
        let lookups = entries.into_iter().map(|mut entry| async move {
            if entry.r#type != DIRECTORY
                && entry.size.is_none()
                && let Some((size, hash)) = self.describe(commit, &entry.path).await?
            {
                entry.size = Some(size);
                if !hash.is_empty() {
                    entry.oid = hash;
                }
            }
            Ok::<_, Error>(entry)
        });
        stream::iter(lookups.collect::<Vec<_>>()).buffered(LOOKUPS_AT_ONCE).try_collect().await
    }

    /// Looks a file up without a listing.
    pub(in crate::store::hub) async fn stat_unlisted(&self, path: &str) -> Result<Option<Object>> {
        let entry = TreeEntry { path: path.into(), ..TreeEntry::default() };
        Ok(self.listing_of(self.commit().await?, vec![entry]).await?.files.pop())
    }

    /// The size and the hash of a file, from the headers of its download. The hash is empty if they give none.
    async fn describe(&self, commit: &str, path: &str) -> Result<Option<(u64, String)>> {
        let known = lock(&self.mirror.described).get(path).cloned();
        if let Some(known) = known {
            return Ok(known);
        }
        let response = self.redirects.send(Method::HEAD, &self.file_url(commit, path), HeaderMap::new()).await?;
        check_commit(&response, commit, &self.url(path))?;
        let is_success = response.status().is_success();
        let length = net::header(&response, "content-length").filter(|_| is_success);
        let size = net::first_header(&response, "x-linked-size").or(length).and_then(|size| size.parse::<u64>().ok());
        // A plain ETag may look like a SHA-256 and be some other hash, as that of the Hub's CDN is.
        let hash = net::first_header(&response, "x-linked-etag").unwrap_or("").trim_matches('"');
        let found = match size {
            Some(size) => Some((size, hash.to_owned())),
            None if is_success => return Err(not_the_hub(&response, "it does not say how long the file is")),
            None if response.status() == StatusCode::NOT_FOUND => None,
            None => return Err(self.explain(&response, path)),
        };
        lock(&self.mirror.described).insert(path.into(), found.clone());
        Ok(found)
    }
}
