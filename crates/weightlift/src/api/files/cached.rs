//! Brings whole files into the node cache, and into the folders there that engines are given.

use std::path::PathBuf;
use std::sync::Arc;

use super::pull::ModelFolder;
use super::verified::{hash_files, plan_whole_files};
use super::{Caching, OriginFallback, Session, SourceFiles, check};
use crate::base::digest::short_digest;
use crate::base::error::{Error, ErrorCode, Result, Warning};
use crate::base::runtime::blocking;
use crate::base::text::abridged_list;
use crate::discover::open::Origin;
use crate::discover::resolve::Catalog;
use crate::fetch::cache::{self, Lease};
use crate::fetch::transfer::Transfer;
use crate::request::options::{LoadOptions, LoadSettings};
use crate::request::report::{Progress, Report};
use crate::store::Medium;

/// How many times a model's files are fetched and checked before the cache's disk is taken to be faulty.
const MAX_FILL_ATTEMPTS: usize = 3;

impl SourceFiles {
    /// Makes a folder in the lease's cache with the config, the tokenizer and whatever else lies beside the weights.
    pub async fn small_files_folder(&self, lease: &Arc<Lease>, options: &LoadOptions) -> Result<Arc<ModelFolder>> {
        let folder = self.prepare_folder(lease, None, options).await?;
        self.complete_folder(&folder, options).await?;
        Ok(folder)
    }

    /// Makes a model's folder in the lease's cache, with its small files.
    ///
    /// If the catalog of the `weights` is given, [`Self::complete_folder`] adds the weights too.
    pub(crate) async fn prepare_folder(
        &self,
        lease: &Arc<Lease>,
        weights: Option<Arc<Catalog>>,
        options: &LoadOptions,
    ) -> Result<Arc<ModelFolder>> {
        let Session { threads, transfer, settings, .. } = self.session(options, Caching::BestEffort).await?;
        let origin = Arc::clone(&self.origin);
        let lease = Arc::clone(lease);
        let work = async move {
            ModelFolder::prepare(&transfer, &origin, weights.as_deref(), settings.verify, lease).await.map(Arc::new)
        };
        threads.spawn(work).await?
    }

    /// Brings the weights into the node cache, however slow its disk.
    ///
    /// Other processes can read each block as soon as it is there.
    pub async fn prefetch(&self, options: &LoadOptions) -> Result<()> {
        self.cache.as_ref().ok_or_else(cache::no_cache)?;
        let options = self.with_reporter(options);
        let mut fallback = OriginFallback::default();
        loop {
            let session = self.session(&options, Caching::Required).await?;
            let meter = Arc::clone(&session.meter);
            match self.prefetch_in(session).await {
                Err(error) if fallback.should_retry(&error, &meter) => {}
                outcome => return outcome,
            }
        }
    }

    async fn prefetch_in(&self, session: Session) -> Result<()> {
        let transfer = Arc::clone(&session.transfer);
        if let Some(warning) = self.report().warnings.iter().find(|warning| warning.code() == "cache_failed") {
            return Err(Error::new(ErrorCode::Io, warning.message(), "give another `cache_dir`"));
        }
        self.refuse_unversioned(&transfer)?;
        let total = self.origin.files.iter().map(|file| file.object.size).sum();
        let _progress =
            session.settings.progress.then(|| Progress::show(&session.threads, Arc::clone(&transfer.counters), total));
        let origin = Arc::clone(&self.origin);
        let outcome = session.threads.spawn(fill_cache(transfer, origin, session.settings)).await?;
        session.meter.stop();
        outcome
    }

    fn refuse_unversioned(&self, transfer: &Transfer) -> Result<()> {
        let unversioned = self.origin.files.iter().filter(|file| transfer.store.identity(&file.object).is_none());
        let unversioned: Vec<_> = unversioned.filter(|file| file.object.usual_medium() == Medium::Network).collect();
        if unversioned.is_empty() {
            return Ok(());
        }
        let names = abridged_list(unversioned.iter().map(|file| &file.name));
        let message = format!("the server gives no strong ETag for {names}");
        Err(Error::new(ErrorCode::Unsupported, message, "only versioned files are cached; use `weightlift pull`"))
    }

    /// Fills the node cache and the shared cache, whichever are set. Unlike a load, it fails if it cannot.
    pub async fn fill(&self, options: &LoadOptions) -> Result<()> {
        let options = self.with_reporter(options);
        if self.cache.is_some() || self.shared_cache.is_none() {
            self.fill_node_cache(&options).await?;
        }
        if self.shared_cache.is_some() && self.local_folder().is_none() {
            self.fill_shared_cache(&options).await?;
        }
        Ok(())
    }

    async fn fill_shared_cache(&self, options: &LoadOptions) -> Result<()> {
        let Session { threads, transfer, settings, meter } = self.session(options, Caching::Required).await?;
        let warnings = if transfer.has_shared_cache() { Vec::new() } else { self.report().warnings };
        if let Some(warning) = warnings.iter().find(|warning| warning.code() == "shared_cache_failed") {
            return Err(Error::new(ErrorCode::Io, warning.message(), "check `shared_cache`, and its credentials"));
        }
        self.refuse_unversioned(&transfer)?;
        let origin = Arc::clone(&self.origin);
        let total = origin.files.iter().map(|file| file.object.size).sum();
        let is_read_already = self.cache.is_some();
        let _progress = (settings.progress && !is_read_already)
            .then(|| Progress::show(&threads, Arc::clone(&transfer.counters), total));
        let fill = async move {
            let objects = origin.objects();
            if !is_read_already {
                // Reading them as a load does shares the work with other machines, and verifies what is there.
                transfer.expect_whole(&objects).await?;
                let plan = plan_whole_files(&transfer, &origin, settings.verify).await?;
                let errors = Box::pin(check::read(&transfer, &origin, &objects, &plan.hashed, &settings)).await;
                transfer.flush_cache().await;
                errors.into_iter().next().map_or(Ok(()), Err)?;
            }
            Box::pin(transfer.complete_shared(&objects)).await
        };
        let outcome = threads.spawn(fill).await?;
        meter.stop();
        outcome
    }

    /// Brings the weights into the node cache with all else that an engine needs, and records that they are there.
    ///
    /// The model can then be served while its store is unavailable.
    async fn fill_node_cache(&self, options: &LoadOptions) -> Result<()> {
        self.prefetch(options).await?;
        if self.local_folder().is_some() {
            return Ok(());
        }
        let Session { threads, transfer, meter, .. } = self.session(options, Caching::Required).await?;
        let origin = Arc::clone(&self.origin);
        let fill_the_rest = async move {
            let (files, _) = check::files(&transfer, &origin).await?;
            let rest: Vec<_> = files.into_iter().skip(origin.files.len()).map(|(_, object)| object).collect();
            transfer.prefetch(&rest).await?;
            transfer.try_flush_cache().await
        };
        // Loads need only the weights, so they are not failed for what lies beside those.
        if let Err(error) = threads.spawn(fill_the_rest).await? {
            let error = error.map_message(|cause| format!("only the weights are cached: {cause}"));
            meter.transfer.warn(Warning::of("cache_failed", &error));
        }
        meter.stop();
        self.remember().await
    }

    /// A folder in the cache for the caller to fill, which belongs to this version of the weights, and its lease. It
    /// blocks.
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
        let shared_folder = Arc::clone(folder);
        let make_room = blocking(move || {
            // A failure to evict matters only if it leaves too little room, which `check_room` reports.
            let _ = shared_folder.entry.evict_other_versions();
            shared_folder.check_room()
        });
        self.connection().await?.threads.spawn(make_room).await??;
        if folder.has_only_small_files() {
            return Ok(Vec::new());
        }
        let mut fallback = OriginFallback::default();
        for _ in 0..MAX_FILL_ATTEMPTS {
            let Session { threads, transfer, settings, meter } = self.session(options, Caching::Required).await?;
            let origin = Arc::clone(&folder.large_origin);
            transfer.allow_past_cache_limit();
            let filled = threads.spawn(fill_cache(Arc::clone(&transfer), origin, settings)).await?;
            transfer.counters.add_to(&mut report);
            match filled {
                Err(error) if fallback.should_retry(&error, &meter) => continue,
                filled => filled?,
            }

            // A new session sees the proofs of verification that the last one has just stored, so it compares the
            // cached blocks with them.
            let Session { threads, transfer, settings, .. } = self.session(options, Caching::Required).await?;
            let counters = Arc::clone(&transfer.counters);
            let folder = Arc::clone(folder);
            let place = async move {
                let is_intact = transfer.check_cached(&folder.large_origin.objects()).await?;
                if is_intact {
                    folder.place_large_files(&transfer, &settings).await?;
                }
                Ok::<_, Error>(is_intact)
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
}

/// Brings the origin's remote files into the cache, and hashes the files that a whole load would hash.
async fn fill_cache(transfer: Arc<Transfer>, origin: Arc<Origin>, settings: LoadSettings) -> Result<()> {
    transfer.mark_in_use(&origin.objects()).await?;
    transfer.expect_whole(&origin.objects()).await?;
    let plan = plan_whole_files(&transfer, &origin, settings.verify).await?;
    // Hashing a file reads it through the cache, so only the others need a fetch of their own.
    let unhashed: Vec<_> = origin.objects().into_iter().filter(|object| !plan.hashes(object)).collect();
    let filled = tokio::try_join!(transfer.prefetch(&unhashed), hash_files(&transfer, &origin, &plan, &settings));
    origin.manifests.explain(&transfer, filled).await?;
    transfer.try_flush_cache().await
}
