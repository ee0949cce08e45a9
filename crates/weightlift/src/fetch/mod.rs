//! Layer 5: gets the bytes of files, with retries, through the caches, and compared with their hashes.

pub(crate) mod cache;
pub(crate) mod transfer;
pub(crate) mod verify;
