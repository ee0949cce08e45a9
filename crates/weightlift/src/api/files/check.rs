//! Reads every file of a model, and compares it with every hash on offer.

use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::pull::companions;
use crate::base::error::{Error, Result};
use crate::base::text::rows;
use crate::discover::open::Origin;
use crate::fetch::transfer::{self, Transfer};
use crate::fetch::verify::{ExpectedHashes, FileVerifier};
use crate::request::options::LoadSettings;
use crate::store::{Medium, Object};

/// A file that was read to its end, and matched whatever hashes there are for it.
#[derive(Debug, Clone, serde::Serialize)]
pub struct Checked {
    /// Its path from the source's folder.
    pub name: String,
    /// Its size in bytes.
    pub size: u64,
    /// Whether it holds weights.
    pub weights: bool,
    /// Where its hashes came from. With none, nothing is known about its bytes.
    pub hashes: Vec<&'static str>,
}

/// The files of the model: its weights, then what lies beside them.
pub(crate) async fn files(
    transfer: &Arc<Transfer>,
    origin: &Origin,
) -> Result<(Vec<(String, Arc<Object>)>, ExpectedHashes)> {
    let weights = origin.files.iter().map(|file| (file.name.clone(), Arc::clone(&file.object)));
    let beside = companions::find(transfer, origin).await?;
    let files: Vec<_> = weights.chain(beside.projector).chain(beside.needed).collect();
    let objects: Vec<_> = files.iter().map(|(_, object)| Arc::clone(object)).collect();
    Ok((files, ExpectedHashes::gather(transfer, &origin.root, &objects).await?))
}

/// How many files to read at once, and in how much memory.
pub(crate) fn room(settings: &LoadSettings) -> (usize, u64) {
    ((2 * settings.tuning.cores).min(32), settings.memory_limit)
}

/// Reads these files, `at_once` of them at a time in `memory` bytes, and returns the faults.
pub(crate) async fn read(
    transfer: &Arc<Transfer>,
    origin: &Origin,
    (objects, offers): (&[Arc<Object>], &ExpectedHashes),
    (at_once, memory): (usize, u64),
) -> Vec<Error> {
    let sequential = match objects.first() {
        Some(object) => transfer.medium(object, 0..1).await == Medium::Sequential,
        None => false,
    };
    let at_once = if sequential { 1 } else { at_once };
    let sharing = objects.iter().filter(|object| object.size > memory / at_once as u64).count().clamp(1, at_once);
    let one = |object| async move {
        let object: &Arc<Object> = object;
        transfer::readable(object)?;
        let verifier = FileVerifier::new(
            transfer,
            object,
            offers.of(&object.path),
            &origin.header_checksums,
            memory / sharing as u64,
        );
        transfer::finish(verifier.finish(transfer.medium(object, 0..object.size).await).await?).await
    };
    let outcomes: Vec<_> = stream::iter(objects.iter().map(one).collect::<Vec<_>>()).buffered(at_once).collect().await;
    outcomes.into_iter().filter_map(Result::err).collect()
}

/// One error that names every bad file.
pub(crate) fn verdict(errors: Vec<Error>, files: usize, url: &str) -> Result<()> {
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
