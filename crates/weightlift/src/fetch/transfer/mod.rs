//! Runs requests to a store: how many at once, how large, and what to do when one fails or lags.
//!
//! Retries, timeouts and hedges live here alone.

mod cached;
mod latencies;
pub(crate) mod layers;
mod limiter;
mod rate_limit;
mod retry;
pub(crate) mod shared;
mod split;
#[cfg(test)]
mod tests;
mod writes;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures_util::future::try_join_all;
use latencies::{RecentLatencies, RecentPauses};
use limiter::{ConcurrencyLimiter, RequestPermit};
use rate_limit::RateLimitNotice;
use retry::Job;
use shared::SharedTier;
use tokio::sync::Semaphore;
use tokio_util::sync::DropGuard;
pub(crate) use writes::WriteRetrier;

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::limits;
use crate::base::memory::{Loan, Part, Sink, headroom, lock};
use crate::base::runtime::{Task, spawn};
use crate::base::text::Size;
use crate::fetch::cache::Cache;
use crate::request::options::TransferSettings;
use crate::request::report::Counters;
use crate::store::chunks::ChunkHasher;
use crate::store::{Feed, Listing, Medium, Object, Paging, Store, Version};

/// The CRC-32 of each range that was read while opening, by the file's path. The table of tensors was made from those
/// bytes, so hashing the file later must find the same ones.
pub(crate) type HeaderChecksums = HashMap<String, Vec<(Range<u64>, u32)>>;

/// Runs the requests of one load, or of opening one checkpoint, under a shared concurrency limit.
pub(crate) struct Transfer {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) counters: Arc<Counters>,
    tuning: TransferSettings,
    limiter: ConcurrencyLimiter,
    /// How many bytes have been asked of the store itself.
    started_bytes: AtomicU64,
    latencies: RecentLatencies,
    pauses: RecentPauses,
    rate_limit: RateLimitNotice,
    cache: Option<Cache>,
    /// The shared cache, with the guard that stops its work when this is dropped.
    shared: OnceLock<(Arc<SharedTier>, DropGuard)>,
    /// Limits how many reads go through a cache at once.
    cached_reads: Arc<Semaphore>,
    header_checksums: Mutex<HeaderChecksums>,
    /// Whether the store has ever answered. Until it has, a refused connection more likely means a wrong address.
    reached: AtomicBool,
}

impl Transfer {
    /// `reached` says whether the store has answered before.
    pub(crate) fn new(
        store: Arc<dyn Store>,
        tuning: TransferSettings,
        counters: Arc<Counters>,
        cache: Option<Cache>,
        reached: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            limiter: ConcurrencyLimiter::new(tuning, &*store),
            store,
            counters,
            tuning,
            started_bytes: AtomicU64::new(0),
            latencies: RecentLatencies::default(),
            pauses: RecentPauses::default(),
            rate_limit: RateLimitNotice::default(),
            cache,
            shared: OnceLock::new(),
            cached_reads: Arc::new(Semaphore::new(cached::MAX_CACHED_READS)),
            header_checksums: Mutex::default(),
            reached: reached.into(),
        })
    }

    /// A new transfer to the same store and with the same counters, but with no cache and a timeout of at most
    /// `timeout`.
    pub(crate) fn with_timeout(&self, timeout: Duration) -> Arc<Self> {
        let tuning = self.tuning.with_max_timeout(Some(timeout));
        Self::new(Arc::clone(&self.store), tuning, Arc::clone(&self.counters), None, true)
    }

    /// A new transfer to the same store and with the same counters, but with no cache.
    pub(crate) fn uncached(&self) -> Arc<Self> {
        self.with_timeout(self.tuning.timeout)
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.tuning.timeout
    }

    /// Runs a listing or a lookup with retries. A registry can answer only once its tar layers have been read.
    async fn look_up<T, F: Future<Output = Result<T>>>(&self, path: &str, send: impl Fn() -> F) -> Result<T> {
        let attempt = || async { self.with_retries(Job::lookup(self, path).await, |_| send()).await };
        let outcome = attempt().await;
        match self.store.registry().filter(|registry| outcome.is_err() && registry.has_archives()) {
            Some(registry) => layers::open(self, registry).await?,
            None => return outcome,
        }
        attempt().await
    }

    /// Lists a folder, following all of its pages. Returns `None` if the store cannot list.
    pub(crate) async fn list(&self, folder: &str) -> Result<Option<Listing>> {
        let mut all = Listing::default();
        let mut paging = Paging::default();
        loop {
            let page_token = all.next_page.take();
            let send = || self.store.list(folder, page_token.as_deref());
            let Some(listing) = self.look_up(folder, send).await? else {
                return Ok(None);
            };
            all.next_page = paging.after(&listing, &self.store.url(folder))?;
            all.files.extend(listing.files);
            all.folders.extend(listing.folders);
            if all.next_page.is_none() {
                return Ok(Some(all));
            }
        }
    }

    /// Looks up one file, with retries. Returns `None` if it does not exist.
    pub(crate) async fn stat(&self, path: &str) -> Result<Option<Object>> {
        self.look_up(path, || self.store.stat(path)).await
    }

    /// As `stat`, with one attempt and no time limit.
    pub(crate) async fn stat_once(&self, path: &str) -> Result<Option<Object>> {
        self.counters.requests.fetch_add(1, Ordering::Relaxed);
        self.store.stat(path).await
    }

    /// Like `stat`, for an optional file. A denial counts as absence, since a store that forbids listing also denies
    /// requests for missing files.
    pub(crate) async fn probe(&self, path: &str) -> Result<Option<Object>> {
        match self.stat(path).await {
            Err(error) if error.code() == ErrorCode::AccessDenied => Ok(None),
            outcome => outcome,
        }
    }

    /// The medium that would serve this range if it were read now.
    pub(crate) async fn medium(&self, object: &Arc<Object>, range: Range<u64>) -> Medium {
        if object.is_unversioned() {
            return Medium::Sequential;
        }
        if let Some(medium) = self.cached_medium(object, range.start.midpoint(range.end)).await {
            return medium;
        }
        self.store.medium(object, range).await
    }

    /// Reads a whole file that should be small, such as an index. Fails if it is larger than a header may be.
    pub(crate) async fn whole(self: &Arc<Self>, object: &Arc<Object>) -> Result<Vec<u8>> {
        if object.size > limits::HEADER_BYTES {
            let url = self.store.url(&object.path);
            let limit = Size(limits::HEADER_BYTES);
            let message = format!("{url} has {}, which is past the limit of {limit}", Size(object.size));
            return Err(Error::new(ErrorCode::TooLarge, message, "check that it is the file that its name says"));
        }
        self.bytes(object, 0..object.size).await
    }

    /// Reads a range into a new buffer, and records its checksum in the header checksums.
    ///
    /// The caller must have checked the range's length. The cache fetches only the chunks that the range touches.
    pub(crate) async fn bytes(self: &Arc<Self>, object: &Arc<Object>, range: Range<u64>) -> Result<Vec<u8>> {
        readable(object)?;
        let len = range.end - range.start;
        // Parsing copies the bytes once, and again for their names and texts.
        headroom::check_each(len as usize / 1024, 3 * 1024)
            .map_err(|error| error.map_message(|what| format!("{} {what}", self.store.url(&object.path))))?;
        let medium = match object.usual_medium() {
            Medium::Network => self.store.medium(object, range.clone()).await,
            medium => medium,
        };
        let (loan, window) = Loan::new(vec![0; len as usize]);
        let parts = vec![Part { offset: range.start, window }];
        finish(self.start_within(object, range.clone(), parts, medium, len).await).await?;
        let bytes = loan.reclaim()?;
        let checksum = crc32fast::hash(&bytes);
        lock(&self.header_checksums).entry(object.path.clone()).or_default().push((range, checksum));
        Ok(bytes)
    }

    /// Removes and returns the checksums of the ranges that `bytes` has read so far.
    pub(crate) fn take_header_checksums(&self) -> HeaderChecksums {
        std::mem::take(&mut lock(&self.header_checksums))
    }

    /// Starts the reads that fill `parts`, in order, each when there is room for it.
    ///
    /// `remaining` is how many bytes the caller has yet to ask for, these included.
    pub(crate) async fn start(
        self: &Arc<Self>,
        object: &Arc<Object>,
        parts: Vec<Part>,
        medium: Medium,
        remaining: u64,
    ) -> Reads {
        self.start_within(object, 0..object.size, parts, medium, remaining).await
    }

    /// Like `start`, but the cache fetches no chunk that lies outside `cache_bounds`.
    async fn start_within(
        self: &Arc<Self>,
        object: &Arc<Object>,
        cache_bounds: Range<u64>,
        parts: Vec<Part>,
        medium: Medium,
        remaining: u64,
    ) -> Reads {
        let bytes = parts.iter().map(|part| part.window.len() as u64).sum();
        self.counters.asked(medium, bytes);
        if let Some(file) = self.cached_file(object) {
            return self.start_cached(object, &file, cache_bounds, parts, medium).await;
        }
        if medium == Medium::Network && self.shared_file(object).is_some() {
            return self.start_shared(object, parts).await;
        }
        let mut reads = Vec::new();
        let started = self.started_bytes.fetch_add(bytes, Ordering::Relaxed);
        let size_after = |bytes| self.limiter.read_size(medium, started + bytes, remaining.saturating_sub(bytes));
        for parts in split::split(parts, size_after) {
            let this = Arc::clone(self);
            let object = Arc::clone(object);
            let permit = self.limiter.acquire(medium).await;
            reads.push(spawn(async move { this.fetch(&object, Arc::new(Sink::new(parts)), None, permit).await }));
        }
        reads
    }

    /// Fills `buffer`, which is as long as `range`, in one request to the store itself.
    async fn read_from_store<B>(&self, object: &Arc<Object>, range: Range<u64>, buffer: B) -> Result<B>
    where
        B: AsMut<[u8]> + Send + 'static,
    {
        readable(object)?;
        let (loan, window) = Loan::new(buffer);
        let parts = Vec::from_iter((!range.is_empty()).then_some(Part { offset: range.start, window }));
        let permit = self.limiter.acquire(object.usual_medium()).await;
        self.fetch(object, Arc::new(Sink::new(parts)), None, permit).await?;
        loan.reclaim()
    }

    /// Fills the sink from the store itself. A `hasher` is given the same bytes as they arrive.
    async fn fetch(
        &self,
        object: &Arc<Object>,
        sink: Arc<Sink>,
        hasher: Option<&Arc<Mutex<ChunkHasher>>>,
        permit: RequestPermit,
    ) -> Result<()> {
        let medium = permit.medium;
        let new_feed = || {
            Arc::new(
                Feed::new(Arc::clone(&sink), medium, Arc::clone(&self.counters.bytes)).with_hasher(hasher.cloned()),
            )
        };
        let send = |feed: Option<Arc<Feed>>| async { self.store.read(object, feed.expect("a read has a feed")).await };
        let mut permit = Some(permit);
        // A server may send less than it was asked for.
        while !sink.remaining().is_empty() {
            let permit = match permit.take() {
                Some(permit) => permit,
                None => self.limiter.acquire(medium).await,
            };
            self.with_retries(Job { path: &object.path, permit, read: Some((&sink, &new_feed)) }, send).await?;
        }
        Ok(())
    }
}

/// Reads in flight. Dropping them cancels them.
pub(crate) type Reads = Vec<Task<Result<()>>>;

/// Waits for all of the reads. The first failure cancels the rest.
pub(crate) async fn finish(reads: Reads) -> Result<()> {
    try_join_all(reads.into_iter().map(|read| async { read.await? })).await.map(drop)
}

/// Fails for a file that was listed but is known not to open.
pub(crate) fn readable(object: &Object) -> Result<()> {
    if let Version::Unreadable(error) = &object.version { Err(error.clone()) } else { Ok(()) }
}
