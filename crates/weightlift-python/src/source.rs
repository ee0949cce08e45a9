//! Functions on a source that do not open a checkpoint.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::request::{OpenRequest, ReadRequest};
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

/// Copies the config, the tokenizer and the like from a source's folder, which need not have weights.
#[pyfunction]
pub(crate) fn pull_small_files(
    py: Python<'_>,
    source: OsString,
    folder: PathBuf,
    open: OpenRequest,
    read: ReadRequest,
) -> PyResult<()> {
    let (open, read) = (open.check().or_raise(py)?, read.check().or_raise(py)?);
    let pull = async {
        let files = weightlift::internal::SourceFiles::without_weights(&source, &open).await?;
        files.pull_small_files(&folder, true, &read).await?;
        files.remember_for_local_loads().await;
        Ok::<_, weightlift::Error>(())
    };
    wait(py, pull)?.or_raise(py)
}

#[pyfunction]
pub(crate) fn is_on_hub(source: OsString) -> bool {
    weightlift::internal::is_on_hub(&source)
}

/// Text that is the same for two sources if the same storage options are meant for both.
#[pyfunction]
pub(crate) fn store_of(source: OsString) -> String {
    weightlift::internal::store_of(&source)
}

/// The source without the credentials that a web address may hold.
#[pyfunction]
pub(crate) fn without_secrets(source: OsString) -> OsString {
    weightlift::internal::without_secrets(source)
}
