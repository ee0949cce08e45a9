//! The record of which chunks of a cached file are present, with their checksums.
//!
//! The file `checksums` has a slot of eight bytes for each chunk of 64 KiB, in order. A slot is zero, or past the end
//! of the file, while its chunk is absent. Otherwise it has two little-endian words: the chunk's CRC-32, and its
//! *seal*. The seal is the CRC-32 of the chunk followed by the file's key and the offset of the chunk's end. It shows
//! when a slot is itself damaged, or has come from another place together with its chunk.
//!
//! A slot is written after its chunk, so a kill leaves no slot without its bytes. A power cut can, since nothing is
//! synced, but then the bytes do not match the slot and are fetched again.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::file::CachedFile;
use super::layout::private_file;
use crate::store::chunks::{CHUNK, chunks_of};

const SLOT: usize = 8;

/// Each range here starts where a chunk does, and ends where a chunk or the file does.
impl CachedFile {
    pub(super) fn seal(&self, chunk: &Range<u64>, checksum: u32) -> u32 {
        let mut hasher = crc32fast::Hasher::new_with_initial(checksum);
        hasher.update(self.key.as_bytes());
        hasher.update(&chunk.end.to_le_bytes());
        hasher.finalize()
    }

    /// The checksum of each chunk of the range, or `None` if any is absent. A damaged slot is an error.
    pub(super) fn recorded_checksums(&self, range: &Range<u64>) -> io::Result<Option<Vec<u32>>> {
        let mut slots = vec![0; slots_len(range)];
        match File::open(self.record_path()).and_then(|record| record.read_exact_at(&mut slots, slots_offset(range))) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => return Ok(None),
            outcome => outcome?,
        }
        let mut checksums = Vec::new();
        for (chunk, slot) in chunks_of(range).zip(slots.as_chunks::<SLOT>().0) {
            let slot = u64::from_le_bytes(*slot);
            let checksum = slot as u32;
            if slot == self.slot(&chunk, checksum) {
                checksums.push(checksum);
            } else if slot == 0 {
                return Ok(None);
            } else {
                return Err(io::Error::other("its checksum is damaged"));
            }
        }
        Ok(Some(checksums))
    }

    pub(super) fn record_present(&self, range: &Range<u64>, checksums: &[u32]) -> io::Result<()> {
        let slots = chunks_of(range).zip(checksums).flat_map(|(chunk, &sum)| self.slot(&chunk, sum).to_le_bytes());
        self.open_for_writing(&self.record_path())?.write_all_at(&slots.collect::<Vec<_>>(), slots_offset(range))
    }

    pub(super) fn record_absent(&self, range: &Range<u64>) -> io::Result<()> {
        private_file().open(self.record_path())?.write_all_at(&vec![0; slots_len(range)], slots_offset(range))
    }

    fn slot(&self, chunk: &Range<u64>, checksum: u32) -> u64 {
        u64::from(checksum) | u64::from(self.seal(chunk, checksum)) << 32
    }

    fn record_path(&self) -> PathBuf {
        self.folder().join("checksums")
    }
}

fn slots_offset(range: &Range<u64>) -> u64 {
    range.start / CHUNK * SLOT as u64
}

fn slots_len(range: &Range<u64>) -> usize {
    (range.end - range.start).div_ceil(CHUNK) as usize * SLOT
}
