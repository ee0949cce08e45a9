//! Starts each span in turn, as the budget and the transfer's limits allow.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokio::sync::{mpsc, oneshot};

use super::budget::Budget;
use super::decode::Decoder;
use super::span::{Arenas, LoadedTensor, PlacedExtent};
use super::{Device, Purpose, SpanReader, StagedSpan};
use crate::base::error::Result;
use crate::base::memory::Part;
use crate::base::runtime::{Task, spawn};
use crate::fetch::transfer::{self, Reads, Transfer};
use crate::load::plan::Span;
use crate::request::report::Meter;
use crate::store::{Medium, Object};

/// A span that is being read, and what it took from the budget.
pub(super) struct Pending {
    pub(super) tensors: Task<Result<Vec<LoadedTensor>>>,
    pub(super) charge: u64,
}

/// The task that walks through a load's spans, and queues each for the pipeline to hand out.
pub(super) struct Feeder {
    pub(super) reader: SpanReader,
    pub(super) decoder: Arc<Decoder>,
    pub(super) device: Option<Arc<dyn Device>>,
    /// Whether other processes read the same local files, and so should find them in the page cache.
    pub(super) shared: bool,
    pub(super) budget: Arc<Budget>,
    pub(super) meter: Arc<Meter>,
    pub(super) queue: mpsc::UnboundedSender<Pending>,
}

pub(super) fn total(spans: &[Span], bytes: fn(&Span) -> u64) -> u64 {
    spans.iter().map(bytes).fold(0, u64::saturating_add)
}

/// The spans' files, and for each span where the next one of its file starts.
fn files_of(spans: &[Span]) -> (Vec<Arc<Object>>, Vec<Option<u64>>) {
    let files = || spans.chunk_by(|a, b| Arc::ptr_eq(&a.object, &b.object));
    let next_starts = files().flat_map(|file| file[1..].iter().map(|span| Some(span.range.start)).chain([None]));
    (files().map(|file| Arc::clone(&file[0].object)).collect(), next_starts.collect())
}

impl Feeder {
    /// Starts every span. It ends once `all_read` has said whether the caller took every tensor.
    pub(super) async fn run(
        mut self,
        spans: Vec<Span>,
        purpose: Purpose,
        mut arenas: Arenas,
        all_read: oneshot::Receiver<()>,
    ) -> Result<()> {
        let mut remaining = total(&spans, |span| span.stored);
        let (objects, next_starts) = files_of(&spans);
        let revalidation = self.reader.begin(objects.clone()).await?;
        self.queue(0, async { transfer::finish(revalidation).await.map(|()| Vec::new()) });

        let transfer = Arc::clone(&self.reader.transfer);
        if transfer.has_shared_cache() {
            let mut ranges = Vec::new();
            for span in &spans {
                ranges.extend(span.extents.iter().map(|extent| (Arc::clone(&span.object), extent.range.clone())));
            }
            transfer.expect(ranges).await?;
        }
        let probe = |span: Span| {
            let transfer = Arc::clone(&transfer);
            spawn(async move { (transfer.medium(&span.object, span.range.clone()).await, span) })
        };
        let mut spans = stream::iter(spans).map(probe).buffered(8).zip(stream::iter(next_starts));
        while let Some((probed, next)) = spans.next().await {
            let (medium, mut span) = probed?;
            let medium = if self.shared && medium == Medium::Disk { Medium::Mount } else { medium };
            let object = Arc::clone(&span.object);
            let stored = span.stored;
            let charge = purpose.charge(&span);
            let lap = self.meter.memory_wait.lap();
            let spare = self.budget.take(charge, medium).await;
            drop(lap);
            let staged = match &self.device {
                Some(device) => Some(Arc::clone(device).stage(&mut span, medium).await?),
                None => None,
            };
            let (placed, parts) = arenas.place(span, medium, spare, |info| self.decoder.convert_on_read(info))?;
            let placed_span = PlacedSpan { placed, staged, decoder: Arc::clone(&self.decoder) };
            if placed_span.staged.as_ref().is_some_and(|staged| staged.tries_direct()) {
                self.queue(charge, placed_span.read_with_gds(Arc::clone(&transfer), object, parts, medium));
            } else {
                let reads = self.reader.start(&object, parts, medium, remaining, next).await?;
                self.queue(charge, placed_span.finish(reads));
            }
            remaining = remaining.saturating_sub(stored);
        }
        // Dropping the queue tells the pipeline that no more spans will come.
        let Self { reader, .. } = { self };
        if all_read.await.is_ok() {
            reader.end(&objects);
        }
        Ok(())
    }

    fn queue(&self, charge: u64, tensors: impl Future<Output = Result<Vec<LoadedTensor>>> + Send + 'static) {
        let transfer = Arc::clone(&self.reader.transfer);
        let origin = Arc::clone(&self.reader.origin);
        let tensors = async move { origin.manifests.explain(&transfer, tensors.await).await };
        // Without a receiver, this task is about to be stopped too.
        let _ = self.queue.send(Pending { tensors: spawn(tensors), charge });
    }
}

/// A span that has been given its memory, and is waiting for its bytes.
struct PlacedSpan {
    placed: Vec<PlacedExtent>,
    /// Its pinned buffer, if it goes on to a GPU.
    staged: Option<Box<dyn StagedSpan>>,
    decoder: Arc<Decoder>,
}

impl PlacedSpan {
    /// Waits for the reads, decodes the tensors, and copies them to the GPU if there is one.
    async fn finish(self, reads: Reads) -> Result<Vec<LoadedTensor>> {
        transfer::finish(reads).await?;
        let mut filled =
            self.decoder.decode(self.placed.into_iter().map(PlacedExtent::reclaim).collect::<Result<_>>()?).await?;
        if let Some(staged) = self.staged {
            staged.send(filled.iter_mut().map(|chunk| chunk.block.take()).collect()).await?;
        }
        Ok(filled)
    }

    /// Tries GPUDirect Storage, and reads the parts only if that does not deliver.
    async fn read_with_gds(
        mut self,
        transfer: Arc<Transfer>,
        object: Arc<Object>,
        parts: Vec<Part>,
        medium: Medium,
    ) -> Result<Vec<LoadedTensor>> {
        let bytes = parts.iter().map(|part| part.window.len() as u64).sum();
        if let Some(staged) = &self.staged
            && staged.read_direct().await?
        {
            transfer.counters.record_gds_read(bytes);
            drop(parts);
            self.staged = None;
            return self.finish(Vec::new()).await;
        }
        self.finish(transfer.start(&object, parts, medium, bytes).await).await
    }
}
