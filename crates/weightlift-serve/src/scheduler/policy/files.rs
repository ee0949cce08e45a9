//! What the policy knows of the files that a run has opened.

use super::health::FilesVersion;

/// The files that a run has opened. The default stands for none.
#[derive(Clone, Default)]
pub(crate) struct Files {
    /// Changes whenever the model's own files do. It is `None` if their source gives them no version.
    pub(crate) fingerprint: Option<String>,
    /// Changes whenever its adapters' files do. It is `None` only if no files are open.
    pub(crate) adapters_fingerprint: Option<String>,
    /// The version in words for users, such as a commit.
    pub(crate) version: Option<String>,
    /// Whether the cache keeps them, so that they can be served again after their source has changed.
    pub(crate) are_cached: bool,
    /// Whether they came from the cache because their store was unavailable, as one of the warnings then says.
    pub(crate) are_from_outage: bool,
    pub(crate) warnings: Vec<String>,
}

impl Files {
    pub(super) fn is_unopened(&self) -> bool {
        self.adapters_fingerprint.is_none()
    }

    /// What an engine's failure on these files is remembered by.
    pub(super) fn failure_key(&self) -> FilesVersion {
        match (&self.fingerprint, &self.adapters_fingerprint) {
            (_, None) => FilesVersion::NotOpened,
            (None, _) => FilesVersion::Unversioned,
            (Some(model), Some(adapters)) => FilesVersion::Fingerprint(format!("{model} {adapters}")),
        }
    }
}
