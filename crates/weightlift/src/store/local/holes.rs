//! Finds the parts of a file that were never written, as a download that stopped leaves them.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};

/// Shorter holes are more likely zeros that a file system chose not to store.
const MIN_HOLE: u64 = 2 << 20;
const SCAN_BYTES: u64 = 4096;

/// The first hole of [`MIN_HOLE`] bytes or more that has one of the ascending `boundaries` inside it, or ends the file.
pub(super) fn across(file: &File, size: u64, boundaries: impl Iterator<Item = u64> + Clone) -> Option<Range<u64>> {
    if size < MIN_HOLE {
        return None;
    }
    // Zeros that were written and have not reached the disk yet look like a hole. Waiting for the disk can take
    // long, so it is done only to confirm a find.
    first_across(file, size, boundaries.clone(), Writeback::Skip)?;
    first_across(file, size, boundaries, Writeback::Wait)
}

/// Whether to have the file's dirty pages written to the disk before asking which parts of it are unwritten.
#[derive(Clone, Copy, PartialEq)]
enum Writeback {
    Skip,
    Wait,
}

fn first_across(
    file: &File,
    size: u64,
    boundaries: impl Iterator<Item = u64>,
    writeback: Writeback,
) -> Option<Range<u64>> {
    let mut holes = [preallocated(file, writeback), sparse(file, size)].concat();
    holes.sort_unstable_by_key(|range| range.start);
    holes.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    let mut boundaries = boundaries.peekable();
    for range in holes.into_iter().map(|range| range.start..range.end.min(size)) {
        let mut scanned_to = 0;
        while let Some(boundary) = boundaries.next_if(|&boundary| boundary < range.end) {
            if boundary > range.start.max(scanned_to) && range.end - range.start >= MIN_HOLE {
                let zeros = zeros_around(file, boundary, &range);
                if zeros.start < boundary && boundary < zeros.end && zeros.end - zeros.start >= MIN_HOLE {
                    return Some(range);
                }
                scanned_to = zeros.end;
            }
        }
        let tail = size - MIN_HOLE..size;
        if range.start <= tail.start && range.end == size && zeros_around(file, tail.start, &tail) == tail {
            return Some(range);
        }
    }
    None
}

/// The run of zeros around `at`, looking as far as [`MIN_HOLE`] each way.
///
/// It reads the file, so bytes that are only in the page cache so far count as written.
fn zeros_around(file: &File, at: u64, within: &Range<u64>) -> Range<u64> {
    let is_zero = |range: Range<u64>| {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start).is_ok() && bytes.iter().all(|&byte| byte == 0)
    };
    let first = within.start.max(at.saturating_sub(MIN_HOLE));
    let last = within.end.min(at + MIN_HOLE);
    let mut zeros = at..at;
    while zeros.end < last && is_zero(zeros.end..last.min(zeros.end + SCAN_BYTES)) {
        zeros.end = last.min(zeros.end + SCAN_BYTES);
    }
    while zeros.end > at
        && zeros.start > first
        && is_zero(first.max(zeros.start.saturating_sub(SCAN_BYTES))..zeros.start)
    {
        zeros.start = first.max(zeros.start.saturating_sub(SCAN_BYTES));
    }
    zeros
}

/// The ranges for which no disk space is allocated. A file system that cannot tell reports none.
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

/// The ranges that are allocated on the disk but unwritten. `SEEK_HOLE` takes those for data once they have been read.
#[cfg(target_os = "linux")]
fn preallocated(file: &File, writeback: Writeback) -> Vec<Range<u64>> {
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
    struct Fiemap {
        start: u64,
        length: u64,
        flags: u32,
        mapped: u32,
        capacity: u32,
        reserved: u32,
        extents: [FiemapExtent; 32],
    }
    const FS_IOC_FIEMAP: rustix::ioctl::Opcode = opcode::read_write::<[u64; 4]>(b'f', 11);
    const FIEMAP_FLAG_SYNC: u32 = 0x1;
    const UNWRITTEN: u32 = 0x800;

    let flags = if writeback == Writeback::Wait { FIEMAP_FLAG_SYNC } else { 0 };
    let mut found = Vec::new();
    let mut at = 0;
    loop {
        let mut map = Fiemap { start: at, length: u64::MAX - at, flags, capacity: 32, ..Fiemap::default() };
        // SAFETY: the layout is the kernel's, and there is room for as many extents as `capacity` says.
        let succeeded = unsafe { ioctl(file, Updater::<FS_IOC_FIEMAP, _>::new(&mut map)) }.is_ok();
        let count = if succeeded { map.mapped.min(32) as usize } else { 0 };
        let extents = &map.extents[..count];
        let range = |extent: &FiemapExtent| extent.logical..extent.logical.saturating_add(extent.length);
        found.extend(extents.iter().filter(|extent| extent.flags & UNWRITTEN != 0).map(range));
        match extents.last().map(range) {
            Some(last) if extents.len() == 32 && last.end > at => at = last.end,
            _ => return found,
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn preallocated(_: &File, _: Writeback) -> Vec<Range<u64>> {
    Vec::new()
}
