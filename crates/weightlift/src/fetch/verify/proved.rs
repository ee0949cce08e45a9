//! Remembers which versions of files have matched their hashes, so that later loads need not hash them again.
//!
//! For a cached file, this is stored beside its bytes, and for a pulled file in the record that `pull` leaves in its
//! folder. Any other local file gets an empty marker file in the user's cache folder. Losing any of these only means
//! hashing again.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, Metadata};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::pull_record::PullRecord;
use crate::base::digest::short_digest;
use crate::base::env;
use crate::base::error::Result;
use crate::base::runtime::blocking;
use crate::fetch::cache::Proof;
use crate::fetch::transfer::{HeaderChecksums, Transfer};
use crate::store::Object;
use crate::store::local::Stamp;

/// Past this many markers, the older half is removed.
const MAX_MARKERS: usize = 8192;

/// The paths of those `files` that have already matched the SHA-256 paired with them. It does blocking I/O.
///
/// `folder` is the model's folder in the store, and `headers` has the CRC-32 of each header as it was read when the
/// files were opened. A cached file counts only if those were among the bytes that matched.
pub(crate) fn already_verified(
    transfer: &Transfer,
    folder: &str,
    headers: &HeaderChecksums,
    files: &[(Arc<Object>, String)],
) -> HashSet<String> {
    let record = transfer.store.local_path(folder).as_deref().map(PullRecord::read).unwrap_or_default();
    let is_proved = |(object, sha256): &&(Arc<Object>, String)| match object.stamp() {
        Some(stamp) => {
            let name = object.path[folder.len()..].trim_start_matches('/');
            record.proves(name, stamp, sha256) || marker(stamp, sha256).is_some_and(|(path, _)| path.exists())
        }
        None => transfer.has_proof(object, sha256, headers),
    };
    files.iter().filter(is_proved).map(|(object, _)| object.path.clone()).collect()
}

/// Remembers that the file has matched its hash. `began` is the time at which reading it started.
pub(super) async fn add(transfer: &Transfer, object: &Object, proof: Proof, began: SystemTime) -> Result<()> {
    let Some(stamp) = object.stamp().cloned() else {
        transfer.add_proof(object, proof);
        return Ok(());
    };
    blocking(move || {
        remember(&stamp, &proof.sha256, began);
        Ok(())
    })
    .await
}

/// Writes a marker that a local file has this hash, unless the file changed after or just before `began`, when its
/// reading started. It does blocking I/O and ignores failures.
fn remember(stamp: &Stamp, sha256: &str, began: SystemTime) {
    let Some((path, metadata)) = marker(stamp, sha256) else { return };
    // A write within the same tick of the file system's clock would not change the timestamps, so the last change must
    // be at least a tick older than the read. A time with no nanoseconds suggests a coarse clock.
    let tick = Duration::from_millis(if metadata.ctime_nsec() == 0 { 2000 } else { 10 });
    let changed = SystemTime::UNIX_EPOCH + Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
    if let Some(folder) = path.parent().filter(|_| changed + tick <= began) {
        let _ = DirBuilder::new().recursive(true).mode(0o700).create(folder).and_then(|()| File::create(&path));
        prune_markers(folder);
    }
}

/// The path of the marker for this version and hash, and the file's metadata. `None` if the file has changed since it
/// was opened, or if the user has no cache folder.
fn marker(stamp: &Stamp, sha256: &str) -> Option<(PathBuf, Metadata)> {
    let metadata = stamp.path().metadata().ok().filter(|metadata| stamp.matches(metadata))?;
    // The name includes the ctime, since a program can set the mtime back but not the ctime.
    let file = format!("{} {} {}", metadata.dev(), metadata.ino(), metadata.len());
    let written = format!("{}.{:09}", metadata.mtime(), metadata.mtime_nsec());
    let changed = format!("{}.{:09}", metadata.ctime(), metadata.ctime_nsec());
    let name = short_digest(&format!("{file} {written} {changed} {sha256}"));
    Some((env::user_cache()?.join("weightlift/verified").join(name), metadata))
}

/// Removes the oldest markers if there are more than [`MAX_MARKERS`].
fn prune_markers(folder: &Path) {
    let mut markers: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().collect();
    if markers.len() > MAX_MARKERS {
        markers.sort_by_cached_key(|marker| marker.metadata().and_then(|metadata| metadata.modified()).ok());
        markers[..MAX_MARKERS / 2].iter().for_each(|marker| drop(fs::remove_file(marker.path())));
    }
}
