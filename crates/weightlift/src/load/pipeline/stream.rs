//! Hands out the tensors of a load one at a time.

use super::span::LoadedTensor;
use super::{Load, Pipeline, Purpose};
use crate::base::error::{Error, Result};
use crate::base::runtime::ProcessBound;
use crate::load::plan::WantedTensor;
use crate::request::tensor::{Tensor, TensorInfo};

/// A checkpoint's tensors in file order, read ahead in the background. It ends after its first error.
///
/// Dropping it stops the reads and frees everything that was not handed out.
pub struct Stream(Option<ProcessBound<Pipeline>>);

impl Stream {
    pub(crate) fn start(load: Load, tensors: Vec<TensorInfo>, purpose: Purpose) -> Result<Self> {
        let wanted = tensors.into_iter().map(|info| WantedTensor { info, destination: None }).collect();
        Ok(Self(Some(ProcessBound::new(load.start(wanted, purpose)?))))
    }

    /// [`Iterator::next`] for async code. No tensor is lost if its future is dropped.
    pub async fn next_async(&mut self) -> Option<Result<Tensor>> {
        let next = match self.0.as_mut()?.get_mut() {
            Some(pipeline) => pipeline.next().await,
            None => {
                Err(Error::invalid("this stream was started before the process forked", "start a new one in the child"))
            }
        };
        if !matches!(next, Ok(Some(_))) {
            self.0 = None;
        }
        let tensor =
            |loaded: LoadedTensor| Tensor { info: loaded.info, block: loaded.block.expect("a stream lends no memory") };
        next.map(|next| next.map(tensor)).transpose()
    }

    pub(crate) async fn collect_async(mut self) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::new();
        while let Some(tensor) = self.next_async().await {
            tensors.push(tensor?);
        }
        Ok(tensors)
    }
}

impl Iterator for Stream {
    type Item = Result<Tensor>;

    fn next(&mut self) -> Option<Self::Item> {
        pollster::block_on(self.next_async())
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream").finish_non_exhaustive()
    }
}
