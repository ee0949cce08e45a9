//! Copies a model into a folder.
//!
//! Files are gathered in a hidden folder inside it, and move into place only when all of them are whole. So a folder
//! never mixes two versions of a model, and an interrupted pull goes on from where it stopped.

pub(crate) mod companions;
mod copy;
mod index;
mod ownership;
mod partial;
mod projector;
pub(crate) mod record;
mod references;
mod target;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::digest::short_digest;
use crate::load::Progress;
use crate::open::Origin;
use crate::options::LoadSettings;
use crate::resolve::Catalog;
use crate::session::{Threads, blocking, spawn};
use crate::store::{Medium, Object, Version};
use crate::text::some_of;
use crate::transfer::Transfer;
use crate::verify::{self, Offer, Offers, Verify};
use crate::{ErrorCode, Result, Warning};
use companions::Companions;
use ownership::Changes;
use target::{Placed, Target};

/// A file in the folder, after a pull.
#[derive(Debug, Clone, serde::Serialize)]
pub struct Pulled {
    /// Its path from the folder.
    pub name: String,
    /// Its size in bytes.
    pub size: u64,
    /// Its hash, in hex.
    pub sha256: String,
    /// Whether that was compared with a hash from the source.
    pub verified: bool,
    /// Whether it was there already.
    pub kept: bool,
}

/// What a pull copies, and what it may destroy. No part of the stable interface.
#[derive(Debug, Clone, Copy)]
pub struct PullOptions {
    /// Without them, only what lies beside the weights is copied.
    pub weights: bool,
    /// Whether it may replace and remove files that no pull wrote.
    pub overwrite: bool,
    /// Whether it hashes even the files that look unchanged since the last pull, to find a disk's damage.
    pub rehash: bool,
}

impl PullOptions {
    /// For a folder of the user's.
    pub fn careful(overwrite: bool) -> Self {
        Self { weights: true, overwrite, rehash: true }
    }

    /// For a folder that only weightlift writes.
    pub fn own(weights: bool) -> Self {
        Self { weights, overwrite: true, rehash: false }
    }
}

/// What a pull did. No part of the stable interface.
#[derive(Debug, Clone, serde::Serialize)]
pub struct PullOutcome {
    /// The model's files, weights first.
    pub files: Vec<Pulled>,
    /// The source's other files, and folders, which end with `/`.
    pub left_out: Vec<String>,
    /// The files that were in the folder, and are no longer.
    pub removed: Vec<String>,
}

pub(crate) struct Pull {
    pub(crate) threads: Arc<Threads>,
    pub(crate) transfer: Arc<Transfer>,
    pub(crate) origin: Arc<Origin>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) settings: LoadSettings,
    pub(crate) folder: PathBuf,
    pub(crate) options: PullOptions,
}

struct Wanted {
    name: String,
    object: Arc<Object>,
    /// Stands for these very bytes, if the source can tell them from others.
    version: Option<String>,
    offers: Vec<Offer>,
    /// Whether it looks half-downloaded, with no hash to settle that.
    has_hole: bool,
}

/// What a pull is to put in its folder.
struct Contents {
    /// Weights first.
    wanted: Vec<Wanted>,
    /// The name and text of an index to write.
    index: Option<(String, String)>,
    left_out: Vec<String>,
}

pub(crate) fn has_weights_suffix(name: &str) -> bool {
    const SUFFIXES: [&str; 9] =
        [".safetensors", ".sft", ".bin", ".pt", ".pth", ".pth.tar", ".ckpt", ".tensors", ".gguf"];
    let name = name.to_ascii_lowercase();
    SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

impl Pull {
    pub(crate) async fn run(self) -> Result<PullOutcome> {
        let Contents { wanted, index, left_out } = self.choose().await?;
        let objects: Vec<_> = wanted.iter().map(|file| Arc::clone(&file.object)).collect();
        let names = wanted.iter().map(|file| file.name.clone()).chain(index.iter().map(|(name, _)| name.clone()));
        let source = self.transfer.store.url(&self.origin.folder);
        let target = Arc::new(Target::enter(self.folder.clone(), names.collect(), source).await?);
        let changes = self.changes(&wanted, index.as_ref()).await?;
        self.transfer.expect(&objects).await?;
        Arc::clone(&self.transfer).revalidate(self.origin.unpinned(objects.clone())).await?;
        let (sizes, checked) =
            (wanted.iter().map(|file| (file.name.clone(), file.object.size)).collect(), Arc::clone(&target));
        blocking(move || checked.make_staging().and_then(|()| checked.check_room(sizes))).await?;

        let total = objects.iter().map(|object| object.size).sum();
        let _progress =
            self.settings.progress.then(|| Progress::show(&self.threads, Arc::clone(&self.transfer.counters), total));
        let mut placed = self.gather(&target, wanted, &changes).await?;
        self.transfer.settle().await;
        if !changes.set_aside.is_empty() {
            let (names, place) = (some_of(&changes.set_aside), target::SET_ASIDE);
            let message = format!("{names} had changed since the last pull; the changed copy is now in {place}");
            self.transfer.counters.warn(Warning::new("set_aside", message));
        }
        let source = self.source_key();
        blocking(move || {
            placed.extend(index.map(|(name, text)| target.stage_text(name, &text)).transpose()?);
            target.commit(&placed, &changes, &source)?;
            let files = placed.into_iter().map(|placed| placed.file).collect();
            Ok(PullOutcome { files, left_out, removed: changes.removed })
        })
        .await
    }

    fn source_key(&self) -> String {
        short_digest(&self.transfer.store.url(&self.origin.folder))
    }

    async fn choose(&self) -> Result<Contents> {
        let Self { transfer, origin, .. } = self;
        let Companions { needed: mut beside, projector, left_out } = companions::find(transfer, origin).await?;
        let has_config = beside.contains_key("config.json");
        let index = index::make(origin, &self.catalog).filter(|_| self.options.weights && has_config);
        beside.retain(|name, _| Some(name) != origin.index.as_ref() || (self.options.weights && index.is_none()));
        if beside.is_empty() && !origin.files.iter().any(|file| file.name.ends_with(".gguf")) {
            let message =
                format!("{} has no config or tokenizer, which an engine needs", transfer.store.url(&origin.folder));
            transfer.counters.warn(Warning::new("no_config", message));
        }
        let weights = origin.files.iter().map(|file| (file.name.clone(), Arc::clone(&file.object))).chain(projector);
        let files: Vec<_> = weights.filter(|_| self.options.weights).chain(beside).collect();
        let objects: Vec<_> = files.iter().map(|(_, object)| Arc::clone(object)).collect();
        let verifies = self.settings.verify != Verify::Nothing;
        if verifies {
            origin.check_offers()?;
        }
        let offers = match Offers::gather(transfer, &origin.root, &objects).await {
            Err(error) if !verifies && error.code() == ErrorCode::Corrupt => Offers::default(),
            offers => offers?,
        };
        let holes = companions::holes(origin, &objects).await?;
        let hole = |object: &Object| holes.get(&object.path).filter(|_| offers.of(&object.path).is_empty());
        if let Some(error) = objects.iter().filter(|_| verifies).find_map(|object| hole(object)) {
            return Err(error.clone());
        }
        let describe = |(name, object): (String, Arc<Object>)| {
            let identity = match &object.version {
                Version::File(stamp) => Some(format!("{stamp:?}")),
                _ => transfer.store.identity(&object),
            };
            let (version, offers) = (identity.as_deref().map(short_digest), offers.of(&object.path).to_vec());
            Wanted { has_hole: hole(&object).is_some(), name, object, version, offers }
        };
        Ok(Contents { wanted: files.into_iter().map(describe).collect(), index, left_out })
    }

    /// Brings every file into the staging folder, unless it is in place already.
    async fn gather(&self, target: &Arc<Target>, wanted: Vec<Wanted>, changes: &Changes) -> Result<Vec<Placed>> {
        let large: Vec<_> = wanted.iter().filter(|file| file.object.size > partial::CHUNK).collect();
        // Each file is hashed and written in order, so several at once are what keeps the cores busy.
        let (at_once, sharing) = match large.first() {
            Some(file) if self.transfer.medium(&file.object, 0..1).await == Medium::Sequential => (1, 1),
            _ => {
                let sharing = large.len().clamp(1, (2 * self.settings.tuning.cores).min(16));
                (if large.len() > sharing { sharing } else { 16 }, sharing)
            }
        };
        let window = self.settings.memory_limit / 4 * 3 / sharing as u64;
        let start = |(position, file): (usize, Wanted)| {
            let kept = changes.kept.get(&file.name).and_then(|name| changes.existing[name].sha256.clone());
            let placing =
                place(Arc::clone(&self.transfer), Arc::clone(target), file, kept, window, self.settings.verify);
            async move { Ok::<_, crate::Error>((position, spawn(placing).await??)) }
        };
        let placing: Vec<_> = wanted.into_iter().enumerate().map(start).collect();
        let placed: BTreeMap<_, _> = stream::iter(placing).buffer_unordered(at_once).try_collect().await?;
        Ok(placed.into_values().collect())
    }
}

/// `kept` is the file's hash, if it is in place already.
async fn place(
    transfer: Arc<Transfer>,
    target: Arc<Target>,
    wanted: Wanted,
    kept: Option<String>,
    window: u64,
    verify: Verify,
) -> Result<Placed> {
    let Wanted { name, object, version, offers, has_hole } = wanted;
    let path = target.staged(&name, version.as_deref());
    let (sha256, staged) = match kept {
        Some(sha256) => (sha256, None),
        None => {
            let sha256 = copy::copy(&transfer, &object, &target, (path.clone(), version.is_some()), window).await?;
            (sha256, Some(path.clone()))
        }
    };
    let matches = match verify::compare(&transfer, &object, &sha256, &offers).await {
        Err(mismatch) if verify != Verify::Nothing => {
            blocking(move || Ok(std::fs::remove_file(path))).await?.ok();
            return Err(mismatch);
        }
        outcome => outcome.is_ok(),
    };
    let file =
        Pulled { name, size: object.size, sha256, verified: matches && !offers.is_empty(), kept: staged.is_none() };
    Ok(Placed { file, version, staged, is_sound: matches && !has_hole })
}
