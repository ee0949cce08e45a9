//! Compares files with the hashes that their source offers: a SHA-256 of the whole, or a checksum for each block.

pub(crate) mod blocks;
mod chain;
mod expected;
mod gaps;
mod header;
pub(crate) mod proved;
pub(crate) mod pull_record;
pub(crate) mod sums;

pub(crate) use chain::FileVerifier;
pub(crate) use expected::{ExpectedHash, ExpectedHashes, compare};
