//! Layer 8: writes a set of files to a destination, so that a reader sees all of them or an error.

mod content;
mod job;
mod options;

use std::ffi::OsStr;
use std::sync::Arc;

use async_trait::async_trait;
pub(crate) use content::{Content, OutputFile};
pub(crate) use job::Job;
pub use options::{PublishOptions, Published, PublishedFile};

use crate::base::error::{Error, Result};

/// A place that a model can be written to, such as a folder in a bucket or a tag in a registry.
#[async_trait]
pub(crate) trait Destination: Send + Sync {
    /// Writes the files, whose names have been checked, so that no reader sees a mixture of them and earlier ones.
    ///
    /// It does its work inside [`Job::unless_cancelled`], and then removes what a failure left.
    async fn write(&self, files: Vec<OutputFile>, job: &Arc<Job>) -> Result<Published>;
}

/// Writes `files` to the folder or URL `destination`. It runs on threads of its own, so any executor may poll it.
pub(crate) async fn publish(files: Vec<OutputFile>, destination: &OsStr, options: &PublishOptions) -> Result<Published> {
    let _ = (files, destination, options);
    Err(Error::bug("no destination can be written yet"))
}
