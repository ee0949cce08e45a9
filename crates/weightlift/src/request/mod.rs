//! Layer 4: what a caller asks for, and what it gets back. It does no I/O on the model.

pub(crate) mod cut;
pub(crate) mod handover;
pub(crate) mod options;
pub(crate) mod report;
pub(crate) mod select;
pub(crate) mod shard;
pub(crate) mod tensor;
