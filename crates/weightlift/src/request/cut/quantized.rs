//! Checks that a quantised weight and its scales still correspond after they are cut among ranks.
//!
//! GPTQ, AWQ, FP8 and FP4 checkpoints keep scales, zero points and group numbers in separate "companion" tensors. Each
//! element of a companion applies to one block of the weight. Only their names tie them together.

use crate::base::error::{Error, Result};
use crate::base::text::shown;
use crate::request::shard::{Rules, Shard};
use crate::request::tensor::TensorInfo;

/// For each quantisation scheme, the suffix of a weight's name and the suffixes of its companions' names.
const COMPANION_SUFFIXES: [(&str, &[&str]); 4] = [
    ("qweight", &["scales", "qzeros", "g_idx"]),
    ("weight", &["weight_scale", "weight_scale_inv", "weight_zero_point"]),
    ("weight_packed", &["weight_scale", "weight_zero_point", "weight_g_idx"]),
    ("_blocks", &["_scales"]),
];

/// Whether `info` is a companion of size 1 along `dim`. Every rank needs that one value, so it must not be cut.
pub(super) fn is_shared<'a>(info: &TensorInfo, dim: usize, find: impl Fn(&str) -> Option<&'a TensorInfo>) -> bool {
    let has_weight = |(weight, companions): &(&str, &[&str])| {
        let mut stems = companions.iter().filter_map(|suffix| info.name().strip_suffix(suffix));
        stems.any(|stem| find(&format!("{stem}{weight}")).is_some())
    };
    info.shape()[dim] == 1 && COMPANION_SUFFIXES.iter().any(has_weight)
}

/// Fails unless each rank's part of a weight is whole blocks, and matches its part of any companion that is cut too.
pub(super) fn check<'a>(
    weight: &TensorInfo,
    dim: usize,
    shard: &Shard,
    rules: &Rules,
    find: impl Fn(&str) -> Option<&'a TensorInfo>,
) -> Result<()> {
    let stems = COMPANION_SUFFIXES
        .iter()
        .filter_map(|(suffix, companions)| Some((weight.name().strip_suffix(suffix)?, companions)));
    let names = stems.flat_map(|(stem, companions)| companions.iter().map(move |suffix| format!("{stem}{suffix}")));
    let size = weight.shape()[dim];
    for companion in names.filter_map(|name| find(&name)) {
        let refuse = |why: String, hint: &str| {
            let name = shown(weight.name());
            let ranks = shard.world_size();
            let what = format!("cannot cut `{name}` {:?} in {ranks} along dimension {dim}", weight.shape());
            Err(Error::invalid(format!("{what}: `{}` {:?} {why}", shown(companion.name()), companion.shape()), hint))
        };
        // In compressed-tensors, the weight's inputs are its second dimension, while `weight_g_idx` lists them along
        // its only one.
        let companion_dim = if companion.name().ends_with("weight_g_idx") { dim.wrapping_sub(1) } else { dim };
        let cut = rules.dim(companion)?.filter(|&other| companion.shape()[other] > 1);
        if let Some(other) = cut.filter(|&other| other != companion_dim) {
            return refuse(format!("is cut along dimension {other}"), "cut both the same way, or leave that one whole");
        }
        let Some(&count) = companion.shape().get(companion_dim).filter(|&&count| count > 1 && size > 0) else {
            continue;
        };
        for rank in 1..shard.world_size() {
            let at = shard.part(rank, size).start;
            let index = block_starting_at(at, size, count, companion.name().ends_with("_inv"));
            if index.is_none() || cut.is_some() && index != Some(shard.part(rank, count).start) {
                let why =
                    format!("has {count} blocks there, and rank {rank} would start at {at}, out of step with them");
                return refuse(why, "use a number of ranks that divides the blocks, or leave this weight whole");
            }
        }
    }
    Ok(())
}

/// The index of the block that starts at `at`, if any does, when `size` values are divided into `count` blocks.
///
/// The last block may be short, as it often is in FP8 checkpoints. The others' length is then a power of two.
fn block_starting_at(at: u64, size: u64, count: u64, may_be_short: bool) -> Option<u64> {
    let block = size.div_ceil(count).next_power_of_two();
    if (may_be_short || !size.is_multiple_of(count)) && size.div_ceil(block) == count {
        return at.is_multiple_of(block).then_some(at / block);
    }
    let scaled = u128::from(at) * u128::from(count);
    scaled.is_multiple_of(size.into()).then(|| (scaled / u128::from(size)) as u64)
}
