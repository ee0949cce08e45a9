//! Moves blocks from version 1 of the layout, which `legacy.rs` describes, into the current one.
//!
//! Blocks migrate one at a time, when they are first read: the block is copied, recorded, and only then deleted. So a
//! kill at any point leaves it in at least one layout, the migration needs no room but for the blocks on their way, and
//! a cache that cannot be written to is read where it is. Until then the old blocks are listed and evicted like any.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::block::CacheBlock;
use super::checked_read::StoredRange;
use super::legacy::remove_empty_folders;
use crate::store::chunks::CHUNK;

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
