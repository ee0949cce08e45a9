//! Work on whole files that also needs the checkpoint's tensors. No part of the stable interface.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::Checkpoint;
use crate::api::files::Caching;
use crate::api::files::check::{self, CheckedFile};
use crate::api::files::pull::{ModelFolder, PullOutcome, companions};
use crate::base::error::{Error, Result};
use crate::base::runtime::blocking;
use crate::fetch::cache::Lease;
use crate::format::Format;
use crate::request::options::{LoadOptions, Verify};
use crate::request::report::Progress;
use crate::request::select::Select;

#[doc(hidden)]
impl Checkpoint {
    /// The format of the chosen files.
    pub fn format(&self) -> Format {
        self.source_files.origin.format.unwrap_or(Format::Safetensors)
    }

    /// Copies the model into `folder`. With `overwrite`, it may replace and remove files that no pull wrote.
    pub async fn pull(&self, folder: &Path, overwrite: bool, options: &LoadOptions) -> Result<PullOutcome> {
        self.source_files.pull(folder, Some(Arc::clone(&self.catalog)), overwrite, options).await
    }

    /// Makes a folder in the lease's cache, for an engine that opens the model's files itself. The checkpoint should
    /// have been opened with the same cache.
    ///
    /// The small files are there when it returns. `SourceFiles::complete_folder` adds the large ones.
    pub async fn prepare_folder(&self, lease: &Arc<Lease>, options: &LoadOptions) -> Result<Arc<ModelFolder>> {
        self.source_files.prepare_folder(lease, Some(Arc::clone(&self.catalog)), options).await
    }

    /// Makes a whole folder in the checkpoint's cache, which stays there for as long as the result lives.
    pub async fn local_folder(&self, options: &LoadOptions) -> Result<Arc<ModelFolder>> {
        let files = &self.source_files;
        let settings = files.options.clone();
        let lease = files.connection().await?.threads.spawn(blocking(move || Lease::new(&settings))).await??;
        let folder = self.prepare_folder(&Arc::new(lease), options).await?;
        // The warnings that this returns reach the options' reporter too.
        files.complete_folder(&folder, options).await?;
        files.remember_for_local_loads().await;
        Ok(folder)
    }

    /// The names of the files that a load with these options would compare with their SHA-256, reading all of each.
    ///
    /// Like that load, it fails for a file that looks half-downloaded.
    pub async fn hashed_files(&self, options: &LoadOptions) -> Result<Vec<String>> {
        let origin = &self.source_files.origin;
        let nothing_to_check = !origin.may_have_hashes() && origin.holes.is_empty();
        if nothing_to_check && options.verifies()? != Verify::Everything {
            return Ok(Vec::new());
        }
        let files = self.files_read(&self.selected(options)?, options);
        let session = self.source_files.session(options, Caching::BestEffort).await?;
        let plan = self.source_files.plan_hashes(&session, files).await?;
        Ok(origin.files.iter().filter(|file| plan.checks(&file.object).file).map(|file| file.name.clone()).collect())
    }

    /// Whether a load of every tensor would compare any file with a hash. It fails as [`Self::hashed_files`] does.
    pub async fn needs_verifying(&self, options: &LoadOptions) -> Result<bool> {
        let session = self.source_files.session(options, Caching::BestEffort).await?;
        let files = self.source_files.origin.objects().into_iter().map(|object| (object, true)).collect();
        let plan = self.source_files.plan_hashes(&session, files).await?;
        Ok(self.source_files.origin.files.iter().any(|file| plan.hashes(&file.object)))
    }

    /// Reads every file of the model from the source, and compares it with every hash that the source offers.
    pub async fn check(&self, options: &LoadOptions) -> Result<Vec<CheckedFile>> {
        let session = self.source_files.session(options, Caching::Off).await?;
        let transfer = session.transfer;
        let origin = Arc::clone(&self.source_files.origin);
        let mut settings = session.settings;
        settings.verify = Verify::Everything;
        let url = transfer.store.url(&origin.folder);
        // A file with a hash for each tensor is checked by loading it, which checks the hash of the whole file too.
        let with_tensor_hashes: HashSet<_> =
            self.tensors().iter().filter(|info| info.entry().has_hash()).map(|info| info.file().to_owned()).collect();
        let loaded = with_tensor_hashes.clone();
        let threads = Arc::clone(&session.threads);
        let work = async move {
            let (files, expected) = check::files(&transfer, &origin).await?;
            let whole = files.iter().filter(|(name, _)| !loaded.contains(name)).map(|(_, object)| Arc::clone(object));
            let whole: Vec<_> = whole.collect();
            let total = whole.iter().map(|object| object.size).sum();
            let _progress = settings.progress.then(|| Progress::show(&threads, Arc::clone(&transfer.counters), total));
            let mut errors = check::read(&transfer, &origin, &whole, &expected, &settings).await;
            let holes = companions::holes(&origin, &whole).await?;
            let unhashed = whole.iter().filter(|object| expected.of(&object.path).is_empty());
            errors.extend(unhashed.filter_map(|object| holes.get(&object.path)).cloned());
            let checked = files.into_iter().enumerate().map(|(position, (name, object))| {
                let hashes = expected.of(&object.path).iter().map(|hash| hash.origin).collect();
                CheckedFile { name, size: object.size, weights: position < origin.files.len(), hashes }
            });
            Ok::<_, Error>((checked.collect::<Vec<_>>(), errors))
        };
        let (mut files, mut errors) = session.threads.spawn(work).await??;
        session.meter.stop();
        for file in files.iter_mut().filter(|file| with_tensor_hashes.contains(&file.name)) {
            errors.extend(self.load_and_drop(&file.name, options).await.err());
            let mut tensors = self.tensors().iter().filter(|info| info.file() == file.name);
            if tensors.all(|info| info.nbytes() == 0 || info.entry().has_hash()) {
                file.hashes.push("the hashes inside it");
            }
        }
        check::combine_errors(errors, files.len(), &url).map(|()| files)
    }

    /// Streams one file's tensors from the source with verification on, and discards them.
    async fn load_and_drop(&self, file: &str, options: &LoadOptions) -> Result<()> {
        let file = file.to_owned();
        let mut options = options.clone();
        options.verify = Some(true);
        options.select = Some(Select::predicate(move |info| info.file() == file));
        let mut stream = self.start_stream(&options, Caching::Off).await?;
        while stream.next_async().await.transpose()?.is_some() {}
        Ok(())
    }
}
