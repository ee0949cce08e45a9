//! The identity of one version of one remote file.

use crate::base::digest::short_digest;

/// Two files with the same identity have the same bytes.
///
/// The address can hold a secret, such as a query that is not a known signature. So this type cannot be printed, and
/// only digests of it reach the disk. A digest is the first 32 hex digits of a SHA-256. Caches and pulled folders store
/// these digests, so the text that each is made from must never change.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct FileIdentity {
    /// The server and the path, without credentials and without the parts of a URL that only sign it.
    pub(super) address: String,
    pub(super) size: u64,
    /// A strong ETag, a generation, a commit or a hash of the content.
    pub(super) version: String,
}

impl FileIdentity {
    /// The digest of `ADDRESS\nSIZE\nVERSION`, which a pulled folder's record stores.
    pub(crate) fn digest(&self) -> String {
        short_digest(&self.text())
    }

    /// The digest of `SIZE ADDRESS\nSIZE\nVERSION`, which names the file in the cache.
    pub(crate) fn cache_key(&self) -> String {
        short_digest(&format!("{} {}", self.size, self.text()))
    }

    /// The digest of the address alone, which is the same for every version of the file.
    pub(crate) fn address_digest(&self) -> String {
        short_digest(&self.address)
    }

    /// The file's version. Unlike the address, it is the same on machines that reach the store by different endpoints.
    pub(crate) fn version(&self) -> &str {
        &self.version
    }

    fn text(&self) -> String {
        format!("{}\n{}\n{}", self.address, self.size, self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_key_is_the_one_that_version_1_stored() {
        let address = "http://store.invalid/models/m/model.safetensors?\n/models/m/model.safetensors".into();
        let identity = FileIdentity { address, size: 526, version: "one".into() };
        assert_eq!(identity.cache_key(), "30b78b6ce9ede80af246269f533854fa");
    }
}
