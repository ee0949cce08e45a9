//! Finds out who wrote a file that is in a pull's folder already, and whether it has changed since.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ring::digest::{Context, SHA256};

use crate::base::digest::hex;
use crate::fetch::verify::pull_record::RecordedFile;
use crate::store::local::FileVersion;

/// The size up to which a file counts as small.
///
/// If no pull wrote a file and the source gives no hash for it, only a small one is fetched to compare the two. A small
/// file that has shrunk is taken to be edited, not damaged.
pub(super) const MAX_SMALL_FILE_BYTES: u64 = 16 << 20;

/// A file that is in the folder before the pull.
#[derive(Clone)]
pub(super) struct ExistingFile {
    pub(super) version: FileVersion,
    /// Its hash. It is computed only if the file may be one that was pulled, or has the size of the wanted one.
    pub(super) sha256: Option<String>,
    pub(super) provenance: Provenance,
}

/// Who wrote an existing file, and whether it has changed since.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Provenance {
    /// A pull wrote it, and it is unchanged.
    Pulled,
    /// Pulled, and then changed in place without growing, as a fault of the disk would change it.
    Damaged,
    /// A pull wrote it, and someone seems to have changed it on purpose.
    Edited,
    /// No pull wrote it.
    Foreign,
}

/// Describes the file at `path`, if there is one. `entry` is what the folder's record of earlier pulls says of it, and
/// `size` is that of the file which is wanted there.
///
/// Even a file that looks unchanged is hashed, to detect corruption on the disk.
pub(super) fn examine(path: &Path, entry: Option<&RecordedFile>, size: Option<u64>) -> Option<ExistingFile> {
    let metadata = path.symlink_metadata().ok()?;
    let version = FileVersion::of(&metadata);
    let written = entry.and_then(|entry| entry.written);
    let may_be_pulled = entry.is_some() && written.is_none_or(|written| written.size == version.size);
    let sha256 = if metadata.is_file() && (may_be_pulled || size == Some(version.size)) { hash(path) } else { None };
    let is_small = version.size <= MAX_SMALL_FILE_BYTES;
    let provenance = match (entry, written) {
        (None | Some(RecordedFile { adopted: true, .. }), _) => Provenance::Foreign,
        (Some(entry), _) if sha256.as_ref() == Some(&entry.sha256) => Provenance::Pulled,
        (_, Some(written)) if written.inode != version.inode || written.size < version.size => Provenance::Edited,
        // A small file such as a config is shortened on purpose, whereas weights are truncated by accident.
        (_, Some(written)) if written.size > version.size && written.size <= MAX_SMALL_FILE_BYTES => Provenance::Edited,
        (_, None) if is_small && size != Some(version.size) => Provenance::Edited,
        _ => Provenance::Damaged,
    };
    Some(ExistingFile { version, sha256, provenance })
}

/// The file's SHA-256 in hex, or `None` if it cannot be read.
fn hash(path: &Path) -> Option<String> {
    let mut file = File::open(path).ok()?;
    let mut sha256 = Context::new(&SHA256);
    let mut piece = vec![0; 1 << 20];
    while let read @ 1.. = file.read(&mut piece).ok()? {
        sha256.update(&piece[..read]);
    }
    Some(hex(sha256.finish()))
}
