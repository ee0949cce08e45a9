//! OVMS's routes and the shape of its errors.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use serde_json::{Map, Value, json};

use crate::failure::Failure;
use crate::http::{self, App, access, body, json, metrics, proxy, reply};
use crate::log;
use crate::scheduler::{ModelView, Refusal};
use crate::support::lock;

const NOT_FOUND: &str = "Model with requested name is not found";

/// Every name that has been served, since OVMS goes on reporting one that has left the config.
#[derive(Clone, Default)]
struct KnownModels(Arc<Mutex<BTreeSet<String>>>);

impl KnownModels {
    /// Records the names of the present models, and returns their views.
    fn refresh(&self, app: &App) -> Vec<ModelView> {
        let views = app.scheduler.views();
        lock(&self.0).extend(views.iter().map(|view| view.name.clone()));
        views
    }

    /// OVMS's status of every known model, by name.
    fn statuses(&self, app: &App) -> Map<String, Value> {
        let views = self.refresh(app);
        let of = |name: &String| (name.clone(), status(views.iter().find(|view| view.name == *name)));
        lock(&self.0).iter().map(of).collect()
    }
}

/// `config_path` is the config.json, if the models come from one. `poll` is how often their files are read again.
pub(super) fn routes(
    app: &App,
    config_path: Option<PathBuf>,
    has_metrics: bool,
    poll: Option<Duration>,
) -> Router<App> {
    let known = KnownModels::default();
    let mut generative = Router::new();
    let mut router = Router::new();
    known.refresh(app);
    if let Some(poll) = poll {
        tokio::spawn(retry_failed_models(app.clone(), known.clone(), poll.max(http::RETRY_INTERVAL)));
    }
    for prefix in ["/v3", "/v3/v1", "/v1"] {
        for route in ["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank", "/tokenize"] {
            let handler = move |app, known, request| generate(app, known, route, request);
            generative = generative.route(&format!("{prefix}{}", route.trim_start_matches("/v1")), post(handler));
        }
        router = router.route(&format!("{prefix}/models"), get(list_models));
        router = router.route(&format!("{prefix}/models/{{*name}}"), get(get_model));
    }
    if has_metrics {
        router = router.route("/metrics", get(metrics::metrics));
    }
    let no_route = |status| {
        async move |method: Method, uri: Uri| error(status, format!("Invalid request URL: {method} {}", uri.path()))
    };
    router
        .merge(generative.route_layer(from_fn_with_state(app.clone(), access::inference)))
        .route("/v1/config", get(async |State(app), Extension::<KnownModels>(known)| reply(&known.statuses(&app))))
        .route("/v1/config/reload", post(move |app, known| reload(app, known, config_path)))
        .route("/v2", get(async || reply(&json!({"name": "weightlift", "version": env!("CARGO_PKG_VERSION")}))))
        .route("/v2/health/live", get(async || ()))
        .route("/v2/health/ready", get(ready))
        .route("/v2/models/{*rest}", get(model_ready))
        .fallback(no_route(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(no_route(StatusCode::METHOD_NOT_ALLOWED))
        .layer(Extension(known))
        .layer(map_response(flatten_error))
        .merge(http::administration(app))
}

/// OVMS's clients wait for AVAILABLE before they send a request, so nothing else would start a model that was fixed.
async fn retry_failed_models(app: App, known: KnownModels, period: Duration) {
    loop {
        tokio::time::sleep(period).await;
        known.refresh(&app);
        app.scheduler.retry_failed();
    }
}

fn error(status: StatusCode, text: impl AsRef<str>) -> Response {
    (status, reply(&json!({"error": text.as_ref()}))).into_response()
}

fn with_hint(message: &str, hint: &str) -> String {
    format!("{message}; hint: {hint}")
}

/// Turns an error object from the manager or an engine into the single string that OVMS gives.
async fn flatten_error(response: Response) -> Response {
    if response.status().is_success() {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let bytes = axum::body::to_bytes(body, 1 << 20).await.unwrap_or_default();
    let found = serde_json::from_slice::<Value>(&bytes).unwrap_or_default();
    let text = match (found["error"].as_str(), found["error"]["message"].as_str()) {
        (Some(text), _) => text.into(),
        (_, Some(message)) => with_hint(message, found["error"]["hint"].as_str().unwrap_or_default()),
        _ => String::from_utf8_lossy(&bytes).into_owned(),
    };
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.insert(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"));
    Response::from_parts(head, error(StatusCode::OK, text).into_body())
}

/// A model that has scaled to zero is available, or no client would send the request that wakes it.
fn is_available(view: &ModelView) -> bool {
    view.has_served && !view.is_removed
}

fn status(view: Option<&ModelView>) -> Value {
    let (state, failure): (_, Option<&Failure>) = match view {
        None => ("END", None),
        Some(view) if view.is_removed => ("UNLOADING", None),
        Some(view) if is_available(view) => ("AVAILABLE", view.rollout.as_ref().and_then(|it| it.error.as_ref())),
        Some(view) => ("LOADING", view.last_error.as_ref()),
    };
    let (code, message) =
        failure.map_or(("OK", "OK".into()), |it| ("FAILED_PRECONDITION", with_hint(&it.message, &it.hint)));
    let mut version = json!({"version": "1", "state": state, "status": {"error_code": code, "error_message": message}});
    if let Some(view) = view.filter(|view| !view.warnings.is_empty()) {
        version["warnings"] = json!(view.warnings);
    }
    json!({"model_version_status": [version]})
}

async fn reload(
    State(app): State<App>,
    Extension(known): Extension<KnownModels>,
    config_path: Option<PathBuf>,
) -> Response {
    known.refresh(&app);
    let changed = match app.reloader.reload().await {
        Ok(changed) => changed,
        Err(failure) => {
            let (status, text) = match config_path {
                Some(path) if !can_open(&path).await => {
                    (StatusCode::INTERNAL_SERVER_ERROR, "Config file not found or cannot open.")
                }
                _ => (StatusCode::PRECONDITION_FAILED, "Reloading config file failed."),
            };
            return error(status, format!("{text} {}", with_hint(&failure.message, &failure.hint)));
        }
    };
    app.scheduler.retry_failed();
    app.scheduler.wait_for_config().await;
    (if changed { StatusCode::CREATED } else { StatusCode::OK }, reply(&known.statuses(&app))).into_response()
}

/// OVMS answers differently for a config that cannot be opened than for one that is wrong.
async fn can_open(path: &std::path::Path) -> bool {
    let Ok(file) = tokio::fs::File::open(path).await else { return false };
    file.metadata().await.is_ok_and(|metadata| !metadata.is_dir())
}

async fn ready(State(app): State<App>) -> Response {
    if app.scheduler.is_ready() {
        ().into_response()
    } else {
        error(StatusCode::SERVICE_UNAVAILABLE, "Server is not ready")
    }
}

/// Removes the version from a model's path. In OVMS, a model that is a graph has only version 1.
fn without_version(name: &str) -> &str {
    name.strip_suffix("/versions/1").unwrap_or(name)
}

async fn model_ready(State(app): State<App>, Path(rest): Path<String>) -> Response {
    match rest.strip_suffix("/ready").and_then(|name| app.scheduler.view(without_version(name))) {
        Some(view) if is_available(&view) => ().into_response(),
        Some(_) => error(StatusCode::NOT_FOUND, "Model with requested name is not ready; GET /v1/config says why"),
        None => error(StatusCode::NOT_FOUND, NOT_FOUND),
    }
}

fn model_object(name: &str) -> Value {
    json!({"id": name, "object": "model", "created": log::now() as u64, "owned_by": "OVMS"})
}

async fn list_models(State(app): State<App>) -> Response {
    let cards: Value =
        app.scheduler.views().iter().filter(|view| is_available(view)).map(|it| model_object(&it.name)).collect();
    reply(&json!({"object": "list", "data": cards}))
}

/// Under /v1, OVMS gave a model's status until 2026.2, and OpenAI's model object from then on. This gives both.
async fn get_model(
    State(app): State<App>,
    Extension(known): Extension<KnownModels>,
    uri: Uri,
    Path(name): Path<String>,
) -> Response {
    if !uri.path().starts_with("/v1/") {
        let view = app.scheduler.view(&name).filter(is_available);
        return view
            .map_or_else(|| error(StatusCode::NOT_FOUND, "Model not found"), |view| reply(&model_object(&view.name)));
    }
    let name = without_version(&name);
    let Some(mut status) = known.statuses(&app).remove(name) else { return error(StatusCode::NOT_FOUND, NOT_FOUND) };
    let mut both = model_object(name);
    both["model_version_status"] = status["model_version_status"].take();
    reply(&both)
}

/// Checks a request as OVMS does, and forwards it to `route` of the model's engine.
async fn generate(
    State(app): State<App>,
    Extension(known): Extension<KnownModels>,
    route: &'static str,
    request: Request,
) -> Result<Response, Refusal> {
    let (mut head, body) = request.into_parts();
    let bytes = body::read(&app, &head, body).await?;
    let precondition_failed = |refusal| Refusal { status: StatusCode::PRECONDITION_FAILED, ..refusal };
    let Some(name) = json::model(&bytes).map_err(precondition_failed)? else {
        return Ok(error(StatusCode::PRECONDITION_FAILED, "the request names no `model`; GET /v3/models lists them"));
    };
    if json::find(&bytes, "stream")?.is_some_and(|value| !matches!(&bytes[value], b"true" | b"false" | b"null")) {
        return Ok(error(StatusCode::PRECONDITION_FAILED, "`stream` is not true or false"));
    }
    if let Err(Refusal { failure, .. }) = app.scheduler.resolve_model(&name) {
        let text = match lock(&known.0).contains(&name) {
            true => "Mediapipe is retired",
            false => "Mediapipe graph definition with requested name is not found",
        };
        return Ok(error(StatusCode::NOT_FOUND, format!("{text}: {}", with_hint(&failure.message, &failure.hint))));
    }
    head.uri = Uri::from_static(route);
    head.headers.remove(header::CONTENT_TYPE);
    proxy::forward_body(&app, head, bytes).await
}
