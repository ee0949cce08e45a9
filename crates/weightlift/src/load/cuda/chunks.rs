//! Cuts tensors into chunks that fit the ring's buffers. It does no I/O.

use std::sync::Arc;

use crate::base::memory::SECTOR;
use crate::format::Entry;
use crate::format::layout::Layout;
use crate::load::hash_plan::HashPlan;
use crate::request::tensor::{FileTable, TensorInfo};

/// The least that is worth a read of its own through GPUDirect Storage.
pub(super) const MIN_GDS_BYTES: u64 = 1 << 20;

/// Where a chunk belongs: the index of its tensor, and its offset in that tensor's memory.
#[derive(Debug, Clone, Copy)]
pub(super) struct ChunkPlace {
    pub(super) tensor: usize,
    pub(super) offset: u64,
}

/// Returns the chunks in file order, and where each belongs. With `aligned`, the part of a large tensor that is whole
/// sectors has chunks of its own, as GPUDirect Storage needs.
///
/// A tensor that must be decoded in one piece stays whole, whatever its size. An empty one is one chunk.
pub(super) fn cut(
    tensors: &[TensorInfo],
    max_bytes: u64,
    aligned: bool,
    plan: &HashPlan,
) -> (Vec<TensorInfo>, Vec<ChunkPlace>) {
    let mut chunks = Vec::new();
    let mut places = Vec::new();
    let mut numbers = 0..;
    for file in tensors.chunk_by(|a, b| Arc::ptr_eq(a.object(), b.object())) {
        let mut found = Vec::new();
        for (info, tensor) in file.iter().zip(&mut numbers) {
            let mut offset = 0;
            // A hash that nobody checks need not keep a tensor in one piece.
            let whole = if plan.checks_tensor(info) { info.entry().clone() } else { info.entry().unsealed() };
            for entry in cut_entry(&whole, max_bytes, aligned) {
                let place = ChunkPlace { tensor, offset };
                offset += entry.nbytes;
                found.push((entry, place));
            }
        }
        // Sorting puts the chunks of tied tensors side by side, so that their shared bytes are read once.
        found.sort_by_key(|(entry, _)| entry.range.start);
        places.extend(found.iter().map(|(_, place)| *place));
        let name = file[0].file().into();
        let object = Arc::clone(file[0].object());
        let entries = found.into_iter().map(|(entry, _)| entry).collect();
        chunks.extend(TensorInfo::all_in(&Arc::new(FileTable { name, object, entries })));
    }
    (chunks, places)
}

fn cut_entry(entry: &Entry, max_bytes: u64, aligned: bool) -> Vec<Entry> {
    let sector = SECTOR as u64;
    let stored = entry.range.end - entry.range.start;
    if entry.has_hash() || entry.range.is_empty() {
        return vec![entry.clone()];
    }
    if entry.strides().is_some() {
        // Rows that interleave in the file, as a transposed tensor's do, would each need all of it.
        let is_in_order = Layout::of(entry, 0).ascending_run().is_some();
        return if is_in_order { entry.split_rows(max_bytes) } else { vec![entry.clone()] };
    }
    // The bytes before its first whole sector, and after its last.
    let head = entry.range.start.wrapping_neg() % sector;
    let tail = entry.range.end % sector;
    let mut ends = Vec::new();
    if aligned && !entry.needs_recoding() && stored >= MIN_GDS_BYTES + head + tail {
        ends.extend((head..stored - tail).step_by(max_bytes as usize).chain([stored - tail]));
    } else {
        let count = entry.nbytes.max(stored).div_ceil(max_bytes);
        let before = entry.stored_dtype().element_size();
        let after = entry.dtype.element_size();
        let step = stored.div_ceil(count).next_multiple_of(sector).min(max_bytes / after.max(before) * before);
        ends.extend((0..stored).step_by(step as usize));
    }
    let ends: Vec<_> = [0].into_iter().chain(ends).chain([stored]).collect();
    ends.windows(2).filter(|pair| pair[0] < pair[1]).map(|pair| entry.byte_range(pair[0]..pair[1])).collect()
}
