//! Functions on a source that do not open a checkpoint.

use std::ffi::OsString;

use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::request::OpenRequest;
use crate::wait::wait;

/// The names of the files, and of the folders, in a folder of the source.
#[pyfunction]
pub(crate) fn names(
    py: Python<'_>,
    source: OsString,
    folder: &str,
    request: OpenRequest,
) -> PyResult<(Vec<String>, Vec<String>)> {
    let options = request.check().or_raise(py)?;
    wait(py, weightlift::internal::SourceFiles::names(&source, folder, &options))?.or_raise(py)
}

#[pyfunction]
pub(crate) fn is_on_hub(source: OsString) -> bool {
    weightlift::internal::is_on_hub(&source)
}

/// The source without the credentials that a web address may hold.
#[pyfunction]
pub(crate) fn without_secrets(source: OsString) -> OsString {
    weightlift::internal::without_secrets(source)
}
