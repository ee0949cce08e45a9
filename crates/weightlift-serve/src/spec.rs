//! The validated settings. A TOML file, the command line, OVMS's files and RunPod's variables each become a [`Setup`],
//! and the rest of the manager does not know which it came from.
//!
//! These types do not derive `Debug`, because they hold API keys and addresses that may be secret.

use std::path::PathBuf;
use std::time::Duration;

use crate::engines::Launch;

/// The highest `max_connections`, for which the file descriptors that the manager asks for are enough.
pub(crate) const MAX_CONNECTIONS: usize = 32_000;

#[derive(Clone, PartialEq)]
pub(crate) struct Setup {
    pub(crate) server: Server,
    pub(crate) models: Vec<ModelSpec>,
    /// Messages about settings that are ignored. Those about one model are in its own `warnings`.
    pub(crate) warnings: Vec<String>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Server {
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) cache_dir: PathBuf,
    /// The most bytes that the cache may hold. `None` leaves that to the environment, or else to the library's default.
    pub(crate) cache_limit: Option<u64>,
    /// The cache that machines share: a URL, or a folder's absolute path.
    pub(crate) shared_cache: Option<String>,
    /// The most host memory for all engines together.
    pub(crate) memory: Option<u64>,
    pub(crate) api_keys: Vec<String>,
    pub(crate) admin_key: Option<String>,
    /// The most bytes in a request's body.
    pub(crate) max_body: u64,
    /// The most bytes in the bodies of all requests together, if not the default of [`Self::body_memory`].
    pub(crate) max_body_memory: Option<u64>,
    /// The most connections from clients, if there are file descriptors for so many.
    pub(crate) max_connections: usize,
    /// How long a client may keep the server waiting for its headers, for its body, or to take more of a reply.
    pub(crate) client_timeout: Duration,
    /// How long a connection stays open after a reply.
    pub(crate) keep_alive: Duration,
    pub(crate) access_log: bool,
    /// The most requests that may wait for one model.
    pub(crate) max_queue: usize,
    /// How long a request may wait for its model.
    pub(crate) max_wait: Duration,
    /// How long a busy model goes on taking requests while another needs its memory.
    pub(crate) swap_grace: Duration,
    /// Whether a model may take over the engine of one that would be stopped for it.
    pub(crate) swap_weights: bool,
    /// How long a start may show no progress, or a running engine give no answer, before it fails.
    pub(crate) stall_timeout: Duration,
    /// How long an engine that is replaced, evicted or unloaded has for the requests under way.
    pub(crate) drain_timeout: Duration,
    /// How long a shutdown waits for the requests under way.
    pub(crate) shutdown_timeout: Duration,
}

impl Server {
    pub(crate) fn new(cache_dir: PathBuf) -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 8000,
            cache_dir,
            cache_limit: None,
            shared_cache: None,
            memory: None,
            api_keys: Vec::new(),
            admin_key: None,
            max_body: 32 << 20,
            max_body_memory: None,
            max_connections: 4096,
            client_timeout: Duration::from_secs(30),
            // A load balancer must be the first to close, and most do after 60 s.
            keep_alive: Duration::from_secs(65),
            access_log: true,
            max_queue: 256,
            max_wait: Duration::from_secs(600),
            swap_grace: Duration::from_secs(5),
            swap_weights: true,
            stall_timeout: Duration::from_secs(120),
            drain_timeout: Duration::from_secs(300),
            // Kubernetes kills a pod 30 s after SIGTERM.
            shutdown_timeout: Duration::from_secs(25),
        }
    }

    /// The most bytes in the bodies of all requests together.
    pub(crate) fn body_memory(&self) -> u64 {
        self.max_body_memory.unwrap_or(self.max_body.saturating_mul(4).max(256 << 20))
    }
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct ModelSpec {
    pub(crate) name: String,
    /// Further names by which requests reach it.
    pub(crate) aliases: Vec<String>,
    /// How long it keeps running without a request. With `None` it is never stopped for being idle.
    pub(crate) idle: Option<Duration>,
    /// Whether to start it with the server, without waiting for a request.
    pub(crate) preload: bool,
    /// Whether it keeps its memory when another model needs that.
    pub(crate) pinned: bool,
    /// Whether it stays stopped, and its requests are refused.
    pub(crate) disabled: bool,
    pub(crate) launch: Launch,
    pub(crate) warnings: Vec<String>,
}

/// Says why `name` cannot name a model or an adapter, in words that follow "the name", or returns `None` if it can.
///
/// A name becomes an engine's argument and a relative path, so it may not look like a flag or lead out of a folder.
pub(crate) fn name_problem(name: &str) -> Option<&'static str> {
    if name.len() > 200 {
        Some("is longer than 200 bytes")
    } else if name.starts_with('-') {
        Some("starts with `-`")
    } else if name.contains(char::is_control) || name.trim() != name {
        Some("has a control code, or space at an end")
    } else if name.split('/').any(|part| matches!(part, "" | "." | "..")) {
        Some("is empty, or has an empty, `.` or `..` part")
    } else {
        None
    }
}
