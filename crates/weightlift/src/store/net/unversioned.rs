//! Tells the versions of a file apart by its bytes, for a server that gives neither an ETag nor a date.
//!
//! One reply holds one version. So tensors are first read in one reply from the file's start, which leaves a CRC for
//! each block. Those blocks may then be read again by range. Whatever an earlier reply gave must come again unchanged.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use crc32fast::Hasher;

use crate::base::memory::lock;
use crate::store::Object;

const BLOCK: u64 = 64 << 10;
/// The bytes that are compared before any of them is used: whole blocks, and enough for a header's first read.
pub(super) const PIECE: u64 = 16 * BLOCK;

/// What the replies for one file have given since it was looked up.
#[derive(Default)]
struct Given {
    of: Weak<Object>,
    /// The CRC of each block from the start, all of one version: only a reply that agreed with the others adds one.
    blocks: Vec<u32>,
    /// The CRC of each range that was read on its own, as headers are.
    ranges: Vec<(Range<u64>, u32)>,
}

/// By path.
#[derive(Default)]
pub(super) struct History(Mutex<HashMap<String, Arc<Mutex<Given>>>>);

/// Compares one reply with the earlier ones, and records it for the later.
pub(super) struct Comparison {
    given: Arc<Mutex<Given>>,
    by_blocks: bool,
    /// The ranges that this reply has not passed yet, each with its CRC then, and its CRC so far now.
    earlier: Vec<(Range<u64>, u32, Hasher)>,
}

impl History {
    fn given(&self, object: &Arc<Object>) -> Arc<Mutex<Given>> {
        let mut files = lock(&self.0);
        let given = files.entry(object.path.clone()).or_default();
        if !lock(given).of.ptr_eq(&Arc::downgrade(object)) {
            *given = Arc::new(Mutex::new(Given { of: Arc::downgrade(object), ..Given::default() }));
        }
        Arc::clone(given)
    }

    /// What to ask for to get the start of `range`: its blocks as far as they have a CRC, or else the whole file.
    pub(super) fn provable(&self, object: &Arc<Object>, range: &Range<u64>) -> Range<u64> {
        let known = lock(&self.given(object)).blocks.len() as u64 * BLOCK;
        if range.start >= known {
            return 0..object.size;
        }
        range.start / BLOCK * BLOCK..range.end.min(known).next_multiple_of(BLOCK).min(object.size)
    }

    /// For a reply that begins at `start`. With `by_blocks`, it holds a range that `provable` gave.
    pub(super) fn compare(&self, object: &Arc<Object>, start: u64, by_blocks: bool) -> Comparison {
        let given = self.given(object);
        let ranges = lock(&given).ranges.clone();
        let earlier = ranges.into_iter().filter(|(range, _)| range.start >= start);
        Comparison { given, by_blocks, earlier: earlier.map(|(range, crc)| (range, crc, Hasher::new())).collect() }
    }
}

impl Comparison {
    /// Takes the reply's next [`PIECE`], or its last bytes. Returns false if they show that the file has changed.
    pub(super) fn agrees(&mut self, start: u64, bytes: &[u8]) -> bool {
        let end = start + bytes.len() as u64;
        let mut agrees = true;
        self.earlier.retain_mut(|(range, then, now)| {
            if range.start < end {
                now.update(&bytes[range.start.saturating_sub(start) as usize..(range.end.min(end) - start) as usize]);
            }
            agrees &= range.end > end || now.clone().finalize() == *then;
            range.end > end
        });
        let mut given = lock(&self.given);
        if !self.by_blocks {
            given.ranges.extend(agrees.then(|| (start..end, crc32fast::hash(bytes))));
            return agrees;
        }
        let crcs = bytes.chunks(BLOCK as usize).map(crc32fast::hash);
        agrees
            && crcs.zip((start / BLOCK) as usize..).all(|(crc, at)| {
                if at == given.blocks.len() {
                    given.blocks.push(crc);
                }
                given.blocks.get(at) == Some(&crc)
            })
    }
}
