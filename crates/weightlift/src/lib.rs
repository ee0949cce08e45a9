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

// docs/architecture.md gives the order of these layers. Each uses only those below it.
mod api;
mod base;
mod discover;
mod fetch;
mod format;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzz;
mod load;
mod publish;
mod request;
mod store;

pub use api::checkpoint::Checkpoint;
pub use api::save::{SaveOptions, TensorData, save, save_async};
pub use base::error::{Error, ErrorCode, Result, Warning};
pub use discover::resolve::FileInfo;
pub use format::dtype::Dtype;
pub use format::value::Value;
pub use load::cuda::{CudaTensor, CudaTensors};
pub use load::pipeline::Stream;
pub use publish::{PublishOptions, Published, PublishedFile};
pub use request::options::{Decryption, Gds, LoadOptions, OpenOptions};
pub use request::report::{Bottleneck, Report, Reporter};
pub use request::select::Select;
pub use request::shard::Shard;
pub use request::tensor::{Tensor, TensorInfo};

/// Shared with the command and the Python bindings. No part of the stable interface.
#[doc(hidden)]
pub mod internal {
    pub use pollster::block_on;

    pub use crate::api::convert::Conversion;
    pub use crate::api::doctor::{Finding, diagnose};
    pub use crate::api::files::SourceFiles;
    pub use crate::api::files::check::CheckedFile;
    pub use crate::api::files::pull::{ModelFolder, PullOutcome, PulledFile};
    pub use crate::api::save::{MAX_SHARD_SIZE, PieceRequest, Staging, WeightsFile, save_files};
    pub use crate::api::shared_cache::SharedCache;
    pub use crate::base::digest::short_digest;
    pub use crate::base::env::{expand_home, is_standard_variable, refuse_url, user_cache};
    pub use crate::base::machine::memory;
    pub use crate::base::memory::prefer_huge_pages;
    pub use crate::base::setting::{duration, parse_duration, parse_size, parse_switch};
    pub use crate::base::text::{Size, abridged_list, count, decode_text, printable};
    pub use crate::discover::resolve::parse_config;
    pub use crate::fetch::cache::{
        FileUsage, KnownVersions, Lease, ModelUsage, Prune, Removed, Usage, compile_cache_path,
    };
    pub use crate::fetch::transfer::shared::SharedUsage;
    pub use crate::format::{Format, has_gguf_suffix, has_weights_suffix};
    pub use crate::load::cuda::Upload;
    pub use crate::load::pipeline::StreamInto;
    pub use crate::request::handover::Handover;
    pub use crate::request::options::ManifestUse;
    pub use crate::request::select::SliceRequest;
    pub use crate::store::manifest::Manifest;
    pub use crate::store::net::Client as HttpClient;
    pub use crate::store::source::{HubCache, hub_url, is_on_hub, store_of, without_secrets};
    pub use crate::store::{StorageOptionKind, storage_option};
}

/// Settings for a property test that tries the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
