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

/// The start of the message for a repository that is absent or private. [`is_absent_or_private`] recognises the error by it.
const HIDDEN_PREFIX: &str = "the Hub has no model";
const LOG_IN_HINT: &str = "set HF_TOKEN or run `hf auth login`";

/// Lists and downloads the files of one repository on the Hub.
pub(super) struct Api {
    source: HubSource,
    endpoint: Url,
    redirects: Redirects,
    has_token: bool,
    /// The repository's folder in the user's Hub cache.
    cache: PathBuf,
    /// The revision's commit. A permanent error is cached too, so that each lookup of a file does not ask again.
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

    /// Resolves the revision to a commit, once. Every file is read from that commit.
    pub(super) async fn commit(&self) -> Result<&str> {
        let resolve = || async {
            if settings::is_commit(self.revision()) {
                return Ok(self.revision().to_owned());
            }
            let mut url = net::append_path(&self.endpoint, &format!("api/models/{}/revision", self.source.repo));
            url.set_path(&format!("{}/{}", url.path(), net::encode(self.revision())));
            url.set_query(Some("expand=sha"));
            let mut response = self.call(Method::GET, &url, "", HeaderMap::new()).await?;
            let Revision { sha } = json(&mut response).await?;
            if settings::is_commit(&sha) { Ok(sha) } else { Err(not_the_hub(&response, "it names no commit")) }
        };
        // A transient error is the outer one, which leaves the cell empty for a retry.
        let resolve_unless_transient = || async {
            match resolve().await {
                Err(error) if error.fault().is_some() => Err(error),
                outcome => Ok(outcome),
            }
        };
        self.commit.get_or_try_init(resolve_unless_transient).await?.as_deref().map_err(Error::clone)
    }

    /// The commit, once the revision has been resolved.
    pub(super) fn resolved_commit(&self) -> Option<String> {
        self.commit.get()?.as_ref().ok().cloned()
    }

    /// Sends a request, and turns an unsuccessful reply into an error that names `path`.
    async fn call(&self, method: Method, url: &Url, path: &str, headers: HeaderMap) -> Result<Response> {
        let response = self.redirects.send(method, url, headers).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let error = self.explain(&response, path);
        let maybe_a_path = self.source.bare && error.code() == ErrorCode::NotFound && path.is_empty();
        Err(if maybe_a_path {
            error.map_message(|message| format!("{message}, and no local path has that name"))
        } else {
            error
        })
    }

    /// The error for an unsuccessful reply from the Hub, or from a host that it redirected to.
    fn explain(&self, response: &Response, path: &str) -> Error {
        let repo = &self.source.repo;
        let page = net::redacted(&net::append_path(&self.endpoint, &self.source.repo));
        let from_hub = response.url().origin() == self.endpoint.origin();
        let server_message = net::header(response, "x-error-message").filter(|_| from_hub);
        let bad_token =
            server_message.is_some_and(|text| text.starts_with("Invalid credentials") || text.contains("expired"));
        let code = net::header(response, "x-error-code");
        match code {
            Some("GatedRepo") => Error::new(
                ErrorCode::AccessDenied,
                format!(
                    "{repo} is gated, and {}",
                    if self.has_token { "this token has no access" } else { "no token was given" }
                ),
                format!("ask for access at {page}, then {LOG_IN_HINT} with a token that may read gated repositories"),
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
                    shown(server_message.unwrap_or(""))
                ),
                "wait until the limit is reset, or raise it in the account's settings",
            ),
            _ if !from_hub && self.has_token && response.status() == 401 => {
                let hint = "HF_ENDPOINT redirects to another host, which is sent no token; set it to that host";
                net::status_error(response, &self.url(path), None, hint)
            }
            _ if !from_hub => {
                let cdn = response.url().origin().ascii_serialization();
                let hint = format!("the Hub keeps this file at {cdn}; allow that in any firewall or proxy");
                net::status_error(response, &self.url(path), None, &hint)
            }
            _ if response.status() == 429 && !self.has_token => net::status_error(response, &self.url(path), None, "")
                .with_hint(format!(
                    "{LOG_IN_HINT}, since strangers share one limit for each address; or raise `timeout`"
                )),
            _ if server_message == Some("Access to this resource is disabled.") => Error::new(
                ErrorCode::AccessDenied,
                format!("{repo} has been disabled on the Hub"),
                format!("{page} may say why"),
            ),
            // To an anonymous caller, the Hub answers 401 both for a private repository and for an absent one.
            _ if code == Some("RepoNotFound") || (response.status() == 401 && !bad_token) => Error::new(
                ErrorCode::NotFound,
                format!("{HIDDEN_PREFIX} {repo}, or it is private"),
                format!("check its spelling; for a private model, {LOG_IN_HINT}"),
            ),
            _ => net::status_error(
                response,
                &self.url(path),
                server_message,
                &format!("{LOG_IN_HINT} with a valid token that may read {repo}"),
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
        Some(net::append_path(&self.endpoint, &store::join(&self.source.repo, path)).into())
    }

    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>> {
        let commit = self.commit().await?;
        let tree = format!("api/models/{}/tree/{commit}", self.source.repo);
        let mut url = net::append_path(&self.endpoint, &store::join(&tree, folder));
        url.set_query(page);
        let mut response = self.call(Method::GET, &url, folder, HeaderMap::new()).await?;
        let mut listing = Listing { next_page: next_page(&response), ..Listing::default() };
        let mut entries: Vec<TreeEntry> = json(&mut response).await?;
        entries.retain(|TreeEntry { path, .. }| {
            store::split(path).0 == folder && !path.starts_with('/') && clean_path(path).is_ok()
        });
        let cache = self.cache.clone();
        let commit = commit.to_owned();
        blocking(move || {
            for TreeEntry { r#type, path, size, oid, lfs } in entries {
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
        let commit = match object.and_then(commit_and_hash) {
            Some((commit, _)) => commit,
            None => self.commit().await?,
        };
        let url = net::append_path(&self.endpoint, &format!("{}/resolve/{commit}/{path}", self.source.repo));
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
pub(super) fn commit_and_hash(object: &Object) -> Option<(&str, Option<&str>)> {
    let Version::Commit(version) = &object.version else { return None };
    Some((&version.commit, Some(version.listed_hash.as_str()).filter(|hash| settings::is_hash(hash))))
}

/// Whether `error` says that the repository is absent or private, which the Hub does not tell apart.
pub(crate) fn is_absent_or_private(error: &Error) -> bool {
    error.code() == ErrorCode::NotFound && error.message().starts_with(HIDDEN_PREFIX)
}

/// The query of the `Link` to the next page.
///
/// The link's host is ignored, since a mirror may name the Hub's, and the token must not be sent to another host.
fn next_page(response: &Response) -> Option<String> {
    let mut links = net::header(response, "link")?.split('<').filter_map(|link| link.split_once('>'));
    let (target, _) =
        links.find(|(_, parameters)| parameters.contains("rel=\"next\"") || parameters.contains("rel=next"))?;
    response.url().join(target).ok()?.query().map(String::from)
}

async fn json<T: DeserializeOwned>(response: &mut Response) -> Result<T> {
    serde_json::from_slice(&net::read_body(response).await?).map_err(|error| not_the_hub(response, &error.to_string()))
}

fn not_the_hub(response: &Response, why: &str) -> Error {
    let message = format!("{} did not answer as the Hub does: {}", net::redacted(response.url()), shown(why));
    Error::new(ErrorCode::Io, message, "check HF_ENDPOINT and any proxy")
}
