//! The chain of AWS credential providers, and the conversion of their errors to ours.

use std::time::Duration;

use aws_config::ecs::EcsCredentialsProvider;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::meta::region::ProvideRegion;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::retry::RetryConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_config::{BehaviorVersion, Region, imds};
use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_smithy_runtime_api::client::http::{HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use bytes::Bytes;

use super::{Profiles, S3Settings};
use crate::base::env;
use crate::base::error::{Error, ErrorCode, Fault, Result};
use crate::base::text::causes;
use crate::store::StorageOptions;
use crate::store::net::Client;

/// Short enough that a silent credential service is named as the cause before the request that waits for it times out.
const CREDENTIAL_TIMEOUT: Duration = Duration::from_secs(5);

/// The sources of AWS credentials, in the order that they are tried.
pub(super) struct Providers {
    /// Explicit keys, or else the chain of profile, web identity and container.
    configured: SharedCredentialsProvider,
    /// EC2's metadata service. The user did not configure it, so a failure usually means only that this is not EC2.
    metadata: Option<ImdsCredentialsProvider>,
}

impl Providers {
    /// Sets up the providers, or returns `None` if the user asked for anonymous requests.
    pub(super) async fn new(
        options: &StorageOptions,
        profiles: Profiles,
        settings: &S3Settings,
        client: &Client,
    ) -> Result<Option<Self>> {
        if options.switch("anonymous")? {
            return Ok(None);
        }
        if let Some(keys) = given_keys(options)? {
            return Ok(Some(Self { configured: SharedCredentialsProvider::new(keys), metadata: None }));
        }
        let connector = SharedHttpConnector::new(Connector(client.clone()));
        let config = ProviderConfig::without_region()
            .with_behavior_version(Some(BehaviorVersion::latest()))
            .with_region(Some(Region::new(settings.region.clone())))
            .with_use_fips(Some(settings.fips))
            .with_use_dual_stack(Some(settings.dual_stack))
            .with_retry_config(RetryConfig::disabled())
            .with_http_client(http_client_fn(move |_, _| connector.clone()));
        // Web identity sees the profile's STS endpoint only if something has made `config` read the files.
        ProvideRegion::region(&ProfileFileRegionProvider::builder().configure(&config).build()).await;

        let profile = ProfileFileCredentialsProvider::builder().configure(&config).profile_files(profiles.files);
        let profile = profile.profile_name(profiles.parsed.selected_profile()).build();
        let configured = CredentialsProviderChain::first_try("profile", profile)
            .or_else("web identity", WebIdentityTokenCredentialsProvider::builder().configure(&config).build())
            .or_else("container", EcsCredentialsProvider::builder().configure(&config).build());
        // The timeout is short, since nothing answers outside EC2, and a load from a public bucket must not wait long.
        let timeout = env::AWS_METADATA_SERVICE_TIMEOUT.parse(crate::base::setting::parse_duration)?;
        let metadata = imds::Client::builder().configure(&config).max_attempts(1);
        let metadata = metadata.operation_attempt_timeout(timeout.unwrap_or(Duration::from_secs(1))).build();
        Ok(Some(Self {
            configured: SharedCredentialsProvider::new(configured),
            metadata: Some(ImdsCredentialsProvider::builder().configure(&config).imds_client(metadata).build()),
        }))
    }

    /// Returns the credentials of the first provider that has any, or `None` if none has.
    pub(super) async fn provide(&self) -> Result<Option<Credentials>> {
        match self.configured.provide_credentials().await {
            Err(CredentialsError::CredentialsNotLoaded(_)) => {}
            outcome => return outcome.map(Some).map_err(|error| explain(&error)),
        }
        let Some(metadata) = &self.metadata else { return Ok(None) };
        match metadata.provide_credentials().await {
            Ok(credentials) => Ok(Some(credentials)),
            // The service throttles when many ranks start at once. They must retry, rather than send unsigned requests.
            Err(error) if cause::<Error>(&error).is_some_and(is_throttle) => Err(explain(&error)),
            Err(error @ CredentialsError::InvalidConfiguration(_)) => Err(explain(&error)),
            Err(_) => Ok(None),
        }
    }
}

fn is_throttle(error: &Error) -> bool {
    matches!(error.fault(), Some(Fault::Throttled(_)))
}

/// Keys from `storage_options`, else from the environment. Both are trimmed: a mounted secret often ends in a newline.
fn given_keys(options: &StorageOptions) -> Result<Option<Credentials>> {
    let pair = |names: &str, id: Option<String>, secret: Option<String>, token| match (id, secret) {
        (Some(id), Some(secret)) => Ok(Some(Credentials::new(id, secret, token, None, "given"))),
        (None, None) => Ok(None),
        _ => Err(Error::invalid(format!("only one of {names} is set"), "set both, or neither")),
    };
    let id = options.text("access_key_id");
    let secret = options.text("secret_access_key");
    let given = pair("access_key_id and secret_access_key", id, secret, options.text("session_token"))?;
    // A profile named in the call wins over keys in the environment, as it does in boto3.
    match env::AWS_ACCESS_KEY_ID.text().filter(|_| given.is_none() && options.text("profile").is_none()) {
        None => Ok(given),
        id => {
            let secret = env::AWS_SECRET_ACCESS_KEY.text();
            let token = env::AWS_SESSION_TOKEN.text().or_else(|| env::AWS_SECURITY_TOKEN.text());
            pair("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", id, secret, token)
        }
    }
}

/// The first error of type `E` in the chain of causes.
fn cause<E: std::error::Error + 'static>(error: &CredentialsError) -> Option<&E> {
    std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source()).find_map(|e| e.downcast_ref())
}

/// Converts a provider's error to ours, keeping timeouts and throttling retryable.
fn explain(error: &CredentialsError) -> Error {
    if let Some(ours) = cause::<Error>(error) {
        return ours.clone().map_message(|message| format!("cannot get AWS credentials: {message}"));
    }
    // The outer layers only say that something failed.
    let mut inner: &(dyn std::error::Error + 'static) = error;
    while let Some(source) = inner.source().filter(|_| inner.is::<CredentialsError>()) {
        inner = source;
    }
    let message = format!("cannot get AWS credentials: {}", causes(inner));
    if matches!(error, CredentialsError::ProviderTimedOut(_)) || message.contains("Throttling") {
        return Error::from_fault(Fault::Transient, message);
    }
    let hint = "check them with `aws sts get-caller-identity`, or renew them with `aws sso login`; for a public \
                bucket, set the storage option `anonymous`";
    Error::new(ErrorCode::AccessDenied, message, hint)
}

/// Lets the credential providers use our client, with its roots and proxies.
#[derive(Debug)]
struct Connector(Client);

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let client = self.0.clone();
        HttpConnectorFuture::new(async move {
            let request = request.try_into_http1x().map_err(|error| ConnectorError::user(error.into()))?;
            let request = request.map(|body| Bytes::copy_from_slice(body.bytes().unwrap_or_default()));
            let response = exchange(&client, request).await.map_err(|error| ConnectorError::io(error.into()))?;
            response.map(SdkBody::from).try_into().map_err(|error| ConnectorError::other(Box::new(error), None))
        })
    }
}

/// Sends a credential request. A timeout, throttling or a transient server error becomes a retryable error, so that
/// `transfer` retries it.
async fn exchange(client: &Client, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
    let server = request.uri().host().unwrap_or_default().to_owned();
    let timed_out =
        |_| Error::from_fault(Fault::Unreachable, format!("{server} gave no answer for {CREDENTIAL_TIMEOUT:?}"));
    let response = tokio::time::timeout(CREDENTIAL_TIMEOUT, client.exchange(request)).await.map_err(timed_out)??;
    let fault = match response.status().as_u16() {
        429 | 503 => Fault::Throttled(None),
        500 | 502 | 504 => Fault::Transient,
        _ => return Ok(response),
    };
    Err(Error::from_fault(fault, format!("{server} answered HTTP {}", response.status())))
}
