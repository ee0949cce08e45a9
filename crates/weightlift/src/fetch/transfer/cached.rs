//! Reads by way of the node cache.
//!
//! A read counts against the limit on concurrent requests only while it moves bytes. If it also counted while it waited
//! for a buffer or for another process, it could starve the very fetch that it waits for.
//!
//! A cached file has a *proof* once its bytes have matched their SHA-256: that hash, and a checksum for each block.
//! Later loads do not hash such a file, so any block of it that is fetched again must match the proof's checksum.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;

use super::{HeaderChecksums, Reads, Transfer};
use crate::base::error::{Error, ErrorCode, Result, Warning};
use crate::base::memory::{Loan, Part, Sink, lock};
use crate::base::runtime::{blocking, spawn};
use crate::fetch::cache::{
    BLOCK, BlockClaim, BlockFetch, Cache, CacheBlock, CachePolicy, CachedFile, ClaimStatus, FetchOutcome, FetchedBlock,
    FolderEntry, Lookup, Proof,
};
use crate::request::options::{CacheSettings, TransferSettings};
use crate::request::report::Counters;
use crate::store::chunks::ChunkHasher;
use crate::store::{Medium, Object, Store};

/// The most reads through the cache that may be under way or waiting.
pub(super) const MAX_CACHED_READS: usize = 512;

/// The right to fetch a block for the cache, or what became of the block without that.
enum FetchTurn {
    Granted { memory: OwnedSemaphorePermit, claim: BlockClaim },
    NotNeeded(FetchOutcome),
}

/// Gives a read's memory back however the read ends, since its owner waits for that even after cancelling it.
struct GiveBackOnDrop(Arc<FetchedBlock>);

impl Drop for GiveBackOnDrop {
    fn drop(&mut self) {
        self.0.copy_and_give_back();
    }
}

impl Transfer {
    /// As [`Transfer::new`], opening the cache unless the store is local. One that cannot be used is only a warning.
    ///
    /// `reached` says whether the store has answered before, so that a refused connection is worth many retries.
    pub(crate) async fn with_cache(
        store: Arc<dyn Store>,
        tuning: TransferSettings,
        counters: Arc<Counters>,
        settings: Option<CacheSettings>,
        policy: CachePolicy,
        reached: bool,
    ) -> Arc<Self> {
        let mut cache = None;
        let is_remote = store.usual_medium() == Medium::Network;
        if is_remote && let Some(settings) = settings {
            match Cache::open(settings, policy).await {
                Ok(opened) => cache = Some(opened),
                Err(error) => counters.warn(Warning::of("cache_failed", &error)),
            }
        }
        Self::new(store, tuning, counters, cache, reached)
    }

    /// This file's place in the cache, if there is a cache and it can keep the file.
    pub(crate) fn cached_file(&self, object: &Object) -> Option<Arc<CachedFile>> {
        self.cache.as_ref()?.file(&*self.store, object)
    }

    /// Whether the cache can keep this file.
    pub(crate) fn caches(&self, object: &Object) -> bool {
        self.cached_file(object).is_some()
    }

    /// Makes and leases a folder in the cache, if there is one, for files that are derived from the model's.
    pub(crate) async fn cache_folder(&self, key: String) -> Result<Option<FolderEntry>> {
        let Some(cache) = &self.cache else { return Ok(None) };
        cache.folder(key).await.map(Some)
    }

    /// For code that has a cached file or block in hand.
    fn open_cache(&self) -> &Cache {
        self.cache.as_ref().expect("a cached file comes from a cache")
    }

    /// Where the block around `offset` would be read from, if it is in the cache.
    pub(super) async fn cached_medium(&self, object: &Object, offset: u64) -> Option<Medium> {
        let block = CacheBlock::at(&self.cached_file(object).filter(|_| offset < object.size)?, offset);
        blocking(move || Ok(block.medium())).await.ok()?
    }

    /// Starts one read for each block that the parts touch.
    ///
    /// Blocks are narrowed to the chunks that `extent` touches. It is the whole file, except for a small read such as a
    /// header's, which should not wait for a whole block.
    pub(super) async fn start_cached(
        self: &Arc<Self>,
        object: &Arc<Object>,
        file: &Arc<CachedFile>,
        extent: Range<u64>,
        parts: Vec<Part>,
        medium: Medium,
    ) -> Reads {
        let mut blocks: Vec<(CacheBlock, Vec<Part>)> = Vec::new();
        for mut part in parts {
            while part.window.len() > 0 {
                let block = CacheBlock::at(file, part.offset).narrowed_to(&extent);
                let piece = part.split_to(part.end().min(block.range.end));
                match blocks.last_mut().filter(|(last, _)| last.range == block.range) {
                    Some((_, pieces)) => pieces.push(piece),
                    None => blocks.push((block, vec![piece])),
                }
            }
        }
        let mut reads = Vec::new();
        for (block, parts) in blocks {
            let this = Arc::clone(self);
            let object = Arc::clone(object);
            let turn = Arc::clone(&self.cached_reads).acquire_owned().await;
            reads.push(spawn(async move {
                let _turn = turn;
                this.read_block(&object, &block, parts, medium).await
            }));
        }
        reads
    }

    /// Fills parts that lie within one block: from the disk, from the load's one fetch of it, or else from the store.
    async fn read_block(
        &self,
        object: &Arc<Object>,
        block: &CacheBlock,
        parts: Vec<Part>,
        medium: Medium,
    ) -> Result<()> {
        let cache = self.open_cache();
        let Some(mut parts) = self.read_from_disk(block, parts, medium).await? else { return Ok(()) };
        let fetch = cache.block_fetch(block);
        let mut lent = None;
        let outcome = fetch.get_or_try_init(|| async {
            let (memory, claim) = match self.wait_for_turn(block).await? {
                FetchTurn::Granted { memory, claim } => (memory, claim),
                FetchTurn::NotNeeded(outcome) => return Ok(outcome),
            };
            // While the disk keeps up, the fetch lands directly in this read's memory, and the write to the disk
            // borrows that. Otherwise it lands in a buffer of the cache's, and is copied out below.
            let lends = cache.writer.is_keeping_up();
            let borrowed = if lends { std::mem::take(&mut parts) } else { Vec::new() };
            let fetched = self.fetch_block(object, block, borrowed, memory, claim, &fetch).await?;
            lent = lends.then(|| GiveBackOnDrop(Arc::clone(&fetched)));
            Ok::<_, Error>(FetchOutcome::Fetched(fetched))
        });
        let outcome = outcome.await?;
        if let Some(GiveBackOnDrop(fetched)) = &lent {
            // The parts are filled already, and only have to come back from the write.
            cache.writer.wait_briefly_for(fetched).await;
            return Ok(());
        }
        let mut unfilled = Some(parts);
        if let FetchOutcome::Fetched(fetched) = outcome {
            let fetched = Arc::clone(fetched);
            let fill =
                move |parts: &mut Vec<Part>| parts.iter_mut().all(|it| fetched.copy_out(it.offset, it.window.as_mut()));
            unfilled = blocking(move || Ok(unfilled.take_if(|parts| !fill(parts)))).await?;
        }
        if !matches!(outcome, FetchOutcome::Skipped)
            && let Some(parts) = unfilled.take()
        {
            unfilled = self.read_from_disk(block, parts, medium).await?;
        }
        let Some(parts) = unfilled else { return Ok(()) };
        if cache.writer.always_waits() {
            // Filling the cache is all that such a load is for, so it ends if that has failed.
            cache.writer.flush().await?;
        }
        self.fetch_without_storing(object, block, parts).await
    }

    /// Gives the parts back unless it has filled them.
    async fn read_from_disk(
        &self,
        block: &CacheBlock,
        mut parts: Vec<Part>,
        medium: Medium,
    ) -> Result<Option<Vec<Part>>> {
        let _slot = self.limiter.acquire(medium).await;
        let wanted = parts.last().map_or(0, Part::end) - parts.first().map_or(0, |first| first.offset);
        let block = block.clone();
        let read = move || match block.read(&mut parts, medium) {
            // The parts are dropped on this thread, so that their memory is free even if the read was cancelled.
            Lookup::Hit => Ok((Lookup::Hit, None)),
            lookup => Ok((lookup, Some(parts))),
        };
        let (lookup, unfilled) = blocking(read).await?;
        match lookup {
            Lookup::Hit => self.counters.hit(wanted),
            Lookup::Miss => {}
            Lookup::Damaged(warning) => self.counters.warn(warning),
        }
        Ok(unfilled)
    }

    /// Waits until this process may fetch the block, another has stored it, or the disk turns out not to take it.
    async fn wait_for_turn(&self, block: &CacheBlock) -> Result<FetchTurn> {
        let cache = self.open_cache();
        let mut holder_is_alive = true;
        loop {
            let asked = block.clone();
            if blocking(move || Ok(asked.is_stored())).await? {
                return Ok(FetchTurn::NotNeeded(FetchOutcome::Stored));
            }
            let Some(memory) = cache.writer.admit().await else {
                return Ok(FetchTurn::NotNeeded(FetchOutcome::Skipped));
            };
            match block.claim().await? {
                ClaimStatus::Stored => return Ok(FetchTurn::NotNeeded(FetchOutcome::Stored)),
                ClaimStatus::Acquired(claim) => return Ok(FetchTurn::Granted { memory, claim }),
                ClaimStatus::HeldElsewhere if holder_is_alive => drop(memory),
                // Its holder has stopped, so fetch the block without a claim.
                ClaimStatus::HeldElsewhere => return Ok(FetchTurn::Granted { memory, claim: BlockClaim::default() }),
            }
            holder_is_alive = cache.wait_for_other_process(block).await?;
        }
    }

    /// Fetches the block, into the `borrowed` parts as far as they go, and queues it for the disk.
    async fn fetch_block(
        &self,
        object: &Arc<Object>,
        block: &CacheBlock,
        borrowed: Vec<Part>,
        memory: OwnedSemaphorePermit,
        claim: BlockClaim,
        fetch: &Arc<BlockFetch>,
    ) -> Result<Arc<FetchedBlock>> {
        let writer = &self.open_cache().writer;
        let (pending, parts) = writer.allocate(block, borrowed, memory)?;
        let checksums = claim.with_heartbeat(self.fetch_checked(object, block, parts)).await?;
        let fetched = Arc::new(pending.finish(checksums)?);
        writer.queue(block.clone(), Arc::clone(&fetched), claim, Arc::clone(fetch));
        Ok(fetched)
    }

    /// Fills the parts from the store. If the file has a proof, the whole block is fetched and checked against that.
    async fn fetch_without_storing(&self, object: &Arc<Object>, block: &CacheBlock, parts: Vec<Part>) -> Result<()> {
        let sink = Arc::new(Sink::new(parts));
        let asked = block.clone();
        if blocking(move || Ok(asked.proved_checksum())).await?.is_none() {
            return self.fetch_past_node_cache(object, sink, None).await;
        }
        let (loan, window) = Loan::new(vec![0; block.len() as usize]);
        self.fetch_checked(object, block, vec![Part { offset: block.range.start, window }]).await?;
        sink.write(block.range.start, &loan.reclaim()?);
        Ok(())
    }

    /// Fills parts that cover the block from the store, and returns the checksums of its chunks.
    ///
    /// It fails if the bytes differ from those with which the file matched its hash.
    async fn fetch_checked(&self, object: &Arc<Object>, block: &CacheBlock, parts: Vec<Part>) -> Result<Vec<u32>> {
        let hasher = Arc::new(Mutex::new(ChunkHasher::new(block.range.clone())));
        self.fetch_past_node_cache(object, Arc::new(Sink::new(parts)), Some(&hasher)).await?;
        let checksums = lock(&hasher).checksums().to_vec();
        let asked = block.clone();
        if let Some(checksums) = blocking(move || Ok(asked.agrees_with_proof(&checksums).then_some(checksums))).await? {
            return Ok(checksums);
        }
        self.discard_cached(object).await;
        let url = self.store.url(&object.path);
        let message = format!("bytes {:?} of {url} differ from those that matched its hash", block.range);
        Err(Error::new(ErrorCode::Corrupt, message, "load it again, and check any proxy on the way"))
    }

    /// Fills the sink from the store itself, once there is room for another request.
    pub(super) async fn fetch_when_free(
        &self,
        object: &Arc<Object>,
        sink: Arc<Sink>,
        hasher: Option<&Arc<Mutex<ChunkHasher>>>,
    ) -> Result<()> {
        let permit = self.limiter.acquire(self.store.medium(object, sink.remaining()).await).await;
        self.fetch(object, sink, hasher, permit).await
    }

    /// Leases the files for this load, and marks them as just used.
    pub(crate) async fn mark_in_use(&self, objects: &[Arc<Object>]) -> Result<()> {
        let files: Vec<_> = objects.iter().filter_map(|object| self.cached_file(object)).collect();
        if files.is_empty() { Ok(()) } else { Cache::mark_in_use(files).await }
    }

    /// Reads one byte of each file that the cache could serve, to see that the caller may still read that version.
    pub(crate) async fn revalidate(self: Arc<Self>, objects: Vec<Arc<Object>>) -> Result<()> {
        let cached = objects.into_iter().filter(|object| object.size > 0 && self.caches(object));
        let probe = |object| {
            let this = Arc::clone(&self);
            let sink = Sink::new(vec![Part { offset: 0, window: Loan::new([0]).1 }]);
            spawn(async move { this.fetch_when_free(&object, Arc::new(sink), None).await })
        };
        let probes: Vec<_> = cached.map(probe).collect();
        super::finish(probes).await
    }

    /// Every block of those files that the cache can keep.
    fn blocks_of<'a>(&self, objects: &'a [Arc<Object>]) -> Vec<(&'a Arc<Object>, CacheBlock)> {
        let files = objects.iter().filter_map(|object| Some((object, self.cached_file(object)?)));
        files.flat_map(|(object, file)| CacheBlock::all(&file).map(move |block| (object, block))).collect()
    }

    /// Brings whole files into the cache, waiting for its disk.
    pub(crate) async fn prefetch(&self, objects: &[Arc<Object>]) -> Result<()> {
        let fetches = self.blocks_of(objects).into_iter().map(|(object, block)| async move {
            let cache = self.open_cache();
            match self.wait_for_turn(&block).await? {
                FetchTurn::Granted { memory, claim } => {
                    self.fetch_block(object, &block, Vec::new(), memory, claim, &cache.block_fetch(&block)).await?;
                }
                FetchTurn::NotNeeded(FetchOutcome::Skipped) => cache.writer.flush().await?,
                FetchTurn::NotNeeded(_) => self.counters.hit(block.len()),
            }
            Ok::<_, Error>(())
        });
        stream::iter(fetches.collect::<Vec<_>>()).buffer_unordered(MAX_CACHED_READS).try_collect().await
    }

    /// Reads every cached block of these files, and returns whether all are there and sound.
    ///
    /// A damaged block gives a warning, and counts as absent from then on.
    pub(crate) async fn check_cached(&self, objects: &[Arc<Object>]) -> Result<bool> {
        let checks = self.blocks_of(objects).into_iter().map(|(_, block)| blocking(move || block.check()));
        let mut lookups =
            stream::iter(checks.collect::<Vec<_>>()).buffer_unordered((2 * self.tuning.cores).clamp(8, 32));
        let mut is_sound = true;
        while let Some(lookup) = lookups.try_next().await? {
            is_sound &= matches!(lookup, Lookup::Hit);
            if let Lookup::Damaged(warning) = lookup {
                self.counters.warn(warning);
            }
        }
        Ok(is_sound)
    }

    /// Lets this load's files take the cache past its limit, for an engine that needs all of them on the disk.
    pub(crate) fn allow_past_cache_limit(&self) {
        self.cache.iter().for_each(|cache| cache.writer.allow_past_limit());
    }

    /// Waits for the queued blocks to reach the disk, and then stores the proofs. Fails if any block was left out.
    ///
    /// It also waits for the uploads to the shared cache, whose failures are only warnings.
    pub(crate) async fn try_flush_cache(&self) -> Result<()> {
        if let Some(tier) = self.shared_tier() {
            tier.flush().await;
        }
        let Some(cache) = &self.cache else { return Ok(()) };
        cache.writer.flush().await?;
        cache.store_proofs().await
    }

    /// As [`Self::try_flush_cache`], but a failure is only a warning.
    pub(crate) async fn flush_cache(&self) {
        if let Err(error) = self.try_flush_cache().await {
            let code = match error.code() {
                ErrorCode::TooLarge => "cache_full",
                ErrorCode::Unavailable => "cache_slow",
                _ => "cache_failed",
            };
            self.counters.warn(Warning::of(code, &error));
        }
    }

    /// Removes whatever is cached of a file whose bytes were wrong, so that the next load asks the source.
    pub(crate) async fn discard_cached(&self, object: &Object) {
        if let Some(file) = self.cached_file(object) {
            self.open_cache().discard(file).await;
        } else if let Some(unpacked) = object.stamp().filter(|_| self.store.registry().is_some()) {
            let _ = tokio::fs::remove_file(unpacked.path()).await;
        }
        if let Some(tier) = self.shared_tier() {
            Box::pin(tier.discard(object)).await;
        }
    }

    /// Whether the cached bytes of this file have matched `sha256`, with the header that was read now. It blocks.
    pub(crate) fn has_proof(&self, object: &Object, sha256: &str, headers: &HeaderChecksums) -> bool {
        let Some(file) = self.cached_file(object) else { return false };
        let mut headers = headers.get(&object.path).into_iter().flatten();
        file.proof().is_some_and(|proof| proof.sha256 == sha256 && headers.all(|seen| proof.headers.contains(seen)))
    }

    /// Notes that the bytes which were read through the cache have matched their hash.
    pub(crate) fn add_proof(&self, object: &Object, proof: Proof) {
        if let Some(file) = self.cached_file(object) {
            self.open_cache().add_proof(file, proof);
        }
    }

    /// Whether the cache holds every block of these ranges. It blocks.
    pub(crate) fn has_cached(&self, ranges: Vec<(Arc<Object>, Range<u64>)>) -> bool {
        ranges.chunk_by(|(a, _), (b, _)| Arc::ptr_eq(a, b)).all(|of_one_file| {
            let Some(file) = self.cached_file(&of_one_file[0].0) else { return false };
            let ranges = of_one_file.iter().map(|(_, range)| range).filter(|range| !range.is_empty());
            let blocks: BTreeSet<_> = ranges.flat_map(|range| range.start / BLOCK..range.end.div_ceil(BLOCK)).collect();
            blocks.into_iter().all(|index| CacheBlock::at(&file, index * BLOCK).is_stored())
        })
    }
}
