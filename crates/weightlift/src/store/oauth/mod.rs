//! Fetches OAuth access tokens from Google and Microsoft, and sends requests with them.

mod context;

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
pub(super) use context::offline_context;
use reqsign_core::ProvideCredential;
use reqsign_core::time::Timestamp;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Method, Request, Response, StatusCode};
use serde_json::Value;
use url::Url;

use super::net::{self, Client};
use super::renewal::{Expiring, Provider, Renewing};
use crate::base::error::{Error, ErrorCode, Fault, Result};
use crate::base::memory::lock;
use crate::base::text::shown;

/// Short, since a metadata address never answers outside its cloud, and a load of public data must not wait long for
/// it.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// An OAuth access token.
#[derive(Clone)]
pub(super) struct Token {
    secret: String,
    expiry: Option<SystemTime>,
    /// Where the token came from, worded for messages.
    pub(super) origin: String,
}

impl Token {
    pub(super) fn new(secret: String, expiry: Option<Timestamp>, origin: &str) -> Self {
        Self { secret, expiry: expiry.map(Timestamp::as_system_time), origin: origin.into() }
    }
}

impl Expiring for Token {
    fn expiry(&self) -> Option<SystemTime> {
        self.expiry
    }

    fn same_as(&self, other: &Self) -> bool {
        self.secret == other.secret
    }
}

/// Sends a request with the current token, if there is one. After a 401, it renews the token and retries once.
///
/// Returns the reply whatever its status, and the origin of the token that was sent.
pub(super) async fn send(
    client: &Client,
    tokens: &Renewing<impl Provider<Credentials = Token>>,
    request: impl Fn() -> Request,
) -> Result<(Response, Option<String>)> {
    let mut renewed = false;
    loop {
        let mut request = request();
        let Some(token) = tokens.get().await? else { return Ok((client.send(request).await?, None)) };
        request.headers_mut().insert(AUTHORIZATION, net::bearer(&token.secret)?);
        let response = client.send(request).await?;
        if response.status() != StatusCode::UNAUTHORIZED || renewed {
            return Ok((response, Some(token.origin)));
        }
        tokens.invalidate(&token).await;
        renewed = true;
    }
}

/// Sends a GET to a metadata address. Returns `None` if that fails or takes longer than [`PROBE_TIMEOUT`].
pub(super) async fn probe(
    client: &Client,
    url: &Url,
    header: Option<(&'static str, &'static str)>,
) -> Option<Response> {
    let mut request = Request::new(Method::GET, url.clone());
    if let Some((name, value)) = header {
        request.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    tokio::time::timeout(PROBE_TIMEOUT, client.send(request)).await.ok()?.ok()
}

/// One attempt to get a token.
pub(super) struct TokenRequest<'a> {
    pub(super) client: &'a Client,
    /// Where the token is to come from, worded for messages.
    pub(super) origin: &'a str,
    /// The hint for errors that have none of their own.
    pub(super) hint: &'a str,
}

impl TokenRequest<'_> {
    /// Gets a credential from one of reqsign's providers.
    pub(super) async fn run_provider<P: ProvideCredential>(&self, provider: P) -> Result<Option<P::Credential>> {
        let http = ReqsignHttp { client: self.client.clone(), failure: Arc::default() };
        let context = offline_context().with_http_send(http.clone());
        provider.provide_credential(&context).await.map_err(|error| match lock(&http.failure).take() {
            Some(failure) => self.with_context(failure),
            // Only the error's own message is used, since its causes may quote a credential.
            None => self.refused(&shown(error.to_string().trim())),
        })
    }

    /// Gets a token from a link-local metadata service, which answers with JSON.
    pub(super) async fn fetch(&self, url: &Url, header: (&str, &str)) -> Result<Token> {
        let request = http::Request::get(url.as_str()).header(header.0, header.1).body(Bytes::new());
        self.exchange(url, request).await
    }

    /// Sends a request to the token service at `url`, and reads the token in its JSON reply.
    pub(super) async fn exchange(&self, url: &Url, request: http::Result<http::Request<Bytes>>) -> Result<Token> {
        let request = request.map_err(|_| self.refused("its address or its secret holds a stray character"))?;
        let reply = self.client.exchange(request).await.map_err(|error| self.with_context(error))?;
        if let Some(failure) = reply_error(&net::redacted(url), &reply) {
            return Err(self.with_context(failure));
        }
        let body: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        let secret = body["access_token"].as_str().ok_or_else(|| self.refused("its reply holds no token"))?;
        let number = |name: &str| body[name].as_i64().or_else(|| body[name].as_str()?.parse().ok());
        // A cached token's `expires_in` may be its whole life rather than what is left.
        let expiry = number("expires_on").or_else(|| Timestamp::now().as_second().checked_add(number("expires_in")?));
        Ok(Token::new(secret.into(), expiry.and_then(|second| Timestamp::from_second(second).ok()), self.origin))
    }

    /// An `access_denied` error that gives `why` as the reason for having no token.
    pub(super) fn refused(&self, why: &str) -> Error {
        self.with_context(Error::new(ErrorCode::AccessDenied, why, ""))
    }

    /// Adds the token's origin to `error`, and the hint if it has none.
    fn with_context(&self, error: Error) -> Error {
        let error = error.map_message(|why| format!("cannot get a token with {}: {why}", self.origin));
        if error.hint().is_empty() { error.with_hint(self.hint) } else { error }
    }
}

/// The error in a token service's reply, or `None` for a success.
///
/// Only the reply's codes are kept, since its description may repeat the credentials that were sent.
fn reply_error(service: &str, reply: &http::Response<Bytes>) -> Option<Error> {
    if reply.status().is_success() {
        return None;
    }
    if reply.status() == StatusCode::GONE {
        return Some(Error::from_fault(Fault::Transient, format!("{service} is being updated (HTTP 410)")));
    }
    let refusal = net::status_error(&reply.clone().into(), service, None, "");
    if refusal.fault().is_some() {
        return Some(refusal);
    }
    let body: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
    let code = body["error"].as_str().or(body["error"]["status"].as_str());
    let code = code.filter(|code| code.len() <= 40 && code.chars().all(|c| c.is_ascii_alphabetic() || c == '_'));
    let code = code.map(|code| format!(" {code}")).unwrap_or_default();
    let number = body["error_codes"][0].as_u64().map(|number| format!(" AADSTS{number}")).unwrap_or_default();
    let message = format!("{service} denied it (HTTP {}{code}{number})", reply.status().as_u16());
    Some(Error::new(ErrorCode::AccessDenied, message, ""))
}

/// Sends reqsign's requests through our client, and records how the last one failed, which reqsign's errors leave out.
#[derive(Debug, Clone)]
struct ReqsignHttp {
    client: Client,
    failure: Arc<Mutex<Option<Error>>>,
}

impl reqsign_core::HttpSend for ReqsignHttp {
    async fn http_send(&self, request: http::Request<Bytes>) -> reqsign_core::Result<http::Response<Bytes>> {
        let service = Url::parse(&request.uri().to_string()).as_ref().map(net::redacted).unwrap_or_default();
        let outcome = self.client.exchange(request).await;
        *lock(&self.failure) =
            outcome.as_ref().map_or_else(|error| Some(error.clone()), |reply| reply_error(&service, reply));
        outcome.map_err(|error| reqsign_core::Error::unexpected(error.message()))
    }
}
