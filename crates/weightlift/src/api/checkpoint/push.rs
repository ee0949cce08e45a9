//! Copies a checkpoint to another place.

use std::ffi::OsStr;
use std::sync::Arc;

use super::Checkpoint;
use crate::api::files::push::PushContents;
use crate::base::error::Result;
use crate::publish::{PublishOptions, Published, publish};
use crate::request::options::LoadOptions;

#[doc(hidden)]
impl Checkpoint {
    /// Copies what `pull` would to `destination`. `read` says how the source is read and verified.
    pub async fn push(&self, destination: &OsStr, read: &LoadOptions, write: &PublishOptions) -> Result<Published> {
        let PushContents { files, left_out, session } =
            self.source_files.push_contents(Some(Arc::clone(&self.catalog)), read).await?;
        let published = publish(files, destination, &PublishOptions { is_whole_model: true, ..write.clone() }).await?;
        session.threads.spawn(async move { session.transfer.flush_cache().await }).await?;
        session.meter.stop();
        Ok(Published { left_out, ..published })
    }
}
