//! Finds the parts of a file that were never written, as a download that stopped leaves them.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};

/// Shorter holes are more likely zeros that a file system chose not to store.
const LEAST: u64 = 2 << 20;
const STEP: u64 = 4096;

/// The first hole of [`LEAST`] bytes or more that has one of the ascending `boundaries` inside it, or ends the file.
pub(super) fn across(file: &File, size: u64, boundaries: impl Iterator<Item = u64>) -> Option<Range<u64>> {
    if size < LEAST {
        return None;
    }
    let mut blank = [sparse(file, size), preallocated(file)].concat();
    blank.sort_unstable_by_key(|range| range.start);
    blank.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    let mut boundaries = boundaries.peekable();
    for range in blank.into_iter().map(|range| range.start..range.end.min(size)) {
        let mut seen_to = 0;
        while let Some(boundary) = boundaries.next_if(|&boundary| boundary < range.end) {
            if boundary > range.start.max(seen_to) && range.end - range.start >= LEAST {
                let zeros = zeros_around(file, boundary, &range);
                if zeros.start < boundary && boundary < zeros.end && zeros.end - zeros.start >= LEAST {
                    return Some(range);
                }
                seen_to = zeros.end;
            }
        }
        let tail = size - LEAST..size;
        if range.start <= tail.start && range.end == size && zeros_around(file, tail.start, &tail) == tail {
            return Some(range);
        }
    }
    None
}

/// The run of zeros around `at`, as far as [`LEAST`] each way. Bytes that have not reached the disk yet count as written.
fn zeros_around(file: &File, at: u64, within: &Range<u64>) -> Range<u64> {
    let is_zero = |range: Range<u64>| {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start).is_ok() && bytes.iter().all(|&byte| byte == 0)
    };
    let first = within.start.max(at.saturating_sub(LEAST));
    let last = within.end.min(at + LEAST);
    let mut zeros = at..at;
    while zeros.end < last && is_zero(zeros.end..last.min(zeros.end + STEP)) {
        zeros.end = last.min(zeros.end + STEP);
    }
    while zeros.end > at && zeros.start > first && is_zero(first.max(zeros.start.saturating_sub(STEP))..zeros.start) {
        zeros.start = first.max(zeros.start.saturating_sub(STEP));
    }
    zeros
}

/// The ranges that have no room on the disk. A file system that cannot tell reports none.
fn sparse(file: &File, size: u64) -> Vec<Range<u64>> {
    let mut holes = Vec::new();
    let mut at = 0;
    while let Ok(start) = seek(file, SeekFrom::Hole(at))
        && (at..size).contains(&start)
    {
        at = seek(file, SeekFrom::Data(start)).unwrap_or(size).max(start + 1);
        holes.push(start..at);
    }
    holes
}

/// The ranges that have room on the disk but no data there. Seeking takes those for data once they have been read.
#[cfg(target_os = "linux")]
fn preallocated(file: &File) -> Vec<Range<u64>> {
    use rustix::ioctl::{Updater, ioctl, opcode};

    // `struct fiemap_extent` and `struct fiemap`, from linux/fiemap.h.
    #[repr(C)]
    #[derive(Clone, Copy, Default)]
    struct FiemapExtent {
        logical: u64,
        physical: u64,
        length: u64,
        reserved64: [u64; 2],
        flags: u32,
        reserved: [u32; 3],
    }
    #[repr(C)]
    #[derive(Default)]
    struct Map {
        start: u64,
        length: u64,
        flags: u32,
        mapped: u32,
        capacity: u32,
        reserved: u32,
        extents: [FiemapExtent; 32],
    }
    const FS_IOC_FIEMAP: rustix::ioctl::Opcode = opcode::read_write::<[u64; 4]>(b'f', 11);
    const UNWRITTEN: u32 = 0x800;

    let mut found = Vec::new();
    let mut at = 0;
    loop {
        let mut map = Map { start: at, length: u64::MAX - at, capacity: 32, ..Map::default() };
        // SAFETY: the layout is the kernel's, and there is room for as many extents as `capacity` says.
        let answered = unsafe { ioctl(file, Updater::<FS_IOC_FIEMAP, _>::new(&mut map)) }.is_ok();
        let extents = &map.extents[..if answered { map.mapped.min(32) as usize } else { 0 }];
        let range = |extent: &FiemapExtent| extent.logical..extent.logical.saturating_add(extent.length);
        found.extend(extents.iter().filter(|extent| extent.flags & UNWRITTEN != 0).map(range));
        match extents.last().map(range) {
            Some(last) if extents.len() == 32 && last.end > at => at = last.end,
            _ => return found,
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn preallocated(_: &File) -> Vec<Range<u64>> {
    Vec::new()
}
