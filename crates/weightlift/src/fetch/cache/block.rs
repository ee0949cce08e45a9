//! Blocks: the ranges in which files are fetched into the cache, and looked for there.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::checked_read::{PIECE, StoredRange};
use super::file::CachedFile;
use super::layout::BLOCK;
use crate::base::error::Warning;
use crate::base::memory::Part;
use crate::store::chunks::{CHUNK, chunks_of, combined_checksum};
use crate::store::{Medium, local};

/// A whole block of a file or, for a small read such as a header's, some of its chunks. Its I/O blocks the thread.
#[derive(Clone)]
pub(crate) struct CacheBlock {
    pub(super) file: Arc<CachedFile>,
    pub(crate) range: Range<u64>,
}

/// What a read found on the disk.
pub(crate) enum Lookup {
    Hit,
    Miss,
    /// The block now counts as absent.
    Damaged(Warning),
}

impl CacheBlock {
    /// The whole block that holds the byte at `offset`.
    pub(crate) fn at(file: &Arc<CachedFile>, offset: u64) -> Self {
        let start = offset / BLOCK * BLOCK;
        Self { file: Arc::clone(file), range: start..file.size().min(start + BLOCK) }
    }

    /// Every block of a file.
    pub(crate) fn all(file: &Arc<CachedFile>) -> impl Iterator<Item = Self> + use<> {
        let file = Arc::clone(file);
        (0..file.size()).step_by(BLOCK as usize).map(move |offset| Self::at(&file, offset))
    }

    /// Only the chunks of this block that `wanted` touches.
    pub(crate) fn narrowed_to(mut self, wanted: &Range<u64>) -> Self {
        self.range.start = self.range.start.max(wanted.start / CHUNK * CHUNK);
        self.range.end = self.range.end.min(wanted.end.saturating_add(CHUNK - 1) / CHUNK * CHUNK);
        self
    }

    pub(crate) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub(super) fn whole(&self) -> Self {
        Self::at(&self.file, self.range.start)
    }

    pub(super) fn is_whole(&self) -> bool {
        self.range == self.whole().range
    }

    /// Whether the cache has the block. Its bytes are not checked until they are read.
    pub(crate) fn is_stored(&self) -> bool {
        // A migration writes the new block before it removes the old one, so this order cannot miss both.
        self.has_legacy_block() || matches!(self.recorded_checksums(), Ok(Some(_)))
    }

    /// Where the block would be read from, if it is stored.
    pub(crate) fn medium(&self) -> Option<Medium> {
        if self.has_legacy_block() {
            return Some(Medium::Mount);
        }
        self.recorded_checksums().ok()??;
        let data = File::open(self.file.data_path()).ok()?;
        Some(match local::is_cached(&data, self.file.size(), self.range.clone()) {
            Some(true) => Medium::PageCache,
            Some(false) => Medium::Disk,
            None => Medium::Mount,
        })
    }

    /// Fills parts that lie within the block. Unless that is a hit, they hold arbitrary bytes afterwards.
    pub(crate) fn read(&self, parts: &mut [Part], medium: Medium) -> Lookup {
        // Reading a header must stay quick, so only a read of the whole block migrates it.
        if self.is_whole() {
            let _ = self.migrate();
        }
        // The old block is still there if the cache cannot be written to, or if it is damaged.
        match self.open_legacy_block().and_then(|old| old.map(|old| old.read(parts, medium)).transpose()) {
            Ok(Some(())) => return Lookup::Hit,
            Ok(None) => {}
            Err(error) => {
                self.remove_legacy_block();
                return self.damaged(&error);
            }
        }
        self.look_up(|stored| stored.read(parts, medium))
    }

    /// Checks the whole block where an engine will read it, which also brings it into the page cache.
    pub(crate) fn check(&self) -> crate::base::error::Result<Lookup> {
        if let Err(error) = self.file.lease.evict_if_full(BLOCK, || self.migrate()) {
            if self.open_legacy_block().and_then(|old| old.map(|old| old.read_pieces(ignore)).transpose()).is_ok() {
                // The old block is sound, so it is the write that failed.
                return Err(self.file.lease.root.failure(&error));
            }
            self.remove_legacy_block();
            return Ok(self.damaged(&error));
        }
        Ok(self.look_up(|stored| stored.read_pieces(ignore).map(drop)))
    }

    fn look_up(&self, read: impl FnOnce(StoredRange<'_>) -> io::Result<()>) -> Lookup {
        let error = match self.open().and_then(|stored| stored.map(read).transpose()) {
            Ok(Some(())) => return Lookup::Hit,
            Ok(None) => return Lookup::Miss,
            Err(error) => error,
        };
        // Running out of file descriptors says nothing about the block.
        if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
            return Lookup::Miss;
        }
        let _ = self.file.record_absent(&self.range);
        if error.kind() == ErrorKind::NotFound { Lookup::Miss } else { self.damaged(&error) }
    }

    fn damaged(&self, error: &io::Error) -> Lookup {
        let why = if error.kind() == ErrorKind::UnexpectedEof { "it is cut short".into() } else { error.to_string() };
        let message = format!("a cached block of {} is fetched again: {why}", self.file.about.url);
        Lookup::Damaged(Warning::new("cache_damaged", message))
    }

    fn open(&self) -> io::Result<Option<StoredRange<'_>>> {
        let Some(checksums) = self.recorded_checksums()? else { return Ok(None) };
        let seals = chunks_of(&self.range).zip(checksums).map(|(chunk, sum)| self.file.seal(&chunk, sum)).collect();
        let path = self.file.data_path();
        let file = File::open(&path)?;
        Ok(Some(StoredRange { owner: &self.file, path, file, base: 0, range: self.range.clone(), seals }))
    }

    /// The checksums of the block's chunks, if all are present.
    ///
    /// They must agree with the file's proof, because a process that has not hashed the file can write here too.
    pub(super) fn recorded_checksums(&self) -> io::Result<Option<Vec<u32>>> {
        match self.file.recorded_checksums(&self.range)? {
            Some(checksums) if !self.agrees_with_proof(&checksums) => {
                Err(io::Error::other("it differs from the bytes that matched the file's hash"))
            }
            checksums => Ok(checksums),
        }
    }

    /// Whether chunks with these checksums are the ones that matched the file's hash. It is true without a proof.
    pub(crate) fn agrees_with_proof(&self, checksums: &[u32]) -> bool {
        self.proved_checksum().is_none_or(|proved| proved == combined_checksum(&self.range, checksums))
    }

    /// The CRC-32 that the bytes must have, if this is a whole block and its file has a proof. It may block.
    pub(crate) fn proved_checksum(&self) -> Option<u32> {
        self.file.proof().filter(|_| self.is_whole())?.blocks.get((self.range.start / BLOCK) as usize).copied()
    }

    /// Stores the block. `copy_out` fills a buffer with the file's bytes from an offset on.
    pub(super) fn write(&self, checksums: &[u32], mut copy_out: impl FnMut(u64, &mut [u8])) -> io::Result<()> {
        let data = self.open_for_writing()?;
        let mut buffer = vec![0; PIECE as usize];
        for offset in self.range.clone().step_by(PIECE as usize) {
            let piece = &mut buffer[..PIECE.min(self.range.end - offset) as usize];
            copy_out(offset, piece);
            data.write_all_at(piece, offset)?;
        }
        self.file.record_present(&self.range, checksums)
    }

    pub(super) fn open_for_writing(&self) -> io::Result<File> {
        let data = self.file.open_data_for_writing()?;
        // Otherwise ext4 reserves room for each page as it is written. A full disk fails the write that follows, too.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fallocate(&data, rustix::fs::FallocateFlags::empty(), self.range.start, self.len());
        Ok(data)
    }
}

fn ignore(_offset: u64, _bytes: &[u8]) -> io::Result<()> {
    Ok(())
}
