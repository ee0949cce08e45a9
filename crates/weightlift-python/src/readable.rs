//! The memory of a Python array, which a save reads without the GIL.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ops::Range;
use std::sync::mpsc;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

/// How long a call that has ended waits for reads that are still under way, such as a write to a dead mount.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

/// The bytes of a flat array on the host, which stay allocated for as long as this value lives.
pub(crate) struct Readable {
    addresses: Range<usize>,
    _owner: Py<PyAny>,
    /// It is declared last, so that it is dropped after the owner.
    _alive: mpsc::Sender<Infallible>,
}

impl AsRef<[u8]> for Readable {
    fn as_ref(&self) -> &[u8] {
        if self.addresses.is_empty() {
            return &[];
        }
        let start = std::ptr::with_exposed_provenance(self.addresses.start);
        // SAFETY: the array described these bytes as its own, and `_owner` keeps it alive. That nothing writes to them
        // during a save is the caller's part of the contract, which docs/saving.md states.
        unsafe { std::slice::from_raw_parts(start, self.addresses.len()) }
    }
}

/// Imports the arrays of one save, and can wait until it has let go of them all.
pub(crate) struct Imports {
    alive: mpsc::Sender<Infallible>,
    released: mpsc::Receiver<Infallible>,
}

impl Imports {
    pub(crate) fn new() -> Self {
        let (alive, released) = mpsc::channel();
        Self { alive, released }
    }

    /// Imports a torch storage that is on the host.
    pub(crate) fn storage(&self, storage: &Bound<'_, PyAny>) -> PyResult<Readable> {
        let start = storage.call_method0(intern!(storage.py(), "data_ptr"))?.extract()?;
        self.hold(storage, start, storage.call_method0(intern!(storage.py(), "nbytes"))?.extract()?)
    }

    /// Imports a flat, contiguous numpy array of bytes.
    pub(crate) fn array(&self, array: &Bound<'_, PyAny>) -> PyResult<Readable> {
        let interface = array.getattr("__array_interface__")?;
        let shape: Vec<usize> = interface.get_item("shape")?.extract()?;
        let is_flat = shape.len() == 1 && interface.get_item("strides")?.is_none();
        if !is_flat || interface.get_item("typestr")?.ne("|u1")? {
            return Err(PyValueError::new_err("a tensor's memory must be a flat, contiguous array of bytes"));
        }
        self.hold(array, interface.get_item("data")?.get_item(0)?.extract()?, shape[0])
    }

    fn hold(&self, owner: &Bound<'_, PyAny>, start: usize, len: usize) -> PyResult<Readable> {
        if start == 0 && len > 0 {
            return Err(PyValueError::new_err("a tensor has no memory"));
        }
        Ok(Readable { addresses: start..start + len, _owner: owner.clone().unbind(), _alive: self.alive.clone() })
    }

    /// Waits until the workers have dropped every array.
    ///
    /// A reference that is dropped without the GIL is given up only when this module next takes the GIL. Without the
    /// wait, a model could stay in memory long after its save.
    pub(crate) fn wait_for_release(self, py: Python<'_>) {
        let Self { alive, released } = self;
        drop(alive);
        let _ = py.detach(move || released.recv_timeout(RELEASE_PATIENCE));
    }
}
