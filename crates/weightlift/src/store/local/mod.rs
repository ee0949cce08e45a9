//! Files on local disks and network mounts.

mod blob;
mod holes;
mod read;
mod residency;
mod stamp_digest;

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

/// Loads go through files in order, so a few open ones are enough however many shards there are.
const OPEN_FILES: usize = 8;

pub(super) async fn connect(path: PathBuf) -> Result<(Arc<dyn Store>, String)> {
    blocking(move || {
        // A relative path must keep its meaning if the process changes its folder.
        let path = std::path::absolute(&path).map_err(|error| failure(&path, &error))?;
        let (root, name) = match (path.parent(), path.file_name().and_then(|name| name.to_str())) {
            (Some(parent), Some(name)) if !path.is_dir() => (parent, name),
            _ => (path.as_path(), ""),
        };
        Ok((Arc::new(Local::new(root.components().collect())) as _, name.into()))
    })
    .await
}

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
        let (place, folder) = (self.locate(folder), folder.to_owned());
        blocking(move || {
            let mut listing = Listing::default();
            for entry in fs::read_dir(&place).map_err(|error| failure(&place, &error))?.take(limits::LISTING + 1) {
                let entry = entry.map_err(|error| failure(&place, &error))?;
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
        let (place, path) = (self.locate(path), path.to_owned());
        blocking(move || match place.symlink_metadata().map_err(|error| failure(&place, &error)) {
            Ok(_) => Ok(describe(place, &path)),
            Err(error) if error.code() == ErrorCode::NotFound => Ok(None),
            Err(error) => Err(error),
        })
        .await
    }

    async fn read(&self, object: &Arc<Object>, feed: Arc<Feed>) -> Result<()> {
        let (open, object) = (Arc::clone(&self.open), Arc::clone(object));
        blocking(move || {
            let file = open.get(&object)?;
            feed.fill(|parts| {
                let outcome = file.read(parts, feed.medium);
                file.check_unchanged()?;
                outcome.map_err(|error| failure(&file.stamp.path, &error))
            })
        })
        .await
    }

    async fn medium(&self, object: &Arc<Object>, range: Range<u64>) -> Medium {
        let (open, object) = (Arc::clone(&self.open), Arc::clone(object));
        blocking(move || Ok(open.get(&object)?.medium(range))).await.unwrap_or(Medium::Mount)
    }

    async fn sha256(&self, object: &Object) -> Option<String> {
        let Version::File(Stamp { path, sha256, .. }) = &object.version else { return None };
        let (path, listed) = (path.clone(), sha256.clone());
        blocking(move || Ok(listed.or_else(|| blob::sha256(&path)))).await.ok()?
    }
}

/// What is at `place`, after any links, or `None` for a folder.
pub(super) fn describe(place: PathBuf, path: &str) -> Option<Object> {
    let (size, version) = match fs::metadata(&place) {
        Ok(found) if found.is_dir() => return None,
        Ok(found) if found.is_file() => (found.len(), Version::File(Stamp::new(place, &found))),
        Ok(_) => {
            let message = format!("{} is a pipe, socket or device", name_of(&place));
            (0, Version::Unreadable(Error::new(ErrorCode::NotACheckpoint, message, "save it to a regular file first")))
        }
        Err(error) => (0, Version::Unreadable(broken_link(&place, &error).unwrap_or_else(|| failure(&place, &error)))),
    };
    Some(Object { path: path.into(), size, version })
}

/// `start`, and each place that its chain of links goes through.
fn hops(start: &Path) -> impl Iterator<Item = PathBuf> {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    std::iter::successors(Some(start.to_owned()), follow).take(40)
}

fn broken_link(link: &Path, error: &io::Error) -> Option<Error> {
    let target = hops(link).skip(1).last()?;
    (error.kind() == ErrorKind::NotFound).then(|| {
        Error::new(
            ErrorCode::NotFound,
            format!("{} is a link to {}, which does not exist", name_of(link), name_of(&target)),
            "download the model again; in a container, mount the whole cache folder, with its blobs, not one snapshot",
        )
    })
}

/// A file's place, and what shows that it is still the same file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Stamp {
    path: PathBuf,
    size: u64,
    modified: (i64, i64),
    inode: u64,
    /// What the Hub lists for the file that this is a cached copy of.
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

    pub(crate) fn describes(&self, found: &Metadata) -> bool {
        self.version() == FileVersion::of(found)
    }

    fn new(path: PathBuf, found: &Metadata) -> Self {
        Self {
            path,
            size: found.len(),
            modified: (found.mtime(), found.mtime_nsec()),
            inode: found.ino(),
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
    pub(crate) fn of(found: &Metadata) -> Self {
        Self { size: found.len(), modified: (found.mtime(), found.mtime_nsec()), inode: found.ino() }
    }
}

/// The error for a local file with a large hole at its end, or across one of the ascending `boundaries`. It blocks.
pub(crate) fn find_hole(object: &Object, boundaries: impl Iterator<Item = u64>) -> Option<Error> {
    let path = object.stamp()?.path();
    let hole = holes::across(&File::open(path).ok()?, object.size, boundaries)?;
    let (name, size) = (name_of(path), Size(hole.end - hole.start));
    Some(Error::new(
        ErrorCode::Truncated,
        format!("{name} is half-downloaded: {size} from byte {} on were never written", hole.start),
        "finish the download, or copy the file again; if those tensors really are zeros, set `verify` to false",
    ))
}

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
            open.truncate(OPEN_FILES);
        }
        Ok(file)
    }
}

pub(crate) struct OpenFile {
    stamp: Stamp,
    buffered: File,
    direct: OnceLock<Option<File>>,
    refuses_direct: AtomicBool,
    /// FUSE mounts may number the same file anew each time that it is looked up.
    stable_inode: bool,
}

impl OpenFile {
    /// The very file that a local object names.
    pub(crate) fn of(object: &Object) -> Result<Self> {
        let Version::File(stamp) = &object.version else { unreachable!("only listed, readable files are read") };
        Self::new(stamp)
    }

    /// To be called after a read, so that a write during it is noticed.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        self.check(fs::metadata(&self.stamp.path))
    }

    fn new(stamp: &Stamp) -> Result<Self> {
        let buffered = File::open(&stamp.path).map_err(|error| changed_or_failure(&stamp.path, &error))?;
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

    fn check(&self, found: io::Result<Metadata>) -> Result<()> {
        let was = &self.stamp;
        let now = Stamp::new(PathBuf::new(), &found.map_err(|error| changed_or_failure(&was.path, &error))?);
        let same =
            (now.size, now.modified) == (was.size, was.modified) && (now.inode == was.inode || !self.stable_inode);
        if same { Ok(()) } else { Err(Error::changed(name_of(&was.path))) }
    }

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
            // Some mounts open a file for direct I/O and then refuse the reads. A real fault comes again below.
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

fn changed_or_failure(path: &Path, error: &io::Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle => Error::changed(name_of(path)),
        _ => failure(path, error),
    }
}

fn failure(path: &Path, error: &io::Error) -> Error {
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
