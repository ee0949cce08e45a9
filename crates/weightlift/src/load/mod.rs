//! Layer 7: reads tensors into memory, on the host or on a GPU.

pub(crate) mod convert;
pub(crate) mod cuda;
pub(crate) mod hash_plan;
pub(crate) mod pipeline;
pub(crate) mod plan;
