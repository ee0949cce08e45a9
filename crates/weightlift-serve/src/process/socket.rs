//! The Unix socket through which an engine is reached. Only the manager's user can enter its folder.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::http::Uri;
use futures_util::future::BoxFuture;
use hyper_util::rt::TokioIo;
use tempfile::TempDir;
use tokio::net::UnixStream;

/// Some engines treat an address as a Unix socket only if it ends in `.sock`.
const SOCKET_NAME: &str = "engine.sock";
/// A socket's whole path may have 103 bytes on macOS, and 107 on Linux.
const MAX_PARENT_PATH_BYTES: usize = 70;

/// A private temporary folder for one engine's socket. Dropping this removes it.
pub(super) struct SocketFolder(TempDir);

impl SocketFolder {
    pub(super) fn new() -> io::Result<Self> {
        let usual =
            Some(std::env::temp_dir()).filter(|it| it.is_absolute() && it.as_os_str().len() <= MAX_PARENT_PATH_BYTES);
        let parent = usual.unwrap_or_else(|| "/tmp".into());
        let made = tempfile::Builder::new()
            .prefix("weightlift-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent);
        made.map(Self)
    }

    pub(super) fn path(&self) -> &Path {
        self.0.path()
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
