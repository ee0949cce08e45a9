//! Where a tensor's elements lie, and copying them into row-major order.

use std::ops::Range;

use crate::format::Entry;

/// Where a tensor's bytes lie in a buffer: as contiguous runs of equal length, placed by strides.
#[derive(Debug, Clone)]
pub(crate) struct Layout {
    /// The offset of the first run in the buffer.
    start: usize,
    /// The dimensions along which runs repeat, outermost first. No dimension has a count of one.
    steps: Vec<Dimension>,
    /// The length of each run in bytes.
    run: usize,
}

/// A dimension of `count` items that start `stride` bytes apart.
#[derive(Debug, Clone, Copy)]
struct Dimension {
    count: usize,
    stride: usize,
}

impl Layout {
    /// Returns the layout of `entry` in a buffer that starts at the file offset `buffer_offset`. The entry's range must
    /// not be empty.
    pub(crate) fn of(entry: &Entry, buffer_offset: u64) -> Self {
        let start = (entry.sealed_entry_and_offset().1 - buffer_offset) as usize;
        match entry.strides() {
            Some(strides) => Self::new(start, &entry.array_shape(), strides, entry.stored_dtype().element_size()),
            None => Self::new(start, &[], &[], entry.range.end - entry.range.start),
        }
    }

    /// Makes a layout, merging the innermost dimensions into one run while they are contiguous. `strides` are in bytes,
    /// and no size in `shape` may be zero.
    pub(crate) fn new(start: usize, shape: &[u64], strides: &[u64], element_size: u64) -> Self {
        let step = |(&count, &stride): (&u64, &u64)| Dimension { count: count as usize, stride: stride as usize };
        let mut steps: Vec<_> = shape.iter().zip(strides).map(step).filter(|step| step.count > 1).collect();
        let mut run = element_size as usize;
        while let Some(step) = steps.pop_if(|step| step.stride == run) {
            run *= step.count;
        }
        Self { start, steps, run }
    }

    /// Returns the total length of the runs, which is what [`Layout::gather`] writes.
    pub(crate) fn len(&self) -> usize {
        self.steps.iter().fold(self.run, |len, step| len * step.count)
    }

    /// Returns the length of a run, if the runs lie in ascending order in the buffer and do not overlap.
    pub(crate) fn ascending_run(&self) -> Option<usize> {
        let reach =
            |inner: usize, step: &Dimension| (step.stride >= inner).then(|| inner + (step.count - 1) * step.stride);
        self.steps.iter().rev().try_fold(self.run, reach).map(|_| self.run)
    }

    /// Returns the range of each run in the buffer, in row-major order.
    pub(crate) fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        self.pieces(self.run).into_iter().map(|piece| piece.start..piece.start + piece.run)
    }

    /// Returns the tensor's bytes in `source`, if they are one run.
    pub(crate) fn contiguous<'a>(&self, source: &'a [u8]) -> Option<&'a [u8]> {
        self.steps.is_empty().then(|| &source[self.start..][..self.run])
    }

    /// Splits the layout into consecutive pieces of at most `max_bytes`. If that is a whole number of elements, so is
    /// each piece.
    pub(crate) fn pieces(&self, max_bytes: usize) -> Vec<Self> {
        let Some((&Dimension { count, stride }, inner)) = self.steps.split_first() else {
            let piece = |at| Self { start: self.start + at, steps: Vec::new(), run: max_bytes.min(self.run - at) };
            return (0..self.run).step_by(max_bytes).map(piece).collect();
        };
        let rows = (max_bytes / (self.len() / count)).max(1);
        let pieces = |first| {
            let outer = Some(Dimension { count: rows.min(count - first), stride }).filter(|step| step.count > 1);
            let steps = outer.iter().chain(inner).copied().collect();
            let piece = Self { start: self.start + first * stride, steps, run: self.run };
            if piece.len() > max_bytes { piece.pieces(max_bytes) } else { vec![piece] }
        };
        (0..count).step_by(rows).flat_map(pieces).collect()
    }

    /// Returns the consecutive pieces that hold these bytes of the tensor, counted in row-major order.
    pub(crate) fn part(&self, bytes: Range<usize>) -> Vec<Self> {
        let Some((&Dimension { count, stride }, inner)) = self.steps.split_first() else {
            return vec![Self { start: self.start + bytes.start, steps: Vec::new(), run: bytes.len() }];
        };
        let row_len = self.len() / count;
        let mut pieces = Vec::new();
        let mut at = bytes.start;
        while at < bytes.end {
            let (start, skip, left) = (self.start + at / row_len * stride, at % row_len, bytes.end - at);
            let rows = if skip == 0 { left / row_len } else { 0 };
            if rows > 1 {
                let steps = [&[Dimension { count: rows, stride }], inner].concat();
                pieces.push(Self { start, steps, run: self.run });
                at += rows * row_len;
            } else {
                let len = left.min(row_len - skip);
                pieces.extend(Self { start, steps: inner.to_vec(), run: self.run }.part(skip..skip + len));
                at += len;
            }
        }
        pieces
    }

    /// Copies the runs from `source` into `target` in row-major order. `target` must have [`Layout::len`] bytes.
    pub(crate) fn gather(&self, source: &[u8], target: &mut [u8]) {
        gather(&source[self.start..], &self.steps, self.run, target);
    }
}

fn gather(source: &[u8], steps: &[Dimension], run: usize, target: &mut [u8]) {
    match (steps, run) {
        ([], _) => target.copy_from_slice(&source[..run]),
        (&[rows, columns], 1) => gather_matrix::<1>(source, rows, columns, target),
        (&[rows, columns], 2) => gather_matrix::<2>(source, rows, columns, target),
        (&[rows, columns], 4) => gather_matrix::<4>(source, rows, columns, target),
        (&[rows, columns], 8) => gather_matrix::<8>(source, rows, columns, target),
        (&[columns], 1 | 2 | 4 | 8) => gather(source, &[Dimension { count: 1, stride: 0 }, columns], run, target),
        ([outer, inner @ ..], _) => {
            for (index, row) in target.chunks_exact_mut(target.len() / outer.count).enumerate() {
                gather(&source[index * outer.stride..], inner, run, row);
            }
        }
    }
}

/// Gathers a matrix of `N`-byte runs. It works tile by tile, so that a transposed source is read from the CPU's cache.
fn gather_matrix<const N: usize>(source: &[u8], rows: Dimension, columns: Dimension, target: &mut [u8]) {
    const TILE: usize = 32;
    for (band, target) in target.as_chunks_mut::<N>().0.chunks_mut(TILE * columns.count).enumerate() {
        for first in (0..columns.count).step_by(TILE) {
            for (row, target) in (band * TILE..).zip(target.chunks_exact_mut(columns.count)) {
                for (column, element) in (first..).zip(target[first..].iter_mut().take(TILE)) {
                    element.copy_from_slice(&source[row * rows.stride + column * columns.stride..][..N]);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn pieces_gather_the_elements_that_the_strides_name(
            dimensions in prop::collection::vec((prop_oneof![4 => 1..4u64, 1 => 30..40u64], prop_oneof![0..4u64, 0..50u64]), 0..4),
            element in prop::sample::select(&[1u64, 2, 4, 8, 16][..]),
            most in prop_oneof![1..20usize, 1000..9000usize],
        ) {
            let (shape, strides): (Vec<_>, Vec<_>) = dimensions.iter().map(|&(size, step)| (size, step * element)).unzip();
            let mut offsets = vec![3];
            for (&size, &stride) in shape.iter().zip(&strides) {
                offsets = offsets.iter().flat_map(|at| (0..size).map(move |index| at + index * stride)).collect();
            }
            let mut source = vec![0; (offsets[offsets.len() - 1] + element) as usize];
            fastrand::Rng::with_seed(1).fill(&mut source);
            let expected: Vec<u8> = offsets.iter().flat_map(|&at| &source[at as usize..][..element as usize]).copied().collect();

            let mut found = Vec::new();
            for piece in Layout::new(3, &shape, &strides, element).pieces(most * 16) {
                prop_assert!(piece.len() <= most * 16 && piece.len().is_multiple_of(element as usize));
                let mut target = vec![0; piece.len()];
                piece.gather(&source, &mut target);
                found.extend(target);
            }
            prop_assert!(found == expected);

            let range = most % expected.len()..expected.len() - most % expected.len().div_ceil(3);
            found.clear();
            for piece in Layout::new(3, &shape, &strides, element).part(range.start.min(range.end - 1)..range.end) {
                let mut target = vec![0; piece.len()];
                piece.gather(&source, &mut target);
                found.extend(target);
            }
            prop_assert!(found == expected[range.start.min(range.end - 1)..range.end]);
        }
    }
}
