//! Compares whole files with the SHA-256 hashes that their source offers.

mod chain;
mod offers;
mod plan;
pub(crate) mod proved;
pub(crate) mod sums;

pub(crate) use chain::Verifier;
pub(crate) use offers::{Offer, Offers, compare};
pub(crate) use plan::{Checks, Plan, Verify};
