//! The checksums with which object stores check what they receive, each as its store writes it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::base::error::{Error, Fault};

/// For S3's `x-amz-checksum-crc32`. The bytes are read only if their CRC-32 is not `known`.
#[cfg(feature = "s3")]
pub(crate) fn crc32(bytes: &[u8], known: Option<u32>) -> String {
    STANDARD.encode(known.unwrap_or_else(|| crc32fast::hash(bytes)).to_be_bytes())
}

/// For the `crc32c` of an object in GCS.
#[cfg(feature = "gcs")]
pub(crate) fn crc32c(bytes: &[u8]) -> String {
    STANDARD.encode((crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, bytes) as u32).to_be_bytes())
}

/// For Azure's `Content-MD5`. Its CRC-64 would be faster, but Azurite refuses that.
#[cfg(feature = "azure")]
pub(crate) fn md5(bytes: &[u8]) -> String {
    STANDARD.encode(<md5::Md5 as md5::Digest>::digest(bytes))
}

/// The error for an upload to `what` that failed the store's check.
pub(crate) fn mismatch(what: &str) -> Error {
    Error::from_fault(Fault::Transient, format!("the bytes for {what} were damaged on their way to the server"))
}
