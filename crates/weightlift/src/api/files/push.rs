//! Offers the files that a pull would copy as the content of an upload.

use std::ffi::OsStr;
use std::sync::Arc;

use super::pull::contents::{PlannedFile, PullContents};
use super::{Caching, Session, SourceFiles};
use crate::base::error::Result;
use crate::discover::resolve::Catalog;
use crate::fetch::transfer;
use crate::publish::{OutputFile, PublishOptions, Published, SourcePlaces, StoredFile, StoredFiles, publish};
use crate::request::options::{LoadOptions, Verify};
use crate::store::Medium;

/// The files that make up a copy of a model. None of them has been read yet.
pub(crate) struct PushContents {
    /// Weights first.
    pub(crate) files: Vec<OutputFile>,
    /// The source's other files, and its folders, which end with `/`.
    pub(crate) left_out: Vec<String>,
    /// The session in which the files are read.
    pub(crate) session: Session,
    sources: SourcePlaces,
}

impl PushContents {
    /// Writes the files as a whole model, and ends the session.
    pub(crate) async fn publish(self, destination: &OsStr, write: &PublishOptions) -> Result<Published> {
        let Self { files, left_out, session, sources } = self;
        let options = PublishOptions { is_whole_model: true, sources, ..write.clone() };
        let published = publish(files, destination, &options).await?;
        session.threads.spawn(async move { session.transfer.flush_cache().await }).await?;
        session.meter.stop();
        Ok(Published { left_out, ..published })
    }
}

impl SourceFiles {
    /// Chooses the files beside the weights, and the weights too if their catalog is given.
    pub(crate) async fn push_contents(
        &self,
        weights: Option<Arc<Catalog>>,
        options: &LoadOptions,
    ) -> Result<PushContents> {
        let session = self.session(options, Caching::BestEffort).await?;
        let stored = StoredFiles::new(Arc::clone(&session.transfer), Some(Arc::clone(&session.threads)));
        let origin = Arc::clone(&self.origin);
        let verify = session.settings.verify;
        let choose = async move {
            let transfer = &stored.transfer;
            let PullContents { files: wanted, index, left_out } =
                PullContents::choose(transfer, &origin, weights.as_deref(), verify).await?;
            let objects: Vec<_> = wanted.iter().map(|file| Arc::clone(&file.object)).collect();
            let sources = SourcePlaces::of(&*transfer.store, &objects).await?;
            transfer.mark_in_use(&objects).await?;
            Arc::clone(transfer).revalidate(origin.unpinned(objects)).await?;
            let mut files = Vec::new();
            for PlannedFile { name, object, mut hashes, layout, .. } in wanted {
                transfer::readable(&object)?;
                hashes.retain(|_| verify != Verify::Nothing);
                let sha256 = hashes.first().map(|hash| hash.sha256.clone());
                let is_sequential = transfer.medium(&object, 0..object.size.min(1)).await == Medium::Sequential;
                let content = StoredFile { files: Arc::clone(&stored), object, hashes, layout, is_sequential };
                files.push(OutputFile { name, content: Arc::new(content), sha256 });
            }
            files.extend(index.map(|index| OutputFile::from_bytes(index.name, index.text)));
            Ok((files, left_out, sources))
        };
        let chosen: Result<_> = session.threads.spawn(choose).await?;
        chosen.map(|(files, left_out, sources)| PushContents { files, left_out, session, sources })
    }
}
