//! The routes under /api, and the page that uses them.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures_util::{StreamExt, stream};

use super::{App, no_route, reply};
use crate::scheduler::{Refusal, ServerSentEvent};

const PAGE: &str = concat!(
    include_str!("page/page.html"),
    "<style>\n",
    include_str!("page/page.css"),
    "</style>\n<script>\n",
    include_str!("page/page.js"),
    "</script>\n"
);
/// Trusted types make the browser refuse any text that a script would turn into markup.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
                              img-src data:; connect-src 'self'; frame-ancestors 'none'; form-action 'none'; \
                              require-trusted-types-for 'script'";
/// Keeps proxies from closing a quiet stream.
const HEARTBEAT: Duration = Duration::from_secs(15);

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/api/models", get(async |State(app): State<App>| reply(&app.scheduler.views())))
        .route("/api/models/{*rest}", post(load_or_unload))
        .route("/api/events", get(events))
        .route("/api/reload", post(reload))
}

pub(super) async fn page() -> Response {
    let headers =
        [(header::CONTENT_TYPE, "text/html; charset=utf-8"), (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY)];
    (headers, PAGE).into_response()
}

/// A name may have slashes in it, so the action is whatever follows the last.
async fn load_or_unload(
    State(App { scheduler, .. }): State<App>,
    Path(rest): Path<String>,
    uri: Uri,
) -> Result<Response, Refusal> {
    let name = match rest.rsplit_once('/') {
        Some((name, "load")) => scheduler.load(name).await?,
        Some((name, "unload")) => {
            let name = scheduler.resolve_model(name)?;
            scheduler.unload(&name, false).await;
            name
        }
        _ => return Err(no_route(StatusCode::NOT_FOUND, &Method::POST, &uri)),
    };
    Ok(reply(&scheduler.view(&name)))
}

async fn reload(State(app): State<App>) -> Result<Response, Refusal> {
    let refuse = |failure| Refusal::new(StatusCode::UNPROCESSABLE_ENTITY, failure);
    app.reloader.reload().await.map_err(refuse)?;
    app.scheduler.wait_for_rollouts().await.map_err(refuse)?;
    Ok(reply(&app.scheduler.views()))
}

/// Streams the whole state, and then each change. The stream ends if its reader falls far behind, and the reader can
/// then connect again.
async fn events(State(app): State<App>) -> Response {
    let (state, changes) = app.scheduler.subscribe();
    let changes =
        stream::unfold(changes, async |mut changes| match tokio::time::timeout(HEARTBEAT, changes.recv()).await {
            Ok(event) => Some((event.ok()?, changes)),
            Err(_) => Some((ServerSentEvent(":\n\n".into()), changes)),
        });
    let events = stream::iter(state).chain(changes).take_until(app.closed.cancelled_owned());
    let body = Body::from_stream(events.map(|ServerSentEvent(text)| Ok::<_, Infallible>(text.to_string())));
    ([("content-type", "text/event-stream"), ("cache-control", "no-store"), ("x-accel-buffering", "no")], body)
        .into_response()
}
