//! Answers a registry's challenges, with a password or with a token from the service that it names.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Method, Request, Response};
use serde::Deserialize;
use tokio::sync::Mutex;
use url::Url;

use super::credentials::{self, Credentials};
use crate::base::error::{Error, ErrorCode, Result};
use crate::store::StorageOptions;
use crate::store::net::{self, Client, Redirects};
use crate::store::source::reference::{Reference, is_loopback};

/// The lifetime of a token whose service gives none, as the protocol has it.
const DEFAULT_LIFETIME_SECONDS: u32 = 60;

/// How a registry wants to be shown who is asking.
#[derive(Clone)]
pub(super) enum Challenge {
    Basic,
    Bearer { realm: Url, service: Option<String>, scope: String },
}

impl Challenge {
    /// The challenge in a reply, which must come from the registry itself and not from a host that it redirected to.
    pub(super) fn of(response: &Response) -> Option<Self> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let offered: Vec<_> = headers.flat_map(|text| http_auth::ChallengeParser::new(text).flatten()).collect();
        let named = |scheme: &str| offered.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case(scheme));
        let Some(bearer) = named("bearer") else { return named("basic").map(|_| Self::Basic) };
        let parameter = |name: &str| {
            bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_unescaped())
        };
        let realm = response.url().join(&parameter("realm")?).ok()?;
        Some(Self::Bearer { realm, service: parameter("service"), scope: parameter("scope").unwrap_or_default() })
    }
}

/// Keeps the `Authorization` header for one repository. One renewal runs at a time.
pub(super) struct Authorizer {
    client: Client,
    reference: Reference,
    /// The credentials from the storage options. Without any, Docker's are looked up at each renewal.
    given: Option<Credentials>,
    /// `pull`, or `pull,push`.
    actions: &'static str,
    allows_plain_http: bool,
    grant: Mutex<Option<Grant>>,
}

/// The answer to a challenge.
struct Grant {
    challenge: Challenge,
    header: Option<HeaderValue>,
    /// It uses the wall clock, which keeps running while a machine sleeps.
    renew_at: Option<SystemTime>,
}

#[derive(Deserialize)]
struct TokenReply {
    token: Option<String>,
    access_token: Option<String>,
    expires_in: Option<u32>,
}

impl Authorizer {
    pub(super) fn new(
        client: Client,
        reference: &Reference,
        options: &StorageOptions,
        actions: &'static str,
        allows_plain_http: bool,
    ) -> Result<Self> {
        let given = match (options.text("username"), options.text("password")) {
            _ if options.switch("anonymous")? => Some(Credentials::Anonymous),
            (Some(username), Some(password)) => Some(Credentials::Password { username, password }),
            (None, None) => None,
            _ => return Err(Error::invalid("only one of `username` and `password` is given", "give both")),
        };
        Ok(Self { client, reference: reference.clone(), given, actions, allows_plain_http, grant: Mutex::default() })
    }

    /// The header to send. There is none until the registry has asked for one.
    pub(super) async fn header(&self) -> Result<Option<HeaderValue>> {
        let mut current = self.grant.lock().await;
        let Some(grant) = &mut *current else { return Ok(None) };
        if grant.renew_at.is_some_and(|time| time <= SystemTime::now()) {
            *grant = self.answer(grant.challenge.clone()).await?;
        }
        Ok(grant.header.clone())
    }

    /// Replaces the `rejected` header, unless another request has done so. Returns whether there is a new one to try.
    pub(super) async fn renew(&self, challenge: Challenge, rejected: Option<&HeaderValue>) -> Result<bool> {
        let mut current = self.grant.lock().await;
        if current.as_ref().and_then(|grant| grant.header.as_ref()) == rejected {
            *current = Some(self.answer(challenge).await?);
        }
        Ok(current.as_ref().and_then(|grant| grant.header.as_ref()) != rejected)
    }

    /// What to do about a refusal.
    pub(super) fn hint(&self) -> String {
        let right = if self.actions == "pull" { "read" } else { "write to" };
        match self.given {
            Some(Credentials::Anonymous) => "check the name, or leave the storage option `anonymous` out".into(),
            Some(_) => format!("check the name and the password, and that this user may {right} it"),
            None => format!(
                "check the name, and run `docker login {}` or `oras login` as a user who may {right} it; or give the \
                 storage options `username` and `password`",
                self.reference.registry
            ),
        }
    }

    async fn answer(&self, challenge: Challenge) -> Result<Grant> {
        let credentials = match &self.given {
            Some(given) => given.clone(),
            None => credentials::find(&self.reference).await?,
        };
        let (header, renew_at) = match (&challenge, &credentials) {
            (_, Credentials::RegistryToken(token)) => (Some(net::bearer(token)?), None),
            (Challenge::Basic, _) => (basic(&credentials), None),
            (Challenge::Bearer { realm, service, scope }, _) => {
                let asked_at = SystemTime::now();
                let (token, seconds) = self.fetch_token(realm, service.as_deref(), scope, &credentials).await?;
                (Some(net::bearer(&token)?), Some(asked_at + Duration::from_secs(seconds.max(2).into()) * 3 / 4))
            }
        };
        Ok(Grant { challenge, header, renew_at })
    }

    /// Returns a token, and its lifetime in seconds.
    async fn fetch_token(
        &self,
        realm: &Url,
        service: Option<&str>,
        scope: &str,
        credentials: &Credentials,
    ) -> Result<(String, u32)> {
        let Reference { registry, repository, .. } = &self.reference;
        let what = format!("the token service of {registry} at {}", net::redacted(realm));
        let is_local =
            Url::parse(&format!("http://{registry}")).is_ok_and(|url| is_loopback(&url)) && is_loopback(realm);
        if realm.scheme() != "https" && !(realm.scheme() == "http" && (self.allows_plain_http || is_local)) {
            let hint = "give that service TLS; or, on a network that you trust, set the storage option `plain_http`";
            return Err(Error::new(ErrorCode::AccessDenied, format!("{what} does not use HTTPS"), hint));
        }
        let own = format!("repository:{repository}:{}", self.actions);
        let scopes: BTreeSet<_> = scope.split_whitespace().chain([&*own]).collect();
        let service = service.map(|service| ("service", service));
        let mut response = if let Credentials::IdentityToken(token) = credentials {
            let scope = Vec::from_iter(scopes).join(" ");
            let fields = [
                ("grant_type", "refresh_token"),
                ("refresh_token", token),
                ("client_id", "weightlift"),
                ("scope", &scope),
            ];
            let form = url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs(fields)
                .extend_pairs(service)
                .finish();
            let mut request = Request::new(Method::POST, realm.clone());
            request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"));
            *request.body_mut() = Some(form.into());
            // The body holds the secret, so no redirect is followed.
            self.client.send(request).await?
        } else {
            let mut url = realm.clone();
            url.query_pairs_mut().extend_pairs(service).extend_pairs(scopes.iter().map(|scope| ("scope", scope)));
            Redirects::new(self.client.clone(), basic(credentials)).send(Method::GET, &url, HeaderMap::new()).await?
        };
        let status = response.status();
        if !status.is_success() {
            // Its reply is not shown, since it may repeat what it was sent.
            let error = net::status_error(&response, &what, None, "");
            let message = format!("{what} gives no token for {repository} (HTTP {status})");
            return Err(if error.fault().is_some() {
                error
            } else {
                Error::new(ErrorCode::AccessDenied, message, self.hint())
            });
        }
        let reply = serde_json::from_slice::<TokenReply>(&net::read_body(&mut response).await?).ok();
        let found = reply.and_then(|TokenReply { token, access_token, expires_in }| {
            let token = token.into_iter().chain(access_token).find(|token| !token.is_empty())?;
            Some((token, expires_in.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_LIFETIME_SECONDS)))
        });
        found.ok_or_else(|| Error::new(ErrorCode::Io, format!("{what} did not answer with a token"), "check any proxy"))
    }
}

fn basic(credentials: &Credentials) -> Option<HeaderValue> {
    let Credentials::Password { username, password } = credentials else { return None };
    Some(net::basic(username, password))
}
