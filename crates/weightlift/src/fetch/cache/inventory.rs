//! Finds the entries of a cache, and measures the disk space that they take.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use super::layout::{Area, CacheRoot, EntryDescription, EntryId, children, is_locked, write_atomically};
use super::legacy;

/// An unlocked temporary file, claim or lease of this age was left by a process that died.
const ABANDONED_AFTER: Duration = Duration::from_secs(120);
/// How long the size that was noted for a compile cache is trusted.
const NOTED_SIZE_LIFETIME: Duration = Duration::from_secs(600);
/// Eviction leaves this much of the disk free, so that engines can still write their compile caches and logs.
const HEADROOM: u64 = 1 << 30;

pub(super) struct CacheEntry {
    /// `None` for what an earlier release's manager left, which nothing uses.
    pub(super) id: Option<EntryId>,
    /// A file that is part way through its migration has a folder in each version of the layout.
    pub(super) folders: Vec<PathBuf>,
    pub(super) about: EntryDescription,
    /// The disk space that it takes, as `du` counts it.
    pub(super) bytes: u64,
    pub(super) last_used: SystemTime,
}

/// How compile caches are measured. They have thousands of files, which a load should not have to visit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Precision {
    Exact,
    /// A size that was measured in the last few minutes will do.
    Recent,
}

pub(super) struct Inventory {
    pub(super) root: CacheRoot,
    /// The least recently used comes first.
    pub(super) entries: Vec<CacheEntry>,
    /// The disk space of the root's own folders and of the leases.
    overhead: u64,
    /// What the cache could take if it filled its disk.
    capacity: Option<u64>,
}

impl Inventory {
    /// Also deletes what dead processes left behind.
    pub(super) fn scan(root: &CacheRoot, precision: Precision) -> io::Result<Self> {
        // A process may have been killed while it emptied the trash.
        children(&root.trash())?.for_each(|evicted| _ = fs::remove_dir_all(evicted.path()));
        let mut overhead = own_size(&root.path) + own_size(&root.trash()) + measure_leases(&root.leases());
        let mut entries = HashMap::new();
        for area in Area::ALL {
            overhead += scan_area(&root.path, area, precision, &mut entries)?;
        }
        if let Some(version_1) = &root.version_1 {
            overhead += own_size(version_1) + measure_leases(&version_1.join(legacy::LOADS));
            overhead += scan_area(version_1, Area::Files, precision, &mut entries)?;
        }
        let manager_leftovers = legacy::manager_leftovers(&root.settings.dir).into_iter().map(|folder| CacheEntry {
            id: None,
            bytes: measure_tree(&folder),
            folders: vec![folder],
            about: EntryDescription::default(),
            last_used: SystemTime::UNIX_EPOCH,
        });
        let mut entries: Vec<_> = entries.into_values().chain(manager_leftovers).collect();
        entries.sort_by(|a, b| a.last_used.cmp(&b.last_used).then_with(|| a.about.url.cmp(&b.about.url)));
        let mut inventory = Self { root: root.clone(), entries, overhead, capacity: None };
        inventory.capacity = root.free_space().map(|free| free.saturating_add(inventory.bytes()));
        Ok(inventory)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.overhead + self.entries.iter().map(|entry| entry.bytes).sum::<u64>()
    }

    /// The most bytes that the cache may hold.
    pub(super) fn limit(&self) -> u64 {
        self.root.settings.limit.unwrap_or(self.capacity.unwrap_or(self.bytes()) / 2)
    }

    /// The size that eviction aims for. It is below the limit where the disk would be full first.
    pub(super) fn target(&self) -> u64 {
        self.limit().min(self.capacity.map_or(u64::MAX, |capacity| capacity - HEADROOM.min(capacity / 4)))
    }
}

/// Adds an area's entries to those that were found already, and returns the size of the area's own folder.
fn scan_area(
    root: &Path,
    area: Area,
    precision: Precision,
    found: &mut HashMap<EntryId, CacheEntry>,
) -> io::Result<u64> {
    let area_folder = root.join(area.folder_name());
    for child in children(&area_folder)? {
        let Some(metadata) = child.metadata().ok().filter(fs::Metadata::is_dir) else { continue };
        let folder = child.path();
        let last_used = metadata.modified()?;
        let bytes = match area {
            Area::Files | Area::Models | Area::Manifests => measure_entry(&folder),
            Area::Compiled => measure_compile_cache(&folder, precision),
        };
        // Housekeeping inside the folder moves its date, and must not count as a use.
        if folder.metadata().and_then(|now| now.modified()).is_ok_and(|now| now != last_used) {
            let _ = fs::File::open(&folder).and_then(|folder| folder.set_modified(last_used));
        }
        let id = EntryId::new(area, child.file_name().to_string_lossy());
        let entry = found.entry(id.clone()).or_insert_with(|| CacheEntry {
            id: Some(id),
            folders: Vec::new(),
            about: EntryDescription::read(&folder).unwrap_or_default(),
            bytes: 0,
            last_used,
        });
        entry.bytes += bytes;
        entry.last_used = entry.last_used.max(last_used);
        entry.folders.push(folder);
    }
    Ok(own_size(&area_folder))
}

fn measure_entry(folder: &Path) -> u64 {
    let measure = |child: fs::DirEntry| {
        let path = child.path();
        let is_temporary = path.extension().is_some_and(|suffix| suffix == "tmp" || suffix == "claim");
        if is_temporary { measure_unless_abandoned(&path) } else { measure_tree(&path) }
    };
    own_size(folder) + children(folder).into_iter().flatten().map(measure).sum::<u64>()
}

fn measure_leases(folder: &Path) -> u64 {
    let leases = children(folder).into_iter().flatten();
    own_size(folder) + leases.map(|lease| measure_unless_abandoned(&lease.path())).sum::<u64>()
}

/// Deletes the file if a dead process left it, and returns the space that it still takes.
fn measure_unless_abandoned(path: &Path) -> u64 {
    if age(path).is_some_and(|age| age > ABANDONED_AFTER) && !is_locked(path) {
        let _ = fs::remove_file(path);
    }
    own_size(path)
}

fn measure_compile_cache(folder: &Path, precision: Precision) -> u64 {
    if precision == Precision::Exact {
        return measure_tree(folder);
    }
    let note = folder.join(".weightlift-size");
    let is_recent = age(&note).is_some_and(|age| age < NOTED_SIZE_LIFETIME);
    let noted = is_recent.then(|| fs::read_to_string(&note).ok()?.parse().ok()).flatten();
    noted.unwrap_or_else(|| {
        let bytes = measure_tree(folder);
        let _ = write_atomically(&note, bytes.to_string().as_bytes());
        bytes
    })
}

/// The disk space of a file, or of a folder with all that is in it. Links are not followed.
fn measure_tree(top: &Path) -> u64 {
    let mut bytes = 0;
    let mut pending = vec![top.to_owned()];
    while let Some(path) = pending.pop() {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        bytes += metadata.blocks() * 512;
        if metadata.is_dir() {
            pending.extend(children(&path).into_iter().flatten().map(|child| child.path()));
        }
    }
    bytes
}

/// The disk space of a file, or of a folder without what is in it. The holes of a sparse file take none.
fn own_size(path: &Path) -> u64 {
    path.symlink_metadata().map_or(0, |metadata| metadata.blocks() * 512)
}

fn age(path: &Path) -> Option<Duration> {
    path.symlink_metadata().ok()?.modified().ok()?.elapsed().ok()
}
