//! The units in the cache that machines share.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use weightlift::{Error, ErrorCode, Result};

use crate::error::OrRaise;
use crate::request::OpenRequest;
use crate::wait::wait;

/// A client of the shared cache. Each call gives up after its `seconds`, and raises `unavailable`.
#[pyclass(frozen, module = "weightlift._native")]
pub(crate) struct SharedCache(weightlift::internal::SharedCache);

#[pymethods]
impl SharedCache {
    /// Opens the one that the request or the environment names, if any.
    #[staticmethod]
    fn open(py: Python<'_>, request: OpenRequest, seconds: u64) -> PyResult<Option<Self>> {
        let options = request.check().or_raise(py)?;
        Ok(within(py, seconds, weightlift::internal::SharedCache::open(&options))?.map(Self))
    }

    fn url(&self) -> String {
        self.0.url()
    }

    fn has_unit(&self, py: Python<'_>, key: &str, seconds: u64) -> PyResult<bool> {
        within(py, seconds, self.0.has_unit(key))
    }

    fn get_unit<'py>(&self, py: Python<'py>, key: &str, seconds: u64) -> PyResult<Option<Bound<'py, PyBytes>>> {
        Ok(within(py, seconds, self.0.get_unit(key))?.map(|bytes| PyBytes::new(py, &bytes)))
    }

    fn remove_unit(&self, py: Python<'_>, key: &str, seconds: u64) -> PyResult<()> {
        within(py, seconds, self.0.remove_unit(key))
    }

    fn put_unit(&self, py: Python<'_>, key: &str, description: &str, bytes: &[u8], seconds: u64) -> PyResult<bool> {
        within(py, seconds, async { self.0.put_unit(key, description, bytes.to_vec()).await })
    }
}

/// Needs no timer, since `wait` polls again each time that it has looked for signals.
fn within<T: Send>(py: Python<'_>, seconds: u64, work: impl Future<Output = Result<T>> + Send) -> PyResult<T> {
    let began = Instant::now();
    let mut work = pin!(work);
    let bounded = poll_fn(|context| match work.as_mut().poll(context) {
        Poll::Pending if began.elapsed() > Duration::from_secs(seconds) => {
            let message = format!("the shared cache has not answered within {seconds} s");
            Poll::Ready(Err(Error::new(ErrorCode::Unavailable, message, "check that this machine can reach it")))
        }
        polled => polled,
    });
    wait(py, bounded)?.or_raise(py)
}
