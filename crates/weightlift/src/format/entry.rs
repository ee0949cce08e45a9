//! One tensor in a file, and how its bytes are stored there.

use std::ops::Range;

use super::tensorizer::Record;
use crate::format::dtype::Dtype;

/// One tensor, or one slice of a tensor, and where its bytes lie in a file.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<u64>,
    /// The tensor's size in memory. Unless the entry [is verbatim](Entry::is_verbatim), it can exceed the file's size.
    pub(crate) nbytes: u64,
    /// The file offsets from the tensor's first stored byte to its last. The range lies within the file, and may
    /// overlap other entries' ranges. A tensor with an empty range is all zeros.
    pub(crate) range: Range<u64>,
    /// `None` for the usual case: row-major, little-endian, unconverted bytes with no seal. It is boxed to keep such
    /// entries small, since there may be millions of them.
    pub(super) encoding: Option<Box<Encoding>>,
}

/// How an entry's stored bytes differ from plain row-major, little-endian elements of its dtype.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Encoding {
    /// The strides in bytes, or `None` if the tensor is row-major.
    pub(super) strides: Option<Vec<u64>>,
    pub(super) big_endian: bool,
    pub(super) seal: Option<Seal>,
    /// The type in the file, if the tensor is converted to another. Strides and ranges then describe that stored type.
    pub(super) stored_dtype: Option<Dtype>,
    /// Set for a slice or a conversion that keeps the range and the seal of its whole tensor. Holds the entry of that
    /// tensor, and the offset in bytes of the slice's first element within its range.
    pub(super) sealed_whole: Option<(Entry, u64)>,
}

/// The checksum or encryption that covers an entry's range. Checking it takes every byte of the range.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Seal {
    /// The CRC-32 of a record in a PyTorch zip archive.
    Crc32(u32),
    /// The tensor's record in a tensorizer file, which holds its hashes and any parameters of its encryption.
    Tensorizer(Record),
}

impl Encoding {
    /// Returns the value for [`Entry::encoding`], which is `None` for the default encoding.
    pub(super) fn boxed(self) -> Option<Box<Self>> {
        (self != Self::default()).then(|| Box::new(self))
    }
}

impl Entry {
    /// Makes the entry of a tensor of `nbytes` bytes that is stored in `range`. It is verbatim if the lengths agree.
    #[cfg(test)]
    pub(crate) fn of_bytes(name: String, nbytes: u64, range: Range<u64>) -> Self {
        Self { name, dtype: Dtype::U8, shape: vec![nbytes], nbytes, range, encoding: None }
    }

    /// Returns the stride in bytes of each dimension of [`Entry::array_shape`], or `None` if the tensor is row-major.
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

    /// Returns the entry that the seal covers, which for a sealed slice is the whole tensor and otherwise is this
    /// entry, and the file offset of this entry's first element.
    pub(crate) fn sealed_entry_and_offset(&self) -> (&Self, u64) {
        let sealed = self.encoding.as_ref().and_then(|encoding| encoding.sealed_whole.as_ref());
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

    /// Whether its range holds each element once and in order, so that it can be read straight into its destination.
    pub(crate) fn is_verbatim(&self) -> bool {
        self.strides().is_none() && self.range.end - self.range.start == self.nbytes
    }

    /// Returns the shape of the array that holds the tensor. For a packed type, the last dimension counts bytes, and
    /// the array is flat if the rows are not whole blocks.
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
