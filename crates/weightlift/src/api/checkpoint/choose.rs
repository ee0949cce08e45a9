//! Turns a load's options into the tensors that it hands out.

use std::sync::Arc;

use super::Checkpoint;
use crate::api::files::{Caching, Session};
use crate::base::error::{Error, Result};
use crate::base::memory::headroom;
use crate::base::runtime::blocking;
use crate::base::text::shown;
use crate::discover::resolve;
use crate::format::Axis;
use crate::request::cut::{self, Cut};
use crate::request::options::LoadOptions;
use crate::request::select::SliceRequest;
use crate::request::shard::Shard;
use crate::request::tensor::TensorInfo;
use crate::store::Object;

/// About the memory that planning and tracking the read of one tensor takes.
const PLAN_BYTES: usize = 1024;

#[doc(hidden)]
impl Checkpoint {
    /// The tensors that a load with these options would hand out, with the shapes and types that they would have.
    pub fn selected(&self, options: &LoadOptions) -> Result<Vec<TensorInfo>> {
        let tensors = options.slices.as_ref().map_or(self.tensors().len(), Vec::len);
        headroom::check_each(tensors, PLAN_BYTES)
            .map_err(|error| error.map_message(|what| format!("the load {what}")))?;
        let shard = self.shard(options);
        let cuts = match &options.slices {
            Some(slices) => self.slices(slices, options)?,
            None if shard.is_none() && options.dtype.is_none() => return self.matching(options),
            None => {
                let cut = |(info, dim): (TensorInfo, Option<usize>)| {
                    let part =
                        |(shard, dim): (&Shard, _)| cut::along(&info, dim, shard.part(shard.rank(), info.shape()[dim]));
                    Cut { axes: shard.zip(dim).map(part).unwrap_or_default(), info, dtype: options.dtype }
                };
                self.split(options)?.into_iter().map(cut).enumerate().collect()
            }
        };
        Ok(cut::apply(cuts, options.verifies()?)?.into_iter().map(|(_, info)| info).collect())
    }

    /// The indices of `options.slices`, in the order in which a load hands those slices out.
    pub fn slice_order(&self, options: &LoadOptions) -> Result<Vec<usize>> {
        let cuts = self.slices(options.slices.as_deref().unwrap_or_default(), options)?;
        Ok(cut::apply(cuts, options.verifies()?)?.into_iter().map(|(index, _)| index).collect())
    }

    /// Whether the node cache holds all that a load with these options would read.
    pub async fn is_cached(&self, options: &LoadOptions) -> Result<bool> {
        let tensors = self.selected(options)?;
        let ranges = tensors.iter().map(|info| (Arc::clone(info.object()), info.entry().range.clone())).collect();
        let Session { threads, transfer, .. } = self.source_files.session(options, Caching::BestEffort).await?;
        threads.spawn(blocking(move || Ok(transfer.has_cached(ranges)))).await?
    }

    /// The selected tensors before any slicing, each with the dimension along which the shard cuts it.
    pub fn split(&self, options: &LoadOptions) -> Result<Vec<(TensorInfo, Option<usize>)>> {
        let tensors = self.matching(options)?;
        let dims = match self.shard(options) {
            None => vec![None; tensors.len()],
            Some(_) if self.is_for_one_rank() => {
                let message = "the checkpoint was saved for each rank, so its tensors are cut already";
                return Err(Error::invalid(message, "give `shard` no `dims`"));
            }
            Some(shard) => cut::dims(shard, &tensors, |name| self.tensor(name))?,
        };
        Ok(tensors.into_iter().zip(dims).collect())
    }

    /// Whether these are one rank's files of a checkpoint that was saved for each rank.
    pub fn is_for_one_rank(&self) -> bool {
        self.source_files.options.shard.is_some()
            && self.source_files.origin.files.iter().all(|file| resolve::is_for_one_rank(&file.name))
    }
}

impl Checkpoint {
    /// The shard that cuts the tensors, if there is one.
    pub(super) fn shard<'a>(&'a self, options: &'a LoadOptions) -> Option<&'a Shard> {
        options.shard.as_ref().or(self.source_files.options.shard.as_ref()).filter(|shard| shard.cuts())
    }

    /// The files that these tensors are read from, each with whether the load counts as reading all of it.
    pub(super) fn files_read(&self, tensors: &[TensorInfo], options: &LoadOptions) -> Vec<(Arc<Object>, bool)> {
        // Fifteen sixteenths count as all, because engines skip a few tensors, such as rotary tables, and reading those
        // too costs little.
        let is_nearly_all = |part: u64, whole: u64| part >= whole - whole / 16;
        let origin = &self.source_files.origin;
        let reads_nearly_all = |file: &[TensorInfo]| {
            let totals = self
                .elements_by_file
                .get_or_init(|| by_file(self.tensors()).map(|file| (file[0].file().into(), elements(file))).collect());
            is_nearly_all(elements(file), totals[file[0].file()])
        };
        let is_whole = |file: &[TensorInfo]| match &options.whole_files {
            // The names are of files that need their SHA-256. One that has checksums is never among them.
            _ if origin.has_block_checksums(file[0].object()) => reads_nearly_all(file),
            Some(names) => names.iter().any(|name| name == file[0].file()),
            // Where a block manifest is out of date, a slice should not lose its check without anyone asking for that.
            None => reads_nearly_all(file) || origin.manifests.entry(&file[0].object().path).is_some(),
        };
        let has_hashes = origin.may_have_hashes();
        by_file(tensors).map(|file| (Arc::clone(file[0].object()), has_hashes && is_whole(file))).collect()
    }

    /// The tensors that `options.select` picks, or all of them if it is not set.
    fn matching(&self, options: &LoadOptions) -> Result<Vec<TensorInfo>> {
        options.select.as_ref().map_or_else(|| Ok(self.tensors().to_vec()), |select| select.apply(self.tensors()))
    }

    /// The cut for each requested slice, with the slice's index in `slices`, in the tensors' file order.
    fn slices(&self, slices: &[SliceRequest], options: &LoadOptions) -> Result<Vec<(usize, Cut)>> {
        let mut cuts = Vec::new();
        for (index, SliceRequest { name, axes, dtype }) in slices.iter().enumerate() {
            let absent = || Error::invalid(format!("no tensor is named `{}`", shown(name)), "see `weightlift inspect`");
            let position = self.position(name).ok_or_else(absent)?;
            let axes = axes.iter().map(|&(start, count, step)| Axis { start, count, step }).collect();
            let cut = Cut { info: self.tensors()[position].clone(), axes, dtype: dtype.or(options.dtype) };
            cuts.push((position, (index, cut)));
        }
        cuts.sort_by_key(|(position, _)| *position);
        Ok(cuts.into_iter().map(|(_, cut)| cut).collect())
    }
}

/// Splits tensors that are in file order into one run for each file.
fn by_file(tensors: &[TensorInfo]) -> impl Iterator<Item = &[TensorInfo]> {
    tensors.chunk_by(|a, b| Arc::ptr_eq(a.object(), b.object()))
}

/// The number of elements in all these tensors together.
fn elements(tensors: &[TensorInfo]) -> u64 {
    let count = |info: &TensorInfo| info.shape().iter().copied().fold(1, u64::saturating_mul);
    tensors.iter().map(count).fold(0, u64::saturating_add)
}
