//! The HTTP client for one running engine.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, Method, Request, Response};
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::sync::watch;
use weightlift::ErrorCode;

use super::Process;
use super::socket::Connector;
use crate::engines::Engine;
use crate::failure::{Failure, Phase};
use crate::secrets::Secrets;

/// Engines close an idle connection after 5 s. Dropping ours sooner means that no request is sent on one as it closes.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// How long to wait, after a connection breaks, to hear that the engine has died and why.
const DEATH_REPORT_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Endpoint {
    pub(crate) engine: Engine,
    /// Where the engine is to listen.
    pub(crate) socket: Arc<Path>,
    /// The secrets to hide in the engine's error replies.
    pub(crate) secrets: Arc<Secrets>,
    /// The names of its LoRA adapters, in the order in which it was given them.
    pub(crate) adapters: Vec<String>,
    client: Client<Connector, Full<Bytes>>,
    death: watch::Receiver<Option<Failure>>,
}

impl Endpoint {
    /// Also returns a sender on which to report why the engine died. Dropping it unused means that it was stopped.
    pub(crate) fn new(
        engine: Engine,
        process: &Process,
        adapters: Vec<String>,
    ) -> (Self, watch::Sender<Option<Failure>>) {
        let socket = Arc::from(process.folder.socket());
        let secrets = Arc::clone(&process.secrets);
        let connector = Connector(Arc::clone(&socket));
        let mut builder = Client::builder(TokioExecutor::new());
        let client = builder.pool_timer(TokioTimer::new()).pool_idle_timeout(KEEP_ALIVE).build(connector);
        let (sender, death) = watch::channel(None);
        (Self { engine, socket, secrets, adapters, client, death }, sender)
    }

    /// Sends a request, and returns `None` if the connection failed.
    ///
    /// Dropping the future or the reply's body closes the connection, which makes the engine stop generating.
    pub(crate) async fn send(
        &self,
        method: Method,
        target: &str,
        headers: HeaderMap,
        body: Bytes,
    ) -> Option<Response<Incoming>> {
        let request = Request::builder().method(method).uri(format!("http://localhost{target}"));
        let mut request = request.body(Full::new(body)).ok()?;
        *request.headers_mut() = headers;
        self.client.request(request).await.ok()
    }

    /// Why a connection to the engine broke.
    pub(crate) async fn why_broken(&self) -> Failure {
        let mut death = self.death.clone();
        let known = tokio::time::timeout(DEATH_REPORT_TIMEOUT, async {
            death.wait_for(Option::is_some).await.map(|it| it.clone())
        });
        let failure = match known.await {
            Ok(Ok(Some(failure))) => failure,
            Ok(_) => {
                let hint = "send the request again; `drain_timeout` sets how long a shutdown waits";
                Failure::new(ErrorCode::Cancelled, format!("{} was stopped before it had answered", self.engine), hint)
            }
            Err(_) => {
                let hint = "send the request again, and look at the engine's lines in the log";
                Failure::new(ErrorCode::EngineFailed, format!("{} broke the connection", self.engine), hint)
            }
        };
        failure.during(Phase::Serving).retryable()
    }
}
