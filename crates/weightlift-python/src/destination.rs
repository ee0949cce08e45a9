//! Checks the ranges of the caller's own memory that a load is to write to.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::dlpack::ImportedBytes;

/// `_requests.Destination`: a range of bytes in an array.
#[derive(FromPyObject)]
pub(crate) struct Destination<'py> {
    array: Bound<'py, PyAny>,
    offset: usize,
    nbytes: usize,
}

/// A destination that lies within its array and overlaps no other destination of the same load. It keeps the array
/// alive.
pub(crate) struct CheckedDestination {
    addresses: Range<usize>,
    _array: Arc<ImportedBytes>,
}

impl AsMut<[u8]> for CheckedDestination {
    fn as_mut(&mut self) -> &mut [u8] {
        if self.addresses.is_empty() {
            return &mut [];
        }
        let start = std::ptr::with_exposed_provenance_mut(self.addresses.start);
        // SAFETY: `check` has made sure that these bytes are writable, stay allocated, and belong to this value alone.
        unsafe { std::slice::from_raw_parts_mut(start, self.addresses.len()) }
    }
}

/// Checks that each destination lies within its array, and that no two overlap.
///
/// Each comes with a key, which is returned with it: the name or the position of the tensor that is to fill it.
pub(crate) fn check<K>(destinations: Vec<(K, Destination<'_>)>) -> PyResult<Vec<(K, CheckedDestination)>> {
    // Thousands of experts may share one array, which is imported once.
    let mut arrays = HashMap::new();
    let mut checked = Vec::with_capacity(destinations.len());
    let ranges = destinations.iter().map(|(_, Destination { array, offset, nbytes })| {
        let array = match arrays.entry(array.as_ptr()) {
            Entry::Occupied(known) => Arc::clone(known.get()),
            Entry::Vacant(new) => Arc::clone(new.insert(Arc::new(ImportedBytes::of(array)?))),
        };
        let whole = array.addresses();
        if offset.checked_add(*nbytes).is_none_or(|end| end > whole.len()) {
            return Err(PyValueError::new_err("a destination reaches past the end of its array"));
        }
        Ok(CheckedDestination { addresses: whole.start + offset..whole.start + offset + nbytes, _array: array })
    });
    for range in ranges {
        checked.push(range?);
    }
    let mut written: Vec<_> = checked.iter().map(|each| &each.addresses).filter(|range| !range.is_empty()).collect();
    written.sort_unstable_by_key(|range| range.start);
    if written.windows(2).any(|pair| pair[0].end > pair[1].start) {
        return Err(PyValueError::new_err("two destinations overlap"));
    }
    Ok(destinations.into_iter().map(|(key, _)| key).zip(checked).collect())
}
