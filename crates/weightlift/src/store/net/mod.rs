//! What all stores behind HTTP share: the client, redirects, statuses, and checked ranged reads.

mod client;
#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
pub(super) mod listing;
mod ranged;
mod redirect;
mod status;
mod tls;
mod unversioned;
#[cfg(feature = "s3")]
pub(super) mod xml;

use async_trait::async_trait;
pub(super) use client::{Client, body};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
pub(super) use ranged::Remote;
pub(crate) use ranged::Validators;
pub(super) use redirect::{Redirects, first_header};
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, Response};
pub(super) use status::refusal;
use url::Url;

use super::{Listing, Object};
use crate::base::error::{Error, Result};

/// How one kind of server is addressed, authorised and listed. [`Remote`] makes a store of it.
#[async_trait]
pub(super) trait Service: Send + Sync {
    fn url(&self, path: &str) -> String;

    /// Text that tells the file at `path` from all others, on this server and on any other. It may hold secrets.
    ///
    /// With the file's version, it makes the store's `identity`. `None` keeps the file out of caches.
    fn address(&self, _path: &str) -> Option<String> {
        None
    }

    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>>;

    /// Asks for the file at `path`, at the version in `object` if that is part of its address.
    /// Any status but success is an error.
    async fn send(&self, method: Method, path: &str, object: Option<&Object>, headers: HeaderMap) -> Result<Response>;
}

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Encodes one part of a URL.
pub(super) fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// A URL's query, without the fields that are empty.
#[cfg(any(feature = "gcs", feature = "azure"))]
pub(super) fn query(fields: &[(&str, &str)]) -> String {
    let fields = fields.iter().filter(|(_, value)| !value.is_empty());
    fields.map(|(name, value)| format!("{name}={}", encode(value))).collect::<Vec<_>>().join("&")
}

/// `base` with a literal path added to its own.
pub(super) fn below(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    let path: Vec<_> = path.split('/').map(encode).collect();
    url.set_path(&format!("{}/{}", base.path().trim_end_matches('/'), path.join("/")));
    url
}

/// A URL without the parts that can hold secrets.
pub(super) fn public(url: &Url) -> String {
    crate::base::text::shown(&format!("{}{}", url.origin().ascii_serialization(), url.path()))
}

/// Reads an endpoint that the user set. One with no scheme is HTTPS.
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

/// An `Authorization` header.
pub(super) fn bearer(token: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| Error::invalid("the token holds a character that no token has", "copy the token again"))?;
    value.set_sensitive(true);
    Ok(value)
}
