//! The checksums that one file's blocks should have, and the errors for a file that disagrees with them.

use std::ops::Range;
use std::sync::Arc;

use super::{BlockHasher, FileChecksums, NAME};
use crate::base::error::{Error, ErrorCode, Result};
use crate::fetch::transfer::Transfer;
use crate::fetch::verify::sums;
use crate::store::Object;

/// A file's entry in a block manifest.
#[derive(Clone)]
pub(crate) struct ExpectedBlocks {
    pub(crate) file: Arc<FileChecksums>,
    pub(crate) manifest: Arc<Object>,
}

impl ExpectedBlocks {
    pub(crate) async fn check_size(&self, transfer: &Transfer, object: &Object) -> Result<()> {
        match self.file.size() {
            size if size == object.size => Ok(()),
            size => Err(self.mismatch(transfer, object, format!("it has {} bytes, not {size}", object.size)).await),
        }
    }

    /// Compares the blocks that `range` touches, as far as `hasher` has had all of their bytes.
    pub(crate) async fn compare(
        &self,
        transfer: &Transfer,
        object: &Object,
        hasher: &BlockHasher,
        range: Range<u64>,
    ) -> Result<()> {
        let bad = self.file.layout.blocks(range).find(|(index, block)| {
            hasher.checksum(block.clone()).is_some_and(|found| found != self.file.crc32[*index])
        });
        let Some((_, block)) = bad else { return Ok(()) };
        Err(self.mismatch(transfer, object, format!("bytes {block:?} have another checksum")).await)
    }

    /// The cache drops both the file and its manifest, since either may be wrong.
    async fn mismatch(&self, transfer: &Transfer, object: &Object, how: String) -> Error {
        transfer.discard_cached(object).await;
        transfer.discard_cached(&self.manifest).await;
        let retry = if object.is_file() { "" } else { "try again, in case it was damaged on the way; otherwise " };
        Error::new(
            ErrorCode::Corrupt,
            format!("{} does not match {NAME}: {how}", transfer.store.url(&object.path)),
            format!(
                "{retry}copy the file again from its origin; if it was changed on purpose, update its hash in {}, and \
                 delete {}",
                sums::NAME,
                transfer.store.url(&self.manifest.path),
            ),
        )
    }
}
