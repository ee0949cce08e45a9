//! Opens the version of a model that a run is to serve.

use weightlift::ErrorCode;

use crate::engines::Model;
use crate::failure::{Phase, Result};
use crate::memory;
use crate::model::{Access, OpenedModel, SourceVersions, is_refusal};
use crate::scheduler::{Files, RunHandle};

/// Opens the files and tells the scheduler which they are. It never returns if they are not to be served.
pub(super) async fn open(handle: &RunHandle) -> Result<(OpenedModel, Model)> {
    let (opened, model) = handle.during(Phase::Open, open_wanted_version(handle)).await?;
    let files = Files {
        fingerprint: model.fingerprint.clone(),
        adapters_fingerprint: Some(model.adapters.iter().map(|adapter| adapter.fingerprint.as_str()).collect()),
        version: opened.version(),
        are_cached: opened.is_remote(),
        are_from_outage: opened.is_from_outage(),
        warnings: opened.warnings().collect(),
    };
    handle.opened(model.install.engine, files).await;
    Ok((opened, model))
}

/// Opens what is at the source now. The version last served stands in for it during an outage, and for a run that
/// restores a version which only the cache still has.
///
/// The store is asked even then, so that a model that is gone, or whose access has been withdrawn, does not come back.
async fn open_wanted_version(handle: &RunHandle) -> Result<(OpenedModel, Model)> {
    let versions = SourceVersions::of_model(&handle.spec, &handle.server).await?;
    let open = |access| open_by(handle, access);
    // The cache cannot say whether the source has new files, so a reload that asks only that must hear of an outage.
    if handle.only_looks_for_new_files() {
        return versions.open_at_source(open).await;
    }
    let at_source = versions.open_despite_outage(open).await;
    let is_replaced = handle.restores.is_some()
        && match &at_source {
            Ok((_, model)) => model.fingerprint != handle.restores,
            // In an outage the cache has been tried already, unless an earlier refusal forbids it.
            Err(failure) => !is_refusal(failure) && !failure.is(ErrorCode::Unavailable),
        };
    if is_replaced && let Some(access) = versions.last_served() {
        return open(access).await;
    }
    at_source
}

async fn open_by(handle: &RunHandle, access: Access) -> Result<(OpenedModel, Model)> {
    let launch = &handle.spec.launch;
    let opened = OpenedModel::with_access(launch, &handle.server, handle.last_engine(), access).await?;
    memory::check_weights(&opened.install, launch, opened.weights(), &handle.scheduler.capacities())?;
    // The config and the tokenizer are fetched first. The engine cannot begin without them, and on a slow link they
    // would be delayed by the weights.
    let model = opened.describe(launch).await?;
    Ok((opened, model))
}
