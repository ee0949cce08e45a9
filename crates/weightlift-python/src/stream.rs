//! A Python iterator over a stream's tensors.

use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::error::OrRaise;
use crate::wait::wait_if_needed;

#[pyclass(module = "weightlift._native")]
pub(crate) struct Stream(std::sync::Mutex<Option<weightlift::Stream>>);

impl Stream {
    pub(crate) fn new(stream: weightlift::Stream) -> Self {
        Self(Some(stream).into())
    }

    /// The mutex only makes the type `Sync`. PyO3's own borrow check is what keeps two threads apart.
    fn inner(&mut self) -> &mut Option<weightlift::Stream> {
        self.0.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

#[pymethods]
impl Stream {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<Buffer>> {
        let Some(stream) = self.inner() else { return Ok(None) };
        Ok(wait_if_needed(py, stream.next_async())?.transpose().or_raise(py)?.map(Buffer::new))
    }

    fn close(&mut self) {
        *self.inner() = None;
    }
}
