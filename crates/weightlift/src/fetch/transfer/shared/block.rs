//! A remote file's blocks, and the form in which they are stored.
//!
//! Blocks and chunks lie where the node cache's do. In a block's file each chunk is followed by its CRC-32, so one
//! request gets any part of a block with the means to check it. The checksum also covers the file's key and the chunk's
//! offset, so sound bytes in the wrong place do not match.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::OnceCell;

use super::layout::{self, About};
use crate::base::memory::{Part, Window};
use crate::fetch::cache::BLOCK;
use crate::store::Object;
use crate::store::chunks::{CHUNK, chunks_of};

const CHECKSUM_BYTES: usize = 4;
const STORED_CHUNK: usize = CHUNK as usize + CHECKSUM_BYTES;

/// One version of a remote file, as one load shares it.
pub(crate) struct SharedFile {
    /// The same as in the node cache.
    pub(super) key: String,
    pub(super) object: Arc<Object>,
    pub(super) about: About,
    /// Set once the origin has given this load a byte of it.
    pub(super) access: OnceCell<()>,
    /// Set once this load has written its description.
    pub(super) described: OnceCell<()>,
}

#[derive(Clone)]
pub(crate) struct SharedBlock {
    pub(super) file: Arc<SharedFile>,
    pub(super) index: u64,
}

/// A file's key, and a block's index.
pub(super) type BlockKey = (String, u64);

impl SharedBlock {
    pub(crate) fn at(file: &Arc<SharedFile>, offset: u64) -> Self {
        Self { file: Arc::clone(file), index: offset / BLOCK }
    }

    /// The blocks that `range` touches.
    pub(crate) fn within(file: &Arc<SharedFile>, range: Range<u64>) -> impl Iterator<Item = Self> + use<> {
        let file = Arc::clone(file);
        let end = if range.is_empty() { 0 } else { range.end.div_ceil(BLOCK) };
        (range.start / BLOCK..end).map(move |index| Self { file: Arc::clone(&file), index })
    }

    pub(super) fn key(&self) -> BlockKey {
        (self.file.key.clone(), self.index)
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.index * BLOCK..self.file.object.size.min((self.index + 1) * BLOCK)
    }

    /// The chunks of this block that `wanted` touches.
    pub(super) fn chunks_around(&self, wanted: &Range<u64>) -> Range<u64> {
        wanted.start / CHUNK * CHUNK..wanted.end.next_multiple_of(CHUNK).min(self.range().end)
    }

    /// Where whole chunks of this block lie in its file.
    pub(super) fn stored_range(&self, chunks: &Range<u64>) -> Range<u64> {
        let stored = |offset: u64| offset + offset.div_ceil(CHUNK) * CHECKSUM_BYTES as u64;
        let start = self.range().start;
        stored(chunks.start - start)..stored(chunks.end - start)
    }

    pub(super) fn stored_size(&self) -> u64 {
        self.stored_range(&self.range()).end
    }

    /// The folder that has it and its claims.
    pub(super) fn folder(&self) -> String {
        layout::group_folder(&self.file.key, self.index)
    }

    pub(super) fn path(&self) -> String {
        format!("{}/{}", self.folder(), layout::block_name(self.index))
    }

    /// Divides a window of the block's stored size into the parts that its bytes go to.
    pub(super) fn parts(&self, mut window: Window) -> Vec<Part> {
        let next_part = |chunk: Range<u64>| {
            let part = Part { offset: chunk.start, window: window.split_to((chunk.end - chunk.start) as usize) };
            drop(window.split_to(CHECKSUM_BYTES));
            part
        };
        chunks_of(&self.range()).map(next_part).collect()
    }
}

/// Whole chunks in their stored form, which match their checksums.
#[derive(Clone)]
pub(super) struct Chunks {
    /// The offset of the first in the remote file.
    start: u64,
    pub(super) stored: Bytes,
}

fn checksum(key: &str, offset: u64, chunk: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = crc32fast::Hasher::new();
    [key.as_bytes(), &offset.to_le_bytes(), chunk].into_iter().for_each(|bytes| hasher.update(bytes));
    hasher.finalize().to_le_bytes()
}

impl Chunks {
    /// Fills in the checksums of chunks that have come from the origin.
    pub(super) fn seal(key: &str, start: u64, mut buffer: impl AsRef<[u8]> + AsMut<[u8]> + Send + 'static) -> Self {
        for (offset, stored) in (start..).step_by(CHUNK as usize).zip(buffer.as_mut().chunks_mut(STORED_CHUNK)) {
            let (chunk, slot) = stored.split_at_mut(stored.len() - CHECKSUM_BYTES);
            slot.copy_from_slice(&checksum(key, offset, chunk));
        }
        Self { start, stored: Bytes::from_owner(buffer) }
    }

    /// Takes chunks that have come from the shared cache, unless one is damaged.
    pub(super) fn check(key: &str, start: u64, stored: Bytes) -> Option<Self> {
        let chunks = Self { start, stored };
        let is_sound = chunks.with_checksums().all(|(offset, chunk, found)| checksum(key, offset, chunk) == found);
        is_sound.then_some(chunks)
    }

    fn with_checksums(&self) -> impl Iterator<Item = (u64, &[u8], &[u8])> {
        (self.start..).step_by(CHUNK as usize).zip(self.stored.chunks(STORED_CHUNK)).map(|(offset, stored)| {
            let (chunk, checksum) = stored.split_at(stored.len().saturating_sub(CHECKSUM_BYTES));
            (offset, chunk, checksum)
        })
    }

    /// Each chunk, with its offset in the remote file.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.with_checksums().map(|(offset, chunk, _)| (offset, chunk))
    }
}
