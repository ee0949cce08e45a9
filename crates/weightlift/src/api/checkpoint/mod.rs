//! An opened checkpoint, and the ways to read it.

mod choose;
mod cuda;
mod push;
mod whole_files;

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::api::files::{Caching, Connection, OriginFallback, Session, SourceFiles};
use crate::base::error::{Result, Warning};
use crate::base::memory::Borrowed;
use crate::discover::open::OpenMode;
use crate::discover::resolve::{Catalog, FileInfo};
use crate::format::value::Value;
use crate::load::pipeline::{self, Load, Purpose, SpanReader, Stream, StreamInto};
use crate::request::options::{LoadOptions, OpenOptions};
use crate::request::report::{Report, Reporter};
use crate::request::tensor::{Tensor, TensorInfo};

/// One set of weight files, pinned to the versions that were found, with every header read and checked.
///
/// It may be used from several threads at once, and in a forked child.
pub struct Checkpoint {
    source_files: SourceFiles,
    catalog: Arc<Catalog>,
    /// The positions of the tensors, sorted by name.
    by_name: OnceLock<Vec<usize>>,
    /// For each file's name, the number of elements in all its tensors.
    elements_by_file: OnceLock<HashMap<String, u64>>,
}

impl Checkpoint {
    /// Finds the weights at `source` and reads their headers.
    ///
    /// A source is a path, a URL (`file://`, `s3://`, `gs://`, `az://`, `http(s)://`,
    /// `oci://registry/name[:tag]`, `hf://org/name[@revision][/path]`) or a Hub id.
    pub fn open(source: impl AsRef<OsStr>, options: &OpenOptions) -> Result<Self> {
        pollster::block_on(Self::open_async(source, options))
    }

    /// [`Checkpoint::open`] for async code.
    pub async fn open_async(source: impl AsRef<OsStr>, options: &OpenOptions) -> Result<Self> {
        let (source_files, catalog) = SourceFiles::open(source.as_ref(), options, OpenMode::Weights).await?;
        Ok(Self {
            source_files,
            catalog: Arc::new(catalog),
            by_name: OnceLock::new(),
            elements_by_file: OnceLock::new(),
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

    /// The position of the tensor of this name in [`Self::tensors`].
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

    /// The metadata in the files' headers. Where they disagree, the first file's value is kept.
    pub fn metadata(&self) -> &BTreeMap<String, Value> {
        &self.catalog.metadata
    }

    /// The warnings from opening the source.
    pub fn warnings(&self) -> &[Warning] {
        &self.catalog.warnings
    }

    /// The figures of the load that was started last, so far. Where loads overlap, give each a [`Reporter`].
    pub fn report(&self) -> Report {
        self.source_files.report()
    }

    /// A new collector for the figures and warnings of one load, to be given in [`LoadOptions::reporter`].
    pub fn reporter(&self) -> Reporter {
        self.source_files.reporter()
    }

    /// The chosen files, for work that needs no tensors.
    #[doc(hidden)]
    pub fn source_files(&self) -> &SourceFiles {
        &self.source_files
    }

    /// Reads the tensors into memory, in file order, after checking that they fit.
    pub fn load(&self, options: &LoadOptions) -> Result<Vec<Tensor>> {
        pollster::block_on(self.load_async(options))
    }

    /// [`Checkpoint::load`] for async code.
    pub async fn load_async(&self, options: &LoadOptions) -> Result<Vec<Tensor>> {
        let options = self.source_files.with_reporter(options);
        let mut fallback = OriginFallback::default();
        loop {
            let tensors = self.selected(&options)?;
            let load = self.prepare(&tensors, &options, Caching::BestEffort).await?;
            let meter = Arc::clone(&load.meter);
            match Stream::start(load, tensors, Purpose::Keep)?.collect_async().await {
                Err(error) if fallback.should_retry(&error, &meter) => {}
                outcome => return outcome,
            }
        }
    }

    /// Starts reading the tensors, no further ahead of the caller than `memory_limit`.
    pub fn stream(&self, options: &LoadOptions) -> Result<Stream> {
        pollster::block_on(self.stream_async(options))
    }

    /// [`Checkpoint::stream`] for async code.
    pub async fn stream_async(&self, options: &LoadOptions) -> Result<Stream> {
        self.start_stream(options, Caching::BestEffort).await
    }

    /// Starts a stream that reads the tensor at each of these positions into the buffer that is paired with it.
    #[doc(hidden)]
    pub async fn stream_into<B>(&self, buffers: Vec<(usize, B)>, options: &LoadOptions) -> Result<StreamInto>
    where
        B: AsMut<[u8]> + Send + 'static,
    {
        let tensors = self.selected(options)?;
        StreamInto::start(self.prepare(&tensors, options, Caching::BestEffort).await?, tensors, buffers)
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
        let options = self.source_files.with_reporter(options);
        let mut buffers = buffers;
        let mut fallback = OriginFallback::default();
        loop {
            let load = self.prepare(&tensors, &options, Caching::BestEffort).await?;
            let meter = Arc::clone(&load.meter);
            match pipeline::fill(load, &tensors, &mut buffers).await {
                Err(error) if fallback.should_retry(&error, &meter) => {}
                outcome => return outcome.map(|()| buffers),
            }
        }
    }

    /// Reads a range of each leading dimension of one tensor, and all of the others. It ignores `select` and `shard`.
    pub fn slice(&self, name: &str, ranges: &[Range<u64>], options: &LoadOptions) -> Result<Tensor> {
        pollster::block_on(self.slice_async(name, ranges, options))
    }

    /// [`Checkpoint::slice`] for async code.
    pub async fn slice_async(&self, name: &str, ranges: &[Range<u64>], options: &LoadOptions) -> Result<Tensor> {
        Ok(self.load_async(&options.for_slice(name, ranges)?).await?.remove(0))
    }

    async fn start_stream(&self, options: &LoadOptions, caching: Caching) -> Result<Stream> {
        let tensors = self.selected(options)?;
        Stream::start(self.prepare(&tensors, options, caching).await?, tensors, Purpose::Stream)
    }

    async fn prepare(&self, tensors: &[TensorInfo], options: &LoadOptions, caching: Caching) -> Result<Load> {
        self.prepare_on(self.source_files.connection().await?, tensors, options, caching).await
    }

    /// Sets up a load of `tensors` over `connection`: its session, the files that it hashes, and its reader.
    async fn prepare_on(
        &self,
        connection: Connection,
        tensors: &[TensorInfo],
        options: &LoadOptions,
        caching: Caching,
    ) -> Result<Load> {
        let session = self.source_files.session_on(connection, options, caching).await?;
        let plan = self.source_files.plan_hashes(&session, self.files_read(tensors, options)).await?;
        let Session { threads, transfer, settings, meter } = session;
        let unused = self.shard(options).and_then(|shard| shard.rules().unused(self.tensors()));
        unused.into_iter().for_each(|warning| transfer.counters.warn(warning));
        let reader =
            SpanReader::new(transfer, Arc::new(plan), Arc::clone(&self.source_files.origin), settings.memory_limit / 4);
        Ok(Load { threads, reader, settings, meter })
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("tensors", &self.tensors().len()).finish_non_exhaustive()
    }
}
