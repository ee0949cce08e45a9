//! Lays one span out in memory, lends that memory to its reads, and takes it back.

use std::sync::Arc;

use super::recode::ConvertOnRead;
use crate::base::error::Result;
use crate::base::memory::{Arena, Block, Loan, Part, Pool, Request, Window};
use crate::load::plan::{Extent, Span};
use crate::request::tensor::TensorInfo;
use crate::store::Medium;

/// A tensor whose bytes are all there. It has no block if they went to the caller's memory.
pub(crate) struct LoadedTensor {
    pub(super) info: TensorInfo,
    pub(super) block: Option<Block>,
}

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
    /// `None` if its extent was read straight into it.
    pub(super) memory: Option<Memory>,
}

/// An extent's bytes, as its file has them unless they are recoded.
pub(super) struct FetchedExtent {
    pub(super) start: u64,
    pub(super) source: Memory,
    /// Empty unless the extent has a record.
    pub(super) record: Vec<u8>,
    pub(super) outputs: Vec<Output>,
    /// Whether its only tensor was recoded as it was read, and so is ready.
    pub(super) is_recoded: bool,
}

/// An extent whose memory is out on loan to its reads.
pub(super) struct PlacedExtent {
    start: u64,
    source: Loan<Memory>,
    record: Option<Loan<Vec<u8>>>,
    outputs: Vec<Output>,
    early: Option<Arc<ConvertOnRead>>,
}

impl PlacedExtent {
    pub(super) fn reclaim(self) -> Result<FetchedExtent> {
        let record = self.record.map(Loan::reclaim).transpose()?.unwrap_or_default();
        let (source, is_recoded) = (self.source.reclaim()?, self.early.map_or(Ok(false), |early| early.is_done())?);
        Ok(FetchedExtent { start: self.start, source, record, outputs: self.outputs, is_recoded })
    }
}

/// The memory of one load. Staging has pages of its own, which no tensor keeps alive.
pub(super) struct Arenas {
    tensors: Arena,
    staging: Arena,
}

impl Arenas {
    /// `expected` is about how many bytes of tensors will be asked for in all.
    pub(super) fn new(expected: u64) -> Self {
        Self { tensors: Arena::new(expected), staging: Arena::new(0) }
    }

    /// Where the pages of dropped tensors go.
    pub(super) fn pool(&self) -> Arc<Pool> {
        self.tensors.pool()
    }

    /// Gives the span its memory, and returns the parts to read into it. See [`Arena::allocate`] for `spare`.
    pub(super) fn place(
        &mut self,
        span: Span,
        medium: Medium,
        spare: u64,
        early: impl Fn(&TensorInfo) -> Option<ConvertOnRead>,
    ) -> Result<(Vec<PlacedExtent>, Vec<Part>)> {
        let (mut own, mut staged) = (Vec::new(), Vec::new());
        for extent in &span.extents {
            // A direct read needs the address to mirror the offset, which must not leave the elements misaligned.
            let mirror = Some(extent.range.start).filter(|_| medium == Medium::Disk && extent.runs.is_none());
            let host = extent.in_place_tensor();
            if host.is_none() {
                staged.push(Request { len: extent.len() as usize, mirror });
            }
            for (index, tensor) in extent.tensors.iter().enumerate().filter(|(_, tensor)| tensor.destination.is_none())
            {
                let suits =
                    |offset: &u64| host == Some(index) && offset.is_multiple_of(tensor.info.dtype().element_size());
                own.push(Request { len: tensor.info.nbytes() as usize, mirror: mirror.filter(suits) });
            }
        }
        let for_staging = spare.min(span.staging.saturating_mul(2));
        let mut own = self.tensors.allocate(&own, spare - for_staging)?.into_iter();
        let mut staged = self.staging.allocate(&staged, for_staging)?.into_iter();
        let next =
            |blocks: &mut std::vec::IntoIter<Block>| Memory::Own(blocks.next().expect("each request has a block"));

        let (mut placed, mut parts) = (Vec::new(), Vec::new());
        for extent in span.extents {
            let host = extent.in_place_tensor();
            let Extent { range, record, tensors, runs, .. } = extent;
            let outputs = tensors.into_iter().map(|tensor| Output {
                info: tensor.info,
                memory: Some(tensor.destination.map_or_else(|| next(&mut own), Memory::Callers)),
            });
            let mut outputs: Vec<_> = outputs.collect();
            let record = record.map(|range| {
                let (loan, window) = Loan::new(vec![0; (range.end - range.start) as usize]);
                parts.push(Part { offset: range.start, window });
                loan
            });
            let source = host.and_then(|host| outputs[host].memory.take()).unwrap_or_else(|| next(&mut staged));
            let (source, mut window) = Loan::new(source);
            let early = match &outputs[..] {
                [only] if host.is_some() => early(&only.info).map(Arc::new),
                _ => None,
            };
            if let Some(early) = &early {
                window.set_finisher(Arc::clone(early) as _);
            }
            match runs {
                Some(runs) => parts.extend(
                    runs.runs().map(|run| Part { offset: run.start as u64, window: window.split_to(run.len()) }),
                ),
                None => parts.push(Part { offset: range.start, window }),
            }
            placed.push(PlacedExtent { start: range.start, source, record, outputs, early });
        }
        Ok((placed, parts))
    }
}
