//! What a pull reports.

/// A file in the folder, after a pull.
#[derive(Debug, Clone, serde::Serialize)]
pub struct PulledFile {
    /// Its path from the folder.
    pub name: String,
    /// Its size in bytes.
    pub size: u64,
    /// Its hash, in hex.
    pub sha256: String,
    /// Whether that was compared with a hash from the source.
    pub verified: bool,
    /// Whether it was there already.
    pub kept: bool,
}

/// What a pull did. No part of the stable interface.
#[derive(Debug, Clone, serde::Serialize)]
pub struct PullOutcome {
    /// The model's files, weights first.
    pub files: Vec<PulledFile>,
    /// The source's other files, and folders, which end with `/`.
    pub left_out: Vec<String>,
    /// The files that were in the folder, and are no longer.
    pub removed: Vec<String>,
}
