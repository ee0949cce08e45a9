//! Reads a request's body, within the limits on its size, its time and the memory of all bodies.

use std::ops::Range;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::request::Parts;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Body as _;
use weightlift::ErrorCode;
use weightlift::internal::Size;

use super::body_memory::{BodyMemory, BodyPermit};
use super::connections::{Connection, STALL_GRACE, Stage};
use super::exchange::{Exchange, too_many_requests};
use super::{App, Front, bad_request, refuse};
use crate::failure::Failure;
use crate::scheduler::Refusal;
use crate::spec::Server;

/// A client does not read the reply until it has sent its whole body. So that it sees the error, this much of a body
/// past the limit is read and dropped.
const MAX_DISCARDED_BYTES: u64 = 64 << 20;
/// In bytes a second. A body may fall behind this pace by `client_timeout`, and gains nothing by being ahead of it.
const SLOWEST_RATE: u64 = 8 << 10;
/// glibc keeps freed blocks of up to 32 MiB for each thread, so large bodies would leave far more behind than their
/// limit. Those above the first size reserve the second, which takes no memory until written, and is always given back.
const LARGEST_ON_HEAP: usize = 2 << 20;
const ALWAYS_MAPPED: usize = 33 << 20;

/// A whole body, which counts against `max_body_memory` for as long as it is held.
pub(crate) struct RequestBody {
    bytes: Bytes,
    permit: BodyPermit,
}

impl std::ops::Deref for RequestBody {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl RequestBody {
    /// Puts `text` in place of `range`. A large body is changed where it is, and not copied.
    pub(super) fn replace(&mut self, range: Range<usize>, text: &str) {
        let mut bytes = Vec::from(std::mem::take(&mut self.bytes));
        bytes.reserve_exact(text.len().saturating_sub(range.len()));
        bytes.splice(range, text.bytes());
        self.bytes = bytes.into();
    }

    pub(super) fn into_bytes(self) -> Bytes {
        self.permit.attach(self.bytes)
    }
}

/// Reads the body of an inference request, unless there is no room for that.
pub(crate) async fn read(app: &App, head: &Parts, mut body: Body) -> Result<RequestBody, Refusal> {
    let connection = &Exchange::of(head)?.connection;
    let server = app.scheduler.server();
    let outcome = collect(&mut body, connection, &app.front, &server).await;
    if outcome.as_ref().is_err_and(|refusal| refusal.status != StatusCode::REQUEST_TIMEOUT) {
        connection.enter(Stage::Headers, Instant::now());
        discard(body, server.max_body.saturating_add(MAX_DISCARDED_BYTES)).await;
    }
    connection.enter(Stage::Reply, Instant::now());
    outcome
}

async fn collect(
    body: &mut Body,
    connection: &Connection,
    front: &Front,
    server: &Server,
) -> Result<RequestBody, Refusal> {
    if front.connections.requests() > front.connections.limit() {
        return Err(too_many_requests(front.connections.limit()));
    }
    if body.size_hint().lower() > server.max_body {
        return Err(too_large(server));
    }
    let longest = usize::try_from(body.size_hint().upper().unwrap_or(server.max_body)).unwrap_or(usize::MAX);
    let mut permit = BodyPermit::new(&front.body_memory);
    let (mut collected, mut capacity) = (Vec::new(), 0);
    let mut behind_since = Instant::now();
    let bytes = loop {
        connection.enter(Stage::Body, behind_since);
        let held = Some(&*front.body_memory).filter(|_| !permit.is_empty());
        let frame = tokio::select! {
            biased;
            frame = body.frame() => frame,
            refusal = stalled(behind_since, server.client_timeout, held) => return Err(refusal),
        };
        let Some(frame) = frame else { break Bytes::from(collected) };
        let frame = frame.map_err(|_| bad_request("the request's body was cut short", "send it again"))?;
        let data = frame.into_data().unwrap_or_default();
        let size = collected.len() + data.len();
        if size as u64 > server.max_body {
            return Err(too_large(server));
        }
        if collected.is_empty() && body.is_end_stream() {
            break data;
        }
        // Memory is taken as the bytes come, since a `Content-Length` costs its sender nothing.
        if size > capacity {
            capacity = (2 * capacity).min(longest).max(size);
            let began = Instant::now();
            connection.enter(Stage::Reply, began);
            if !permit.grow(capacity, server.body_memory()).await {
                return Err(no_memory(server));
            }
            behind_since += began.elapsed();
            let reserved = if capacity > LARGEST_ON_HEAP { capacity.max(ALWAYS_MAPPED) } else { capacity };
            collected.reserve_exact(reserved - collected.len());
        }
        collected.extend_from_slice(&data);
        let earned = Duration::from_secs_f64(data.len() as f64 / SLOWEST_RATE as f64);
        behind_since = (behind_since + earned).min(Instant::now());
    };
    let mut body = RequestBody { bytes, permit };
    // Files that Windows programs save often start with a byte-order mark.
    if body.starts_with(b"\xef\xbb\xbf") {
        body.replace(0..3, "");
    }
    Ok(body)
}

/// Returns when a body is to be given up: after `timeout`, or sooner if it has a share of `held` that others need.
async fn stalled(since: Instant, timeout: Duration, held: Option<&BodyMemory>) -> Refusal {
    let is_needed = async {
        let Some(memory) = held else { return std::future::pending().await };
        tokio::time::sleep_until((since + STALL_GRACE).into()).await;
        memory.shortage.notified().await;
    };
    let (message, hint) = match tokio::time::timeout(timeout.saturating_sub(since.elapsed()), is_needed).await {
        Ok(()) => ("the request's body stalled while others needed its memory", "send it again"),
        Err(_) => ("the request's body came too slowly", "send it again, or raise `client_timeout`"),
    };
    refuse(StatusCode::REQUEST_TIMEOUT, ErrorCode::Unavailable, message, hint)
}

/// Drops up to `limit` bytes. It stops early if the client would not get to its end, or is waiting for the reply.
async fn discard(mut body: Body, mut limit: u64) {
    while body.size_hint().lower() <= limit
        && let Ok(Some(Ok(frame))) = tokio::time::timeout(STALL_GRACE, body.frame()).await
        && let Some(left) = limit.checked_sub(frame.data_ref().map_or(0, Bytes::len) as u64)
    {
        limit = left;
    }
}

fn too_large(server: &Server) -> Refusal {
    let message = format!("the request's body is larger than {}", Size(server.max_body));
    refuse(StatusCode::PAYLOAD_TOO_LARGE, ErrorCode::TooLarge, message, "send less, or raise `max_body`")
}

fn no_memory(server: &Server) -> Refusal {
    let message =
        format!("the bodies of other requests fill the {} that there is for them", Size(server.body_memory()));
    Failure::new(ErrorCode::Unavailable, message, "try again later, or raise `max_body_memory`").into()
}
