//! The Hub's HTTP interface.

use std::path::PathBuf;

use async_trait::async_trait;
use reqwest::header::HeaderMap;
use reqwest::{Method, Response};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;
use url::Url;

use super::settings;
use crate::base::env;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::runtime::blocking;
use crate::base::text::shown;
use crate::store::net::{self, Client, Redirects, Service};
use crate::store::source::{HubSource, clean_path};
use crate::store::{self, Listing, Object, StorageOptions, Version};

const HIDDEN: &str = "the Hub has no model";
const LOG_IN: &str = "set HF_TOKEN or run `hf auth login`";

pub(super) struct Api {
    source: HubSource,
    endpoint: Url,
    redirects: Redirects,
    has_token: bool,
    cache: PathBuf,
    /// A refusal is kept too, so that each file that is looked for does not ask again.
    commit: OnceCell<Result<String>>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    #[serde(default)]
    oid: String,
}

impl Api {
    pub(super) fn new(source: &HubSource, options: &StorageOptions) -> Result<Self> {
        let endpoint = env::HF_ENDPOINT.text();
        let anonymous = options.switch("anonymous")?;
        let token = options.text("token").or_else(settings::token).filter(|_| !anonymous);
        let client = Client::new(options.text("ca_bundle").map(Into::into))?;
        Ok(Self {
            source: source.clone(),
            endpoint: net::endpoint(env::HF_ENDPOINT.0, endpoint.as_deref().unwrap_or("https://huggingface.co"))?,
            has_token: token.is_some(),
            redirects: Redirects::new(client, token.as_deref().map(net::bearer).transpose()?),
            cache: settings::repo_cache(&source.repo),
            commit: OnceCell::new(),
        })
    }

    fn revision(&self) -> &str {
        self.source.revision.as_deref().unwrap_or("main")
    }

    /// The commit that the revision named when first asked. Everything is read from it.
    pub(super) async fn commit(&self) -> Result<&str> {
        let ask = || async {
            if settings::is_commit(self.revision()) {
                return Ok(self.revision().to_owned());
            }
            let mut url = net::below(&self.endpoint, &format!("api/models/{}/revision", self.source.repo));
            url.set_path(&format!("{}/{}", url.path(), net::encode(self.revision())));
            url.set_query(Some("expand=sha"));
            let mut response = self.call(Method::GET, &url, "", HeaderMap::new()).await?;
            let Revision { sha } = json(&mut response).await?;
            if settings::is_commit(&sha) { Ok(sha) } else { Err(not_the_hub(&response, "it names no commit")) }
        };
        let settle = || async {
            match ask().await {
                Err(error) if error.fault().is_some() => Err(error),
                outcome => Ok(outcome),
            }
        };
        self.commit.get_or_try_init(settle).await?.as_deref().map_err(Error::clone)
    }

    async fn call(&self, method: Method, url: &Url, path: &str, headers: HeaderMap) -> Result<Response> {
        let response = self.redirects.send(method, url, headers).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let error = self.explain(&response, path);
        let maybe_a_path = self.source.bare && error.code() == ErrorCode::NotFound && path.is_empty();
        Err(if maybe_a_path {
            error.map_message(|said| format!("{said}, and no local path has that name"))
        } else {
            error
        })
    }

    fn explain(&self, response: &Response, path: &str) -> Error {
        let repo = &self.source.repo;
        let page = net::public(&net::below(&self.endpoint, &self.source.repo));
        let from_hub = response.url().origin() == self.endpoint.origin();
        let said = net::header(response, "x-error-message").filter(|_| from_hub);
        let bad_token = said.is_some_and(|said| said.starts_with("Invalid credentials") || said.contains("expired"));
        let code = net::header(response, "x-error-code");
        match code {
            Some("GatedRepo") => Error::new(
                ErrorCode::AccessDenied,
                format!(
                    "{repo} is gated, and {}",
                    if self.has_token { "this token has no access" } else { "no token was given" }
                ),
                format!("ask for access at {page}, then {LOG_IN} with a token that may read gated repositories"),
            ),
            Some("RevisionNotFound") => Error::new(
                ErrorCode::NotFound,
                format!("{repo} has no revision `{}`", shown(self.revision())),
                format!("its branches and tags are at {page}"),
            ),
            Some("EgressLimitReached") => Error::new(
                ErrorCode::AccessDenied,
                format!(
                    "the Hub refuses {}: its download limit is reached ({})",
                    self.url(path),
                    shown(said.unwrap_or(""))
                ),
                "wait until the limit is reset, or raise it in the account's settings",
            ),
            _ if !from_hub && self.has_token && response.status() == 401 => {
                let hint = "HF_ENDPOINT redirects to another host, which is sent no token; set it to that host";
                net::refusal(response, &self.url(path), None, hint)
            }
            _ if !from_hub => {
                let cdn = response.url().origin().ascii_serialization();
                let hint = format!("the Hub keeps this file at {cdn}; allow that in any firewall or proxy");
                net::refusal(response, &self.url(path), None, &hint)
            }
            _ if response.status() == 429 && !self.has_token => net::refusal(response, &self.url(path), None, "")
                .with_hint(format!("{LOG_IN}, since strangers share one limit for each address; or raise `timeout`")),
            _ if said == Some("Access to this resource is disabled.") => Error::new(
                ErrorCode::AccessDenied,
                format!("{repo} has been disabled on the Hub"),
                format!("{page} may say why"),
            ),
            // To a stranger, the Hub answers 401 alike for a private repository and an absent one.
            _ if code == Some("RepoNotFound") || (response.status() == 401 && !bad_token) => Error::new(
                ErrorCode::NotFound,
                format!("{HIDDEN} {repo}, or it is private"),
                format!("check its spelling; for a private model, {LOG_IN}"),
            ),
            _ => net::refusal(
                response,
                &self.url(path),
                said,
                &format!("{LOG_IN} with a valid token that may read {repo}"),
            ),
        }
    }
}

#[async_trait]
impl Service for Api {
    fn url(&self, path: &str) -> String {
        let at = self.source.revision.as_ref().map(|revision| format!("@{revision}")).unwrap_or_default();
        shown(&store::join(&format!("hf://{}{at}", self.source.repo), path))
    }

    fn address(&self, path: &str) -> Option<String> {
        Some(net::below(&self.endpoint, &store::join(&self.source.repo, path)).into())
    }

    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>> {
        let commit = self.commit().await?;
        let mut url =
            net::below(&self.endpoint, &store::join(&format!("api/models/{}/tree/{commit}", self.source.repo), folder));
        url.set_query(page);
        let mut response = self.call(Method::GET, &url, folder, HeaderMap::new()).await?;
        let mut listing = Listing { next_page: next_page(&response), ..Listing::default() };
        let mut nodes: Vec<TreeEntry> = json(&mut response).await?;
        nodes.retain(|TreeEntry { path, .. }| {
            store::split(path).0 == folder && !path.starts_with('/') && clean_path(path).is_ok()
        });
        let cache = self.cache.clone();
        let commit = commit.to_owned();
        blocking(move || {
            for TreeEntry { r#type, path, size, oid, lfs } in nodes {
                if r#type == "directory" {
                    listing.folders.push(path);
                    continue;
                }
                let hash = lfs.map_or(oid, |lfs| lfs.oid);
                let cached = settings::cached_file(&cache, &commit, &path, &hash, size);
                listing.files.push(Object { path, size, version: cached.unwrap_or_else(|| version(&commit, &hash)) });
            }
            Ok(Some(listing))
        })
        .await
    }

    async fn send(&self, method: Method, path: &str, object: Option<&Object>, headers: HeaderMap) -> Result<Response> {
        let commit = match object.and_then(pin) {
            Some((commit, _)) => commit,
            None => self.commit().await?,
        };
        let url = net::below(&self.endpoint, &format!("{}/resolve/{commit}/{path}", self.source.repo));
        let response = self.call(method, &url, path, headers).await?;
        // A mirror that keeps only the latest commit may answer with that one.
        match net::first_header(&response, "x-repo-commit") {
            Some(served) if settings::is_commit(served) && served != commit => Err(Error::changed(self.url(path))),
            _ => Ok(response),
        }
    }
}

pub(super) fn version(commit: &str, hash: &str) -> Version {
    Version::Commit(store::CommitVersion { commit: commit.into(), listed_hash: hash.into() })
}

/// The commit that a remote file was listed at, and the hash of its content if the Hub gave one.
pub(super) fn pin(object: &Object) -> Option<(&str, Option<&str>)> {
    let Version::Commit(version) = &object.version else { return None };
    Some((&version.commit, Some(version.listed_hash.as_str()).filter(|hash| settings::is_hash(hash))))
}

/// Whether the Hub would not say that the repository exists.
pub(crate) fn is_hidden(error: &Error) -> bool {
    error.code() == ErrorCode::NotFound && error.message().starts_with(HIDDEN)
}

/// The query of the `Link` to the next page. Its host is dropped: a mirror may name the Hub's, and the token must stay.
fn next_page(response: &Response) -> Option<String> {
    let mut links = net::header(response, "link")?.split('<').filter_map(|link| link.split_once('>'));
    let (target, _) = links.find(|(_, about)| about.contains("rel=\"next\"") || about.contains("rel=next"))?;
    response.url().join(target).ok()?.query().map(String::from)
}

async fn json<T: DeserializeOwned>(response: &mut Response) -> Result<T> {
    serde_json::from_slice(&net::body(response).await?).map_err(|error| not_the_hub(response, &error.to_string()))
}

fn not_the_hub(response: &Response, why: &str) -> Error {
    let message = format!("{} did not answer as the Hub does: {}", net::public(response.url()), shown(why));
    Error::new(ErrorCode::Io, message, "check HF_ENDPOINT and any proxy")
}
