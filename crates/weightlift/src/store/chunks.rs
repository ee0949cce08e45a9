//! Checksums a range of a file in chunks of a fixed size.

use std::ops::Range;

/// The unit that has a checksum of its own. Chunks start at multiples of this, and a file's last one may be shorter.
pub(crate) const CHUNK: u64 = 64 << 10;

/// Computes the CRC-32 of each chunk of a range, from bytes that arrive in order.
pub(crate) struct ChunkHasher {
    /// The part of the range that has not been hashed yet.
    remaining: Range<u64>,
    current: crc32fast::Hasher,
    finished: Vec<u32>,
}

impl ChunkHasher {
    /// `range` must start where a chunk does, and end where a chunk or the file does.
    pub(crate) fn new(range: Range<u64>) -> Self {
        Self { remaining: range, current: crc32fast::Hasher::new(), finished: Vec::new() }
    }

    /// The offset of the next byte to hash.
    pub(crate) fn position(&self) -> u64 {
        self.remaining.start
    }

    /// Hashes `bytes`, which start at `offset` in the file. `offset` must not be past [`Self::position`].
    ///
    /// Bytes that were hashed already, and bytes past the end of the range, are ignored.
    pub(crate) fn update(&mut self, offset: u64, bytes: &[u8]) {
        let end = self.remaining.end.min(offset + bytes.len() as u64);
        while self.remaining.start < end {
            let start = self.remaining.start;
            let chunk_end = self.remaining.end.min((start / CHUNK + 1) * CHUNK);
            self.remaining.start = chunk_end.min(end);
            self.current.update(&bytes[(start - offset) as usize..(self.remaining.start - offset) as usize]);
            if self.remaining.start == chunk_end {
                self.finished.push(std::mem::take(&mut self.current).finalize());
            }
        }
    }

    /// The checksum of each chunk that has been hashed to its end.
    pub(crate) fn checksums(&self) -> &[u32] {
        &self.finished
    }
}

/// Splits `range`, which must start at a chunk boundary, into chunks.
pub(crate) fn chunks_of(range: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
    let end = range.end;
    range.clone().step_by(CHUNK as usize).map(move |start| start..end.min(start + CHUNK))
}

/// The CRC-32 of a whole range, from the checksums of its chunks.
pub(crate) fn combined_checksum(range: &Range<u64>, checksums: &[u32]) -> u32 {
    let mut whole = crc32fast::Hasher::new();
    for (chunk, &checksum) in chunks_of(range).zip(checksums) {
        whole.combine(&crc32fast::Hasher::new_with_initial_len(checksum, chunk.end - chunk.start));
    }
    whole.finalize()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_writes_of_any_length_give_each_chunks_checksum() {
        let mut random = fastrand::Rng::with_seed(3);
        let file: Vec<u8> = (0..4 * CHUNK + 77).map(|_| random.u8(..)).collect();
        for range in [0..file.len() as u64, CHUNK..3 * CHUNK] {
            let mut hasher = ChunkHasher::new(range.clone());
            while hasher.position() < range.end {
                let start = hasher.position().saturating_sub(random.u64(..100)) as usize;
                hasher.update(start as u64, &file[start..file.len().min(start + random.usize(..100_000))]);
            }
            let bytes = &file[range.start as usize..range.end as usize];
            let expected: Vec<_> = bytes.chunks(CHUNK as usize).map(crc32fast::hash).collect();
            assert_eq!(hasher.checksums(), expected);
            assert_eq!(combined_checksum(&range, &expected), crc32fast::hash(bytes));
        }
    }
}
