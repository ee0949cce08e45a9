//! Copies of a source's files in the cache folder, for engines that read files themselves.

use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use weightlift::Checkpoint;
use weightlift::internal::{PullOptions, PullOutcome, Size, refuse_url, short_digest};

use super::quietly;
use crate::failure::{Failure, Result, disk_failure};
use crate::log;
use crate::spec::Source;

const SMALL: &str = "small";

/// Makes the folder that holds the copies and the compile caches, and closes it to other users.
///
/// If it cannot be made, whatever writes there first says so.
pub(crate) fn make_private(cache: &Path) -> weightlift::Result<()> {
    refuse_url("the cache folder", cache)?;
    let folder = cache.join("serve");
    let _ = fs::create_dir_all(cache).and_then(|()| fs::DirBuilder::new().mode(0o700).create(&folder));
    let is_open = || folder.metadata().is_ok_and(|found| found.mode() & 0o077 != 0);
    if is_open() && fs::set_permissions(&folder, fs::Permissions::from_mode(0o700)).is_err() {
        log::warn("", format!("other users can read {}, whose mode this user cannot change", folder.display()));
    }
    Ok(())
}

pub(super) struct Copies {
    /// Holds one folder for the small files, and one for the version of the weights that was copied last.
    root: PathBuf,
    whole: PathBuf,
}

impl Copies {
    pub(super) fn new(cache: &Path, source: &Source, checkpoint: &Checkpoint) -> Self {
        let Source { uri, revision, subfolder, variant, format, .. } = source;
        // A query may be all that tells two models apart. Only a hash of it is kept.
        let key = format!("{:?}", (uri, revision, subfolder, variant, format));
        let (root, version) = (cache.join("serve/models").join(short_digest(&key)), checkpoint.fingerprint());
        Self { whole: root.join(version.as_deref().unwrap_or("latest")), root }
    }

    pub(super) fn whole_folder(&self) -> &Path {
        &self.whole
    }

    pub(super) fn as_source(&self, of: &Source) -> Source {
        Source { uri: self.whole.to_string_lossy().into(), format: of.format.clone(), ..Source::default() }
    }

    pub(super) fn check_room(&self, weights: u64) -> Result<()> {
        let disk = self.root.ancestors().find_map(|path| rustix::fs::statvfs(path).ok()).filter(|it| it.f_blocks > 0);
        let free = disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        if free < weights && !self.whole.exists() {
            let error = io::Error::other(format!("the model takes {}, and {} is free", Size(weights), Size(free)));
            return Err(disk_failure(&self.root, &error));
        }
        Ok(())
    }

    /// Copies what lies beside remote weights. Returns text that changes with those files, and their folder.
    pub(super) async fn small(&self, checkpoint: &Checkpoint) -> Result<(String, PathBuf)> {
        if let Some(folder) = checkpoint.local_folder() {
            return Ok((stamps(&folder), folder));
        }
        let folder = self.root.join(SMALL);
        let files = pull(checkpoint, &folder, false).await?.files;
        Ok((files.iter().map(|file| format!("{} {}\n", file.name, file.sha256)).collect(), folder))
    }

    /// Returns what the source has beside the files that were copied.
    pub(super) async fn whole(&self, checkpoint: &Checkpoint) -> Result<Vec<String>> {
        if !self.whole.exists() {
            for other in fs::read_dir(&self.root).into_iter().flatten().flatten() {
                if other.file_name() != SMALL && other.path() != self.whole {
                    let _ = tokio::fs::remove_dir_all(other.path()).await;
                }
            }
        }
        Ok(pull(checkpoint, &self.whole, true).await?.left_out)
    }
}

async fn pull(checkpoint: &Checkpoint, folder: &Path, weights: bool) -> Result<PullOutcome> {
    checkpoint.pull(folder, PullOptions::own(weights), &quietly()).await.map_err(|error| {
        let mut failure = Failure::from(error);
        if failure.message.contains(&*folder.to_string_lossy()) {
            failure.hint = "free some space there, or set `cache_dir` to a folder that can hold the model".into();
        }
        failure
    })
}

/// Text that changes when a config, a tokenizer or the like does in `folder`.
fn stamps(folder: &Path) -> String {
    const KINDS: [&str; 7] = ["json", "jinja", "txt", "model", "py", "xml", "bin"];
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = files.filter(|path| path.extension().is_some_and(|suffix| KINDS.iter().any(|kind| suffix == *kind)));
    let stamp =
        |path: PathBuf| Some(format!("{:?}", (path.metadata().ok().map(|m| (m.len(), m.modified().ok()))?, path)));
    let mut stamps: Vec<_> = files.filter_map(stamp).collect();
    stamps.sort();
    stamps.concat()
}
