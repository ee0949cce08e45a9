//! Checks the hashes of files that an engine will read by itself.

use std::sync::Arc;

use super::pull::companions;
use super::{Caching, Session, SourceFiles, check};
use crate::base::error::{ErrorCode, Result};
use crate::discover::open::Origin;
use crate::discover::resolve::WeightFile;
use crate::fetch::transfer::Transfer;
use crate::format::Format;
use crate::load::hash_plan::HashPlan;
use crate::request::options::{LoadOptions, LoadSettings, Verify};
use crate::store;

impl SourceFiles {
    /// The path and size of a GGUF model's `mmproj` file. The path is relative to the model's folder or, for a remote
    /// model, to its copy.
    ///
    /// A local file is verified as in a whole load, since nothing else reads it before the engine does.
    pub async fn projector(&self, options: &LoadOptions) -> Result<Option<(String, u64)>> {
        let Session { threads, transfer, settings, .. } = self.session(options, Caching::Off).await?;
        let origin = Arc::clone(&self.origin);
        let work = async move {
            let Some((name, object)) = companions::find(&transfer, &origin).await?.projector else { return Ok(None) };
            let size = object.size;
            let folder = store::split(&object.path).0.to_owned();
            if transfer.store.local_path(&folder).is_none() {
                return Ok(Some((name, size)));
            }
            let path = if folder == origin.folder { name.clone() } else { format!("../{name}") };
            let objects = [Arc::clone(&object)];
            let mut projector_origin = Origin::clone(&origin);
            projector_origin.holes = companions::holes(&origin, &objects).await?;
            projector_origin.hashes = origin.gather_hashes(&transfer, &objects).await;
            projector_origin.folder = folder;
            projector_origin.files =
                vec![WeightFile { name, object: Arc::clone(&object), format: Some(Format::Gguf), extra: false }];
            let projector_origin = Arc::new(projector_origin);
            let plan = HashPlan::new(
                Arc::clone(&transfer),
                Arc::clone(&projector_origin),
                vec![(object, true)],
                settings.verify,
            )
            .await?;
            let hashed = if plan.hashes(&objects[0]) { &objects[..] } else { &[] };
            let mut errors = check::read(&transfer, &projector_origin, hashed, &plan.hashed, &settings).await;
            errors.pop().map_or(Ok(Some((path, size))), Err)
        };
        threads.spawn(work).await?
    }

    /// Verifies the files as a whole load would, for an engine that reads them itself.
    pub async fn verify_files(&self, options: &LoadOptions) -> Result<()> {
        let session = self.session(options, Caching::BestEffort).await?;
        let transfer = Arc::clone(&session.transfer);
        let origin = Arc::clone(&self.origin);
        let work = async move {
            let plan = plan_whole_files(&transfer, &origin, session.settings.verify).await?;
            hash_files(&transfer, &origin, &plan, &session.settings).await
        };
        let outcome = session.threads.spawn(work).await?;
        session.meter.stop();
        outcome
    }
}

/// Decides which of the origin's files are hashed, if all of them are read whole.
pub(super) async fn plan_whole_files(
    transfer: &Arc<Transfer>,
    origin: &Arc<Origin>,
    verify: Verify,
) -> Result<HashPlan> {
    let files = origin.objects().into_iter().map(|object| (object, true)).collect();
    HashPlan::new(Arc::clone(transfer), Arc::clone(origin), files, verify).await
}

/// Reads the files that the plan hashes, and compares them with their hashes.
pub(super) async fn hash_files(
    transfer: &Arc<Transfer>,
    origin: &Origin,
    plan: &HashPlan,
    settings: &LoadSettings,
) -> Result<()> {
    let hashed: Vec<_> = origin.objects().into_iter().filter(|object| plan.hashes(object)).collect();
    let errors = check::read(transfer, origin, &hashed, &plan.hashed, settings).await;
    // After one mismatch the cache accepts no more blocks, which fails the other files too. So report the mismatch.
    errors.into_iter().min_by_key(|error| error.code() != ErrorCode::Corrupt).map_or(Ok(()), Err)
}
