//! The block manifests that lay beside a model when it was opened, and the signs that an upload has begun since.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::{BlockManifest, FileChecksums};
use crate::base::error::{Error, ErrorCode, Result, Warning};
use crate::base::runtime::blocking;
use crate::fetch::transfer::Transfer;
use crate::store::{self, Object};

/// How long an error may be held up by looking for its cause.
const EXPLAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// What was at each path where a block manifest was looked for.
#[derive(Clone, Default)]
pub(crate) struct FoundManifests(BTreeMap<String, Option<Found>>);

#[derive(Clone)]
struct Found {
    object: Arc<Object>,
    /// An error here matters only to a load that verifies.
    manifest: Result<BlockManifest>,
}

impl FoundManifests {
    pub(crate) fn add_absent(&mut self, path: &str) {
        self.0.insert(path.into(), None);
    }

    /// Adds a manifest, given the outcome of reading it. Fails if its upload is unfinished, or may be.
    pub(crate) async fn add(&mut self, transfer: &Transfer, object: Arc<Object>, text: Result<Vec<u8>>) -> Result<()> {
        let manifest = parse(transfer, &object, text).await;
        match &manifest {
            Ok(BlockManifest::Unfinished { .. }) => return Err(unfinished(transfer, &object.path)),
            Ok(BlockManifest::Later(version)) => {
                let url = transfer.store.url(&object.path);
                let message = format!(
                    "{url} is of version {version}, which this weightlift cannot read, so its checksums are not used; \
                     upgrade weightlift"
                );
                transfer.counters.warn(Warning::new("newer_manifest", message));
            }
            Err(error) if error.retryable() => return Err(error.clone()),
            Err(_) => transfer.discard_cached(&object).await,
            Ok(_) => {}
        }
        self.0.insert(object.path.clone(), Some(Found { object, manifest }));
        Ok(())
    }

    /// Fails if one of the manifests is damaged, or could not be read.
    pub(crate) fn check_readable(&self) -> Result<()> {
        self.0.values().flatten().find_map(|found| found.manifest.as_ref().err()).cloned().map_or(Ok(()), Err)
    }

    /// The entry for the file at `path` in the nearest manifest that has one, with that manifest's own file.
    pub(crate) fn entry(&self, path: &str) -> Option<(&Arc<Object>, &Arc<FileChecksums>)> {
        let entries = self.0.values().flatten().filter_map(|Found { object, manifest }| {
            let Ok(BlockManifest::Complete(files)) = manifest else { return None };
            Some((object, files.get(path.strip_prefix(object.path.strip_suffix(super::NAME)?)?)?))
        });
        entries.max_by_key(|(object, _)| object.path.len())
    }

    /// The name and the hash of each file that the manifests list.
    pub(crate) fn listed(&self) -> impl Iterator<Item = (&str, &str)> {
        let complete = self.0.values().flatten().filter_map(|found| match &found.manifest {
            Ok(BlockManifest::Complete(files)) => Some(files),
            _ => None,
        });
        complete.flatten().map(|(name, file)| (name.as_str(), file.sha256.as_str()))
    }

    /// Fails if `now`, a manifest that has just been looked up again, shows that a writer has been at work since.
    ///
    /// Files that were looked up together with it could otherwise belong to another model than the weights.
    pub(crate) async fn check_unchanged(&self, transfer: &Arc<Transfer>, now: &Arc<Object>) -> Result<()> {
        let version = |object: &Object| transfer.store.version_digest(object);
        let before = self.0.get(&now.path);
        if before.and_then(Option::as_ref).is_some_and(|found| version(&found.object) == version(now)) {
            return Ok(());
        }
        let is_as_before = |manifest| match before {
            Some(found) => found.as_ref().is_some_and(|found| found.manifest.as_ref().ok() == Some(manifest)),
            None => true,
        };
        match &parse(transfer, now, transfer.whole(now).await).await {
            Ok(BlockManifest::Unfinished { .. }) => Err(unfinished(transfer, &now.path)),
            Ok(manifest) if *manifest != BlockManifest::Foreign && !is_as_before(manifest) => {
                Err(Error::changed(transfer.store.url(&now.path)))
            }
            Err(error) if error.retryable() => Err(explain(transfer, [&now.path], error.clone()).await),
            _ => Ok(()),
        }
    }

    /// Passes an outcome on. But if a file was replaced by an upload that is still unfinished, the error says that.
    /// So does one for a wrong file that stays in the shared cache.
    pub(crate) async fn explain<T>(&self, transfer: &Transfer, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(error) if error.code() == ErrorCode::Changed => Err(explain(transfer, self.0.keys(), error).await),
            Err(error) if error.code() == ErrorCode::Corrupt => Err(match transfer.shared_tier() {
                Some(tier) => tier.with_hint_to_prune(error),
                None => error,
            }),
            outcome => outcome,
        }
    }
}

/// The error for an unfinished upload if a manifest at one of `paths` now records one, and otherwise `error`.
pub(crate) async fn explain(transfer: &Transfer, paths: impl IntoIterator<Item = &String>, error: Error) -> Error {
    let transfer = &transfer.with_timeout(EXPLAIN_TIMEOUT);
    let mut lookups = Vec::new();
    for path in paths {
        lookups.push(async move {
            let object = Arc::new(transfer.stat_once(path).await.ok()??);
            let manifest = parse(transfer, &object, transfer.whole(&object).await).await;
            matches!(manifest, Ok(BlockManifest::Unfinished { .. })).then(|| unfinished(transfer, path))
        });
    }
    let found = tokio::time::timeout(EXPLAIN_TIMEOUT, join_all(lookups)).await;
    found.into_iter().flatten().flatten().next().unwrap_or(error)
}

async fn parse(transfer: &Transfer, object: &Object, text: Result<Vec<u8>>) -> Result<BlockManifest> {
    let text = text?;
    // A web server may answer a request for a missing file with any page at all.
    if transfer.store.is_web_server() && !BlockManifest::is_named_in(&text) {
        return Ok(BlockManifest::Foreign);
    }
    let url = transfer.store.url(&object.path);
    blocking(move || BlockManifest::parse(&text, &url)).await
}

/// Its code is that of an outage, since it may pass likewise, and a server should keep to the version that it has.
fn unfinished(transfer: &Transfer, manifest_path: &str) -> Error {
    let folder = transfer.store.url(store::split(manifest_path).0);
    Error::new(
        ErrorCode::Unavailable,
        format!("an upload to {folder} is unfinished, so its files may be of two different models"),
        "wait for the push or save to end; if it was stopped, run it again",
    )
}
