//! Lays one span out in memory, lends that memory to its reads, and takes it back.

use std::sync::Arc;

use super::recode::ConvertOnRead;
use crate::base::error::Result;
use crate::base::memory::{Arena, Block, Loan, Part, Pool, Request, Window};
use crate::load::plan::{Extent, Span};
use crate::request::tensor::TensorInfo;
use crate::store::Medium;

/// A tensor that is fully read and decoded. It has no block if it was read into the caller's memory.
pub(crate) struct LoadedTensor {
    pub(super) info: TensorInfo,
    pub(super) block: Option<Block>,
}

/// Memory that a tensor or an extent is written to: either allocated by the load, or given by the caller.
pub(super) enum Memory {
    Own(Block),
    Callers(Window),
}

impl Memory {
    pub(super) fn into_tensor(self, info: TensorInfo) -> LoadedTensor {
        match self {
            Self::Own(block) => LoadedTensor { info, block: Some(block) },
            Self::Callers(_) => LoadedTensor { info, block: None },
        }
    }
}

impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Own(block) => block.as_mut(),
            Self::Callers(window) => window.as_mut(),
        }
    }
}

/// A tensor still to be decoded.
pub(super) struct Output {
    pub(super) info: TensorInfo,
    /// The tensor's memory, or `None` if its extent was read straight into it. Then the extent's `source` holds it.
    pub(super) memory: Option<Memory>,
}

/// An extent whose reads have finished.
pub(super) struct FetchedExtent {
    /// The offset in the file at which the extent starts.
    pub(super) start: u64,
    /// The bytes that were read. They are as the file stores them, unless `is_recoded`.
    pub(super) source: Memory,
    /// The bytes of the extent's tensorizer record. Empty if it has none.
    pub(super) record: Vec<u8>,
    pub(super) outputs: Vec<Output>,
    /// Whether its only tensor was recoded as it was read, and so is ready.
    pub(super) is_recoded: bool,
}

/// An extent that has its memory, which is lent to its reads until they finish.
pub(super) struct PlacedExtent {
    start: u64,
    source: Loan<Memory>,
    record: Option<Loan<Vec<u8>>>,
    outputs: Vec<Output>,
    converter: Option<Arc<ConvertOnRead>>,
}

impl PlacedExtent {
    /// Takes the memory back. The reads must have finished.
    pub(super) fn reclaim(self) -> Result<FetchedExtent> {
        let record = self.record.map(Loan::reclaim).transpose()?.unwrap_or_default();
        let source = self.source.reclaim()?;
        let is_recoded = self.converter.map_or(Ok(false), |converter| converter.is_done())?;
        Ok(FetchedExtent { start: self.start, source, record, outputs: self.outputs, is_recoded })
    }
}

/// The allocators of one load. Staging memory has its own pages, so that no tensor keeps it alive.
pub(super) struct Arenas {
    tensors: Arena,
    staging: Arena,
}

impl Arenas {
    /// Creates the arenas for a load that will allocate about `expected` bytes of tensors in all.
    pub(super) fn new(expected: u64) -> Self {
        Self { tensors: Arena::new(expected), staging: Arena::new(0) }
    }

    /// The pool that keeps the pages of dropped tensors for reuse.
    pub(super) fn pool(&self) -> Arc<Pool> {
        self.tensors.pool()
    }

    /// Allocates the span's memory, and returns its extents and the parts to read into them.
    ///
    /// At most `spare` bytes of freed memory are kept for reuse; see [`Arena::allocate`]. `convert_on_read` returns the
    /// converter for a tensor that can be converted as it is read.
    pub(super) fn place(
        &mut self,
        span: Span,
        medium: Medium,
        spare: u64,
        convert_on_read: impl Fn(&TensorInfo) -> Option<ConvertOnRead>,
    ) -> Result<(Vec<PlacedExtent>, Vec<Part>)> {
        let mut tensor_requests = Vec::new();
        let mut staging_requests = Vec::new();
        for extent in &span.extents {
            // A direct read needs the address and the file offset to be equal modulo the sector size. A tensor is
            // placed that way only if its elements stay aligned.
            let file_offset = Some(extent.range.start).filter(|_| medium == Medium::Disk && extent.runs.is_none());
            let in_place = extent.in_place_tensor();
            if in_place.is_none() {
                staging_requests.push(Request { len: extent.len() as usize, file_offset });
            }
            for (index, tensor) in extent.tensors.iter().enumerate().filter(|(_, tensor)| tensor.destination.is_none())
            {
                let may_mirror =
                    |offset: &u64| in_place == Some(index) && offset.is_multiple_of(tensor.info.dtype().element_size());
                tensor_requests
                    .push(Request { len: tensor.info.nbytes() as usize, file_offset: file_offset.filter(may_mirror) });
            }
        }
        let staging_spare = spare.min(span.staging.saturating_mul(2));
        let mut tensor_blocks = self.tensors.allocate(&tensor_requests, spare - staging_spare)?.into_iter();
        let mut staging_blocks = self.staging.allocate(&staging_requests, staging_spare)?.into_iter();
        let next_block =
            |blocks: &mut std::vec::IntoIter<Block>| Memory::Own(blocks.next().expect("each request has a block"));

        let mut placed = Vec::new();
        let mut parts = Vec::new();
        for extent in span.extents {
            let in_place = extent.in_place_tensor();
            let Extent { range, record, tensors, runs, .. } = extent;
            let outputs = tensors.into_iter().map(|tensor| Output {
                info: tensor.info,
                memory: Some(tensor.destination.map_or_else(|| next_block(&mut tensor_blocks), Memory::Callers)),
            });
            let mut outputs: Vec<_> = outputs.collect();
            let record = record.map(|range| {
                let (loan, window) = Loan::new(vec![0; (range.end - range.start) as usize]);
                parts.push(Part { offset: range.start, window });
                loan
            });
            let source = in_place.and_then(|index| outputs[index].memory.take());
            let source = source.unwrap_or_else(|| next_block(&mut staging_blocks));
            let (source, mut window) = Loan::new(source);
            let converter = match &outputs[..] {
                [only] if in_place.is_some() => convert_on_read(&only.info).map(Arc::new),
                _ => None,
            };
            if let Some(converter) = &converter {
                window.set_finisher(Arc::clone(converter) as _);
            }
            match runs {
                Some(runs) => parts.extend(
                    runs.runs().map(|run| Part { offset: run.start as u64, window: window.split_to(run.len()) }),
                ),
                None => parts.push(Part { offset: range.start, window }),
            }
            placed.push(PlacedExtent { start: range.start, source, record, outputs, converter });
        }
        Ok((placed, parts))
    }
}
