//! Accepts connections while there is room for them, and serves each in a task of its own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use weightlift::{Error, ErrorCode};

use super::client_socket::ClientSocket;
use super::connections::SPARE_CONNECTIONS;
use super::{App, Front, exchange};
use crate::log;
use crate::scheduler::Scheduler;

/// The most that is buffered for a connection in each direction, which is also the limit on a request's headers.
pub(super) const BUFFER_BYTES: usize = 64 << 10;
/// How late a client's timeout, or a change to the limits, may be noticed.
const SWEEP_INTERVAL: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) async fn listen(host: &str, port: u16) -> weightlift::Result<TcpListener> {
    let bind = async {
        let addresses: Vec<_> = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await?.collect();
        let address = addresses.iter().find(|address| address.is_ipv4()).or(addresses.first());
        let address = *address.ok_or(std::io::ErrorKind::AddrNotAvailable)?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    bind.await.map_err(|error| {
        Error::new(ErrorCode::Io, format!("cannot listen on {host}:{port}: {error}"), "give another port or address")
    })
}

/// Serves until `app.closed`, and returns when the last replies have been sent.
pub(crate) async fn serve(listener: TcpListener, app: App, routes: Router<App>) {
    let routes = routes.with_state(app.clone());
    app.closed.run_until_cancelled(accept(listener, &app.front, routes)).await;
    while !app.front.connections.have_replied() {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

async fn accept(listener: TcpListener, front: &Arc<Front>, routes: Router) {
    let connections = &front.connections;
    loop {
        // Meanwhile new connections wait in the system's queue, where they hold no descriptor.
        while connections.count() >= connections.limit() + SPARE_CONNECTIONS && !connections.evict() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        match listener.accept().await {
            Ok((stream, peer)) => {
                if connections.count() >= connections.limit() && connections.evict() {
                    // This lets the evicted connection's task give its descriptor back.
                    tokio::task::yield_now().await;
                }
                spawn_connection(stream, peer, Arc::clone(front), routes.clone());
            }
            Err(error) => {
                if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) {
                    connections.evict();
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
    }
}

fn spawn_connection(stream: TcpStream, peer: SocketAddr, front: Arc<Front>, routes: Router) {
    let connection = front.connections.add();
    let socket = TokioIo::new(ClientSocket::new(stream, Arc::clone(&connection)));
    let shared = Arc::clone(&connection);
    let service = service_fn(move |request| exchange::answer(request, peer, &shared, &front, routes.clone()));
    let mut http = http1::Builder::new();
    http.header_read_timeout(None).max_buf_size(BUFFER_BYTES);
    connection.set_task(tokio::spawn(http.serve_connection(socket, service)).abort_handle());
}

/// Makes `front` follow the config, and closes the connections whose time is up, from now on.
pub(super) fn enforce_limits(front: Arc<Front>, scheduler: Arc<Scheduler>) {
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    // A request also takes a descriptor to reach its engine. The rest is for fetches, engines and spare connections.
    let affordable = usize::try_from((files - (files / 3).min(1024)) / 2).unwrap_or(usize::MAX);
    let mut wanted = 0;
    let mut sweep = move || {
        let server = scheduler.server();
        if std::mem::replace(&mut wanted, server.max_connections) != wanted && wanted > affordable {
            log::info("", format!("it takes {affordable} connections at once, since `ulimit -n` is only {files}"));
        }
        front.connections.set_limit(wanted.min(affordable));
        front.connections.close_overdue(&server);
        front.access_log.set_enabled(server.access_log);
    };
    sweep();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            sweep();
        }
    });
}
