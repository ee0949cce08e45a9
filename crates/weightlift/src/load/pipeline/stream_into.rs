//! A stream in which some tensors land in the caller's own memory.

use std::sync::Arc;

use super::{Load, Pipeline, Purpose};
use crate::base::error::{Error, Result};
use crate::base::memory::{Barrier, Loan};
use crate::base::runtime::{ProcessBound, Threads};
use crate::load::plan::WantedTensor;
use crate::request::tensor::{Tensor, TensorInfo};

/// No part of the stable interface. Dropping it blocks until no write to the caller's memory is under way.
pub struct StreamInto(ProcessBound<RunningStream>);

/// Fields are dropped first to last: reads are stopped, then awaited, and only then may their threads go.
struct RunningStream {
    pipeline: Option<Pipeline>,
    _barrier: Barrier,
    _threads: Arc<Threads>,
}

impl StreamInto {
    /// Each buffer comes with the position of its tensor in `tensors`.
    pub(crate) fn start<B>(load: Load, tensors: Vec<TensorInfo>, buffers: Vec<(usize, B)>) -> Result<Self>
    where
        B: AsMut<[u8]> + Send + 'static,
    {
        let _threads = Arc::clone(&load.threads);
        let (_barrier, buffers) = Barrier::track(buffers);
        let mut wanted: Vec<_> = tensors.into_iter().map(|info| WantedTensor { info, destination: None }).collect();
        for (position, buffer) in buffers {
            let window = Loan::new(buffer).1;
            let tensor = wanted.get_mut(position).filter(|tensor| tensor.info.nbytes() == window.len() as u64);
            tensor.ok_or_else(|| Error::bug("a buffer does not have the size of its tensor"))?.destination =
                Some(window);
        }
        let pipeline = Some(load.start(wanted, Purpose::Stream)?);
        Ok(Self(ProcessBound::new(RunningStream { pipeline, _barrier, _threads })))
    }

    /// Waits for the next tensor in file order. The inner `None` stands for one that is now in the caller's buffer.
    ///
    /// It ends after its first error. No tensor is lost if its future is dropped.
    pub async fn next(&mut self) -> Result<Option<Option<Tensor>>> {
        let forked = || Error::invalid("this load was started before the process forked", "start a new one");
        let running = self.0.get_mut().ok_or_else(forked)?;
        let Some(pipeline) = &mut running.pipeline else { return Ok(None) };
        let next = pipeline.next().await;
        if !matches!(next, Ok(Some(_))) {
            running.pipeline = None;
        }
        Ok(next?.map(|filled| filled.block.map(|block| Tensor { info: filled.info, block })))
    }
}
