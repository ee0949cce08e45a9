//! The native half of the `weightlift` Python package. Internal: python/weightlift is the interface.
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod buffer;
mod checkpoint;
mod dlpack;
mod error;
mod into;
mod options;
mod stream;
mod stream_into;
mod upload;
mod wait;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        buffer::Buffer, checkpoint::Checkpoint, checkpoint::names, checkpoint::open, stream::Stream,
        stream_into::StreamInto, upload::Upload,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Each range is an address and a length.
    #[pyfunction]
    fn prefer_huge_pages(ranges: Vec<(usize, usize)>) {
        let ranges = ranges.into_iter().map(|(address, len)| address..address.saturating_add(len));
        weightlift::internal::prefer_huge_pages(ranges.collect());
    }

    #[pyfunction]
    fn main(py: Python<'_>, args: Vec<OsString>) -> u8 {
        py.detach(|| weightlift_cli::run(args))
    }
}
