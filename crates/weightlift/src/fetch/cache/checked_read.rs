//! Reads stored bytes, and compares each chunk with its checksum on the way.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::file::CachedFile;
use crate::base::memory::Part;
use crate::store::chunks::{CHUNK, ChunkHasher, chunks_of};
use crate::store::{Medium, local};

/// The bytes that are read or written at a time, so that the next step finds them in the processor's cache.
pub(super) const PIECE: u64 = 4 * CHUNK;

/// A range of a remote file as it lies on the disk, with what its chunks must hash to.
pub(super) struct StoredRange<'a> {
    pub(super) owner: &'a CachedFile,
    pub(super) path: PathBuf,
    pub(super) file: File,
    /// The offset in the remote file of the first byte of `file`.
    pub(super) base: u64,
    pub(super) range: Range<u64>,
    /// One for each chunk of the range. See `record.rs`.
    pub(super) seals: Vec<u32>,
}

impl StoredRange<'_> {
    /// Fills parts that lie within the range, in order. After an error they hold arbitrary bytes.
    pub(super) fn read(&self, parts: &mut [Part], medium: Medium) -> io::Result<()> {
        let is_filled = medium == Medium::Disk && self.base == 0 && self.read_direct(parts);
        let mut parts = parts.iter_mut().peekable();
        // Each round takes the parts that touch one run of neighbouring chunks.
        while let Some(first) = parts.peek() {
            let start = first.offset / CHUNK * CHUNK;
            let mut hasher = ChunkHasher::new(start..self.range.end);
            while let Some(part) = parts.next_if(|part| part.offset / CHUNK == hasher.position() / CHUNK) {
                self.hash_up_to(part.offset, &mut hasher)?;
                for piece in part.window.as_mut().chunks_mut(PIECE as usize) {
                    if !is_filled {
                        self.file.read_exact_at(piece, hasher.position() - self.base)?;
                    }
                    hasher.update(hasher.position(), piece);
                }
            }
            self.hash_up_to(hasher.position().next_multiple_of(CHUNK).min(self.range.end), &mut hasher)?;
            self.compare(start, hasher.checksums())?;
        }
        Ok(())
    }

    /// Reads the whole range, and gives each piece with its offset to `take` once it has matched.
    ///
    /// Returns the checksum of each chunk.
    pub(super) fn read_pieces(&self, mut take: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<Vec<u32>> {
        let mut buffer = vec![0; PIECE as usize];
        let mut hasher = ChunkHasher::new(self.range.clone());
        for offset in self.range.clone().step_by(PIECE as usize) {
            let piece = &mut buffer[..PIECE.min(self.range.end - offset) as usize];
            self.file.read_exact_at(piece, offset - self.base)?;
            let done = hasher.checksums().len();
            hasher.update(offset, piece);
            self.compare(offset, &hasher.checksums()[done..])?;
            take(offset, piece)?;
        }
        Ok(hasher.checksums().into())
    }

    /// Returns whether direct I/O has filled the parts. Some mounts refuse it.
    fn read_direct(&self, parts: &mut [Part]) -> bool {
        local::open_direct(&self.path).is_some_and(|direct| local::read_direct(&direct, parts).is_ok())
    }

    /// Hashes bytes that nobody asked for, but that share a chunk with some that were asked for.
    fn hash_up_to(&self, end: u64, hasher: &mut ChunkHasher) -> io::Result<()> {
        let mut gap = vec![0; (end - hasher.position()) as usize];
        self.file.read_exact_at(&mut gap, hasher.position() - self.base)?;
        hasher.update(hasher.position(), &gap);
        Ok(())
    }

    /// `checksums` are those of the chunks from the offset `start` on.
    fn compare(&self, start: u64, checksums: &[u32]) -> io::Result<()> {
        let found =
            chunks_of(&(start..self.range.end)).zip(checksums).map(|(chunk, &sum)| self.owner.seal(&chunk, sum));
        let expected = &self.seals[((start - self.range.start) / CHUNK) as usize..][..checksums.len()];
        if found.eq(expected.iter().copied()) {
            Ok(())
        } else {
            Err(io::Error::other("it does not match its checksum"))
        }
    }
}
