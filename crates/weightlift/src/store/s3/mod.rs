//! Amazon S3 and the servers that speak its protocol.

mod credentials;
mod profiles;
mod providers;
mod settings;
pub(super) mod write;

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use async_trait::async_trait;
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{self as sigv4, SignableBody, SignableRequest, SigningSettings};
use aws_sigv4::sign::v4::SigningParams;
use profiles::Profiles;
use providers::Providers;
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, Request, Response};
use settings::S3Settings;
use url::Url;

use super::net::{self, Client, Remote, Service, xml};
use super::renewal::Renewing;
use super::write::Payload;
use super::{Listing, Object, StorageOptions, Store};
use crate::base::error::{Error, ErrorCode, Fault, Result};
use crate::base::memory::lock;
use crate::base::text::shown;

pub(super) async fn connect(bucket: &str, options: &StorageOptions) -> Result<Arc<dyn Store>> {
    Ok(Arc::new(Remote::new(S3::new(bucket, options).await?)))
}

/// One bucket on an S3 server.
struct S3 {
    bucket: String,
    settings: S3Settings,
    /// The configured region, until the server names the bucket's own.
    region: Mutex<String>,
    credentials: Renewing<Option<Providers>>,
    client: Client,
    /// Whether it is a destination, which needs more permissions.
    writes: bool,
}

impl S3 {
    async fn new(bucket: &str, options: &StorageOptions) -> Result<Self> {
        let profiles = Profiles::load(options.text("profile")).await?;
        let settings = S3Settings::new(options, &profiles.parsed)?;
        let client = Client::new(settings.ca_bundle.clone())?;
        let credentials = Renewing::new(Providers::new(options, profiles, &settings.region, &client).await?);
        let region = Mutex::new(settings.region.clone());
        Ok(Self { bucket: bucket.into(), settings, region, credentials, client, writes: false })
    }

    /// Sends a request to the URL that `locate` makes from the bucket's, and names `path` in any error.
    ///
    /// It retries once if the server names another region, and once if the credentials have expired.
    async fn call(
        &self,
        method: Method,
        path: &str,
        locate: impl Fn(&Url) -> Url,
        headers: HeaderMap,
        payload: Option<&Payload>,
    ) -> Result<Response> {
        let mut changed_region = false;
        let mut renewed = false;
        loop {
            let region = lock(&self.region).clone();
            let credentials = self.credentials.get().await?;
            let mut request = Request::new(method.clone(), locate(&self.settings.bucket_url(&self.bucket, &region)?));
            *request.headers_mut() = headers.clone();
            payload.inspect(|payload| payload.attach(&mut request));
            if self.settings.requester_pays {
                request.headers_mut().insert("x-amz-request-payer", HeaderValue::from_static("requester"));
            }
            if let Some(credentials) = &credentials {
                sign(&mut request, credentials.clone(), &region).ok_or_else(|| {
                    Error::invalid("the AWS credentials hold a character that no key has", "copy them again")
                })?;
            }
            let mut response = self.client.send(request).await?;
            if response.status().is_success() {
                return Ok(response);
            }
            let error_reply = xml::ErrorReply::read(&mut response).await;
            let bucket_region = net::header(&response, "x-amz-bucket-region").or(error_reply.region.as_deref());
            let misdirected = matches!(response.status().as_u16(), 301 | 307 | 400) && !changed_region;
            let new_region = bucket_region.filter(|name| misdirected && *name != region && settings::is_region(name));
            if let Some(new_region) = new_region {
                *lock(&self.region) = new_region.into();
                changed_region = true;
            } else if let Some(stale) = credentials.as_ref().filter(|_| is_stale_token(&error_reply) && !renewed) {
                self.credentials.invalidate(stale).await;
                renewed = true;
            } else {
                return Err(self.explain(&response, path, &error_reply, credentials.is_some()));
            }
        }
    }

    /// The error for an unsuccessful reply. `signed` is whether the request had credentials.
    fn explain(&self, response: &Response, path: &str, error_reply: &xml::ErrorReply, signed: bool) -> Error {
        let what = self.url(path);
        let code = error_reply.code.as_deref();
        let denied = |hint| {
            Error::new(
                ErrorCode::AccessDenied,
                format!("access to {what} is denied ({})", code.unwrap_or_default()),
                hint,
            )
        };
        match code.unwrap_or_default() {
            "NoSuchBucket" => Error::new(
                ErrorCode::NotFound,
                format!("there is no bucket {} at {}", self.bucket, response.url().origin().ascii_serialization()),
                "check its spelling; for a server other than AWS, set AWS_ENDPOINT_URL",
            ),
            "InvalidAccessKeyId" => {
                denied("check AWS_ACCESS_KEY_ID; for a server other than AWS, set AWS_ENDPOINT_URL")
            }
            "SignatureDoesNotMatch" => denied("check AWS_SECRET_ACCESS_KEY, and that no proxy rewrites requests"),
            "RequestTimeTooSkewed" => denied("set this machine's clock"),
            "InvalidObjectState" => denied("the object is archived; restore it first"),
            "RequestTimeout" => Error::from_fault(Fault::Transient, format!("the server timed out on {what}")),
            "BadDigest" | "XAmzContentChecksumMismatch" => net::checksum::mismatch(&what),
            "ConditionalRequestConflict" => Error::changed(what),
            "IncompleteBody" | "OperationAborted" => {
                Error::from_fault(Fault::Transient, format!("the server broke off the upload of {what}"))
            }
            _ if self.writes && response.status() == 501 => Error::new(
                ErrorCode::Unsupported,
                format!("the server lacks a part of S3 that the upload of {what} needs (HTTP 501)"),
                "check that the endpoint is an S3 server that takes multipart uploads",
            ),
            _ if is_stale_token(error_reply) => denied("the session token is expired or wrong; log in again"),
            _ if signed && self.writes => net::status_error(
                response,
                &what,
                code,
                "allow s3:PutObject, s3:GetObject, s3:DeleteObject, s3:ListBucket, s3:AbortMultipartUpload and \
                 s3:ListBucketMultipartUploads, and kms:GenerateDataKey and kms:Decrypt for a KMS key",
            ),
            _ if signed => net::status_error(
                response,
                &what,
                code,
                "allow s3:GetObject and s3:ListBucket, and kms:Decrypt for a KMS key; for a requester-pays bucket, set \
                 the storage option `requester_pays`; for a public one, `anonymous`",
            ),
            _ => net::status_error(
                response,
                &what,
                code,
                "the request had no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or \
                 give the machine a role (a container on EC2 needs a metadata hop limit of 2)",
            ),
        }
    }
}

fn is_stale_token(error_reply: &xml::ErrorReply) -> bool {
    matches!(
        error_reply.code.as_deref(),
        Some("ExpiredToken" | "TokenRefreshRequired" | "InvalidToken" | "InvalidTokenId")
    )
}

#[async_trait]
impl Service for S3 {
    fn url(&self, path: &str) -> String {
        shown(&super::join(&format!("s3://{}", self.bucket), path))
    }

    fn site(&self) -> Option<String> {
        Some(format!("s3\n{}\n{}", self.settings.server(), lock(&self.region)))
    }

    fn address(&self, path: &str) -> Option<String> {
        Some(format!("{}\n{}/{path}", self.settings.server(), self.bucket))
    }

    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>> {
        let response = self
            .call(Method::GET, folder, |bucket| xml::list_url(bucket, folder, page), HeaderMap::new(), None)
            .await?;
        xml::listing(response, folder).await.map(Some)
    }

    async fn send(&self, method: Method, path: &str, _: Option<&Object>, headers: HeaderMap) -> Result<Response> {
        self.call(method, path, |bucket| net::append_path(bucket, path), headers, None).await
    }
}

/// Adds a Signature Version 4 to the request. Returns `None` if it cannot be signed.
fn sign(request: &mut Request, credentials: Credentials, region: &str) -> Option<()> {
    let mut settings = SigningSettings::default();
    settings.percent_encoding_mode = sigv4::PercentEncodingMode::Single;
    settings.uri_path_normalization_mode = sigv4::UriPathNormalizationMode::Disabled;
    settings.payload_checksum_kind = sigv4::PayloadChecksumKind::XAmzSha256;
    let identity = credentials.into();
    let params = SigningParams::builder().identity(&identity).region(region).name("s3").time(SystemTime::now());
    let params = params.settings(settings).build().ok()?.into();
    // Proxies and CDNs may rewrite `Range` and `If-Match`, so only the headers that must be signed are.
    let signed = request.headers().iter().filter(|(name, _)| name.as_str().starts_with("x-amz-"));
    let signed = signed.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
    // An upload's signed checksum stands for its body, which saves hashing that a second time.
    let body = if request.body().is_some() { SignableBody::UnsignedPayload } else { SignableBody::empty() };
    let signable = SignableRequest::new(request.method().as_str(), request.url().as_str(), signed, body);
    let (instructions, _) = sigv4::sign(signable.ok()?, &params).ok()?.into_parts();
    for header in instructions.into_parts().0 {
        let mut value = HeaderValue::from_str(header.value()).ok()?;
        value.set_sensitive(true);
        request.headers_mut().insert(header.name(), value);
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn identity(endpoint: &str, bucket: &str, path: &str, etag: Option<&str>) -> Option<String> {
        let options = [("endpoint_url", endpoint), ("anonymous", "true"), ("profile", "default")];
        let options = StorageOptions::new(&options.map(|(name, value)| (name.into(), value.into())).into()).unwrap();
        let object = Object { path: path.into(), size: 1, version: net::Validators::listed(etag) };
        connect(bucket, &options).await.unwrap().identity(&object).map(|identity| identity.digest())
    }

    #[tokio::test]
    async fn an_identity_is_a_server_a_key_and_a_strong_tag() {
        let here = "http://127.0.0.1:1";
        let there = "http://127.0.0.1:2";
        let first = identity(here, "b", "k", Some("1")).await.unwrap();
        assert_eq!(identity(here, "b", "k", Some("\"1\"")).await.unwrap(), first);
        for (endpoint, bucket, key, etag) in
            [(there, "b", "k", "1"), (here, "c", "k", "1"), (here, "b", "l", "1"), (here, "b", "k", "2")]
        {
            assert_ne!(identity(endpoint, bucket, key, Some(etag)).await.unwrap(), first);
        }
        for etag in [None, Some(""), Some("W/\"1\"")] {
            assert_eq!(identity(here, "b", "k", etag).await, None);
        }
    }
}
