//! The Unix socket through which an engine is reached. Only the manager's user can enter its folder.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::http::Uri;
use futures_util::future::BoxFuture;
use hyper_util::rt::TokioIo;
use tempfile::TempDir;
use tokio::net::UnixStream;

use super::leftovers;

/// Some engines treat an address as a Unix socket only if it ends in `.sock`.
const SOCKET_NAME: &str = "engine.sock";
/// A socket's whole path may have 103 bytes on macOS, and 107 on Linux.
const MAX_PARENT_PATH_BYTES: usize = 70;
const FOLDER_PREFIX: &str = "weightlift-";

/// A private temporary folder for one engine's socket, and the record of its shared memory. Dropping this removes it.
pub(super) struct SocketFolder {
    folder: TempDir,
    /// Tells other managers that the folder is in use.
    _lock: File,
}

fn parent_folder() -> PathBuf {
    let usual =
        Some(std::env::temp_dir()).filter(|it| it.is_absolute() && it.as_os_str().len() <= MAX_PARENT_PATH_BYTES);
    usual.unwrap_or_else(|| "/tmp".into())
}

/// Removes what is left of engines whose manager was killed together with their watchdogs, as a container's is.
pub(crate) fn remove_abandoned() {
    for entry in fs::read_dir(parent_folder()).into_iter().flatten().flatten() {
        let folder = entry.path();
        let is_own = |it: fs::Metadata| it.is_dir() && it.uid() == rustix::process::geteuid().as_raw();
        if entry.file_name().to_string_lossy().starts_with(FOLDER_PREFIX)
            && entry.metadata().is_ok_and(is_own)
            && folder.join(leftovers::RECORD).exists()
            && File::open(&folder).is_ok_and(|it| it.try_lock().is_ok())
        {
            leftovers::remove_recorded(&folder);
            let _ = fs::remove_dir_all(&folder);
        }
    }
}

impl SocketFolder {
    pub(super) fn new() -> io::Result<Self> {
        let private = Permissions::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix(FOLDER_PREFIX).permissions(private).tempdir_in(parent_folder())?;
        let lock = File::open(&folder)?;
        // A file system without locks refuses them to `remove_abandoned` too, which then leaves the folder alone.
        let _ = lock.try_lock();
        // This comes after the lock, since only a folder with a record can be taken for abandoned.
        File::create(folder.path().join(leftovers::RECORD))?;
        Ok(Self { folder, _lock: lock })
    }

    pub(super) fn path(&self) -> &Path {
        self.folder.path()
    }

    pub(super) fn socket(&self) -> PathBuf {
        self.path().join(SOCKET_NAME)
    }
}

/// Connects hyper's client to the socket, whatever the address in a request.
#[derive(Clone)]
pub(super) struct Connector(pub(super) Arc<Path>);

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<UnixStream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let path = Arc::clone(&self.0);
        Box::pin(async move {
            loop {
                match UnixStream::connect(&path).await {
                    // Where TCP would wait for room in the listener's queue, a Unix socket refuses at once.
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        tokio::time::sleep(std::time::Duration::from_millis(2)).await;
                    }
                    outcome => return outcome.map(TokioIo::new),
                }
            }
        })
    }
}
