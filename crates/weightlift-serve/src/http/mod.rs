//! The manager's HTTP server: its routes and the form of its errors.

pub(crate) mod access;
mod access_log;
mod admin;
pub(crate) mod body;
mod body_memory;
mod client_socket;
mod connections;
mod engine_metrics;
mod events;
mod exchange;
mod exposition;
mod form;
mod ignored_fields;
pub(crate) mod json;
mod listener;
pub(crate) mod metrics;
pub(crate) mod proxy;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
pub(crate) use listener::{listen, serve};
use serde::Serialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use weightlift::ErrorCode;

use crate::failure::Failure;
use crate::reload::Reloader;
use crate::scheduler::{Refusal, Scheduler};

/// How often to check whether a failed model's files have been fixed.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// The state that every route can reach.
#[derive(Clone)]
pub(crate) struct App {
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) reloader: Arc<Reloader>,
    /// Set when the last request has been answered, to end the event streams.
    pub(crate) closed: CancellationToken,
    front: Arc<Front>,
}

/// What the server knows of its clients, over all listeners.
struct Front {
    connections: Arc<connections::Connections>,
    body_memory: Arc<body_memory::BodyMemory>,
    access_log: access_log::AccessLog,
    engine_scraper: engine_metrics::EngineScraper,
}

impl App {
    pub(crate) fn new(scheduler: Arc<Scheduler>, reloader: Arc<Reloader>) -> Self {
        let front = Arc::new(Front {
            connections: Arc::default(),
            body_memory: Arc::default(),
            access_log: access_log::AccessLog::start(),
            engine_scraper: engine_metrics::EngineScraper::default(),
        });
        listener::enforce_limits(Arc::clone(&front), Arc::clone(&scheduler));
        Self { scheduler, reloader, closed: CancellationToken::new(), front }
    }
}

/// Does `work` on a body of `size` bytes. If that may take long, this thread's other requests move to another.
fn without_blocking<T>(size: usize, work: impl FnOnce() -> T) -> T {
    if size > 1 << 20 { tokio::task::block_in_place(work) } else { work() }
}

/// All the routes of `weightlift serve`.
pub(crate) fn routes(app: &App) -> Router<App> {
    tokio::spawn(retry_failed_models(Arc::clone(&app.scheduler)));
    public(app).merge(administration(app))
}

/// Retries while every model has failed. A load balancer sends no requests to a server that is not ready, so nothing
/// else would start a model that has been fixed.
async fn retry_failed_models(scheduler: Arc<Scheduler>) {
    loop {
        tokio::time::sleep(RETRY_INTERVAL).await;
        if scheduler.outage().is_some() {
            scheduler.retry_failed();
        }
    }
}

/// The routes for clients, probes and monitoring.
pub(crate) fn public(app: &App) -> Router<App> {
    let inference = crate::engines::inference_routes()
        .into_iter()
        .fold(Router::new(), |router, path| router.route(path, post(proxy::forward)));
    let inference = inference.route("/v1/models", get(list_models)).route("/v1/models/{*name}", get(get_model));
    inference
        .route_layer(from_fn_with_state(app.clone(), access::inference))
        .route("/health", get(async || reply(&json!({"status": "ok"}))))
        .route("/ready", get(ready))
        .route("/metrics", get(metrics::metrics))
        .fallback(async |method, uri| no_route(StatusCode::NOT_FOUND, &method, &uri))
        .method_not_allowed_fallback(wrong_method)
}

/// The routes under /api, and the status page.
pub(crate) fn administration(app: &App) -> Router<App> {
    let guarded = admin::routes().route_layer(from_fn_with_state(app.clone(), access::administration));
    guarded.merge(admin::page::routes()).method_not_allowed_fallback(wrong_method)
}

async fn wrong_method(method: Method, uri: Uri) -> Refusal {
    no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri)
}

/// A JSON reply with the status 200.
pub(crate) fn reply(value: &impl Serialize) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], serde_json::to_string(value).unwrap_or_default() + "\n")
        .into_response()
}

fn refuse(status: StatusCode, code: ErrorCode, message: impl AsRef<str>, hint: impl AsRef<str>) -> Refusal {
    Refusal::new(status, Failure::new(code, message, hint))
}

fn bad_request(message: impl AsRef<str>, hint: &str) -> Refusal {
    refuse(StatusCode::BAD_REQUEST, ErrorCode::InvalidArgument, message, hint)
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> Refusal {
    let hint = "POST to a route such as /v1/chat/completions; an OpenAI client's base URL ends in /v1";
    refuse(status, ErrorCode::NotFound, format!("there is no route {method} {}", uri.path()), hint)
}

/// The body of an error reply: the failure's fields, and the `type` that OpenAI's clients expect.
fn error_body(status: StatusCode, failure: &Failure) -> Value {
    let mut error = json!(failure);
    error["type"] = if status.is_client_error() { "invalid_request_error" } else { "server_error" }.into();
    json!({"error": error})
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let extra_header = match self.status {
            StatusCode::UNAUTHORIZED => ("www-authenticate", "Bearer".into()),
            _ if self.failure.retryable => ("retry-after", self.retry_after.as_secs_f64().ceil().max(1.0).to_string()),
            // Without this, OpenAI's clients repeat any request that ends in a 5xx.
            _ => ("x-should-retry", "false".into()),
        };
        let code = axum::Extension(exchange::RefusalCode(self.failure.code.clone()));
        (self.status, code, [extra_header], reply(&error_body(self.status, &self.failure))).into_response()
    }
}

async fn ready(State(app): State<App>) -> Result<Response, Refusal> {
    if app.scheduler.is_ready() {
        return match app.scheduler.outage() {
            // This route needs no key, so it does not reveal sources or lines of an engine's log.
            Some(failure) => {
                let message = format!("every model has failed or is disabled, the first with `{}`", failure.code);
                Err(Failure::new(ErrorCode::Unavailable, message, "the log and GET /api/models say why").into())
            }
            None => Ok(reply(&json!({"status": "ready"}))),
        };
    }
    let message = "the server is preloading its models, or shutting down";
    Err(Failure::new(ErrorCode::Unavailable, message, "GET /api/models shows the state of each").into())
}

/// OpenAI's description of a model, or of an alias or adapter of the model `parent`.
fn model_object(name: &str, parent: &str) -> Value {
    let parent = Some(parent).filter(|parent| *parent != name);
    json!({"id": name, "object": "model", "created": 0, "owned_by": "weightlift", "parent": parent})
}

async fn list_models(State(app): State<App>) -> Response {
    let views = app.scheduler.views();
    let listed = views.iter().filter(|view| !view.is_removed);
    let cards = listed.flat_map(|view| {
        [&view.name].into_iter().chain(&view.aliases).chain(&view.adapters).map(|name| model_object(name, &view.name))
    });
    reply(&json!({"object": "list", "data": cards.collect::<Value>()}))
}

async fn get_model(State(app): State<App>, Path(name): Path<String>) -> Result<Response, Refusal> {
    Ok(reply(&model_object(&name, &app.scheduler.resolve_model(&name)?)))
}
