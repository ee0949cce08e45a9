//! What earlier releases left in the cache folder.
//!
//! Version 1 of the layout kept each block in a file of its own, `weightlift-v1-UID/files/KEY/START-END.block`: the
//! block's bytes, and then the seal of each chunk (see `record.rs`). Keys, seals and proofs are the same in version 2.
//! `migration.rs` takes those blocks over.
//!
//! The manager of that release kept copies of models and compile caches under `serve/`. They are only ever removed.

use std::fs;
use std::path::{Path, PathBuf};

use super::layout::{Area, BLOCK, CacheRoot, children, close_to_others, is_own_folder};
use crate::base::digest::is_hex;

/// Version 1's folder of lock files, one for each load under way.
pub(super) const LOADS: &str = "loads";
const MANAGER: &str = "serve";
const MANAGER_COMPILE_CACHES: [&str; 5] = ["bytecode", "inductor", "openvino", "triton", "vllm"];

/// The folder of one file in version 1.
pub(super) struct LegacyFile(PathBuf);

impl LegacyFile {
    pub(super) fn find(root: &CacheRoot, key: &str) -> Option<Self> {
        let folder = root.version_1.as_ref()?.join(Area::Files.folder_name()).join(key);
        folder.is_dir().then_some(Self(folder))
    }

    pub(super) fn folder(&self) -> &Path {
        &self.0
    }

    /// Version 1 also kept headers apart, as blocks of other lengths. Those only repeat bytes of whole blocks.
    pub(super) fn has_whole_block(&self, file_size: u64) -> bool {
        let is_whole = |name: &str| {
            let (start, end) = name.strip_suffix(".block")?.split_once('-')?;
            let start: u64 = start.parse().ok()?;
            Some(start.is_multiple_of(BLOCK) && end.parse() == Ok(file_size.min(start.saturating_add(BLOCK))))
        };
        children(&self.0).into_iter().flatten().any(|child| child.file_name().to_str().and_then(is_whole) == Some(true))
    }
}

/// The folders that an earlier release's manager made in the cache folder.
///
/// The cache folder may hold the user's own `serve`, so only names that the manager gave are taken.
pub(super) fn manager_leftovers(cache_dir: &Path) -> Vec<PathBuf> {
    let top = cache_dir.join(MANAGER);
    if !is_own_folder(&top) {
        return Vec::new();
    }
    let folders_in = |name: &str, is_ours: fn(&str) -> bool| {
        let found = children(&top.join(name)).into_iter().flatten();
        found
            .filter(move |child| child.file_name().to_str().is_some_and(is_ours))
            .filter(|child| child.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|child| child.path())
    };
    folders_in("models", |name| is_hex(name, 32))
        .chain(folders_in("names", |name| is_hex(name, 32)))
        .chain(folders_in("compiled", |name| MANAGER_COMPILE_CACHES.contains(&name)))
        .collect()
}

/// Makes those folders private, as that release's manager did each time that it started.
pub(super) fn close_manager_leftovers(cache_dir: &Path) {
    if !manager_leftovers(cache_dir).is_empty() {
        close_to_others(&cache_dir.join(MANAGER));
    }
}

/// Removes the earlier releases' own folders once nothing is left in them.
pub(super) fn remove_empty_folders(root: &CacheRoot) {
    if let Some(version_1) = &root.version_1 {
        let _ = fs::remove_dir(version_1.join(Area::Files.folder_name()));
        let _ = fs::remove_dir(version_1.join(LOADS));
        let _ = fs::remove_dir(version_1);
    }
    let top = root.settings.dir.join(MANAGER);
    let removed = ["models", "names", "compiled"].map(|name| fs::remove_dir(top.join(name)).is_ok());
    if removed.contains(&true) {
        let _ = fs::remove_dir(top);
    }
}
