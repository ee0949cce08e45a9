//! Turns the library's errors into the package's exceptions.

use pyo3::prelude::*;

/// Converts a library result to a Python one, whose error is the package's exception for that error code.
pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for weightlift::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.or_else(|error| {
            let record = (error.code().as_str(), error.message(), error.hint(), error.retryable());
            Err(PyErr::from_value(py.import("weightlift._errors")?.call_method1("make_error", record)?))
        })
    }
}
