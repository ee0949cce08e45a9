//! Saves tensors, as `_saving.py` describes them.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::future::poll_fn;
use std::ops::Range;
use std::pin::pin;
use std::task::Poll;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use weightlift::internal::{
    MAX_SHARD_SIZE, PieceRequest, Staging, WeightsFile, parse_duration, parse_size, save_files,
};
use weightlift::{Dtype, Published, Result, SaveOptions, TensorData, save_async};

use crate::error::OrRaise;
use crate::readable::Imports;
use crate::wait::wait;

/// `_requests.TensorRequest`.
#[derive(FromPyObject)]
struct TensorRequest<'py> {
    name: String,
    dtype: String,
    shape: Vec<u64>,
    memory: Bound<'py, PyAny>,
    view: Option<(u64, Vec<u64>)>,
}

/// `_requests.WeightsRequest`.
#[derive(FromPyObject)]
pub(crate) struct WeightsRequest<'py> {
    name: Option<String>,
    tensors: Vec<TensorRequest<'py>>,
    metadata: BTreeMap<String, String>,
}

/// `_requests.SaveRequest`.
#[derive(FromPyObject)]
pub(crate) struct SaveRequest {
    max_shard_size: u64,
    files: BTreeMap<String, Vec<u8>>,
    is_whole_model: bool,
    overwrite: bool,
    timeout: Option<String>,
    concurrency: Option<usize>,
    memory_limit: Option<String>,
    progress: Option<bool>,
    storage_options: BTreeMap<String, String>,
}

impl SaveRequest {
    /// Validates the values, and converts them to the library's options.
    fn check(self) -> Result<SaveOptions> {
        let mut options = SaveOptions::default();
        options.max_shard_size = Some(self.max_shard_size);
        options.files = self.files;
        options.publish.overwrite = self.overwrite;
        options.publish.timeout = self.timeout.map(|text| parse_duration("timeout", &text)).transpose()?;
        options.publish.concurrency = self.concurrency;
        options.publish.memory_limit = self.memory_limit.map(|text| parse_size("memory_limit", &text)).transpose()?;
        options.publish.progress = self.progress;
        options.publish.storage_options = self.storage_options;
        Ok(options)
    }
}

/// The bytes that the option `max_shard_size` stands for.
#[pyfunction]
pub(crate) fn shard_size(py: Python<'_>, text: Option<&str>) -> PyResult<u64> {
    text.map_or(Ok(MAX_SHARD_SIZE), |text| parse_size("max_shard_size", text)).or_raise(py)
}

/// Writes the weights, and returns where the model now is, with the code and the message of each warning.
///
/// Weights without a name are divided into shards, and must be the only ones.
#[pyfunction]
pub(crate) fn save(
    py: Python<'_>,
    weights: Vec<WeightsRequest<'_>>,
    destination: OsString,
    request: SaveRequest,
) -> PyResult<(String, Vec<(String, String)>)> {
    let scratch = PyByteArray::new(py, &[]);
    let mut saver = Saver { py, imports: Imports::new(), staging: Staging::default(), stagers: Vec::new(), scratch };
    let published = saver.run(weights, &destination, request);
    saver.imports.wait_for_release(py);
    let Published { destination, warnings, .. } = published?;
    Ok((destination, warnings.iter().map(|warning| (warning.code().into(), warning.message().into())).collect()))
}

/// One save, which the calling thread drives.
struct Saver<'py> {
    py: Python<'py>,
    imports: Imports,
    staging: Staging,
    /// The function of each staged tensor, by its key.
    stagers: Vec<Bound<'py, PyAny>>,
    /// What every piece is staged in, since allocating for each one fragments the heap.
    scratch: Bound<'py, PyByteArray>,
}

/// What ends a wait for the save.
enum Event {
    Ended(Result<Published>),
    Wants(PieceRequest),
}

impl<'py> Saver<'py> {
    fn run(
        &mut self,
        weights: Vec<WeightsRequest<'py>>,
        destination: &OsStr,
        request: SaveRequest,
    ) -> PyResult<Published> {
        let is_whole_model = request.is_whole_model;
        let mut options = request.check().or_raise(self.py)?;
        let mut named = Vec::new();
        for WeightsRequest { name, tensors, metadata } in weights {
            let tensors = tensors.into_iter().map(|tensor| self.describe(tensor)).collect::<PyResult<Vec<_>>>()?;
            let Some(name) = name else {
                options.metadata = metadata;
                return self.drive(save_async(tensors, destination, &options));
            };
            named.push((name, WeightsFile { tensors, metadata }));
        }
        self.drive(save_files(named, destination, &options, is_whole_model))
    }

    fn describe(&mut self, tensor: TensorRequest<'py>) -> PyResult<TensorData> {
        let TensorRequest { name, dtype, shape, memory, view } = tensor;
        let dtype = Dtype::from_name(&dtype).ok_or_else(|| PyValueError::new_err("a tensor's dtype is unknown"))?;
        let described = if memory.is_callable() {
            self.stagers.push(memory);
            self.staging.tensor(name, dtype, &shape, self.stagers.len() - 1)
        } else if let Some((offset, strides)) = view {
            TensorData::view(name, dtype, &shape, self.imports.storage(&memory)?, offset, &strides)
        } else {
            TensorData::new(name, dtype, &shape, self.imports.array(&memory)?)
        };
        described.or_raise(self.py)
    }

    /// Waits for `saving` without the GIL, and meanwhile stages the pieces that it asks for.
    fn drive(&mut self, saving: impl Future<Output = Result<Published>> + Send) -> PyResult<Published> {
        let mut saving = Box::pin(saving);
        let outcome = loop {
            let staging = &mut self.staging;
            let event = poll_fn(|context| match saving.as_mut().poll(context) {
                Poll::Ready(published) => Poll::Ready(Event::Ended(published)),
                Poll::Pending => pin!(staging.next()).poll(context).map(Event::Wants),
            });
            let staged = match wait(self.py, event) {
                Ok(Event::Ended(published)) => break published.or_raise(self.py),
                Ok(Event::Wants(request)) => self.stage(request),
                Err(interrupt) => Err(interrupt),
            };
            if let Err(error) = staged {
                break Err(error);
            }
        };
        // After an exception this aborts the upload, which takes some requests.
        self.py.detach(|| drop(saving));
        outcome
    }

    fn stage(&mut self, request: PieceRequest) -> PyResult<()> {
        let Range { start, end } = request.range;
        if (self.scratch.len() as u64) < end - start {
            self.scratch = PyByteArray::new_with(self.py, (end - start) as usize, |_| Ok(()))?;
        }
        let piece = self.stagers[request.key].call1((&self.scratch, start, end))?;
        request.answer(self.imports.array(&piece)?.as_ref());
        Ok(())
    }
}
