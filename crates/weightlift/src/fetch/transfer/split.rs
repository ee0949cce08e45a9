//! Groups the wanted parts of a file into requests: merged when near, split when large. It does no I/O.

use crate::base::memory::{Part, SECTOR};

/// Reading through a gap up to this long costs less than another request.
const GAP: u64 = 256 << 10;

/// Cuts parts, which are in file order, into reads of about `size` bytes.
///
/// Reads are of equal length, so that a short last one does not look like a fast connection, and are cut at sectors.
pub(super) fn split(parts: Vec<Part>, size: u64) -> Vec<Vec<Part>> {
    let mut runs: Vec<Vec<Part>> = Vec::new();
    for part in parts.into_iter().filter(|part| part.window.len() > 0) {
        match runs.last_mut().filter(|run| run.last().is_some_and(|last| part.offset - last.end() <= GAP)) {
            Some(run) => run.push(part),
            None => runs.push(vec![part]),
        }
    }
    runs.into_iter().flat_map(|run| split_run(run, size)).collect()
}

/// Divides a run of nearby parts into equal reads of about `size` bytes.
fn split_run(run: Vec<Part>, size: u64) -> Vec<Vec<Part>> {
    let sector = SECTOR as u64;
    let start = run.first().map_or(0, |part| part.offset) / sector * sector;
    let len = run.last().map_or(start, Part::end) - start;
    // A little over `size` is better than one more request.
    let count = len.saturating_sub(size / 8).div_ceil(size).max(1);
    let step = len.div_ceil(count).next_multiple_of(sector);
    let mut reads: Vec<Vec<Part>> = (0..count).map(|_| Vec::new()).collect();
    for mut part in run {
        while part.window.len() > 0 {
            let index = (part.offset - start) / step;
            reads[index as usize].push(part.split_to(part.end().min(start + (index + 1) * step)));
        }
    }
    reads.retain(|read| !read.is_empty());
    reads
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use proptest::prelude::*;

    use super::*;
    use crate::base::memory::Loan;

    fn reads(ranges: &[Range<u64>], size: u64) -> Vec<Vec<Range<u64>>> {
        let part =
            |range: &Range<u64>| Part { offset: range.start, window: Loan::new(vec![0; range.clone().count()]).1 };
        let reads = split(ranges.iter().map(part).collect(), size);
        reads.iter().map(|read| read.iter().map(|part| part.offset..part.end()).collect()).collect()
    }

    #[test]
    fn near_tensors_share_a_read_and_far_ones_do_not() {
        let (a, b, c) = (8..100, 1000..2000, 900_000..900_001);
        assert_eq!(reads(&[a.clone(), b.clone(), c.clone()], 1 << 20), [vec![a, b], vec![c]]);
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn reads_cover_each_byte_once_and_stay_near_their_size(
            layout in prop::collection::vec((prop_oneof![Just(0), 0..2 * GAP], 0..200_000u64), 0..12),
            size in 8192..300_000u64,
        ) {
            let mut end = 0;
            let ranges: Vec<_> = layout.iter().map(|(gap, len)| { end += gap + len; end - len..end }).collect();
            let reads = reads(&ranges, size);
            prop_assert!(reads.iter().flatten().cloned().flatten().eq(ranges.iter().cloned().flatten()));
            for read in &reads {
                prop_assert!(read[read.len() - 1].end - read[0].start <= size + size / 8 + SECTOR as u64);
                prop_assert!(read.windows(2).all(|pair| pair[1].start - pair[0].end <= GAP));
            }
        }
    }
}
