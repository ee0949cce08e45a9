//! Forwards a request to its model's engine, and streams the reply back.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::response::Response;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Incoming};

use super::body::{self, RequestBody};
use super::body_memory::BodyPermit;
use super::events::EventFilter;
use super::exchange::Exchange;
use super::{App, error_body, form, ignored_fields, json};
use crate::process::Endpoint;
use crate::scheduler::{Refusal, Ticket};

/// Headers that describe one connection and not the message, so a proxy does not pass them on.
static HOP_BY_HOP_HEADERS: [HeaderName; 7] = [
    header::CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    header::TE,
    header::TRAILER,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
];
/// Request headers that an engine does not get: credentials, and those that the manager has already acted on.
static WITHHELD_HEADERS: [HeaderName; 9] = [
    header::ACCEPT_ENCODING,
    header::AUTHORIZATION,
    header::CONTENT_LENGTH,
    header::COOKIE,
    header::EXPECT,
    header::HOST,
    header::ORIGIN,
    header::PROXY_AUTHORIZATION,
    HeaderName::from_static("x-api-key"),
];

/// The limit on an error's body, or on one event of a stream. Each is buffered whole to take secrets out of it.
const MAX_BUFFERED_BYTES: usize = 256 << 20;

pub(crate) async fn forward(State(app): State<App>, request: Request) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    let body = body::read(&app, &head, body).await?;
    forward_body(&app, head, body).await
}

/// Forwards a request whose body has been read.
pub(crate) async fn forward_body(app: &App, head: Parts, mut body: RequestBody) -> Result<Response, Refusal> {
    let exchange = Arc::clone(Exchange::of(&head)?);
    let mut headers = head.headers;
    let form_type = headers.remove(header::CONTENT_TYPE).filter(form::is_form);
    let in_form = form_type.as_ref().map(|kind| form::find(&body, kind, "model")).transpose()?;
    let name = match in_form.clone() {
        Some(range) => range.map(|range| String::from_utf8_lossy(&body[range]).into()),
        None => json::model(&body)?,
    };
    let mut ticket = app.scheduler.enqueue(name.as_deref())?;
    let requested = name.filter(|name| *name != ticket.model);

    // An engine knows its adapters' names, but not the model's aliases.
    if requested.is_some() && ticket.adapter.is_none() {
        match in_form.flatten() {
            Some(range) => body.replace(range, &ticket.model),
            None => json::set(&mut body, "model", &ticket.model.as_str().into())?,
        }
    }
    {
        let mut record = exchange.record();
        (record.model, record.requested) = (ticket.model.clone(), requested);
    }
    let admitted = ticket.admitted().await;
    exchange.record().waited = ticket.waited;
    let endpoint = admitted?;
    ignored_fields::check(endpoint.engine, head.uri.path(), &body, form_type.as_ref())
        .inspect_err(|refusal| ticket.status = Some(refusal.status.as_u16()))?;

    let adapter = endpoint.adapters.iter().position(|adapter| Some(adapter) == ticket.adapter.as_ref());
    if form_type.is_none()
        && let Some(field) = endpoint.engine.adapter_field(endpoint.adapters.len(), adapter)
    {
        let outcome = json::set(&mut body, field.name, &field.value);
        outcome.inspect_err(|refusal| ticket.status = Some(refusal.status.as_u16()))?;
    }
    // `curl -d` labels a JSON body as a URL-encoded form, which an engine would refuse.
    headers.insert(header::CONTENT_TYPE, form_type.unwrap_or(HeaderValue::from_static("application/json")));
    HOP_BY_HOP_HEADERS.iter().chain(&WITHHELD_HEADERS).for_each(|name| drop(headers.remove(name)));
    let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
    let Some(response) = endpoint.send(head.method, target, headers, body.into_bytes()).await else {
        ticket.status = Some(StatusCode::BAD_GATEWAY.as_u16());
        return Err(Refusal::new(StatusCode::BAD_GATEWAY, endpoint.why_broken().await));
    };

    let (mut head, upstream) = response.into_parts();
    HOP_BY_HOP_HEADERS.iter().for_each(|name| drop(head.headers.remove(name)));
    head.headers.remove(header::ACCESS_CONTROL_ALLOW_ORIGIN);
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
        // An engine may repeat a large request in its error. So the filter runs off the async threads, and the error
        // counts as a body until the client has taken it.
        let counted = |bytes| BodyPermit::new(&app.front.body_memory).attach(bytes);
        let (reply, secrets) = (counted(reply.to_bytes()), Arc::clone(&endpoint.secrets));
        let hide = move || secrets.hide_in_reply(&String::from_utf8_lossy(&reply));
        let hidden = tokio::task::spawn_blocking(hide).await.unwrap_or_default();
        return Ok(Response::from_parts(head, counted(hidden.into()).into()));
    }
    let (events, has_ended) = (is_stream.then(EventFilter::default), upstream.is_end_stream());
    let relay = Relay { upstream, endpoint, ticket, exchange, events, has_ended };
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
    exchange: Arc<Exchange>,
    /// Present if the reply is a stream of server-sent events.
    events: Option<EventFilter>,
    /// Whether the engine has sent all that it will.
    has_ended: bool,
}

impl Drop for Relay {
    fn drop(&mut self) {
        let mut record = self.exchange.record();
        (record.first_byte, record.was_abandoned) = (self.ticket.first_byte, !self.has_ended);
    }
}

impl Relay {
    /// Returns the next chunk, and the relay itself if more may follow.
    async fn next(mut self) -> Option<(std::io::Result<Bytes>, Option<Self>)> {
        if let Ok(frame) = self.upstream.frame().await.transpose() {
            self.endpoint.count_reply();
            self.ticket.first_byte.get_or_insert_with(|| self.ticket.arrived.elapsed());
            self.has_ended = frame.is_none() || self.upstream.is_end_stream();
            let mut chunk = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
            if let Some(events) = &mut self.events {
                let mut passed = events.push(&chunk, &self.endpoint.secrets);
                if self.has_ended || events.buffered_bytes() > MAX_BUFFERED_BYTES {
                    passed.extend(events.flush(&self.endpoint.secrets));
                }
                chunk = passed.into();
            }
            return Some((Ok(chunk), (!self.has_ended).then_some(self)));
        }
        self.ticket.status = Some(StatusCode::BAD_GATEWAY.as_u16());
        self.has_ended = true;
        let failure = self.endpoint.why_broken().await;
        self.exchange.record().code = Some(failure.code.clone());
        if self.events.is_none() {
            return Some((Err(std::io::ErrorKind::UnexpectedEof.into()), None));
        }
        // The status has been sent, so the error goes as an event, for which OpenAI's clients raise.
        let error = error_body(StatusCode::BAD_GATEWAY, &failure);
        Some((Ok(format!("data: {error}\n\n").into()), None))
    }
}
