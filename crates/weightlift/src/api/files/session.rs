//! The connection to a source, and the sessions in which requests are made over it.

use std::sync::Arc;

use super::SourceFiles;
use crate::base::error::Result;
use crate::base::memory::lock;
use crate::base::runtime::Threads;
use crate::fetch::cache::CachePolicy;
use crate::fetch::transfer::Transfer;
use crate::fetch::transfer::shared::{SharedConnection, SharedLocation};
use crate::load::cuda::NumaNode;
use crate::load::hash_plan::HashPlan;
use crate::request::options::{LoadOptions, LoadSettings, TransferSettings};
use crate::request::report::Meter;
use crate::store::manifest::Replay;
use crate::store::source::Source;
use crate::store::{self, Object, Store};

/// A client of the store, and the threads that its connections belong to.
#[derive(Clone)]
pub(crate) struct Connection {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) threads: Arc<Threads>,
    shared: Option<Arc<SharedConnection>>,
}

impl Connection {
    pub(super) fn new(store: Arc<dyn Store>, threads: Arc<Threads>, shared_cache: Option<SharedLocation>) -> Self {
        Self { store, threads, shared: shared_cache.map(|location| Arc::new(SharedConnection::new(location))) }
    }
}

/// The threads, transfer, settings and meter of one operation, such as a load or a pull.
pub(crate) struct Session {
    pub(crate) threads: Arc<Threads>,
    pub(crate) transfer: Arc<Transfer>,
    pub(crate) settings: LoadSettings,
    pub(crate) meter: Arc<Meter>,
}

/// How a session uses the node cache. Unless that is off, it uses the shared cache too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caching {
    Off,
    /// Blocks are cached, except when the disk falls behind and no other load wants them.
    BestEffort,
    /// Every block is cached, however slow the disk.
    Required,
}

impl SourceFiles {
    /// Decides which of `files` a load hashes. Each comes with whether the load reads all of it.
    pub(crate) async fn plan_hashes(&self, session: &Session, files: Vec<(Arc<Object>, bool)>) -> Result<HashPlan> {
        let transfer = Arc::clone(&session.transfer);
        let origin = Arc::clone(&self.origin);
        session.threads.spawn(HashPlan::new(transfer, origin, files, session.settings.verify)).await?
    }

    pub(crate) async fn session(&self, options: &LoadOptions, caching: Caching) -> Result<Session> {
        self.session_on(self.connection().await?, options, caching).await
    }

    /// Starts a session over `connection`. From then on, [`Self::report`] describes this session.
    pub(crate) async fn session_on(
        &self,
        connection: Connection,
        options: &LoadOptions,
        caching: Caching,
    ) -> Result<Session> {
        let settings = options.settings(self.tuning)?;
        let Connection { store, threads, shared } = connection;
        let meter = Meter::start(settings.tuning.cores, settings.memory_limit);
        let reporter = options.reporter.clone().unwrap_or_else(|| self.reporter());
        reporter.add(Arc::clone(&meter));
        *lock(&self.last_load) = Some(reporter);
        let tuning = settings.tuning;
        let counters = Arc::clone(&meter.transfer);
        let policy = CachePolicy {
            model: self.origin.name.clone(),
            memory: settings.memory_limit,
            timeout: tuning.timeout,
            always_waits: caching == Caching::Required,
        };
        let cache = self.cache.clone().filter(|_| caching != Caching::Off);
        let shared = shared.filter(|_| caching != Caching::Off);
        let transfer = threads.spawn(async move {
            let (model, memory) = (policy.model.clone(), policy.memory);
            let transfer = Transfer::with_cache(store, tuning, counters, cache, policy, true).await;
            if let Some(shared) = shared {
                transfer.use_shared_cache(shared, model, memory).await;
            }
            transfer
        });
        Ok(Session { transfer: transfer.await?, threads, settings, meter })
    }

    /// The connection that the source was opened with or, in a forked child, a new one.
    pub(crate) async fn connection(&self) -> Result<Connection> {
        match self.connection.get() {
            Some(connection) => Ok(connection.clone()),
            None => self.connect(None).await,
        }
    }

    /// Makes a new connection with threads of its own, which stay on the processors of `node` if one is given.
    pub(crate) async fn connect(&self, node: Option<NumaNode>) -> Result<Connection> {
        let threads = start_threads(&self.source, self.tuning, node)?;
        let source = self.source.clone();
        let options = self.options.storage_options.clone();
        let (store, _) = threads.spawn(async move { store::connect(&source, &options).await }).await??;
        if let Some((registry, digest)) = store.registry().zip(self.origin.commit.as_ref()) {
            registry.pin(digest);
        }
        let store = match self.origin.replay.clone() {
            Some((manifest, offline)) => Arc::new(Replay::new(store, manifest, offline)),
            None => store,
        };
        Ok(Connection::new(store, threads, self.shared_cache.clone()))
    }
}

/// Starts the async runtime for a source. With a `node`, every thread stays on that NUMA node's processors.
pub(super) fn start_threads(source: &Source, tuning: TransferSettings, node: Option<NumaNode>) -> Result<Arc<Threads>> {
    // Local files are read on threads that are made on demand, so only a network source needs several workers.
    let workers = if matches!(source, Source::Local(_)) { 1 } else { tuning.cores.min(32) };
    Threads::start(workers, move || node.iter().for_each(NumaNode::enter))
}
