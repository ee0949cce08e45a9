//! The options of an upload, and its outcome.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::sources::SourcePlaces;
use crate::base::error::{Result, Warning};
use crate::request::options::{LoadOptions, LoadSettings, OpenOptions};

/// How to write a model to its destination.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct PublishOptions {
    /// Whether to replace another model that is there.
    pub overwrite: bool,
    /// The destination's endpoint and credentials, by the names in docs/sources.md.
    pub storage_options: BTreeMap<String, String>,
    /// How long a request may go without progress, retries included. The default is 30 s.
    pub timeout: Option<Duration>,
    /// The most uploads at once. The default is 64.
    pub concurrency: Option<usize>,
    /// The most bytes held on their way. The default is 1 GiB, or a quarter of free memory if that is less.
    pub memory_limit: Option<u64>,
    /// Whether to draw a progress bar on standard error. The default is to draw one on a terminal.
    pub progress: Option<bool>,
    /// Whether the files are all of a model, so that the config and tokenizer of a replaced one are removed with it.
    pub(crate) is_whole_model: bool,
    /// The files that are being copied, whose own folder is refused.
    pub(crate) sources: SourcePlaces,
}

impl PublishOptions {
    /// Validates the options, and fills in what is unset from the same variables and defaults as a load does.
    pub(super) fn settings(&self) -> Result<LoadSettings> {
        let tuning = OpenOptions { timeout: self.timeout, concurrency: self.concurrency, ..Default::default() };
        LoadOptions { memory_limit: self.memory_limit, progress: self.progress, ..Default::default() }
            .settings(tuning.tuning()?)
    }
}

impl fmt::Debug for PublishOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PublishOptions")
            .field("overwrite", &self.overwrite)
            .field("storage_options", &self.storage_options.keys())
            .finish_non_exhaustive()
    }
}

/// What was written to a destination.
#[derive(Debug, Clone, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Published {
    /// Where the model is now, in a form that can be loaded. It holds no secret.
    pub destination: String,
    /// The model's files, in the order in which they were given.
    pub files: Vec<PublishedFile>,
    /// The files of a replaced model that were removed.
    pub removed: Vec<String>,
    /// The source's files that were not copied, and its folders, which end with `/`.
    pub left_out: Vec<String>,
    /// What was odd, and did not stop the upload.
    #[serde(skip)]
    pub warnings: Vec<Warning>,
}

/// One file at the destination.
#[derive(Debug, Clone, serde::Serialize)]
#[non_exhaustive]
pub struct PublishedFile {
    /// Its path from the model's folder.
    pub name: String,
    /// Its size in bytes.
    pub size: u64,
    /// Its hash, in hex.
    pub sha256: String,
    /// Whether it was there already, and so was not uploaded.
    pub kept: bool,
}
