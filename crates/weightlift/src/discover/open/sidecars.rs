//! Reads the small files beside the weights that tell whether they are intact: lists of hashes, block manifests
//! and downloaders' control files.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::time::timeout;

use super::prefetch::Prefetch;
use crate::base::error::{Error, ErrorCode, Fault, Result, Warning};
use crate::base::text::abridged_list;
use crate::discover::resolve::{CONTROL_SUFFIXES, SourceFacts};
use crate::fetch::transfer::Transfer;
use crate::fetch::verify::blocks::{self, FoundManifests};
use crate::fetch::verify::{self, ExpectedHashes, sums};
use crate::format::has_weights_suffix;
use crate::store::{self, Medium, Object};

/// The timeout for looking up an optional file. It is short because some web servers answer every unknown path with a
/// retryable error.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Collects the expected hashes of `objects`, and checks that their downloads and uploads have finished.
///
/// The outer error is for one that is unfinished. The inner one is for a list of hashes that cannot be read, or for one
/// of the `indexes` whose SHA-256, given with it, does not match.
///
/// `known` has the listings and lookups that were made so far, and `root` is the topmost folder to look in.
/// Where the folder was listed, the only requests are those that read a list of hashes which is there.
pub(super) async fn read(
    transfer: &Arc<Transfer>,
    known: &SourceFacts,
    prefetch: &Prefetch,
    root: &str,
    objects: &[Arc<Object>],
    indexes: &[(Arc<Object>, String)],
) -> Result<(FoundManifests, Result<ExpectedHashes>)> {
    let all: Vec<_> = objects.iter().chain(indexes.iter().map(|(index, _)| index)).cloned().collect();
    let mut hashes = ExpectedHashes::of_store(transfer, &all).await;
    let lists = ExpectedHashes::list_paths(root, objects, sums::NAME);
    let manifest_paths = ExpectedHashes::list_paths(root, objects, blocks::NAME);
    let mut controls = Vec::new();
    for object in objects {
        // A look-up that costs a request is made only for a model in one file, and only for aria2, the one downloader
        // that is common enough.
        let needs_no_request = |path: &String| object.is_file() || known.peek(path).is_some();
        let paths = CONTROL_SUFFIXES.iter().map(|suffix| format!("{}{suffix}", object.path));
        controls
            .extend(paths.filter(|path| needs_no_request(path) || (objects.len() == 1 && path.ends_with(".aria2"))));
    }
    let store_has_all_hashes = objects.iter().all(|object| !hashes.of(&object.path).is_empty());
    let short_timeout = transfer.with_timeout(LOOKUP_TIMEOUT);
    let find = |path: &String| {
        let path = path.clone();
        let short_timeout = &short_timeout;
        // A local listing is not atomic: it reads the names first, and each file's version later. An upload that began
        // in between has marked the block manifest as unfinished, so that is looked up again.
        let must_look_again = is_local(transfer) && manifest_paths.contains(&path);
        async move {
            let found = match known.peek(&path) {
                _ if must_look_again => transfer.probe(&path).await.map(|found| found.map(Arc::new)),
                Some(found) => Ok(found),
                None if store_has_all_hashes => Ok(None),
                None => look_up(short_timeout, &path, objects.first()).await.map(|found| found.map(Arc::new)),
            };
            (path, found)
        }
    };
    let mut present = HashMap::new();
    let mut manifests = FoundManifests::default();
    for (path, found) in
        join_all(lists.iter().chain(&manifest_paths).chain(&controls).map(find).collect::<Vec<_>>()).await
    {
        match found {
            // A server that ignores the last part of a path answers with the weights themselves.
            Ok(Some(file)) if known.peek(&path).is_some() || !is_same_size_as_weights(&file, objects) => {
                drop(present.insert(path, file))
            }
            Err(error) if error.retryable() && lists.contains(&path) => {
                let message = format!("the weights are not compared with any {}: {}", sums::NAME, error.message());
                transfer.counters.warn(Warning::new("no_hash", message));
            }
            Err(error) if error.fault().is_some() && manifest_paths.contains(&path) => {
                let message = format!("the weights are not compared with any {}: {}", blocks::NAME, error.message());
                transfer.counters.warn(Warning::new("no_hash", message));
            }
            Ok(None) if manifest_paths.contains(&path) && (!store_has_all_hashes || known.peek(&path).is_some()) => {
                manifests.add_absent(&path);
            }
            _ => {}
        }
    }

    check_finished(transfer, controls.iter().filter_map(|path| present.remove(path)).collect()).await?;
    let lists: Vec<_> = lists.iter().filter_map(|path| present.remove(path)).collect();
    let found: Vec<_> = manifest_paths.iter().filter_map(|path| present.remove(path)).collect();
    let (list_texts, manifest_texts) = tokio::join!(
        try_join_all(lists.iter().map(|list| prefetch.take(transfer, list)).collect::<Vec<_>>()),
        join_all(found.iter().map(|manifest| prefetch.take(transfer, manifest)).collect::<Vec<_>>()),
    );
    for (manifest, text) in found.into_iter().zip(manifest_texts) {
        manifests.add(transfer, manifest, text).await?;
    }
    let checked = async {
        hashes.add_lists(transfer, &lists, list_texts?, &all).await?;
        hashes.add_manifests(transfer, &manifests, &all)?;
        for (index, sha256) in indexes {
            verify::compare(transfer, index, sha256, hashes.of(&index.path)).await?;
        }
        Ok(hashes)
    };
    let checked = manifests.explain(transfer, checked.await).await;
    Ok((manifests, checked))
}

/// The error for an unfinished upload, if that is why opening failed with `error`. A folder that is being written may
/// lack weights, shards or an index, and its files may be replaced at any moment.
///
/// `given` is the source's own path, and `wanted` is that with the options `subfolder` and `file`.
pub(super) async fn explain(
    transfer: &Transfer,
    known: &SourceFacts,
    given: &str,
    wanted: &str,
    error: Error,
) -> Error {
    use ErrorCode::{AccessDenied, InvalidArgument, Unavailable};
    if matches!(error.code(), AccessDenied | InvalidArgument | Unavailable) || transfer.store.commit().is_some() {
        return error;
    }
    let manifest_path =
        |path| store::join(if has_weights_suffix(path) { store::split(path).0 } else { path }, blocks::NAME);
    let mut paths = BTreeSet::from([given, wanted].map(manifest_path));
    if error.code() != ErrorCode::Changed && !is_local(transfer) {
        paths.retain(|path| !matches!(known.peek(path), Some(None)));
    }
    blocks::explain(transfer, &paths, error).await
}

fn is_local(transfer: &Transfer) -> bool {
    transfer.store.usual_medium() != Medium::Network
}

/// Fails if any of `controls` is a downloader's control file, which shows that a download has not finished.
pub(crate) async fn check_finished(transfer: &Arc<Transfer>, controls: Vec<Arc<Object>>) -> Result<()> {
    let mut unfinished = Vec::new();
    for control in &controls {
        // A web server may answer any path, so the content is checked. It is asked only for aria2's control file, which
        // starts with a two-byte version.
        if !transfer.store.is_web_server()
            || (control.size >= 2 && matches!(transfer.bytes(control, 0..2).await?[..], [0, 0 | 1]))
        {
            unfinished.push(store::split(&control.path));
        }
    }
    let Some((folder, _)) = unfinished.first() else { return Ok(()) };
    let names = abridged_list(unfinished.iter().map(|(_, name)| *name));
    let message = format!("a download into {} has not finished, as {names} shows", transfer.store.url(folder));
    let hint = "wait for it, or run it again; if you know that it has finished, remove that control file";
    Err(Error::new(ErrorCode::Truncated, message, hint))
}

/// Looks up a file that may be absent, and is quick with a web server that fails for every path that it does not have.
///
/// A transient failure must not hide a list of hashes. So a failure means "absent" only if it repeats, and comes for a
/// made-up name too, while the server still answers for `weights`.
async fn look_up(transfer: &Transfer, path: &str, weights: Option<&Arc<Object>>) -> Result<Option<Object>> {
    let Some(weights) = weights.filter(|_| transfer.store.is_web_server()) else { return transfer.probe(path).await };
    let stat_once = |path| timeout(LOOKUP_TIMEOUT / 2, transfer.stat_once(path));
    let is_transient = |error: &Error| matches!(error.fault(), Some(Fault::Transient));
    let made_up = format!("{path}.absent");
    match stat_once(path).await {
        Ok(Err(error)) if is_transient(&error) => {
            let answers = join_all([&weights.path, path, &made_up, path, &made_up].map(stat_once)).await;
            if let [Ok(Ok(Some(_))), rest @ ..] = &answers[..]
                && rest.iter().all(|answer| matches!(answer, Ok(Err(error)) if is_transient(error)))
            {
                return Ok(None);
            }
        }
        Ok(Err(error)) if error.retryable() => {}
        Ok(outcome) => return outcome,
        Err(_) => {}
    }
    transfer.probe(path).await
}

/// Whether a remote file has the size of one of the weight files, and so is probably that file under another name.
pub(super) fn is_same_size_as_weights(file: &Object, objects: &[Arc<Object>]) -> bool {
    !file.is_file() && objects.iter().any(|object| object.size == file.size)
}
