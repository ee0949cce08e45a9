//! Uploads blobs and a manifest to a registry. As with reads, each call makes one attempt.

use std::collections::BTreeMap;

use reqwest::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Body, Method, Request, Response};
use serde::Deserialize;
use url::Url;

use super::layers::{self, Blob, Layer};
use super::repository::Repository;
use super::{manifest, modelpack};
use crate::base::error::{Error, ErrorCode, Fault, Result};
use crate::store::StorageOptions;
use crate::store::net::{self, Service};
use crate::store::source::reference::Reference;

const BYTES: &str = "application/octet-stream";

/// Writes to one tag of a repository.
pub(crate) struct RegistryWriter(Repository);

/// Where the next request of a blob's upload goes. It has no `Debug`, since the URL may be signed.
#[derive(Clone)]
pub(crate) struct BlobUpload(Url);

/// What a tag holds.
pub(crate) struct Tagged {
    /// Its raw layers, by name.
    pub(crate) files: BTreeMap<String, Blob>,
    pub(crate) has_archives: bool,
}

#[derive(Deserialize)]
struct TagList {
    tags: Option<Vec<String>>,
}

impl RegistryWriter {
    /// It makes no request.
    pub(crate) fn connect(reference: &Reference, options: &BTreeMap<String, String>) -> Result<Self> {
        if reference.digest.is_some() || !reference.path.is_empty() {
            let message = "a model is pushed to a tag, and not to a digest or a path";
            return Err(Error::invalid(message, "write oci://registry/name:tag"));
        }
        Repository::new(reference, &StorageOptions::new(options)?, "pull,push").map(Self)
    }

    /// The name of a file of the model, for use in messages.
    pub(crate) fn url(&self, name: &str) -> String {
        self.0.url(name)
    }

    /// What the tag holds now, if it exists.
    pub(crate) async fn tagged(&self) -> Result<Option<Tagged>> {
        let found = manifest::resolve(&self.0, self.0.reference.version()).await;
        let layers = match found.and_then(|(_, manifest)| layers::classify(&manifest, &self.url(""))) {
            Ok(layers) => layers,
            Err(error) if error.code() == ErrorCode::NotFound => return Ok(None),
            // What cannot be read as a model can still be replaced.
            Err(error) if matches!(error.code(), ErrorCode::Unsupported | ErrorCode::Corrupt) => Vec::new(),
            Err(error) => return Err(error),
        };
        let has_archives = layers.iter().any(|layer| matches!(layer, Layer::Archive(_)));
        let file = |layer| if let Layer::File { path, blob } = layer { Some((path, blob)) } else { None };
        Ok(Some(Tagged { files: layers.into_iter().filter_map(file).collect(), has_archives }))
    }

    /// Whether the repository is known to have any tag, and so may have some of a model's blobs.
    pub(crate) async fn has_tags(&self) -> Result<bool> {
        let mut response = self.0.request(Method::GET, "tags/list", HeaderMap::new()).await?;
        let list = serde_json::from_slice::<TagList>(&net::read_body(&mut response).await?).ok();
        Ok(list.and_then(|list| list.tags).is_some_and(|tags| !tags.is_empty()))
    }

    pub(crate) async fn has_blob(&self, name: &str, sha256: &str) -> Result<bool> {
        let response = self.0.request(Method::HEAD, &format!("blobs/sha256:{sha256}"), HeaderMap::new()).await?;
        // The host that a registry keeps its blobs at may refuse HEAD, but the redirect itself shows that it has this.
        if !self.0.is_own(response.url()) && matches!(response.status().as_u16(), 401 | 403 | 405) {
            return Ok(true);
        }
        match self.0.check(response, &self.url(name)).await {
            Err(error) if error.code() == ErrorCode::NotFound => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// Reads a small blob. Returns `None` unless it is there and matches its digest.
    pub(crate) async fn read_blob(&self, blob: &Blob) -> Result<Option<bytes::Bytes>> {
        let mut response =
            self.0.request(Method::GET, &format!("blobs/sha256:{}", blob.sha256), HeaderMap::new()).await?;
        Ok(Some(net::read_body(&mut response).await?).filter(|bytes| Blob::of(bytes) == *blob))
    }

    pub(crate) async fn begin(&self, name: &str) -> Result<BlobUpload> {
        let headers = HeaderMap::from_iter([(CONTENT_LENGTH, 0.into())]);
        let response = self.0.request(Method::POST, "blobs/uploads/", headers).await?;
        let response = self.0.check(response, &self.url("")).await.map_err(|error| match error.code() {
            ErrorCode::NotFound => {
                error.with_hint("check its name; some registries need the repository to be made first")
            }
            _ => error,
        })?;
        self.next_location(name, &response)
    }

    /// Sends all of a blob in one request, as Docker does, since not every registry takes one in chunks.
    pub(crate) async fn send(&self, name: &str, upload: &BlobUpload, size: u64, body: Body) -> Result<BlobUpload> {
        let response = self.call(name, Method::PATCH, upload.0.clone(), BYTES, size, body).await?;
        self.next_location(name, &response)
    }

    /// Ends an upload. The registry refuses it unless the bytes that it got have this hash.
    pub(crate) async fn complete(&self, name: &str, upload: &BlobUpload, sha256: &str) -> Result<()> {
        let mut url = upload.0.clone();
        url.query_pairs_mut().append_pair("digest", &format!("sha256:{sha256}"));
        self.call(name, Method::PUT, url, BYTES, 0, "".into()).await.map(drop)
    }

    pub(crate) async fn abort(&self, upload: &BlobUpload) -> Result<()> {
        self.call("", Method::DELETE, upload.0.clone(), BYTES, 0, "".into()).await.map(drop)
    }

    /// Points the tag at a manifest, all of whose blobs must be there.
    pub(crate) async fn put_manifest(&self, text: &str) -> Result<()> {
        let url = self.0.route(&format!("manifests/{}", self.0.reference.version()));
        self.call("", Method::PUT, url, modelpack::MANIFEST_TYPE, text.len() as u64, text.to_owned().into())
            .await
            .map(drop)
    }

    /// Sends a request with a body. That cannot be sent twice, so after a challenge the error asks for a retry.
    async fn call(
        &self,
        name: &str,
        method: Method,
        url: Url,
        kind: &'static str,
        size: u64,
        body: Body,
    ) -> Result<Response> {
        let authorization = if self.0.is_own(&url) { self.0.authorizer.header().await? } else { None };
        let mut request = Request::new(method, url);
        request.headers_mut().extend([(CONTENT_TYPE, HeaderValue::from_static(kind)), (CONTENT_LENGTH, size.into())]);
        request.headers_mut().extend(authorization.clone().map(|value| (AUTHORIZATION, value)));
        *request.body_mut() = Some(body);
        let response = self.0.client.send(request).await?;
        if let Some(challenge) = self.0.challenge(&response)
            && self.0.authorizer.renew(challenge, authorization.as_ref()).await?
        {
            let message = format!("the registry asked for new credentials for {}", self.url(name));
            return Err(Error::from_fault(Fault::Transient, message));
        }
        if response.status() == 413 {
            let message = format!("{} is larger than the registry takes (HTTP 413)", self.url(name));
            let hint = "split the model into smaller shards, or raise the limit of the registry or its proxy";
            return Err(Error::new(ErrorCode::TooLarge, message, hint));
        }
        self.0.check(response, &self.url(name)).await
    }

    fn next_location(&self, name: &str, response: &Response) -> Result<BlobUpload> {
        let next = net::header(response, "location").and_then(|location| response.url().join(location).ok());
        let is_as_secure = |next: &Url| next.scheme() == "https" || next.scheme() == response.url().scheme();
        next.filter(is_as_secure).map(BlobUpload).ok_or_else(|| {
            let message = format!("the registry gives no secure address to upload {} to", self.url(name));
            Error::new(ErrorCode::Io, message, "check that any proxy before it sets X-Forwarded-Proto")
        })
    }
}
