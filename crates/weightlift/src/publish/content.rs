//! The files that are given to [`publish`](super::publish), whose bytes are made on demand.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use crate::base::digest::sha256_hex;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::segments::Segments;
use crate::base::text::shown;
use crate::fetch::verify::blocks::BlockLayout;

/// The bytes of a file that is to be written.
///
/// Several ranges are read at once, starting in ascending order, and the file may be read more than once. Reads are
/// polled on a tokio runtime, so long computations belong in `runtime::blocking`.
#[async_trait]
pub(crate) trait Content: Send + Sync {
    fn size(&self) -> u64;

    /// Returns exactly the bytes of `range`, which is not empty and lies within the file.
    async fn read(&self, range: Range<u64>) -> Result<Segments>;

    /// Where the block manifest's blocks lie. A file of tensors should have them start and end with its tensors.
    fn layout(&self) -> Arc<BlockLayout> {
        Arc::new(BlockLayout::new(self.size(), []))
    }

    /// Text that changes whenever the bytes do, and holds no secret. With it, a later upload can skip the file unread.
    fn version(&self) -> Option<String> {
        None
    }

    /// Whether each read must end before the next one starts.
    fn is_sequential(&self) -> bool {
        false
    }

    /// The hashes that its source offers. Without any, the file may be placed before it has been hashed.
    fn source_hashes(&self) -> Option<&dyn SourceHashes> {
        None
    }
}

/// What a file's source says that it must hash to.
#[async_trait]
pub(crate) trait SourceHashes: Sync {
    /// Is given the SHA-256 of the bytes that were read, before the file becomes visible. An error stops the upload.
    async fn verify(&self, sha256: &str) -> Result<()>;
}

#[async_trait]
impl Content for Bytes {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    async fn read(&self, range: Range<u64>) -> Result<Segments> {
        Ok(self.slice(range.start as usize..range.end as usize).into())
    }
}

/// One file of a model that is to be written.
#[derive(Clone)]
pub(crate) struct OutputFile {
    /// Its path from the model's folder, with `/` between the parts.
    pub(crate) name: String,
    pub(crate) content: Arc<dyn Content>,
    /// The SHA-256 that it must have, in lower-case hex, if that is known beforehand.
    pub(crate) sha256: Option<String>,
}

impl OutputFile {
    /// A file whose bytes are all in memory, such as an index.
    pub(crate) fn from_bytes(name: impl Into<String>, bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        let sha256 = sha256_hex(&bytes);
        Self { name: name.into(), content: Arc::new(bytes), sha256: Some(sha256) }
    }

    /// Whether the file may prove to have the wrong bytes.
    pub(super) fn has_expected_hash(&self) -> bool {
        self.sha256.is_some() || self.content.source_hashes().is_some()
    }

    /// Fails unless `sha256`, the hash of the bytes that were read, is what the file must have.
    pub(crate) async fn verify(&self, sha256: &str) -> Result<()> {
        if let Some(hashes) = self.content.source_hashes() {
            hashes.verify(sha256).await?;
        }
        if self.sha256.as_ref().is_some_and(|expected| expected != sha256) {
            let message = format!("{} does not match its hash", shown(&self.name));
            let hint = "check that nothing changes it meanwhile, and try again";
            return Err(Error::new(ErrorCode::Corrupt, message, hint));
        }
        Ok(())
    }
}
