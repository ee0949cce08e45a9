//! Compares whole files with the SHA-256 hashes that their source offers.

mod chain;
mod expected;
pub(crate) mod proved;
pub(crate) mod pull_record;
pub(crate) mod sums;

pub(crate) use chain::FileVerifier;
pub(crate) use expected::{ExpectedHash, ExpectedHashes, compare};
