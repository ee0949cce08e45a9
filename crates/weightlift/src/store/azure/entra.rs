//! Gets access tokens from Microsoft Entra, trying what Azure's own libraries try, in their order.

use reqsign_azure_storage::{
    AzureCliCredentialProvider, ClientSecretCredentialProvider, Credential, WorkloadIdentityCredentialProvider,
};
use reqwest::StatusCode;
use url::Url;

use crate::base::env;
use crate::base::error::{Error, ErrorCode, Result};
use crate::store::StorageOptions;
use crate::store::net::{self, Client};
use crate::store::oauth::{self, Token, TokenRequest};
use crate::store::renewal::Provider;

const RESOURCE: &str = "https://storage.azure.com/";

/// Provides access tokens from one source of Entra credentials.
pub(super) struct Entra {
    source: EntraCredentialSource,
    client: Client,
}

enum EntraCredentialSource {
    Anonymous,
    Token(String),
    ClientSecret(ClientSecretCredentialProvider),
    WorkloadIdentity(WorkloadIdentityCredentialProvider),
    /// A managed identity, or else whoever is logged in to the Azure CLI.
    Machine {
        client_id: String,
    },
}

impl Entra {
    /// Chooses the credentials: a token, a client secret, a workload identity, or else the machine's.
    pub(super) fn find(options: &StorageOptions, client: &Client) -> Result<Self> {
        let found = |source| Ok(Self { source, client: client.clone() });
        if options.switch("anonymous")? {
            return found(EntraCredentialSource::Anonymous);
        }
        if let Some(token) = options.text("token") {
            return found(EntraCredentialSource::Token(token));
        }
        let client_id = options.text("client_id").or_else(|| env::AZURE_CLIENT_ID.text());
        let application = |what: &str| {
            let tenant = options.text("tenant_id").or_else(|| env::AZURE_TENANT_ID.text());
            let (tenant, id) = tenant.zip(client_id.clone()).ok_or_else(|| {
                let hint =
                    "set AZURE_TENANT_ID and AZURE_CLIENT_ID, or the storage options `tenant_id` and `client_id`";
                Error::invalid(format!("{what} is given without its tenant or its client"), hint)
            })?;
            let host = env::AZURE_AUTHORITY_HOST.text().unwrap_or_else(|| "login.microsoftonline.com".into());
            Ok::<_, Error>((net::encode(&tenant), id, net::endpoint(env::AZURE_AUTHORITY_HOST.0, &host)?))
        };
        if let Some(secret) = options.text("client_secret").or_else(|| env::AZURE_CLIENT_SECRET.text()) {
            let (tenant, id, host) = application("a client secret")?;
            let provider = ClientSecretCredentialProvider::new().with_client_secret(secret);
            return found(EntraCredentialSource::ClientSecret(
                provider.with_tenant_id(tenant).with_client_id(id).with_authority_host(host),
            ));
        }
        if let Some(file) = env::AZURE_FEDERATED_TOKEN_FILE.text() {
            let (tenant, id, host) = application(env::AZURE_FEDERATED_TOKEN_FILE.0)?;
            let provider = WorkloadIdentityCredentialProvider::new().with_federated_token_file(file);
            return found(EntraCredentialSource::WorkloadIdentity(
                provider.with_tenant_id(tenant).with_client_id(id).with_authority_host(host),
            ));
        }
        found(EntraCredentialSource::Machine { client_id: client_id.unwrap_or_default() })
    }

    fn attempt(&self, origin: &'static str, hint: &'static str) -> TokenRequest<'_> {
        TokenRequest { client: &self.client, origin, hint }
    }

    /// Gets a token for the machine's managed identity, or `None` if it has none. `client_id` names a user-assigned
    /// identity, or is empty.
    async fn managed_identity(&self, client_id: &str) -> Result<Option<Token>> {
        let attempt =
            self.attempt("the managed identity", "assign one, and name a user-assigned one in AZURE_CLIENT_ID");
        let with_query = |mut url: Url, version, id_field| {
            url.set_query(Some(&net::query(&[
                ("api-version", version),
                ("resource", RESOURCE),
                (id_field, client_id),
            ])));
            url
        };
        // App Service and Container Apps have the first kind of endpoint, and Azure Machine Learning the second.
        for (endpoint, secret, version, id_field, header) in [
            (env::IDENTITY_ENDPOINT, env::IDENTITY_HEADER, "2019-08-01", "client_id", "x-identity-header"),
            (env::MSI_ENDPOINT, env::MSI_SECRET, "2017-09-01", "clientid", "secret"),
        ] {
            if let Some((url, secret)) = endpoint.parse(net::endpoint)?.zip(secret.text()) {
                return attempt.fetch(&with_query(url, version, id_field), (header, &secret)).await.map(Some);
            }
        }
        let host = env::AZURE_POD_IDENTITY_AUTHORITY_HOST;
        let host = net::endpoint(host.0, host.text().as_deref().unwrap_or("http://169.254.169.254"))?;
        let url = with_query(net::append_path(&host, "metadata/identity/oauth2/token"), "2018-02-01", "client_id");
        // The probe omits the `metadata` header, since Azure rejects that at once with 400, while a token may take it
        // seconds. It answers 429 when many ranks start at once, and 410 while it is updated. Neither of those means
        // that there is no identity.
        let status = oauth::probe(&self.client, &url, None).await.map(|answer| answer.status());
        if !matches!(status, Some(StatusCode::BAD_REQUEST | StatusCode::TOO_MANY_REQUESTS | StatusCode::GONE)) {
            return Ok(None);
        }
        match attempt.fetch(&url, ("metadata", "true")).await {
            // The machine has no identity.
            Err(error) if error.code() == ErrorCode::AccessDenied && client_id.is_empty() => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}

impl Provider for Entra {
    type Credentials = Token;

    async fn provide(&self) -> Result<Option<Token>> {
        match &self.source {
            EntraCredentialSource::Anonymous => Ok(None),
            EntraCredentialSource::Token(token) => {
                Ok(Some(Token::new(token.clone(), None, "the storage option `token`")))
            }
            EntraCredentialSource::ClientSecret(provider) => {
                let hint =
                    "check the tenant, the client and the secret: it is the secret's value, not its ID, and it expires";
                bearer_token(self.attempt("the client secret", hint), provider.clone()).await.map(Some)
            }
            EntraCredentialSource::WorkloadIdentity(provider) => {
                let hint = "check AZURE_FEDERATED_TOKEN_FILE, and that a federated credential of the client names this \
                            service account";
                bearer_token(self.attempt("the workload identity", hint), provider.clone()).await.map(Some)
            }
            EntraCredentialSource::Machine { client_id } => match self.managed_identity(client_id).await? {
                // A CLI that is absent or logged out must not keep public data from loading.
                None => {
                    Ok(bearer_token(self.attempt("the Azure CLI", ""), AzureCliCredentialProvider::new()).await.ok())
                }
                token => Ok(token),
            },
        }
    }
}

/// Gets a bearer token from one of reqsign's providers.
async fn bearer_token(
    attempt: TokenRequest<'_>,
    provider: impl reqsign_core::ProvideCredential<Credential = Credential>,
) -> Result<Token> {
    match attempt.run_provider(provider).await? {
        Some(Credential::BearerToken { token, expires_in }) => Ok(Token::new(token, expires_in, attempt.origin)),
        _ => Err(attempt.refused("its file is absent or empty")),
    }
}
