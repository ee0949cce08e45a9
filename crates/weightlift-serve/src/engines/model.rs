//! A model whose files have been opened, as an engine is told of it.

use std::path::PathBuf;

use super::Install;
use crate::spec::Source;

pub(crate) struct Model {
    pub(crate) install: Install,
    /// Where the engine's loader finds the weights.
    pub(crate) source: Source,
    /// The source, as a message names it.
    pub(crate) shown: String,
    /// What the engine is given. The weights may not be there until the fetch has ended.
    pub(crate) folder: PathBuf,
    /// Where the config and the tokenizer are already.
    pub(crate) beside: PathBuf,
    pub(crate) first_file: String,
    /// The `mmproj` file beside a GGUF model.
    pub(crate) projector: Option<String>,
    pub(crate) shape: Shape,
    pub(crate) adapters: Vec<Adapter>,
    /// Changes when any of the files or the engine does, if the source can tell.
    pub(crate) fingerprint: Option<String>,
}

pub(crate) struct Adapter {
    pub(crate) name: String,
    pub(crate) folder: PathBuf,
    pub(crate) file: String,
    pub(crate) rank: Option<u64>,
}

pub(crate) struct Shape {
    pub(crate) weights: u64,
    /// Whether it makes embeddings rather than text.
    pub(crate) embeds: bool,
    /// The bytes of 16-bit keys and values for one token, or zero if that is unknown.
    pub(crate) kv_per_token: u64,
    /// The most tokens in one request.
    pub(crate) context: u64,
}
