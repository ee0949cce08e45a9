//! Hands a loaded tensor to torch or numpy without a copy.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use weightlift::Tensor;

use crate::dlpack;

/// A loaded tensor whose memory torch or numpy can take over. It can be taken only once.
#[pyclass(module = "weightlift._native")]
pub(crate) struct Buffer(Option<Tensor>);

impl Buffer {
    pub(crate) fn new(tensor: Tensor) -> Self {
        Self(Some(tensor))
    }
}

fn already_taken() -> PyErr {
    PyValueError::new_err("this buffer has been handed to a framework")
}

#[pymethods]
impl Buffer {
    /// The tensor's name and dtype.
    fn describe(&self) -> PyResult<(&str, &'static str)> {
        let info = self.0.as_ref().ok_or_else(already_taken)?.info();
        Ok((info.name(), info.dtype().name()))
    }

    /// Moves the memory to an object that `numpy.asarray` accepts, as opaque elements of `item_size` bytes.
    fn take_array(&mut self, item_size: u64) -> PyResult<ArrayOwner> {
        let mut tensor = self.0.take().ok_or_else(already_taken)?;
        check_item_size(&tensor, item_size)?;
        let address = tensor.bytes_mut().as_mut_ptr().expose_provenance();
        Ok(ArrayOwner { tensor, address, item_size })
    }

    /// Moves the memory to a DLPack capsule, as elements of the type with this code and width in bits.
    fn take_dlpack<'py>(&mut self, py: Python<'py>, code: u8, bits: u8) -> PyResult<Bound<'py, PyAny>> {
        let tensor = self.0.take().ok_or_else(already_taken)?;
        check_item_size(&tensor, u64::from(bits.div_ceil(8)))?;
        dlpack::export(py, tensor, code, bits)
    }
}

/// Checks that elements of `item_size` bytes fill the tensor's memory exactly.
///
/// Wider elements would let the framework reach past the end of the memory.
fn check_item_size(tensor: &Tensor, item_size: u64) -> PyResult<()> {
    let info = tensor.info();
    if info.array_shape().into_iter().fold(item_size, u64::saturating_mul) == info.nbytes() {
        Ok(())
    } else {
        Err(PyValueError::new_err(format!("the elements of this buffer do not have {item_size} bytes")))
    }
}

/// Owns the memory of a numpy array. It becomes the array's `base`, and so lives as long as the array.
///
/// Unlike a `Buffer`, it has no method that takes the memory away.
#[pyclass(frozen, module = "weightlift._native")]
pub(crate) struct ArrayOwner {
    tensor: Tensor,
    address: usize,
    item_size: u64,
}

#[pymethods]
impl ArrayOwner {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let is_read_only = false;
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("data", (self.address, is_read_only))?;
        interface.set_item("shape", PyTuple::new(py, self.tensor.info().array_shape())?)?;
        interface.set_item("typestr", format!("|V{}", self.item_size))?;
        Ok(interface)
    }
}
