//! Opens a checkpoint, describes its files and tensors, and starts its loads.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use weightlift::Value;

use crate::buffer::Buffer;
use crate::destination::{self, Destination};
use crate::error::OrRaise;
use crate::report::Reporter;
use crate::request::{OpenRequest, ReadRequest};
use crate::stream::Stream;
use crate::stream_into::StreamInto;
use crate::upload::Upload;
use crate::wait::wait;

#[pyclass(frozen, module = "weightlift._native")]
pub(crate) struct Checkpoint(pub(crate) weightlift::Checkpoint);

#[pyfunction]
pub(crate) fn open(py: Python<'_>, source: OsString, request: OpenRequest) -> PyResult<Checkpoint> {
    let options = request.check().or_raise(py)?;
    wait(py, weightlift::Checkpoint::open_async(source, &options))?.map(Checkpoint).or_raise(py)
}

/// A tensor's dtype, array shape and size in bytes.
type ArraySpec = (&'static str, Vec<u64>, u64);

#[pymethods]
impl Checkpoint {
    /// The name, dtype, shape, size in bytes and file of each tensor.
    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let rows = PyList::empty(py);
        for tensor in self.0.tensors() {
            rows.append((
                tensor.name(),
                tensor.dtype().name(),
                PyTuple::new(py, tensor.shape())?,
                tensor.nbytes(),
                tensor.file(),
            ))?;
        }
        Ok(rows)
    }

    /// The tensors that a load would hand out for this request, with the shapes and types that they would have.
    fn selected(&self, py: Python<'_>, request: ReadRequest) -> PyResult<Vec<(String, ArraySpec)>> {
        let tensors = self.0.selected(&request.check().or_raise(py)?).or_raise(py)?;
        Ok(tensors
            .iter()
            .map(|info| (info.name().into(), (info.dtype().name(), info.array_shape(), info.nbytes())))
            .collect())
    }

    /// The name of each selected tensor, with the dimension along which the request's shard cuts it.
    fn split(&self, py: Python<'_>, request: ReadRequest) -> PyResult<Vec<(String, Option<usize>)>> {
        let tensors = self.0.split(&request.check().or_raise(py)?).or_raise(py)?;
        Ok(tensors.into_iter().map(|(info, dim)| (info.name().into(), dim)).collect())
    }

    /// The indices of the request's slices, in the order in which a load hands them out.
    fn slice_order(&self, py: Python<'_>, request: ReadRequest) -> PyResult<Vec<usize>> {
        self.0.slice_order(&request.check().or_raise(py)?).or_raise(py)
    }

    fn is_cached(&self, py: Python<'_>, request: ReadRequest) -> PyResult<bool> {
        wait(py, self.0.is_cached(&request.check().or_raise(py)?))?.or_raise(py)
    }

    fn hashed_files(&self, py: Python<'_>, request: ReadRequest) -> PyResult<Vec<String>> {
        wait(py, self.0.hashed_files(&request.check().or_raise(py)?))?.or_raise(py)
    }

    fn is_local(&self) -> bool {
        self.0.source_files().local_folder().is_some()
    }

    fn is_for_one_rank(&self) -> bool {
        self.0.is_for_one_rank()
    }

    /// A digest of the files' versions, which changes if a remote file is replaced.
    fn versions(&self) -> Option<String> {
        self.0.source_files().versions()
    }

    /// A digest that changes with each push or save to the source, whichever of its files were chosen.
    fn published_version(&self) -> Option<String> {
        self.0.source_files().published_version()
    }

    /// The name and size of each file, whether it was chosen, and the reason.
    fn files(&self) -> Vec<(&str, u64, bool, &str)> {
        self.0.files().iter().map(|file| (&*file.name, file.size, file.chosen, &*file.reason)).collect()
    }

    /// The code and the message of each warning from opening the checkpoint.
    fn warnings(&self) -> Vec<(&str, &str)> {
        self.0.warnings().iter().map(|warning| (warning.code(), warning.message())).collect()
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_dict(py, self.0.metadata())
    }

    fn reporter(&self) -> Reporter {
        Reporter(self.0.reporter())
    }

    fn has_cache(&self) -> bool {
        self.0.source_files().has_cache()
    }

    fn pull_small_files(&self, py: Python<'_>, folder: PathBuf, request: ReadRequest) -> PyResult<()> {
        let options = request.check().or_raise(py)?;
        // Only weightlift writes in this folder, so anything there may be replaced.
        wait(py, self.0.source_files().pull_small_files(&folder, true, &options))?.map(drop).or_raise(py)
    }

    /// Records this version in the node cache, for `local_files_only` to find.
    fn remember(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, self.0.source_files().remember_for_local_loads())
    }

    fn load(&self, py: Python<'_>, request: ReadRequest) -> PyResult<Vec<Buffer>> {
        let tensors = wait(py, self.0.load_async(&request.check().or_raise(py)?))?.or_raise(py)?;
        Ok(tensors.into_iter().map(Buffer::new).collect())
    }

    fn stream(&self, py: Python<'_>, request: ReadRequest) -> PyResult<Stream> {
        wait(py, self.0.stream_async(&request.check().or_raise(py)?))?.map(Stream::new).or_raise(py)
    }

    fn stream_into(
        &self,
        py: Python<'_>,
        destinations: Vec<(usize, Destination<'_>)>,
        request: ReadRequest,
    ) -> PyResult<StreamInto> {
        let options = request.check().or_raise(py)?;
        wait(py, self.0.stream_into(destination::check(destinations)?, &options))?.map(StreamInto::new).or_raise(py)
    }

    /// Starts a load to a GPU. `keeps` says whether the caller keeps every tensor.
    fn upload(&self, py: Python<'_>, gpu: u32, keeps: bool, request: ReadRequest) -> PyResult<Upload> {
        wait(py, self.0.upload(gpu, &request.check().or_raise(py)?, keeps))?.map(Upload::new).or_raise(py)
    }

    fn read_into(
        &self,
        py: Python<'_>,
        destinations: Vec<(String, Destination<'_>)>,
        request: ReadRequest,
    ) -> PyResult<()> {
        let options = request.check().or_raise(py)?;
        wait(py, self.0.read_into_async(destination::check(destinations)?, &options))?.map(drop).or_raise(py)
    }
}

fn to_dict<'py>(py: Python<'py>, values: &std::collections::BTreeMap<String, Value>) -> PyResult<Bound<'py, PyAny>> {
    let dict = PyDict::new(py);
    values.iter().try_for_each(|(key, value)| dict.set_item(key, to_python(py, value)?))?;
    Ok(dict.into_any())
}

fn to_python<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Bool(value) => value.into_bound_py_any(py),
        Value::Int(value) => value.into_bound_py_any(py),
        Value::Float(value) => value.into_bound_py_any(py),
        Value::Text(value) => value.into_bound_py_any(py),
        Value::List(values) => {
            values.iter().map(|value| to_python(py, value)).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        Value::Map(values) => to_dict(py, values),
        _ => Ok(py.None().into_bound(py)),
    }
}
