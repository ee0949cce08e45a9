//! Keeps a quantised weight and its scales in step when they are cut among ranks.
//!
//! GPTQ, AWQ, FP8 and FP4 checkpoints keep scales, zero points and group numbers in tensors beside the weight, each
//! element of which stands for a block of it. Only their names tie them together.

use crate::base::error::{Error, Result};
use crate::base::text::shown;
use crate::request::shard::{Rules, Shard};
use crate::request::tensor::TensorInfo;

/// How the name of a weight ends, and how those of its companions do.
const FAMILIES: [(&str, &[&str]); 4] = [
    ("qweight", &["scales", "qzeros", "g_idx"]),
    ("weight", &["weight_scale", "weight_scale_inv", "weight_zero_point"]),
    ("weight_packed", &["weight_scale", "weight_zero_point", "weight_g_idx"]),
    ("_blocks", &["_scales"]),
];

/// Whether it is a companion with one value for the whole of this dimension, which every rank then needs.
pub(super) fn is_shared<'a>(info: &TensorInfo, dim: usize, find: impl Fn(&str) -> Option<&'a TensorInfo>) -> bool {
    let has_weight = |(weight, companions): &(&str, &[&str])| {
        let mut stems = companions.iter().filter_map(|end| info.name().strip_suffix(end));
        stems.any(|stem| find(&format!("{stem}{weight}")).is_some())
    };
    info.shape()[dim] == 1 && FAMILIES.iter().any(has_weight)
}

/// Fails unless each rank's part of a weight is whole blocks, and matches its part of any companion that is cut too.
pub(super) fn check<'a>(
    weight: &TensorInfo,
    dim: usize,
    shard: &Shard,
    rules: &Rules,
    find: impl Fn(&str) -> Option<&'a TensorInfo>,
) -> Result<()> {
    let stems = FAMILIES.iter().filter_map(|(end, companions)| Some((weight.name().strip_suffix(end)?, companions)));
    let names = stems.flat_map(|(stem, companions)| companions.iter().map(move |end| format!("{stem}{end}")));
    let size = weight.shape()[dim];
    for companion in names.filter_map(|name| find(&name)) {
        let refuse = |why: String, hint: &str| {
            let (name, ranks) = (shown(weight.name()), shard.world_size());
            let what = format!("cannot cut `{name}` {:?} in {ranks} along dimension {dim}", weight.shape());
            Err(Error::invalid(format!("{what}: `{}` {:?} {why}", shown(companion.name()), companion.shape()), hint))
        };
        // compressed-tensors packs its inputs along the second dimension, and numbers them along the only one.
        let own_dim = if companion.name().ends_with("weight_g_idx") { dim.wrapping_sub(1) } else { dim };
        let cut = rules.dim(companion)?.filter(|&other| companion.shape()[other] > 1);
        if let Some(other) = cut.filter(|&other| other != own_dim) {
            return refuse(format!("is cut along dimension {other}"), "cut both the same way, or leave that one whole");
        }
        let Some(&count) = companion.shape().get(own_dim).filter(|&&count| count > 1 && size > 0) else { continue };
        for rank in 1..shard.world_size() {
            let at = shard.part(rank, size).start;
            let index = index_at(at, size, count, companion.name().ends_with("_inv"));
            if index.is_none() || cut.is_some() && index != Some(shard.part(rank, count).start) {
                let why =
                    format!("has {count} blocks there, and rank {rank} would start at {at}, out of step with them");
                return refuse(why, "use a number of ranks that divides the blocks, or leave this weight whole");
            }
        }
    }
    Ok(())
}

/// Which of `count` blocks starts at `at` of `size`, if one does.
///
/// The last block may be short, as it often is in FP8 checkpoints. The others' length is then a power of two.
fn index_at(at: u64, size: u64, count: u64, may_be_short: bool) -> Option<u64> {
    let block = size.div_ceil(count).next_power_of_two();
    if (may_be_short || !size.is_multiple_of(count)) && size.div_ceil(block) == count {
        return at.is_multiple_of(block).then_some(at / block);
    }
    let scaled = u128::from(at) * u128::from(count);
    scaled.is_multiple_of(size.into()).then(|| (scaled / u128::from(size)) as u64)
}
