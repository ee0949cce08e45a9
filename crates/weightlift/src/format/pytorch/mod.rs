//! `torch.save`: a pickle that describes tensors as views of storages, and those storages.
//!
//! Since torch 1.6, the pickle and the storages are records of a zip archive. In older files, the storages follow a
//! sequence of pickles.

mod counts;
mod globals;
mod legacy;
mod pickle;
mod state;
mod zip;

use std::collections::HashMap;
use std::ops::Range;

pub(super) use globals::dtype;
use pickle::Pickle;

use super::reader::lossy;
use super::{Encoding, Entry, Format, Parsed, Seal, Table, View, corrupt, nbytes, wrong_signature};
use crate::base::text::shown;
use crate::format::dtype::Dtype;

/// The pickle of a file, and where its storages are.
struct Archive<'a> {
    pickle: Pickle<'a>,
    /// The location of each storage, by its key.
    storages: HashMap<&'a [u8], StorageLocation>,
    big_endian: bool,
}

/// Where a storage's bytes are in the file, and their checksum if the file has one.
struct StorageLocation {
    /// The range always lies within the file.
    range: Range<u64>,
    crc32: Option<u32>,
}

pub(super) fn parse(view: &View) -> Parsed<Table> {
    let archive = match view.head() {
        [b'P', b'K', ..] => zip::read(view)?,
        [0x80, ..] => legacy::read(view)?,
        _ => return Err(wrong_signature(Format::Pytorch)),
    };
    let state = state::find(&archive.pickle)?;
    let entries = state.tensors.into_iter().map(|tensor| entry(tensor, &archive)).collect::<Parsed<_>>()?;
    Ok(Table { entries, left_out: state.left_out, unbuilt: state.unbuilt, ..Table::default() })
}

/// Makes the entry for a tensor, and checks that the tensor lies within its storage.
fn entry(tensor: state::NamedTensor<'_>, archive: &Archive<'_>) -> Parsed<Entry> {
    let state::NamedTensor { name, dtype, storage, offset, sizes, strides } = tensor;
    let Some(stored) = archive.storages.get(storage) else {
        return Err(corrupt(format_args!("it lacks the storage `{}` of `{}`", lossy(storage), shown(&name))));
    };
    let shape = unpacked_shape(dtype, sizes.clone());
    let nbytes = nbytes(&name, dtype, &shape)?;
    if nbytes == 0 {
        return Ok(Entry { name, dtype, shape, nbytes, range: stored.range.start..stored.range.start, encoding: None });
    }

    // A number that saturates here is past the end of any file, and so fails the bounds check. The stride of a
    // dimension of size one is never used, and is set to zero.
    let element_size = dtype.element_size();
    let in_bytes = |(&size, stride): (&u64, u64)| if size == 1 { 0 } else { stride.saturating_mul(element_size) };
    let strides: Vec<_> = sizes.iter().zip(strides).map(in_bytes).collect();
    let dimensions = || sizes.iter().zip(&strides).filter(|(size, _)| **size > 1);
    let len =
        dimensions().fold(element_size, |len, (size, stride)| len.saturating_add(stride.saturating_mul(size - 1)));
    let start = stored.range.start.saturating_add(offset);
    let range = start..start.saturating_add(len);
    if range.end > stored.range.end {
        let needs = offset.saturating_add(len);
        let has = stored.range.end - stored.range.start;
        return Err(corrupt(format_args!("`{}` needs {needs} bytes of a storage that has {has}", shown(&name))));
    }
    let row_major =
        dimensions().rev().try_fold(element_size, |row, (size, &stride)| (stride == row).then(|| row * size));
    let encoding = Encoding {
        seal: stored.crc32.filter(|_| range == stored.range).map(Seal::Crc32),
        big_endian: archive.big_endian,
        strides: row_major.is_none().then_some(strides),
        ..Encoding::default()
    };
    Ok(Entry { name, dtype, shape, nbytes, range, encoding: encoding.boxed() })
}

/// Converts torch's sizes to a shape that counts values. For a packed type, torch's last size counts bytes.
pub(super) fn unpacked_shape(dtype: Dtype, mut sizes: Vec<u64>) -> Vec<u64> {
    if let (values @ 2.., _) = dtype.block() {
        let last = sizes.pop().unwrap_or(1);
        sizes.push(last.saturating_mul(values));
    }
    sizes
}
