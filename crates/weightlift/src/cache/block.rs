//! One block's file: its bytes, then a little-endian CRC-32 for each 64 KiB of them.
//!
//! Each sum also covers the file's key and the offset, so a block in the wrong place is as bad as a damaged one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use crc32fast::Hasher;

use super::folder::{Shelf, private_file};
use crate::memory::Part;
use crate::store::{Medium, local};

pub(crate) const BLOCK: u64 = 8 << 20;
const CHUNK: u64 = 64 << 10;
/// Read at a time, so that it is summed while the processor's cache still holds it.
const PIECE: usize = 256 << 10;
pub(super) const SUFFIX: &str = "block";

/// A range of a file, of at most [`BLOCK`] bytes.
#[derive(Clone)]
pub(crate) struct Block {
    pub(super) shelf: Arc<Shelf>,
    pub(crate) range: Range<u64>,
}

impl Block {
    /// The block around `offset`, when `extent` is cut into blocks from its start.
    pub(crate) fn at(shelf: &Arc<Shelf>, extent: &Range<u64>, offset: u64) -> Self {
        let start = offset - (offset - extent.start) % BLOCK;
        Self { shelf: Arc::clone(shelf), range: start..extent.end.min(start + BLOCK) }
    }

    pub(crate) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub(super) fn stored_len(&self) -> u64 {
        self.len() + 4 * self.len().div_ceil(CHUNK)
    }

    pub(super) fn path(&self) -> PathBuf {
        self.shelf.path.join(format!("{}-{}.{SUFFIX}", self.range.start, self.range.end))
    }

    pub(crate) fn is_stored(&self) -> bool {
        self.path().exists()
    }

    pub(super) fn medium(&self) -> Option<Medium> {
        let file = File::open(self.path()).ok()?;
        Some(match local::is_cached(&file, self.stored_len(), 0..self.len()) {
            Some(true) => Medium::PageCache,
            Some(false) => Medium::Disk,
            None => Medium::Mount,
        })
    }

    pub(super) fn write(&self, bytes: &[u8]) -> io::Result<()> {
        let temporary = self.shelf.path.join(format!("{:016x}.tmp", super::folder::unique()));
        let write = || {
            let mut file = self.shelf.within(|| private_file().create_new(true).open(&temporary))?;
            // Otherwise ext4 reserves room for each 4 KiB as it is written. A full disk fails the write, too.
            #[cfg(target_os = "linux")]
            let _ = rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, self.stored_len());
            let mut sums = Sums::new(self, 0);
            for piece in bytes.chunks(4 * PIECE) {
                sums.update(piece);
                file.write_all(piece)?;
            }
            file.write_all(&sums.done)?;
            drop(file);
            fs::rename(&temporary, self.path())
        };
        write().inspect_err(|_| drop(fs::remove_file(&temporary)))
    }

    /// Fills parts that lie within the block. After an error they hold arbitrary bytes.
    pub(super) fn read(&self, parts: &mut [Part], medium: Medium) -> io::Result<()> {
        let file = File::open(self.path())?;
        if file.metadata()?.len() != self.stored_len() {
            return Err(io::Error::other("it has the wrong length"));
        }
        parts.iter_mut().for_each(|part| part.offset -= self.range.start);
        let direct = (medium == Medium::Disk).then(|| local::open_direct(&self.path())).flatten();
        let filled = direct.is_some_and(|direct| local::read_direct(&direct, parts).is_ok());
        let outcome = self.read_and_check(&file, parts, filled);
        parts.iter_mut().for_each(|part| part.offset += self.range.start);
        outcome
    }

    /// Sums every chunk that the parts touch, reading them on the way unless they are `filled`.
    fn read_and_check(&self, file: &File, parts: &mut [Part], filled: bool) -> io::Result<()> {
        let (Some(first), Some(last)) = (parts.first(), parts.last()) else { return Ok(()) };
        let (start, end) = (first.offset / CHUNK * CHUNK, last.end().next_multiple_of(CHUNK).min(self.len()));
        let mut sums = Sums::new(self, start);
        for part in parts {
            sums.read_up_to(file, part.offset)?;
            for piece in part.window.as_mut().chunks_mut(PIECE) {
                if !filled {
                    file.read_exact_at(piece, sums.at)?;
                }
                sums.update(piece);
            }
        }
        sums.read_up_to(file, end)?;
        let mut stored = vec![0; sums.done.len()];
        file.read_exact_at(&mut stored, self.len() + 4 * (start / CHUNK))?;
        if stored == sums.done { Ok(()) } else { Err(io::Error::other("it does not match its checksum")) }
    }
}

/// Sums consecutive bytes of a block, from the start of a chunk on.
struct Sums<'a> {
    block: &'a Block,
    at: u64,
    chunk: Hasher,
    done: Vec<u8>,
}

impl<'a> Sums<'a> {
    fn new(block: &'a Block, at: u64) -> Self {
        Self { block, at, chunk: Hasher::new(), done: Vec::new() }
    }

    fn update(&mut self, mut bytes: &[u8]) {
        while let Some(piece) = bytes.split_off(..bytes.len().min((CHUNK - self.at % CHUNK) as usize))
            && !piece.is_empty()
        {
            self.chunk.update(piece);
            self.at += piece.len() as u64;
            if self.at.is_multiple_of(CHUNK) || self.at == self.block.len() {
                self.chunk.update(self.block.shelf.key.as_bytes());
                self.chunk.update(&(self.block.range.start + self.at).to_le_bytes());
                self.done.extend(std::mem::take(&mut self.chunk).finalize().to_le_bytes());
            }
        }
    }

    /// Sums bytes that nobody asked for.
    fn read_up_to(&mut self, file: &File, end: u64) -> io::Result<()> {
        let mut spare = vec![0; PIECE.min((end - self.at) as usize)];
        while self.at < end {
            let piece = &mut spare[..PIECE.min((end - self.at) as usize)];
            file.read_exact_at(piece, self.at)?;
            self.update(piece);
        }
        Ok(())
    }
}
