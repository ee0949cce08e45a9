//! Describes the tensors that a load hands out: the selected ones, cut to their slices and given their new types.
//!
//! It does no I/O. Later layers treat a slice as an ordinary tensor, with a range and strides of its own.

mod quantized;

use std::collections::HashMap;
use std::sync::Arc;

use crate::base::error::{Error, Result};
use crate::base::text::shown;
use crate::format::dtype::Dtype;
use crate::format::{Axis, Entry};
use crate::request::options::Verify;
use crate::request::shard::Shard;
use crate::request::tensor::{FileTable, TensorInfo};

/// A tensor, with the slice of it and the type that the caller asked for.
pub(crate) struct Cut {
    pub(crate) info: TensorInfo,
    pub(crate) axes: Vec<Axis>,
    pub(crate) dtype: Option<Dtype>,
}

/// The dimension along which `shard` cuts each tensor, or `None` for one that is loaded whole.
///
/// Fails if any rank's slice would split a quantisation block or disagree with its scales. `find` looks up any tensor
/// of the checkpoint by name.
pub(crate) fn dims<'a>(
    shard: &Shard,
    tensors: &[TensorInfo],
    find: impl Fn(&str) -> Option<&'a TensorInfo>,
) -> Result<Vec<Option<usize>>> {
    let rules = shard.rules();
    let dim = |info: &TensorInfo| {
        let Some(dim) = rules.dim(info)?.filter(|&dim| !quantized::is_shared(info, dim, &find)) else {
            return Ok(None);
        };
        for rank in 0..shard.world_size() {
            check_blocks(info, dim, shard.part(rank, info.shape()[dim]))?;
        }
        quantized::check(info, dim, shard, &rules, &find).map(|()| Some(dim))
    };
    tensors.iter().map(dim).collect()
}

/// The axes of a slice that takes `axis` along `dim`, and the whole of every other dimension.
pub(crate) fn along(info: &TensorInfo, dim: usize, axis: Axis) -> Vec<Axis> {
    info.shape()[..dim].iter().map(|&size| Axis::all(size)).chain([axis]).collect()
}

/// Describes each cut's result as a tensor of its own, paired with the cut's index.
///
/// The results are grouped by file, and sorted by offset within each file.
pub(crate) fn apply(cuts: Vec<(usize, Cut)>, verify: Verify) -> Result<Vec<(usize, TensorInfo)>> {
    let mut files: Vec<(TensorInfo, Vec<(usize, Entry)>)> = Vec::new();
    let mut by_object = HashMap::new();
    for (index, cut) in cuts {
        let entry = cut.entry(verify)?;
        let file = *by_object.entry(Arc::as_ptr(cut.info.object())).or_insert_with(|| {
            files.push((cut.info, Vec::new()));
            files.len() - 1
        });
        files[file].1.push((index, entry));
    }
    let mut tensors = Vec::new();
    for (first, mut entries) in files {
        // Tensors may be overlapping views of one storage, so their slices need not be in the same order as they are.
        entries.sort_by_key(|(_, entry)| entry.range.start);
        let (indices, entries): (Vec<_>, _) = entries.into_iter().unzip();
        let table = FileTable { name: first.file().into(), object: Arc::clone(first.object()), entries };
        tensors.extend(indices.into_iter().zip(TensorInfo::all_in(&Arc::new(table))));
    }
    Ok(tensors)
}

impl Cut {
    /// Validates the slice and the type, and makes the entry that describes the result.
    fn entry(&self, verify: Verify) -> Result<Entry> {
        let Self { info, axes, dtype } = self;
        if let Some(dtype) = dtype.filter(|dtype| !matches!(dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16)) {
            return Err(Error::invalid(format!("cannot convert to {dtype}"), "give F32, F16 or BF16 as `dtype`"));
        }
        let fits = |(axis, &size): (&Axis, &u64)| axis.step > 0 && axis.end().is_some_and(|end| end <= size);
        if axes.len() > info.shape().len() || !axes.iter().zip(info.shape()).all(fits) {
            let message = format!("the slice lies outside `{}`, whose shape is {:?}", shown(info.name()), info.shape());
            return Err(Error::invalid(message, "give at most one range for each dimension, within its size"));
        }
        axes.iter().enumerate().try_for_each(|(dim, &axis)| check_blocks(info, dim, axis))?;
        let dtype = dtype.filter(|_| info.dtype().is_convertible()).unwrap_or(info.dtype());
        let is_whole = axes.iter().zip(info.shape()).all(|(&axis, &size)| axis == Axis::all(size));
        let keeps_hash = verify == Verify::Everything || (verify == Verify::Whole && is_whole);
        Ok(info.entry().part(axes, dtype, keeps_hash))
    }
}

/// Fails if slicing `axis` along `dim` would split a block. A packed type stores its values in blocks that fill whole
/// bytes, and these cannot be divided.
fn check_blocks(info: &TensorInfo, dim: usize, axis: Axis) -> Result<()> {
    let shape = info.shape();
    let block = info.dtype().block().0;
    let why = match shape[shape.len() - 1] {
        _ if block == 1 || axis == Axis::all(shape[dim]) => return Ok(()),
        last if !last.is_multiple_of(block) => "its blocks run from one row into the next".into(),
        _ if dim + 1 < shape.len() => return Ok(()),
        _ if axis.step == 1 && axis.start.is_multiple_of(block) && axis.count.is_multiple_of(block) => return Ok(()),
        _ => format!("{} values from {} are not whole blocks", axis.count, axis.start),
    };
    let name = shown(info.name());
    let dtype = info.dtype();
    Err(Error::invalid(
        format!("cannot cut `{name}` along dimension {dim}: {dtype} has blocks of {block} values, and {why}"),
        format!("cut its last dimension only at multiples of {block}, or load it whole"),
    ))
}
