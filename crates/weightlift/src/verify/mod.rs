//! Compares whole files with the SHA-256 hashes that their source offers.

mod chain;
mod expected;
mod plan;
pub(crate) mod proved;
pub(crate) mod sums;

pub(crate) use chain::Verifier;
pub(crate) use expected::{ExpectedHash, ExpectedHashes, compare};
pub(crate) use plan::{Checks, Plan, Verify};
