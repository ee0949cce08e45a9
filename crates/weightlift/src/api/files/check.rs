//! Reads every file of a model, and compares it with every hash that the source gives.

use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::pull::companions;
use crate::base::error::{Error, Result};
use crate::base::text::rows;
use crate::discover::open::Origin;
use crate::fetch::transfer::{self, Transfer};
use crate::fetch::verify::blocks::{BlockVerifier, ExpectedBlocks};
use crate::fetch::verify::{ExpectedHashes, FileVerifier};
use crate::request::options::{LoadSettings, Verify};
use crate::store::{Medium, Object};

/// A file that was read to its end, and matched whatever hashes there are for it.
#[derive(Debug, Clone, serde::Serialize)]
pub struct CheckedFile {
    /// Its path from the source's folder.
    pub name: String,
    /// Its size in bytes.
    pub size: u64,
    /// Whether it holds weights.
    pub weights: bool,
    /// Where its hashes came from. With none, nothing is known about its bytes.
    pub hashes: Vec<&'static str>,
}

/// The model's files by name, weights first and then the files beside them, and the hashes that they should have.
pub(crate) async fn files(
    transfer: &Arc<Transfer>,
    origin: &Origin,
) -> Result<(Vec<(String, Arc<Object>)>, ExpectedHashes)> {
    let weights = origin.files.iter().map(|file| (file.name.clone(), Arc::clone(&file.object)));
    let beside = companions::find(transfer, origin).await?;
    let files: Vec<_> = weights.chain(beside.projector).chain(beside.needed).collect();
    let objects: Vec<_> = files.iter().map(|(_, object)| Arc::clone(object)).collect();
    Ok((files, origin.gather_hashes(transfer, &objects).await?))
}

/// Reads `objects` and compares them with their `expected` hashes. Returns the error of each file that fails.
///
/// Several files are read at once, and share the memory limit. Unless the settings verify everything, the checksums of
/// a file's blocks take the place of its SHA-256.
pub(crate) async fn read(
    transfer: &Arc<Transfer>,
    origin: &Origin,
    objects: &[Arc<Object>],
    expected: &ExpectedHashes,
    settings: &LoadSettings,
) -> Vec<Error> {
    let sequential = match objects.first() {
        Some(object) => transfer.medium(object, 0..1).await == Medium::Sequential,
        None => false,
    };
    let at_once = if sequential { 1 } else { (2 * settings.tuning.cores).min(32) };
    let memory = settings.memory_limit;
    // The memory is divided only among the files that are too large for an equal share of it.
    let large_at_once = objects.iter().filter(|object| object.size > memory / at_once as u64).count().clamp(1, at_once);
    let check_file = |object| async move {
        let object: &Arc<Object> = object;
        transfer::readable(object)?;
        let hashes = expected.of(&object.path);
        let memory = memory / large_at_once as u64;
        let medium = transfer.medium(object, 0..object.size).await;
        let reads = match ExpectedBlocks::among(hashes).filter(|_| settings.verify == Verify::Whole) {
            Some(blocks) => {
                let headers = origin.header_checksums.get(&object.path).map_or(&[][..], Vec::as_slice);
                let mut verifier = BlockVerifier::new(transfer, object, blocks.clone(), headers, true, memory);
                verifier.start(Vec::new(), None, medium, object.size).await?
            }
            None => {
                FileVerifier::new(transfer, object, hashes, &origin.header_checksums, memory).finish(medium).await?
            }
        };
        origin.manifests.explain(transfer, transfer::finish(reads).await).await
    };
    let outcomes: Vec<_> =
        stream::iter(objects.iter().map(check_file).collect::<Vec<_>>()).buffered(at_once).collect().await;
    outcomes.into_iter().filter_map(Result::err).collect()
}

/// Combines `errors` into one that names every bad file, or succeeds if there are none. `files` is how many were
/// checked.
pub(crate) fn combine_errors(errors: Vec<Error>, files: usize, url: &str) -> Result<()> {
    match &errors[..] {
        [] => Ok(()),
        [only] => Err(only.clone()),
        [first, ..] => {
            let each = errors
                .iter()
                .map(|error| error.message().lines().next().unwrap_or_default().replace(&format!("{url}/"), ""));
            Err(first
                .clone()
                .map_message(|_| format!("{} of {files} files in {url} fail the check{}", errors.len(), rows(each))))
        }
    }
}
