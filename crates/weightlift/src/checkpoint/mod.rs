//! An opened checkpoint, and the ways to read it.

mod choose;
mod cuda;
mod files;

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use crate::cache::CachePolicy;
use crate::cuda::Node;
use crate::load::{self, Load, Meter, Purpose, Reader, StreamInto};
use crate::memory::{Borrowed, lock};
use crate::open::{self, Opened, Origin};
use crate::options::{CacheSettings, LoadSettings, Tuning};
use crate::resolve::Catalog;
use crate::session::{ProcessBound, Threads};
use crate::source::Source;
use crate::store::{self, Object, Store};
use crate::text::count;
use crate::transfer::Transfer;
use crate::verify::Plan;
use crate::{FileInfo, LoadOptions, OpenOptions, Report, Reporter, Result, Stream, Tensor, TensorInfo, Value, Warning};

/// One set of weight files, pinned to the versions that were found, with every header read and checked.
///
/// It may be used from several threads at once, and in a forked child.
pub struct Checkpoint {
    catalog: Arc<Catalog>,
    origin: Arc<Origin>,
    by_name: OnceLock<Vec<usize>>,
    elements_by_file: OnceLock<HashMap<String, u64>>,
    connection: ProcessBound<Connection>,
    /// What a forked child needs to make a connection of its own.
    source: Source,
    options: OpenOptions,
    tuning: Tuning,
    cache: Option<CacheSettings>,
    opening: Report,
    last_load: Mutex<Option<Reporter>>,
}

#[derive(Clone)]
struct Connection {
    store: Arc<dyn Store>,
    threads: Arc<Threads>,
}

/// All that one piece of work needs to make requests.
struct Session {
    threads: Arc<Threads>,
    transfer: Arc<Transfer>,
    settings: LoadSettings,
    meter: Arc<Meter>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Caching {
    Off,
    /// Blocks are skipped if the disk lags and nobody else wants them.
    Eager,
    Patient,
}

impl Checkpoint {
    /// Finds the weights at `source` and reads their headers.
    ///
    /// A source is a path, a URL (`file://`, `s3://`, `gs://`, `az://`, `http(s)://`,
    /// `hf://org/name[@revision][/path]`) or a Hub id.
    pub fn open(source: impl AsRef<OsStr>, options: &OpenOptions) -> Result<Self> {
        pollster::block_on(Self::open_async(source, options))
    }

    /// [`Checkpoint::open`] for async code.
    pub async fn open_async(source: impl AsRef<OsStr>, options: &OpenOptions) -> Result<Self> {
        let (source, tuning) = (Source::parse(source.as_ref())?, options.tuning()?);
        let (cache, threads) = (options.cache()?, start_threads(&source, tuning, None)?);
        let Opened { source, store, catalog, origin, report } =
            threads.spawn(open::open(source, options.clone(), tuning)).await??;
        tracing::debug!(
            "opened {}: {} in {}",
            store.url(&origin.folder),
            count(catalog.tensors.len(), "tensor"),
            count(origin.files.len(), "file"),
        );
        Ok(Self {
            catalog: Arc::new(catalog),
            origin: Arc::new(origin),
            cache,
            by_name: OnceLock::new(),
            elements_by_file: OnceLock::new(),
            connection: ProcessBound::new(Connection { store, threads }),
            source,
            options: options.clone(),
            tuning,
            opening: report,
            last_load: Mutex::default(),
        })
    }

    /// Every tensor, in file order.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.catalog.tensors
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        Some(&self.tensors()[self.position(name)?])
    }

    fn position(&self, name: &str) -> Option<usize> {
        let tensors = self.tensors();
        let by_name = self.by_name.get_or_init(|| {
            let mut order: Vec<_> = (0..tensors.len()).collect();
            order.sort_unstable_by_key(|&index| tensors[index].name());
            order
        });
        Some(by_name[by_name.binary_search_by_key(&name, |&index| tensors[index].name()).ok()?])
    }

    /// Every file that was considered, with the reason that it was chosen or skipped.
    pub fn files(&self) -> &[FileInfo] {
        &self.catalog.files
    }

    /// The metadata in the files' headers. Where they disagree, the first file's stands.
    pub fn metadata(&self) -> &BTreeMap<String, Value> {
        &self.catalog.metadata
    }

    /// What was odd about the source.
    pub fn warnings(&self) -> &[Warning] {
        &self.catalog.warnings
    }

    /// The figures of the load that was started last, so far. Where loads overlap, give each a [`Reporter`].
    pub fn report(&self) -> Report {
        lock(&self.last_load).as_ref().map_or_else(|| self.opening.clone(), Reporter::report)
    }

    /// A new collector for the figures and warnings of one load, to be given in [`LoadOptions::reporter`].
    pub fn reporter(&self) -> Reporter {
        Reporter::new(self.opening.clone())
    }

    /// Whether a node cache is set.
    #[doc(hidden)]
    pub fn has_cache(&self) -> bool {
        self.cache.is_some()
    }

    /// Reads the tensors into memory, in file order, after checking that they fit.
    pub fn load(&self, options: &LoadOptions) -> Result<Vec<Tensor>> {
        pollster::block_on(self.load_async(options))
    }

    /// [`Checkpoint::load`] for async code.
    pub async fn load_async(&self, options: &LoadOptions) -> Result<Vec<Tensor>> {
        let mut stream = self.start(options, Purpose::Keep, Caching::Eager).await?;
        let mut tensors = Vec::new();
        while let Some(tensor) = stream.next_async().await {
            tensors.push(tensor?);
        }
        Ok(tensors)
    }

    /// Starts reading the tensors, no further ahead of the caller than `memory_limit`.
    pub fn stream(&self, options: &LoadOptions) -> Result<Stream> {
        pollster::block_on(self.stream_async(options))
    }

    /// [`Checkpoint::stream`] for async code.
    pub async fn stream_async(&self, options: &LoadOptions) -> Result<Stream> {
        self.start(options, Purpose::Stream, Caching::Eager).await
    }

    /// A stream in which the tensor at each of these positions lands in the buffer that comes with it.
    #[doc(hidden)]
    pub async fn stream_into<B>(&self, buffers: Vec<(usize, B)>, options: &LoadOptions) -> Result<StreamInto>
    where
        B: AsMut<[u8]> + Send + 'static,
    {
        let tensors = self.selected(options)?;
        StreamInto::start(self.prepare(&tensors, options, Caching::Eager).await?, tensors, buffers)
    }

    /// Fills each buffer with the tensor of its name. The names take the place of `select`.
    ///
    /// An unknown name or a wrong length is a `mismatch`, before anything is written. After any other error the
    /// buffers' contents are undefined.
    pub fn read_into<'a>(
        &self,
        buffers: impl IntoIterator<Item = (&'a str, &'a mut [u8])>,
        options: &LoadOptions,
    ) -> Result<()> {
        Borrowed::scope(buffers, |buffers| pollster::block_on(self.read_into_async(buffers, options)).map(drop))
    }

    /// [`Checkpoint::read_into`] for async code, which must own the buffers. It gives them back filled.
    ///
    /// Dropping the future blocks until the writes under way have ended.
    pub async fn read_into_async<B>(&self, buffers: Vec<(String, B)>, options: &LoadOptions) -> Result<Vec<(String, B)>>
    where
        B: AsMut<[u8]> + Send + 'static,
    {
        let tensors = self.selected(&options.for_names(buffers.iter().map(|(name, _)| name.as_str())))?;
        load::fill(self.prepare(&tensors, options, Caching::Eager).await?, &tensors, buffers).await
    }

    /// Reads a range of each leading dimension of one tensor, and all of the others. It ignores `select` and `shard`.
    pub fn slice(&self, name: &str, ranges: &[Range<u64>], options: &LoadOptions) -> Result<Tensor> {
        pollster::block_on(self.slice_async(name, ranges, options))
    }

    /// [`Checkpoint::slice`] for async code.
    pub async fn slice_async(&self, name: &str, ranges: &[Range<u64>], options: &LoadOptions) -> Result<Tensor> {
        Ok(self.load_async(&options.for_slice(name, ranges)?).await?.remove(0))
    }

    async fn start(&self, options: &LoadOptions, purpose: Purpose, caching: Caching) -> Result<Stream> {
        let tensors = self.selected(options)?;
        Stream::start(self.prepare(&tensors, options, caching).await?, tensors, purpose)
    }

    async fn prepare(&self, tensors: &[TensorInfo], options: &LoadOptions, caching: Caching) -> Result<Load> {
        self.prepare_on(self.connection().await?, tensors, options, caching).await
    }

    async fn prepare_on(
        &self,
        connection: Connection,
        tensors: &[TensorInfo],
        options: &LoadOptions,
        caching: Caching,
    ) -> Result<Load> {
        let session = self.session_on(connection, options, caching).await?;
        let plan = self.plan_hashes(&session, self.files_read(tensors, options)).await?;
        let Session { threads, transfer, settings, meter } = session;
        let unused = self.shard(options).and_then(|shard| shard.rules().unused(self.tensors()));
        unused.into_iter().for_each(|warning| transfer.counters.warn(warning));
        let reader = Reader::new(transfer, Arc::new(plan), Arc::clone(&self.origin), settings.memory_limit / 4);
        Ok(Load { threads, reader, settings, meter })
    }

    async fn plan_hashes(&self, session: &Session, files: Vec<(Arc<Object>, bool)>) -> Result<Plan> {
        let (transfer, origin) = (Arc::clone(&session.transfer), Arc::clone(&self.origin));
        session.threads.spawn(Plan::new(transfer, origin, files, session.settings.verify)).await?
    }

    async fn session(&self, options: &LoadOptions, caching: Caching) -> Result<Session> {
        self.session_on(self.connection().await?, options, caching).await
    }

    async fn session_on(&self, connection: Connection, options: &LoadOptions, caching: Caching) -> Result<Session> {
        let (settings, Connection { store, threads }) = (options.settings(self.tuning)?, connection);
        let meter = Meter::start(&settings);
        let reporter = options.reporter.clone().unwrap_or_else(|| self.reporter());
        reporter.add(Arc::clone(&meter));
        *lock(&self.last_load) = Some(reporter);
        let (tuning, counters) = (settings.tuning, Arc::clone(&meter.transfer));
        let policy = CachePolicy {
            model: self.origin.name.clone(),
            memory: settings.memory_limit,
            timeout: tuning.timeout,
            always_waits: caching == Caching::Patient,
        };
        let cache = self.cache.clone().filter(|_| caching != Caching::Off);
        let transfer = threads.spawn(Transfer::with_cache(store, tuning, counters, cache, policy, true));
        Ok(Session { transfer: transfer.await?, threads, settings, meter })
    }

    async fn connection(&self) -> Result<Connection> {
        match self.connection.get() {
            Some(connection) => Ok(connection.clone()),
            None => self.connect(None).await,
        }
    }

    async fn connect(&self, node: Option<Node>) -> Result<Connection> {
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
fn start_threads(source: &Source, tuning: Tuning, node: Option<Node>) -> Result<Arc<Threads>> {
    // Files are read on threads made as they are needed, so only a network keeps these busy.
    let workers = if matches!(source, Source::Local(_)) { 1 } else { tuning.cores.min(32) };
    Threads::start(workers, move || node.iter().for_each(Node::enter))
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("tensors", &self.tensors().len()).finish_non_exhaustive()
    }
}
