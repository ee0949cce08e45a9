//! What the pipeline needs from a destination that is not host memory, such as a GPU.

use std::sync::Arc;

use async_trait::async_trait;

use crate::base::error::Result;
use crate::base::memory::Block;
use crate::load::plan::Span;
use crate::store::Medium;

/// A destination whose bytes pass through staging buffers on the host.
#[async_trait]
pub(crate) trait Device: Send + Sync {
    /// Waits for a staging buffer, and makes it the destination of the span's reads. Spans come in file order.
    async fn stage(self: Arc<Self>, span: &mut Span, medium: Medium) -> Result<Box<dyn StagedSpan>>;
}

/// A span that has its staging buffer. Dropping it gives the buffer back.
#[async_trait]
pub(crate) trait StagedSpan: Send + Sync {
    /// Whether the device might read this span from the disk by itself.
    fn tries_direct(&self) -> bool;

    /// Lets the device read the span by itself. Returns false if it did not, and the host must read the span.
    async fn read_direct(&self) -> Result<bool>;

    /// Copies the span to the device. `blocks` has the memory of each tensor that did not fit in the staging buffer.
    async fn send(self: Box<Self>, blocks: Vec<Option<Block>>) -> Result<()>;
}
