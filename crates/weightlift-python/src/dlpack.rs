//! Passes memory to and from Python as DLPack's `DLManagedTensor`, the form that every version of torch takes.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ops::Range;

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use weightlift::Tensor;

/// A capsule has this name until a consumer has taken its tensor.
const UNCONSUMED_NAME: &CStr = c"dltensor";
const CPU: i32 = 1;
const PINNED_CPU: i32 = 3;

/// DLPack's `DLTensor`, with its device and data type written out as fields.
#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device_type: i32,
    device_index: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

/// DLPack's `DLManagedTensor`, followed by the values that it owns.
#[repr(C)]
struct DlManagedTensor {
    tensor: DlTensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut DlManagedTensor),
    /// The tensor and the shape that the pointers refer to. This field lies past the end of what DLPack defines.
    owned: (Tensor, Vec<i64>),
}

/// Returns a capsule that owns the tensor. `code` and `bits` give the DLPack type of its elements.
pub(crate) fn export(py: Python<'_>, mut tensor: Tensor, code: u8, bits: u8) -> PyResult<Bound<'_, PyAny>> {
    let mut shape: Vec<_> = tensor.info().array_shape().into_iter().map(u64::cast_signed).collect();
    let dl_tensor = DlTensor {
        data: tensor.bytes_mut().as_mut_ptr().cast(),
        device_type: CPU,
        device_index: 0,
        ndim: shape.len() as i32,
        code,
        bits,
        lanes: 1,
        shape: shape.as_mut_ptr(),
        strides: std::ptr::null_mut(),
        byte_offset: 0,
    };
    let managed = Box::into_raw(Box::new(DlManagedTensor {
        tensor: dl_tensor,
        context: std::ptr::null_mut(),
        deleter: delete,
        owned: (tensor, shape),
    }));
    // SAFETY: the GIL is held, the name is static, and on failure nothing else has seen `managed`.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed.cast(), UNCONSUMED_NAME.as_ptr(), Some(delete_if_unconsumed));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(managed))
    }
}

/// Frees an exported tensor. Any thread may call it, with or without the GIL.
unsafe extern "C" fn delete(managed: *mut DlManagedTensor) {
    // SAFETY: it came from `Box::into_raw`, and DLPack calls a deleter once.
    drop(unsafe { Box::from_raw(managed) });
}

/// The capsule's destructor, which frees the tensor unless a consumer has taken it.
unsafe extern "C" fn delete_if_unconsumed(capsule: *mut ffi::PyObject) {
    // SAFETY: a consumer renames the capsule when it takes the tensor, so under this name the tensor is still ours.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNCONSUMED_NAME.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, UNCONSUMED_NAME.as_ptr()).cast());
        }
    }
}

/// The writable bytes of a Python array, which stay allocated for as long as this value lives.
pub(crate) struct ImportedBytes {
    addresses: Range<usize>,
    /// The capsule is never consumed, so its own destructor releases the array, under the GIL.
    _capsule: Py<PyAny>,
}

impl ImportedBytes {
    /// Imports `array`, which must be a flat, contiguous array of bytes on the host.
    ///
    /// A read-only array fails too, since its `__dlpack__` raises.
    pub(crate) fn of(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let capsule = array.call_method0("__dlpack__")?;
        // SAFETY: the GIL is held. For anything but a capsule of this name, it returns null and sets an exception.
        let pointer = unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), UNCONSUMED_NAME.as_ptr()) };
        // SAFETY: such a capsule points to a `DLManagedTensor`, which begins with its `DLTensor`.
        let tensor = unsafe { pointer.cast::<DlTensor>().as_ref() }.ok_or_else(|| PyErr::fetch(array.py()))?;
        let unsuitable =
            || PyValueError::new_err("a destination must be a flat, contiguous array of bytes on the host");
        if !matches!(tensor.device_type, CPU | PINNED_CPU) || tensor.ndim != 1 || tensor.bits != 8 || tensor.lanes != 1
        {
            return Err(unsuitable());
        }
        // SAFETY: the shape has one element for each dimension, and so do the strides unless they are null.
        let (len, stride) = unsafe { (*tensor.shape, tensor.strides.as_ref().copied().unwrap_or(1)) };
        if len > 1 && stride != 1 {
            return Err(unsuitable());
        }
        let start = tensor.data.expose_provenance() + tensor.byte_offset as usize;
        Ok(Self { addresses: start..start + len as usize, _capsule: capsule.unbind() })
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }
}
