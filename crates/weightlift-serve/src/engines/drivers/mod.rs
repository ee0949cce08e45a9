//! One driver for each engine, and the list of them.

mod llama_cpp;
pub(crate) mod openvino;
mod sentence_transformers;
mod sglang;
mod transformers;
pub(crate) mod vllm;

use super::Engine;

/// Every engine. A model that names none gets the first one that reads its format, serves its task and is
/// installed.
pub(super) const REGISTRY: &[Engine] = &[
    vllm::ENGINE,
    llama_cpp::ENGINE,
    transformers::ENGINE,
    sentence_transformers::ENGINE,
    openvino::ENGINE,
    sglang::ENGINE,
];
