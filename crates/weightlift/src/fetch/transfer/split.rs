//! Groups the wanted parts of a file into requests: merged when near, split when large. It does no I/O.

use std::collections::VecDeque;

use crate::base::memory::{Part, SECTOR};

/// Reading through a gap up to this long costs less than another request.
const GAP: u64 = 256 << 10;

/// Cuts parts, which are in file order, into reads. `size_after` says about how long a read should be, given how many
/// bytes the earlier ones cover.
///
/// Reads are cut at sectors. What is left is always divided evenly, so that a short last read does not look like a fast
/// connection.
pub(super) fn split(parts: Vec<Part>, size_after: impl Fn(u64) -> u64) -> Vec<Vec<Part>> {
    let mut runs: Vec<VecDeque<Part>> = Vec::new();
    for part in parts.into_iter().filter(|part| part.window.len() > 0) {
        match runs.last_mut().filter(|run| run.back().is_some_and(|last| part.offset - last.end() <= GAP)) {
            Some(run) => run.push_back(part),
            None => runs.push([part].into()),
        }
    }
    let mut reads = Vec::new();
    let mut covered = 0;
    for mut run in runs {
        while let Some(read) = take_read(&mut run, size_after(covered)) {
            covered += read.iter().map(|part| part.window.len() as u64).sum::<u64>();
            reads.push(read);
        }
    }
    reads
}

/// Takes the first of the equal reads, of about `size` bytes, that a run of nearby parts divides into.
fn take_read(run: &mut VecDeque<Part>, size: u64) -> Option<Vec<Part>> {
    let sector = SECTOR as u64;
    let start = run.front()?.offset / sector * sector;
    let len = run.back()?.end() - start;
    // A little over `size` is better than one more request.
    let count = len.saturating_sub(size / 8).div_ceil(size).max(1);
    let end = start + len.div_ceil(count).next_multiple_of(sector);
    let mut read: Vec<_> = std::iter::from_fn(|| run.pop_front_if(|part| part.end() <= end)).collect();
    read.extend(run.front_mut().filter(|part| part.offset < end).map(|part| part.split_to(end)));
    Some(read)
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
        let reads = split(ranges.iter().map(part).collect(), |_| size);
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
