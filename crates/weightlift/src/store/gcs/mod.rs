//! Google Cloud Storage, through its JSON API.
//!
//! An object's generation is used as its ETag, since the real ETag also changes when only the metadata does.

mod credentials;
pub(super) mod write;

use std::sync::Arc;

use async_trait::async_trait;
use credentials::Credentials;
use reqwest::header::{CONTENT_LENGTH, ETAG, HeaderMap, HeaderValue, IF_MATCH, LAST_MODIFIED};
use reqwest::{Method, Request, Response};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use super::net::{self, Client, Remote, Service, Validators, listing};
use super::renewal::Renewing;
use super::write::Payload;
use super::{Listing, Object, StorageOptions, Store, oauth};
use crate::base::env;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::shown;

pub(super) async fn connect(bucket: &str, options: &StorageOptions) -> Result<Arc<dyn Store>> {
    Ok(Arc::new(Remote::new(Gcs::new(bucket, options, false).await?)))
}

/// The project that pays for requests: the one that the options name or, with `requester_pays`, the environment's.
fn billing_project(options: &StorageOptions) -> Result<Option<String>> {
    let given = options.text("billing_project");
    if given.is_some() || !options.switch("requester_pays")? {
        return Ok(given);
    }
    let from_env = env::GOOGLE_CLOUD_QUOTA_PROJECT.text().or_else(|| env::GOOGLE_CLOUD_PROJECT.text());
    let hint = "set the storage option `billing_project`, or GOOGLE_CLOUD_PROJECT";
    from_env.map(Some).ok_or_else(|| Error::invalid("requester_pays is set, and no project is named to pay", hint))
}

/// One bucket in Google Cloud Storage.
struct Gcs {
    bucket: String,
    endpoint: Url,
    billing_project: Option<String>,
    tokens: Renewing<Credentials>,
    /// Whether the user asked for requests with no credentials.
    anonymous: bool,
    client: Client,
    /// Whether it is a destination, which needs more permissions.
    writes: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GcsListingPage {
    /// Requiring it keeps any other JSON from passing as an empty listing.
    #[serde(rename = "kind")]
    _kind: String,
    items: Option<Vec<Item>>,
    prefixes: Option<Vec<String>>,
    next_page_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Item {
    name: String,
    #[serde(deserialize_with = "number")]
    size: u64,
    #[serde(deserialize_with = "number")]
    generation: u64,
    content_encoding: Option<String>,
}

/// Deserialises a number that may be written as a string, as the API writes 64-bit ones.
fn number<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let value = Value::deserialize(deserializer)?;
    value.as_u64().or_else(|| value.as_str()?.parse().ok()).ok_or_else(|| serde::de::Error::custom("not a number"))
}

fn etag(generation: u64) -> Option<HeaderValue> {
    format!("\"{generation}\"").parse().ok()
}

impl Gcs {
    async fn new(bucket: &str, options: &StorageOptions, writes: bool) -> Result<Self> {
        let emulator = env::STORAGE_EMULATOR_HOST.text().or_else(|| env::CLOUD_STORAGE_EMULATOR_ENDPOINT.text());
        let emulator = emulator.map(|host| if host.contains("://") { host } else { format!("http://{host}") });
        let given = options.text("endpoint_url");
        let client = Client::new(options.text("ca_bundle").map(Into::into))?;
        let credentials = Credentials::find(options, given.is_none() && emulator.is_some(), writes, &client).await?;
        let endpoint = given.or(emulator).unwrap_or_else(|| "https://storage.googleapis.com".into());
        Ok(Self {
            bucket: bucket.into(),
            endpoint: net::endpoint(
                "the GCS endpoint",
                endpoint.trim_end_matches('/').trim_end_matches("/storage/v1"),
            )?,
            billing_project: billing_project(options)?,
            tokens: Renewing::new(credentials),
            anonymous: options.switch("anonymous")?,
            client,
            writes,
        })
    }

    /// The URL of the bucket's objects or of one of them, in the API under `root`.
    fn locate(&self, root: &str, name: Option<&str>) -> Url {
        let mut url = net::append_path(&self.endpoint, &format!("{root}/b/{}/o", self.bucket));
        if let Some(name) = name {
            url.set_path(&format!("{}/{}", url.path(), net::encode(name)));
        }
        url
    }

    async fn call(&self, url: Url, query: &[(&str, &str)], path: &str, headers: HeaderMap) -> Result<Response> {
        self.request(Method::GET, url, query, path, headers, None).await
    }

    /// Sends an authorised request, and names `path` in any error. Empty fields of the query are left out.
    async fn request(
        &self,
        method: Method,
        mut url: Url,
        query: &[(&str, &str)],
        path: &str,
        headers: HeaderMap,
        payload: Option<&Payload>,
    ) -> Result<Response> {
        let payer = ("userProject", self.billing_project.as_deref().unwrap_or(""));
        url.set_query(Some(&net::query(&[query, &[payer]].concat())));
        let (mut response, origin) = oauth::send(&self.client, &self.tokens, || {
            let mut request = Request::new(method.clone(), url.clone());
            *request.headers_mut() = headers.clone();
            payload.inspect(|payload| payload.attach(&mut request));
            request
        })
        .await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let body = net::read_body(&mut response).await.unwrap_or_default();
        Err(self.explain(&response, &body, path, origin))
    }

    /// The error for an unsuccessful reply. `origin` is where the request's token came from, if it had one.
    ///
    /// The server's message is searched but never shown, since it may repeat what was sent.
    fn explain(&self, response: &Response, body: &[u8], path: &str, origin: Option<String>) -> Error {
        let what = self.url(path);
        let body_text = String::from_utf8_lossy(body).to_ascii_lowercase();
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let reason = json["error"]["errors"][0]["reason"].as_str();
        let hint = match (response.status().as_u16(), origin) {
            (400, _) if self.billing_project.is_none() && body_text.contains("requester pays") => {
                let message = format!("access to {what} is denied: its bucket bills the requester");
                let hint = "set the storage option `billing_project` to the project that pays";
                return Error::new(ErrorCode::AccessDenied, message, hint);
            }
            (400, _) if self.billing_project.is_some() && body_text.contains("project") => {
                return Error::invalid(
                    format!("the server refuses the project that is to pay for {what}"),
                    "check `billing_project`",
                );
            }
            // A download's error is plain text, with no reason.
            (400, _)
                if body_text.contains("customer-supplied encryption key")
                    || body_text.contains("customerencryptionkey") =>
            {
                let message = format!("{what} is encrypted with a customer-supplied key");
                return Error::new(ErrorCode::Unsupported, message, "rewrite it under a Cloud KMS key");
            }
            // This status otherwise means that the object has been replaced.
            (412, _) if reason == Some("orgPolicyConstraintFailed") => {
                let message = format!("a policy of the organisation forbids the request for {what}");
                return Error::new(ErrorCode::AccessDenied, message, "Cloud Audit Logs name the constraint");
            }
            (400 | 409, _) if body_text.contains("crc32c") => return net::checksum::mismatch(&what),
            (404, _) if body_text.contains("bucket does not exist") => {
                return Error::new(
                    ErrorCode::NotFound,
                    format!("there is no bucket {}", self.bucket),
                    "create it, or check its spelling",
                );
            }
            (_, None) if self.anonymous => {
                "the request had no credentials; leave the storage option `anonymous` out".into()
            }
            (_, None) => "the request had no credentials; set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth \
                          application-default login`, or give the machine a service account"
                .into(),
            (401, Some(origin)) => format!("the token from {origin} is wrong or has expired; get a new one"),
            (_, Some(origin)) if body_text.contains("serviceusage") => {
                format!(
                    "give the account from {origin} the role roles/serviceusage.serviceUsageConsumer on the project \
                     that pays"
                )
            }
            (_, Some(origin)) if self.writes => format!(
                "give the account from {origin} the role roles/storage.objectUser on the bucket, and a scope that \
                 covers writing to storage"
            ),
            (_, Some(origin)) => format!(
                "give the account from {origin} the role roles/storage.objectViewer on the bucket, and a scope that \
                 covers storage; for a public bucket, set the storage option `anonymous`"
            ),
        };
        net::status_error(response, &what, reason, &hint)
    }

    /// Fails for an object that is stored gzipped. GCS decompresses it while sending, and so ignores ranges and gives
    /// no size.
    fn refuse_gzip(&self, path: &str, encoding: Option<&str>) -> Result<()> {
        if encoding.is_none_or(|encoding| !encoding.to_ascii_lowercase().contains("gzip")) {
            return Ok(());
        }
        Err(Error::new(
            ErrorCode::Unsupported,
            format!("{} is stored with `Content-Encoding: gzip`, so it cannot be read in ranges", self.url(path)),
            "upload it again uncompressed: without -z, -Z, --gzip-local or --gzip-local-all",
        ))
    }

    /// Fetches the object's metadata, and returns it as the reply to a HEAD request, which the API lacks.
    async fn head_from_metadata(&self, path: &str) -> Result<Response> {
        let response = self.call(self.locate("storage/v1", Some(path)), &[], path, HeaderMap::new()).await?;
        let item: Item = json(response).await?;
        self.refuse_gzip(path, item.content_encoding.as_deref())?;
        let mut head = http::Response::new("");
        head.headers_mut().insert(CONTENT_LENGTH, item.size.into());
        head.headers_mut().extend(etag(item.generation).map(|etag| (ETAG, etag)));
        Ok(head.into())
    }

    /// Requests the object's bytes. It sends `If-Match` as a generation, and returns the reply's generation as its
    /// ETag.
    async fn download(&self, path: &str, mut headers: HeaderMap) -> Result<Response> {
        let pinned = headers.remove(IF_MATCH);
        let generation = pinned.as_ref().and_then(|etag| etag.to_str().ok()).unwrap_or("").trim_matches('"');
        let query = [("alt", "media"), ("ifGenerationMatch", generation)];
        let mut response = self.call(self.locate("download/storage/v1", Some(path)), &query, path, headers).await?;
        for name in ["x-goog-stored-content-encoding", "content-encoding"] {
            self.refuse_gzip(path, net::header(&response, name))?;
        }
        let sent = net::header(&response, "x-goog-generation").and_then(|text| etag(text.parse().ok()?));
        let headers = response.headers_mut();
        headers.remove(ETAG);
        headers.remove(LAST_MODIFIED);
        headers.extend(sent.map(|etag| (ETAG, etag)));
        Ok(response)
    }
}

#[async_trait]
impl Service for Gcs {
    fn url(&self, path: &str) -> String {
        shown(&super::join(&format!("gs://{}", self.bucket), path))
    }

    fn site(&self) -> Option<String> {
        // A bucket's location is not told to those who may only use its objects.
        Some(self.locate("storage/v1", None).into())
    }

    fn address(&self, path: &str) -> Option<String> {
        Some(self.locate("storage/v1", Some(path)).into())
    }

    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>> {
        let prefix = super::folder_prefix(folder);
        let query = [
            ("delimiter", "/"),
            ("fields", "kind,items(name,size,generation),prefixes,nextPageToken"),
            ("pageToken", page.unwrap_or("")),
            ("prefix", &prefix),
        ];
        let response = self.call(self.locate("storage/v1", None), &query, folder, HeaderMap::new()).await?;
        let page: GcsListingPage = json(response).await?;
        let files = page.items.into_iter().flatten().map(|item| Object {
            path: item.name,
            size: item.size,
            version: Validators::listed(Some(&item.generation.to_string())),
        });
        let next_page = page.next_page_token.filter(|token| !token.is_empty());
        Ok(Some(listing::direct_children(&prefix, files, page.prefixes.into_iter().flatten(), next_page)))
    }

    async fn send(&self, _: Method, path: &str, object: Option<&Object>, headers: HeaderMap) -> Result<Response> {
        if object.is_some() { self.download(path, headers).await } else { self.head_from_metadata(path).await }
    }
}

async fn json<T: DeserializeOwned>(mut response: Response) -> Result<T> {
    serde_json::from_slice(&net::read_body(&mut response).await?).map_err(|error| {
        listing::not_a_listing(&response, &error.to_string())
            .with_hint("check that the endpoint serves the JSON API of Cloud Storage")
    })
}
