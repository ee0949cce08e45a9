//! Every environment variable that the library reads itself. The clouds' credential libraries read more.

use std::path::{Path, PathBuf};

use crate::base::error::{Error, Result};
use crate::base::setting::parse_switch;

/// The name of an environment variable. Its methods read the current value.
#[derive(Clone, Copy)]
pub(crate) struct Variable(pub(crate) &'static str);

macro_rules! variables {
    ($group:ident: $($name:ident,)*) => {
        $(pub(crate) const $name: Variable = Variable(stringify!($name));)*
        const $group: &[Variable] = &[$($name,)*];
    };
}

/// The model manager sets this for its engines. See `request::handover`.
pub(crate) const HANDOVER: Variable = Variable("_WEIGHTLIFT_HANDOVER");
/// How long a lone load waits for the cache's disk, in debug builds only. The tests raise it, so that a busy disk does
/// not change a result.
pub(crate) const DISK_WAIT: Variable = Variable("_WEIGHTLIFT_DISK_WAIT");

variables! {
    COMMON:
    WEIGHTLIFT_CACHE_DIR,
    WEIGHTLIFT_CACHE_LIMIT,
    WEIGHTLIFT_CONCURRENCY,
    WEIGHTLIFT_GDS,
    WEIGHTLIFT_MEMORY_LIMIT,
    WEIGHTLIFT_PASSPHRASE,
    WEIGHTLIFT_PLAIN_HTTP,
    WEIGHTLIFT_PROGRESS,
    WEIGHTLIFT_SHARED_CACHE,
    WEIGHTLIFT_TIMEOUT,
    WEIGHTLIFT_VERIFY,
    CUFILE_FORCE_COMPAT_MODE,
    CUFILE_USE_PCIP2PDMA,
    DOCKER_CONFIG,
    HF_ENDPOINT,
    HF_HOME,
    HF_HUB_CACHE,
    HF_HUB_DISABLE_IMPLICIT_TOKEN,
    HF_HUB_OFFLINE,
    HF_TOKEN,
    HF_TOKEN_PATH,
    HUGGINGFACE_HUB_CACHE,
    HUGGING_FACE_HUB_TOKEN,
    PYTORCH_ALLOC_CONF,
    PYTORCH_CUDA_ALLOC_CONF,
    REGISTRY_AUTH_FILE,
    TRANSFORMERS_OFFLINE,
    XDG_CACHE_HOME,
    XDG_RUNTIME_DIR,
}

#[cfg(feature = "s3")]
variables! {
    S3:
    AWS_ACCESS_KEY_ID,
    AWS_CA_BUNDLE,
    AWS_CONFIG_FILE,
    AWS_DEFAULT_PROFILE,
    AWS_DEFAULT_REGION,
    AWS_ENDPOINT_URL,
    AWS_IGNORE_CONFIGURED_ENDPOINT_URLS,
    AWS_METADATA_SERVICE_TIMEOUT,
    AWS_PROFILE,
    AWS_SECRET_ACCESS_KEY,
    AWS_SECURITY_TOKEN,
    AWS_SESSION_TOKEN,
    AWS_SHARED_CREDENTIALS_FILE,
    AWS_REGION,
    AWS_USE_DUALSTACK_ENDPOINT,
    AWS_USE_FIPS_ENDPOINT,
}

#[cfg(feature = "gcs")]
variables! {
    GCS:
    CLOUDSDK_AUTH_ACCESS_TOKEN,
    CLOUDSDK_CONFIG,
    CLOUD_STORAGE_EMULATOR_ENDPOINT,
    GCE_METADATA_HOST,
    GCE_METADATA_IP,
    GCE_METADATA_ROOT,
    GOOGLE_APPLICATION_CREDENTIALS,
    GOOGLE_CLOUD_PROJECT,
    GOOGLE_CLOUD_QUOTA_PROJECT,
    NO_GCE_CHECK,
    RUNAI_STREAMER_GCS_CREDENTIAL_FILE,
    RUNAI_STREAMER_GCS_USE_ANONYMOUS_CREDENTIALS,
    STORAGE_EMULATOR_HOST,
}

#[cfg(feature = "azure")]
variables! {
    AZURE:
    AZURE_AUTHORITY_HOST,
    AZURE_CLIENT_ID,
    AZURE_CLIENT_SECRET,
    AZURE_FEDERATED_TOKEN_FILE,
    AZURE_POD_IDENTITY_AUTHORITY_HOST,
    AZURE_STORAGE_ACCOUNT,
    AZURE_STORAGE_ACCOUNT_KEY,
    AZURE_STORAGE_ACCOUNT_NAME,
    AZURE_STORAGE_CONNECTION_STRING,
    AZURE_STORAGE_ENDPOINT_SUFFIX,
    AZURE_STORAGE_KEY,
    AZURE_STORAGE_SAS_TOKEN,
    AZURE_STORAGE_SERVICE_ENDPOINT,
    AZURE_TENANT_ID,
    IDENTITY_ENDPOINT,
    IDENTITY_HEADER,
    MSI_ENDPOINT,
    MSI_SECRET,
}

/// Whether every load reads the variable of this name, unless its options say otherwise.
pub fn is_standard_variable(name: &str) -> bool {
    let groups = [
        COMMON,
        #[cfg(feature = "s3")]
        S3,
        #[cfg(feature = "gcs")]
        GCS,
        #[cfg(feature = "azure")]
        AZURE,
    ];
    groups.into_iter().flatten().any(|variable| variable.0 == name)
}

impl Variable {
    /// The value with surrounding whitespace trimmed, or `None` if it is unset, blank or not Unicode.
    pub(crate) fn text(self) -> Option<String> {
        std::env::var(self.0).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// The untrimmed value, or `None` if it is unset or empty.
    pub(crate) fn bytes(self) -> Option<Vec<u8>> {
        std::env::var_os(self.0).filter(|value| !value.is_empty()).map(std::ffi::OsString::into_encoded_bytes)
    }

    /// The untrimmed value as a path, with a leading `~` expanded, or `None` if it is unset or empty.
    pub(crate) fn path(self) -> Option<PathBuf> {
        std::env::var_os(self.0).filter(|value| !value.is_empty()).map(|value| expand_home(value.into()))
    }

    /// Like `path`, but trims surrounding whitespace if the value is valid Unicode.
    pub(crate) fn folder(self) -> Option<PathBuf> {
        self.path().and_then(|path| {
            if path.to_str().is_some() { self.text().map(|text| expand_home(text.into())) } else { Some(path) }
        })
    }

    /// Parses the value, if there is one. `parse` receives the variable's name, for its errors, and the trimmed value.
    pub(crate) fn parse<T>(self, parse: impl FnOnce(&str, &str) -> Result<T>) -> Result<Option<T>> {
        self.text().map(|text| parse(self.0, &text)).transpose()
    }

    /// Whether a boolean variable is set to true. An invalid value counts as false, as it does in the other programs
    /// that define these variables.
    pub(crate) fn is_on(self) -> bool {
        matches!(self.parse(parse_switch), Ok(Some(true)))
    }
}

/// Puts the home folder in place of a leading `~`.
pub fn expand_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

/// The user's cache folder: `$XDG_CACHE_HOME`, or else `~/.cache`.
pub fn user_cache() -> Option<PathBuf> {
    XDG_CACHE_HOME.folder().or_else(|| Some(std::env::home_dir()?.join(".cache")))
}

/// The schemes of the sources, divided by spaces.
const SCHEMES: &str = "abfs abfss az azure file gcs gs hf http https oci s3 s3a wasb wasbs";

/// Fails if `folder` looks like a URL, since using it as a path would create a folder such as `s3:`. `setting` names it
/// in the error.
pub fn refuse_url(setting: &str, folder: &Path) -> Result<()> {
    // Python's pathlib collapses `://` to `:/`, so one slash is enough to match.
    let text = folder.to_string_lossy();
    let is_scheme = |scheme: &&str| {
        scheme.len() > 1 && scheme.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '+' | '-' | '.'))
    };
    let first = text.trim_start().split_once(":/").map(|(scheme, _)| scheme).filter(is_scheme);
    // The URL may have been made absolute, or joined to a folder.
    let mut inner = text.split('/').filter_map(|part| part.strip_suffix(':'));
    match first.or_else(|| inner.find(|scheme| SCHEMES.split(' ').any(|known| known.eq_ignore_ascii_case(scheme)))) {
        Some(scheme) => Err(Error::invalid(
            format!("{setting} is a URL ({scheme}://...), and must be a folder on this machine"),
            "give a local path; `weightlift push` copies a model to a bucket, and `shared_cache` caches in one",
        )),
        _ => Ok(()),
    }
}
