//! The routes under /api, and the page that uses them.

pub(super) mod page;
mod query;
mod server_view;
mod streams;

use axum::Router;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use query::Query;
use serde::Serialize;
use serde_json::json;
use weightlift::ErrorCode;

use super::{App, refuse, reply};
use crate::log::LineReader;
use crate::scheduler::{ModelView, Refusal, Scheduler};

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/api/models", get(async |State(app): State<App>| reply(&app.scheduler.views())))
        .route("/api/models/{*rest}", get(model_or_logs).post(act))
        .route("/api/events", get(events))
        .route("/api/reload", post(reload))
}

fn decoded(path: Result<Path<String>, PathRejection>) -> Result<String, Refusal> {
    let hint = "percent-encode the model's name as UTF-8";
    let refusal = |_| refuse(StatusCode::BAD_REQUEST, ErrorCode::InvalidArgument, "the path is not UTF-8", hint);
    path.map(|Path(text)| text).map_err(refusal)
}

/// Finds a model by any of its names. One that has left the config is found until its last request has ended.
fn find(scheduler: &Scheduler, name: &str) -> Result<ModelView, Refusal> {
    let resolved = scheduler.resolve_model(name);
    scheduler.view(resolved.as_deref().unwrap_or(name)).ok_or_else(|| {
        let hint = "ask for one that GET /api/models lists";
        let removed = || refuse(StatusCode::NOT_FOUND, ErrorCode::NotFound, "the model has left the config", hint);
        resolved.err().unwrap_or_else(removed)
    })
}

/// A name may end in `/logs` itself. Such a model wins, unless the query shows that a log is meant.
async fn model_or_logs(
    State(app): State<App>,
    rest: Result<Path<String>, PathRejection>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    let rest = decoded(rest)?;
    let named = find(&app.scheduler, &rest);
    let owner = rest.strip_suffix("/logs").filter(|_| named.is_err() || uri.query().is_some());
    let Some(owner) = owner else { return Ok(reply(&named?)) };

    let query = Query::parse(&uri, &["lines", "after", "follow"])?;
    let limit = query.number("lines")?.and_then(|lines| lines.try_into().ok()).unwrap_or(usize::MAX);
    let mut reader = LineReader::new(&find(&app.scheduler, owner)?.name, query.number("after")?.unwrap_or(0));
    let lines = reader.read(limit);
    Ok(match query.boolean("follow")? {
        Some(true) => streams::log(app, headers, &lines, reader),
        _ => reply(&json!({"lines": lines})),
    })
}

/// A name may have slashes in it, so the action is whatever follows the last.
async fn act(
    State(App { scheduler, .. }): State<App>,
    rest: Result<Path<String>, PathRejection>,
    uri: Uri,
) -> Result<Response, Refusal> {
    let waits = waits(&uri)?;
    let name = match decoded(rest)?.rsplit_once('/') {
        Some((name, "load")) if waits => scheduler.load(name).await?,
        Some((name, "load")) => scheduler.begin_load(name)?,
        Some((name, "enable")) => scheduler.enable(name)?,
        Some((name, action @ ("unload" | "disable"))) => {
            let name = scheduler.resolve_model(name)?;
            let ended = scheduler.unload(&name, action == "disable");
            if waits {
                ended.await;
            }
            name
        }
        _ => {
            let message = format!("there is no route POST {}", uri.path());
            let hint = "follow the model's name with /load, /unload, /disable or /enable";
            return Err(refuse(StatusCode::NOT_FOUND, ErrorCode::NotFound, message, hint));
        }
    };
    Ok(done_or_accepted(waits, &find(&scheduler, &name)?))
}

async fn events(State(app): State<App>, uri: Uri, headers: HeaderMap) -> Result<Response, Refusal> {
    let follows = Query::parse(&uri, &["follow"])?.boolean("follow")?.unwrap_or(true);
    Ok(streams::events(app, headers, follows))
}

async fn reload(State(app): State<App>, uri: Uri) -> Result<Response, Refusal> {
    let waits = waits(&uri)?;
    let refuse = |failure| Refusal::new(StatusCode::UNPROCESSABLE_ENTITY, failure);
    app.reloader.reload().await.map_err(refuse)?;
    if waits {
        app.scheduler.wait_for_rollouts().await.map_err(refuse)?;
    }
    Ok(done_or_accepted(waits, &app.scheduler.views()))
}

/// Whether the client wants its reply only when the work is done.
fn waits(uri: &Uri) -> Result<bool, Refusal> {
    Ok(Query::parse(uri, &["wait"])?.boolean("wait")?.unwrap_or(true))
}

fn done_or_accepted(is_done: bool, value: &impl Serialize) -> Response {
    (if is_done { StatusCode::OK } else { StatusCode::ACCEPTED }, reply(value)).into_response()
}
