//! Remembers which versions of files have matched their hashes, so that no later load pays for that again.
//!
//! A cached file's proof lies beside its bytes, and a pulled file's in its folder's record. Any other local file leaves
//! an empty marker in the user's cache folder. Losing any of these only costs another hash.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, Metadata};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::pull_record::PullRecord;
use crate::base::digest::short_digest;
use crate::base::env;
use crate::fetch::transfer::{HeaderChecksums, Transfer};
use crate::store::Object;
use crate::store::local::Stamp;

/// Past this many markers, the older half is removed.
const MOST_MARKERS: usize = 8192;

/// The paths of those files that are known to have the hash given with them. It blocks.
///
/// `folder` is the model's folder in the store, and `headers` is what was read of the files when they were opened.
pub(crate) fn among(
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

/// Notes that a local file, whose reading began at `began`, has this hash. It blocks.
pub(super) fn remember(stamp: &Stamp, sha256: &str, began: SystemTime) {
    let Some((path, found)) = marker(stamp, sha256) else { return };
    // A write within the same tick of the file system's clock would leave the times as they are.
    let tick = Duration::from_millis(if found.ctime_nsec() == 0 { 2000 } else { 10 });
    let changed = SystemTime::UNIX_EPOCH + Duration::new(found.ctime().max(0) as u64, found.ctime_nsec() as u32);
    if let Some(folder) = path.parent().filter(|_| changed + tick <= began) {
        let _ = DirBuilder::new().recursive(true).mode(0o700).create(folder).and_then(|()| File::create(&path));
        trim(folder);
    }
}

/// Where the marker of this version would be, unless the file has changed since it was opened.
fn marker(stamp: &Stamp, sha256: &str) -> Option<(PathBuf, Metadata)> {
    let found = stamp.path().metadata().ok().filter(|found| stamp.describes(found))?;
    // No program can set the time of the last change back, as it can that of the last write.
    let file = format!("{} {} {}", found.dev(), found.ino(), found.len());
    let written = format!("{}.{:09}", found.mtime(), found.mtime_nsec());
    let changed = format!("{}.{:09}", found.ctime(), found.ctime_nsec());
    let name = short_digest(&format!("{file} {written} {changed} {sha256}"));
    Some((env::user_cache()?.join("weightlift/verified").join(name), found))
}

fn trim(folder: &Path) {
    let mut markers: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().collect();
    if markers.len() > MOST_MARKERS {
        markers.sort_by_cached_key(|marker| marker.metadata().and_then(|found| found.modified()).ok());
        markers[..MOST_MARKERS / 2].iter().for_each(|marker| drop(fs::remove_file(marker.path())));
    }
}
