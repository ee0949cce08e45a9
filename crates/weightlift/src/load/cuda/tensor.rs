//! Tensors on a GPU, in memory that the library allocates.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use super::Upload;
use super::driver::{Allocation, Gpu};
use crate::base::error::{ErrorCode, Result};
use crate::base::text::shown;
use crate::request::tensor::TensorInfo;

/// A tensor in memory of its own on a GPU, which is freed when it is dropped.
pub struct CudaTensor {
    info: TensorInfo,
    memory: Allocation,
}

impl CudaTensor {
    /// The name, type and shape.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// The `CUdeviceptr` of its elements, in the GPU's primary context, or zero if it has none. Any stream may use it.
    pub fn address(&self) -> u64 {
        self.memory.address
    }

    /// Copies its bytes back from the GPU.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        self.memory.read()
    }
}

impl fmt::Debug for CudaTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on cuda:{}", self.info, self.memory.gpu.index)
    }
}

/// A checkpoint's tensors in file order, each when it is whole on a GPU. It ends after its first error.
///
/// Dropping it waits for the copies under way, and frees everything that was not handed out.
pub struct CudaTensors {
    /// Dropped first, since it writes to `pending`.
    upload: Option<Upload>,
    pending: VecDeque<Allocation>,
    gpu: Arc<Gpu>,
}

impl CudaTensors {
    pub(crate) fn new(upload: Upload, gpu: Arc<Gpu>) -> Self {
        Self { upload: Some(upload), pending: VecDeque::new(), gpu }
    }

    /// [`Iterator::next`] for async code. No tensor is lost if its future is dropped.
    pub async fn next_async(&mut self) -> Option<Result<CudaTensor>> {
        let next = self.advance().await;
        if !matches!(next, Ok(Some(_))) {
            self.upload = None;
            self.pending.clear();
        }
        next.transpose()
    }

    async fn advance(&mut self) -> Result<Option<CudaTensor>> {
        let Some(upload) = &mut self.upload else { return Ok(None) };
        let needed = upload.wanted().iter().map(TensorInfo::nbytes).fold(0, u64::saturating_add);
        if needed > 0 && needed > self.gpu.free_memory()? {
            return Err(self.gpu.full("the tensors need", needed));
        }
        let mut addresses = Vec::new();
        for info in upload.wanted() {
            let memory = Allocation::new(&self.gpu, info.nbytes() as usize).map_err(|error| match error.code() {
                ErrorCode::OutOfMemory => self.gpu.full(&format!("`{}` needs", shown(info.name())), info.nbytes()),
                _ => error,
            })?;
            addresses.push(memory.address);
            self.pending.push_back(memory);
        }
        // SAFETY: each allocation has its tensor's size, and stays in `pending` until that is whole or `upload` is
        // gone.
        unsafe { upload.give(&addresses, 0) }?;
        let info = upload.next().await?;
        Ok(info.and_then(|info| Some(CudaTensor { info, memory: self.pending.pop_front()? })))
    }
}

impl Iterator for CudaTensors {
    type Item = Result<CudaTensor>;

    fn next(&mut self) -> Option<Self::Item> {
        pollster::block_on(self.next_async())
    }
}

impl fmt::Debug for CudaTensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaTensors").finish_non_exhaustive()
    }
}
