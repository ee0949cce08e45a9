//! Azure Blob Storage. Accounts with a hierarchical namespace are read through the same API.

mod entra;
mod listing;
mod settings;
pub(super) mod write;

use std::sync::Arc;

use async_trait::async_trait;
use entra::Entra;
use reqsign_azure_storage::{Credential, RequestSigner};
use reqsign_core::SignRequest;
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, Request, Response};
use settings::{AzureSettings, Secret};
use url::Url;

use super::net::{self, Client, Remote, Service};
use super::renewal::Renewing;
use super::write::Payload;
use super::{Listing, Object, StorageOptions, Store, oauth};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::shown;
use crate::store::source::AzureSource;

/// The first version whose listings can carry every blob name. A later one would exclude older emulators.
const API_VERSION: &str = "2021-02-12";

pub(super) fn connect(source: &AzureSource, options: &StorageOptions) -> Result<Arc<dyn Store>> {
    Ok(Arc::new(Remote::new(Azure::new(source, options)?)))
}

/// One container in Azure Blob Storage.
struct Azure {
    /// The container, as the user wrote it.
    root: String,
    container: Url,
    access: Access,
    /// Whether the user asked for requests with no credentials.
    anonymous: bool,
    client: Client,
    /// Whether it is a destination, which needs more permissions.
    writes: bool,
}

/// How requests are authorised.
enum Access {
    Secret(Secret),
    Entra(Box<Renewing<Entra>>),
}

impl Azure {
    fn new(source: &AzureSource, options: &StorageOptions) -> Result<Self> {
        let AzureSettings { endpoint, secret } = AzureSettings::load(source, options)?;
        let client = Client::new(options.text("ca_bundle").map(Into::into))?;
        let access = match secret {
            Some(secret) => Access::Secret(secret),
            None => Access::Entra(Box::new(Renewing::new(Entra::find(options, &client)?))),
        };
        let container = net::append_path(&endpoint, &source.container);
        Ok(Self {
            root: source.root.clone(),
            container,
            access,
            anonymous: options.switch("anonymous")?,
            client,
            writes: false,
        })
    }

    /// Sends an authorised request, and turns an unsuccessful reply into an error that names `path`.
    async fn call(
        &self,
        method: Method,
        mut url: Url,
        path: &str,
        mut headers: HeaderMap,
        payload: Option<&Payload>,
    ) -> Result<Response> {
        headers.insert("x-ms-version", HeaderValue::from_static(API_VERSION));
        if let Access::Secret(Secret::Sas { query, .. }) = &self.access {
            let own = url.query().map(|own| format!("{own}&")).unwrap_or_default();
            url.set_query(Some(&format!("{own}{query}")));
        }
        let request = || {
            let mut request = Request::new(method.clone(), url.clone());
            *request.headers_mut() = headers.clone();
            payload.inspect(|payload| payload.attach(&mut request));
            request
        };
        let (response, identity) = match &self.access {
            Access::Entra(tokens) => oauth::send(&self.client, tokens, request).await?,
            Access::Secret(Secret::Sas { .. }) => (self.client.send(request()).await?, None),
            Access::Secret(Secret::Key { account, key, origin }) => {
                let signed = sign(request(), account, key).await.ok_or_else(|| {
                    Error::invalid(format!("the account key in {origin} is not base64"), "copy the whole key again")
                })?;
                (self.client.send(signed).await?, None)
            }
        };
        if response.status().is_success() { Ok(response) } else { Err(self.explain(&response, path, identity)) }
    }

    /// The error for an unsuccessful reply. `identity` is where the request's token came from, if it had one.
    ///
    /// Only the reply's error code is used, since its message repeats signatures.
    fn explain(&self, response: &Response, path: &str, identity: Option<String>) -> Error {
        let what = self.url(path);
        let code = net::header(response, "x-ms-error-code");
        let hint = match (&self.access, &identity) {
            (Access::Secret(Secret::Key { origin, .. }), _) => format!(
                "check the account key in {origin} and this machine's clock, and that the account allows shared keys \
                 and this network"
            ),
            (Access::Secret(Secret::Sas { origin, .. }), _) if self.writes => format!(
                "check that the SAS in {origin} is whole, has not expired, and allows reading, creating, writing, \
                 deleting and listing (sp=rcwdl)"
            ),
            (Access::Secret(Secret::Sas { origin, .. }), _) => format!(
                "check that the SAS in {origin} is whole, has not expired, and allows reading and listing (sp=rl)"
            ),
            (_, Some(identity)) if response.status() == 401 => {
                format!("the token from {identity} is wrong, expired or from another tenant; get a new one")
            }
            (_, Some(identity)) if self.writes => format!(
                "give the identity from {identity} the role Storage Blob Data Contributor (Owner is not enough), and \
                 check the account's firewall"
            ),
            (_, Some(identity)) => format!(
                "give the identity from {identity} the role Storage Blob Data Reader (Owner is not enough), and check \
                 the account's firewall; for a public container, set the storage option `anonymous`"
            ),
            (_, None) if self.anonymous => {
                "the request had no credentials; leave the storage option `anonymous` out".into()
            }
            (_, None) => {
                "the request had no credentials; set AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_SAS_TOKEN \
                          or AZURE_STORAGE_ACCOUNT_KEY, run `az login`, or give the machine a managed identity"
                    .into()
            }
        };
        let denied = |hint: &str| {
            let message = format!("access to {what} is denied ({})", shown(code.unwrap_or_default()));
            Error::new(ErrorCode::AccessDenied, message, hint)
        };
        let anonymous = matches!(self.access, Access::Entra(_)) && identity.is_none();
        match code.unwrap_or_default() {
            "ContainerNotFound" => Error::new(
                ErrorCode::NotFound,
                format!("there is no container {}", net::redacted(&self.container)),
                "create it, or check its spelling and its account; in az://container/path, the container comes first",
            ),
            "BlobArchived" | "BlobBeingRehydrated" => denied("the blob is archived; rehydrate it first"),
            // Its status is 412, which otherwise means that the blob has been replaced.
            "LeaseIdMissing" => denied("another program holds a lease on the blob; wait for it, or break the lease"),
            "BlobUsesCustomerSpecifiedEncryption" => Error::new(
                ErrorCode::Unsupported,
                format!("{what} is encrypted with a customer-provided key"),
                "copy it to a blob that the account's own keys encrypt",
            ),
            "BlobAlreadyExists" => Error::changed(what),
            "Md5Mismatch" => net::checksum::mismatch(&what),
            "InvalidBlockList" => {
                Error::new(ErrorCode::NotFound, format!("the blocks of {what} have been discarded"), "upload it again")
            }
            "PublicAccessNotPermitted" => denied(&hint),
            // Azure gives an anonymous caller this code for a private container.
            "ResourceNotFound" if anonymous => denied(&hint),
            _ => net::status_error(response, &what, code, &hint),
        }
    }
}

/// Signs a request with the account's shared key.
async fn sign(mut request: Request, account: &str, key: &str) -> Option<Request> {
    let head = http::Request::builder().method(request.method()).uri(request.url().as_str());
    let (mut head, ()) = head.body(()).ok()?.into_parts();
    head.headers = std::mem::take(request.headers_mut());
    let key = Credential::with_shared_key(account, key);
    RequestSigner::new().sign_request(&oauth::offline_context(), &mut head, Some(&key), None).await.ok()?;
    *request.headers_mut() = head.headers;
    Some(request)
}

#[async_trait]
impl Service for Azure {
    fn url(&self, path: &str) -> String {
        shown(&super::join(&self.root, path))
    }

    fn site(&self) -> Option<String> {
        // An account is in one region.
        Some(self.container.join(".").ok()?.into())
    }

    fn address(&self, path: &str) -> Option<String> {
        Some(net::append_path(&self.container, path).into())
    }

    async fn list(&self, folder: &str, page: Option<&str>) -> Result<Option<Listing>> {
        let mut url = self.container.clone();
        let prefix = super::folder_prefix(folder);
        url.set_query(Some(&net::query(&[
            ("comp", "list"),
            ("delimiter", "/"),
            ("marker", page.unwrap_or("")),
            ("prefix", &prefix),
            ("restype", "container"),
        ])));
        let response = self.call(Method::GET, url, folder, HeaderMap::new(), None).await?;
        listing::read(response, &prefix).await.map(Some)
    }

    async fn send(&self, method: Method, path: &str, _: Option<&Object>, headers: HeaderMap) -> Result<Response> {
        let response = self.call(method, net::append_path(&self.container, path), path, headers, None).await?;
        // For a range of an empty blob, Azure answers 416, which becomes this same error. Azurite sends an empty range
        // instead.
        if net::header(&response, "content-range").is_some_and(|range| range.ends_with("/0")) {
            return Err(Error::changed(self.url(path)));
        }
        Ok(response)
    }
}
