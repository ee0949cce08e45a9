//! Whether a range of a file is in the page cache, judged from a few of its pages.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;

/// Whether most of `range` is in the page cache, or `None` if the system cannot tell. `size` is the file's.
#[cfg(target_os = "linux")]
pub(crate) fn is_cached(file: &File, size: u64, range: Range<u64>) -> Option<bool> {
    const SAMPLES: u64 = 8;
    // The samples are random, since a probe with `RWF_NOWAIT` can itself bring a page in and mislead the next load.
    let step = (range.end - range.start).div_ceil(SAMPLES).max(1);
    let samples = range.clone().step_by(step as usize).map(|at| fastrand::u64(at..range.end.min(at + step)));
    let samples: Vec<_> = samples.collect();
    let cached = by_mincore(file, size, &samples).or_else(|| by_reading(file, &samples))?;
    // Reading the rest through the cache is slow enough that most of the range has to be there.
    Some(4 * cached >= 3 * samples.len())
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_cached(_: &File, _: u64, _: Range<u64>) -> Option<bool> {
    None
}

/// Counts the cached samples with `mincore`, or returns `None` if that fails or cannot be trusted.
///
/// `mincore` works through overlayfs, which containers run on. The mapping is never touched, so it cannot hang on a
/// mount.
#[cfg(target_os = "linux")]
fn by_mincore(file: &File, size: u64, samples: &[u64]) -> Option<usize> {
    use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

    let page = rustix::param::page_size();
    let beyond = usize::try_from(size).ok()?.next_multiple_of(page) + (4 << 20);
    let len = beyond + page;
    // SAFETY: the system chooses the address, and the mapping allows no access.
    let start = unsafe { mmap(std::ptr::null_mut(), len, ProtFlags::empty(), MapFlags::SHARED, file, 0) }.ok()?;
    let resident = |offset: usize| {
        let mut flag = 0;
        // SAFETY: one page inside the mapping is asked about, and `flag` has room for its answer.
        unsafe { libc::mincore(start.byte_add(offset / page * page), page, &raw mut flag) == 0 && flag & 1 == 1 }
    };
    // To a user who neither owns the file nor may write it, Linux calls every page resident, even past the end.
    let cached = (!resident(beyond)).then(|| samples.iter().filter(|&&offset| resident(offset as usize)).count());
    // SAFETY: this is the mapping made above, and nothing refers to it any more.
    let _ = unsafe { munmap(start, len) };
    cached
}

/// Counts the cached samples up to the first miss, with non-blocking reads. Returns `None` if those fail.
#[cfg(target_os = "linux")]
fn by_reading(file: &File, samples: &[u64]) -> Option<usize> {
    use rustix::io::{Errno, ReadWriteFlags, preadv2};

    let mut cached = 0;
    let blocks = blocks_read();
    for &offset in samples {
        match preadv2(file, &mut [std::io::IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT) {
            // A miss starts read-ahead, which a fast disk can finish before the call returns.
            Ok(_) if blocks_read() == blocks => cached += 1,
            // Asking further would cost I/O, and see the pages that the miss brought in.
            Ok(_) | Err(Errno::AGAIN) => break,
            Err(_) => return None,
        }
    }
    Some(cached)
}

/// How many blocks this thread has read from disks.
#[cfg(target_os = "linux")]
fn blocks_read() -> libc::c_long {
    // SAFETY: `rusage` holds only integers, and the call writes nothing else.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_inblock
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn both_probes_tell_cached_files_from_evicted_ones() {
        // Beside the test's own program, since a temporary folder may live in memory.
        let mut file = tempfile::tempfile_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        file.write_all(&vec![1; 4 << 20]).unwrap();
        file.sync_all().unwrap();
        let samples = [0, 1 << 20, 3 << 20];
        assert_eq!(is_cached(&file, 4 << 20, 0..4 << 20), Some(true));
        assert!(matches!(by_reading(&file, &samples), Some(3) | None));
        let evict = || rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        evict();
        assert_eq!(is_cached(&file, 4 << 20, 0..4 << 20), Some(false));
        // The disk answers within the call only now and then.
        for _ in 0..300 {
            // A page that is still being read cannot be evicted.
            file.read_exact_at(&mut [0], samples[0]).unwrap();
            evict();
            assert!(matches!(by_reading(&file, &samples), Some(0) | None));
        }
    }
}
