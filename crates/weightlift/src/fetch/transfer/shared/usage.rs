//! What `cache list` shows of a shared cache, and what `cache prune` removes from it.
//!
//! No machine knows what the others use. A load that finds a block gone fetches it from the origin again.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::SharedClient;
use super::layout::{self, About, FILES, HOLDERS, UNITS};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::runtime::blocking;
use crate::base::text::shown;
use crate::fetch::cache::{FileUsage, ModelUsage, Prune, Removed};
use crate::store::write::{Condition, STAGING};
use crate::store::{Listing, Object, join, split};

const REQUESTS_AT_ONCE: usize = 32;
/// The age from which a heartbeat or a half-written file is taken to be a killed load's. Clocks differ by far less.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
/// What `cache list` shows those under.
const LEFTOVERS: &str = "(left by killed loads)";

/// The contents of a shared cache.
pub struct SharedUsage {
    /// The least recently used comes first.
    entries: Vec<SharedEntry>,
}

/// One version of a remote file, whole or in part, or one unit.
struct SharedEntry {
    about: About,
    /// Its folders, and its files, by their paths from the root. Each comes before the folder that holds it.
    folders: Vec<String>,
    files: Vec<String>,
    bytes: u64,
}

impl SharedEntry {
    fn add<'a>(&mut self, folder: &str, files: impl IntoIterator<Item = &'a Object>) {
        for file in files.into_iter().filter(|file| layout::is_own_file(split(&file.path).1)) {
            self.files.push(join(folder, split(&file.path).1));
            self.bytes = self.bytes.saturating_add(file.size);
        }
    }

    fn model(&self) -> &str {
        if self.about.model.is_empty() { "(unknown)" } else { &self.about.model }
    }

    fn used(&self) -> SystemTime {
        UNIX_EPOCH.checked_add(Duration::from_secs(self.about.used)).unwrap_or(UNIX_EPOCH)
    }

    fn belongs_to(&self, name: &str) -> bool {
        let url = &self.about.url;
        self.model() == name || (!url.is_empty() && (url == name || split(url).0 == name))
    }
}

impl SharedUsage {
    /// The bytes that it holds.
    pub fn stored(&self) -> u64 {
        self.entries.iter().map(|entry| entry.bytes).fold(0, u64::saturating_add)
    }

    /// The most recently used comes first.
    pub fn models(&self) -> Vec<ModelUsage> {
        let mut models = BTreeMap::new();
        for entry in &self.entries {
            let new = || ModelUsage { name: shown(entry.model()), size: 0, stored: 0, used: UNIX_EPOCH, in_use: false };
            let model = models.entry(entry.model()).or_insert_with(new);
            model.size = model.size.saturating_add(entry.about.size);
            model.stored = model.stored.saturating_add(entry.bytes);
            model.used = model.used.max(entry.used());
        }
        let mut models: Vec<_> = models.into_values().collect();
        models.sort_by_key(|model| Reverse(model.used));
        models
    }

    /// The remote files and the units. The most recently used comes first.
    pub fn files(&self) -> Vec<FileUsage> {
        let describe = |entry: &SharedEntry| FileUsage {
            url: shown(if entry.about.url.is_empty() { entry.model() } else { &entry.about.url }),
            size: entry.about.size,
            stored: entry.bytes,
            used: entry.used(),
        };
        self.entries.iter().rev().map(describe).collect()
    }
}

/// The paths from the root of the folders in a listing of `folder` whose names are the layout's.
fn subfolders(folder: &str, listing: &Listing, is_own: fn(&str) -> bool) -> Vec<String> {
    let names = listing.folders.iter().map(|path| split(path).1);
    names.filter(|name| is_own(name)).map(|name| join(folder, name)).collect()
}

impl SharedClient {
    pub(crate) async fn usage(&self) -> Result<SharedUsage> {
        let mut folders = Vec::new();
        for area in [FILES, UNITS] {
            folders.extend(subfolders(area, &self.list(area).await?, layout::is_key));
        }
        let entries: Vec<_> = folders.iter().map(|folder| self.entry(folder)).collect();
        let mut entries: Vec<_> = stream::iter(entries).buffered(REQUESTS_AT_ONCE).try_collect().await?;
        entries.push(self.leftovers().await?);
        entries.retain(|entry| !entry.files.is_empty());
        entries.sort_by_key(|entry| entry.about.used);
        Ok(SharedUsage { entries })
    }

    async fn entry(&self, folder: &str) -> Result<SharedEntry> {
        let (about, listing) = tokio::try_join!(self.about(folder), self.list(folder))?;
        let folders = subfolders(folder, &listing, layout::is_number);
        let mut entry = SharedEntry { about: about.unwrap_or_default(), folders, files: Vec::new(), bytes: 0 };
        for group in entry.folders.clone() {
            entry.add(&group, &self.list(&group).await?.files);
        }
        entry.add(folder, &listing.files);
        entry.folders.push(folder.into());
        Ok(entry)
    }

    /// What killed loads have left: their heartbeats, and in a shared folder the files that they were writing.
    async fn leftovers(&self) -> Result<SharedEntry> {
        let about = About { model: LEFTOVERS.into(), ..About::default() };
        let mut entry = SharedEntry { about, folders: Vec::new(), files: Vec::new(), bytes: 0 };
        let is_old = |time: SystemTime| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER);
        let keep_if_old = |heartbeat: Object| async move {
            let heartbeat = Arc::new(heartbeat);
            let text = self.read_small(&heartbeat).await?;
            let is_abandoned = text.is_some_and(|text| layout::parse_heartbeat(&text).is_none_or(is_old));
            Ok::<_, Error>(is_abandoned.then_some(heartbeat))
        };
        let mut heartbeats = self.list(HOLDERS).await?.files;
        heartbeats.retain(|file| layout::is_holder_id(split(&file.path).1));
        let heartbeats: Vec<_> =
            stream::iter(heartbeats).map(keep_if_old).buffered(REQUESTS_AT_ONCE).try_collect().await?;
        entry.add(HOLDERS, heartbeats.iter().filter_map(Option::as_deref));

        let mut staged = if self.local_path("").is_some() { self.list(STAGING).await?.files } else { Vec::new() };
        blocking(move || {
            let modified = |file: &Object| file.stamp()?.path().metadata().ok()?.modified().ok();
            staged.retain(|file| modified(file).is_some_and(is_old));
            entry.add(STAGING, &staged);
            Ok(entry)
        })
        .await
    }

    /// Returns what it has removed, and what is left. `limit` is that of [`Prune::ToLimit`].
    pub(crate) async fn prune(&self, what: &Prune, limit: u64) -> Result<(Removed, SharedUsage)> {
        let usage = self.usage().await?;
        let mut bytes = usage.stored();
        let is_chosen = |entry: &SharedEntry| match what {
            Prune::All => true,
            Prune::Model(names) => names.iter().any(|name| entry.belongs_to(name)),
            Prune::ToLimit => {
                let before = bytes;
                bytes = bytes.saturating_sub(entry.bytes);
                before > limit || entry.model() == LEFTOVERS
            }
        };
        let (chosen, left): (Vec<_>, _) = usage.entries.into_iter().partition(is_chosen);
        if let Prune::Model(names) = what
            && chosen.is_empty()
        {
            let message = format!("{} holds nothing of {}", self.url(""), shown(names.first().map_or("", |it| it)));
            let hint = "give a name that `weightlift cache list --shared-cache` shows";
            return Err(Error::new(ErrorCode::NotFound, message, hint));
        }
        for entry in &chosen {
            self.remove_listed(entry).await?;
        }
        if matches!(what, Prune::All) {
            self.remove_entry(HOLDERS).await?;
        }
        let chosen = SharedUsage { entries: chosen };
        Ok((Removed { models: chosen.models(), files: chosen.files(), spared: 0 }, SharedUsage { entries: left }))
    }

    pub(super) async fn remove_entry(&self, folder: &str) -> Result<()> {
        self.remove_listed(&self.entry(folder).await?).await
    }

    /// The description goes last, so that a prune which is cut short can be run again by the same name.
    async fn remove_listed(&self, entry: &SharedEntry) -> Result<()> {
        let descriptions = entry.files.iter().filter(|path| path.ends_with(".json"));
        let others = entry.files.iter().filter(|path| !path.ends_with(".json"));
        for paths in [Vec::from_iter(others), Vec::from_iter(descriptions)] {
            let removals: Vec<_> = paths.into_iter().map(|path| self.remove(path, Condition::Always)).collect();
            stream::iter(removals).buffer_unordered(REQUESTS_AT_ONCE).try_collect::<()>().await?;
        }
        for folder in entry.folders.iter().filter_map(|folder| self.local_path(folder)) {
            // One that a load has written to meanwhile stays.
            let _ = tokio::fs::remove_dir(folder).await;
        }
        Ok(())
    }
}
