//! Runs the plan: behind a load balancer, or beside RunPod's SDK, which takes jobs from the queue.

use std::path::Path;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use weightlift::{Error, ErrorCode, Result};

use super::plan::{Mode, Plan, QueueSettings};
use crate::config::default_server;
use crate::engines::drivers::vllm;
use crate::engines::{Environment, Job, python_with};
use crate::http::{self, App};
use crate::process::Process;
use crate::scheduler::Refusal;
use crate::server;
use crate::server::{Frontend, Manager};
use crate::spec::{MAX_CONNECTIONS, Server, Setup};
use crate::support::os_failure;

pub(super) async fn run(
    Plan { model, mode, cache_dir, max_wait, .. }: Plan,
    host: String,
    sdk_args: Vec<String>,
) -> Result<()> {
    let name = model.name.clone();
    let config_reader = move |server: Server| {
        let setup = Setup { server, models: vec![model], warnings: Vec::new() };
        Arc::new(move || Ok(setup.clone()))
    };
    let server = Server { cache_dir, max_wait, ..default_server() };
    match mode {
        Mode::LoadBalancer { port, health_port, health_path, keys } => {
            let server = Server { host: host.clone(), port, api_keys: [server.api_keys, keys].concat(), ..server };
            let path = health_path.clone();
            let routes = Box::new(move |app: &App| with_ping(http::routes(app), app, path));
            let manager = Manager::start(config_reader(server), Frontend { routes, poll: None }).await?;
            if health_port != port {
                let routes = with_ping(Router::new().fallback(StatusCode::NOT_FOUND), &manager.app, health_path);
                tokio::spawn(http::serve(http::listen(&host, health_port).await?, manager.app.clone(), routes));
            }
            server::until_stopped(manager).await
        }
        Mode::Queue(jobs) => {
            let python = python_with("runpod", vllm::ENGINE).await?;
            // A job may name any route, so the administration routes are left out in this mode.
            let routes = Box::new(|app: &App| with_ping(http::public(app), app, "/ping".into()));
            let server = Server { port: 0, api_keys: Vec::new(), admin_key: None, max_queue: 100_000, ..server };
            // The only client is the SDK, which limits the jobs itself.
            let server = Server { max_connections: MAX_CONNECTIONS, max_body_memory: Some(u64::MAX), ..server };
            let mut manager = Manager::start(config_reader(server), Frontend { routes, poll: None }).await?;
            let outcome = take_jobs(&mut manager, &python, &name, &jobs, sdk_args).await;
            manager.shut_down().await;
            outcome
        }
    }
}

/// Adds RunPod's health check at `path`. It is middleware, since a route would read the user's text as a pattern.
fn with_ping(routes: Router<App>, app: &App, path: String) -> Router<App> {
    let answer = async |State((app, path)): State<(App, Arc<str>)>, request: Request, next: Next| {
        if request.uri().path() == &*path { ping(&app) } else { next.run(request).await }
    };
    routes.layer(from_fn_with_state((app.clone(), path.into()), answer))
}

/// Answers as RunPod expects: 200 once the model has served, 204 while it first starts, and an error if it has failed.
fn ping(app: &App) -> Response {
    match app.scheduler.views().pop().map(|view| (view.has_served, view.last_error)) {
        Some((true, _)) if !app.scheduler.is_ready() => Refusal::closing().into_response(),
        Some((true, _)) => http::reply(&json!({"status": "healthy"})),
        Some((false, Some(failure))) => Refusal::from(failure).into_response(),
        _ => StatusCode::NO_CONTENT.into_response(),
    }
}

/// Runs RunPod's SDK, which takes jobs from the queue and posts them to the manager, until it ends or is stopped.
async fn take_jobs(
    manager: &mut Manager,
    python: &Path,
    name: &str,
    jobs: &QueueSettings,
    sdk_args: Vec<String>,
) -> Result<()> {
    let settings = json!({"url": format!("http://{}", manager.address), "model": name, "jobs": jobs}).to_string();
    let boot = "import sys; sys.path[:] = filter(None, sys.path); from weightlift._serve.runpod import main; main()";
    let job = Job::new(["-c".into(), boot.into(), settings].into_iter().chain(sdk_args).collect());
    let environment = Environment::new([("PYTHONUNBUFFERED".into(), "1".into())].into());
    let refused = |error| os_failure("start RunPod's SDK", &error);
    let mut process = Process::new("runpod", &environment).map_err(refused)?;
    process.run(python, &environment, &job).await.map_err(refused)?;
    let ended = tokio::select! {
        status = process.ended() => status,
        () = manager.stopped() => None,
    };
    // On SIGTERM the SDK finishes the jobs that it has, for which the model must still be there.
    process.end(manager.app.scheduler.server().shutdown_timeout).await;
    let Some(status) = ended.filter(|status| !status.success()) else { return Ok(()) };
    Err(match manager.app.scheduler.view(name).filter(|view| !view.has_served).and_then(|view| view.last_error) {
        Some(failure) => failure.into(),
        None => {
            Error::new(ErrorCode::EngineFailed, format!("RunPod's SDK ended with {status}"), "read its lines above")
        }
    })
}
