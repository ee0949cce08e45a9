//! The server-sent events under /api: changes of state, and a model's log.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};

use super::server_view::ServerView;
use crate::http::{App, access};
use crate::log::{Line, LineReader};
use crate::scheduler::ServerSentEvent;

/// Shows a reader that the server is alive, and keeps proxies from closing a quiet stream. It is also how long a quiet
/// stream may outlast its key.
const HEARTBEAT: Duration = Duration::from_secs(2);

/// Streams the whole state, and then with `follows` each change. The stream ends if its reader falls far behind, and
/// the reader can then connect again.
pub(super) fn events(app: App, headers: HeaderMap, follows: bool) -> Response {
    let (state, changes) = app.scheduler.subscribe();
    let state = state.iter().map(|ServerSentEvent(text)| &**text).collect();
    let changes =
        stream::unfold(changes, async |mut changes| Some((changes.recv().await.ok()?.0.to_string(), changes)));
    let changes = if follows { changes.left_stream() } else { stream::empty().right_stream() };
    let scheduler = Arc::clone(&app.scheduler);
    respond(app, headers, state, changes, move || {
        ServerSentEvent::new("server", &ServerView::of(&scheduler)).0.to_string()
    })
}

/// Streams `backlog`, and then each new line until the model leaves the config.
pub(super) fn log(app: App, headers: HeaderMap, backlog: &[Line], reader: LineReader) -> Response {
    let events =
        |lines: &[Line]| lines.iter().map(|line| ServerSentEvent::new("log", line).0.to_string()).collect::<String>();
    let lines = stream::unfold(reader, async |mut reader| Some((reader.next().await?, reader)));
    respond(app, headers, events(backlog), lines.map(move |lines| events(&lines)), || ":\n\n".into())
}

/// Sends `first`, and then `rest` among heartbeats, until `rest` ends, the server closes or the key is revoked.
fn respond(
    app: App,
    headers: HeaderMap,
    first: String,
    rest: impl Stream<Item = String> + Send + 'static,
    heartbeat: impl Fn() -> String + Send + 'static,
) -> Response {
    let App { scheduler, closed, .. } = app;
    let first = first + &heartbeat();
    let heartbeats = stream::repeat(()).then(|()| tokio::time::sleep(HEARTBEAT)).map(move |()| Some(heartbeat()));
    // `None` marks the end of `rest`, since the heartbeats have none.
    let later = stream::select(rest.map(Some).chain(stream::iter([None])), heartbeats);
    let settings = scheduler.server();
    let is_allowed = move || access::is_still_admin(&headers, &settings, &scheduler.server());
    let texts = stream::iter([Some(first)])
        .chain(later)
        .take_while(move |text| ready(text.is_some() && is_allowed()))
        .take_until(closed.cancelled_owned());
    let body = Body::from_stream(texts.map(|text| Ok::<_, Infallible>(text.unwrap_or_default())));
    ([("content-type", "text/event-stream"), ("cache-control", "no-store"), ("x-accel-buffering", "no")], body)
        .into_response()
}
