//! Detects that a file has changed by comparing its bytes, for a server that gives neither an ETag nor a date.
//!
//! One reply holds one version. So tensors are first read in one reply from the file's start, which records a CRC for
//! each block. Those blocks may then be read again by range. Bytes that an earlier reply gave must match its CRCs.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use crc32fast::Hasher;

use crate::base::memory::lock;
use crate::store::Object;

/// The unit that has a CRC of its own. It is unrelated to the cache's blocks.
const BLOCK: u64 = 64 << 10;
/// How many bytes are compared before any of them is used. It is a whole number of blocks, and covers a header's first
/// read.
pub(super) const COMPARE_BYTES: u64 = 16 * BLOCK;

/// The CRCs of the bytes that have been received for one file since it was looked up.
#[derive(Default)]
struct FileChecksums {
    /// The object that the CRCs belong to. A new lookup of the same path starts a new record.
    object: Weak<Object>,
    /// The CRC of each block from the file's start. All are of one version, since only a reply that has matched the
    /// earlier ones adds to them.
    blocks: Vec<u32>,
    /// The CRC of each range that was read on its own, as headers are.
    ranges: Vec<(Range<u64>, u32)>,
}

/// The CRCs of earlier replies, by the file's path.
#[derive(Default)]
pub(super) struct ReplyHistory(Mutex<HashMap<String, Arc<Mutex<FileChecksums>>>>);

/// Compares one reply with the earlier ones, and records its CRCs for later ones.
pub(super) struct Comparison {
    checksums: Arc<Mutex<FileChecksums>>,
    /// Whether the reply is checked and recorded in blocks, rather than recorded as ranges.
    by_blocks: bool,
    /// The recorded ranges that this reply has not passed yet. Each has its recorded CRC, and a hasher of this reply's
    /// bytes for it.
    earlier: Vec<(Range<u64>, u32, Hasher)>,
}

impl ReplyHistory {
    /// The record for `object`. It replaces any record of another object at the same path.
    fn checksums(&self, object: &Arc<Object>) -> Arc<Mutex<FileChecksums>> {
        let mut files = lock(&self.0);
        let checksums = files.entry(object.path.clone()).or_default();
        if !lock(checksums).object.ptr_eq(&Arc::downgrade(object)) {
            *checksums =
                Arc::new(Mutex::new(FileChecksums { object: Arc::downgrade(object), ..FileChecksums::default() }));
        }
        Arc::clone(checksums)
    }

    /// The range to request in order to read the start of `range` and verify it.
    ///
    /// That is the blocks of `range` as far as they have a CRC, or the whole file if its first block has none.
    pub(super) fn verifiable_range(&self, object: &Arc<Object>, range: &Range<u64>) -> Range<u64> {
        let known = lock(&self.checksums(object)).blocks.len() as u64 * BLOCK;
        if range.start >= known {
            return 0..object.size;
        }
        range.start / BLOCK * BLOCK..range.end.min(known).next_multiple_of(BLOCK).min(object.size)
    }

    /// Starts the comparison of a reply that begins at `start`. With `by_blocks`, the reply must hold a range that
    /// `verifiable_range` returned.
    pub(super) fn compare(&self, object: &Arc<Object>, start: u64, by_blocks: bool) -> Comparison {
        let checksums = self.checksums(object);
        let ranges = lock(&checksums).ranges.clone();
        let earlier = ranges.into_iter().filter(|(range, _)| range.start >= start);
        Comparison { checksums, by_blocks, earlier: earlier.map(|(range, crc)| (range, crc, Hasher::new())).collect() }
    }
}

impl Comparison {
    /// Compares and records the reply's next [`COMPARE_BYTES`], or its last bytes. Returns false if they show that the
    /// file has changed.
    pub(super) fn agrees(&mut self, start: u64, bytes: &[u8]) -> bool {
        let end = start + bytes.len() as u64;
        let mut agrees = true;
        self.earlier.retain_mut(|(range, recorded, hasher)| {
            if range.start < end {
                let from = range.start.saturating_sub(start) as usize;
                let to = (range.end.min(end) - start) as usize;
                hasher.update(&bytes[from..to]);
            }
            agrees &= range.end > end || hasher.clone().finalize() == *recorded;
            range.end > end
        });
        let mut checksums = lock(&self.checksums);
        if !self.by_blocks {
            checksums.ranges.extend(agrees.then(|| (start..end, crc32fast::hash(bytes))));
            return agrees;
        }
        let crcs = bytes.chunks(BLOCK as usize).map(crc32fast::hash);
        agrees
            && crcs.zip((start / BLOCK) as usize..).all(|(crc, at)| {
                if at == checksums.blocks.len() {
                    checksums.blocks.push(crc);
                }
                checksums.blocks.get(at) == Some(&crc)
            })
    }
}
