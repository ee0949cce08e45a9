//! `torch.save`: a pickle that describes tensors as views of storages, and those storages.
//!
//! Since torch 1.6 they are records of a zip archive. Before it, they follow a run of pickles.

mod census;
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
use super::{Encoding, Entry, Format, Parsed, Seal, Table, View, corrupt, foreign, nbytes};
use crate::base::text::shown;
use crate::format::dtype::Dtype;

/// The pickle of a file, and where its storages are.
struct Archive<'a> {
    pickle: Pickle<'a>,
    storages: HashMap<&'a [u8], Stored>,
    big_endian: bool,
}

struct Stored {
    /// It lies within the file.
    range: Range<u64>,
    crc32: Option<u32>,
}

pub(super) fn parse(view: &View) -> Parsed<Table> {
    let contents = match view.head() {
        [b'P', b'K', ..] => zip::read(view)?,
        [0x80, ..] => legacy::read(view)?,
        _ => return Err(foreign(Format::Pytorch)),
    };
    let state = state::find(&contents.pickle)?;
    let entries = state.tensors.into_iter().map(|tensor| entry(tensor, &contents)).collect::<Parsed<_>>()?;
    Ok(Table { entries, left_out: state.left_out, unbuilt: state.unbuilt, ..Table::default() })
}

fn entry(tensor: state::NamedTensor<'_>, contents: &Archive<'_>) -> Parsed<Entry> {
    let state::NamedTensor { name, dtype, storage, offset, sizes, strides } = tensor;
    let Some(stored) = contents.storages.get(storage) else {
        return Err(corrupt(format_args!("it lacks the storage `{}` of `{}`", lossy(storage), shown(&name))));
    };
    let shape = unpacked(dtype, sizes.clone());
    let nbytes = nbytes(&name, dtype, &shape)?;
    if nbytes == 0 {
        return Ok(Entry { name, dtype, shape, nbytes, range: stored.range.start..stored.range.start, encoding: None });
    }

    // Whatever saturates here is past the end of any file. A dimension of one is never stepped along.
    let element = dtype.element_size();
    let in_bytes = |(&size, stride): (&u64, u64)| if size == 1 { 0 } else { stride.saturating_mul(element) };
    let strides: Vec<_> = sizes.iter().zip(strides).map(in_bytes).collect();
    let dimensions = || sizes.iter().zip(&strides).filter(|(size, _)| **size > 1);
    let len = dimensions().fold(element, |len, (size, stride)| len.saturating_add(stride.saturating_mul(size - 1)));
    let start = stored.range.start.saturating_add(offset);
    let range = start..start.saturating_add(len);
    if range.end > stored.range.end {
        let (needs, has) = (offset.saturating_add(len), stored.range.end - stored.range.start);
        return Err(corrupt(format_args!("`{}` needs {needs} bytes of a storage that has {has}", shown(&name))));
    }
    let row_major = dimensions().rev().try_fold(element, |row, (size, &stride)| (stride == row).then(|| row * size));
    let encoding = Encoding {
        seal: stored.crc32.filter(|_| range == stored.range).map(Seal::Crc32),
        big_endian: contents.big_endian,
        strides: row_major.is_none().then_some(strides),
        ..Encoding::default()
    };
    Ok(Entry { name, dtype, shape, nbytes, range, encoding: encoding.boxed() })
}

/// The shape in values. torch counts a packed type's last dimension in bytes.
pub(super) fn unpacked(dtype: Dtype, mut sizes: Vec<u64>) -> Vec<u64> {
    if let (values @ 2.., _) = dtype.block() {
        let last = sizes.pop().unwrap_or(1);
        sizes.push(last.saturating_mul(values));
    }
    sizes
}
