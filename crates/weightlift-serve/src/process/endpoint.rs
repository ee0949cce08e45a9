//! The HTTP client for one running engine.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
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
    /// The names of the LoRA adapters that it was started with, in the order in which it was given them.
    pub(crate) adapters: Vec<String>,
    client: Client<Connector, Full<Bytes>>,
    death: watch::Receiver<Option<Failure>>,
    replies: AtomicU64,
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
        (Self { engine, socket, secrets, adapters, client, death, replies: AtomicU64::new(0) }, sender)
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

    /// Notes that the engine has sent a client part of an answer, which shows that it works.
    pub(crate) fn count_reply(&self) {
        self.replies.fetch_add(1, Relaxed);
    }

    /// How often `count_reply` has been called.
    pub(crate) fn reply_count(&self) -> u64 {
        self.replies.load(Relaxed)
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
                let hint = "send the request again; `drain_timeout` sets how long an engine has to finish its requests";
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
