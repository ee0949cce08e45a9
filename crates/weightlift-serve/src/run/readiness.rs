//! Waits for an engine to be ready, which is when it has made a token or an embedding.
//!
//! Its health route is not enough, because that can answer before the model is able to.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use serde_json::json;

use crate::diagnosis::Ending;
use crate::engines::{ControlRequest, Task};
use crate::process::Endpoint;

const POLL: Duration = Duration::from_millis(10);
/// After a broken connection, how long to wait for the engine to exit, which gives a better diagnosis.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
const HINT: &str = "check that the engine runs this model by itself with the same `args`";

/// Returns the reply's status and body, or `None` if the connection failed.
pub(super) async fn request(
    endpoint: &Endpoint,
    method: Method,
    path: &str,
    body: String,
) -> Option<(StatusCode, String)> {
    let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
    let (head, body) = endpoint.send(method, path, headers, body.into()).await?.into_parts();
    let body = Limited::new(body, 4 << 20).collect().await.ok()?.to_bytes();
    Some((head.status, String::from_utf8_lossy(&body).into()))
}

/// Returns the engine's reason if it refuses, or `None` if the connection failed.
pub(super) async fn control(endpoint: &Endpoint, control: &ControlRequest) -> Option<Result<(), String>> {
    let (status, reply) = request(endpoint, Method::POST, control.route, control.body.to_string()).await?;
    if status.is_success() {
        return Some(Ok(()));
    }
    let reply = endpoint.secrets.hide_in_reply(&reply);
    let error = serde_json::from_str::<serde_json::Value>(&reply).unwrap_or_default();
    let reason = error["error"]["message"].as_str().unwrap_or(&reply);
    Some(Err(reason[..reason.floor_char_boundary(500)].into()))
}

/// Waits until the engine's HTTP server is up.
pub(super) async fn listening(endpoint: &Endpoint) {
    let is_up = |(status, _): (StatusCode, _)| status != StatusCode::SERVICE_UNAVAILABLE;
    while !request(endpoint, Method::GET, endpoint.engine.driver().api().health_route, String::new())
        .await
        .is_some_and(is_up)
    {
        tokio::time::sleep(POLL).await;
    }
}

/// Sends a small request to each kind of route until one succeeds, starting with the route for `task`.
pub(super) async fn first_token(endpoint: &Endpoint, name: &str, task: Task) -> Result<(), Ending> {
    let mut probes = [
        ("/v1/completions", json!({"model": name, "prompt": "Hello", "max_tokens": 1, "temperature": 0})),
        ("/v1/embeddings", json!({"model": name, "input": "Hello"})),
        ("/v1/rerank", json!({"model": name, "query": "Hello", "documents": ["Hello"]})),
    ];
    probes.rotate_left(match task {
        Task::Generation => 0,
        Task::Embedding => 1,
        Task::Reranking => 2,
    });
    let mut refusal = None;
    for (path, body) in probes {
        let (status, reply) = loop {
            match request(endpoint, Method::POST, path, body.to_string()).await {
                Some((StatusCode::SERVICE_UNAVAILABLE, _)) => tokio::time::sleep(10 * POLL).await,
                Some(answer) => break answer,
                None => {
                    tokio::time::sleep(EXIT_TIMEOUT).await;
                    return Err(Ending::Abandoned("broke the connection instead of making a token".into(), HINT));
                }
            }
        };
        if status.is_success() {
            return Ok(());
        }
        let is_wrong_route = status.is_client_error() || status == StatusCode::NOT_IMPLEMENTED;
        if status != StatusCode::NOT_FOUND || !endpoint.engine.driver().api().omits_unsuited_routes {
            let reply = endpoint.secrets.hide_in_reply(&reply);
            let reply = &reply[..reply.floor_char_boundary(300)];
            refusal.get_or_insert(format!("answered a first request to {path} with {status}: {reply}"));
        }
        if !is_wrong_route {
            break;
        }
    }
    // An engine that omits all three routes has a model of another kind, such as one for speech, and counts as ready.
    refusal.map_or(Ok(()), |reason| Err(Ending::Abandoned(reason, HINT)))
}
