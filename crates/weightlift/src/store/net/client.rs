//! The HTTP client. It retries nothing and follows no redirect by itself.

use std::path::PathBuf;

use bytes::Bytes;
use reqwest::header::{ACCEPT_ENCODING, HeaderMap, HeaderValue};
use reqwest::{Request, Response};

use super::{redacted, tls};
use crate::base::error::{Error, ErrorCode, Fault, Result};
use crate::base::limits;
use crate::base::text::{Size, causes};

/// An HTTP client that uses the configured proxies, except for loopback and metadata addresses.
#[derive(Debug, Clone)]
pub struct Client {
    proxied: reqwest::Client,
    /// The client for metadata services, which a proxy cannot reach and whose replies it must not see.
    unproxied: reqwest::Client,
}

impl Client {
    /// Makes a client that trusts the system's root certificates, and those in `ca_bundle`.
    pub fn new(ca_bundle: Option<PathBuf>) -> Result<Self> {
        Self::with(ca_bundle, reqwest::Client::builder)
    }

    /// As [`Self::new`], for a service whose addresses all serve the same, and should share the connections.
    #[cfg(feature = "s3")]
    pub(crate) fn spreading(ca_bundle: Option<PathBuf>) -> Result<Self> {
        let resolver = std::sync::Arc::new(super::spread::SpreadingResolver::default());
        Self::with(ca_bundle, || reqwest::Client::builder().dns_resolver(std::sync::Arc::clone(&resolver)))
    }

    fn with(ca_bundle: Option<PathBuf>, base: impl Fn() -> reqwest::ClientBuilder) -> Result<Self> {
        let tls = tls::config(ca_bundle.map(crate::base::env::expand_home))?;
        let builder = || {
            base()
                .tls_backend_preconfigured(tls.clone())
                .user_agent(concat!("weightlift/", env!("CARGO_PKG_VERSION")))
                .default_headers(HeaderMap::from_iter([(ACCEPT_ENCODING, HeaderValue::from_static("identity"))]))
                .redirect(reqwest::redirect::Policy::none())
                .retry(reqwest::retry::never())
                // HTTP/2 would put every request on one connection, and stores limit each connection's speed.
                .http1_only()
        };
        let failed =
            |error| Error::invalid(format!("cannot set up HTTP: {}", causes(&error)), "check the proxy settings");
        Ok(Self {
            proxied: builder().build().map_err(failed)?,
            unproxied: builder().no_proxy().build().map_err(failed)?,
        })
    }

    /// Sends a request, and returns the reply whatever its status.
    pub async fn send(&self, request: Request) -> Result<Response> {
        let is_local = match request.url().host() {
            Some(url::Host::Ipv4(address)) => address.is_link_local() || address.is_loopback(),
            Some(url::Host::Ipv6(address)) => address.segments()[..2] == [0xfd00, 0xec2] || address.is_loopback(),
            Some(url::Host::Domain(name)) => name == "metadata.google.internal" || name == "localhost",
            None => false,
        };
        let url = request.url().clone();
        let client = if is_local { &self.unproxied } else { &self.proxied };
        client.execute(request).await.map_err(|error| transport_error(&url, error))
    }

    /// The `Authorization` header for the user and password in `url`, if it has them.
    pub(crate) fn basic_authorization(&self, url: &url::Url) -> Option<HeaderValue> {
        self.proxied.get(url.clone()).build().ok()?.headers_mut().remove(reqwest::header::AUTHORIZATION)
    }

    /// Sends a credential library's request, and reads the whole reply.
    #[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
    pub(crate) async fn exchange(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
        let request = Request::try_from(request)
            .map_err(|_| Error::invalid("a credential service's URL is not valid", "check the credential settings"))?;
        let mut response = self.send(request).await?;
        let mut reply = http::Response::new(());
        *reply.status_mut() = response.status();
        *reply.headers_mut() = response.headers().clone();
        let bytes = read_body(&mut response).await?;
        Ok(reply.map(|()| bytes))
    }
}

pub(super) async fn next_chunk(response: &mut Response) -> Result<Option<Bytes>> {
    response.chunk().await.map_err(|error| transport_error(response.url(), error))
}

/// Reads the whole body of a reply that is not a file, such as a listing. It fails beyond [`limits::REPLY_BYTES`].
pub(crate) async fn read_body(response: &mut Response) -> Result<Bytes> {
    let mut bytes = Vec::new();
    while let Some(chunk) = next_chunk(response).await? {
        bytes.extend_from_slice(&chunk);
        if bytes.len() > limits::REPLY_BYTES {
            let message =
                format!("{} sent a reply of over {}", redacted(response.url()), Size(limits::REPLY_BYTES as u64));
            return Err(Error::new(ErrorCode::TooLarge, message, "check that the endpoint is the right one"));
        }
    }
    Ok(bytes.into())
}

/// Converts reqwest's error to ours, which is retryable unless TLS or the proxy refused the connection.
fn transport_error(url: &url::Url, error: reqwest::Error) -> Error {
    let server = url.origin().ascii_serialization();
    let error = error.without_url();
    if let Some(refused) = tls::explain(&server, &error).filter(|_| error.is_connect()) {
        return refused;
    }
    let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), causes);
    if cause.contains("proxy authorization required") {
        let message = format!("the proxy refused a tunnel to {server} (HTTP 407)");
        Error::new(ErrorCode::AccessDenied, message, "put its password in the proxy's URL")
    } else if error.is_connect() {
        Error::from_fault(Fault::Unreachable, format!("cannot connect to {server}: {cause}"))
    } else {
        Error::from_fault(Fault::Transient, format!("the connection for {} broke: {cause}", redacted(url)))
    }
}
