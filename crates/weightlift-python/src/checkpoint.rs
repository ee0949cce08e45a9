//! Opening a checkpoint, and what it says about itself.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use weightlift::Value;

use crate::buffer::Buffer;
use crate::error::OrRaise;
use crate::stream::Stream;
use crate::stream_into::StreamInto;
use crate::upload::Upload;
use crate::wait::wait;
use crate::{into, options};

#[pyclass(frozen, module = "weightlift._native")]
pub(crate) struct Checkpoint(weightlift::Checkpoint);

#[pyfunction]
pub(crate) fn open(py: Python<'_>, source: OsString, options: options::Open) -> PyResult<Checkpoint> {
    let options = options.check().or_raise(py)?;
    wait(py, weightlift::Checkpoint::open_async(source, &options))?.map(Checkpoint).or_raise(py)
}

/// The names of the files, and of the folders, in a folder of the source.
#[pyfunction]
pub(crate) fn names(
    py: Python<'_>,
    source: OsString,
    folder: &str,
    options: options::Open,
) -> PyResult<(Vec<String>, Vec<String>)> {
    let options = options.check().or_raise(py)?;
    wait(py, weightlift::Checkpoint::names(&source, folder, &options))?.or_raise(py)
}

/// A dtype, an array's shape and its bytes.
type Part = (&'static str, Vec<u64>, u64);

#[pymethods]
impl Checkpoint {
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

    fn selected(&self, py: Python<'_>, options: options::Load) -> PyResult<Vec<(String, Part)>> {
        let tensors = self.0.selected(&options.check().or_raise(py)?).or_raise(py)?;
        Ok(tensors
            .iter()
            .map(|info| (info.name().into(), (info.dtype().name(), info.array_shape(), info.nbytes())))
            .collect())
    }

    fn split(&self, py: Python<'_>, options: options::Load) -> PyResult<Vec<(String, Option<usize>)>> {
        let tensors = self.0.split(&options.check().or_raise(py)?).or_raise(py)?;
        Ok(tensors.into_iter().map(|(info, dim)| (info.name().into(), dim)).collect())
    }

    fn piece_order(&self, py: Python<'_>, options: options::Load) -> PyResult<Vec<usize>> {
        self.0.piece_order(&options.check().or_raise(py)?).or_raise(py)
    }

    fn is_cached(&self, py: Python<'_>, options: options::Load) -> PyResult<bool> {
        wait(py, self.0.is_cached(&options.check().or_raise(py)?))?.or_raise(py)
    }

    fn hashed_files(&self, py: Python<'_>, options: options::Load) -> PyResult<Vec<String>> {
        wait(py, self.0.hashed_files(&options.check().or_raise(py)?))?.or_raise(py)
    }

    fn is_local(&self) -> bool {
        self.0.local_folder().is_some()
    }

    fn is_for_one_rank(&self) -> bool {
        self.0.is_for_one_rank()
    }

    fn versions(&self) -> Option<String> {
        self.0.versions()
    }

    fn files(&self) -> Vec<(&str, u64, bool, &str)> {
        self.0.files().iter().map(|file| (&*file.name, file.size, file.chosen, &*file.reason)).collect()
    }

    fn warnings(&self) -> Vec<(&str, &str)> {
        self.0.warnings().iter().map(|warning| (warning.code(), warning.message())).collect()
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_dict(py, self.0.metadata())
    }

    fn report<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (report, fields, phases) = (self.0.report(), PyDict::new(py), PyDict::new(py));
        for (name, time) in [("resolve", report.resolve), ("headers", report.headers), ("read", report.read)] {
            phases.set_item(name, time.as_secs_f64())?;
        }
        fields.set_item("phases", phases)?;
        fields.set_item("tensors", report.tensors)?;
        fields.set_item("bytes", report.bytes)?;
        fields.set_item("bytes_read", report.bytes_read)?;
        fields.set_item("bytes_cached", report.bytes_cached)?;
        fields.set_item("bytes_gds", report.bytes_gds)?;
        fields.set_item("requests", report.requests)?;
        fields.set_item("retries", report.retries)?;
        fields.set_item("hedges", report.hedges)?;
        fields.set_item("cache_hits", report.cache_hits)?;
        fields.set_item("verified", report.verified)?;
        fields.set_item("limited_by", report.limited_by.map(weightlift::Bottleneck::as_str))?;
        Ok(fields.into_any())
    }

    fn load_warnings(&self) -> Vec<(String, String)> {
        self.0.report().warnings.iter().map(|warning| (warning.code().into(), warning.message().into())).collect()
    }

    fn pull_small_files(&self, py: Python<'_>, folder: PathBuf, options: options::Load) -> PyResult<()> {
        let how = weightlift::internal::PullOptions::own(false);
        wait(py, self.0.pull(&folder, how, &options.check().or_raise(py)?))?.map(drop).or_raise(py)
    }

    fn load(&self, py: Python<'_>, options: options::Load) -> PyResult<Vec<Buffer>> {
        let tensors = wait(py, self.0.load_async(&options.check().or_raise(py)?))?.or_raise(py)?;
        Ok(tensors.into_iter().map(Buffer::new).collect())
    }

    fn stream(&self, py: Python<'_>, options: options::Load) -> PyResult<Stream> {
        wait(py, self.0.stream_async(&options.check().or_raise(py)?))?.map(Stream::new).or_raise(py)
    }

    fn stream_into(
        &self,
        py: Python<'_>,
        targets: Vec<(usize, usize, usize)>,
        options: options::Load,
    ) -> PyResult<StreamInto> {
        let options = options.check().or_raise(py)?;
        wait(py, self.0.stream_into(into::buffers(targets), &options))?.map(StreamInto::new).or_raise(py)
    }

    fn upload(&self, py: Python<'_>, gpu: u32, keeps: bool, options: options::Load) -> PyResult<Upload> {
        wait(py, self.0.upload(gpu, &options.check().or_raise(py)?, keeps))?.map(Upload::new).or_raise(py)
    }

    fn read_into(&self, py: Python<'_>, targets: Vec<(String, usize, usize)>, options: options::Load) -> PyResult<()> {
        let options = options.check().or_raise(py)?;
        wait(py, self.0.read_into_async(into::buffers(targets), &options))?.map(drop).or_raise(py)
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
