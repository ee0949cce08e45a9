//! The small files beside the weights that bear on their bytes: a list of hashes, and a downloader's control files.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::resolve::{CONTROL_SUFFIXES, Known};
use crate::store::{self, Object};
use crate::text::some_of;
use crate::transfer::Transfer;
use crate::verify::{Offers, sums};
use crate::{Error, ErrorCode, Result, Warning};

/// Some web servers answer every unknown path with an error that is retried, and must not hold up a load for long.
const PATIENCE: Duration = Duration::from_secs(2);

/// Fails if a download of one of the files has not finished. Otherwise gives their hashes, or why those cannot be read.
///
/// Where the folder was listed, it makes no request but to read a list of hashes that is there.
pub(super) async fn read(
    transfer: &Arc<Transfer>,
    known: &Known,
    folder: &str,
    objects: &[Arc<Object>],
) -> Result<Result<Offers>> {
    let mut offers = Offers::of_store(transfer, objects).await;
    let lists = Offers::list_paths(folder, objects);
    let mut controls = Vec::new();
    for object in objects {
        // Each look-up at a server is a request, and only aria2 is common enough for that.
        let is_free = |path: &String| object.is_file() || known.peek(path).is_some();
        let paths = CONTROL_SUFFIXES.iter().map(|suffix| format!("{}{suffix}", object.path));
        controls.extend(paths.filter(|path| is_free(path) || (objects.len() == 1 && path.ends_with(".aria2"))));
    }
    let is_vouched_for = objects.iter().all(|object| !offers.of(&object.path).is_empty());
    let hasty = transfer.with_timeout(PATIENCE);
    let find = |path: &String| {
        let (path, hasty) = (path.clone(), &hasty);
        async move {
            let found = match known.peek(&path) {
                Some(found) => Ok(found),
                None if is_vouched_for => Ok(None),
                None => hasty.probe(&path).await.map(|found| found.map(Arc::new)),
            };
            (path, found)
        }
    };
    let mut present = HashMap::new();
    for (path, found) in join_all(lists.iter().chain(&controls).map(find).collect::<Vec<_>>()).await {
        match found {
            // A server that ignores the last part of a path answers with the weights themselves.
            Ok(Some(file)) if known.peek(&path).is_some() || !is_echo(&file, objects) => {
                drop(present.insert(path, file))
            }
            Err(error) if error.retryable() && lists.contains(&path) => {
                let message = format!("the weights are not compared with any {}: {}", sums::NAME, error.message());
                transfer.counters.warn(Warning::new("no_hash", message));
            }
            _ => {}
        }
    }

    let unfinished: Vec<_> = controls.iter().filter(|path| present.contains_key(*path)).collect();
    if !unfinished.is_empty() {
        let names = some_of(unfinished.iter().map(|path| store::split(path).1));
        let message = format!("a download into {} has not finished, as {names} shows", transfer.store.url(folder));
        let hint = "wait for it, or run it again; if you know that it has finished, remove that control file";
        return Err(Error::new(ErrorCode::Truncated, message, hint));
    }
    let lists = lists.iter().filter_map(|path| present.remove(path)).collect();
    Ok(offers.add_lists(transfer, lists).await.map(|()| offers))
}

fn is_echo(file: &Object, objects: &[Arc<Object>]) -> bool {
    !file.is_file() && objects.iter().any(|object| object.size == file.size)
}
