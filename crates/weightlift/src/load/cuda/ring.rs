//! A fixed number of pinned buffers, which are made as they are first needed.

use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::NumaNode;
use super::driver::{Gpu, Pinned};
use crate::base::error::{Error, Result};
use crate::base::memory::{Arena, Request, SECTOR, lock};
use crate::base::runtime::blocking;

/// One buffer holds one request, and S3 needs this many of this size to fill a fast link.
const MAX_BUFFERS: u64 = 64;
const MAX_BUFFER_BYTES: u64 = 8 << 20;

pub(super) struct Ring {
    gpu: Arc<Gpu>,
    node: Option<NumaNode>,
    /// The bytes in each buffer.
    pub(super) size: usize,
    permits: Arc<Semaphore>,
    idle: Mutex<Vec<Pinned>>,
}

/// A buffer, which goes back to the ring when this is dropped.
pub(super) struct Slot {
    pinned: Option<Pinned>,
    ring: Arc<Ring>,
    _permit: OwnedSemaphorePermit,
}

impl Ring {
    /// The buffers take at most `bytes` together, or 128 KiB if that is more.
    pub(super) fn new(gpu: &Arc<Gpu>, node: Option<NumaNode>, bytes: u64) -> Arc<Self> {
        let size = 1 << (bytes / 8).clamp(16 * SECTOR as u64, MAX_BUFFER_BYTES).ilog2();
        let permits = Arc::new(Semaphore::new((bytes / size).clamp(2, MAX_BUFFERS) as usize));
        Arc::new(Self { gpu: Arc::clone(gpu), node, size: size as usize, permits, idle: Mutex::default() })
    }

    pub(super) async fn take(self: &Arc<Self>) -> Result<Slot> {
        let _permit = Arc::clone(&self.permits).acquire_owned().await.map_err(|_| Error::cancelled())?;
        let idle = lock(&self.idle).pop();
        let ring = Arc::clone(self);
        let pinned = match idle {
            Some(pinned) => pinned,
            None => blocking(move || ring.pin()).await?,
        };
        Ok(Slot { pinned: Some(pinned), ring: Arc::clone(self), _permit })
    }

    pub(super) fn pin(&self) -> Result<Pinned> {
        let mut block = Arena::new(0).allocate(&[Request { len: self.size, file_offset: Some(0) }], 0)?.remove(0);
        self.node.iter().for_each(|node| node.prefer(block.as_mut()));
        Pinned::new(&self.gpu, block)
    }
}

impl Slot {
    pub(super) fn pinned(&mut self) -> &mut Pinned {
        self.pinned.as_mut().expect("a slot has its buffer until it is dropped")
    }
}

impl AsMut<[u8]> for Slot {
    fn as_mut(&mut self) -> &mut [u8] {
        self.pinned().block.as_mut()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.ring.idle).extend(self.pinned.take());
    }
}
