//! Scattered reads of a file, through the page cache or around it.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::path::Path;

use crate::base::memory::{Part, SECTOR, Scratch, forks};

const DIRECT_ALIGN: u64 = SECTOR as u64;
/// Copying a longer gap out of the page cache costs more than another system call.
const MAX_GAP: u64 = 12 << 10;
/// The size of the buffer that takes all the gaps of one system call.
const GAP_BUFFER_BYTES: usize = 128 << 10;

thread_local! {
    /// The bounce buffer, for bytes that cannot be read straight into their destination. It is freed when its idle
    /// thread ends.
    static BOUNCE: RefCell<Scratch> = RefCell::default();
}

/// Opens a file with `O_DIRECT`, or returns `None` where that fails or is not supported.
pub(crate) fn open_direct(path: &Path) -> Option<File> {
    #[cfg(target_os = "linux")]
    return std::os::unix::fs::OpenOptionsExt::custom_flags(File::options().read(true), libc::O_DIRECT).open(path).ok();
    #[cfg(not(target_os = "linux"))]
    None.filter(|_| path.exists())
}

/// Reads the parts through the page cache.
pub(super) fn buffered(file: &File, parts: &mut [Part]) -> io::Result<()> {
    scatter(file, parts, 1)
}

/// As [`buffered`], for bytes that are in the page cache, where each byte and each call costs only processor time.
///
/// Long gaps are skipped. Short ones are read into a buffer that is small enough to stay in the processor's cache.
pub(super) fn cached(file: &File, parts: &mut [Part]) -> io::Result<()> {
    BOUNCE.with_borrow_mut(|scratch| {
        let mut parts = parts.iter_mut().peekable();
        while let Some(first) = parts.next() {
            let start = first.offset;
            let mut end = first.end();
            let mut unused = scratch.get(GAP_BUFFER_BYTES)?;
            let mut slices = vec![IoSliceMut::new(first.window.as_mut())];
            while let Some(part) = parts.next_if(|part| part.offset - end <= MAX_GAP.min(unused.len() as u64)) {
                let gap = unused.split_off_mut(..(part.offset - end) as usize).unwrap_or_default();
                end = part.end();
                slices.extend([IoSliceMut::new(gap), IoSliceMut::new(part.window.as_mut())]);
            }
            read_until(file, &mut slices, start, end)?;
        }
        Ok(())
    })
}

/// Reads the parts from a file that is open for direct I/O. The read is repeated if the process forked during it.
pub(crate) fn direct(file: &File, parts: &mut [Part]) -> io::Result<()> {
    // Before Linux 6.5, a fork during a direct read could send the bytes to the child's copy of a page.
    loop {
        let watch = forks::ForkWatch::start();
        scatter(file, parts, DIRECT_ALIGN)?;
        if !watch.saw_fork() {
            return Ok(());
        }
    }
}

/// Reads all the parts with one vectored read whose offsets, lengths and addresses are multiples of `align`.
///
/// Whole aligned units are read in place if their address equals their file offset modulo `align`. Edges, gaps and the
/// rest go through the bounce buffer.
fn scatter(file: &File, parts: &mut [Part], align: u64) -> io::Result<()> {
    let (Some(first), Some(last)) = (parts.first(), parts.last()) else { return Ok(()) };
    let start = first.offset / align * align;
    let needed = last.end();
    let end = needed.next_multiple_of(align);

    let mut in_place = Vec::new();
    let mut bounced = Vec::new();
    let mut in_place_bytes = 0;
    for part in parts {
        let offset = part.offset;
        let part_end = part.end();
        let bytes = part.window.as_mut();
        let mirrors = (bytes.as_ptr() as u64).wrapping_sub(offset).is_multiple_of(align);
        let from = offset.next_multiple_of(align);
        let to = part_end / align * align;
        let (from, to) = if mirrors && from < to { (from, to) } else { (part_end, part_end) };
        let (head, rest) = bytes.split_at_mut((from - offset) as usize);
        let (middle, tail) = rest.split_at_mut((to - from) as usize);
        bounced.push((offset - start - in_place_bytes, head));
        in_place_bytes += to - from;
        bounced.push((to - start - in_place_bytes, tail));
        in_place.extend((from < to).then_some((from, middle)));
    }

    BOUNCE.with_borrow_mut(|scratch| {
        let bounce = scratch.get((end - start - in_place_bytes) as usize)?;
        let mut slices = Vec::with_capacity(2 * in_place.len() + 1);
        let mut rest = &mut *bounce;
        let mut at = start;
        for (from, middle) in in_place {
            let before = rest.split_off_mut(..(from - at) as usize).unwrap_or_default();
            at = from + middle.len() as u64;
            slices.extend([before, middle]);
        }
        slices.push(rest);
        let mut slices: Vec<_> = slices.into_iter().filter(|slice| !slice.is_empty()).map(IoSliceMut::new).collect();
        read_until(file, &mut slices, start, needed)?;
        for (at, bytes) in bounced {
            bytes.copy_from_slice(&bounce[at as usize..][..bytes.len()]);
        }
        Ok(())
    })
}

/// Reads into `slices` from `offset` until it reaches at least the file offset `needed`.
fn read_until(file: &File, mut slices: &mut [IoSliceMut<'_>], mut offset: u64, needed: u64) -> io::Result<()> {
    while offset < needed {
        match rustix::io::retry_on_intr(|| rustix::io::preadv(file, slices, offset))? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => {
                IoSliceMut::advance_slices(&mut slices, read);
                offset += read as u64;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::base::memory::{Arena, Loan, Request};

    #[test]
    fn any_mix_of_gaps_and_alignments_gets_the_files_bytes() {
        let mut random = fastrand::Rng::with_seed(7);
        let content: Vec<u8> = (0..300_001).map(|_| random.u8(..)).collect();
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(&content).unwrap();
        let direct = open_direct(file.path());
        for round in 0..300 {
            let (mut loans, mut parts) = (Vec::new(), Vec::new());
            let mut offset = random.usize(..content.len());
            while offset < content.len() {
                let len = random.usize(1..30_000).min(content.len() - offset);
                let request = Request { len, file_offset: random.bool().then_some(offset as u64) };
                let (loan, window) = Loan::new(Arena::new(0).allocate(&[request], 0).unwrap().remove(0));
                loans.push((offset, loan));
                parts.push(Part { offset: offset as u64, window });
                offset += len + random.choice([0, 0, 5, 9000, 20_000]).unwrap();
            }
            match round % 3 {
                0 => scatter(direct.as_ref().unwrap_or(file.as_file()), &mut parts, DIRECT_ALIGN).unwrap(),
                1 => cached(file.as_file(), &mut parts).unwrap(),
                _ => buffered(file.as_file(), &mut parts).unwrap(),
            }
            drop(parts);
            for (offset, loan) in loans {
                assert!(content[offset..].starts_with(loan.reclaim().unwrap().as_ref()), "round {round}");
            }
        }
    }
}
