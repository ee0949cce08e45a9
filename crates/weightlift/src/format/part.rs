//! Makes the entry of a slice of a tensor, or of the tensor in another type.

use std::ops::Range;

use super::entry::{Encoding, Entry};
use crate::format::dtype::Dtype;

/// The indices that a slice takes along one dimension: `count` of them, from `start`, `step` apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Axis {
    pub(crate) start: u64,
    pub(crate) count: u64,
    pub(crate) step: u64,
}

impl Axis {
    /// Takes every index of a dimension of `size`.
    pub(crate) fn all(size: u64) -> Self {
        Self { start: 0, count: size, step: 1 }
    }

    /// Returns the index just past the last one taken, or `None` if that overflows.
    pub(crate) fn end(self) -> Option<u64> {
        let Some(steps) = self.count.checked_sub(1) else { return Some(self.start) };
        steps.checked_mul(self.step)?.checked_add(self.start)?.checked_add(1)
    }
}

impl Entry {
    /// Returns the entry for a slice of this tensor, converted to `dtype`.
    ///
    /// `axes` apply to the leading dimensions. They must be in bounds, and must not split a block of a packed type. If
    /// the tensor is encrypted, or `verify` is set and it has a hash, the result keeps the whole tensor's range and
    /// seal.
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

        let element_size = self.dtype.element_size();
        let shape = part.array_shape();
        let mut strides =
            self.strides().map_or_else(|| row_major_strides(&self.array_shape(), element_size), Vec::from);
        let mut first_offset = 0;
        if part.shape != self.shape {
            let (values, bytes) = self.dtype.block();
            for (dim, (stride, axis)) in strides.iter_mut().zip(axes).enumerate() {
                let is_packed = values > 1 && dim + 1 == shape.len();
                first_offset += *stride * if is_packed { axis.start / values * bytes } else { axis.start };
                *stride *= if axis.count > 1 { axis.step } else { 1 };
            }
        }
        let mut in_order = shape.iter().zip(&strides).zip(row_major_strides(&shape, element_size));
        let mut is_dense = in_order.all(|((&size, &stride), expected)| size == 1 || stride == expected);
        if self.is_encrypted() || verify && self.has_hash() {
            is_dense &= part.shape == self.shape;
            encoding.seal = self.seal().cloned();
            encoding.sealed_whole = Some((self.clone(), first_offset));
        } else {
            let first_to_last: u64 = shape.iter().zip(&strides).map(|(size, stride)| (size - 1) * stride).sum();
            let start = self.range.start + first_offset;
            part.range = start..start + first_to_last + element_size;
        }
        encoding.strides = (!is_dense).then_some(strides);
        Self { encoding: encoding.boxed(), ..part }
    }
}

fn row_major_strides(shape: &[u64], element_size: u64) -> Vec<u64> {
    (0..shape.len()).map(|dim| element_size * shape[dim + 1..].iter().product::<u64>()).collect()
}

/// Methods that split an entry with no seal into chunks, which are consecutive in the destination's memory.
impl Entry {
    /// Returns a one-dimensional entry for the range `bytes` of a row-major entry's stored bytes. If the entry needs
    /// recoding, the range must hold whole elements.
    pub(crate) fn byte_range(&self, bytes: Range<u64>) -> Self {
        let dtype = if self.needs_recoding() { self.dtype } else { Dtype::U8 };
        let stored_element_size = if self.needs_recoding() { self.stored_dtype().element_size() } else { 1 };
        let count = (bytes.end - bytes.start) / stored_element_size;
        let range = self.range.start + bytes.start..self.range.start + bytes.end;
        Self { dtype, shape: vec![count], nbytes: count * dtype.element_size(), range, ..self.clone() }
    }

    /// Splits a strided entry into groups of its outermost rows, each of at most `max_bytes` unless one row is larger.
    pub(crate) fn split_rows(&self, max_bytes: u64) -> Vec<Self> {
        let shape = self.array_shape();
        let strides = self.strides().unwrap_or_default();
        let should_split = |&dim: &usize| shape[dim] == self.shape[dim] && self.nbytes > max_bytes;
        let Some(dim) = shape.iter().position(|&size| size > 1).filter(should_split) else { return vec![self.clone()] };
        let rows = shape[dim];
        let stride = strides[dim];
        let row_bytes = self.nbytes / rows;
        let rows_per_group = (max_bytes / row_bytes).max(1);
        let group = |first: u64| {
            let count = rows_per_group.min(rows - first);
            let mut group = self.clone();
            group.shape[dim] = count;
            group.nbytes = count * row_bytes;
            group.range = self.range.start + first * stride..self.range.end - (rows - first - count) * stride;
            group
        };
        (0..rows).step_by(rows_per_group as usize).map(group).collect()
    }

    /// Returns the entry without its seal. An encrypted entry keeps its seal, which decryption needs.
    pub(crate) fn unsealed(&self) -> Self {
        let unsealed = self.encoding.clone().and_then(|encoding| Encoding { seal: None, ..*encoding }.boxed());
        if self.is_encrypted() { self.clone() } else { Self { encoding: unsealed, ..self.clone() } }
    }
}
