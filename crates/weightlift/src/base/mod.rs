//! Layer 1: what every other layer uses. It knows nothing of models or stores.

pub(crate) mod digest;
pub(crate) mod env;
pub(crate) mod error;
pub(crate) mod limits;
pub(crate) mod machine;
pub(crate) mod memory;
pub(crate) mod runtime;
pub(crate) mod segments;
pub(crate) mod sequencer;
pub(crate) mod setting;
pub(crate) mod text;
