//! Fetches the metrics of the engines that are running, for `/metrics` to pass on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, Method};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use tokio::sync::Mutex;

use super::exposition::MergedExposition;
use crate::process::Endpoint;
use crate::scheduler::Scheduler;

/// Prometheus gives a scrape 10 s by default, and the manager's own metrics matter most when an engine is stuck.
const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct EngineMetrics {
    /// In Prometheus's text format, with a `model` label on each sample.
    pub(super) text: Bytes,
    /// Each model whose engine was asked, and whether that answered.
    pub(super) answered: Vec<(String, bool)>,
}

/// Scrapes that overlap share one result. `/metrics` needs no key, and so must not multiply the engines' load.
#[derive(Default)]
pub(super) struct EngineScraper {
    /// The last result, and when it was complete.
    last: Mutex<(Arc<EngineMetrics>, Option<Instant>)>,
}

impl EngineScraper {
    pub(super) async fn scrape(&self, scheduler: &Scheduler) -> Arc<EngineMetrics> {
        let asked = Instant::now();
        let mut last = self.last.lock().await;
        if last.1.is_none_or(|completed| completed < asked) {
            *last = (Arc::new(scrape_all(scheduler).await), Some(Instant::now()));
        }
        Arc::clone(&last.0)
    }
}

async fn scrape_all(scheduler: &Scheduler) -> EngineMetrics {
    let scrapes = scheduler.live_endpoints().into_iter().filter_map(|(model, endpoint)| {
        let route = endpoint.engine.driver().metrics_route()?;
        Some(async move { (model, tokio::time::timeout(TIMEOUT, fetch(&endpoint, route)).await.ok().flatten()) })
    });
    let replies = futures_util::future::join_all(scrapes).await;
    let merge = move || {
        let mut merged = MergedExposition::default();
        for (model, reply) in &replies {
            merged.add(model, &String::from_utf8_lossy(reply.as_deref().unwrap_or_default()));
        }
        let answered = replies.into_iter().map(|(model, reply)| (model, reply.is_some())).collect();
        EngineMetrics { text: merged.to_string().into(), answered }
    };
    tokio::task::spawn_blocking(merge).await.unwrap_or_default()
}

async fn fetch(endpoint: &Endpoint, route: &str) -> Option<Bytes> {
    let reply = endpoint.send(Method::GET, route, HeaderMap::new(), Bytes::new()).await?;
    let body = reply.status().is_success().then(|| Limited::new(reply.into_body(), MAX_BYTES))?;
    Some(body.collect().await.ok()?.to_bytes())
}
