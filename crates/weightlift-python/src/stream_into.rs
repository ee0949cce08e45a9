//! A Python iterator over a stream in which some tensors are read into the caller's memory.

use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyStopIteration;
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::error::OrRaise;
use crate::wait::wait_if_needed;

#[pyclass(module = "weightlift._native")]
pub(crate) struct StreamInto(Mutex<Option<weightlift::internal::StreamInto>>);

impl StreamInto {
    pub(crate) fn new(stream: weightlift::internal::StreamInto) -> Self {
        Self(Some(stream).into())
    }

    /// The mutex only makes the type `Sync`. PyO3's own borrow check is what keeps two threads apart.
    fn inner(&mut self) -> &mut Option<weightlift::internal::StreamInto> {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl StreamInto {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    /// Returns the next tensor's buffer, or Python's `None` if that tensor was read into the caller's memory.
    fn __next__(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let stream = self.inner().as_mut().ok_or_else(|| PyStopIteration::new_err(()))?;
        match wait_if_needed(py, stream.next())?.or_raise(py)? {
            Some(Some(tensor)) => Ok(Py::new(py, Buffer::new(tensor))?.into_any()),
            Some(None) => Ok(py.None()),
            None => Err(PyStopIteration::new_err(())),
        }
    }

    /// Stops the stream, and waits until no write to the caller's memory is in progress.
    fn close(&mut self, py: Python<'_>) {
        let stream = self.inner().take();
        py.detach(|| drop(stream));
    }
}
