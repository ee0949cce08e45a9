//! Forwards a request to its model's engine, and streams the reply back.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::Response;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Incoming};

use super::events::EventFilter;
use super::{App, body, error_body};
use crate::process::Endpoint;
use crate::scheduler::{Refusal, Ticket};

/// Headers that describe one connection and not the message, so a proxy does not pass them on.
const HOP_BY_HOP_HEADERS: [&str; 7] =
    ["connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"];
/// Request headers that an engine does not get: credentials, and those that the manager has already acted on.
const WITHHELD_HEADERS: [&str; 9] = [
    "accept-encoding",
    "authorization",
    "content-length",
    "cookie",
    "expect",
    "host",
    "origin",
    "proxy-authorization",
    "x-api-key",
];

/// The limit on an error's body, or on one event of a stream. Each is buffered whole to take secrets out of it.
const MAX_BUFFERED_BYTES: usize = 256 << 20;

pub(crate) async fn forward(State(app): State<App>, request: Request) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    let mut headers = head.headers;
    let mut body = body::read(body, app.scheduler.server().max_body).await?;
    let is_form = body::is_form(&headers);
    let name = body::model(&body, is_form)?;
    let (mut ticket, endpoint) = app.scheduler.admit(name.as_deref()).await?;

    let adapter = endpoint.adapters.iter().position(|adapter| Some(adapter) == ticket.adapter.as_ref());
    if !is_form {
        // `curl -d` labels a JSON body as a URL-encoded form, which an engine would refuse.
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Some(field) = endpoint.engine.adapter_field(endpoint.adapters.len(), adapter) {
            body = body::with_field(&body, field.name, &field.value.to_string())?;
        }
    }
    HOP_BY_HOP_HEADERS.iter().chain(&WITHHELD_HEADERS).for_each(|name| drop(headers.remove(*name)));
    let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
    let Some(response) = endpoint.send(head.method, target, headers, body).await else {
        ticket.status = Some(StatusCode::BAD_GATEWAY.as_u16());
        return Err(Refusal::new(StatusCode::BAD_GATEWAY, endpoint.why_broken().await));
    };

    let (mut head, upstream) = response.into_parts();
    HOP_BY_HOP_HEADERS.iter().chain(&["access-control-allow-origin"]).for_each(|name| drop(head.headers.remove(*name)));
    let is_stream = is_event_stream(&head.headers);
    if is_stream {
        head.headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
        head.headers.remove(header::CONTENT_LENGTH);
    }
    ticket.status = Some(head.status.as_u16());
    if head.status.is_client_error() || head.status.is_server_error() {
        let Ok(reply) = Limited::new(upstream, MAX_BUFFERED_BYTES).collect().await else {
            ticket.status = Some(StatusCode::BAD_GATEWAY.as_u16());
            return Err(Refusal::new(StatusCode::BAD_GATEWAY, endpoint.why_broken().await));
        };
        head.headers.remove(header::CONTENT_LENGTH);
        let secrets = Arc::clone(&endpoint.secrets);
        // An engine may repeat a large request in its error, so the filter runs off the async threads.
        let hide = move || secrets.hide_in_reply(&String::from_utf8_lossy(&reply.to_bytes()));
        return Ok(Response::from_parts(head, tokio::task::spawn_blocking(hide).await.unwrap_or_default().into()));
    }
    let relay = Relay { upstream, endpoint, ticket, events: is_stream.then(EventFilter::default) };
    let chunks = futures_util::stream::unfold(Some(relay), async |relay| relay?.next().await);
    Ok(Response::from_parts(head, Body::from_stream(chunks)))
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

/// Passes an engine's reply on. Its ticket keeps the model running until the reply ends or the client goes away.
struct Relay {
    upstream: Incoming,
    endpoint: Arc<Endpoint>,
    ticket: Ticket,
    /// Present if the reply is a stream of server-sent events.
    events: Option<EventFilter>,
}

impl Relay {
    /// Returns the next chunk, and the relay itself if more may follow.
    async fn next(mut self) -> Option<(std::io::Result<Bytes>, Option<Self>)> {
        if let Ok(frame) = self.upstream.frame().await.transpose() {
            self.endpoint.count_reply();
            let is_last = frame.is_none() || self.upstream.is_end_stream();
            let mut chunk = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
            if let Some(events) = &mut self.events {
                let mut passed = events.push(&chunk, &self.endpoint.secrets);
                if is_last || events.buffered_bytes() > MAX_BUFFERED_BYTES {
                    passed.extend(events.flush(&self.endpoint.secrets));
                }
                chunk = passed.into();
            }
            return Some((Ok(chunk), (!is_last).then_some(self)));
        }
        self.ticket.status = Some(StatusCode::BAD_GATEWAY.as_u16());
        if self.events.is_none() {
            return Some((Err(std::io::ErrorKind::UnexpectedEof.into()), None));
        }
        // The status has been sent, so the error goes as an event, for which OpenAI's clients raise.
        let error = error_body(StatusCode::BAD_GATEWAY, &self.endpoint.why_broken().await);
        Some((Ok(format!("data: {error}\n\n").into()), None))
    }
}
