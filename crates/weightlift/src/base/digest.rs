//! Digests as text.

use ring::digest::{Digest, SHA256, digest};

pub(crate) fn hex(digest: Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether `text` is that many lower-case hex digits.
pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub(crate) fn is_sha256(text: &str) -> bool {
    is_hex(text, 64)
}

/// 32 hex digits that stand for `text` in a file's name, and do not give it away.
pub fn short_digest(text: &str) -> String {
    hex(digest(&SHA256, text.as_bytes()))[..32].into()
}
