//! Layer 8: the types that programs call.

pub(crate) mod checkpoint;
pub(crate) mod doctor;
pub(crate) mod files;
