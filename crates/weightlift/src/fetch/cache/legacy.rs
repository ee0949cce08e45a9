//! What earlier releases left in the cache folder.
//!
//! Version 1 of the layout kept each block in a file of its own, `weightlift-v1-UID/files/KEY/START-END.block`: the
//! block's bytes, and then the seal of each chunk (see `record.rs`). Keys, seals and proofs are the same in version 2.
//!
//! Blocks migrate one at a time, when they are first read: the block is copied, recorded, and only then deleted. So a
//! kill at any point leaves it in at least one layout, the migration needs no room but for the blocks on their way, and
//! a cache that cannot be written to is read where it is. Until then the old blocks are listed and evicted like any.
//!
//! The manager of that release kept copies of models and compile caches under `serve/`. They are only ever removed.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::block::{BLOCK, CacheBlock};
use super::checked_read::StoredRange;
use super::layout::{Area, CacheRoot, children, close_to_others, is_own_folder};
use crate::base::digest::is_hex;
use crate::store::chunks::CHUNK;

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
    fn has_whole_block(&self, file_size: u64) -> bool {
        let is_whole = |name: &str| {
            let (start, end) = name.strip_suffix(".block")?.split_once('-')?;
            let start: u64 = start.parse().ok()?;
            Some(start.is_multiple_of(BLOCK) && end.parse() == Ok(file_size.min(start.saturating_add(BLOCK))))
        };
        children(&self.0).into_iter().flatten().any(|child| child.file_name().to_str().and_then(is_whole) == Some(true))
    }
}

/// These all concern the whole block that `self` is a part of.
impl CacheBlock {
    fn legacy_path(&self) -> Option<PathBuf> {
        let range = self.whole().range;
        Some(self.file.legacy()?.folder().join(format!("{}-{}.block", range.start, range.end)))
    }

    pub(super) fn has_legacy_block(&self) -> bool {
        self.legacy_path().is_some_and(|path| path.exists())
    }

    pub(super) fn open_legacy_block(&self) -> io::Result<Option<StoredRange<'_>>> {
        let Some(path) = self.legacy_path() else { return Ok(None) };
        let file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            outcome => outcome?,
        };
        let whole = self.whole();
        let mut seals = vec![0; 4 * whole.len().div_ceil(CHUNK) as usize];
        file.read_exact_at(&mut seals, whole.len())?;
        let seals = seals.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        Ok(Some(StoredRange { owner: &self.file, path, file, base: whole.range.start, range: whole.range, seals }))
    }

    /// Moves the block into the current layout, if version 1 has it. After an error it is still where it was.
    pub(super) fn migrate(&self) -> io::Result<()> {
        let Some(old) = self.open_legacy_block()? else { return Ok(()) };
        let whole = self.whole();
        let data = whole.open_for_writing()?;
        self.file.migrate_proof()?;
        let checksums = old.read_pieces(|offset, piece| data.write_all_at(piece, offset))?;
        self.file.record_present(&whole.range, &checksums)?;
        self.remove_legacy_block();
        Ok(())
    }

    /// With a file's last block, its old folder goes too.
    pub(super) fn remove_legacy_block(&self) {
        let Some((legacy, path)) = self.file.legacy().zip(self.legacy_path()) else { return };
        if fs::remove_file(path).is_ok() && !legacy.has_whole_block(self.file.size()) {
            let _ = fs::remove_dir_all(legacy.folder());
            remove_empty_folders(&self.file.lease.root);
        }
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
