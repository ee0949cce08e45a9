//! Copies a model into a folder.
//!
//! Files are staged in a hidden folder inside it, and move into place only when all of them are complete. So a folder
//! never mixes two versions of a model, and an interrupted pull resumes where it stopped.

pub(crate) mod companions;
pub(super) mod contents;
mod copy;
mod digest;
mod existing;
mod index;
mod model_folder;
mod outcome;
mod ownership;
mod partial;
mod projector;
mod references;
mod target;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use contents::{PlannedFile, PullContents};
use digest::FileDigest;
use futures_util::{StreamExt, TryStreamExt, stream};
pub use model_folder::ModelFolder;
pub use outcome::{PullOutcome, PulledFile};
use target::{Changes, GatheredFile, TargetFolder};

use crate::base::digest::short_digest;
use crate::base::error::{Result, Warning};
use crate::base::runtime::{Threads, blocking, spawn};
use crate::base::text::abridged_list;
use crate::discover::open::Origin;
use crate::discover::resolve::Catalog;
use crate::fetch::transfer::Transfer;
use crate::fetch::verify;
use crate::fetch::verify::blocks::FileChecksums;
use crate::request::options::{LoadSettings, Verify};
use crate::request::report::Progress;
use crate::store::Medium;

/// One copy of a model into a folder, ready to run.
pub(crate) struct Pull {
    pub(crate) threads: Arc<Threads>,
    pub(crate) transfer: Arc<Transfer>,
    pub(crate) origin: Arc<Origin>,
    /// The catalog of the weights. Without it, only what lies beside them is copied.
    pub(crate) weights: Option<Arc<Catalog>>,
    pub(crate) settings: LoadSettings,
    pub(crate) folder: PathBuf,
    /// Whether it may replace and remove files that no pull wrote.
    pub(crate) overwrite: bool,
}

impl Pull {
    pub(crate) async fn run(self) -> Result<PullOutcome> {
        let PullContents { files: wanted, index, left_out } =
            PullContents::choose(&self.transfer, &self.origin, self.weights.as_deref(), self.settings.verify).await?;
        let objects: Vec<_> = wanted.iter().map(|file| Arc::clone(&file.object)).collect();
        let names = wanted.iter().map(|file| file.name.clone()).chain(index.iter().map(|index| index.name.clone()));
        let source = self.transfer.store.url(&self.origin.folder);
        let target = Arc::new(TargetFolder::lock(self.folder.clone(), names.collect(), source).await?);
        let changes = self.plan_changes(&wanted, index.as_ref()).await?;
        self.transfer.mark_in_use(&objects).await?;
        Arc::clone(&self.transfer).revalidate(self.origin.unpinned(objects.clone())).await?;
        let sizes = wanted.iter().map(|file| (file.name.clone(), file.object.size)).collect();
        let shared_target = Arc::clone(&target);
        blocking(move || shared_target.make_staging().and_then(|()| shared_target.check_room(sizes))).await?;

        let total = objects.iter().map(|object| object.size).sum();
        let _progress =
            self.settings.progress.then(|| Progress::show(&self.threads, Arc::clone(&self.transfer.counters), total));
        let mut gathered = self.gather(&target, wanted, &changes).await?;
        self.transfer.flush_cache().await;
        if !changes.set_aside.is_empty() {
            let names = abridged_list(&changes.set_aside);
            let place = target::SET_ASIDE;
            let message = format!("{names} had changed since the last pull; the changed copy is now in {place}");
            self.transfer.counters.warn(Warning::new("set_aside", message));
        }
        let source = self.source_key();
        blocking(move || {
            gathered.extend(index.map(|index| target.stage_text(index.name, &index.text)).transpose()?);
            target.commit(&gathered, &changes, &source)?;
            let files = gathered.into_iter().map(|gathered| gathered.file).collect();
            Ok(PullOutcome { files, left_out, removed: changes.removed })
        })
        .await
    }

    /// A digest that identifies the source's folder in the pull record. It holds no secret.
    fn source_key(&self) -> String {
        short_digest(&self.transfer.store.url(&self.origin.folder))
    }

    /// Brings every file into the staging folder, unless it is in place already.
    async fn gather(
        &self,
        target: &Arc<TargetFolder>,
        wanted: Vec<PlannedFile>,
        changes: &Changes,
    ) -> Result<Vec<GatheredFile>> {
        let large: Vec<_> = wanted.iter().filter(|file| file.object.size > partial::CHUNK).collect();
        // Each file is hashed and written in order, so several at once are what keeps the cores busy.
        let (at_once, large_at_once) = match large.first() {
            Some(file) if self.transfer.medium(&file.object, 0..1).await == Medium::Sequential => (1, 1),
            _ => {
                let large_at_once = large.len().clamp(1, (2 * self.settings.tuning.cores).min(16));
                (if large.len() > large_at_once { large_at_once } else { 16 }, large_at_once)
            }
        };
        let window = self.settings.memory_limit / 4 * 3 / large_at_once as u64;
        let start = |(position, file): (usize, PlannedFile)| {
            let kept = changes.kept.get(&file.name).and_then(|name| changes.existing[name].sha256.clone());
            let kept = kept.map(|sha256| {
                let is_current =
                    |entry: &&Arc<FileChecksums>| entry.sha256 == sha256 && entry.size() == file.object.size;
                let checksums = changes.manifest.get(&file.name).filter(is_current).cloned();
                KeptFile { path: self.folder.join(&file.name), sha256, checksums }
            });
            let gathering =
                gather_file(Arc::clone(&self.transfer), Arc::clone(target), file, kept, window, self.settings.verify);
            async move { Ok::<_, crate::base::error::Error>((position, spawn(gathering).await??)) }
        };
        let gathering: Vec<_> = wanted.into_iter().enumerate().map(start).collect();
        let gathered: BTreeMap<_, _> = stream::iter(gathering).buffer_unordered(at_once).try_collect().await?;
        Ok(gathered.into_values().collect())
    }
}

/// A file that is in place already, with the source's bytes.
struct KeptFile {
    path: PathBuf,
    sha256: String,
    /// Its entry in the folder's block manifest, if that has one for these bytes.
    checksums: Option<Arc<FileChecksums>>,
}

/// Copies one file into the staging folder, using at most `window` bytes of memory, and compares it with its hashes.
///
/// Nothing is copied for a file that is `kept`.
async fn gather_file(
    transfer: Arc<Transfer>,
    target: Arc<TargetFolder>,
    wanted: PlannedFile,
    kept: Option<KeptFile>,
    window: u64,
    verify: Verify,
) -> Result<GatheredFile> {
    let wanted = Arc::new(wanted);
    let PlannedFile { name, object, version, hashes, has_hole, .. } = &*wanted;
    let path = target.staged(name, version.as_deref());
    let staged = kept.is_none().then(|| path.clone());
    let (checksums, comparison) = match kept {
        Some(KeptFile { sha256, checksums: Some(checksums), .. }) => {
            (checksums, verify::compare(&transfer, object, &sha256, hashes).await)
        }
        Some(KeptFile { path, sha256, checksums: None }) => {
            let file = Arc::clone(&wanted);
            let digest = blocking(move || FileDigest::of_copy(&file, &path, sha256).map_err(|it| target.failure(&it)));
            digest.await?.finish(&transfer, &wanted).await?
        }
        None => {
            let failure = &|error: &_| target.failure(error);
            let destination = copy::Destination { path: path.clone(), resume: version.is_some(), failure };
            let digest = copy::copy(&transfer, object, destination, window, FileDigest::new(&wanted, verify)).await?;
            digest.finish(&transfer, &wanted).await?
        }
    };
    let matches = match comparison {
        Err(mismatch) if verify != Verify::Nothing => {
            blocking(move || Ok(std::fs::remove_file(path))).await?.ok();
            return Err(mismatch);
        }
        outcome => outcome.is_ok(),
    };
    let file = PulledFile {
        name: name.clone(),
        size: object.size,
        sha256: checksums.sha256.clone(),
        verified: matches && !hashes.is_empty(),
        kept: staged.is_none(),
    };
    Ok(GatheredFile { file, version: version.clone(), staged, listed: (matches && !has_hole).then_some(checksums) })
}
