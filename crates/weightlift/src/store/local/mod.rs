//! Files on local disks and network mounts.

mod blob;
mod holes;
mod read;
mod residency;
mod stamp_digest;
pub(super) mod write;

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use async_trait::async_trait;
pub(crate) use read::{direct as read_direct, open_direct};
pub(crate) use residency::is_cached;

use super::{Feed, Listing, Medium, Object, Store, Version, join};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::limits;
use crate::base::memory::{Part, lock};
use crate::base::runtime::blocking;
use crate::base::text::{Size, shown};

/// How many files are kept open. Loads go through files in order, so a few are enough however many shards there are.
const MAX_OPEN_FILES: usize = 8;

/// Returns a store rooted at the folder `path`, or at the parent of the file `path`, with the file's name or "".
pub(super) async fn connect(path: PathBuf) -> Result<(Arc<dyn Store>, String)> {
    blocking(move || {
        // A relative path must keep its meaning if the process changes its folder.
        let path = std::path::absolute(&path).map_err(|error| io_error(&path, &error))?;
        let (root, name) = match (path.parent(), path.file_name().and_then(|name| name.to_str())) {
            (Some(parent), Some(name)) if !path.is_dir() => (parent, name),
            _ => (path.as_path(), ""),
        };
        Ok((Arc::new(Local::new(root.components().collect())) as _, name.into()))
    })
    .await
}

/// The files under one folder of the file system.
pub(super) struct Local {
    root: PathBuf,
    open: Arc<OpenFiles>,
}

impl Local {
    pub(super) fn new(root: PathBuf) -> Self {
        Self { root, open: Arc::default() }
    }

    fn locate(&self, path: &str) -> PathBuf {
        if path.is_empty() { self.root.clone() } else { self.root.join(path) }
    }
}

#[async_trait]
impl Store for Local {
    fn url(&self, path: &str) -> String {
        name_of(&self.locate(path))
    }

    fn local_path(&self, path: &str) -> Option<PathBuf> {
        Some(self.locate(path))
    }

    fn usual_medium(&self) -> Medium {
        Medium::Mount
    }

    async fn list(&self, folder: &str, _: Option<&str>) -> Result<Option<Listing>> {
        let full_path = self.locate(folder);
        let folder = folder.to_owned();
        blocking(move || {
            let mut listing = Listing::default();
            let entries = fs::read_dir(&full_path).map_err(|error| io_error(&full_path, &error))?;
            for entry in entries.take(limits::LISTING + 1) {
                let entry = entry.map_err(|error| io_error(&full_path, &error))?;
                let path = join(&folder, &entry.file_name().to_string_lossy());
                match describe(entry.path(), &path) {
                    Some(object) => listing.files.push(object),
                    None => listing.folders.push(path),
                }
            }
            Ok(Some(listing))
        })
        .await
    }

    async fn stat(&self, path: &str) -> Result<Option<Object>> {
        let full_path = self.locate(path);
        let path = path.to_owned();
        blocking(move || match full_path.symlink_metadata().map_err(|error| io_error(&full_path, &error)) {
            Ok(_) => Ok(describe(full_path, &path)),
            Err(error) if error.code() == ErrorCode::NotFound => Ok(None),
            Err(error) => Err(error),
        })
        .await
    }

    async fn read(&self, object: &Arc<Object>, feed: Arc<Feed>) -> Result<()> {
        let open = Arc::clone(&self.open);
        let object = Arc::clone(object);
        blocking(move || {
            let file = open.get(&object)?;
            feed.fill(|parts| {
                let outcome = file.read(parts, feed.medium);
                file.check_unchanged()?;
                outcome.map_err(|error| io_error(&file.stamp.path, &error))
            })
        })
        .await
    }

    async fn medium(&self, object: &Arc<Object>, range: Range<u64>) -> Medium {
        let open = Arc::clone(&self.open);
        let object = Arc::clone(object);
        blocking(move || Ok(open.get(&object)?.medium(range))).await.unwrap_or(Medium::Mount)
    }

    async fn sha256(&self, object: &Object) -> Option<String> {
        let Version::File(Stamp { path, sha256, .. }) = &object.version else { return None };
        let path = path.clone();
        let listed = sha256.clone();
        blocking(move || Ok(listed.or_else(|| blob::sha256(&path)))).await.ok()?
    }
}

/// Makes the object named `path` for the file at `full_path`, following symbolic links. Returns `None` for a folder.
pub(super) fn describe(full_path: PathBuf, path: &str) -> Option<Object> {
    let (size, version) = match fs::metadata(&full_path) {
        Ok(metadata) if metadata.is_dir() => return None,
        Ok(metadata) if metadata.is_file() => (metadata.len(), Version::File(Stamp::new(full_path, &metadata))),
        Ok(_) => {
            let message = format!("{} is a pipe, socket or device", name_of(&full_path));
            (0, Version::Unreadable(Error::new(ErrorCode::NotACheckpoint, message, "save it to a regular file first")))
        }
        Err(error) => {
            (0, Version::Unreadable(broken_link(&full_path, &error).unwrap_or_else(|| io_error(&full_path, &error))))
        }
    };
    Some(Object { path: path.into(), size, version })
}

/// Yields `start`, and then each target in its chain of symbolic links.
fn link_chain(start: &Path) -> impl Iterator<Item = PathBuf> {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    std::iter::successors(Some(start.to_owned()), follow).take(40)
}

/// The error for a dangling symbolic link, or `None` if that is not the cause of `error`.
fn broken_link(link: &Path, error: &io::Error) -> Option<Error> {
    let target = link_chain(link).skip(1).last()?;
    (error.kind() == ErrorKind::NotFound).then(|| {
        Error::new(
            ErrorCode::NotFound,
            format!("{} is a link to {}, which does not exist", name_of(link), name_of(&target)),
            "download the model again; in a container, mount the whole cache folder, with its blobs, not one snapshot",
        )
    })
}

/// A local file's path, with the size, modification time and inode that show whether it has changed.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Stamp {
    path: PathBuf,
    size: u64,
    modified: (i64, i64),
    inode: u64,
    /// The SHA-256 that the Hub lists, if this is a cached copy of a Hub file.
    pub(super) sha256: Option<String>,
}

impl Stamp {
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The size, the time of the last write and the inode.
    pub(crate) fn version(&self) -> FileVersion {
        FileVersion { size: self.size, modified: self.modified, inode: self.inode }
    }

    /// Whether `metadata` is of the same version of the file.
    pub(crate) fn matches(&self, metadata: &Metadata) -> bool {
        self.version() == FileVersion::of(metadata)
    }

    fn new(path: PathBuf, metadata: &Metadata) -> Self {
        Self {
            path,
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            inode: metadata.ino(),
            sha256: None,
        }
    }
}

/// What changes when a local file is written or replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct FileVersion {
    pub(crate) size: u64,
    /// Seconds and nanoseconds.
    modified: (i64, i64),
    pub(crate) inode: u64,
}

impl FileVersion {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        Self { size: metadata.len(), modified: (metadata.mtime(), metadata.mtime_nsec()), inode: metadata.ino() }
    }

    pub(super) fn tag(self) -> String {
        format!("{}-{}.{}-{}", self.size, self.modified.0, self.modified.1, self.inode)
    }
}

/// Returns an error if a local file has a large unwritten hole at its end, or across one of the ascending `boundaries`.
/// It does blocking I/O.
pub(crate) fn find_hole(object: &Object, boundaries: impl Iterator<Item = u64> + Clone) -> Option<Error> {
    let path = object.stamp()?.path();
    let hole = holes::across(&File::open(path).ok()?, object.size, boundaries)?;
    let name = name_of(path);
    let size = Size(hole.end - hole.start);
    Some(Error::new(
        ErrorCode::Truncated,
        format!("{name} is half-downloaded: {size} from byte {} on were never written", hole.start),
        "finish the download, or copy the file again; if those tensors really are zeros, set `verify` to false",
    ))
}

/// The most recently opened files, newest first.
#[derive(Default)]
struct OpenFiles(Mutex<Vec<Arc<OpenFile>>>);

impl OpenFiles {
    fn get(&self, object: &Object) -> Result<Arc<OpenFile>> {
        let Version::File(stamp) = &object.version else { unreachable!("only listed, readable files are read") };
        let find = |open: &[Arc<OpenFile>]| open.iter().find(|file| file.stamp == *stamp).cloned();
        if let Some(file) = find(&lock(&self.0)) {
            return Ok(file);
        }
        let file = Arc::new(OpenFile::new(stamp)?);
        let mut open = lock(&self.0);
        if find(&open).is_none() {
            open.insert(0, Arc::clone(&file));
            open.truncate(MAX_OPEN_FILES);
        }
        Ok(file)
    }
}

/// One version of a local file, open for buffered reads and, on demand, for direct ones.
pub(crate) struct OpenFile {
    stamp: Stamp,
    buffered: File,
    direct: OnceLock<Option<File>>,
    /// Set once a direct read has failed.
    refuses_direct: AtomicBool,
    /// False on FUSE mounts, which may give the same file a new inode number at each lookup.
    stable_inode: bool,
}

impl OpenFile {
    /// Opens a local object's file. It fails if the file has changed since it was listed.
    pub(crate) fn of(object: &Object) -> Result<Self> {
        let Version::File(stamp) = &object.version else { unreachable!("only listed, readable files are read") };
        Self::new(stamp)
    }

    /// Fails if the file has changed. Call it after a read, so that a write during the read is noticed.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        self.check(fs::metadata(&self.stamp.path))
    }

    fn new(stamp: &Stamp) -> Result<Self> {
        let buffered = File::open(&stamp.path).map_err(|error| changed_or_io_error(&stamp.path, &error))?;
        let stable_inode = !rustix::fs::fstatfs(&buffered).is_ok_and(|mount| mount.f_type == 0x6573_5546);
        let file = Self {
            stamp: stamp.clone(),
            buffered,
            direct: OnceLock::new(),
            refuses_direct: false.into(),
            stable_inode,
        };
        file.check(file.buffered.metadata())?;
        Ok(file)
    }

    fn check(&self, metadata: io::Result<Metadata>) -> Result<()> {
        let was = &self.stamp;
        let now = Stamp::new(PathBuf::new(), &metadata.map_err(|error| changed_or_io_error(&was.path, &error))?);
        let same =
            (now.size, now.modified) == (was.size, was.modified) && (now.inode == was.inode || !self.stable_inode);
        if same { Ok(()) } else { Err(Error::changed(name_of(&was.path))) }
    }

    /// The file opened for direct I/O, unless it cannot be, or a direct read has failed.
    pub(crate) fn direct(&self) -> Option<&File> {
        let open = || open_direct(&self.stamp.path).filter(|file| self.check(file.metadata()).is_ok());
        self.direct.get_or_init(open).as_ref().filter(|_| !self.refuses_direct.load(Ordering::Relaxed))
    }

    fn medium(&self, range: Range<u64>) -> Medium {
        match is_cached(&self.buffered, self.stamp.size, range) {
            Some(true) => Medium::PageCache,
            Some(false) if self.direct().is_some() => Medium::Disk,
            _ => Medium::Mount,
        }
    }

    fn read(&self, parts: &mut [Part], medium: Medium) -> io::Result<()> {
        if medium == Medium::Disk
            && let Some(direct) = self.direct()
        {
            // Some mounts open a file for direct I/O and then refuse the reads. A real I/O error will recur in the
            // buffered read below.
            match read_direct(direct, parts) {
                Ok(()) => return Ok(()),
                Err(_) => self.refuses_direct.store(true, Ordering::Relaxed),
            }
        }
        if medium == Medium::PageCache {
            read::cached(&self.buffered, parts)
        } else {
            read::buffered(&self.buffered, parts)
        }
    }
}

fn name_of(path: &Path) -> String {
    shown(&path.to_string_lossy())
}

/// The error for a file that was listed earlier. If it is gone or its handle is stale, it counts as changed.
fn changed_or_io_error(path: &Path, error: &io::Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle => Error::changed(name_of(path)),
        _ => io_error(path, error),
    }
}

fn io_error(path: &Path, error: &io::Error) -> Error {
    let name = name_of(path);
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => Error::new(
            ErrorCode::NotFound,
            format!("{name} does not exist"),
            "check the path, and that its volume is mounted",
        ),
        ErrorKind::PermissionDenied => Error::new(
            ErrorCode::AccessDenied,
            format!("user {} may not read {name}", rustix::process::geteuid().as_raw()),
            "check the owner and mode of the file and of each folder above it",
        ),
        _ if error.raw_os_error() == Some(libc::EMFILE) => Error::new(
            ErrorCode::Io,
            format!("cannot open {name}: {error}"),
            "raise `ulimit -n`, or lower `concurrency`",
        ),
        _ => Error::new(ErrorCode::Io, format!("cannot read {name}: {error}"), "check the path, and its disk or mount"),
    }
}
