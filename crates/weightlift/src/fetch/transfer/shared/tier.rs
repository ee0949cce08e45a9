//! One load's use of the shared cache, and what it does when that fails.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::block::BlockKey;
use super::claims::Claims;
use super::contribute::{Backlog, Contribution};
use super::deadlines::{Deadlines, RaceLimiter};
use super::layout::{self, About};
use super::listings::Listings;
use super::upcoming::UpcomingBlocks;
use super::{SharedBlock, SharedClient, SharedConnection, SharedFile};
use crate::base::error::{Error, ErrorCode, Result, Warning};
use crate::base::memory::{Arena, Block, Request, lock};
use crate::fetch::cache::BLOCK;
use crate::fetch::transfer::Transfer;
use crate::request::options::TransferSettings;
use crate::store::Object;

/// A smaller file comes from its origin. Sharing it would take more requests than it saves.
const MIN_FILE_BYTES: u64 = 1 << 20;
/// The memory that a block takes. With its checksums, it reaches into one more huge page.
const BUFFER_BYTES: u64 = BLOCK + (2 << 20);
const MAX_BUFFERS: u64 = 128;
const PRUNE_HINT: &str = "its copy in the shared cache may be wrong, and this machine cannot remove that; run \
                          `weightlift cache prune MODEL --shared-cache PLACE` on one that can, or unset \
                          `shared_cache`";

pub(crate) struct SharedTier {
    connection: Arc<SharedConnection>,
    pub(super) client: Arc<SharedClient>,
    /// It has no cache, and shares the load's counters.
    pub(crate) origin: Arc<Transfer>,
    /// What `cache list` shows the files under.
    model: String,
    /// The files that this load has asked for, by their keys in the cache.
    files: Mutex<HashMap<String, Arc<SharedFile>>>,
    discarded: tokio::sync::Mutex<HashSet<String>>,
    /// Whether a file that has failed its hash could not be removed.
    keeps_wrong_file: AtomicBool,
    pub(super) listings: Listings,
    pub(super) claims: Claims,
    pub(super) deadlines: Deadlines,
    pub(super) races: RaceLimiter,
    /// One claim of a machine that is alive is taken over at a time.
    pub(super) takeovers: Semaphore,
    pub(super) upcoming: Mutex<UpcomingBlocks>,
    /// Limits the fetches of blocks that the load has not yet asked for.
    pub(super) ahead: Arc<Semaphore>,
    pub(super) contributions: Mutex<HashMap<BlockKey, Contribution>>,
    pub(super) backlog: watch::Sender<Backlog>,
    /// The records of files' use that are being written.
    touches: TaskTracker,
    buffers: Arc<Semaphore>,
    pub(super) buffer_count: usize,
    arena: Mutex<Arena>,
    /// Each of these is cancelled with the one before it: the load has ended; it reads nothing more from the shared
    /// cache; it writes nothing more there.
    pub(super) ended: CancellationToken,
    pub(super) reads_stopped: CancellationToken,
    pub(super) writes_stopped: CancellationToken,
}

impl SharedTier {
    /// It makes no request. Dropping the guard stops its tasks. Its blocks take about `memory` bytes at most.
    pub(crate) async fn open(
        connection: Arc<SharedConnection>,
        origin: Arc<Transfer>,
        tuning: TransferSettings,
        model: String,
        memory: u64,
    ) -> Result<(Arc<Self>, DropGuard)> {
        let deadlines = Deadlines::new(Arc::clone(&origin));
        let timeout = 2 * deadlines.grace;
        let client = Arc::new(SharedClient::new(connection.folder().await?, TransferSettings { timeout, ..tuning }));
        let ended = CancellationToken::new();
        let reads_stopped = ended.child_token();
        let writes_stopped = reads_stopped.child_token();
        for (cooldown, token) in [(&connection.reads, &reads_stopped), (&connection.writes, &writes_stopped)] {
            if cooldown.is_on() {
                token.cancel();
            }
        }
        let buffer_count = (memory / BUFFER_BYTES).clamp(2, MAX_BUFFERS) as usize;
        let tier = Self {
            connection,
            origin,
            model,
            files: Mutex::default(),
            discarded: tokio::sync::Mutex::default(),
            keeps_wrong_file: AtomicBool::new(false),
            listings: Listings::new(Arc::clone(&client)),
            claims: Claims::new(Arc::clone(&client), timeout, writes_stopped.clone()),
            client,
            deadlines,
            races: RaceLimiter::new(),
            takeovers: Semaphore::new(1),
            upcoming: Mutex::default(),
            // The rest of the buffers and the connections are kept for what the load needs now.
            ahead: Arc::new(Semaphore::new((buffer_count / 3).min(tuning.concurrency.unwrap_or(64) / 2).max(1))),
            contributions: Mutex::default(),
            backlog: watch::Sender::default(),
            touches: TaskTracker::new(),
            buffers: Arc::new(Semaphore::new(buffer_count)),
            buffer_count,
            arena: Mutex::new(Arena::new(0)),
            ended: ended.clone(),
            reads_stopped,
            writes_stopped,
        };
        Ok((Arc::new(tier), ended.drop_guard()))
    }

    /// Whether the origin is as near as the shared cache is. A store may learn its region from its first reply.
    pub(super) fn is_at_origins_site(&self) -> bool {
        self.origin.store.site().is_some_and(|site| Some(site) == self.client.transfer.store.site())
    }

    /// Whether reads still go to the shared cache.
    pub(crate) fn is_on(&self) -> bool {
        !self.reads_stopped.is_cancelled()
    }

    /// The key of a file that is worth sharing, and whose versions can be told apart.
    fn key(&self, object: &Object) -> Option<String> {
        let is_worth_it = object.size >= MIN_FILE_BYTES && !self.is_at_origins_site();
        Some(self.origin.store.identity(object).filter(|_| is_worth_it)?.cache_key())
    }

    pub(crate) fn file(&self, object: &Arc<Object>) -> Option<Arc<SharedFile>> {
        let key = self.key(object)?;
        let mut files = lock(&self.files);
        let file = files.entry(key).or_insert_with_key(|key| {
            let url = self.origin.store.url(&object.path);
            let about = About { model: self.model.clone(), url, size: object.size, used: 0 };
            let (access, described) = (OnceCell::new(), OnceCell::new());
            Arc::new(SharedFile { key: key.clone(), object: Arc::clone(object), about, access, described })
        });
        Some(Arc::clone(file))
    }

    /// Notes blocks that the load will ask for, in this order.
    pub(crate) fn expect(&self, blocks: Vec<SharedBlock>) {
        let mut upcoming = lock(&self.upcoming);
        blocks.into_iter().for_each(|block| upcoming.push(block));
    }

    /// Waits for the right to hold a block in memory. Returns `None` if uploads that lag are what stands in the way.
    pub(super) async fn buffer_permit(&self) -> Option<OwnedSemaphorePermit> {
        let mut backlog = self.backlog.subscribe();
        let lag = async { _ = backlog.wait_for(|backlog| backlog.overdue >= self.buffer_count.div_ceil(4)).await };
        tokio::select! {
            biased;
            permit = Arc::clone(&self.buffers).acquire_owned() => permit.ok(),
            () = lag => {
                self.warn_of_slow_uploads();
                None
            }
        }
    }

    pub(super) fn allocate(&self, len: u64) -> Result<Block> {
        let recycled = self.buffers.available_permits() as u64 * BUFFER_BYTES + BUFFER_BYTES;
        Ok(lock(&self.arena).allocate(&[Request { len: len as usize, file_offset: None }], recycled)?.remove(0))
    }

    /// Records the file's use in the background, once for each checkpoint.
    pub(super) fn touch(&self, file: &SharedFile) {
        if !self.writes_stopped.is_cancelled() && lock(&self.connection.touched).insert(file.key.clone()) {
            let (client, entry, about) = (Arc::clone(&self.client), layout::file_folder(&file.key), file.about.clone());
            self.touches.spawn(async move { client.touch(&entry, about).await });
        }
    }

    pub(super) fn warn(&self, warning: Warning) {
        self.origin.counters.warn(warning);
    }

    fn warn_of_slow_uploads(&self) {
        let message = format!(
            "uploads to the shared cache {} lag behind the source, so it lacks some blocks; a later load adds them",
            self.client.url("")
        );
        self.warn(Warning::new("shared_cache_slow", message));
    }

    /// Leaves the rest of the load to the origin.
    pub(super) fn stop_reading(&self, warning: Warning) {
        self.warn(warning);
        self.connection.reads.begin();
        self.reads_stopped.cancel();
    }

    pub(super) fn reading_failed(&self, error: Error) {
        let error = error.map_message(|cause| format!("the shared cache is not used: {cause}"));
        self.stop_reading(Warning::of("shared_cache_failed", &error));
    }

    /// Gives up this load's claims. It goes on reading what others write.
    pub(super) fn writing_failed(&self, error: Error) {
        let error = error.map_message(|cause| format!("nothing is added to the shared cache: {cause}"));
        self.warn(match error.code() {
            ErrorCode::AccessDenied => Warning::of("shared_cache_read_only", &error),
            _ => Warning::of("shared_cache_failed", &error),
        });
        self.connection.writes.begin();
        self.writes_stopped.cancel();
    }

    /// Waits for this load's uploads, since other machines do too, but not for those that are overdue.
    pub(crate) async fn flush(&self) {
        lock(&self.upcoming).clear();
        let mut backlog = self.backlog.subscribe();
        let settled = backlog.wait_for(|backlog| backlog.all == backlog.overdue).await.map(|backlog| backlog.overdue);
        if settled.is_ok_and(|overdue| overdue > 0) {
            self.warn_of_slow_uploads();
            self.connection.writes.begin();
            self.writes_stopped.cancel();
        }
        self.touches.close();
        let last_writes = async { tokio::join!(self.claims.release(), self.touches.wait()) };
        let _ = tokio::time::timeout(self.deadlines.grace, last_writes).await;
    }

    /// Removes a file whose bytes have failed their hash. The checkpoint's next loads ask the origin even if that
    /// fails.
    ///
    /// Its blocks match their checksums if they were already wrong when they reached the machine that uploaded them.
    pub(crate) async fn discard(&self, object: &Object) {
        let has_read = self.origin.counters.bytes_from_shared.load(Relaxed) > 0;
        let has_written = self.origin.counters.bytes_to_shared.load(Relaxed) > 0;
        let Some(key) = self.key(object).filter(|_| self.is_on() || has_read || has_written) else { return };
        let mut discarded = self.discarded.lock().await;
        if !discarded.insert(key.clone()) {
            return;
        }
        // An upload that was cut off could still land after the removal.
        let _ = tokio::time::timeout(2 * self.deadlines.grace, self.flush()).await;
        self.writes_stopped.cancel();
        let entry = layout::file_folder(&key);
        let removal = tokio::time::timeout(self.origin.timeout(), self.client.remove_entry(&entry)).await;
        if has_read {
            let is_kept = !matches!(removal, Ok(Ok(())));
            self.keeps_wrong_file.fetch_or(is_kept, Relaxed);
            let url = self.origin.store.url(&object.path);
            let message = format!("{url} has failed its hash, so the shared cache {} is not read", self.client.url(""));
            let message = if is_kept { format!("{message}; {PRUNE_HINT}") } else { message };
            self.stop_reading(Warning::new("shared_cache_damaged", message));
        }
    }

    /// Replaces the hint of a hash's failure if another load would get the same bytes from here.
    pub(crate) fn with_hint_to_prune(&self, error: Error) -> Error {
        if self.keeps_wrong_file.load(Relaxed) { error.with_hint(PRUNE_HINT) } else { error }
    }
}
