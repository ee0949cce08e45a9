//! What `cache list` shows, and what `cache prune` removes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use super::inventory::{CacheEntry, Inventory, Precision};
use super::layout::{Area, CacheRoot, no_cache};
use super::locks::LeasedEntries;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::shown;
use crate::request::options::OpenOptions;
use crate::store;

/// The contents of a cache.
pub struct Usage {
    /// This user's folder in it.
    pub folder: PathBuf,
    /// The most bytes that it may hold.
    pub limit: u64,
    inventory: Inventory,
}

/// All that the cache holds for one source. The compile caches count as a model too.
pub struct ModelUsage {
    /// The source, or for anything else a few words in brackets.
    pub name: String,
    /// The size at the source of the files that are cached, whole or in part.
    pub size: u64,
    /// The disk space that it takes.
    pub stored: u64,
    /// When it was last used.
    pub used: SystemTime,
    /// Whether a load or an engine is using any of it now.
    pub in_use: bool,
}

/// One version of one remote file, whole or in part.
pub struct FileUsage {
    /// Where it came from.
    pub url: String,
    /// Its size there.
    pub size: u64,
    /// The disk space that it takes.
    pub stored: u64,
    /// When it was last used.
    pub used: SystemTime,
}

/// What to remove. Nothing that is in use ever is.
pub enum Prune {
    /// The least recently used entries, until the cache is within its limit.
    ToLimit,
    /// Every entry.
    All,
    /// The model that is listed under one of these names, and the files that are at one of them or directly in it.
    Model(Vec<String>),
}

/// What a prune has removed.
pub struct Removed {
    /// The same entries by model, with those that are not remote files.
    pub models: Vec<ModelUsage>,
    /// The remote files among them.
    pub files: Vec<FileUsage>,
    /// The disk space of the entries that it would have removed if they were not in use.
    pub spared: u64,
}

impl Usage {
    /// Looks at the cache that the options or the environment name.
    pub fn of(options: &OpenOptions) -> Result<Self> {
        let root = CacheRoot::open(&options.cache()?.ok_or_else(no_cache)?)?;
        let inventory = Inventory::scan(&root, Precision::Exact).map_err(|error| root.failure(&error))?;
        Ok(Self { folder: root.path, limit: inventory.limit(), inventory })
    }

    /// The disk space that the cache takes, as `du` counts it.
    pub fn stored(&self) -> u64 {
        self.inventory.bytes()
    }

    /// The most recently used comes first.
    pub fn models(&self) -> Vec<ModelUsage> {
        by_model(&self.inventory.entries, &LeasedEntries::read(&self.inventory.root, None))
    }

    /// The most recently used comes first.
    pub fn files(&self) -> Vec<FileUsage> {
        files_among(&self.inventory.entries)
    }

    /// It fails if it is asked for a model that is not in the cache.
    pub fn prune(&mut self, what: &Prune) -> Result<Removed> {
        let target = self.inventory.target();
        let is_chosen = |entry: &CacheEntry, bytes: u64| match what {
            Prune::ToLimit => bytes > target || entry.id.is_none(),
            Prune::All => true,
            Prune::Model(names) => names.iter().any(|name| belongs_to(entry, name)),
        };
        let folder = shown(&self.folder.to_string_lossy());
        if let Prune::Model(names) = what
            && !self.inventory.entries.iter().any(|entry| is_chosen(entry, 0))
        {
            let message = format!("{folder} holds nothing of {}", shown(names.first().map_or("", String::as_str)));
            return Err(Error::new(ErrorCode::NotFound, message, "give a name that `weightlift cache list` shows"));
        }
        let evicted = self.inventory.evict(None, is_chosen).map_err(|error| {
            Error::new(ErrorCode::Io, format!("cannot prune {folder}: {error}"), "check that this user may write there")
        })?;
        let bytes = self.stored();
        Ok(Removed {
            models: by_model(&evicted, &LeasedEntries::default()),
            files: files_among(&evicted),
            spared: self.inventory.entries.iter().filter(|entry| is_chosen(entry, bytes)).map(|it| it.bytes).sum(),
        })
    }
}

fn belongs_to(entry: &CacheEntry, name: &str) -> bool {
    let url = &entry.about.url;
    model_name(entry) == name || (!url.is_empty() && (url == name || store::split(url).0 == name))
}

fn model_name(entry: &CacheEntry) -> &str {
    let about = &entry.about;
    match &entry.id {
        None => "(left by an earlier release)",
        Some(id) if id.area == Area::Compiled => "(compile caches)",
        _ if !about.model.is_empty() => &about.model,
        // Version 1 of the layout did not record a file's model.
        _ if about.url.ends_with(".gguf") => &about.url,
        _ if about.url.contains('/') => store::split(&about.url).0,
        _ => "(unknown)",
    }
}

fn by_model(entries: &[CacheEntry], leased: &LeasedEntries) -> Vec<ModelUsage> {
    let mut models = BTreeMap::new();
    for entry in entries {
        let name = model_name(entry);
        let new = || ModelUsage { name: shown(name), size: 0, stored: 0, used: entry.last_used, in_use: false };
        let model = models.entry(name).or_insert_with(new);
        model.size = model.size.saturating_add(entry.about.size);
        model.stored += entry.bytes;
        model.used = model.used.max(entry.last_used);
        model.in_use |= entry.id.as_ref().is_some_and(|id| leased.contains(id));
    }
    let mut models: Vec<_> = models.into_values().collect();
    models.sort_by_key(|model| Reverse(model.used));
    models
}

/// `entries` have the least recently used first.
fn files_among(entries: &[CacheEntry]) -> Vec<FileUsage> {
    let files = entries.iter().rev().filter(|entry| entry.id.as_ref().is_some_and(|id| id.area == Area::Files));
    let describe = |entry: &CacheEntry| FileUsage {
        url: shown(&entry.about.url),
        size: entry.about.size,
        stored: entry.bytes,
        used: entry.last_used,
    };
    files.map(describe).collect()
}
