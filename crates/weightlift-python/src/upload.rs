//! A load to a GPU, whose tensors the package allocates with torch.
#![allow(unsafe_code)]

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::wait::wait_if_needed;

/// A tensor's name, dtype, array shape and size in bytes.
type TensorSpec = (String, &'static str, Vec<u64>, u64);

#[pyclass(module = "weightlift._native")]
pub(crate) struct Upload(Mutex<Option<weightlift::internal::Upload>>);

impl Upload {
    pub(crate) fn new(upload: weightlift::internal::Upload) -> Self {
        Self(Some(upload).into())
    }

    /// The mutex only makes the type `Sync`. PyO3's own borrow check is what keeps two threads apart.
    fn inner(&mut self) -> &mut Option<weightlift::internal::Upload> {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Upload {
    /// Limits how much GPU memory `wanted` asks for ahead of the caller.
    fn limit_ahead(&mut self, bytes: u64) {
        self.inner().iter_mut().for_each(|upload| upload.limit_ahead(bytes));
    }

    /// The next tensors that the caller should allocate now, and pass to `give`.
    fn wanted(&mut self) -> Vec<TensorSpec> {
        let wanted = self.inner().iter().flat_map(|upload| upload.wanted());
        wanted.map(|info| (info.name().into(), info.dtype().name(), info.array_shape(), info.nbytes())).collect()
    }

    /// Sets the GPU address of each wanted tensor. No copy to them starts before the work now queued on `stream`.
    fn give(&mut self, py: Python<'_>, addresses: Vec<u64>, stream: usize) -> PyResult<()> {
        let Some(upload) = self.inner() else { return Ok(()) };
        // SAFETY: `_cuda.py` passes contiguous tensors of the wanted sizes on this GPU, and torch's current stream on
        // that GPU. It keeps each tensor alive until `next` has returned its name or `close` has returned.
        unsafe { upload.give(&addresses, stream) }.or_raise(py)
    }

    /// Waits for the next tensor to be complete, and returns its name. Returns `None` at the end.
    fn next(&mut self, py: Python<'_>) -> PyResult<Option<String>> {
        let Some(upload) = self.inner() else { return Ok(None) };
        Ok(wait_if_needed(py, upload.next())?.or_raise(py)?.map(|info| info.name().into()))
    }

    /// Stops the load, and waits until no copy to the GPU is in progress.
    fn close(&mut self, py: Python<'_>) {
        let upload = self.inner().take();
        py.detach(|| drop(upload));
    }
}
