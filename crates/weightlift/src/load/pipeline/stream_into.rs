//! A stream in which some tensors are read into the caller's own memory.

use std::sync::Arc;

use super::{Load, Pipeline, Purpose};
use crate::base::error::{Error, Result};
use crate::base::memory::{Barrier, Loan};
use crate::base::runtime::{ProcessBound, Threads};
use crate::load::plan::WantedTensor;
use crate::request::tensor::{Tensor, TensorInfo};

/// A stream that reads some tensors into the caller's buffers. It is not part of the stable interface.
///
/// Dropping it blocks until no write to the caller's memory is in progress.
pub struct StreamInto(ProcessBound<RunningStream>);

/// The state of a [`StreamInto`].
///
/// The order of the fields matters, since they are dropped first to last: the pipeline stops the reads, the barrier
/// waits for them to end, and only then are their threads released.
struct RunningStream {
    pipeline: Option<Pipeline>,
    _barrier: Barrier,
    _threads: Arc<Threads>,
}

impl StreamInto {
    /// Starts the stream. Each buffer comes with the position in `tensors` of the tensor that is read into it.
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
            let tensor = tensor.ok_or_else(|| Error::bug("a buffer does not have the size of its tensor"))?;
            tensor.destination = Some(window);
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
        Ok(next?.map(|loaded| loaded.block.map(|block| Tensor { info: loaded.info, block })))
    }
}
