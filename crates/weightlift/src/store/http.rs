//! A plain web server, which cannot be listed.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use percent_encoding::percent_decode_str;
use reqwest::header::HeaderMap;
use reqwest::{Method, Response};
use url::Url;

use super::net::{self, Client, Redirects, Remote, Service};
use super::{Feed, FileIdentity, Listing, Medium, Object, StorageOptions, Store};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::memory::lock;

/// For each scheme of signed URLs: the query parameter that holds the signature, and the other parameters that only
/// grant access.
const SIGNATURES: [(&str, &str); 4] = [
    (
        "x-amz-signature",
        "x-amz-algorithm x-amz-content-sha256 x-amz-credential x-amz-date x-amz-expires x-amz-security-token \
         x-amz-signedheaders",
    ),
    ("x-goog-signature", "x-goog-algorithm x-goog-credential x-goog-date x-goog-expires x-goog-signedheaders"),
    // CloudFront, and the older schemes of S3 and GCS.
    ("signature", "awsaccesskeyid expires googleaccessid key-pair-id policy x-amz-security-token"),
    // Azure.
    ("sig", "saoid scid sdd se ses si sip ske skoid sks skt sktid skv sp spr sr srt ss st suoid sv"),
];

pub(super) fn connect(url: &Url, options: &StorageOptions) -> Result<(Arc<dyn Store>, String)> {
    let client = Client::new(options.text("ca_bundle").map(Into::into))?;
    let authorization = match options.text("token") {
        Some(token) => Some(net::bearer(&token)?),
        None => client.basic_authorization(url),
    };
    let (folder, name) = super::split(url.path().trim_end_matches('/'));
    let name = percent_decode_str(name).decode_utf8_lossy().into_owned();
    let mut parent = url.clone();
    parent.set_path(folder);
    let denied_hint = match (&authorization, url.query()) {
        (Some(_), _) => "check that the token or the password is current, and is for this host; it follows no redirect",
        (None, Some(_)) => "a signed URL may have expired; else give a bearer token as the storage option `token`",
        (None, None) => "give a bearer token as the storage option `token`, or user:password@ in the URL",
    };
    let redirects = Redirects::new(client, authorization);
    let server = WebServer {
        given: url.clone(),
        name: name.clone(),
        parent,
        redirects,
        denied_hint,
        served_from: Mutex::default(),
    };
    Ok((Arc::new(WebStore(Remote::new(server))), name))
}

/// The store for a [`WebServer`].
///
/// An HTML page at any path but the given URL's counts as an absent file, since many servers answer every unknown path
/// with one.
struct WebStore(Remote<WebServer>);

#[async_trait]
impl Store for WebStore {
    fn url(&self, path: &str) -> String {
        self.0.url(path)
    }

    fn is_web_server(&self) -> bool {
        true
    }

    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>> {
        self.0.list(folder, page).await
    }

    async fn stat(&self, path: &str) -> Result<Option<Object>> {
        match self.0.stat(path).await {
            Err(error) if error.code() == ErrorCode::NotACheckpoint && path != self.0.service.name => Ok(None),
            outcome => outcome,
        }
    }

    async fn read(&self, object: &Arc<Object>, feed: Arc<Feed>) -> Result<()> {
        self.0.read(object, feed).await
    }

    async fn medium(&self, object: &Arc<Object>, range: Range<u64>) -> Medium {
        self.0.medium(object, range).await
    }

    fn identity(&self, object: &Object) -> Option<FileIdentity> {
        self.0.identity(object)
    }

    fn address(&self, path: &str) -> Option<String> {
        Some(without_signature(&self.0.service.locate(path)))
    }
}

/// A web server, rooted at the folder that holds the given URL. That URL's query is sent with every file.
struct WebServer {
    given: Url,
    /// The decoded last part of the given URL's path.
    name: String,
    parent: Url,
    redirects: Redirects,
    denied_hint: &'static str,
    /// For each file, the URL path that first served it, after redirects. It is part of the file's identity, since a
    /// link such as `latest` may move between files whose ETags are equal.
    served_from: Mutex<HashMap<String, String>>,
}

impl WebServer {
    fn locate(&self, path: &str) -> Url {
        // Encoding the given URL anew could break its signature.
        if path == self.name { self.given.clone() } else { net::append_path(&self.parent, path) }
    }
}

#[async_trait]
impl Service for WebServer {
    fn url(&self, path: &str) -> String {
        net::redacted(&self.locate(path))
    }

    fn address(&self, path: &str) -> Option<String> {
        Some(format!("{}\n{}", without_signature(&self.locate(path)), lock(&self.served_from).get(path)?))
    }

    async fn list(&self, _: &str, _: Option<&str>) -> Result<Option<Listing>> {
        Ok(None)
    }

    async fn send(&self, method: Method, path: &str, object: Option<&Object>, headers: HeaderMap) -> Result<Response> {
        let url = self.locate(path);
        let response = self.redirects.send(method, &url, headers).await?;
        if !response.status().is_success() {
            return Err(net::status_error(&response, &self.url(path), None, self.denied_hint));
        }
        let target = response.url().path();
        let has_moved = lock(&self.served_from).entry(path.into()).or_insert_with(|| target.into()) != target;
        // Another path may have another file with the same ETag, unless that is a digest. A target that is good for
        // one request may have its ticket in the path, which then says nothing about the file.
        if has_moved && object.is_some_and(|it| !has_digest_for_tag(it)) && !self.redirects.is_single_use(&url) {
            return Err(Error::changed(self.url(path)));
        }
        Ok(response)
    }
}

/// Whether the ETag is made from the file's bytes, as an object store's is, rather than from its size and date.
fn has_digest_for_tag(object: &Object) -> bool {
    object.tag().is_some_and(|tag| tag.split(|c: char| !c.is_ascii_hexdigit()).any(|digits| digits.len() >= 32))
}

/// A URL without the parts that only grant access, so that it stays the same when it is signed again.
fn without_signature(url: &Url) -> String {
    let name = |pair: &str| pair.split('=').next().unwrap_or(pair).to_ascii_lowercase();
    let mut pairs: Vec<_> = url.query().unwrap_or("").split('&').collect();
    for (signature, others) in SIGNATURES {
        if pairs.iter().any(|pair| name(pair) == signature) {
            pairs.retain(|pair| !others.split(' ').chain([signature]).any(|known| known == name(pair)));
        }
    }
    format!("{}{}?{}", url.origin().ascii_serialization(), url.path(), pairs.join("&"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_signatures_are_left_out_of_a_resource() {
        for (query, kept) in [
            ("X-Amz-Date=1&versionId=7&X-Amz-Credential=k&X-Amz-Signature=s", "versionId=7"),
            ("X-Goog-Expires=9&X-Goog-Signature=s&generation=3", "generation=3"),
            ("Expires=1&Signature=s&Key-Pair-Id=k", ""),
            ("sv=2024&se=x&sp=r&sr=b&sig=s&snapshot=2", "snapshot=2"),
            ("id=1&sv=2&policy=3", "id=1&sv=2&policy=3"),
        ] {
            let url = format!("https://user:password@a.example/m?{query}#part").parse().unwrap();
            assert_eq!(without_signature(&url), format!("https://a.example/m?{kept}"));
        }
    }
}
