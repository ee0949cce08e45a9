//! Makes the entry of a slice of a tensor, or of the tensor in another type.

use std::ops::Range;

use super::entry::{Encoding, Entry};
use crate::format::dtype::Dtype;

/// The indices that are taken along one dimension.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Axis {
    pub(crate) start: u64,
    pub(crate) count: u64,
    pub(crate) step: u64,
}

impl Axis {
    pub(crate) fn all(size: u64) -> Self {
        Self { start: 0, count: size, step: 1 }
    }

    /// One past its last index, unless that overflows.
    pub(crate) fn end(self) -> Option<u64> {
        let Some(steps) = self.count.checked_sub(1) else { return Some(self.start) };
        steps.checked_mul(self.step)?.checked_add(self.start)?.checked_add(1)
    }
}

impl Entry {
    /// `axes` are for the leading dimensions, lie within them and part no block. `verify` keeps the entry's hash.
    pub(crate) fn part(&self, axes: &[Axis], dtype: Dtype, verify: bool) -> Self {
        let mut part = Self { dtype, ..self.clone() };
        part.shape.iter_mut().zip(axes).for_each(|(size, axis)| *size = axis.count);
        if (&part.shape, dtype) == (&self.shape, self.dtype) {
            return part;
        }
        part.nbytes = dtype.nbytes(&part.shape).unwrap_or(u64::MAX);
        let stored_dtype = Some(self.dtype).filter(|stored| *stored != dtype);
        let mut encoding = Encoding { stored_dtype, big_endian: self.is_big_endian(), ..Encoding::default() };
        if part.nbytes == 0 || self.range.is_empty() {
            return Self { range: self.range.start..self.range.start, encoding: None, ..part };
        }

        let (element, shape) = (self.dtype.element_size(), part.array_shape());
        let mut strides = self.strides().map_or_else(|| row_major(&self.array_shape(), element), Vec::from);
        let mut skip = 0;
        if part.shape != self.shape {
            let (values, bytes) = self.dtype.block();
            for (dim, (stride, axis)) in strides.iter_mut().zip(axes).enumerate() {
                let is_packed = values > 1 && dim + 1 == shape.len();
                skip += *stride * if is_packed { axis.start / values * bytes } else { axis.start };
                *stride *= if axis.count > 1 { axis.step } else { 1 };
            }
        }
        let mut in_order = shape.iter().zip(&strides).zip(row_major(&shape, element));
        let mut is_dense = in_order.all(|((&size, &stride), expected)| size == 1 || stride == expected);
        if self.is_encrypted() || verify && self.has_hash() {
            is_dense &= part.shape == self.shape;
            (encoding.seal, encoding.sealed) = (self.seal().cloned(), Some((self.clone(), skip)));
        } else {
            let reach: u64 = shape.iter().zip(&strides).map(|(size, stride)| (size - 1) * stride).sum();
            part.range = self.range.start + skip..self.range.start + skip + reach + element;
        }
        encoding.strides = (!is_dense).then_some(strides);
        Self { encoding: encoding.boxed(), ..part }
    }
}

fn row_major(shape: &[u64], element: u64) -> Vec<u64> {
    (0..shape.len()).map(|dim| element * shape[dim + 1..].iter().product::<u64>()).collect()
}

/// The ways to cut an entry that has no seal into chunks, whose bytes follow one another in memory.
impl Entry {
    /// Some of the stored bytes of a row-major entry. If it needs recoding, they must be whole elements.
    pub(crate) fn stretch(&self, bytes: Range<u64>) -> Self {
        let dtype = if self.needs_recoding() { self.dtype } else { Dtype::U8 };
        let count =
            (bytes.end - bytes.start) / if self.needs_recoding() { self.stored_dtype().element_size() } else { 1 };
        let range = self.range.start + bytes.start..self.range.start + bytes.end;
        Self { dtype, shape: vec![count], nbytes: count * dtype.element_size(), range, ..self.clone() }
    }

    /// Groups of the outermost rows of a strided entry, each of at most `most` bytes unless one row has more.
    pub(crate) fn by_rows(&self, most: u64) -> Vec<Self> {
        let (shape, strides) = (self.array_shape(), self.strides().unwrap_or_default());
        let is_plain = |&dim: &usize| shape[dim] == self.shape[dim] && self.nbytes > most;
        let Some(dim) = shape.iter().position(|&size| size > 1).filter(is_plain) else { return vec![self.clone()] };
        let (rows, stride, row) = (shape[dim], strides[dim], self.nbytes / shape[dim]);
        let step = (most / row).max(1);
        let group = |first: u64| {
            let (count, mut group) = (step.min(rows - first), self.clone());
            (group.shape[dim], group.nbytes) = (count, count * row);
            group.range = self.range.start + first * stride..self.range.end - (rows - first - count) * stride;
            group
        };
        (0..rows).step_by(step as usize).map(group).collect()
    }

    /// The entry without its hash, unless it needs its seal to be decrypted.
    pub(crate) fn unsealed(&self) -> Self {
        let unsealed = self.encoding.clone().and_then(|encoding| Encoding { seal: None, ..*encoding }.boxed());
        if self.is_encrypted() { self.clone() } else { Self { encoding: unsealed, ..self.clone() } }
    }
}
