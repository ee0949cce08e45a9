//! The record of why each file was chosen or skipped.

/// A file that was considered.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    /// Its path from the source's folder. A folder that was passed over ends with `/`.
    pub name: String,
    /// Its size in bytes, or zero for a folder.
    pub size: u64,
    /// Whether its tensors are loaded.
    pub chosen: bool,
    /// Why it was chosen or skipped, in words that may change.
    pub reason: String,
}
