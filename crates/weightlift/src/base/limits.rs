//! Upper limits on untrusted input, each set well above what real files need.

/// Bytes in one file's header, or in an index.
pub(crate) const HEADER_BYTES: u64 = 512 << 20;
/// Tensors in a checkpoint.
pub(crate) const TENSORS: usize = 10_000_000;
/// Dimensions of a tensor. numpy has the same limit.
pub(crate) const DIMENSIONS: usize = 64;
/// Depth of nested values in metadata or a pickle.
pub(crate) const NESTING: usize = 64;
/// Values in one file's metadata.
pub(crate) const METADATA_VALUES: usize = 16_000_000;
/// Opcodes in a pickle, and values visited in the search for its tensors. A tensor takes about 30.
pub(crate) const PICKLE_STEPS: usize = 20_000_000;
/// Memory to derive a key from a passphrase. libsodium's highest preset takes 1 GiB.
pub(crate) const KEY_MEMORY: u64 = 2 << 30;
/// The work of deriving all the keys of one file, as the sum of passes times memory. libsodium's highest preset makes
/// four passes over 1 GiB.
pub(crate) const KEY_WORK: u64 = 16 << 30;
/// Entries in one folder's listing.
pub(crate) const LISTING: usize = 1_000_000;
/// Files, folders and links in an artifact in a registry.
pub(crate) const ARTIFACT_ENTRIES: usize = 100_000;
/// A compressed layer may expand to this many times its size, plus the allowance. Weights expand to less than twice.
pub(crate) const EXPANSION_RATIO: u64 = 20;
pub(crate) const EXPANSION_ALLOWANCE: u64 = 256 << 20;
/// Bytes in one reply that is not a file: a page of a listing, or credentials.
pub(crate) const REPLY_BYTES: usize = 64 << 20;
