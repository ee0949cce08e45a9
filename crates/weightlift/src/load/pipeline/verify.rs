//! Compares a tensor's stored bytes with the hashes in its file.

use std::ops::Range;

use ring::digest::{Context, SHA256};

use super::span::Memory;
use super::workers::{JOB, Workers};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::runtime::blocking;
use crate::base::text::shown;
use crate::format::Hashes;

struct Hashers {
    crc32: Option<crc32fast::Hasher>,
    sha256: Option<Context>,
}

impl Hashers {
    fn update(&mut self, bytes: &[u8]) {
        // The second hash finds each piece in the cache.
        for piece in bytes.chunks(128 << 10) {
            self.crc32.iter_mut().for_each(|hasher| hasher.update(piece));
            self.sha256.iter_mut().for_each(|hasher| hasher.update(piece));
        }
    }
}

/// Checks the tensor that lies at `range` of `memory`. An error's message is what follows the file's name in a sentence.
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
    for start in (range.start..range.end.max(range.start + 1)).step_by(JOB) {
        let (prefix, piece) = (std::mem::take(&mut prefix), start..range.end.min(start + JOB));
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
