//! `storage_options`, checked against the names that the stores know.

use std::collections::BTreeMap;

use self::StorageOptionKind::{Secret, Switch, Text};
use crate::base::error::{Error, Result};
use crate::base::text::shown;

/// What the value of a storage option is. No part of the stable interface.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StorageOptionKind {
    /// Text that may be shown.
    Text,
    /// Text that must reach no log or message.
    Secret,
    /// True or false.
    Switch,
}

const OPTIONS: &[(&str, StorageOptionKind)] = &[
    ("access_key_id", Secret),
    ("account_key", Secret),
    ("account_name", Text),
    ("addressing_style", Text),
    ("anonymous", Switch),
    ("billing_project", Text),
    ("ca_bundle", Text),
    ("client_id", Text),
    ("client_secret", Secret),
    ("connection_string", Secret),
    ("credentials", Secret),
    ("endpoint_url", Text),
    ("ignore_listed_etags", Switch),
    ("password", Secret),
    ("plain_http", Switch),
    ("profile", Text),
    ("region", Text),
    ("requester_pays", Switch),
    ("sas_token", Secret),
    ("secret_access_key", Secret),
    ("session_token", Secret),
    ("sse_customer_key", Secret),
    ("tenant_id", Text),
    ("token", Secret),
    ("username", Text),
];

/// The canonical name of a storage option, and its kind.
///
/// Case is ignored, and so is any `aws_`, `azure_storage_` or `azure_` prefix.
pub fn storage_option(name: &str) -> Result<(&'static str, StorageOptionKind)> {
    let lower = name.trim().to_ascii_lowercase();
    let bare = ["aws_", "azure_storage_", "azure_"].iter().find_map(|prefix| lower.strip_prefix(prefix));
    OPTIONS.iter().copied().find(|(known, _)| *known == bare.unwrap_or(&lower)).ok_or_else(|| {
        let mut names: Vec<_> = OPTIONS.iter().map(|(name, _)| *name).collect();
        let is_similar = |known: &&str| known.contains(bare.unwrap_or(&lower));
        if names.iter().any(is_similar) {
            names.retain(is_similar);
        }
        Error::invalid(format!("`{}` is not a storage option", shown(name)), format!("use {}", names.join(", ")))
    })
}

/// The caller's storage options, by canonical name. It has no `Debug`, since it holds secrets.
pub(super) struct StorageOptions(BTreeMap<&'static str, String>);

impl StorageOptions {
    /// Checks the names, and trims the values.
    pub(super) fn new(given: &BTreeMap<String, String>) -> Result<Self> {
        let known = given.iter().map(|(name, value)| Ok((storage_option(name)?.0, value.trim().to_owned())));
        known.collect::<Result<_>>().map(Self)
    }

    /// The option's value, unless it is absent or empty.
    pub(super) fn text(&self, name: &str) -> Option<String> {
        debug_assert!(OPTIONS.iter().any(|(known, _)| *known == name));
        self.0.get(name).filter(|value| !value.is_empty()).cloned()
    }

    /// The value of a boolean option, which is false by default.
    pub(super) fn switch(&self, name: &str) -> Result<bool> {
        debug_assert!(OPTIONS.contains(&(name, Switch)));
        self.text(name).map_or(Ok(false), |text| crate::base::setting::parse_switch(name, &text))
    }
}
