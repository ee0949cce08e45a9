//! Opens the version of a model that a run is to serve.

use weightlift::ErrorCode;

use crate::engines::Model;
use crate::failure::{Phase, Result};
use crate::memory;
use crate::model::OpenedModel;
use crate::scheduler::{Files, RunHandle};

/// Opens the files and tells the scheduler which they are. It never returns if they are not to be served.
pub(super) async fn open(handle: &RunHandle) -> Result<(OpenedModel, Model)> {
    let (opened, model) = handle.during(Phase::Open, open_wanted_version(handle)).await?;
    let files = Files {
        fingerprint: model.fingerprint.clone(),
        adapters_fingerprint: Some(model.adapters.iter().map(|adapter| adapter.fingerprint.as_str()).collect()),
        version: opened.version(),
        are_cached: opened.is_remote(),
        warnings: opened.warnings().collect(),
    };
    handle.opened(model.install.engine, files).await;
    Ok((opened, model))
}

/// Opens what is at the source now, unless the run restores a version that only the cache still has.
///
/// The store is asked even then, so that a model whose access has been withdrawn does not come back.
async fn open_wanted_version(handle: &RunHandle) -> Result<(OpenedModel, Model)> {
    let launch = &handle.spec.launch;
    let at_source =
        async { describe(handle, OpenedModel::new(launch, &handle.server, handle.last_engine()).await?).await };
    let at_source = at_source.await;
    let is_replaced = handle.restores.is_some()
        && match &at_source {
            Ok((_, model)) => model.fingerprint != handle.restores,
            Err(failure) => !failure.is(ErrorCode::AccessDenied),
        };
    if is_replaced && let Some(cached) = OpenedModel::last_served(launch, &handle.server, handle.last_engine()).await {
        return describe(handle, cached).await;
    }
    at_source
}

async fn describe(handle: &RunHandle, opened: OpenedModel) -> Result<(OpenedModel, Model)> {
    let launch = &handle.spec.launch;
    memory::check_weights(&opened.install, launch, opened.weights(), &handle.scheduler.capacities())?;
    // The config and the tokenizer are fetched first. The engine cannot begin without them, and on a slow link they
    // would be delayed by the weights.
    let model = opened.describe(launch).await?;
    Ok((opened, model))
}
