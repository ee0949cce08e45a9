//! Holds all of an artifact's layers together to the limits of one, so that many small ones cannot fill a disk.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::limits;
use crate::base::text::Size;
use crate::store::oci::Archive;
use crate::store::oci::archive::{Entry, EntryKind};

/// What the layers that have been read hold.
pub(super) struct Tally {
    url: String,
    /// The size of all the layers in the registry.
    stored: u64,
    bytes: AtomicU64,
    entries: AtomicUsize,
}

impl Tally {
    pub(super) fn new(url: String, archives: &HashSet<Archive>) -> Self {
        let stored = archives.iter().map(|archive| archive.blob.size).fold(0, u64::saturating_add);
        Self { url, stored, bytes: AtomicU64::new(0), entries: AtomicUsize::new(0) }
    }

    /// Adds the entries of one layer, and fails if that passes a limit.
    pub(super) fn add(&self, entries: &[Entry]) -> Result<()> {
        let size = |entry: &Entry| match &entry.kind {
            EntryKind::File { range, .. } => range.end - range.start,
            _ => 0,
        };
        let added: u64 = entries.iter().map(size).sum();
        let most = self.stored.saturating_mul(limits::EXPANSION_RATIO).saturating_add(limits::EXPANSION_ALLOWANCE);
        let what = if self.bytes.fetch_add(added, Relaxed).saturating_add(added) > most {
            format!("has {}, and expands to more than {}", Size(self.stored), Size(most))
        } else if self.entries.fetch_add(entries.len(), Relaxed) + entries.len() > limits::ARTIFACT_ENTRIES {
            format!("has more than {} entries", limits::ARTIFACT_ENTRIES)
        } else {
            return Ok(());
        };
        let hint = "if you trust it, pack the model's own files alone, without compression";
        Err(Error::new(ErrorCode::TooLarge, format!("{} {what}", self.url), hint))
    }
}
