//! Chooses the storage account, its endpoint and its secret, from the source, the options and the environment.

use url::Url;

use crate::base::env;
use crate::base::error::{Error, Result};
use crate::base::text::shown;
use crate::store::source::AzureSource;
use crate::store::{StorageOptions, net};

/// The key that Microsoft publishes for its emulators' account.
const EMULATOR_KEY: &str = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==";

pub(super) struct AzureSettings {
    pub(super) endpoint: Url,
    /// `None` means that Microsoft Entra provides the credentials.
    pub(super) secret: Option<Secret>,
}

/// An account key or a shared access signature (SAS). `origin` is where it was found, worded for messages.
pub(super) enum Secret {
    Key { account: String, key: String, origin: &'static str },
    Sas { query: String, origin: &'static str },
}

/// The account settings from one origin, such as the options or a connection string.
#[derive(Default)]
struct Account {
    origin: &'static str,
    name: Option<String>,
    endpoint: Option<Url>,
    key: Option<String>,
    sas: Option<String>,
}

impl AzureSettings {
    pub(super) fn load(source: &AzureSource, options: &StorageOptions) -> Result<Self> {
        let mut given = vec![Account::new(
            "the storage options",
            options.text("account_name"),
            options.text("endpoint_url"),
            options.text("account_key"),
            options.text("sas_token"),
        )?];
        if let Some(text) = options.text("connection_string") {
            given.push(Account::parse("the storage option `connection_string`", &text)?);
        }
        let mut ambient = Vec::new();
        if let Some(text) = env::AZURE_STORAGE_CONNECTION_STRING.text() {
            ambient.push(Account::parse(env::AZURE_STORAGE_CONNECTION_STRING.0, &text)?);
        }
        ambient.push(Account::new(
            "the environment",
            env::AZURE_STORAGE_ACCOUNT_NAME.text().or_else(|| env::AZURE_STORAGE_ACCOUNT.text()),
            env::AZURE_STORAGE_SERVICE_ENDPOINT.text(),
            env::AZURE_STORAGE_ACCOUNT_KEY.text().or_else(|| env::AZURE_STORAGE_KEY.text()),
            env::AZURE_STORAGE_SAS_TOKEN.text(),
        )?);
        // An identity that the call names wins over any key or SAS that the environment holds.
        let ignore_secrets = options.switch("anonymous")? || options.text("token").is_some();
        let clear_secrets = |account: &mut Account| {
            account.key = None;
            account.sas = None;
        };
        if ignore_secrets {
            given.iter_mut().for_each(clear_secrets);
        }
        if ignore_secrets || options.text("client_id").or_else(|| options.text("client_secret")).is_some() {
            ambient.iter_mut().for_each(clear_secrets);
        }
        Self::choose(source, given, ambient)
    }

    /// Takes each setting from the first origin that has it: those in `given`, and then those in `ambient`.
    ///
    /// Settings for another account are an error in `given`, and are skipped in `ambient`.
    fn choose(source: &AzureSource, given: Vec<Account>, ambient: Vec<Account>) -> Result<Self> {
        let name =
            source.account.clone().or_else(|| given.iter().chain(&ambient).find_map(|account| account.name.clone()));
        let same_account = |account: &Account| account.name.is_none() || account.name == name;
        if let Some(other) = given.iter().find(|account| !same_account(account)) {
            let [first, second] = [&name, &other.name].map(|name| shown(name.as_deref().unwrap_or("")));
            let message = format!("two storage accounts are named: `{first}`, and `{second}` in {}", other.origin);
            return Err(Error::invalid(message, "name one account"));
        }
        // The environment's secret for one account is never sent to another.
        let accounts: Vec<_> = given.into_iter().chain(ambient).filter(same_account).collect();
        let valid_name = || match &name {
            Some(name) if name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') => Ok(name.clone()),
            Some(_) => Err(Error::invalid(
                "the storage account's name is not valid",
                "give its bare name, of letters and digits",
            )),
            None => Err(Error::invalid(
                format!("no storage account is named for the container {}", source.container),
                "write az://container@account/path, or set AZURE_STORAGE_ACCOUNT_NAME or \
                 AZURE_STORAGE_CONNECTION_STRING",
            )),
        };
        let endpoint = match accounts.iter().find_map(|account| account.endpoint.clone()) {
            Some(endpoint) => endpoint,
            None => {
                let suffix = source.suffix.map(String::from).or_else(|| env::AZURE_STORAGE_ENDPOINT_SUFFIX.text());
                net::endpoint(env::AZURE_STORAGE_ENDPOINT_SUFFIX.0, &blob_host(&valid_name()?, suffix.as_deref()))?
            }
        };
        let secret = accounts.into_iter().find_map(|Account { origin, key, sas, .. }| match (sas, key) {
            (Some(sas), _) => Some(Ok(Secret::Sas { query: sas.trim_start_matches('?').into(), origin })),
            (None, key) => key.map(|key| valid_name().map(|account| Secret::Key { account, key, origin })),
        });
        Ok(Self { endpoint, secret: secret.transpose()? })
    }
}

fn blob_host(account: &str, suffix: Option<&str>) -> String {
    format!("{account}.blob.{}", suffix.unwrap_or("core.windows.net").trim_start_matches("blob."))
}

impl Account {
    /// Collects one origin's settings. The endpoint supplies the account's name and the SAS if they are not given.
    fn new(
        origin: &'static str,
        name: Option<String>,
        endpoint: Option<String>,
        key: Option<String>,
        sas: Option<String>,
    ) -> Result<Self> {
        let mut endpoint =
            endpoint.map(|text| net::endpoint(&format!("the Azure endpoint in {origin}"), &text)).transpose()?;
        // The portal shows this host for an account with a hierarchical namespace, and it lacks the Blob API.
        if let Some(endpoint) = &mut endpoint
            && let Some((name, cloud)) = endpoint.domain().and_then(|host| host.split_once(".dfs.core."))
        {
            let host = format!("{name}.blob.core.{cloud}");
            let _ = endpoint.set_host(Some(&host));
        }
        let in_host = || {
            let (name, rest) = endpoint.as_ref()?.domain()?.split_once('.')?;
            rest.starts_with("blob.").then(|| name.trim_end_matches("-secondary").to_owned())
        };
        let name = name.map(|name| name.to_ascii_lowercase()).or_else(in_host);
        let sas = sas.or_else(|| endpoint.as_ref()?.query().map(String::from));
        endpoint.iter_mut().for_each(|endpoint| endpoint.set_query(None));
        Ok(Self { origin, name, endpoint, key, sas })
    }

    /// Reads a connection string.
    fn parse(origin: &'static str, text: &str) -> Result<Self> {
        let fields: Vec<_> =
            text.trim_matches(['"', '\'']).split(';').filter_map(|field| field.split_once('=')).collect();
        let field = |wanted: &str| {
            let found = fields.iter().find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        if field("UseDevelopmentStorage").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            let name = "devstoreaccount1";
            let endpoint = "http://127.0.0.1:10000/devstoreaccount1";
            return Self::new(origin, Some(name.into()), Some(endpoint.into()), Some(EMULATOR_KEY.into()), None);
        }
        let protocol = field("DefaultEndpointsProtocol").unwrap_or_else(|| "https".into());
        let default_endpoint =
            |name: String| format!("{protocol}://{}", blob_host(&name, field("EndpointSuffix").as_deref()));
        let endpoint =
            field("BlobEndpoint").or_else(|| field("AccountName").map(default_endpoint)).ok_or_else(|| {
                Error::invalid(
                    format!("{origin} has neither AccountName nor BlobEndpoint"),
                    "copy the whole connection string, and quote it: a shell ends a command at `;`",
                )
            })?;
        // As in Azure's Python library, a string that has both is used for its key.
        let sas = field("SharedAccessSignature").filter(|_| field("AccountName").and(field("AccountKey")).is_none());
        Self::new(origin, field("AccountName"), Some(endpoint), field("AccountKey"), sas)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::source::Source;

    fn chosen(source: &str, in_environment: &str) -> String {
        let Ok(Source::Azure(source)) = Source::parse(source.as_ref()) else { panic!("{source}") };
        let ambient = vec![Account::parse("a test", in_environment).unwrap()];
        let AzureSettings { endpoint, secret } = AzureSettings::choose(&source, Vec::new(), ambient).unwrap();
        match secret {
            Some(Secret::Key { account, key, .. }) => format!("{endpoint} {account}:{}", &key[..4]),
            Some(Secret::Sas { query, .. }) => format!("{endpoint} ?{query}"),
            None => endpoint.into(),
        }
    }

    #[test]
    fn connection_strings_give_the_endpoint_and_the_secret() {
        for (text, meaning) in [
            ("AccountName=ours;AccountKey=ab==", "https://ours.blob.core.windows.net/ ours:ab=="),
            (
                "\"DefaultEndpointsProtocol=http; accountname=ours;EndpointSuffix=core.chinacloudapi.cn;\"",
                "http://ours.blob.core.chinacloudapi.cn/",
            ),
            (
                "BlobEndpoint=https://own.example/;SharedAccessSignature=?sv=1&sig=a%3D",
                "https://own.example/ ?sv=1&sig=a%3D",
            ),
            (
                "AccountName=ours;AccountKey=ab==;SharedAccessSignature=sig=a",
                "https://ours.blob.core.windows.net/ ours:ab==",
            ),
            (
                "BlobEndpoint=https://ours.dfs.core.windows.net;AccountKey=ab==",
                "https://ours.blob.core.windows.net/ ours:ab==",
            ),
            ("UseDevelopmentStorage=true", "http://127.0.0.1:10000/devstoreaccount1 devstoreaccount1:Eby8"),
        ] {
            assert_eq!(chosen("az://models/x", text), meaning);
        }
    }

    #[test]
    fn secret_of_one_account_is_not_sent_to_another() {
        let text = "BlobEndpoint=https://ours.blob.core.windows.net;SharedAccessSignature=sig=a";
        assert_eq!(chosen("abfss://c@ours.dfs.core.windows.net/x", text), "https://ours.blob.core.windows.net/ ?sig=a");
        assert_eq!(
            chosen("abfss://c@theirs.dfs.core.usgovcloudapi.net/x", text),
            "https://theirs.blob.core.usgovcloudapi.net/"
        );
    }
}
