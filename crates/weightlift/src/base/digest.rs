//! Computes, formats and recognises hashes as hex text.

use ring::digest::{SHA256, digest};

pub(crate) fn hex(digest: impl AsRef<[u8]>) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether `text` consists of exactly `digits` lower-case hex digits.
pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub(crate) fn is_sha256(text: &str) -> bool {
    is_hex(text, 64)
}

pub(crate) fn sha256_hex(data: &[u8]) -> String {
    hex(digest(&SHA256, data))
}

/// The first 32 hex digits of the SHA-256 of `data`, which identify it in a file name without revealing it.
pub fn short_digest(data: &(impl AsRef<[u8]> + ?Sized)) -> String {
    sha256_hex(data.as_ref())[..32].into()
}
