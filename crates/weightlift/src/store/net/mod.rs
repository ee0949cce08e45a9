//! What all stores behind HTTP share: the client, redirects, statuses, and checked ranged reads.

#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
pub(super) mod checksum;
mod client;
#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
pub(super) mod listing;
mod ranged;
mod redirect;
#[cfg(feature = "s3")]
mod spread;
mod status;
mod tls;
mod unversioned;
#[cfg(feature = "s3")]
pub(super) mod xml;

use async_trait::async_trait;
pub use client::Client;
pub(super) use client::read_body;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
pub(super) use ranged::Remote;
pub(crate) use ranged::Validators;
pub(super) use redirect::{Redirects, first_header};
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, Response};
pub(super) use status::{retry_after, status_error};
use url::Url;

use super::{Listing, Object};
use crate::base::error::{Error, Result};

/// How one kind of server is addressed, authorised and listed. [`Remote`] makes a store of it.
#[async_trait]
pub(super) trait Service: Send + Sync {
    /// The name of `path` for use in messages. It holds no secret.
    fn url(&self, path: &str) -> String;

    /// Text that identifies the file at `path` among all files on all servers. It may hold secrets.
    ///
    /// With the file's version, it makes the store's `identity`. `None` keeps the file out of caches.
    fn address(&self, _path: &str) -> Option<String> {
        None
    }

    /// See [`super::Store::site`].
    fn site(&self) -> Option<String> {
        None
    }

    /// See [`super::Store::list`].
    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>>;

    /// Sends a request for the file at `path`. If the service's URLs name a version, it uses the one in `object`. Any
    /// status but success is an error.
    async fn send(&self, method: Method, path: &str, object: Option<&Object>, headers: HeaderMap) -> Result<Response>;

    /// The true cause, if a file that seems to have been replaced since it was listed has not been.
    async fn explain_change(&self, _object: &Object) -> Option<Error> {
        None
    }
}

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Percent-encodes one path segment or query value.
pub(super) fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// Builds a URL's query from the fields whose values are not empty.
#[cfg(any(feature = "gcs", feature = "azure"))]
pub(super) fn query(fields: &[(&str, &str)]) -> String {
    let fields = fields.iter().filter(|(_, value)| !value.is_empty());
    fields.map(|(name, value)| format!("{name}={}", encode(value))).collect::<Vec<_>>().join("&")
}

/// Appends `path` to the path of `base`, percent-encoding each segment.
pub(super) fn append_path(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    let path: Vec<_> = path.split('/').map(encode).collect();
    url.set_path(&format!("{}/{}", base.path().trim_end_matches('/'), path.join("/")));
    url
}

/// A URL's origin and path, for messages. The other parts can hold secrets.
pub(super) fn redacted(url: &Url) -> String {
    crate::base::text::shown(&format!("{}{}", url.origin().ascii_serialization(), url.path()))
}

/// Parses an endpoint that the user set, naming `setting` in any error. An endpoint with no scheme uses HTTPS.
pub(super) fn endpoint(setting: &str, text: &str) -> Result<Url> {
    let text = text.trim().trim_matches(['"', '\'']);
    let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("https://{text}")) };
    url.ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
        Error::invalid(format!("{setting} is not an HTTP or HTTPS URL"), "write it as https://host or http://host:port")
    })
}

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The `Authorization` header for a user and a password.
pub(super) fn basic(user: &str, password: &str) -> HeaderValue {
    let encoded = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, format!("{user}:{password}"));
    let mut value = HeaderValue::try_from(format!("Basic {encoded}")).expect("base64 is valid in a header");
    value.set_sensitive(true);
    value
}

/// The `Authorization` header for a bearer token.
pub(super) fn bearer(token: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| Error::invalid("the token holds a character that no token has", "copy the token again"))?;
    value.set_sensitive(true);
    Ok(value)
}
