//! The names that a published file may have.

use std::collections::BTreeSet;

use super::content::OutputFile;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::shown;
use crate::fetch::verify::{blocks, sums};

/// Whether a name stays inside a folder, and is not one that weightlift keeps for itself.
pub(super) fn is_plain_name(name: &str) -> bool {
    let top = name.split('/').next().unwrap_or_default();
    let is_reserved = top.starts_with(".weightlift-") || [sums::NAME, blocks::NAME].contains(&top);
    !is_reserved && crate::store::stays_inside_folder(name)
}

/// Fails for a name that is not plain, that is repeated, or that uses another file as a folder.
pub(super) fn check_names(files: &[OutputFile]) -> Result<()> {
    let all: BTreeSet<_> = files.iter().map(|file| file.name.as_str()).collect();
    let mut seen = BTreeSet::new();
    for OutputFile { name, .. } in files {
        if !is_plain_name(name)
            || !seen.insert(name)
            || name.match_indices('/').any(|(at, _)| all.contains(&name[..at]))
        {
            let message = format!("the model has a file named `{}`, which cannot go into a folder", shown(name));
            return Err(Error::new(ErrorCode::Unsupported, message, "rename it"));
        }
    }
    Ok(())
}
