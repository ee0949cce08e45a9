//! Opens a source: fetches whatever `resolve` and `format` ask for, until they have a catalog or an error.

mod headers;
mod hub;
mod offline;
mod prefetch;
pub(crate) mod sidecars;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_util::future::try_join_all;
use headers::Headers;
use prefetch::Prefetch;

use crate::base::digest::{sha256_hex, short_digest};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::memory::lock;
use crate::base::runtime::blocking;
use crate::discover::resolve::{
    self, Catalog, Choice, Component, Fact, Folder, FolderListing, Index, Need, Resolution, SourceFacts, Unresolved,
    WeightFile,
};
use crate::fetch::cache::{CachePolicy, KnownVersions};
use crate::fetch::transfer::{HeaderChecksums, Transfer};
use crate::fetch::verify::blocks::{ExpectedBlocks, FoundManifests};
use crate::fetch::verify::{ExpectedHashes, sums};
use crate::format::Format;
use crate::request::options::{ManifestUse, OpenOptions, TransferSettings};
use crate::request::report::Report;
use crate::store::manifest::{Manifest, Recorder, Replay};
use crate::store::source::{Source, clean_path};
use crate::store::{self, Medium, Object, Store};

/// The result of opening a source.
pub(crate) struct Opened {
    /// Where the files were found, which for a Hub model may be the Hub's cache.
    pub(crate) source: Source,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) catalog: Catalog,
    pub(crate) origin: Origin,
    pub(crate) report: Report,
}

/// The chosen files, where they lie in their store, and what is known about their integrity.
#[derive(Clone)]
pub(crate) struct Origin {
    /// The source with its subfolder and without secrets, which is what the cache lists the model as.
    pub(crate) name: String,
    /// The folder that the source names. With `subfolder` or `file`, it lies above `folder`.
    pub(crate) root: String,
    /// The path of the folder that the files' names are relative to.
    pub(crate) folder: String,
    pub(crate) files: Vec<WeightFile>,
    /// What the first of them was parsed as, which its name need not say.
    pub(crate) format: Option<Format>,
    /// The listing of a remote `folder` that the files were chosen from. What lies beside them is taken from it too,
    /// which saves round trips and gives versions of one moment.
    pub(crate) listing: Option<Arc<FolderListing>>,
    /// The name of their index.
    pub(crate) index: Option<String>,
    /// The folders of a model that was opened with all its components, such as a pipeline. Otherwise it is empty.
    pub(crate) components: Vec<Component>,
    /// Whether the source named a file rather than a folder. The other files in its folder may then be unrelated.
    pub(crate) source_is_file: bool,
    /// Whether the source named a commit or a digest, whose bytes never change.
    pinned: bool,
    /// See [`Store::commit`].
    pub(crate) commit: Option<String>,
    /// Where the cache keeps the manifests of a remote source.
    pub(crate) known_versions: Option<KnownVersions>,
    /// The manifest that was opened in place of the store, and whether that is never asked.
    pub(crate) replay: Option<(Arc<Manifest>, bool)>,
    /// Set if these are the files in the Hub's cache, which stand in for a Hub that is unavailable or denies access.
    pub(crate) hub_error: Option<Error>,
    /// The checksums of the bytes that were read from each file while it was opened.
    pub(crate) header_checksums: Arc<HeaderChecksums>,
    /// The hashes that lay beside the files when they were opened.
    ///
    /// The error, for a list that cannot be read or an index that does not match, matters only to a load that verifies.
    pub(crate) hashes: Result<ExpectedHashes>,
    pub(crate) manifests: FoundManifests,
    /// The paths of the files whose headers an earlier load has compared with their blocks' checksums.
    pub(crate) verified_headers: Arc<Mutex<HashSet<String>>>,
    /// By path, the error for each local file that looks half-downloaded.
    pub(crate) holes: HashMap<String, Error>,
}

impl Origin {
    pub(crate) fn objects(&self) -> Vec<Arc<Object>> {
        self.files.iter().map(|file| Arc::clone(&file.object)).collect()
    }

    /// Collects every hash that the source offers for `objects`, which may be any of the model's files.
    pub(crate) async fn gather_hashes(
        &self,
        transfer: &Arc<Transfer>,
        objects: &[Arc<Object>],
    ) -> Result<ExpectedHashes> {
        let find = |path: String| async move {
            match self.listing.as_ref().filter(|_| store::split(&path).0 == self.folder) {
                Some(listing) => Ok(listing.files.get(&path).cloned()),
                None => transfer.probe(&path).await.map(|found| {
                    found.filter(|file| !sidecars::is_same_size_as_weights(file, &self.objects())).map(Arc::new)
                }),
            }
        };
        let lookups: Vec<_> =
            ExpectedHashes::list_paths(&self.root, objects, sums::NAME).into_iter().map(find).collect();
        let lists: Vec<_> = try_join_all(lookups).await?.into_iter().flatten().collect();
        ExpectedHashes::gather(transfer, &lists, &self.manifests, objects).await
    }

    /// Whether the file can be verified block by block.
    pub(crate) fn has_block_checksums(&self, object: &Object) -> bool {
        self.hashes.as_ref().is_ok_and(|hashes| ExpectedBlocks::among(hashes.of(&object.path)).is_some())
    }

    /// Fails if the files were chosen by an index that does not match its hash, or their list of hashes is damaged.
    pub(crate) fn check_hash_list(&self) -> Result<()> {
        self.hashes.as_ref().err().filter(|error| error.code() == ErrorCode::Corrupt).cloned().map_or(Ok(()), Err)
    }

    /// Whether any chosen file may have a hash. One in a registry's tar layer has, once that layer has been checked.
    pub(crate) fn may_have_hashes(&self) -> bool {
        !self.hashes.as_ref().is_ok_and(ExpectedHashes::is_empty)
            || self.files.iter().any(|file| file.object.place_in_archive().is_some())
    }

    /// Those of `objects` whose cached blocks must be revalidated: all of them, unless the source named a commit or
    /// the caller has given a manifest.
    pub(crate) fn unpinned(&self, objects: Vec<Arc<Object>>) -> Vec<Arc<Object>> {
        if self.pinned || self.replay.is_some() { Vec::new() } else { objects }
    }
}

/// What opening a source looks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OpenMode {
    Weights,
    /// No weights are chosen, so that the small files of a folder that has none can be copied.
    FolderOnly,
}

/// Finds the weight files at `source`, and reads their headers.
pub(crate) async fn open(
    source: Source,
    mut options: OpenOptions,
    mode: OpenMode,
    tuning: TransferSettings,
) -> Result<Opened> {
    match source {
        Source::Hub(source) => hub::open(source, options, mode, tuning).await,
        source if options.local_files_only && !matches!(source, Source::Local(_)) => {
            offline::open(source, options, mode, tuning).await
        }
        source => match open_in_store(source.clone(), &options, mode, tuning).await {
            // Files are cached under the versions in their listing, so all of it is done again with their own.
            Err(error) if error.hint() == store::WRONG_LISTING_HINT => {
                tracing::info!("{}, so each file is asked for its own", error.message());
                options.storage_options.insert("ignore_listed_etags".into(), "true".into());
                open_in_store(source, &options, mode, tuning).await
            }
            outcome => outcome,
        },
    }
}

/// The names of the files, and of the folders, in the folder that `options.file` names.
pub(crate) async fn names(
    source: Source,
    mut options: OpenOptions,
    tuning: TransferSettings,
) -> Result<(Vec<String>, Vec<String>)> {
    let source = match source {
        Source::Hub(source) => hub::source_to_list(source, &mut options, tuning).await?,
        source => source,
    };
    let Location { store, name, path, .. } = connect(&source, &options, OpenMode::Weights).await?;
    // Only a registry's listing needs the cache, which keeps what its compressed layers hold.
    let cache = options.cache()?.filter(|_| store.registry().is_some());
    let policy = CachePolicy { model: name, memory: u64::MAX, timeout: tuning.timeout, always_waits: false };
    let transfer = Transfer::with_cache(Arc::clone(&store), tuning, Arc::default(), cache, policy, false).await;
    let Some(listing) = transfer.list(&path).await? else {
        let message =
            format!("{} cannot be listed, and this model's files are known only by a pattern", store.url(&path));
        return Err(Error::new(ErrorCode::Unsupported, message, "keep the model on a disk, in a bucket or on the Hub"));
    };
    let name = |path: &String| store::split(path).1.to_owned();
    Ok((listing.files.iter().map(|file| name(&file.path)).collect(), listing.folders.iter().map(name).collect()))
}

/// What the cache lists a model from this source as. It makes no request.
pub(crate) async fn model_name(source: Source, options: OpenOptions) -> Result<String> {
    Ok(connect(&source, &options, OpenMode::Weights).await?.name)
}

/// Where a cache keeps the manifests of this source, unless it is local. It makes no request.
pub(crate) async fn known_versions(
    mut source: Source,
    mut options: OpenOptions,
    mode: OpenMode,
) -> Result<Option<KnownVersions>> {
    if let Source::Hub(source) = &mut source {
        hub::merge_options(source, &mut options)?;
    }
    Ok(connect(&source, &options, mode).await?.known_versions)
}

/// Where a source and its options point.
struct Location {
    store: Arc<dyn Store>,
    /// See [`Origin::name`].
    name: String,
    /// The source's own path in the store.
    given: String,
    /// The path to open.
    path: String,
    /// The subfolder that is still to be looked for at `path`.
    subfolder: String,
    /// See [`Origin::known_versions`].
    known_versions: Option<KnownVersions>,
    /// See [`Origin::replay`].
    replay: Option<(Arc<Manifest>, bool)>,
}

/// Makes a client for the source's store, and applies the options `subfolder` and `file` to its path.
///
/// A remote store replays the options' manifest if that is of this source, and otherwise records one for the cache.
async fn connect(source: &Source, options: &OpenOptions, mode: OpenMode) -> Result<Location> {
    let (store, given) = store::connect(source, &options.storage_options).await?;
    let clean = |text: &str| clean_path(text.trim_start_matches("./").trim_matches('/'));
    let subfolder = clean(options.subfolder.as_deref().unwrap_or(""))?;
    let folder = store::join(&given, &subfolder);
    let name = store.url(&folder);
    let known_versions = store.address(&folder).map(|address| {
        let content = if mode == OpenMode::Weights { "weights" } else { "small files" };
        let variant = options.variant.as_deref().unwrap_or("");
        let revision = match source {
            Source::Hub(hub) => hub.revision.as_deref().unwrap_or("main"),
            Source::Oci(reference) => reference.version(),
            _ => "",
        };
        let address = short_digest(&format!("{address}\0{variant}\0{content}"));
        KnownVersions { address, revision: revision.into(), model: name.clone() }
    });
    let replay = match (&options.manifest, &known_versions) {
        (ManifestUse::Replay { manifest, offline }, Some(versions)) if manifest.source == versions.source() => {
            Some((Arc::clone(manifest), *offline))
        }
        _ => None,
    };
    let store: Arc<dyn Store> = match replay.clone() {
        Some((manifest, offline)) => Arc::new(Replay::new(store, manifest, offline)),
        None if known_versions.is_some() && options.cache()?.is_some() => Arc::new(Recorder::new(store)),
        None => store,
    };
    let (path, subfolder) = match &options.file {
        Some(file) => (store::join(&folder, &clean(file)?), String::new()),
        None => (given.clone(), subfolder),
    };
    Ok(Location { store, name, given, path, subfolder, known_versions, replay })
}

/// Opens a source in its own store, without regard to the Hub's local cache.
async fn open_in_store(
    source: Source,
    options: &OpenOptions,
    mode: OpenMode,
    tuning: TransferSettings,
) -> Result<Opened> {
    let began = Instant::now();
    let choice = Choice::new(options)?;
    let Location { store, name, given, path, subfolder, known_versions, replay } =
        connect(&source, options, mode).await?;
    // Headers are far smaller than blocks, so the bytes that wait to be written to the cache need no memory limit.
    let policy = CachePolicy { model: name.clone(), memory: u64::MAX, timeout: tuning.timeout, always_waits: false };
    let cache = options.cache()?;
    let transfer = Transfer::with_cache(Arc::clone(&store), tuning, Arc::default(), cache, policy, false).await;
    let mut headers = Headers::new(&transfer);

    let mut known = SourceFacts::new(Arc::clone(&store));
    let indexes = Mutex::default();
    let prefetch = Prefetch::default();
    let wanted = store::join(&path, &subfolder);
    let resolution: Result<Resolution> = loop {
        if mode == OpenMode::FolderOnly {
            break Ok(Resolution::default());
        }
        match resolve::resolve(&known, &path, &subfolder, &choice) {
            Ok(resolution) => break Ok(resolution),
            Err(Unresolved::Fail(error)) => break Err(error),
            Err(Unresolved::Need(needs)) => {
                let mut lookups = Vec::new();
                for need in needs {
                    match need {
                        Need::Header(file) => headers.start(&file),
                        need => lookups.push(fetch_fact(&transfer, need, &indexes)),
                    }
                }
                match try_join_all(lookups).await {
                    Ok(facts) => facts.into_iter().flatten().for_each(|fact| known.add(fact)),
                    Err(error) => break Err(error),
                }
                prefetch.start(&transfer, &known, &wanted);
            }
        }
    };
    let resolution = match resolution {
        Ok(resolution) => resolution,
        Err(error) => return Err(sidecars::explain(&transfer, &known, &given, &wanted, error).await),
    };
    let resolve_time = began.elapsed();

    let first = resolution.chosen.first().and_then(|file| file.object.path.strip_suffix(&file.name));
    let folder = first.unwrap_or(&wanted).trim_end_matches('/').to_owned();
    let objects: Vec<_> = resolution.chosen.iter().map(|file| Arc::clone(&file.object)).collect();
    let root = if given.len() < folder.len() { given } else { folder.clone() };
    let indexes = std::mem::take(&mut *lock(&indexes));
    let (hashes, tables) = tokio::join!(
        sidecars::read(&transfer, &known, &prefetch, &root, &objects, &indexes),
        headers.finish(&resolution)
    );
    // This error goes first, because an unfinished download is the likely cause of a bad header.
    let ((manifests, hashes), tables) = match hashes.and_then(|hashes| Ok((hashes, tables?))) {
        Ok(read) => read,
        Err(error) => return Err(sidecars::explain(&transfer, &known, &root, &folder, error).await),
    };
    let (tables, holes) = blocking(move || {
        let holes = objects.iter().zip(&tables).filter_map(|(object, table)| {
            Some((object.path.clone(), store::local::find_hole(object, table.boundaries())?))
        });
        let holes = holes.collect();
        Ok((tables, holes))
    })
    .await?;
    let origin = Origin {
        name,
        root,
        hashes,
        manifests,
        verified_headers: Arc::default(),
        holes,
        listing: known.into_listing(&folder).filter(|_| store.usual_medium() == Medium::Network).map(Arc::new),
        source_is_file: path.len() > folder.len(),
        folder,
        files: resolution.chosen.clone(),
        format: tables.first().and_then(|table| table.format),
        index: resolution.index_name().map(String::from),
        components: resolution.components.clone(),
        pinned: match &source {
            Source::Hub(hub) => hub.revision.as_deref().is_some_and(store::hub::is_commit),
            Source::Oci(reference) => reference.digest.is_some(),
            _ => false,
        },
        commit: store.commit(),
        known_versions,
        replay,
        hub_error: None,
        header_checksums: Arc::new(transfer.take_header_checksums()),
    };
    transfer.flush_cache().await;
    let catalog = blocking(move || Catalog::assemble(resolution, tables)).await?;
    let mut report = Report { resolve: resolve_time, headers: began.elapsed() - resolve_time, ..Report::default() };
    transfer.counters.add_to(&mut report);
    Ok(Opened { source, store, catalog, origin, report })
}

/// Fetches what `resolve` needs. An index that it reads is added to `indexes`, with its SHA-256.
async fn fetch_fact(
    transfer: &Arc<Transfer>,
    need: Need,
    indexes: &Mutex<Vec<(Arc<Object>, String)>>,
) -> Result<Option<Fact>> {
    Ok(Some(match need {
        Need::Listing(folder) => {
            let found = match transfer.list(&folder).await {
                Ok(Some(listing)) => Folder::listed(listing),
                Ok(None) => Folder::Unlistable(None),
                Err(error) if error.code() == ErrorCode::AccessDenied => Folder::Unlistable(Some(error)),
                Err(error) if error.code() == ErrorCode::NotFound => Folder::Absent(error),
                Err(error) => return Err(error),
            };
            Fact::Folder(folder, found)
        }
        Need::File(path) => match transfer.stat(&path).await {
            Err(error) if error.code() != ErrorCode::AccessDenied => return Err(error),
            found => Fact::File(path, found.map(|found| found.map(Arc::new))),
        },
        Need::Text(object) => Fact::Text(object.path.clone(), transfer.whole(&object).await?),
        Need::Index(object) => {
            let bytes = transfer.whole(&object).await?;
            let url = transfer.store.url(&object.path);
            let (index, sha256) = blocking(move || Ok((Index::parse(&bytes, &url), sha256_hex(&bytes)))).await?;
            lock(indexes).push((Arc::clone(&object), sha256));
            Fact::Index(object.path.clone(), index.map(Arc::new))
        }
        Need::Header(_) => return Ok(None),
    }))
}
