//! Hashes a file as it is copied, for its entries in `SHA256SUMS` and the block manifest.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use ring::digest::{Context, SHA256};

use super::contents::PlannedFile;
use crate::base::digest::hex;
use crate::base::error::Result;
use crate::fetch::transfer::Transfer;
use crate::fetch::verify;
use crate::fetch::verify::blocks::{BlockHasher, ExpectedBlocks, FileChecksums};
use crate::request::options::Verify;

/// The running hashes of a file whose bytes come in order.
pub(super) struct FileDigest {
    offset: u64,
    sha256: Sha256,
    blocks: BlockHasher,
}

enum Sha256 {
    Running(Box<Context>),
    /// It is not computed, since it is known already or follows once the blocks have matched.
    Known(String),
}

impl FileDigest {
    pub(super) fn new(file: &PlannedFile, verify: Verify) -> Self {
        let sha256 = match file.expected_blocks().filter(|_| file.is_weights && verify == Verify::Whole) {
            Some(expected) => Sha256::Known(expected.file.sha256.clone()),
            None => Sha256::Running(Box::new(Context::new(&SHA256))),
        };
        Self { offset: 0, sha256, blocks: BlockHasher::new(Arc::clone(&file.layout)) }
    }

    /// Reads a copy of `file` that is at `path` and has this SHA-256. It blocks.
    pub(super) fn of_copy(file: &PlannedFile, path: &Path, sha256: String) -> io::Result<Self> {
        let mut digest =
            Self { offset: 0, sha256: Sha256::Known(sha256), blocks: BlockHasher::new(Arc::clone(&file.layout)) };
        let mut copy = File::open(path)?;
        let mut piece = vec![0; 1 << 20];
        while digest.offset < file.object.size {
            let piece = &mut piece[..(file.object.size - digest.offset).min(1 << 20) as usize];
            copy.read_exact(piece)?;
            digest.update(piece);
        }
        Ok(digest)
    }

    pub(super) fn update(&mut self, bytes: &[u8]) {
        // Small pieces are still in the processor's cache when the second hasher reads them.
        for piece in bytes.chunks(256 << 10) {
            if let Sha256::Running(context) = &mut self.sha256 {
                context.update(piece);
            }
            self.blocks.update(self.offset, piece);
            self.offset += piece.len() as u64;
        }
    }

    /// The file's checksums, and the outcome of comparing them with those that its source offers.
    pub(super) async fn finish(
        self,
        transfer: &Transfer,
        file: &PlannedFile,
    ) -> Result<(Arc<FileChecksums>, Result<()>)> {
        let found = self.blocks.finish(match self.sha256 {
            Sha256::Running(context) => hex(context.finish()),
            Sha256::Known(sha256) => sha256,
        })?;
        let mut outcome = verify::compare(transfer, &file.object, &found.sha256, &file.hashes).await;
        if let Some(expected) = file.expected_blocks().filter(|_| outcome.is_ok()) {
            outcome = expected.compare(transfer, &file.object, &self.blocks, 0..file.object.size).await;
        }
        Ok((Arc::new(found), outcome))
    }
}

impl PlannedFile {
    /// Its entry in the source's block manifest. One of another size is of no use, and the SHA-256 shows the mismatch.
    fn expected_blocks(&self) -> Option<&ExpectedBlocks> {
        ExpectedBlocks::among(&self.hashes).filter(|expected| expected.file.size() == self.object.size)
    }
}
