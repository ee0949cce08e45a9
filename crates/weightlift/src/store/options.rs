//! `storage_options`, checked against the names that the stores know.

use std::collections::BTreeMap;

use crate::base::error::{Error, Result};
use crate::base::text::shown;

const NAMES: &[&str] = &[
    "access_key_id",
    "account_key",
    "account_name",
    "addressing_style",
    "anonymous",
    "billing_project",
    "ca_bundle",
    "client_id",
    "client_secret",
    "connection_string",
    "credentials",
    "endpoint_url",
    "password",
    "plain_http",
    "profile",
    "region",
    "requester_pays",
    "sas_token",
    "secret_access_key",
    "session_token",
    "tenant_id",
    "token",
    "username",
];

/// The canonical name of a storage option. Case is ignored, and so is any `aws_`, `azure_storage_` or `azure_` prefix.
pub fn storage_option_name(name: &str) -> Result<&'static str> {
    let lower = name.trim().to_ascii_lowercase();
    let bare = ["aws_", "azure_storage_", "azure_"].iter().find_map(|prefix| lower.strip_prefix(prefix));
    NAMES.iter().copied().find(|known| *known == bare.unwrap_or(&lower)).ok_or_else(|| {
        Error::invalid(format!("`{}` is not a storage option", shown(name)), format!("use {}", NAMES.join(", ")))
    })
}

/// The caller's storage options, by canonical name. It has no `Debug`, since it holds secrets.
pub(super) struct StorageOptions(BTreeMap<&'static str, String>);

impl StorageOptions {
    /// Checks the names, and trims the values.
    pub(super) fn new(given: &BTreeMap<String, String>) -> Result<Self> {
        let known = given.iter().map(|(name, value)| Ok((storage_option_name(name)?, value.trim().to_owned())));
        known.collect::<Result<_>>().map(Self)
    }

    /// The option's value, unless it is absent or empty.
    pub(super) fn text(&self, name: &str) -> Option<String> {
        debug_assert!(NAMES.contains(&name));
        self.0.get(name).filter(|value| !value.is_empty()).cloned()
    }

    /// The value of a boolean option, which is false by default.
    pub(super) fn switch(&self, name: &str) -> Result<bool> {
        self.text(name).map_or(Ok(false), |text| crate::base::setting::parse_switch(name, &text))
    }
}
