//! The block manifest, `weightlift.json`: a fast checksum for each block of each file, and the record of an upload.
//!
//! A SHA-256 is slow, and says nothing until a file's last byte. A block's CRC-32 costs less than copying the block,
//! and can be computed from pieces that arrive in any order. docs/pull-and-verify.md specifies the format.

#[cfg(any(test, fuzzing))]
mod audit;
mod expected;
mod found;
mod hasher;
mod layout;
mod manifest;
#[cfg(test)]
mod tests;
mod verifier;

#[cfg(fuzzing)]
pub(crate) use audit::audit;
pub(crate) use expected::ExpectedBlocks;
pub(crate) use found::{FoundManifests, explain};
pub(crate) use hasher::BlockHasher;
pub(crate) use layout::BlockLayout;
pub(crate) use manifest::{BlockManifest, FileChecksums, NAME};
pub(crate) use verifier::BlockVerifier;
