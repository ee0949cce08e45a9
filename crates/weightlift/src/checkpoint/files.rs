//! What the command and the engines' adapters do with a checkpoint's whole files. No part of the stable interface.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Caching, Checkpoint, Session, start_threads};
use crate::cache::Lease;
use crate::check::{self, Checked};
use crate::digest::short_digest;
use crate::format::Format;
use crate::load::{Progress, Purpose};
use crate::open::Origin;
use crate::options::LoadSettings;
use crate::pull::{ModelFolder, Pull, PullOptions, PullOutcome, companions};
use crate::resolve::WeightFile;
use crate::session::blocking;
use crate::source::Source;
use crate::store::{self, Object};
use crate::text::some_of;
use crate::transfer::Transfer;
use crate::verify::{ExpectedHashes, Plan, Verify};
use crate::{Error, ErrorCode, LoadOptions, OpenOptions, Report, Result, Select, Warning, cache, open};

/// How often a model's files are fetched and checked before the cache's disk is taken to be faulty.
const MOST_REPAIRS: usize = 3;

#[doc(hidden)]
impl Checkpoint {
    /// The format of the chosen files. Where their names do not say it, it is a guess.
    pub fn format(&self) -> Format {
        let guess =
            if self.metadata().contains_key("general.architecture") { Format::Gguf } else { Format::Safetensors };
        self.origin.files.first().and_then(|file| file.format).unwrap_or(guess)
    }

    /// What the cache lists the model as: its source, without secrets.
    pub fn name(&self) -> &str {
        &self.origin.name
    }

    /// The folder of the chosen files, if they are on this machine.
    pub fn local_folder(&self) -> Option<PathBuf> {
        self.connection.get()?.store.local_path(&self.origin.folder)
    }

    /// Text that changes whenever a chosen file does, local ones too, if the source can tell one version from another.
    pub fn fingerprint(&self) -> Option<String> {
        let store = &self.connection.get()?.store;
        let versions = self.origin.files.iter().map(|file| store.version_digest(&file.object));
        Some(short_digest(&versions.collect::<Option<String>>()?))
    }

    /// The size of a GGUF model's `mmproj`, and its path from the model's folder, or for a remote model from its copy.
    ///
    /// A local one gets the checks of a whole load, since nothing else reads it before the engine does.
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
            let mut own = Origin::clone(&origin);
            own.holes = companions::holes(&origin, &objects).await?;
            own.hashes = ExpectedHashes::gather(&transfer, &origin.root, &objects).await;
            own.folder = folder;
            own.files =
                vec![WeightFile { name, object: Arc::clone(&object), format: Some(Format::Gguf), extra: false }];
            let own = Arc::new(own);
            let plan =
                Plan::new(Arc::clone(&transfer), Arc::clone(&own), vec![(object, true)], settings.verify).await?;
            let hashed = if plan.hashes(&objects[0]) { &objects[..] } else { &[] };
            let mut errors = check::read(&transfer, &own, (hashed, &plan.hashed), check::room(&settings)).await;
            errors.pop().map_or(Ok(Some((path, size))), Err)
        };
        threads.spawn(work).await?
    }

    /// Copies the model into `folder`.
    pub async fn pull(&self, folder: &Path, how: PullOptions, options: &LoadOptions) -> Result<PullOutcome> {
        let session = self.session(options, Caching::Eager).await?;
        let pull = Pull {
            threads: Arc::clone(&session.threads),
            transfer: session.transfer,
            origin: Arc::clone(&self.origin),
            catalog: Arc::clone(&self.catalog),
            settings: session.settings,
            folder: crate::env::expand_home(folder.into()),
            options: how,
        };
        let pulled = session.threads.spawn(pull.run()).await?;
        session.meter.stop();
        pulled
    }

    /// Brings the weights into the node cache, however slow its disk. Other processes can read each block at once.
    pub async fn prefetch(&self, options: &LoadOptions) -> Result<()> {
        self.cache.as_ref().ok_or_else(cache::no_cache)?;
        let session = self.session(options, Caching::Patient).await?;
        let transfer = Arc::clone(&session.transfer);
        if let Some(warning) = self.report().warnings.iter().find(|warning| warning.code() == "cache_failed") {
            return Err(Error::new(ErrorCode::Io, warning.message(), "give another `cache_dir`"));
        }
        let unfit: Vec<_> = self.origin.files.iter().filter(|file| !transfer.caches(&file.object)).collect();
        if unfit.iter().any(|file| file.object.usual_medium() == crate::store::Medium::Network) {
            let message =
                format!("the server gives no strong ETag for {}", some_of(unfit.iter().map(|file| &file.name)));
            return Err(Error::new(
                ErrorCode::Unsupported,
                message,
                "only versioned files are cached; use `weightlift pull`",
            ));
        }
        let total = self.origin.files.iter().map(|file| file.object.size).sum();
        let _progress =
            session.settings.progress.then(|| Progress::show(&session.threads, Arc::clone(&transfer.counters), total));
        let origin = Arc::clone(&self.origin);
        let outcome = session.threads.spawn(fill_cache(transfer, origin, session.settings)).await?;
        session.meter.stop();
        outcome
    }

    /// Makes a folder in the lease's cache for an engine that opens the model's files itself, or without weights for one
    /// that needs only the config and the tokenizer. The checkpoint should have been opened with the same cache.
    ///
    /// The small files are there when it returns. [`Checkpoint::complete_folder`] adds the large ones.
    pub async fn prepare_folder(
        &self,
        lease: &Arc<Lease>,
        with_weights: bool,
        options: &LoadOptions,
    ) -> Result<Arc<ModelFolder>> {
        let Session { threads, transfer, settings, .. } = self.session(options, Caching::Eager).await?;
        let origin = Arc::clone(&self.origin);
        let catalog = Arc::clone(&self.catalog);
        let lease = Arc::clone(lease);
        let work = async move {
            ModelFolder::prepare(&transfer, &origin, &catalog, settings.verify, with_weights, lease).await.map(Arc::new)
        };
        threads.spawn(work).await?
    }

    /// A leased folder in the cache that belongs to this version of the weights, and that the caller fills. It blocks.
    ///
    /// There is none without a cache that can be written to, for local weights, or for weights that have no version.
    pub fn scratch_folder(&self) -> Option<(PathBuf, Arc<Lease>)> {
        let version = self.fingerprint().filter(|_| self.local_folder().is_none())?;
        let lease = Arc::new(Lease::new(&self.options).ok()?);
        let key = short_digest(&format!("scratch\n{}\n{version}", self.name()));
        Some((lease.scratch_folder(&key, self.name()).ok()?, lease))
    }

    /// Fetches what the cache lacks of the folder's large files, checks every byte of them, and links them in.
    ///
    /// Damaged blocks are fetched again. It returns the warnings about those.
    pub async fn complete_folder(&self, folder: &Arc<ModelFolder>, options: &LoadOptions) -> Result<Vec<Warning>> {
        let mut report = Report::default();
        let making_room = Arc::clone(folder);
        let make_room = blocking(move || {
            // What cannot be evicted does no harm, unless it leaves too little room.
            let _ = making_room.entry.evict_other_versions();
            making_room.check_room()
        });
        self.connection().await?.threads.spawn(make_room).await??;
        if folder.has_only_small_files() {
            return Ok(Vec::new());
        }
        for _ in 0..MOST_REPAIRS {
            let Session { threads, transfer, settings, .. } = self.session(options, Caching::Patient).await?;
            let origin = Arc::clone(&folder.large_origin);
            transfer.allow_past_cache_limit();
            let revalidation = Arc::clone(&transfer).revalidate(origin.unpinned(origin.objects()));
            let filling = fill_cache(Arc::clone(&transfer), origin, settings);
            threads.spawn(async move { tokio::try_join!(revalidation, filling) }).await??;
            transfer.counters.add_to(&mut report);

            // A new session sees the proofs that the last one has just stored, and so compares the blocks with them.
            let Session { threads, transfer, settings, .. } = self.session(options, Caching::Patient).await?;
            let counters = Arc::clone(&transfer.counters);
            let folder = Arc::clone(folder);
            let place = async move {
                let is_sound = transfer.check_cached(&folder.large_origin.objects()).await?;
                if is_sound {
                    folder.place_large_files(&transfer, &settings).await?;
                }
                Ok::<_, Error>(is_sound)
            };
            let is_placed = threads.spawn(place).await??;
            counters.add_to(&mut report);
            if is_placed {
                return Ok(report.warnings);
            }
        }
        let message = format!("the cache does not give back the bytes of {} that were written to it", self.origin.name);
        Err(Error::new(ErrorCode::Io, message, "check its disk, or set `cache_dir` to a folder on another"))
    }

    /// Makes the checks of a whole load, for an engine that reads the files itself.
    pub async fn verify_files(&self, options: &LoadOptions) -> Result<()> {
        let session = self.session(options, Caching::Eager).await?;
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

    /// The names of the files that a load with these options would hash. It fails as that would for a hole.
    pub async fn hashed_files(&self, options: &LoadOptions) -> Result<Vec<String>> {
        let is_plain = self.origin.hashes.as_ref().is_ok_and(ExpectedHashes::is_empty) && self.origin.holes.is_empty();
        if is_plain && options.verifies()? != Verify::Everything {
            return Ok(Vec::new());
        }
        let files = self.files_read(&self.selected(options)?, options);
        let plan = self.plan_hashes(&self.session(options, Caching::Eager).await?, files).await?;
        Ok(self.origin.files.iter().filter(|file| plan.hashes(&file.object)).map(|file| file.name.clone()).collect())
    }

    /// Reads every file of the model from the source, and compares it with every hash that the source offers.
    pub async fn check(&self, options: &LoadOptions) -> Result<Vec<Checked>> {
        let session = self.session(options, Caching::Off).await?;
        let transfer = session.transfer;
        let origin = Arc::clone(&self.origin);
        let settings = session.settings;
        let url = transfer.store.url(&origin.folder);
        // Hashes of single tensors are checked by loading them, which checks the whole file's too.
        let with_own: HashSet<_> =
            self.tensors().iter().filter(|info| info.entry().has_hash()).map(|info| info.file().to_owned()).collect();
        let loaded = with_own.clone();
        let threads = Arc::clone(&session.threads);
        let work = async move {
            let (files, offers) = check::files(&transfer, &origin).await?;
            let whole = files.iter().filter(|(name, _)| !loaded.contains(name)).map(|(_, object)| Arc::clone(object));
            let whole: Vec<_> = whole.collect();
            let total = whole.iter().map(|object| object.size).sum();
            let _progress = settings.progress.then(|| Progress::show(&threads, Arc::clone(&transfer.counters), total));
            let mut errors = check::read(&transfer, &origin, (&whole, &offers), check::room(&settings)).await;
            let holes = companions::holes(&origin, &whole).await?;
            let unhashed = whole.iter().filter(|object| offers.of(&object.path).is_empty());
            errors.extend(unhashed.filter_map(|object| holes.get(&object.path)).cloned());
            let checked = files.into_iter().enumerate().map(|(position, (name, object))| {
                let hashes = offers.of(&object.path).iter().map(|offer| offer.origin).collect();
                Checked { name, size: object.size, weights: position < origin.files.len(), hashes }
            });
            Ok::<_, Error>((checked.collect::<Vec<_>>(), errors))
        };
        let (mut files, mut errors) = session.threads.spawn(work).await??;
        session.meter.stop();
        for file in files.iter_mut().filter(|file| with_own.contains(&file.name)) {
            errors.extend(self.load_and_drop(&file.name, options).await.err());
            if self
                .tensors()
                .iter()
                .all(|info| info.file() != file.name || info.nbytes() == 0 || info.entry().has_hash())
            {
                file.hashes.push("the hashes inside it");
            }
        }
        check::verdict(errors, files.len(), &url).map(|()| files)
    }

    /// Differs between two checkpoints of one source if a remote file was replaced between their openings.
    pub fn versions(&self) -> Option<String> {
        let store = &self.connection.get()?.store;
        let version = |object: &Arc<Object>| Some(store.identity(object)?.version().to_owned());
        Some(short_digest(&self.origin.objects().iter().map(version).collect::<Option<Vec<_>>>()?.join("\n")))
    }

    /// What the cache lists a model from this source as. It makes no request.
    pub async fn cached_name(source: &OsStr, options: &OpenOptions) -> Result<String> {
        let source = Source::parse(source)?;
        let threads = start_threads(&source, options.tuning()?, None)?;
        threads.spawn(open::model_name(source, options.clone())).await?
    }

    /// The names of the files, and of the folders, in a folder of a source.
    pub async fn names(source: &OsStr, folder: &str, options: &OpenOptions) -> Result<(Vec<String>, Vec<String>)> {
        let source = Source::parse(source)?;
        let tuning = options.tuning()?;
        let mut options = options.clone();
        options.file = Some(folder.into());
        let threads = start_threads(&source, tuning, None)?;
        threads.spawn(open::names(source, options, tuning)).await?
    }

    async fn load_and_drop(&self, file: &str, options: &LoadOptions) -> Result<()> {
        let file = file.to_owned();
        let mut options = options.clone();
        options.verify = Some(true);
        options.select = Some(Select::predicate(move |info| info.file() == file));
        let mut stream = self.start(&options, Purpose::Stream, Caching::Off).await?;
        while stream.next_async().await.transpose()?.is_some() {}
        Ok(())
    }
}

/// Decides which of the origin's files are hashed, if all of them are read whole.
async fn plan_whole_files(transfer: &Arc<Transfer>, origin: &Arc<Origin>, verify: Verify) -> Result<Plan> {
    let files = origin.objects().into_iter().map(|object| (object, true)).collect();
    Plan::new(Arc::clone(transfer), Arc::clone(origin), files, verify).await
}

/// Reads the files that the plan hashes, and compares them with their hashes.
async fn hash_files(transfer: &Arc<Transfer>, origin: &Origin, plan: &Plan, settings: &LoadSettings) -> Result<()> {
    let hashed: Vec<_> = origin.objects().into_iter().filter(|object| plan.hashes(object)).collect();
    let errors = check::read(transfer, origin, (&hashed, &plan.hashed), check::room(settings)).await;
    // After one mismatch the cache takes no more, which fails the other files too. The mismatch is the cause.
    errors.into_iter().min_by_key(|error| error.code() != ErrorCode::Corrupt).map_or(Ok(()), Err)
}

/// Brings the origin's remote files into the cache, and hashes the files that a whole load would hash.
async fn fill_cache(transfer: Arc<Transfer>, origin: Arc<Origin>, settings: LoadSettings) -> Result<()> {
    transfer.mark_in_use(&origin.objects()).await?;
    let plan = plan_whole_files(&transfer, &origin, settings.verify).await?;
    // Hashing a file reads it through the cache, so only the others need a fetch of their own.
    let unhashed: Vec<_> = origin.objects().into_iter().filter(|object| !plan.hashes(object)).collect();
    tokio::try_join!(transfer.prefetch(&unhashed), hash_files(&transfer, &origin, &plan, &settings))?;
    transfer.try_flush_cache().await
}
