//! Compares a tensor's stored bytes with the hashes in its file.

use std::ops::Range;

use ring::digest::{Context, SHA256};

use super::span::Memory;
use super::workers::{JOB_BYTES, Workers};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::runtime::blocking;
use crate::base::text::shown;
use crate::format::Hashes;

/// The running state of each hash that the file has for a tensor.
struct Hashers {
    crc32: Option<crc32fast::Hasher>,
    sha256: Option<Context>,
}

impl Hashers {
    fn update(&mut self, bytes: &[u8]) {
        // Small pieces are still in the processor's cache when the second hasher reads them.
        for piece in bytes.chunks(128 << 10) {
            self.crc32.iter_mut().for_each(|hasher| hasher.update(piece));
            self.sha256.iter_mut().for_each(|hasher| hasher.update(piece));
        }
    }
}

/// Compares the tensor at `range` of `memory` with its expected hashes, and returns the memory if they match.
///
/// The message for a mismatch has no subject ("is damaged: ..."); the caller puts the file's URL in front of it.
pub(super) async fn verify(
    mut memory: Memory,
    range: Range<usize>,
    expected: Hashes,
    name: &str,
    workers: &Workers,
) -> Result<Memory> {
    let _core = workers.reserve().await;
    let Hashes { mut prefix, crc32, sha256 } = expected;
    let mut hashers =
        Hashers { crc32: crc32.map(|_| Default::default()), sha256: sha256.map(|_| Context::new(&SHA256)) };
    // The loop runs at least once, so that the prefix is hashed even for an empty tensor.
    for start in (range.start..range.end.max(range.start + 1)).step_by(JOB_BYTES) {
        let prefix = std::mem::take(&mut prefix);
        let piece = start..range.end.min(start + JOB_BYTES);
        (memory, hashers) = blocking(move || {
            hashers.update(&prefix);
            hashers.update(&memory.as_mut()[piece]);
            Ok((memory, hashers))
        })
        .await?;
    }
    let kind = if hashers.sha256.zip(sha256).is_some_and(|(found, expected)| found.finish().as_ref() != expected) {
        "SHA-256"
    } else if hashers.crc32.map(crc32fast::Hasher::finalize) != crc32 {
        "CRC-32"
    } else {
        return Ok(memory);
    };
    let what = format!("is damaged: `{}` does not match its {kind}", shown(name));
    Err(Error::new(ErrorCode::Corrupt, what, "download or save the file again"))
}
