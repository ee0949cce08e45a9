//! Copies a checkpoint to another place.

use std::ffi::OsStr;
use std::sync::Arc;

use super::Checkpoint;
use crate::api::files::push::PushContents;
use crate::base::error::Result;
use crate::publish::{PublishOptions, Published};
use crate::request::options::LoadOptions;

#[doc(hidden)]
impl Checkpoint {
    /// Copies what `pull` would to `destination`. `read` says how the source is read and verified.
    pub async fn push(&self, destination: &OsStr, read: &LoadOptions, write: &PublishOptions) -> Result<Published> {
        self.push_contents(read).await?.publish(destination, write).await
    }

    pub(crate) async fn push_contents(&self, read: &LoadOptions) -> Result<PushContents> {
        self.source_files.push_contents(Some(Arc::clone(&self.catalog)), read).await
    }
}
