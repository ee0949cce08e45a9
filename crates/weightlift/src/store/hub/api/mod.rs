//! The Hub's HTTP interface.

mod mirror;

use std::path::PathBuf;

use async_trait::async_trait;
use reqwest::header::HeaderMap;
use reqwest::{Method, Response};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;
use url::Url;

use self::mirror::MirrorState;
use super::settings;
use crate::base::env;
use crate::base::error::{Error, ErrorCode, Fault, Result};
use crate::base::runtime::blocking;
use crate::base::text::shown;
use crate::store::net::{self, Client, Redirects, Service};
use crate::store::source::{HubSource, clean_path};
use crate::store::{self, Listing, Object, StorageOptions, Version};

/// The start of the message for a repository that is absent or private. [`is_absent_or_private`] recognises the error
/// by it.
const HIDDEN_PREFIX: &str = "the Hub has no model";
/// The `type` of a folder in a listing.
pub(super) const DIRECTORY: &str = "directory";

/// Lists and downloads the files of one repository on the Hub.
pub(super) struct Api {
    pub(super) source: HubSource,
    pub(super) endpoint: Url,
    pub(super) redirects: Redirects,
    has_token: bool,
    /// Whether the option `anonymous` keeps any token from being sent.
    anonymous: bool,
    mirror: MirrorState,
    /// The repository's folder in the user's Hub cache.
    cache: PathBuf,
    /// The revision's commit. A permanent error is cached too, so that each lookup of a file does not ask again.
    commit: OnceCell<Result<String>>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

/// A file or a folder in a listing.
#[derive(Deserialize, Default)]
pub(super) struct TreeEntry {
    pub(super) r#type: String,
    pub(super) path: String,
    /// A mirror may leave it out.
    pub(super) size: Option<u64>,
    #[serde(default)]
    pub(super) oid: String,
    pub(super) lfs: Option<Lfs>,
}

#[derive(Deserialize, Clone)]
pub(super) struct Lfs {
    oid: Option<String>,
    /// The same hash, as a model's description names it.
    sha256: Option<String>,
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
            anonymous,
            mirror: MirrorState::default(),
            redirects: Redirects::new(client, token.as_deref().map(net::bearer).transpose()?),
            cache: settings::repo_cache(source),
            commit: OnceCell::new(),
        })
    }

    pub(super) fn revision(&self) -> &str {
        self.source.revision.as_deref().unwrap_or("main")
    }

    /// Resolves the revision to a commit, once. Every file is read from that commit.
    pub(super) async fn commit(&self) -> Result<&str> {
        let resolve = || async {
            if settings::is_commit(self.revision()) {
                return Ok(self.revision().to_owned());
            }
            let Some(mut response) = self.ask(&self.info_url(self.revision(), Some("expand=sha")), "").await? else {
                return self.commit_from_mirror().await;
            };
            let Revision { sha } = json(&mut response).await?;
            if settings::is_commit(&sha) { Ok(sha) } else { Err(not_the_hub(&response, "it names no commit")) }
        };
        let resolve_unless_transient = || async {
            crate::store::keep_unless_transient(resolve().await.map_err(|error| self.source.mention_local_path(error)))
        };
        self.commit.get_or_try_init(resolve_unless_transient).await?.as_deref().map_err(Error::clone)
    }

    /// The commit, once the revision has been resolved.
    pub(super) fn resolved_commit(&self) -> Option<String> {
        self.commit.get()?.as_ref().ok().cloned()
    }

    /// The URL of the description of the model at a revision.
    pub(super) fn info_url(&self, revision: &str, query: Option<&str>) -> Url {
        let mut url = net::append_path(&self.endpoint, &format!("api/models/{}/revision", self.source.repo));
        url.set_path(&format!("{}/{}", url.path(), net::encode(revision)));
        url.set_query(query);
        url
    }

    pub(super) fn file_url(&self, revision: &str, path: &str) -> Url {
        let mut url = net::append_path(&self.endpoint, &format!("{}/resolve", self.source.repo));
        url.set_path(&format!("{}/{}", url.path(), net::encode(revision)));
        net::append_path(&url, path)
    }

    /// Gets a route of the API, and names `path` in any error. Returns `None` if the server seems to lack the route.
    ///
    /// The Hub gives a code for whatever it does not find, so a refusal with none is a mirror's.
    pub(super) async fn ask(&self, url: &Url, path: &str) -> Result<Option<Response>> {
        let response = self.redirects.send(Method::GET, url, HeaderMap::new()).await?;
        match response.status().as_u16() {
            200..=299 => Ok(Some(response)),
            400 | 404 | 405 | 422 | 501 if net::header(&response, "x-error-code").is_none() => Ok(None),
            _ => Err(self.explain(&response, path)),
        }
    }

    pub(super) async fn tree(&self, commit: &str, folder: &str, page: Option<&str>) -> Result<Option<Response>> {
        let tree = format!("api/models/{}/tree/{commit}", self.source.repo);
        let mut url = net::append_path(&self.endpoint, &store::join(&tree, folder));
        url.set_query(page);
        self.ask(&url, folder).await
    }

    /// Makes a listing of entries, in which a file that the user's Hub cache has is read from there.
    pub(super) async fn listing_of(&self, commit: &str, entries: Vec<TreeEntry>) -> Result<Listing> {
        let entries = self.with_sizes(commit, entries).await?;
        let cache = self.cache.clone();
        let commit = commit.to_owned();
        blocking(move || {
            let mut listing = Listing::default();
            for TreeEntry { r#type, path, size, oid, lfs } in entries {
                if r#type == DIRECTORY {
                    listing.folders.push(path);
                } else if let Some(size) = size {
                    let hash = lfs.map_or(oid, |lfs| lfs.oid.or(lfs.sha256).unwrap_or_default());
                    let cached = settings::cached_file(&cache, &commit, &path, &hash, size);
                    let version = cached.unwrap_or_else(|| version(&commit, &hash));
                    listing.files.push(Object { path, size, version });
                }
            }
            Ok(listing)
        })
        .await
    }

    /// How to get access, which depends on what the caller has already given.
    fn access_hint(&self) -> String {
        match (self.has_token, self.anonymous) {
            (true, _) => format!("check that the token is valid, and that it may read {}", self.source.repo),
            (false, true) => "leave the storage option `anonymous` out, so that a token is sent".into(),
            (false, false) if env::HF_HUB_DISABLE_IMPLICIT_TOKEN.is_on() => {
                "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, or give the storage option `token`".into()
            }
            (false, false) => "set HF_TOKEN or run `hf auth login`".into(),
        }
    }

    /// The error for HTTP 429. The Hub counts requests in windows of five minutes, and says when this one ends.
    fn rate_limit_error(&self, response: &Response, path: &str) -> Error {
        let error = match net::retry_after(response) {
            None => net::status_error(response, &self.url(path), None, ""),
            Some(wait) => {
                let whose = if self.has_token { "this token" } else { "callers with no token" };
                let message = format!(
                    "the Hub's rate limit for {whose} is reached (HTTP 429 for {}), and is renewed in {} s",
                    self.url(path),
                    wait.as_secs()
                );
                Error::from_fault(Fault::RateLimited(wait), message)
            }
        };
        if self.has_token {
            return error;
        }
        error.with_hint(format!(
            "{}, since strangers share one limit for each address; or raise `timeout`",
            self.access_hint()
        ))
    }

    /// The error for an unsuccessful reply from the Hub, or from a host that it redirected to.
    pub(super) fn explain(&self, response: &Response, path: &str) -> Error {
        let repo = &self.source.repo;
        let page = net::redacted(&net::append_path(&self.endpoint, &self.source.repo));
        let from_hub = response.url().origin() == self.endpoint.origin();
        let server_message = net::header(response, "x-error-message").filter(|_| from_hub);
        let bad_token =
            server_message.is_some_and(|text| text.starts_with("Invalid credentials") || text.contains("expired"));
        let code = net::header(response, "x-error-code");
        let access_hint = self.access_hint();
        match code {
            Some("GatedRepo") => Error::new(
                ErrorCode::AccessDenied,
                format!(
                    "{repo} is gated, and {}",
                    if self.has_token { "this token has no access" } else { "no token was given" }
                ),
                format!(
                    "ask for access at {page}, then {access_hint}; a fine-grained token must allow gated repositories"
                ),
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
            _ if response.status() == 429 => self.rate_limit_error(response, path),
            _ if !from_hub && self.has_token && response.status() == 401 => {
                let hint = "HF_ENDPOINT redirects to another host, which is sent no token; set it to that host";
                net::status_error(response, &self.url(path), None, hint)
            }
            _ if !from_hub => {
                let cdn = response.url().origin().ascii_serialization();
                let hint = format!("the Hub keeps this file at {cdn}; allow that in any firewall or proxy");
                net::status_error(response, &self.url(path), None, &hint)
            }
            _ if server_message == Some("Access to this resource is disabled.") => Error::new(
                ErrorCode::AccessDenied,
                format!("{repo} has been disabled on the Hub"),
                format!("{page} may say why"),
            ),
            // To an anonymous caller, the Hub answers 401 both for a private repository and for an absent one.
            _ if code == Some("RepoNotFound") || (response.status() == 401 && !bad_token) => Error::new(
                ErrorCode::NotFound,
                format!("{HIDDEN_PREFIX} {repo}, or it is private"),
                format!("check its spelling; for a private model, {access_hint}"),
            ),
            _ => net::status_error(response, &self.url(path), server_message, &access_hint),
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
        let (mut entries, next_page) = match self.tree(commit, folder, page).await? {
            Some(mut response) => (json::<Vec<TreeEntry>>(&mut response).await?, next_page(&response)),
            None => match self.entries_from_mirror(commit, folder, page).await? {
                Some(entries) => (entries, None),
                None => return Ok(None),
            },
        };
        entries.retain(|TreeEntry { path, .. }| {
            store::split(path).0 == folder && !path.starts_with('/') && clean_path(path).is_ok()
        });
        Ok(Some(Listing { next_page, ..self.listing_of(commit, entries).await? }))
    }

    async fn send(&self, method: Method, path: &str, object: Option<&Object>, headers: HeaderMap) -> Result<Response> {
        let commit = match object.and_then(commit_and_hash) {
            Some((commit, _)) => commit,
            None => self.commit().await?,
        };
        let response = self.redirects.send(method, &self.file_url(commit, path), headers).await?;
        if !response.status().is_success() {
            return Err(self.explain(&response, path));
        }
        check_commit(&response, commit, &self.url(path)).map(|()| response)
    }
}

/// Fails if a reply for the file `what` is of another commit, as that of a mirror which keeps only the latest may be.
pub(super) fn check_commit(response: &Response, commit: &str, what: &str) -> Result<()> {
    match net::first_header(response, "x-repo-commit") {
        Some(served) if settings::is_commit(served) && served != commit => Err(Error::changed(what)),
        _ => Ok(()),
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

pub(super) async fn json<T: DeserializeOwned>(response: &mut Response) -> Result<T> {
    serde_json::from_slice(&net::read_body(response).await?).map_err(|error| not_the_hub(response, &error.to_string()))
}

pub(super) fn not_the_hub(response: &Response, why: &str) -> Error {
    let message = format!("{} did not answer as the Hub does: {}", net::redacted(response.url()), shown(why));
    Error::new(ErrorCode::Io, message, "check HF_ENDPOINT and any proxy")
}
