//! Keeps track of the version of a source that was last served, which stands in for the source during an outage.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use weightlift::internal::{KnownVersions, Lease, Manifest, ManifestUse, SourceFiles};
use weightlift::{ErrorCode, LoadOptions, OpenOptions};

use super::cache::{LeasedCache, unblock};
use crate::engines::Source;
use crate::failure::{Failure, Result};
use crate::log;
use crate::spec::{ModelSpec, Server};
use crate::support::lock;

/// How long a request to the store may go without progress, retries included, when the cache can stand in for it.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often to try again to evict a replaced version, whose engine may still be draining.
const EVICTION_INTERVAL: Duration = Duration::from_secs(3);

/// One source of a model or an adapter, with the version of it that was last served.
pub(crate) struct SourceVersions {
    /// The model's or the adapter's.
    name: String,
    /// `None` for a local source.
    known: Option<KnownVersions>,
    /// All that may decide whether the store lets this model in. It holds secrets.
    credentials: String,
    cache: LeasedCache,
    /// Set if that version is whole in the cache, where the lease keeps it until another has been served.
    last_served: Mutex<Option<(Arc<Manifest>, Lease)>>,
}

/// One way to open a source. The default asks the store, and records nothing.
#[derive(Clone, Default)]
pub(crate) struct Access {
    versions: Option<Arc<SourceVersions>>,
    supplier: Supplier,
}

/// What says which files there are.
#[derive(Clone, Default)]
enum Supplier {
    #[default]
    Store,
    /// The store is soon given up on.
    StoreBriefly,
    /// `outage` says why the store is not asked, unless that is by choice.
    Cache { manifest: Arc<Manifest>, outage: Option<String> },
}

/// Whether the store has denied access or said that the model is gone, which the cache must not overrule.
///
/// The two cannot be told apart everywhere: to a stranger, the Hub says that a private model does not exist.
pub(crate) fn is_refusal(failure: &Failure) -> bool {
    [ErrorCode::AccessDenied, ErrorCode::NotFound, ErrorCode::NoWeights].into_iter().any(|code| failure.is(code))
}

impl SourceVersions {
    /// Those of a model's weights.
    pub(crate) async fn of_model(spec: &ModelSpec, server: &Server) -> Result<Arc<Self>> {
        spec.launch.check_config()?;
        Self::find(&spec.name, &spec.launch.source, true, &LeasedCache::new(server).await?).await
    }

    /// `with_weights` is false for a source that supplies only the config and the tokenizer.
    pub(super) async fn find(
        name: &str,
        source: &Source,
        with_weights: bool,
        cache: &LeasedCache,
    ) -> Result<Arc<Self>> {
        let options = cache.open_options(source);
        let known = SourceFiles::known_versions(&source.uri, &options, with_weights).await?;
        let credentials = format!("{}\n{:?}", source.uri, source.storage);
        let versions = Self { name: name.into(), known, credentials, cache: cache.clone(), last_served: None.into() };
        unblock(move || {
            if let Some(known) = &versions.known {
                let lease = Arc::new(Lease::new(&options)?);
                let manifest = known.last_served(&lease, &versions.name).map(Arc::new);
                *lock(&versions.last_served) = manifest.zip(Arc::into_inner(lease));
            }
            Ok(Arc::new(versions))
        })
        .await
    }

    fn access(self: &Arc<Self>, supplier: Supplier) -> Access {
        Access { versions: Some(Arc::clone(self)), supplier }
    }

    fn manifest(&self) -> Option<Arc<Manifest>> {
        lock(&self.last_served).as_ref().map(|(manifest, _)| Arc::clone(manifest))
    }

    /// The way to open the version that was last served without asking the store, if that is whole in the cache.
    pub(crate) fn last_served(self: &Arc<Self>) -> Option<Access> {
        Some(self.access(Supplier::Cache { manifest: self.manifest()?, outage: None }))
    }

    /// Calls `open` for what is at the source now.
    pub(crate) async fn open_at_source<T, F>(self: &Arc<Self>, open: impl Fn(Access) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let outcome = open(self.access(Supplier::Store)).await;
        self.note_answer(outcome.as_ref().err().cloned()).await;
        outcome
    }

    /// Calls `open` for what is at the source now and, if the store is unavailable, for the version last served.
    pub(crate) async fn open_despite_outage<T, F>(self: &Arc<Self>, open: impl Fn(Access) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let Some(manifest) = self.manifest() else { return self.open_at_source(open).await };
        if self.is_refused().await {
            return self.open_at_source(open).await;
        }
        let outage = match open(self.access(Supplier::StoreBriefly)).await {
            Err(failure) if failure.is(ErrorCode::Unavailable) => failure,
            outcome => {
                self.note_answer(outcome.as_ref().err().cloned()).await;
                return outcome;
            }
        };
        match open(self.access(Supplier::Cache { manifest, outage: Some(outage.message.clone()) })).await {
            // The cache lacks a small file. The store may only be slow, so it now gets all of its time.
            Err(failure) if failure.is(ErrorCode::Unavailable) => self.open_at_source(open).await,
            outcome => outcome,
        }
    }

    /// Remembers a refusal, so that an outage that follows does not undo it. Any other answer ends it.
    async fn note_answer(self: &Arc<Self>, failure: Option<Failure>) {
        if self.known.is_none() || failure.as_ref().is_some_and(|failure| failure.is(ErrorCode::Unavailable)) {
            return;
        }
        let is_refused = self.manifest().is_some() && failure.as_ref().is_some_and(is_refusal);
        let this = Arc::clone(self);
        let note = move || {
            this.known.iter().for_each(|known| known.set_refused(&this.cache.lease, &this.credentials, is_refused));
            Ok(())
        };
        let _ = unblock(note).await;
    }

    async fn is_refused(self: &Arc<Self>) -> bool {
        let this = Arc::clone(self);
        let ask = move || Ok(this.known.iter().any(|known| known.is_refused(&this.cache.lease, &this.credentials)));
        unblock(ask).await.unwrap_or(true)
    }

    /// Lets the version that was last served be evicted. Returns whether it was being kept.
    fn release_last_served(&self) -> bool {
        lock(&self.last_served).take().is_some()
    }
}

impl Access {
    pub(super) fn open_options(&self, mut options: OpenOptions) -> OpenOptions {
        options.max_timeout = self.max_timeout();
        options.manifest = match &self.supplier {
            Supplier::Cache { manifest, .. } => ManifestUse::Replay { manifest: Arc::clone(manifest), offline: true },
            Supplier::Store | Supplier::StoreBriefly => ManifestUse::Manual,
        };
        options
    }

    /// The options for the reads that precede the fetch of the weights.
    pub(super) fn load_options(&self, source: &Source) -> LoadOptions {
        let mut options = source.load_options();
        options.max_timeout = self.max_timeout();
        options
    }

    fn max_timeout(&self) -> Option<Duration> {
        matches!(self.supplier, Supplier::StoreBriefly).then_some(OUTAGE_TIMEOUT)
    }

    /// Fails with the Hub's error for a copy that the Hub's cache has supplied in its place, if the version last served
    /// is at hand. The copy may be older than that.
    pub(super) fn refuse_stale_copy(&self, files: &SourceFiles) -> Result<()> {
        files.hub_error().filter(|_| self.has_last_served()).map_or(Ok(()), |error| Err(error.clone().into()))
    }

    /// Whether the cache is keeping a version that was served before.
    pub(super) fn has_last_served(&self) -> bool {
        self.versions.as_ref().is_some_and(|versions| versions.manifest().is_some())
    }

    /// The name of the model or the adapter that is opened.
    pub(super) fn name(&self) -> Option<&str> {
        self.versions.as_ref().map(|versions| &*versions.name)
    }

    /// The warning for files that the cache has supplied in an outage. `what` names them.
    pub(super) fn outage_warning(&self, what: &str) -> Option<String> {
        let Supplier::Cache { outage: Some(cause), .. } = &self.supplier else { return None };
        Some(format!("the store was unavailable, so {what} came from the cache and may be out of date: {cause}"))
    }

    /// See [`SourceVersions::release_last_served`].
    pub(super) fn release_last_served(&self) -> bool {
        self.versions.as_ref().is_some_and(|versions| versions.release_last_served())
    }

    /// The version that was opened this way, if the cache can keep it. Call it once its small files have been read.
    pub(super) fn version_of(&self, files: &SourceFiles) -> Option<CachedVersion> {
        Some(CachedVersion { versions: Arc::clone(self.versions.as_ref()?), manifest: files.manifest()? })
    }
}

/// A version of a source that can be opened again from the cache.
#[derive(Clone)]
pub(super) struct CachedVersion {
    versions: Arc<SourceVersions>,
    manifest: Manifest,
}

impl CachedVersion {
    /// Stores its manifest for an engine's loader. Without that, the loader asks the store which version there is.
    pub(super) async fn publish(self, lease: &Arc<Lease>) -> Option<std::path::PathBuf> {
        let lease = Arc::clone(lease);
        let known = self.versions.known.clone()?;
        unblock(move || known.publish(&lease, &self.manifest)).await.ok()
    }

    /// Makes it the version last served, in the background, and evicts the one before it once that is out of use.
    ///
    /// `lease` is the run's. The record is written even if the run ends at once.
    pub(super) fn record_served(self, lease: &Arc<Lease>) {
        let Self { versions, manifest } = self;
        let Some(known) = versions.known.clone() else { return };
        let running = Arc::downgrade(lease);
        let lease = Arc::clone(lease);
        let recording = tokio::task::spawn_blocking(move || {
            let replaced = known.set_served(&lease, &versions.name, &manifest).inspect_err(|error| {
                let effect = "this version is not recorded, so it cannot start during an outage";
                log::warn(&versions.name, format!("{effect}: {}", error.message()));
            });
            versions.release_last_served();
            replaced.ok().filter(|keys| !keys.is_empty() && !lease.evict_replaced(keys))
        });
        tokio::spawn(async move {
            let Ok(Some(replaced)) = recording.await else { return };
            loop {
                tokio::time::sleep(EVICTION_INTERVAL).await;
                let Some(lease) = running.upgrade() else { return };
                let replaced = replaced.clone();
                if unblock(move || Ok(lease.evict_replaced(&replaced))).await.unwrap_or(true) {
                    return;
                }
            }
        });
    }
}
