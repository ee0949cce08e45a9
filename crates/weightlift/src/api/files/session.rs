//! The connection to a source, and the sessions in which requests are made over it.

use std::sync::Arc;

use super::SourceFiles;
use crate::base::error::Result;
use crate::base::memory::lock;
use crate::base::runtime::Threads;
use crate::fetch::cache::CachePolicy;
use crate::fetch::transfer::Transfer;
use crate::load::cuda::NumaNode;
use crate::load::hash_plan::HashPlan;
use crate::request::options::{LoadOptions, LoadSettings, Tuning};
use crate::request::report::Meter;
use crate::store::source::Source;
use crate::store::{self, Object, Store};

/// A client of the store, and the threads that its connections belong to.
#[derive(Clone)]
pub(crate) struct Connection {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) threads: Arc<Threads>,
}

/// All that one piece of work needs to make requests.
pub(crate) struct Session {
    pub(crate) threads: Arc<Threads>,
    pub(crate) transfer: Arc<Transfer>,
    pub(crate) settings: LoadSettings,
    pub(crate) meter: Arc<Meter>,
}

/// How a session uses the node cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caching {
    Off,
    /// Blocks are not cached if the disk lags and no other load wants them.
    BestEffort,
    /// Every block is cached, however slow the disk.
    Required,
}

impl SourceFiles {
    pub(crate) async fn plan_hashes(&self, session: &Session, files: Vec<(Arc<Object>, bool)>) -> Result<HashPlan> {
        let (transfer, origin) = (Arc::clone(&session.transfer), Arc::clone(&self.origin));
        session.threads.spawn(HashPlan::new(transfer, origin, files, session.settings.verify)).await?
    }

    pub(crate) async fn session(&self, options: &LoadOptions, caching: Caching) -> Result<Session> {
        self.session_on(self.connection().await?, options, caching).await
    }

    pub(crate) async fn session_on(
        &self,
        connection: Connection,
        options: &LoadOptions,
        caching: Caching,
    ) -> Result<Session> {
        let settings = options.settings(self.tuning)?;
        let Connection { store, threads } = connection;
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
        let transfer = threads.spawn(Transfer::with_cache(store, tuning, counters, cache, policy, true));
        Ok(Session { transfer: transfer.await?, threads, settings, meter })
    }

    pub(crate) async fn connection(&self) -> Result<Connection> {
        match self.connection.get() {
            Some(connection) => Ok(connection.clone()),
            None => self.connect(None).await,
        }
    }

    pub(crate) async fn connect(&self, node: Option<NumaNode>) -> Result<Connection> {
        let (threads, source, options) = (
            start_threads(&self.source, self.tuning, node)?,
            self.source.clone(),
            self.options.storage_options.clone(),
        );
        let (store, _) = threads.spawn(async move { store::connect(&source, &options).await }).await??;
        Ok(Connection { store, threads })
    }
}

/// With a `node`, every thread stays on its processors.
pub(super) fn start_threads(source: &Source, tuning: Tuning, node: Option<NumaNode>) -> Result<Arc<Threads>> {
    // Files are read on threads made as they are needed, so only a network keeps these busy.
    let workers = if matches!(source, Source::Local(_)) { 1 } else { tuning.cores.min(32) };
    Threads::start(workers, move || node.iter().for_each(NumaNode::enter))
}
