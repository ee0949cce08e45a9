//! Finds Google credentials, and turns them into access tokens.

use std::path::PathBuf;

use reqsign_google::{
    AuthorizedUserCredentialProvider, ServiceAccountTokenCredentialProvider, StaticCredentialProvider,
};
use serde_json::Value;

use crate::base::env;
use crate::base::error::{ErrorCode, Result};
use crate::base::text::{decode_text, shown};
use crate::store::StorageOptions;
use crate::store::net::{self, Client};
use crate::store::oauth::{self, Token, TokenRequest};
use crate::store::renewal::Provider;

const READ_ONLY_SCOPE: &str = "https://www.googleapis.com/auth/devstorage.read_only";
const READ_WRITE_SCOPE: &str = "https://www.googleapis.com/auth/devstorage.read_write";
const TOKEN_URI: &str = "https://oauth2.googleapis.com/token";
const CREDENTIALS_HINT: &str = "give a current service-account key, or run `gcloud auth application-default login`; \
                                for a public bucket, set the storage option `anonymous`";

/// Provides access tokens from one source of Google credentials.
pub(super) struct Credentials {
    source: GoogleCredentialSource,
    /// The source's name, worded for messages.
    origin: String,
    /// What a service account's token is to allow.
    scope: &'static str,
    /// Whether tokens are sent to Google's public cloud, for lack of another endpoint.
    is_for_public_cloud: bool,
    client: Client,
}

enum GoogleCredentialSource {
    Anonymous,
    Token(String),
    Json(String),
    /// A JSON file. It is read again for each token, since keys are rotated.
    File(PathBuf),
    MetadataServer,
}

impl Credentials {
    /// Chooses the credentials: from the options, the environment, gcloud's file, or else the metadata server.
    ///
    /// An emulator is sent only credentials that are given in the options.
    pub(super) async fn find(options: &StorageOptions, emulated: bool, writes: bool, client: &Client) -> Result<Self> {
        let scope = if writes { READ_WRITE_SCOPE } else { READ_ONLY_SCOPE };
        let is_for_public_cloud = options.text("endpoint_url").is_none() && !emulated;
        let found = |source, origin: &str| {
            Ok(Self { source, origin: origin.into(), scope, is_for_public_cloud, client: client.clone() })
        };
        if options.switch("anonymous")? {
            return found(GoogleCredentialSource::Anonymous, "");
        }
        if let Some(token) = options.text("token") {
            return found(GoogleCredentialSource::Token(token), "the storage option `token`");
        }
        if let Some(text) = options.text("credentials") {
            return found(json_or_file(text), "the storage option `credentials`");
        }
        if emulated || env::RUNAI_STREAMER_GCS_USE_ANONYMOUS_CREDENTIALS.is_on() {
            return found(GoogleCredentialSource::Anonymous, "");
        }
        for variable in [env::RUNAI_STREAMER_GCS_CREDENTIAL_FILE, env::GOOGLE_APPLICATION_CREDENTIALS] {
            if let Some(text) = variable.text() {
                return found(json_or_file(text), variable.0);
            }
        }
        if let Some(token) = env::CLOUDSDK_AUTH_ACCESS_TOKEN.text() {
            return found(GoogleCredentialSource::Token(token), env::CLOUDSDK_AUTH_ACCESS_TOKEN.0);
        }
        let gcloud = env::CLOUDSDK_CONFIG.path().unwrap_or_else(|| env::expand_home("~/.config/gcloud".into()));
        let saved = gcloud.join("application_default_credentials.json");
        if tokio::fs::try_exists(&saved).await.unwrap_or(false) {
            return found(GoogleCredentialSource::File(saved), "gcloud's application default credentials");
        }
        found(
            if env::NO_GCE_CHECK.is_on() {
                GoogleCredentialSource::Anonymous
            } else {
                GoogleCredentialSource::MetadataServer
            },
            "the metadata server",
        )
    }
}

fn json_or_file(text: String) -> GoogleCredentialSource {
    if text.starts_with('{') {
        GoogleCredentialSource::Json(text)
    } else {
        GoogleCredentialSource::File(env::expand_home(text.into()))
    }
}

impl Provider for Credentials {
    type Credentials = Token;

    async fn provide(&self) -> Result<Option<Token>> {
        let attempt = TokenRequest { client: &self.client, origin: &self.origin, hint: CREDENTIALS_HINT };
        match &self.source {
            GoogleCredentialSource::Anonymous => Ok(None),
            GoogleCredentialSource::Token(token) => Ok(Some(Token::new(token.clone(), None, &self.origin))),
            GoogleCredentialSource::Json(json) => from_json(&attempt, json, self).await.map(Some),
            GoogleCredentialSource::File(path) => {
                let bytes = tokio::fs::read(path).await.map_err(|error| {
                    // A quoted or encoded key is easily mistaken for a path, so text that may be a key is not shown.
                    let path = path.to_string_lossy();
                    let is_path = path.len() < 200 && !path.contains(['"', '{']);
                    let name = if is_path { shown(&path) } else { "its file".into() };
                    attempt.refused(&format!("cannot read {name}: {error}"))
                })?;
                from_json(&attempt, &decode_text(&bytes).unwrap_or_default(), self).await.map(Some)
            }
            GoogleCredentialSource::MetadataServer => from_metadata_server(&attempt).await,
        }
    }
}

/// Exchanges the credentials in a Google JSON file for an access token.
async fn from_json(attempt: &TokenRequest<'_>, json: &str, wanted: &Credentials) -> Result<Token> {
    let file: Value = serde_json::from_str(json).map_err(|error| {
        attempt.refused(&format!("it is not valid JSON (line {}, column {})", error.line(), error.column()))
    })?;
    let universe = file["universe_domain"].as_str().filter(|domain| !matches!(*domain, "" | "googleapis.com"));
    if let Some(universe) = universe.filter(|_| wanted.is_for_public_cloud).map(shown) {
        let hint = format!("set the storage option `endpoint_url` to https://storage.{universe}");
        return Err(attempt.refused(&format!("it is for {universe}, and not for googleapis.com")).with_hint(hint));
    }
    let lacks = |fields: &str| attempt.refused(&format!("it lacks {fields}"));
    let bad_uri = |_| attempt.refused("its token_uri is not an HTTP or HTTPS URL");
    let token_uri = file["token_uri"].as_str().unwrap_or(TOKEN_URI);
    let credential = match file["type"].as_str() {
        Some("service_account") => {
            let account = serde_json::from_str(json).map_err(|_| lacks("client_email or private_key"))?;
            let provider = ServiceAccountTokenCredentialProvider::new(account).with_scope(wanted.scope);
            attempt.run_provider(provider.with_token_uri(token_uri).map_err(bad_uri)?).await?
        }
        Some("authorized_user") => {
            let user = serde_json::from_str(json).map_err(|_| lacks("client_id, client_secret or refresh_token"))?;
            let provider = AuthorizedUserCredentialProvider::new(user);
            attempt.run_provider(provider.with_token_uri(token_uri).map_err(bad_uri)?).await?
        }
        Some("external_account" | "impersonated_service_account") => {
            attempt.run_provider(StaticCredentialProvider::new(json)).await?
        }
        Some("external_account_authorized_user") => return from_workforce_login(attempt, &file).await,
        _ => {
            return Err(attempt.refused(
                "its `type` is not service_account, authorized_user, external_account, \
                 external_account_authorized_user or impersonated_service_account",
            ));
        }
    };
    let token = credential.and_then(|credential| credential.token).ok_or_else(|| attempt.refused("it gives none"))?;
    Ok(Token::new(token.access_token, token.expires_at, attempt.origin))
}

/// Refreshes the login that gcloud saves for a user of workforce identity federation, which reqsign does not know.
async fn from_workforce_login(attempt: &TokenRequest<'_>, file: &Value) -> Result<Token> {
    let field = |name: &str| file[name].as_str().ok_or_else(|| attempt.refused(&format!("it lacks {name}")));
    let url = net::endpoint("the token_url of the Google credentials", field("token_url")?)?;
    let client = net::basic(field("client_id")?, field("client_secret")?);
    let form = net::query(&[("grant_type", "refresh_token"), ("refresh_token", field("refresh_token")?)]);
    let request = http::Request::post(url.as_str())
        .header("authorization", client)
        .header("content-type", "application/x-www-form-urlencoded");
    attempt.exchange(&url, request.body(form.into())).await
}

fn is_on_google() -> bool {
    std::fs::read_to_string("/sys/class/dmi/id/product_name").is_ok_and(|name| name.starts_with("Google"))
}

/// Gets the token of the machine's service account. Returns `None` if it has none, or no metadata server answers.
async fn from_metadata_server(attempt: &TokenRequest<'_>) -> Result<Option<Token>> {
    // The default is an IP address, since DNS may be slow to say that a name does not exist.
    let host = [env::GCE_METADATA_HOST, env::GCE_METADATA_ROOT, env::GCE_METADATA_IP]
        .into_iter()
        .find_map(env::Variable::text);
    let root = format!("http://{}", host.as_deref().unwrap_or("169.254.169.254").trim_start_matches("http://"));
    let root = net::endpoint(env::GCE_METADATA_HOST.0, &root)?;
    // GKE's server refuses a request without the header, and may not answer in a new pod's first seconds.
    let flavor = ("metadata-flavor", "Google");
    let mut answer = oauth::probe(attempt.client, &root, Some(flavor)).await;
    let retries = if answer.is_none() && is_on_google() { 5 } else { 0 };
    for _ in 0..retries {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        answer = oauth::probe(attempt.client, &root, Some(flavor)).await;
        if answer.is_some() {
            break;
        }
    }
    if answer.is_none_or(|answer| net::header(&answer, flavor.0) != Some(flavor.1)) {
        return Ok(None);
    }
    let url = net::append_path(&root, "computeMetadata/v1/instance/service-accounts/default/token");
    match attempt.fetch(&url, flavor).await {
        // The machine has no service account.
        Err(error) if error.code() == ErrorCode::AccessDenied => Ok(None),
        outcome => outcome.map(Some),
    }
}
