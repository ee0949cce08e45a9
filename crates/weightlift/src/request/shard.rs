//! One rank's place in a job, and its share of the tensors.

use std::ops::Range;

use wildmatch::WildMatch;

use crate::base::error::{Error, Result, Warning};
use crate::base::text::{abridged_list, shown};
use crate::format::Axis;
use crate::request::tensor::TensorInfo;

/// One rank of a job that is spread over several.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shard {
    rank: u32,
    world_size: u32,
    dims: Vec<(String, Option<i32>)>,
}

impl Shard {
    /// Makes the shard of `rank`, which counts from zero and must be less than `world_size`.
    pub fn new(rank: u32, world_size: u32) -> Result<Self> {
        if rank >= world_size {
            return Err(Error::invalid(format!("there is no rank {rank} among {world_size}"), "ranks count from zero"));
        }
        Ok(Self { rank, world_size, dims: Vec::new() })
    }

    /// Takes only this rank's part of the tensors that match a name or glob, as `torch.tensor_split` cuts them along
    /// `dim`, or takes them whole if `dim` is `None`. A negative `dim` counts from the last.
    ///
    /// Where several patterns match, the one with the most characters that are not wildcards decides.
    #[must_use]
    pub fn split(mut self, pattern: impl Into<String>, dim: impl Into<Option<i32>>) -> Self {
        self.dims.push((pattern.into(), dim.into()));
        self
    }

    pub(crate) fn rank(&self) -> u32 {
        self.rank
    }

    pub(crate) fn world_size(&self) -> u32 {
        self.world_size
    }

    /// Whether any pattern was given to `split`.
    pub(crate) fn cuts(&self) -> bool {
        !self.dims.is_empty()
    }

    /// This rank's indices along a dimension of this size.
    #[doc(hidden)]
    pub fn share(&self, size: u64) -> Range<u64> {
        let part = self.part(self.rank, size);
        part.start..part.start + part.count
    }

    /// The indices that `rank` gets of a dimension of `size`. If it does not divide evenly, the first ranks get one
    /// more.
    pub(crate) fn part(&self, rank: u32, size: u64) -> Axis {
        let rank = u64::from(rank);
        let per_rank = size / u64::from(self.world_size);
        let remainder = size % u64::from(self.world_size);
        Axis { start: rank * per_rank + rank.min(remainder), count: per_rank + u64::from(rank < remainder), step: 1 }
    }

    /// Compiles the patterns, and orders them so that the one with the most literal characters is tried first.
    pub(crate) fn rules(&self) -> Rules<'_> {
        let mut rules: Vec<_> = self.dims.iter().map(|(text, dim)| (&**text, WildMatch::new(text), *dim)).collect();
        rules.sort_by_key(|(text, ..)| std::cmp::Reverse(text.chars().filter(|c| !"*?".contains(*c)).count()));
        Rules(rules)
    }
}

/// The patterns of a shard, in the order in which they are tried.
pub(crate) struct Rules<'a>(Vec<(&'a str, WildMatch, Option<i32>)>);

impl Rules<'_> {
    /// The dimension along which to cut the tensor, or `None` to load it whole. A scalar is never cut.
    pub(crate) fn dim(&self, info: &TensorInfo) -> Result<Option<usize>> {
        let rule = self.0.iter().find(|(_, glob, _)| glob.matches(info.name()));
        let Some(&(pattern, _, Some(dim))) = rule.filter(|_| !info.shape().is_empty()) else { return Ok(None) };
        let count = info.shape().len() as i32;
        if (-count..count).contains(&dim) {
            return Ok(Some(dim.rem_euclid(count) as usize));
        }
        let pattern = shown(pattern);
        let name = shown(info.name());
        let shape = info.shape();
        Err(Error::invalid(
            format!("`{pattern}` cuts along dimension {dim}, which `{name}` of shape {shape:?} lacks"),
            "narrow the pattern, or add a longer one for that tensor with no dimension",
        ))
    }

    /// Warns of patterns that match nothing, since the tensors that they were meant for would be loaded whole.
    pub(crate) fn unused(&self, tensors: &[TensorInfo]) -> Option<Warning> {
        let unused = self.0.iter().filter(|(_, glob, _)| !tensors.iter().any(|info| glob.matches(info.name())));
        let unused = abridged_list(unused.map(|(pattern, ..)| format!("`{pattern}`")));
        let message = format!("no tensor matches {unused} of the shard's `dims`; a pattern must match a whole name");
        (!unused.is_empty()).then(|| Warning::new("unused_pattern", message))
    }
}
