//! Sends a transfer's reads to the shared cache, which lies between the node cache and the store.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_util::{TryStreamExt, stream};
use tokio::time::Instant;

use super::{SharedBlock, SharedConnection, SharedFile, SharedTier};
use crate::base::error::{Error, Result, Warning};
use crate::base::memory::{Part, Sink};
use crate::base::runtime::{blocking, spawn};
use crate::fetch::cache::{BLOCK, CacheBlock};
use crate::fetch::transfer::{Reads, Transfer, finish};
use crate::store::chunks::ChunkHasher;
use crate::store::{Medium, Object};

/// How many of the blocks that the shared cache still lacks `cache fill` uploads at once, if it has the memory.
const FILL_CONCURRENCY: usize = 16;

impl Transfer {
    /// Makes this transfer read through a shared cache, unless its store is local. One that cannot be used is only a
    /// warning. Its files are listed under `model`, and its blocks take about `memory` bytes at most.
    pub(crate) async fn use_shared_cache(&self, connection: Arc<SharedConnection>, model: String, memory: u64) {
        if self.store.usual_medium() != Medium::Network {
            return;
        }
        match SharedTier::open(connection, self.uncached(), self.tuning, model, memory).await {
            Ok(opened) => _ = self.shared.set(opened),
            Err(error) => {
                let error = error.map_message(|cause| format!("the shared cache is not used: {cause}"));
                self.counters.warn(Warning::of("shared_cache_failed", &error));
            }
        }
    }

    pub(crate) fn has_shared_cache(&self) -> bool {
        self.shared.get().is_some()
    }

    pub(crate) fn shared_tier(&self) -> Option<&Arc<SharedTier>> {
        self.shared.get().map(|(tier, _)| tier)
    }

    /// The file's place in the shared cache, if its reads go there.
    pub(crate) fn shared_file(&self, object: &Arc<Object>) -> Option<(&Arc<SharedTier>, Arc<SharedFile>)> {
        let tier = self.shared_tier().filter(|tier| tier.is_on())?;
        Some((tier, tier.file(object)?))
    }

    /// Fills a sink that lies within one block, from the shared cache or else from the store.
    pub(crate) async fn fetch_past_node_cache(
        &self,
        object: &Arc<Object>,
        sink: Arc<Sink>,
        hasher: Option<&Arc<Mutex<ChunkHasher>>>,
    ) -> Result<()> {
        match self.shared_file(object) {
            // The box keeps the reads of loads with no shared cache small.
            Some((tier, file)) => Box::pin(tier.read(&file, sink, hasher)).await,
            None => self.fetch_when_free(object, sink, hasher).await,
        }
    }

    /// Starts one read for each block that the parts touch, for a file that the node cache does not keep.
    pub(crate) async fn start_shared(self: &Arc<Self>, object: &Arc<Object>, parts: Vec<Part>) -> Reads {
        let mut blocks: Vec<Vec<Part>> = Vec::new();
        for mut part in parts {
            while part.window.len() > 0 {
                let index = part.offset / BLOCK;
                let piece = part.split_to(part.end().min((index + 1) * BLOCK));
                match blocks.last_mut().filter(|pieces| pieces[0].offset / BLOCK == index) {
                    Some(pieces) => pieces.push(piece),
                    None => blocks.push(vec![piece]),
                }
            }
        }
        let mut reads = Vec::new();
        for parts in blocks {
            let (this, object) = (Arc::clone(self), Arc::clone(object));
            let turn = Arc::clone(&self.cached_reads).acquire_owned().await;
            reads.push(spawn(async move {
                let _turn = turn;
                this.fetch_past_node_cache(&object, Arc::new(Sink::new(parts)), None).await
            }));
        }
        reads
    }

    /// Says which ranges will be read, in order, so that they can be fetched ahead while other machines are waited for.
    pub(crate) async fn expect(&self, ranges: Vec<(Arc<Object>, Range<u64>)>) -> Result<()> {
        let Some(tier) = self.shared_tier() else { return Ok(()) };
        let mut blocks = Vec::new();
        for of_one_file in ranges.chunk_by(|(a, _), (b, _)| Arc::ptr_eq(a, b)) {
            let object = &of_one_file[0].0;
            let Some(file) = tier.file(object) else { continue };
            let mut touched = Vec::new();
            of_one_file.iter().for_each(|(_, range)| touched.extend(SharedBlock::within(&file, range.clone())));
            touched.dedup_by_key(|block| block.range());
            blocks.push((self.cached_file(object), touched));
        }
        let not_on_disk = blocking(move || {
            for (cached, blocks) in &mut blocks {
                let Some(cached) = cached else { continue };
                blocks.retain(|block| !CacheBlock::at(cached, block.range().start).is_stored());
            }
            Ok(blocks.into_iter().flat_map(|(_, blocks)| blocks).collect())
        });
        tier.expect(not_on_disk.await?);
        Ok(())
    }

    /// As [`Self::expect`], for whole files.
    pub(crate) async fn expect_whole(&self, objects: &[Arc<Object>]) -> Result<()> {
        self.expect(Vec::from_iter(objects.iter().map(|object| (Arc::clone(object), 0..object.size)))).await
    }

    /// Uploads what the shared cache lacks of these files, from the node cache if they are there. It fails if it
    /// cannot.
    pub(crate) async fn complete_shared(self: &Arc<Self>, objects: &[Arc<Object>]) -> Result<()> {
        let Some(tier) = self.shared_tier() else { return Ok(()) };
        let since = Instant::now();
        let mut blocks = Vec::new();
        for file in objects.iter().filter_map(|object| tier.file(object)) {
            blocks.extend(SharedBlock::within(&file, 0..file.object.size).map(Ok::<_, Error>));
        }
        let upload = |block: SharedBlock| async move {
            let object = &block.file.object;
            let reader = if self.caches(object) { self } else { &tier.origin };
            let medium = reader.medium(object, block.range()).await;
            let fill = |parts| async move { finish(reader.start(object, parts, medium, u64::MAX).await).await };
            tier.ensure_stored(&block, since, fill).await
        };
        let outcome =
            stream::iter(blocks).try_for_each_concurrent(FILL_CONCURRENCY.min(tier.buffer_count), upload).await;
        outcome.map_err(|error| error.map_message(|cause| format!("the shared cache was not filled: {cause}")))
    }
}
