//! Sends signed requests to one bucket, in whichever region it turns out to be.

use std::sync::Mutex;

use aws_credential_types::Credentials;
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, Request, Response};
use url::Url;

use super::bucket::Bucket;
use super::refusal::Refusal;
use super::region::is_region;
use super::signature::{Scope, sign};
use super::{Profiles, Providers, S3Settings, customer_key};
use crate::base::error::{Error, Fault, Result};
use crate::base::memory::lock;
use crate::base::text::shown;
use crate::store::net::{self, Client};
use crate::store::renewal::{Provider, Renewing};
use crate::store::write::Payload;
use crate::store::{StorageOptions, join};

pub(super) struct Connection {
    pub(super) bucket: Bucket,
    pub(super) settings: S3Settings,
    /// The configured region, until the server names the bucket's own.
    region: Mutex<String>,
    /// The user's own credentials.
    pub(super) credentials: Renewing<Option<Providers>>,
    /// The headers that give an object's key for SSE-C, if there is one.
    pub(super) customer_key: HeaderMap,
    pub(super) client: Client,
    /// Whether the user asked for unsigned requests.
    pub(super) anonymous: bool,
    /// Whether it is a destination, which needs more permissions.
    pub(super) writes: bool,
}

/// A request that is yet to be addressed and signed.
pub(super) struct Call<'a> {
    pub(super) method: Method,
    /// Makes its URL from the bucket's.
    pub(super) locate: &'a (dyn Fn(&Url) -> Url + Sync),
    pub(super) headers: HeaderMap,
    pub(super) payload: Option<&'a Payload>,
}

/// What a server answered, as opposed to the failure to get an answer.
pub(super) type Answer = Result<Response, Box<Refusal>>;

impl Connection {
    pub(super) async fn new(bucket: &str, options: &StorageOptions, writes: bool) -> Result<Self> {
        let bucket = Bucket::parse(bucket)?;
        let profiles = Profiles::load(options.text("profile")).await?;
        let mut settings = S3Settings::new(options, &profiles.parsed)?;
        if let Some(region) = bucket.own_region() {
            settings.region = region.into();
        }
        let client = Client::spreading(settings.ca_bundle.clone())?;
        Ok(Self {
            bucket,
            region: Mutex::new(settings.region.clone()),
            credentials: Renewing::new(Providers::new(options, profiles, &settings, &client).await?),
            customer_key: customer_key::headers(options, &settings)?,
            settings,
            client,
            anonymous: options.switch("anonymous")?,
            writes,
        })
    }

    /// The name of `path` for use in messages.
    pub(super) fn url(&self, path: &str) -> String {
        shown(&join(&format!("s3://{}", self.bucket.name), path))
    }

    pub(super) fn region(&self) -> String {
        lock(&self.region).clone()
    }

    /// Sends a request that is signed with `credentials`, which with `is_session` are those of an S3 Express session.
    ///
    /// It retries once if the server names another region, and once if the credentials have expired.
    pub(super) async fn send(
        &self,
        call: &Call<'_>,
        credentials: &Renewing<impl Provider<Credentials = Credentials>>,
        is_session: bool,
    ) -> Result<Answer> {
        let mut may_change_region = self.bucket.own_region().is_none();
        let mut may_renew = true;
        loop {
            let region = self.region();
            let mut request =
                Request::new(call.method.clone(), (call.locate)(&self.bucket.url(&self.settings, &region)?));
            *request.headers_mut() = call.headers.clone();
            call.payload.inspect(|payload| payload.attach(&mut request));
            if self.settings.requester_pays {
                request.headers_mut().insert("x-amz-request-payer", HeaderValue::from_static("requester"));
            }
            let current = credentials.get().await?;
            if let Some(current) = &current {
                sign(&mut request, current, Scope { service: self.bucket.service(), region: &region, is_session })?;
            }
            let response = self.client.send(request).await.map_err(|error| self.with_region_hint(error))?;
            if response.status().is_success() {
                return Ok(Ok(response));
            }
            let refusal = Refusal::read(response, current.is_some()).await;
            let is_misdirected = matches!(refusal.status(), 301 | 302 | 307 | 400) && may_change_region;
            let named = net::header(&refusal.response, "x-amz-bucket-region").or(refusal.reply.region.as_deref());
            if let Some(named) = named.filter(|named| is_misdirected && *named != region && is_region(named)) {
                *lock(&self.region) = named.into();
                may_change_region = false;
            } else if let Some(stale) = current.as_ref().filter(|_| refusal.is_stale_token() && may_renew) {
                credentials.invalidate(stale).await;
                may_renew = false;
            } else {
                return Ok(Err(refusal));
            }
        }
    }

    /// A directory bucket has a host only in its own region, so in any other there is no server to name the right one.
    fn with_region_hint(&self, error: Error) -> Error {
        if error.fault() != Some(Fault::Unreachable) || !self.bucket.is_directory() || self.settings.endpoint.is_some()
        {
            return error;
        }
        let hint = format!("check that the bucket's zone is in the region {}; else {}", self.region(), error.hint());
        error.with_hint(hint)
    }
}
