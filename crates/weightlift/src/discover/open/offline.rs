//! Opens a remote source, other than the Hub, from the node cache alone.

use std::sync::Arc;

use super::{OpenMode, Opened, connect, open_in_store};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::runtime::blocking;
use crate::fetch::cache::Lease;
use crate::request::options::{ManifestUse, OpenOptions, TransferSettings};
use crate::store::source::Source;

/// Opens the latest version that is whole in the node cache, and never asks the store.
pub(super) async fn open(
    source: Source,
    mut options: OpenOptions,
    mode: OpenMode,
    tuning: TransferSettings,
) -> Result<Opened> {
    let location = connect(&source, &options, mode).await?;
    let lookup = options.cache()?.and(location.known_versions).map(|versions| (versions, options.clone()));
    let find = move || {
        let Some((versions, options)) = lookup else { return Ok(None) };
        Ok(versions.latest(&Arc::new(Lease::new(&options)?)))
    };
    let Some(manifest) = blocking(find).await? else {
        let message = format!("`local_files_only` is set, and {} is not whole in the node cache", location.name);
        let hint = "load it once with a `cache_dir` and without `local_files_only`, and then give that `cache_dir`";
        return Err(Error::new(ErrorCode::NotFound, message, hint));
    };
    options.manifest = ManifestUse::Replay { manifest: Arc::new(manifest), offline: true };
    open_in_store(source, &options, mode, tuning).await
}
