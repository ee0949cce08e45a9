//! A folder in the node cache for a model, or for its small files.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::checkpoint::Checkpoint;
use crate::error::OrRaise;
use crate::request::ReadRequest;
use crate::wait::wait;

/// A leased folder in the cache. It cannot be evicted while this object lives.
#[pyclass(frozen, module = "weightlift._native")]
pub(crate) struct CacheFolder {
    #[pyo3(get)]
    path: PathBuf,
    _lease: Box<dyn Send + Sync>,
}

#[pymethods]
impl CacheFolder {
    /// Returns the folder for this version of the checkpoint's weights, or `None` if they cannot be cached.
    #[staticmethod]
    fn of(py: Python<'_>, checkpoint: &Checkpoint) -> Option<Self> {
        py.detach(|| checkpoint.0.source_files().scratch_folder())
            .map(|(path, lease)| Self { path, _lease: Box::new(lease) })
    }

    /// Returns a folder with all the model's files, after fetching and checking them.
    #[staticmethod]
    fn whole(py: Python<'_>, checkpoint: &Checkpoint, request: ReadRequest) -> PyResult<Self> {
        let folder = wait(py, checkpoint.0.local_folder(&request.check().or_raise(py)?))?.or_raise(py)?;
        Ok(Self { path: folder.path.clone(), _lease: Box::new(folder) })
    }
}
