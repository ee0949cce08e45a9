//! What is done for every request, whatever its route: it gets an id, is counted while it lasts, and is logged.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};
use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Request, Response, header};
use axum::response::IntoResponse;
use bytes::Bytes;
use hyper::body::{Frame, Incoming, SizeHint};
use tower_service::Service;
use weightlift::ErrorCode;

use super::Front;
use super::access_log::AccessRecord;
use super::connections::{Connection, SPARE_CONNECTIONS, Stage};
use crate::failure::Failure;
use crate::scheduler::Refusal;
use crate::support::lock;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const LONGEST_REQUEST_ID: usize = 128;
/// The routes of health checks, which answer at once. They are never refused for lack of room, nor logged.
const PROBES: [&str; 5] = ["/health", "/ready", "/ping", "/v2/health/live", "/v2/health/ready"];

/// An extension of a reply that the manager has refused, with the error's code.
#[derive(Clone)]
pub(super) struct RefusalCode(pub(super) String);

/// One request and its reply. It is an extension of the request, and is logged when the last reference to it goes.
pub(super) struct Exchange {
    pub(super) connection: Arc<Connection>,
    front: Arc<Front>,
    record: Mutex<AccessRecord>,
    is_logged: bool,
}

impl Exchange {
    pub(super) fn of(head: &Parts) -> Result<&Arc<Self>, Refusal> {
        Ok(head.extensions.get().ok_or_else(|| Failure::bug("a request did not come through the listener"))?)
    }

    /// What the access log is to say of it.
    pub(super) fn record(&self) -> MutexGuard<'_, AccessRecord> {
        lock(&self.record)
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if !self.is_logged {
            return;
        }
        let mut record = std::mem::take(&mut *self.record());
        if record.status.is_none() || record.was_abandoned {
            record.code = Some(match self.connection.stage() {
                Stage::Closed(Some(reason)) => reason.into(),
                _ => "client_closed".into(),
            });
        }
        self.front.access_log.add(record);
    }
}

/// The refusal of a request for which `max_connections` leaves no room.
pub(super) fn too_many_requests(limit: usize) -> Refusal {
    let message = format!("the server has {limit} requests under way already");
    let hint = "try again later, or raise `max_connections` and `ulimit -n`";
    Failure::new(ErrorCode::Unavailable, message, hint).into()
}

/// Answers a request with `routes`.
pub(super) fn answer(
    mut request: Request<Incoming>,
    peer: SocketAddr,
    connection: &Arc<Connection>,
    front: &Arc<Front>,
    mut routes: Router,
) -> impl Future<Output = Result<Response<ReplyBody>, Infallible>> + use<> {
    let arrived = Instant::now();
    connection.enter(Stage::Reply, arrived);
    let id = request_id(request.headers().get(REQUEST_ID));
    let path = request.uri().path();
    let is_probe = PROBES.contains(&path);
    let is_logged = !is_probe && path != "/metrics" && front.access_log.is_enabled();
    let record = Mutex::new(AccessRecord::new(id.clone(), request.method().clone(), path, peer.ip(), arrived));
    let exchange =
        Arc::new(Exchange { connection: Arc::clone(connection), front: Arc::clone(front), record, is_logged });
    request.headers_mut().insert(REQUEST_ID, id.clone());
    request.extensions_mut().insert(ConnectInfo(peer));
    request.extensions_mut().insert(Arc::clone(&exchange));

    // Inference is refused at the limit itself. So operators and scrapes get half of the spare places, and probes all.
    let has_room = is_probe || front.connections.requests() <= front.connections.limit() + SPARE_CONNECTIONS / 2;
    let routed = has_room.then(|| routes.call(request));
    async move {
        let connections = &exchange.front.connections;
        let mut response = match routed {
            Some(routed) => routed.await?,
            None => too_many_requests(connections.limit()).into_response(),
        };
        response.headers_mut().insert(REQUEST_ID, id);
        if connections.count() > connections.limit() {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        let mut record = exchange.record();
        record.status = Some(response.status().as_u16());
        record.code = response.extensions_mut().remove().map(|RefusalCode(code)| code);
        drop(record);
        Ok(response.map(|body| ReplyBody { body, exchange, bytes: 0 }))
    }
}

/// The client's id if it is fit for a log, or else a new one.
fn request_id(given: Option<&HeaderValue>) -> HeaderValue {
    let is_fit = |id: &&[u8]| {
        (1..=LONGEST_REQUEST_ID).contains(&id.len())
            && id.iter().all(|it| it.is_ascii_graphic() && !b"\"\\".contains(it))
    };
    // It is copied, since the original keeps the connection's whole buffer from being used again.
    let id = given.map(HeaderValue::as_bytes).filter(is_fit).and_then(|id| HeaderValue::from_bytes(id).ok());
    id.unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)).try_into().expect("digits are valid in a header"))
}

/// A reply's body, whose end is that of its exchange.
pub(super) struct ReplyBody {
    body: Body,
    exchange: Arc<Exchange>,
    bytes: u64,
}

impl hyper::body::Body for ReplyBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        if let Poll::Ready(Some(Ok(frame))) = &polled {
            self.bytes += frame.data_ref().map_or(0, Bytes::len) as u64;
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for ReplyBody {
    fn drop(&mut self) {
        self.exchange.record().bytes = self.bytes;
        self.exchange.connection.enter(Stage::KeptAlive, Instant::now());
    }
}
