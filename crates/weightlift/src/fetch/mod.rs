//! Layer 5: gets the bytes of files, with retries, through the node cache, and compared with their hashes.

pub(crate) mod cache;
pub(crate) mod transfer;
pub(crate) mod verify;
