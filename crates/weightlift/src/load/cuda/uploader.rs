//! Gives each span a pinned buffer to be read into, and copies it to the GPU.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex, RwLock};
use std::vec;

use async_trait::async_trait;
use tokio::sync::watch;

use super::chunks::{ChunkPlace, MIN_GDS_BYTES};
use super::driver::{Copy, DeviceTarget, Gpu, Queue};
use super::gds::GdsReader;
use super::ring::{Ring, Slot};
use crate::base::error::{Error, Result};
use crate::base::memory::{Block, Loan, SECTOR, lock};
use crate::base::runtime::blocking;
use crate::load::pipeline::{Device, StagedSpan};
use crate::load::plan::Span;
use crate::store::{Medium, Object};

/// The [`Device`] of a load to a GPU.
pub(super) struct Uploader {
    ring: Arc<Ring>,
    /// Two, so that one's copy runs while the other's is being queued.
    queues: [Queue; 2],
    direct: Option<GdsReader>,
    /// Where each chunk goes, for those that have no buffer yet, in order.
    places: Mutex<vec::IntoIter<ChunkPlace>>,
    /// The memory that the caller has given so far, by tensor.
    pub(super) targets: watch::Sender<Vec<Option<DeviceTarget>>>,
    /// Whether that memory may still be written. Whatever writes it holds this for reading.
    open: RwLock<bool>,
}

/// A span that has its buffer.
struct Staged {
    uploader: Arc<Uploader>,
    slot: Loan<Slot>,
    /// Each chunk's place, and where it lies in the buffer unless the span is too large for that.
    chunks: Vec<(ChunkPlace, Option<Range<usize>>)>,
    /// The file's bytes, if GPUDirect Storage should be tried on them.
    direct: Option<(Arc<Object>, Range<u64>)>,
}

impl Uploader {
    pub(super) fn new(
        gpu: &Arc<Gpu>,
        ring: Arc<Ring>,
        direct: Option<GdsReader>,
        places: Vec<ChunkPlace>,
    ) -> Result<Arc<Self>> {
        let queues = [Queue::new(gpu)?, Queue::new(gpu)?];
        let places = Mutex::new(places.into_iter());
        Ok(Arc::new(Self { ring, queues, direct, places, targets: watch::Sender::default(), open: RwLock::new(true) }))
    }

    /// Waits for the writes under way, and allows no more.
    pub(super) fn close(&self) {
        *self.open.write().unwrap_or_else(std::sync::PoisonError::into_inner) = false;
    }

    /// Runs `write` on a thread of its own, unless the memory may no longer be written.
    async fn write<T: Send + 'static>(
        self: &Arc<Self>,
        write: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = Arc::clone(self);
        blocking(move || match this.open.read() {
            Ok(open) if *open => write(&this),
            _ => Err(Error::cancelled()),
        })
        .await
    }

    /// Waits until the caller has given the chunk's tensor its memory.
    async fn target(&self, place: ChunkPlace) -> Result<DeviceTarget> {
        let mut targets = self.targets.subscribe();
        let given = targets.wait_for(|targets| targets.len() > place.tensor).await;
        given.ok().and_then(|targets| targets[place.tensor].clone()).ok_or_else(Error::cancelled)
    }
}

#[async_trait]
impl Device for Uploader {
    async fn stage(self: Arc<Self>, span: &mut Span, medium: Medium) -> Result<Box<dyn StagedSpan>> {
        let (slot, mut window) = Loan::new(self.ring.take().await?);
        let direct = match &span.extents[..] {
            [only] if self.direct.as_ref().is_some_and(|direct| direct.suits(medium)) && only.tensors.len() == 1 => {
                let entry = only.tensors[0].info.entry();
                let sector = SECTOR as u64;
                let is_as_stored = entry.is_verbatim() && !entry.needs_recoding() && !entry.has_hash();
                let is_aligned = entry.range.start.is_multiple_of(sector) && entry.nbytes.is_multiple_of(sector);
                (is_as_stored && is_aligned && entry.nbytes >= MIN_GDS_BYTES)
                    .then(|| (Arc::clone(&span.object), span.range.clone()))
            }
            _ => None,
        };
        let fits = span.nbytes <= window.len() as u64;
        let mut spare = (window.len() as u64).saturating_sub(span.nbytes);
        let mut at = 0;
        let mut chunks = Vec::new();
        let mut places = lock(&self.places);
        for (chunk, place) in span.extents.iter_mut().flat_map(|extent| &mut extent.tensors).zip(&mut *places) {
            let lent = fits.then(|| {
                // Direct I/O lands in place only if the address and the file offset are equal modulo the sector size.
                let padding = chunk.info.entry().range.start.wrapping_sub(at as u64) % SECTOR as u64;
                let padding = Some(padding).filter(|&padding| medium == Medium::Disk && padding <= spare).unwrap_or(0);
                let start = at + window.split_to(padding as usize).len();
                spare -= padding;
                at = start + chunk.info.nbytes() as usize;
                chunk.destination = Some(window.split_to(at - start));
                start..at
            });
            chunks.push((place, lent));
        }
        Ok(Box::new(Staged { uploader: Arc::clone(&self), slot, chunks, direct }))
    }
}

#[async_trait]
impl StagedSpan for Staged {
    fn tries_direct(&self) -> bool {
        self.direct.is_some()
    }

    async fn read_direct(&self) -> Result<bool> {
        let Some((object, range)) = self.direct.clone() else { return Ok(false) };
        let (place, _) = self.chunks[0];
        let target = self.uploader.target(place).await?;
        // SAFETY: the target stays allocated for as long as the uploader is open.
        let read = move |direct: &GdsReader| unsafe { direct.read(&object, range, &target, place.offset) };
        self.uploader.write(move |uploader| uploader.direct.as_ref().map_or(Ok(false), read)).await
    }

    async fn send(self: Box<Self>, blocks: Vec<Option<Block>>) -> Result<()> {
        let mut slot = self.slot.reclaim()?;
        let mut chunks = Vec::new();
        for ((place, lent), block) in self.chunks.into_iter().zip(blocks) {
            chunks.push((self.uploader.target(place).await?, place.offset, lent, block));
        }
        let send = move |uploader: &Uploader| {
            let queue = &uploader.queues[fastrand::usize(..2)];
            let pinned = slot.pinned();
            let mut copies = Vec::new();
            for (DeviceTarget { address, ready }, offset, lent, block) in &chunks {
                let copy = |from, skip: usize| Copy { from, to: address + offset + skip as u64, ready };
                copies.extend(lent.clone().filter(|lent| !lent.is_empty()).map(|lent| copy(lent, 0)));
                // A chunk that was too large for the buffer has a block of its own, and passes through in pieces.
                for (index, bytes) in
                    block.iter().flat_map(|block| block.as_ref().chunks(uploader.ring.size)).enumerate()
                {
                    pinned.block.as_mut()[..bytes.len()].copy_from_slice(bytes);
                    // SAFETY: as below.
                    unsafe { queue.send(pinned, &[copy(0..bytes.len(), index * uploader.ring.size)]) }?;
                }
            }
            // SAFETY: each chunk lies within its target, which stays allocated for as long as the uploader is open.
            unsafe { queue.send(pinned, &copies) }
        };
        self.uploader.write(send).await
    }
}
