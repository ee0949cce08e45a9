//! A file that grows by chunks, with a journal of their checksums that says how much of it a later run may trust.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use super::digest::FileDigest;

/// How many bytes are appended at a time. The journal has one CRC-32 for each such chunk.
pub(super) const CHUNK: u64 = 8 << 20;

/// A file that is being written, and its journal of checksums.
pub(super) struct PartialFile {
    data: File,
    journal: File,
    /// How many bytes the file holds so far.
    pub(super) len: u64,
}

impl PartialFile {
    /// Opens or creates the file, whose final length is `size`, and feeds `digest` the bytes that it keeps.
    ///
    /// With `resume`, it keeps the leading chunks that match the journal. Otherwise it empties the file.
    pub(super) fn open(path: &Path, size: u64, resume: bool, digest: &mut FileDigest) -> io::Result<Self> {
        let open = |path: &Path| {
            File::options().read(true).append(true).create(true).custom_flags(libc::O_NOFOLLOW).open(path)
        };
        let data = open(path)?;
        let journal = open(&path.with_extension("crc"))?;
        let mut sums = Vec::new();
        (&journal).take(if resume { 4 * size.div_ceil(CHUNK) } else { 0 }).read_to_end(&mut sums)?;
        let mut len = 0;
        let mut chunk = Vec::new();
        for sum in sums.as_chunks().0 {
            chunk.resize(CHUNK.min(size - len) as usize, 0);
            if data.read_exact_at(&mut chunk, len).is_err() || crc32fast::hash(&chunk) != u32::from_le_bytes(*sum) {
                break;
            }
            digest.update(&chunk);
            len += chunk.len() as u64;
        }
        data.set_len(len)?;
        journal.set_len(4 * len.div_ceil(CHUNK))?;
        Ok(Self { data, journal, len })
    }

    pub(super) fn append(&mut self, chunk: &[u8]) -> io::Result<()> {
        self.data.write_all(chunk)?;
        self.journal.write_all(&crc32fast::hash(chunk).to_le_bytes())?;
        // This starts writing the chunk out, so that `finish` has little to wait for. Dirty pages stay cached.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(
            &self.data,
            self.len,
            (chunk.len() as u64).try_into().ok(),
            rustix::fs::Advice::DontNeed,
        );
        self.len += chunk.len() as u64;
        Ok(())
    }

    /// Syncs the data to the disk. Without this, a power cut could leave a file that is in place but empty.
    pub(super) fn finish(self) -> io::Result<()> {
        self.data.sync_data()
    }
}
