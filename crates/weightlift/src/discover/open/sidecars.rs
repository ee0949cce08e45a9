//! Reads the small files beside the weights that tell whether they are intact: lists of hashes, and downloaders'
//! control files.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use crate::base::error::{Error, ErrorCode, Fault, Result, Warning};
use crate::base::text::abridged_list;
use crate::discover::resolve::{CONTROL_SUFFIXES, SourceFacts};
use crate::fetch::transfer::Transfer;
use crate::fetch::verify::{self, ExpectedHashes, sums};
use crate::store::{self, Object};

/// The timeout for looking up an optional file. It is short because some web servers answer every unknown path with a
/// retryable error.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Collects the expected hashes of `objects`, and checks that their downloads have finished.
///
/// The outer error is for an unfinished download. The inner one is for a list of hashes that cannot be read, or for one
/// of the `indexes` whose SHA-256, given with it, does not match.
///
/// Where the folder was listed, the only requests are those that read a list of hashes which is there.
pub(super) async fn read(
    transfer: &Arc<Transfer>,
    known: &SourceFacts,
    root: &str,
    objects: &[Arc<Object>],
    indexes: &[(Arc<Object>, String)],
) -> Result<Result<ExpectedHashes>> {
    let all: Vec<_> = objects.iter().chain(indexes.iter().map(|(index, _)| index)).cloned().collect();
    let mut hashes = ExpectedHashes::of_store(transfer, &all).await;
    let lists = ExpectedHashes::list_paths(root, objects);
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
        async move {
            let found = match known.peek(&path) {
                Some(found) => Ok(found),
                None if store_has_all_hashes => Ok(None),
                None => look_up(short_timeout, &path, objects.first()).await.map(|found| found.map(Arc::new)),
            };
            (path, found)
        }
    };
    let mut present = HashMap::new();
    for (path, found) in join_all(lists.iter().chain(&controls).map(find).collect::<Vec<_>>()).await {
        match found {
            // A server that ignores the last part of a path answers with the weights themselves.
            Ok(Some(file)) if known.peek(&path).is_some() || !is_same_size_as_weights(&file, objects) => {
                drop(present.insert(path, file))
            }
            Err(error) if error.retryable() && lists.contains(&path) => {
                let message = format!("the weights are not compared with any {}: {}", sums::NAME, error.message());
                transfer.counters.warn(Warning::new("no_hash", message));
            }
            _ => {}
        }
    }

    check_finished(transfer, controls.iter().filter_map(|path| present.remove(path)).collect()).await?;
    let lists = lists.iter().filter_map(|path| present.remove(path)).collect();
    let checked = async {
        hashes.add_lists(transfer, lists, &all).await?;
        for (index, sha256) in indexes {
            verify::compare(transfer, index, sha256, hashes.of(&index.path)).await?;
        }
        Ok(hashes)
    };
    Ok(checked.await)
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

/// As [`Transfer::probe`], but quick with a web server that fails for every path that it does not have.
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

fn is_same_size_as_weights(file: &Object, objects: &[Arc<Object>]) -> bool {
    !file.is_file() && objects.iter().any(|object| object.size == file.size)
}
