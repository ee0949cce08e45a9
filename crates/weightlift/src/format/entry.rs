//! One tensor in a file, and how its bytes are stored there.

use std::ops::Range;

use super::tensorizer::Record;
use crate::format::dtype::Dtype;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<u64>,
    /// Its size in memory. Unless the entry is verbatim, the file's size does not bound this.
    pub(crate) nbytes: u64,
    /// From its first stored byte to its last. It lies within the file, and may overlap other entries' ranges.
    /// A tensor with an empty range is all zeros.
    pub(crate) range: Range<u64>,
    /// `None` for row-major little-endian bytes with no seal. Boxed, since there may be millions of those.
    pub(super) encoding: Option<Box<Encoding>>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Encoding {
    pub(super) strides: Option<Vec<u64>>,
    pub(super) big_endian: bool,
    pub(super) seal: Option<Seal>,
    /// The type in the file, if the tensor is converted. Strides and ranges are in its terms.
    pub(super) stored_dtype: Option<Dtype>,
    /// For a part that keeps the range and the seal of its whole tensor: that tensor, and how far into it it starts.
    pub(super) sealed: Option<(Entry, u64)>,
}

/// What protects the bytes in an entry's range. It can be checked only against all of them.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Seal {
    Crc32(u32),
    /// Hashes, and perhaps what decrypts the bytes, in a record of the entry's own.
    Tensorizer(Record),
}

impl Encoding {
    pub(super) fn boxed(self) -> Option<Box<Self>> {
        (self != Self::default()).then(|| Box::new(self))
    }
}

impl Entry {
    /// So many bytes, made from this range. They are verbatim if the lengths agree.
    #[cfg(test)]
    pub(crate) fn of_bytes(name: String, nbytes: u64, range: Range<u64>) -> Self {
        Self { name, dtype: Dtype::U8, shape: vec![nbytes], nbytes, range, encoding: None }
    }

    /// The bytes between neighbours along each dimension of [`Entry::array_shape`], unless it is row-major.
    pub(crate) fn strides(&self) -> Option<&[u64]> {
        self.encoding.as_ref()?.strides.as_deref()
    }

    pub(crate) fn is_big_endian(&self) -> bool {
        self.encoding.as_ref().is_some_and(|encoding| encoding.big_endian)
    }

    pub(crate) fn stored_dtype(&self) -> Dtype {
        self.encoding.as_ref().and_then(|encoding| encoding.stored_dtype).unwrap_or(self.dtype)
    }

    /// Whether its elements must change their byte order or their type.
    pub(crate) fn needs_recoding(&self) -> bool {
        self.is_big_endian() || self.stored_dtype() != self.dtype
    }

    /// The entry that its seal describes, and the offset of its own first element in the file.
    pub(crate) fn within(&self) -> (&Self, u64) {
        let sealed = self.encoding.as_ref().and_then(|encoding| encoding.sealed.as_ref());
        sealed.map_or((self, self.range.start), |(whole, skip)| (whole, self.range.start + skip))
    }

    pub(crate) fn seal(&self) -> Option<&Seal> {
        self.encoding.as_ref()?.seal.as_ref()
    }

    /// Whether `verify` compares this tensor with a hash in its own file.
    pub(crate) fn has_hash(&self) -> bool {
        self.seal().is_some()
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        matches!(self.seal(), Some(Seal::Tensorizer(record)) if record.encrypted) && !self.range.is_empty()
    }

    /// Whether its range holds each element once and in order, so that it can be read straight to its place.
    pub(crate) fn is_verbatim(&self) -> bool {
        self.strides().is_none() && self.range.end - self.range.start == self.nbytes
    }

    /// The shape of the array that holds it: for a packed type, the last dimension counts bytes.
    pub(crate) fn array_shape(&self) -> Vec<u64> {
        match (self.dtype.block(), self.shape.split_last()) {
            ((1, _), _) => self.shape.clone(),
            ((values, bytes), Some((last, outer))) if last.is_multiple_of(values) => {
                [outer, &[last / values * bytes]].concat()
            }
            _ => vec![self.nbytes],
        }
    }
}
