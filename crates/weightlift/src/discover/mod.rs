//! Layer 6: finds the weight files at a source, and reads their headers.

pub(crate) mod open;
pub(crate) mod resolve;
