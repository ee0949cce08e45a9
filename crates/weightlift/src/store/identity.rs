//! The identity of one version of one remote file.

use serde::{Deserialize, Serialize};

use crate::base::digest::short_digest;

/// Two files with the same identity have the same bytes.
///
/// The address can hold a secret, such as a query that is not a known signature, so only digests of it are kept. A
/// digest is the first 32 hex digits of a SHA-256. Caches and pulled folders store these digests, so the text that each
/// is made from must never change.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileIdentity {
    digest: String,
    cache_key: String,
    address_digest: String,
    version: String,
}

impl FileIdentity {
    /// `address` is the server and the path, without credentials and without the parts of a URL that only sign it.
    /// `version` is a strong ETag, a generation, a commit or a hash of the content.
    pub(super) fn new(address: &str, size: u64, version: String) -> Self {
        let text = format!("{address}\n{size}\n{version}");
        Self {
            digest: short_digest(&text),
            cache_key: short_digest(&format!("{size} {text}")),
            address_digest: short_digest(address),
            version,
        }
    }

    /// The digest of `ADDRESS\nSIZE\nVERSION`, which a pulled folder's record stores.
    pub(crate) fn digest(&self) -> String {
        self.digest.clone()
    }

    /// The digest of `SIZE ADDRESS\nSIZE\nVERSION`, which names the file in the cache.
    pub(crate) fn cache_key(&self) -> String {
        self.cache_key.clone()
    }

    /// The digest of the address alone, which is the same for every version of the file.
    pub(crate) fn address_digest(&self) -> String {
        self.address_digest.clone()
    }

    /// The file's version. Unlike the address, it is the same on machines that reach the store by different endpoints.
    pub(crate) fn version(&self) -> &str {
        &self.version
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_key_is_the_one_that_version_1_stored() {
        let address = "http://store.invalid/models/m/model.safetensors?\n/models/m/model.safetensors";
        let identity = FileIdentity::new(address, 526, "one".into());
        assert_eq!(identity.cache_key(), "30b78b6ce9ede80af246269f533854fa");
    }
}
