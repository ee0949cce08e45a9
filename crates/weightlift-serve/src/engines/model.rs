//! What a driver is told about a model once its files have been opened.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use weightlift::ErrorCode;
use weightlift::internal::{Format, Lease};

use super::Install;
use crate::engines::Source;
use crate::failure::{Failure, Result};

/// Every kind of tokenizer has a file with one of these in its name.
const TOKENIZER_MARKS: [&str; 5] = ["token", "vocab", ".model", ".spm", "tekken"];

pub(crate) struct Model {
    pub(crate) install: Install,
    /// Where the engine's loader finds the weights.
    pub(crate) source: Source,
    /// The JSON of a `Handover`, which tells that loader the version and the storage options. It may hold secrets.
    pub(crate) handover: Option<String>,
    /// The address of the original source without its secrets, for messages.
    pub(crate) display_source: String,
    /// The folder that the engine is given as its model. The weights may not be in it until the fetch has ended.
    pub(crate) folder: PathBuf,
    /// A folder that already holds the config and the tokenizer.
    pub(crate) config_folder: PathBuf,
    pub(crate) format: Format,
    /// The name of the first file of weights.
    pub(crate) first_file: String,
    /// The name of the multimodal projector (`mmproj`) file beside a GGUF model.
    pub(crate) projector: Option<String>,
    pub(crate) shape: Shape,
    pub(crate) adapters: Vec<Adapter>,
    /// Why each of the config's other adapters could not be fetched, by name.
    pub(crate) adapter_errors: BTreeMap<String, Failure>,
    /// Keeps the model's files and folders, and the engine's compile cache, from being evicted. It must be held for as
    /// long as the engine runs.
    pub(crate) lease: Arc<Lease>,
    /// What `weightlift cache list` shows the model as.
    pub(crate) name_in_cache: String,
    /// A hash that changes when the engine's installation does, or any of the files but the adapters'. It is `None` if
    /// the source gives its files no versions.
    pub(crate) fingerprint: Option<String>,
}

impl Model {
    /// Fails unless the config folder has a file with one of these names.
    pub(super) fn require_one_of(&self, names: &[&str], hint: &str) -> Result<()> {
        if names.iter().any(|name| self.config_folder.join(name).is_file()) {
            return Ok(());
        }
        let message = format!("{} has no {}, which {} needs", self.display_source, names[0], self.install.engine);
        Err(Failure::new(ErrorCode::NotFound, message, hint))
    }

    /// Fails for a language model that was saved without its tokenizer. An engine would find out late, or would make an
    /// empty one and answer with nonsense.
    pub(super) fn require_tokenizer(&self, args: &[String]) -> Result<()> {
        let is_needed = self.shape.task == Task::Generation && self.shape.has_vocabulary && self.format != Format::Gguf;
        // These may name another tokenizer, or do without one.
        let is_in_args =
            args.iter().any(|arg| ["tokenizer", "processor", "--config"].iter().any(|it| arg.contains(it)));
        let is_tokenizer = |name: &str| TOKENIZER_MARKS.iter().any(|mark| name.contains(mark));
        let lacks_it = self.config_folder.read_dir().is_ok_and(|entries| {
            !entries.flatten().any(|entry| is_tokenizer(&entry.file_name().to_string_lossy().to_ascii_lowercase()))
        });
        if is_needed && !is_in_args && lacks_it {
            let message = format!("{} has no tokenizer, which {} needs", self.display_source, self.install.engine);
            let hint =
                "copy the tokenizer's files beside the weights; `save_pretrained` writes them if given `tokenizer=`";
            return Err(Failure::new(ErrorCode::NotFound, message, hint));
        }
        Ok(())
    }
}

/// A LoRA adapter whose files are on the local disk.
pub(crate) struct Adapter {
    pub(crate) name: String,
    pub(crate) folder: PathBuf,
    /// The name of its file of weights in `folder`.
    pub(crate) file: String,
    /// Its LoRA rank, if it has a config that gives one.
    pub(crate) rank: Option<u64>,
    /// A hash that changes when its source or its files do.
    pub(crate) fingerprint: String,
}

/// What a model is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Task {
    /// It makes text. Any model that is not known to do something else counts as such.
    Generation,
    Embedding,
    /// It scores how well documents match a query.
    Reranking,
}

impl Task {
    pub(super) const ALL: &[Self] = &[Self::Generation, Self::Embedding, Self::Reranking];

    /// What such a model does, to follow its name in a message.
    pub(crate) fn description(self) -> &'static str {
        match self {
            Self::Generation => "is not an embedding or a reranking model",
            Self::Embedding => "is an embedding model",
            Self::Reranking => "is a reranking model",
        }
    }
}

/// What is known of a model when its engine is chosen.
pub(crate) struct Profile {
    pub(crate) task: Task,
    /// Whether it has the modules.json of sentence-transformers, which says how its outputs are pooled.
    pub(crate) has_modules: bool,
    pub(crate) weight_bytes: u64,
}

/// The sizes that decide how much memory a model needs, and its task.
pub(crate) struct Shape {
    pub(crate) weight_bytes: u64,
    pub(crate) task: Task,
    /// Whether the config gives the size of a vocabulary, as a language model's does.
    pub(crate) has_vocabulary: bool,
    /// The numbers that stand for one token between two layers, or zero if that is unknown.
    pub(crate) hidden_size: u64,
    /// The bytes of 16-bit keys and values for one token, or zero if that is unknown.
    pub(crate) kv_bytes_per_token: u64,
    /// The most tokens in one request.
    pub(crate) context_length: u64,
}

impl Shape {
    /// The bytes to reserve for a KV cache that grows with use: those of a typical context, and not of the longest.
    pub(crate) fn typical_kv_cache_bytes(&self) -> u64 {
        self.kv_cache_bytes(self.context_length.min(8192))
    }

    /// The tokens for a KV cache that is allocated at the start. The engine refuses to start unless one whole context
    /// fits, and is of little use unless a few short ones do.
    pub(super) fn preallocated_tokens(&self) -> u64 {
        (self.context_length + 1024).max((8 * self.context_length).min(32_768))
    }

    /// The size of a KV cache that holds so many tokens. Only a model that makes text needs one.
    pub(super) fn kv_cache_bytes(&self, tokens: u64) -> u64 {
        if self.task == Task::Generation { self.kv_bytes_per_token * tokens } else { 0 }
    }
}
