//! The checksums with which object stores check what they receive, each as its store writes it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::base::error::{Error, Fault};
use crate::base::segments::Segments;

/// For S3's `x-amz-checksum-crc32`. The bytes are read only if their CRC-32 is not `known`.
#[cfg(feature = "s3")]
pub(crate) fn crc32(bytes: &Segments, known: Option<u32>) -> String {
    let compute = || {
        let mut crc32 = crc32fast::Hasher::new();
        bytes.iter().for_each(|buffer| crc32.update(buffer));
        crc32.finalize()
    };
    STANDARD.encode(known.unwrap_or_else(compute).to_be_bytes())
}

/// For the `crc32c` of an object in GCS.
#[cfg(feature = "gcs")]
pub(crate) fn crc32c(bytes: &Segments) -> String {
    let mut crc32c = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
    bytes.iter().for_each(|buffer| crc32c.update(buffer));
    STANDARD.encode((crc32c.finalize() as u32).to_be_bytes())
}

/// For Azure's `Content-MD5`. Its CRC-64 would be faster, but Azurite refuses that.
#[cfg(feature = "azure")]
pub(crate) fn md5(bytes: &Segments) -> String {
    use md5::{Digest, Md5};

    STANDARD.encode(bytes.iter().fold(Md5::new(), Md5::chain_update).finalize())
}

/// The error for an upload to `what` that failed the store's check.
pub(crate) fn mismatch(what: &str) -> Error {
    Error::from_fault(Fault::Transient, format!("the bytes for {what} were damaged on their way to the server"))
}
