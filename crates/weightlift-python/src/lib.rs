//! The native half of the `weightlift` Python package. Internal: python/weightlift is the interface.
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod buffer;
mod cache_folder;
mod checkpoint;
mod destination;
mod dlpack;
mod error;
mod logging;
mod readable;
mod report;
mod request;
mod save;
mod shared_cache;
mod source;
mod stream;
mod stream_into;
mod upload;
mod wait;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    use crate::error::OrRaise;
    #[pymodule_export]
    use crate::{
        buffer::ArrayOwner, buffer::Buffer, cache_folder::CacheFolder, checkpoint::Checkpoint, checkpoint::open,
        report::Reporter, save::save, save::shard_size, shared_cache::SharedCache, source::is_on_hub, source::names,
        source::pull_small_files, source::store_of, source::without_secrets, stream::Stream, stream_into::StreamInto,
        upload::Upload,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The start and the end of a rank's indices along a dimension of this size.
    #[pyfunction]
    fn share(py: Python<'_>, size: u64, rank: u32, world_size: u32) -> PyResult<(u64, u64)> {
        let indices = weightlift::Shard::new(rank, world_size).or_raise(py)?.share(size);
        Ok((indices.start, indices.end))
    }

    /// Asks for huge pages for memory that is about to be filled. Each range is an address and a length.
    #[pyfunction]
    fn prefer_huge_pages(ranges: Vec<(usize, usize)>) {
        let ranges = ranges.into_iter().map(|(address, len)| address..address.saturating_add(len));
        weightlift::internal::prefer_huge_pages(ranges.collect());
    }

    /// Runs the `weightlift` command, and returns its exit status.
    #[pyfunction]
    fn main(py: Python<'_>, args: Vec<OsString>) -> u8 {
        py.detach(|| weightlift_cli::run(args))
    }
}
