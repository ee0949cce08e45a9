//! A folder in the node cache for a model's small files.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use weightlift::internal::Lease;

use crate::checkpoint::Checkpoint;

/// A leased folder in the cache. It cannot be evicted while this object lives.
#[pyclass(frozen, module = "weightlift._native")]
pub(crate) struct CacheFolder {
    #[pyo3(get)]
    path: PathBuf,
    _lease: Arc<Lease>,
}

#[pymethods]
impl CacheFolder {
    /// Returns the folder for this version of the checkpoint's weights, or `None` if they cannot be cached.
    #[staticmethod]
    fn of(py: Python<'_>, checkpoint: &Checkpoint) -> Option<Self> {
        py.detach(|| checkpoint.0.source_files().scratch_folder()).map(|(path, lease)| Self { path, _lease: lease })
    }
}
