//! What the command and the engines' adapters do with a checkpoint's whole files. No part of the stable interface.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Caching, Checkpoint, Session, start_threads};
use crate::check::{self, Checked};
use crate::digest::short_digest;
use crate::format::Format;
use crate::load::{Progress, Purpose};
use crate::open::Origin;
use crate::pull::{Pull, PullOptions, PullOutcome, companions};
use crate::resolve::WeightFile;
use crate::source::Source;
use crate::store::{self, Object, Version};
use crate::text::some_of;
use crate::verify::{Offers, Plan, Verify};
use crate::{Error, ErrorCode, LoadOptions, OpenOptions, Result, Select, cache, open};

#[doc(hidden)]
impl Checkpoint {
    /// The format of the chosen files. Where their names do not say it, it is a guess.
    pub fn format(&self) -> Format {
        let guess =
            if self.metadata().contains_key("general.architecture") { Format::Gguf } else { Format::Safetensors };
        self.origin.files.first().and_then(|file| file.format).unwrap_or(guess)
    }

    /// The folder of the chosen files, if they are on this machine.
    pub fn local_folder(&self) -> Option<PathBuf> {
        self.connection.get()?.store.local_path(&self.origin.folder)
    }

    /// Text that changes whenever a chosen file does, local ones too, if the source can tell one version from another.
    pub fn fingerprint(&self) -> Option<String> {
        let store = &self.connection.get()?.store;
        let versions = self.origin.files.iter().map(|file| match &file.object.version {
            Version::File(stamp) => Some(format!("{} {stamp:?}\n", file.name)),
            _ => store.identity(&file.object),
        });
        Some(short_digest(&versions.collect::<Option<String>>()?))
    }

    /// The size of a GGUF model's `mmproj`, and its path from the model's folder, or for a remote model from its copy.
    ///
    /// A local one gets the checks of a whole load, since nothing else reads it before the engine does.
    pub async fn projector(&self, options: &LoadOptions) -> Result<Option<(String, u64)>> {
        let (session, origin) = (self.session(options, Caching::Off).await?, Arc::clone(&self.origin));
        let Session { threads, transfer, settings, .. } = session;
        let work = async move {
            let Some((name, object)) = companions::find(&transfer, &origin).await?.projector else { return Ok(None) };
            let (size, folder) = (object.size, store::split(&object.path).0.to_owned());
            if transfer.store.local_path(&folder).is_none() {
                return Ok(Some((name, size)));
            }
            let path = if folder == origin.folder { name.clone() } else { format!("../{name}") };
            let objects = [Arc::clone(&object)];
            let mut own = Origin::clone(&origin);
            own.holes = companions::holes(&origin, &objects).await?;
            own.offers = Offers::gather(&transfer, &origin.root, &objects).await;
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
        let (transfer, objects) = (Arc::clone(&session.transfer), self.origin.objects());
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
        let total = objects.iter().map(|object| object.size).sum();
        let _progress =
            session.settings.progress.then(|| Progress::show(&session.threads, Arc::clone(&transfer.counters), total));
        let (unhashed, hashing) = self.hash_files(&session).await?;
        let work = async move {
            transfer.expect(&objects).await?;
            // Hashing a file reads it through the cache.
            tokio::try_join!(transfer.prefetch(&unhashed), hashing)?;
            transfer.flush().await
        };
        let outcome = session.threads.spawn(work).await?;
        session.meter.stop();
        outcome
    }

    /// Makes the checks of a whole load, for an engine that reads the files itself.
    pub async fn verify_files(&self, options: &LoadOptions) -> Result<()> {
        let session = self.session(options, Caching::Eager).await?;
        let outcome = session.threads.spawn(self.hash_files(&session).await?.1).await?;
        session.meter.stop();
        outcome
    }

    /// The names of the files that a load with these options would hash. It fails as that would for a hole.
    pub async fn hashed_files(&self, options: &LoadOptions) -> Result<Vec<String>> {
        let is_plain = self.origin.offers.as_ref().is_ok_and(Offers::is_empty) && self.origin.holes.is_empty();
        if is_plain && options.verifies()? != Verify::Everything {
            return Ok(Vec::new());
        }
        let files = self.files_read(&self.selected(options)?, options);
        let plan = self.plan_hashes(&self.session(options, Caching::Eager).await?, files).await?;
        Ok(self.origin.files.iter().filter(|file| plan.hashes(&file.object)).map(|file| file.name.clone()).collect())
    }

    /// The weight files that need no hashing, and the work of hashing the others.
    async fn hash_files(
        &self,
        session: &Session,
    ) -> Result<(Vec<Arc<Object>>, impl Future<Output = Result<()>> + use<>)> {
        let files = self.origin.objects().into_iter().map(|object| (object, true));
        let plan = self.plan_hashes(session, files.collect()).await?;
        let (hashed, unhashed): (Vec<_>, _) = self.origin.objects().into_iter().partition(|object| plan.hashes(object));
        let (transfer, origin, room) =
            (Arc::clone(&session.transfer), Arc::clone(&self.origin), check::room(&session.settings));
        let hashing = async move {
            let errors = check::read(&transfer, &origin, (&hashed, &plan.hashed), room).await;
            // After one mismatch the cache takes no more, which stops the other files too.
            errors.into_iter().min_by_key(|error| error.code() != ErrorCode::Corrupt).map_or(Ok(()), Err)
        };
        Ok((unhashed, hashing))
    }

    /// Reads every file of the model from the source, and compares it with every hash that the source offers.
    pub async fn check(&self, options: &LoadOptions) -> Result<Vec<Checked>> {
        let session = self.session(options, Caching::Off).await?;
        let (transfer, origin, settings) = (session.transfer, Arc::clone(&self.origin), session.settings);
        let url = transfer.store.url(&origin.folder);
        // Hashes of single tensors are checked by loading them, which checks the whole file's too.
        let with_own: HashSet<_> =
            self.tensors().iter().filter(|info| info.entry().has_hash()).map(|info| info.file().to_owned()).collect();
        let (loaded, threads) = (with_own.clone(), Arc::clone(&session.threads));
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
        // An identity ends with the version, after an address that may differ from one machine to the next.
        let version = |object: &Arc<Object>| Some(store.identity(object)?.rsplit('\n').next()?.to_owned());
        Some(short_digest(&self.origin.objects().iter().map(version).collect::<Option<Vec<_>>>()?.join("\n")))
    }

    /// The names of the files, and of the folders, in a folder of a source.
    pub async fn names(source: &OsStr, folder: &str, options: &OpenOptions) -> Result<(Vec<String>, Vec<String>)> {
        let (source, tuning) = (Source::parse(source)?, options.tuning()?);
        let mut options = options.clone();
        options.file = Some(folder.into());
        let threads = start_threads(&source, tuning, None)?;
        threads.spawn(open::names(source, options, tuning)).await?
    }

    async fn load_and_drop(&self, file: &str, options: &LoadOptions) -> Result<()> {
        let (file, mut options) = (file.to_owned(), options.clone());
        (options.verify, options.select) = (Some(true), Some(Select::predicate(move |info| info.file() == file)));
        let mut stream = self.start(&options, Purpose::Stream, Caching::Off).await?;
        while stream.next_async().await.transpose()?.is_some() {}
        Ok(())
    }
}
