//! Layer 9: the types that programs call.

pub(crate) mod checkpoint;
pub(crate) mod convert;
pub(crate) mod doctor;
pub(crate) mod files;
pub(crate) mod save;
pub(crate) mod shared_cache;
