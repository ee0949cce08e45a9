//! Sends authorised requests to one repository of a registry, and explains its refusals.

use std::sync::OnceLock;

use async_trait::async_trait;
use reqwest::header::HeaderMap;
use reqwest::{Method, Response, StatusCode};
use serde::Deserialize;
use url::Url;

use super::auth::{Authorizer, Challenge};
use crate::base::env;
use crate::base::error::{Error, Fault, Result};
use crate::base::text::shown;
use crate::store::net::{self, Client, Redirects, Service};
use crate::store::source::reference::{Reference, is_loopback};
use crate::store::{self, Listing, Object, StorageOptions, Version};

/// A request may go without credentials, then with a token that has just expired, and then with a new one.
const MAX_RENEWALS: usize = 2;

pub(super) struct Repository {
    pub(super) reference: Reference,
    pub(super) client: Client,
    pub(super) authorizer: Authorizer,
    pub(super) redirects: Redirects,
    /// The repository's URL in the API. On loopback, it is unset until a reply shows whether the server uses TLS.
    base: OnceLock<Url>,
    with_tls: Url,
    without_tls: Url,
}

#[derive(Deserialize)]
struct ErrorReply {
    errors: Vec<ErrorItem>,
}

#[derive(Deserialize)]
struct ErrorItem {
    code: String,
}

impl Repository {
    /// `actions` are those that tokens are asked for: `pull`, or `pull,push`.
    pub(super) fn new(reference: &Reference, options: &StorageOptions, actions: &'static str) -> Result<Self> {
        let url = |scheme: &str| {
            net::endpoint("the registry", &format!("{scheme}://{}/v2/{}", reference.api_host(), reference.repository))
        };
        let (with_tls, without_tls) = (url("https")?, url("http")?);
        let hosts = env::WEIGHTLIFT_PLAIN_HTTP.text().unwrap_or_default();
        let is_listed = hosts.split(',').any(|host| host.trim().eq_ignore_ascii_case(&reference.registry));
        let plain_http = match options.text("plain_http") {
            Some(_) => Some(options.switch("plain_http")?),
            None => is_listed.then_some(true),
        };
        let base = match plain_http {
            Some(true) => without_tls.clone().into(),
            None if is_loopback(&without_tls) => OnceLock::new(),
            _ => with_tls.clone().into(),
        };
        let client = Client::new(options.text("ca_bundle").map(Into::into))?;
        Ok(Self {
            reference: reference.clone(),
            authorizer: Authorizer::new(client.clone(), reference, options, actions, plain_http == Some(true))?,
            redirects: Redirects::new(client.clone(), None),
            client,
            base,
            with_tls,
            without_tls,
        })
    }

    /// The URL of a route such as `blobs/DIGEST`, all of whose parts have been checked.
    pub(super) fn route(&self, route: &str) -> Url {
        with_route(self.base.get().unwrap_or(&self.without_tls), route)
    }

    /// Sends a request with no body, answers any challenge, and returns the last reply whatever its status.
    pub(super) async fn request(&self, method: Method, route: &str, headers: HeaderMap) -> Result<Response> {
        let mut renewals = 0;
        loop {
            let authorization = self.authorizer.header().await?;
            let send = async |base: &Url| {
                let url = with_route(base, route);
                self.redirects.send_as(authorization.as_ref(), method.clone(), &url, headers.clone()).await
            };
            let response = match self.base.get() {
                Some(base) => send(base).await.map_err(|error| self.suggest_plain_http(error))?,
                None => match send(&self.without_tls).await {
                    // A server that expects TLS answers 400, or hangs up.
                    Ok(refusal) if refusal.status() == StatusCode::BAD_REQUEST => {
                        self.settle(&self.with_tls, send(&self.with_tls).await?)
                    }
                    Err(error) if error.fault() == Some(Fault::Transient) => {
                        // If it has no certificate to object to, the connection merely broke.
                        let explain = |tls: Error| if tls.message().contains("certificate") { tls } else { error };
                        self.settle(&self.with_tls, send(&self.with_tls).await.map_err(explain)?)
                    }
                    outcome => self.settle(&self.without_tls, outcome?),
                },
            };
            let Some(challenge) = self.challenge(&response).filter(|_| renewals < MAX_RENEWALS) else {
                return Ok(response);
            };
            if !self.authorizer.renew(challenge, authorization.as_ref()).await? {
                return Ok(response);
            }
            renewals += 1;
        }
    }

    fn settle(&self, base: &Url, response: Response) -> Response {
        self.base.get_or_init(|| base.clone());
        response
    }

    fn suggest_plain_http(&self, error: Error) -> Error {
        let origin = self.with_tls.origin().ascii_serialization();
        if error.message() != format!("{origin} does not speak TLS") {
            return error;
        }
        let registry = &self.reference.registry;
        let hint = format!(
            "on a network that you trust, set the storage option `plain_http`, or WEIGHTLIFT_PLAIN_HTTP={registry}"
        );
        error.with_hint(hint)
    }

    /// Whether `url` is on the registry itself, which is the only host that is sent its credentials.
    pub(super) fn is_own(&self, url: &Url) -> bool {
        url.origin() == self.route("").origin()
    }

    /// The registry's own challenge. That of a host which it redirects to could name any token service.
    pub(super) fn challenge(&self, response: &Response) -> Option<Challenge> {
        (response.status() == StatusCode::UNAUTHORIZED && self.is_own(response.url()))
            .then(|| Challenge::of(response))?
    }

    /// Turns any status but success into an error that names `what`.
    pub(super) async fn check(&self, mut response: Response, what: &str) -> Result<Response> {
        if response.status().is_success() {
            return Ok(response);
        }
        if !self.is_own(response.url()) {
            let host = response.url().origin().ascii_serialization();
            let hint = format!("the registry keeps this at {host}; allow that in any firewall or proxy");
            return Err(net::status_error(&response, what, None, &hint));
        }
        // Only the code is shown, since the rest may repeat the request's headers.
        let reply = net::read_body(&mut response).await.ok();
        let reply = reply.and_then(|body| serde_json::from_slice::<ErrorReply>(&body).ok());
        let is_code = |code: &&str| code.len() <= 40 && code.chars().all(|c| c.is_ascii_uppercase() || c == '_');
        let code = reply.as_ref().and_then(|reply| reply.errors.first()).map(|item| &*item.code).filter(is_code);
        Err(net::status_error(&response, what, code, &self.authorizer.hint()))
    }
}

fn with_route(base: &Url, route: &str) -> Url {
    let mut url = base.clone();
    url.set_path(&format!("{}/{route}", base.path()));
    url
}

/// Serves blobs, each of which its object names by digest.
#[async_trait]
impl Service for Repository {
    fn url(&self, path: &str) -> String {
        shown(&store::join(&self.reference.to_string(), path))
    }

    async fn list(&self, _: &str, _: Option<&str>) -> Result<Option<Listing>> {
        Ok(None)
    }

    async fn send(&self, method: Method, path: &str, object: Option<&Object>, headers: HeaderMap) -> Result<Response> {
        let Some(Version::Blob(version)) = object.map(|object| &object.version) else {
            return Err(Error::bug(format!("{} was asked for without its digest", self.url(path))));
        };
        let response = self.request(method, &format!("blobs/sha256:{}", version.blob.sha256), headers).await?;
        self.check(response, &self.url(path)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_gets_plain_http_unasked() {
        for (source, plain_http, url) in [
            ("localhost:5000/a", "", "http://localhost:5000/v2/a/x"),
            ("[::1]/a", "", "http://[::1]/v2/a/x"),
            ("127.0.0.1/a", "false", "https://127.0.0.1/v2/a/x"),
            ("localhost.example/a", "", "https://localhost.example/v2/a/x"),
            ("192.0.2.1:5000/a", "", "https://192.0.2.1:5000/v2/a/x"),
            ("192.0.2.1:5000/a", "true", "http://192.0.2.1:5000/v2/a/x"),
            ("docker.io/a", "", "https://registry-1.docker.io/v2/library/a/x"),
        ] {
            let options = StorageOptions::new(&[("plain_http".into(), plain_http.into())].into()).unwrap();
            let repository = Repository::new(&Reference::parse(source).unwrap(), &options, "pull").unwrap();
            assert_eq!(repository.route("x").as_str(), url);
        }
    }
}
