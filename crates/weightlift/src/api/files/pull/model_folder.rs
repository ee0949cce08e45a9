//! Lays a model out in the cache as a folder that an engine can open, with the files that a pull would copy.
//!
//! Small files are written into the folder. Large ones are links to where they are already: in the cache, or elsewhere
//! on this machine. Only a large file that the cache cannot keep, because its server gives it no version, is copied in.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::contents::{PlannedFile, PullContents};
use super::digest::FileDigest;
use super::{copy, target};
use crate::base::digest::{sha256_hex, short_digest};
use crate::base::error::{Error, Result};
use crate::base::runtime::blocking;
use crate::discover::open::Origin;
use crate::discover::resolve::{Catalog, WeightFile};
use crate::fetch::cache::{FolderDescription, FolderEntry, Lease, unique_name};
use crate::fetch::transfer::Transfer;
use crate::fetch::verify::{self, ExpectedHashes};
use crate::request::options::{LoadSettings, Verify};

/// A file beside the weights counts as small up to this size, which is more than any usual tokenizer has.
const MAX_SMALL_FILE_BYTES: u64 = 64 << 20;
const SMALL_READS_AT_ONCE: usize = 16;

/// A model's folder in the cache, which stays there for as long as its lease does. No part of the stable interface.
pub struct ModelFolder {
    /// The folder to give to an engine.
    pub path: PathBuf,
    /// Changes when any file but the chosen weights does. It is `None` if there is no such file.
    pub companions_digest: Option<String>,
    /// The source's other files, and its folders, which end with `/`.
    pub left_out: Vec<String>,
    pub(crate) entry: FolderEntry,
    /// The weights and other large files, which are not in the folder until it has been completed.
    large: Vec<PlannedFile>,
    /// The large files that are linked to, with their hashes, in the form that a load's checks take.
    pub(crate) large_origin: Arc<Origin>,
}

/// A file that is held in memory and written into the folder, rather than linked to.
struct SmallFile {
    name: String,
    bytes: Vec<u8>,
    sha256: String,
}

impl ModelFolder {
    /// Makes the folder, with the small files in it. It checks that the caller may still read them and the weights.
    pub(crate) async fn prepare(
        transfer: &Arc<Transfer>,
        origin: &Origin,
        weights: Option<&Catalog>,
        verify: Verify,
        lease: Arc<Lease>,
    ) -> Result<Self> {
        let PullContents { files, index, left_out } = PullContents::choose(transfer, origin, weights, verify).await?;
        let names: BTreeSet<_> =
            files.iter().map(|file| &file.name).chain(index.iter().map(|it| &it.name)).cloned().collect();
        names.iter().try_for_each(|name| target::check_name_is_safe(name, &names))?;
        let identities = files.iter().filter_map(|file| transfer.store.identity(&file.object));
        let cache_keys = identities.map(|identity| identity.cache_key()).collect();
        let series = series(transfer, origin, weights.is_some());

        let weights_left_out = origin.objects().into_iter().filter(|_| weights.is_none());
        let objects = files.iter().map(|file| Arc::clone(&file.object)).chain(weights_left_out).collect();
        let revalidation = Arc::clone(transfer).revalidate(origin.unpinned(objects));

        let is_large = |file: &PlannedFile| file.is_weights || file.object.size > MAX_SMALL_FILE_BYTES;
        let (large, small): (Vec<_>, Vec<_>) = files.into_iter().partition(is_large);
        let (mut small, ()) = tokio::try_join!(read_small_files(transfer, small, verify), revalidation)?;
        small.extend(index.map(|index| SmallFile::new(index.name, index.text.into_bytes())));
        let small_files: String = small.iter().map(|file| format!("{}\0{}\0", file.name, file.sha256)).collect();
        // A file with no version may differ at each start, so its folder is never used again.
        let version = |file: &PlannedFile| file.version.clone().unwrap_or_else(unique_name);
        let large_files: String = large.iter().map(|file| format!("{}\0{}\0", file.name, version(file))).collect();
        let is_chosen = |file: &PlannedFile| origin.files.iter().any(|chosen| chosen.object.path == file.object.path);
        let large_companions = large.iter().filter(|file| !is_chosen(file)).filter_map(|file| file.version.as_deref());
        let companions: String = std::iter::once(&*small_files).chain(large_companions).collect();
        let description = FolderDescription {
            key: short_digest(&format!("{series}\0{small_files}{large_files}")),
            model: origin.name.clone(),
            series: Some(series),
            files: cache_keys,
        };
        let entry = blocking(move || {
            let entry = FolderEntry::create(&lease, description)?;
            small.iter().try_for_each(|file| entry.put_bytes(&file.name, &file.bytes))?;
            Ok(entry)
        })
        .await?;
        Ok(Self {
            path: entry.path(),
            companions_digest: (!companions.is_empty()).then(|| short_digest(&companions)),
            left_out,
            entry,
            large_origin: Arc::new(origin_of(&large, origin, transfer)),
            large,
        })
    }

    /// Whether it has no large files, and so is complete as soon as it is prepared.
    pub(crate) fn has_only_small_files(&self) -> bool {
        self.large.is_empty()
    }

    /// Fails if the large files cannot fit on the cache's disk, even once all that is not in use is evicted. It blocks.
    pub fn check_room(&self) -> Result<()> {
        let remote = self.large.iter().filter(|file| !file.object.is_file());
        match remote.map(|file| file.object.size).fold(0, u64::saturating_add) {
            0 => Ok(()),
            size => self.entry.check_room(size),
        }
    }

    /// Puts the large files in the folder. The cached and the local ones must have been checked.
    pub(crate) async fn place_large_files(
        self: &Arc<Self>,
        transfer: &Arc<Transfer>,
        settings: &LoadSettings,
    ) -> Result<()> {
        for (position, file) in self.large.iter().enumerate() {
            let folder = Arc::clone(self);
            let name = file.name.clone();
            if let Some(stamp) = file.object.stamp() {
                let target = std::path::absolute(stamp.path()).unwrap_or_else(|_| stamp.path().into());
                blocking(move || folder.entry.put_link(&name, &target)).await?;
            } else if let Some(cached) = transfer.cached_file(&file.object) {
                blocking(move || folder.entry.put_cached_file(&name, &cached)).await?;
            } else {
                let staged = self.entry.staging_path(position);
                self.download(transfer, file, &staged, settings).await?;
                blocking(move || folder.entry.put_staged(&name, &staged)).await?;
            }
        }
        Ok(())
    }

    /// Copies a file that the cache cannot keep to `path`, and compares it with its hashes.
    async fn download(
        self: &Arc<Self>,
        transfer: &Arc<Transfer>,
        file: &PlannedFile,
        path: &Path,
        settings: &LoadSettings,
    ) -> Result<()> {
        let folder = Arc::clone(self);
        let size = file.object.size;
        blocking(move || folder.entry.make_room(size).map_err(|error| folder.entry.failure(&error))).await?;
        let destination = copy::Destination { path: path.into(), resume: false, failure: &|it| self.entry.failure(it) };
        let digest = FileDigest::new(file, settings.verify);
        let digest = copy::copy(transfer, &file.object, destination, settings.memory_limit / 4 * 3, digest).await?;
        let (_, comparison) = digest.finish(transfer, file).await?;
        if settings.verify == Verify::Nothing { Ok(()) } else { comparison }
    }
}

impl SmallFile {
    fn new(name: String, bytes: Vec<u8>) -> Self {
        Self { name, sha256: sha256_hex(&bytes), bytes }
    }
}

/// Reads the files through the cache, and compares them with their hashes each time, unless verification is off.
async fn read_small_files(transfer: &Arc<Transfer>, files: Vec<PlannedFile>, verify: Verify) -> Result<Vec<SmallFile>> {
    let read = |PlannedFile { name, object, hashes, .. }| async move {
        let bytes = transfer.whole(&object).await?;
        let file = blocking(move || Ok(SmallFile::new(name, bytes))).await?;
        if verify != Verify::Nothing {
            verify::compare(transfer, &object, &file.sha256, &hashes).await?;
        }
        Ok::<_, Error>(file)
    };
    let reads = stream::iter(files.into_iter().map(read).collect::<Vec<_>>()).buffered(SMALL_READS_AT_ONCE);
    let files = reads.try_collect().await?;
    transfer.flush_cache().await;
    Ok(files)
}

/// A digest that groups the folders of one model's versions.
///
/// It stays the same when the model's files are replaced, or its URL is signed again.
fn series(transfer: &Transfer, origin: &Origin, with_weights: bool) -> String {
    let first = origin.files.first();
    let first_name = first.map_or("", |file| &file.name);
    // The model's name leaves out a URL's query and a bucket's endpoint, which may be all that tells two models apart.
    let address = first.and_then(|file| transfer.store.identity(&file.object)).map(|it| it.address_digest());
    let kind = if with_weights { "whole" } else { "small files" };
    short_digest(&format!("{kind}\0{}\0{first_name}\0{}", origin.name, address.unwrap_or_default()))
}

/// A copy of `origin` whose files and hashes are those of `files` that are linked to: the local and the cacheable ones.
fn origin_of(files: &[PlannedFile], origin: &Origin, transfer: &Transfer) -> Origin {
    let mut hashes = ExpectedHashes::default();
    let mut linked = Vec::new();
    for file in files.iter().filter(|file| file.object.is_file() || transfer.caches(&file.object)) {
        hashes.insert(&file.object.path, &file.hashes);
        linked.push(WeightFile {
            name: file.name.clone(),
            object: Arc::clone(&file.object),
            format: None,
            extra: false,
        });
    }
    let mut origin = origin.clone();
    origin.files = linked;
    origin.hashes = Ok(hashes);
    origin
}
