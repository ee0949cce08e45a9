//! What a file's name says about its part in a model.

use crate::discover::resolve::{PIPELINE_INDEX, is_index};
use crate::format::has_weights_suffix;

pub(super) const CONFIGS: [&str; 4] = ["config.json", "params.json", "adapter_config.json", PIPELINE_INDEX];

pub(super) fn is_weights(name: &str) -> bool {
    has_weights_suffix(name) || is_index(name)
}

/// Whether an engine starts from this file, and so finds no model while it is absent.
pub(super) fn is_entry_point(name: &str) -> bool {
    is_index(name) || CONFIGS.contains(&name)
}

/// The name without its `-00001-of-00003`, which is the same for all the ways to split one file.
pub(super) fn unsharded(name: &str) -> String {
    let is_digit = |c: char| c.is_ascii_digit();
    let parts = name.rsplit_once("-of-").and_then(|(before, after)| {
        Some((before.trim_end_matches(is_digit).strip_suffix('-')?, after.trim_start_matches(is_digit)))
    });
    parts.map_or_else(|| name.into(), |(stem, suffix)| format!("{stem}{suffix}"))
}
