//! Loads model weights from disks, object stores and the Hugging Face Hub at the hardware's limit.
//!
//! ```no_run
//! use weightlift::{Checkpoint, LoadOptions, OpenOptions};
//!
//! let checkpoint = Checkpoint::open("s3://models/llama", &OpenOptions::default())?;
//! for tensor in checkpoint.stream(&LoadOptions::default())? {
//!     let tensor = tensor?;
//!     println!("{} has {} bytes", tensor.info().name(), tensor.bytes().len());
//! }
//! # Ok::<(), weightlift::Error>(())
//! ```
//!
//! Each call that loads to the host has an `_async` twin for any executor. Dropping its future stops the work.
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod cache;
mod check;
mod checkpoint;
mod convert;
mod cuda;
mod cut;
mod digest;
mod doctor;
mod dtype;
mod env;
mod error;
mod format;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzz;
mod layout;
mod limits;
mod load;
mod machine;
mod memory;
mod open;
mod options;
mod plan;
mod pull;
mod report;
mod resolve;
mod select;
mod session;
mod setting;
mod shard;
mod source;
mod store;
mod tensor;
mod text;
mod transfer;
mod value;
mod verify;

pub use checkpoint::Checkpoint;
pub use cuda::{CudaTensor, CudaTensors};
pub use dtype::Dtype;
pub use error::{Error, ErrorCode, Result, Warning};
pub use load::{Reporter, Stream};
pub use options::{Decryption, Gds, LoadOptions, OpenOptions};
pub use report::{Bottleneck, Report};
pub use resolve::FileInfo;
pub use select::Select;
pub use shard::Shard;
pub use tensor::{Tensor, TensorInfo};
pub use value::Value;

/// Shared with the command and the Python bindings. No part of the stable interface.
#[doc(hidden)]
pub mod internal {
    pub use pollster::block_on;

    pub use crate::cache::{FileUsage, Lease, ModelUsage, Prune, Removed, Usage, compile_cache_path};
    pub use crate::check::Checked;
    pub use crate::cuda::Upload;
    pub use crate::cut::Piece;
    pub use crate::doctor::{Finding, diagnose};
    pub use crate::env::{expand_home, refuse_url, user_cache};
    pub use crate::format::Format;
    pub use crate::load::StreamInto;
    pub use crate::memory::prefer_huge_pages;
    pub use crate::pull::{ModelFolder, PullOptions, PullOutcome, Pulled};
    pub use crate::setting::{duration, parse_duration, parse_size, parse_switch};
    pub use crate::source::{is_on_hub, without_secrets};
    pub use crate::text::{Size, count, printable, some_of};
    pub use crate::{digest::short_digest, machine::memory, text::decode_text};
}

/// Settings for a property test that tries the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
