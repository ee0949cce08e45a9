//! Reads by way of the node cache.
//!
//! A read holds a slot only while it moves bytes. Holding one while it waited for a buffer or for another process could
//! starve the very fetch that it waits for.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Counters, Glimpses, Reads, Transfer};
use crate::cache::{BLOCK, Block, Cache, Flight, Found, Outcome, Proof, Shelf, Standing, Terms};
use crate::memory::{Loan, Part, Sink};
use crate::options::{CacheSettings, Tuning};
use crate::session::{blocking, spawn};
use crate::store::{Medium, Object, Store};
use crate::{Error, ErrorCode, Result, Warning};

/// Reads under way or waiting.
pub(super) const LANES: usize = 512;

impl Transfer {
    /// As [`Transfer::new`], opening the cache unless the store is local. One that cannot be used is only a warning.
    pub(crate) async fn with_cache(
        store: Arc<dyn Store>,
        tuning: Tuning,
        counters: Arc<Counters>,
        (settings, terms): (Option<CacheSettings>, Terms),
        reached: bool,
    ) -> Arc<Self> {
        let mut cache = None;
        let is_remote = store.usual_medium() == Medium::Network;
        if is_remote && let Some(settings) = settings {
            match Cache::open(settings, terms).await {
                Ok(opened) => cache = Some(opened),
                Err(error) => counters.warn(Warning::of("cache_failed", &error)),
            }
        }
        Self::new(store, tuning, counters, cache, reached)
    }

    /// The cache and this file's place in it, if it has one.
    pub(super) fn shelf(&self, object: &Object) -> Option<(&Cache, Arc<Shelf>)> {
        let cache = self.cache.as_ref()?;
        Some((cache, cache.shelf(&*self.store, object)?))
    }

    /// Starts one read for each block of `extent` that the parts touch.
    pub(super) async fn start_cached(
        self: &Arc<Self>,
        object: &Arc<Object>,
        (shelf, extent): (Arc<Shelf>, Range<u64>),
        parts: Vec<Part>,
        medium: Medium,
    ) -> Reads {
        let mut blocks: Vec<(Block, Vec<Part>)> = Vec::new();
        for mut part in parts {
            while part.window.len() > 0 {
                let block = Block::at(&shelf, &extent, part.offset);
                let piece = part.split_to(part.end().min(block.range.end));
                match blocks.last_mut().filter(|(last, _)| last.range == block.range) {
                    Some((_, pieces)) => pieces.push(piece),
                    None => blocks.push((block, vec![piece])),
                }
            }
        }
        let mut reads = Vec::new();
        for (block, parts) in blocks {
            let (this, object, sink) = (Arc::clone(self), Arc::clone(object), Arc::new(Sink::new(parts)));
            let lane = Arc::clone(&self.lanes).acquire_owned().await;
            reads.push(spawn(async move { this.read_cached(&object, block, sink, medium).await.map(|()| drop(lane)) }));
        }
        reads
    }

    async fn read_cached(&self, object: &Arc<Object>, block: Block, sink: Arc<Sink>, medium: Medium) -> Result<()> {
        let cache = self.cache.as_ref().expect("a block comes from a cache");
        let from_disk = || async {
            let _slot = self.gate.enter(medium).await;
            let wanted = sink.remaining();
            match cache.read(&block, &sink, medium).await? {
                Found::Sound => self.counters.hit(wanted.end - wanted.start),
                Found::Absent => {}
                Found::Damaged(warning) => self.counters.warn(warning),
            }
            Ok::<_, Error>(sink.remaining().is_empty())
        };
        if from_disk().await? {
            return Ok(());
        }
        let flight = cache.flight(&block);
        match flight.get_or_try_init(|| self.obtain(cache, object, &block, &flight)).await? {
            Outcome::Fetched(fetched) => {
                let fetched = Arc::clone(fetched);
                blocking(move || {
                    sink.write(block.range.start, fetched.bytes.as_ref());
                    Ok(())
                })
                .await
            }
            Outcome::Stored if from_disk().await? => Ok(()),
            Outcome::Stored | Outcome::Skipped => {
                if cache.writer.is_patient() {
                    // Filling the cache is all that such a load is for, so it ends if that has failed.
                    cache.writer.flush().await?;
                }
                self.fetch_past_cache(object, &block, sink).await
            }
        }
    }

    /// Fills the sink from the store. In a file that is not hashed again, the whole block is fetched to be checked.
    async fn fetch_past_cache(&self, object: &Arc<Object>, block: &Block, sink: Arc<Sink>) -> Result<()> {
        let asked = block.clone();
        if blocking(move || Ok(asked.proved_crc())).await?.is_none() {
            return self.fetch_when_free(object, sink).await;
        }
        let (loan, window) = Loan::new(vec![0; block.len() as usize]);
        self.fetch_when_free(object, Arc::new(Sink::new(vec![Part { offset: block.range.start, window }]))).await?;
        sink.write(block.range.start, &self.check_block(object, block, loan.reclaim()?).await?);
        Ok(())
    }

    /// Fails if the bytes differ from those with which the file matched its hash.
    async fn check_block<B>(&self, object: &Object, block: &Block, mut bytes: B) -> Result<B>
    where
        B: AsMut<[u8]> + Send + 'static,
    {
        let (block, url) = (block.clone(), self.store.url(&object.path));
        let check = move || match block.proved_crc() {
            Some(crc) if crc != crc32fast::hash(bytes.as_mut()) => {
                let message = format!("bytes {:?} of {url} differ from those that matched its hash", block.range);
                Err(Error::new(ErrorCode::Corrupt, message, "load it again, and check any proxy on the way"))
            }
            _ => Ok(bytes),
        };
        let checked = blocking(check).await;
        if checked.is_err() {
            self.forget(object).await;
        }
        checked
    }

    /// Fetches the block and queues it for the disk, unless another process does or the disk cannot take it.
    async fn obtain(
        &self,
        cache: &Cache,
        object: &Arc<Object>,
        block: &Block,
        flight: &Arc<Flight>,
    ) -> Result<Outcome> {
        let mut holder_lives = true;
        let (permit, claim) = loop {
            if cache.medium(block).await.is_some() {
                return Ok(Outcome::Stored);
            }
            let Some(permit) = cache.writer.admit().await else { return Ok(Outcome::Skipped) };
            match block.claim().await? {
                Standing::Stored => return Ok(Outcome::Stored),
                Standing::Mine(claim) => break (permit, claim),
                Standing::Theirs if !holder_lives => break (permit, Default::default()),
                Standing::Theirs => drop(permit),
            }
            holder_lives = cache.watch(block).await?;
        };
        let (loan, window) = Loan::new(cache.writer.buffer(block, permit)?);
        let sink = Arc::new(Sink::new(vec![Part { offset: block.range.start, window }]));
        claim.during(self.fetch_when_free(object, sink)).await?;
        let fetched = Arc::new(self.check_block(object, block, loan.reclaim()?).await?);
        cache.writer.store(block.clone(), Arc::clone(&fetched), claim, Arc::clone(flight));
        Ok(Outcome::Fetched(fetched))
    }

    async fn fetch_when_free(&self, object: &Arc<Object>, sink: Arc<Sink>) -> Result<()> {
        let slot = self.gate.enter(self.store.medium(object, sink.remaining()).await).await;
        self.fetch(object, sink, slot).await
    }

    /// Marks the files as in use, so that they are evicted last, and never by this load.
    pub(crate) async fn expect(&self, objects: &[Arc<Object>]) -> Result<()> {
        let shelves: Vec<_> = objects.iter().filter_map(|object| Some(self.shelf(object)?.1)).collect();
        if shelves.is_empty() { Ok(()) } else { Cache::touch(shelves).await }
    }

    /// Reads one byte of each file that the cache could serve, to see that the caller may still read that version.
    pub(crate) async fn revalidate(self: Arc<Self>, objects: Vec<Arc<Object>>) -> Result<()> {
        let cached = objects.into_iter().filter(|object| object.size > 0 && self.shelf(object).is_some());
        let probe = |object| {
            let (this, sink) = (Arc::clone(&self), Sink::new(vec![Part { offset: 0, window: Loan::new([0]).1 }]));
            spawn(async move { this.fetch_when_free(&object, Arc::new(sink)).await })
        };
        let probes: Vec<_> = cached.map(probe).collect();
        super::finish(probes).await
    }

    /// Brings whole files into the cache, waiting for its disk.
    pub(crate) async fn prefetch(&self, objects: &[Arc<Object>]) -> Result<()> {
        let mut blocks = Vec::new();
        for object in objects {
            let Some((cache, shelf)) = self.shelf(object) else { continue };
            let starts = (0..object.size).step_by(BLOCK as usize);
            blocks.extend(starts.map(|start| (cache, object, Block::at(&shelf, &(0..object.size), start))));
        }
        let fetches = blocks.iter().map(|(cache, object, block)| async move {
            match self.obtain(cache, object, block, &cache.flight(block)).await? {
                Outcome::Stored => self.counters.hit(block.len()),
                Outcome::Skipped => cache.writer.flush().await?,
                Outcome::Fetched(_) => {}
            }
            Ok::<_, Error>(())
        });
        stream::iter(fetches.collect::<Vec<_>>()).buffer_unordered(LANES).try_collect::<()>().await?;
        Ok(())
    }

    /// Waits for the queued blocks to reach the disk, and then stores the proofs. Fails if any block was left out.
    pub(crate) async fn flush(&self) -> Result<()> {
        let Some(cache) = &self.cache else { return Ok(()) };
        cache.writer.flush().await?;
        cache.store_proofs().await
    }

    /// Gives queued blocks their time to reach the disk. Trouble with that is only a warning.
    pub(crate) async fn settle(&self) {
        if let Err(error) = self.flush().await {
            let code = match error.code() {
                ErrorCode::TooLarge => "cache_full",
                ErrorCode::Unavailable => "cache_slow",
                _ => "cache_failed",
            };
            self.counters.warn(Warning::of(code, &error));
        }
    }

    /// Drops whatever is cached of a file whose bytes were wrong, so that the next load asks the source.
    pub(crate) async fn forget(&self, object: &Object) {
        if let Some((cache, shelf)) = self.shelf(object) {
            cache.forget(shelf).await;
        }
    }

    /// Whether the cached bytes of this file have matched `sha256`, with the header that was read now. It blocks.
    pub(crate) fn has_proof(&self, object: &Object, sha256: &str, glimpses: &Glimpses) -> bool {
        let Some((_, shelf)) = self.shelf(object) else { return false };
        let mut headers = glimpses.get(&object.path).into_iter().flatten();
        shelf.proof().is_some_and(|proof| proof.sha256 == sha256 && headers.all(|seen| proof.headers.contains(seen)))
    }

    /// Notes that the bytes which were read through the cache have matched their hash.
    pub(crate) fn add_proof(&self, object: &Object, proof: Proof) {
        if let Some((cache, shelf)) = self.shelf(object) {
            cache.add_proof(shelf, proof);
        }
    }

    /// Whether the cache holds every block of these ranges. It blocks.
    pub(crate) fn has_cached(&self, ranges: Vec<(Arc<Object>, Range<u64>)>) -> bool {
        ranges.chunk_by(|(a, _), (b, _)| Arc::ptr_eq(a, b)).all(|file| {
            let object = &file[0].0;
            let Some((_, shelf)) = self.shelf(object) else { return false };
            let ranges = file.iter().map(|(_, range)| range).filter(|range| !range.is_empty());
            let blocks: BTreeSet<_> = ranges.flat_map(|range| range.start / BLOCK..range.end.div_ceil(BLOCK)).collect();
            blocks.into_iter().all(|index| Block::at(&shelf, &(0..object.size), index * BLOCK).is_stored())
        })
    }

    /// Whether the cache can keep this file.
    pub(crate) fn caches(&self, object: &Object) -> bool {
        self.shelf(object).is_some()
    }
}
