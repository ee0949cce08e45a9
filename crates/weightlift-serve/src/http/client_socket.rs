//! A client's socket, which tells its [`Connection`] when bytes come and when the client stops reading.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::connections::Connection;

/// Dropping it frees the connection's place.
pub(super) struct ClientSocket {
    stream: TcpStream,
    connection: Arc<Connection>,
    is_blocked: bool,
}

impl ClientSocket {
    pub(super) fn new(stream: TcpStream, connection: Arc<Connection>) -> Self {
        let _ = stream.set_nodelay(true);
        // Without these, a client that has vanished would keep its model busy until the socket's buffer is full.
        let _ = sockopt::set_socket_keepalive(&stream, true);
        let _ = sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(10));
        #[cfg(target_os = "linux")]
        let _ = sockopt::set_tcp_user_timeout(&stream, 60_000);
        // By default a write is blocked until a third of a buffer of megabytes is free, so a client on a slow link
        // would look like one that reads nothing.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(64 << 10);
        Self { stream, connection, is_blocked: false }
    }
}

impl Drop for ClientSocket {
    fn drop(&mut self) {
        self.connection.close(None);
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let outcome = Pin::new(&mut self.stream).poll_read(context, buffer);
        if outcome.is_ready() {
            self.connection.received();
        }
        outcome
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    /// The system takes more only once a good part of its buffer is free, so reading a byte at a time does not unblock.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        if self.is_blocked != outcome.is_pending() {
            self.is_blocked = outcome.is_pending();
            self.connection.set_blocked(self.is_blocked);
        }
        outcome
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
