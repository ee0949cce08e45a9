//! One line of the log for each request that has ended. It has nothing of a body, a query or a header but the id.

use std::fmt::Write;
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use axum::http::{HeaderValue, Method};
use serde_json::json;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::log;
use crate::scheduler::CLIENT_CLOSED_REQUEST;
use crate::secrets::hide_in_urls;

const LONGEST_PATH: usize = 256;
/// Under load, lines are written this often and not as they come, so that a request need not wake another thread.
const BATCH_INTERVAL: Duration = Duration::from_millis(10);

struct RequestLine {
    id: HeaderValue,
    method: Method,
    path: String,
    client: IpAddr,
    arrived: Instant,
}

/// What is known of a request so far.
#[derive(Default)]
pub(super) struct AccessRecord {
    request: Option<RequestLine>,
    /// The model's own name. A name that is not in the config is never logged, since it could be any text.
    pub(super) model: String,
    /// The alias or adapter by which the request reached the model.
    pub(super) requested: Option<String>,
    pub(super) waited: Option<Duration>,
    pub(super) first_byte: Option<Duration>,
    /// `None` until the reply begins.
    pub(super) status: Option<u16>,
    /// Why the manager refused the request, or why the reply did not reach its end.
    pub(super) code: Option<String>,
    /// Whether the connection closed while the engine was still answering.
    pub(super) was_abandoned: bool,
    /// The size of the reply's body.
    pub(super) bytes: u64,
}

impl AccessRecord {
    pub(super) fn new(id: HeaderValue, method: Method, path: &str, client: IpAddr, arrived: Instant) -> Self {
        Self { request: Some(RequestLine { id, method, path: path.into(), client, arrived }), ..Self::default() }
    }

    fn write(self, ended: Instant) {
        let Some(RequestLine { id, method, path, client, arrived }) = self.request else { return };
        // Each open status page makes one of these a second, which would bury the other lines.
        if method == Method::GET && path.starts_with("/api/") && self.status == Some(200) {
            return;
        }
        let seconds = |time: Duration| time.as_micros() as f64 / 1e6;
        let (id, client) = (id.to_str().unwrap_or_default(), client.to_canonical());
        let (status, total) = (self.status.unwrap_or(CLIENT_CLOSED_REQUEST), seconds(ended - arrived));
        let mut path = hide_in_urls(&path);
        path.truncate(path.floor_char_boundary(LONGEST_PATH));
        let method = &method.as_str()[..method.as_str().len().min(16)];

        let times = [("wait", self.waited), ("first_byte", self.first_byte)];
        let times = times.iter().filter_map(|(name, time)| Some((name, seconds((*time)?))));
        let words = [("requested", &self.requested), ("code", &self.code)];
        let words = words.iter().filter_map(|(name, word)| Some((name, word.as_deref()?)));

        let mut text = format!("{method} {path} {status} {total:.3}s id={id} client={client} bytes={}", self.bytes);
        times.clone().for_each(|(name, time)| _ = write!(text, " {name}={time:.3}s"));
        words.clone().for_each(|(name, word)| _ = write!(text, " {name}={word}"));
        log::access(&self.model, &text, || {
            let mut fields = json!({
                "method": method, "path": path, "status": status, "seconds": total,
                "request_id": id, "client": client, "bytes": self.bytes,
            });
            times.for_each(|(name, time)| fields[format!("{name}_seconds")] = time.into());
            words.for_each(|(name, word)| fields[name] = word.into());
            fields
        });
    }
}

pub(super) struct AccessLog {
    ended: UnboundedSender<(AccessRecord, Instant)>,
    is_enabled: AtomicBool,
}

impl AccessLog {
    pub(super) fn start() -> Self {
        let (ended, receiver) = mpsc::unbounded_channel();
        let mut unwritten = Unwritten(receiver);
        tokio::spawn(async move {
            while let Some((record, ended)) = unwritten.0.recv().await {
                record.write(ended);
                unwritten.write();
                tokio::time::sleep(BATCH_INTERVAL).await;
            }
        });
        Self { ended, is_enabled: AtomicBool::new(true) }
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.is_enabled.load(Relaxed)
    }

    pub(super) fn set_enabled(&self, is_enabled: bool) {
        self.is_enabled.store(is_enabled, Relaxed);
    }

    /// Logs a request that has ended now.
    pub(super) fn add(&self, record: AccessRecord) {
        let _ = self.ended.send((record, Instant::now()));
    }
}

/// The requests that wait for their line. Dropping this at a shutdown writes them.
struct Unwritten(UnboundedReceiver<(AccessRecord, Instant)>);

impl Unwritten {
    fn write(&mut self) {
        for _ in 0..self.0.len() {
            self.0.try_recv().into_iter().for_each(|(record, ended)| record.write(ended));
        }
    }
}

impl Drop for Unwritten {
    fn drop(&mut self) {
        self.write();
    }
}
