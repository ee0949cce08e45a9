//! Turns the requests of `_requests.py`, whose types the package has checked, into the library's options.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use pyo3::prelude::*;
use weightlift::internal::{HubCache, SliceRequest, parse_duration, parse_size};
use weightlift::{Decryption, Dtype, Gds, LoadOptions, OpenOptions, Result, Select, Shard};

use crate::report::Reporter;

#[derive(FromPyObject)]
struct ShardRequest {
    rank: u32,
    world_size: u32,
    /// Each name or glob, with the dimension along which its tensors are cut.
    dims: Vec<(String, Option<i32>)>,
}

#[derive(FromPyObject)]
pub(crate) struct OpenRequest {
    file: Option<String>,
    revision: Option<String>,
    subfolder: Option<String>,
    variant: Option<String>,
    format: Option<String>,
    extras: bool,
    shard: Option<ShardRequest>,
    timeout: Option<String>,
    concurrency: Option<usize>,
    cache_dir: Option<PathBuf>,
    cache_limit: Option<String>,
    shared_cache: Option<String>,
    storage_options: BTreeMap<String, String>,
    components: bool,
    local_files_only: bool,
    hub_cache: Option<PathBuf>,
    ignores_hub_cache: bool,
}

impl OpenRequest {
    /// Validates the values, and converts them to the library's options.
    pub(crate) fn check(self) -> Result<OpenOptions> {
        let mut options = OpenOptions::default();
        options.file = self.file;
        options.revision = self.revision;
        options.subfolder = self.subfolder;
        options.variant = self.variant;
        options.format = self.format;
        options.extras = self.extras;
        // Here the rank only chooses the files. How tensors are cut is set by each read request.
        options.shard = self.shard.map(|shard| Shard::new(shard.rank, shard.world_size)).transpose()?;
        options.timeout = self.timeout.map(|text| parse_duration("timeout", &text)).transpose()?;
        options.concurrency = self.concurrency;
        options.cache_dir = self.cache_dir;
        options.shared_cache = self.shared_cache;
        options.cache_limit = self.cache_limit.map(|text| parse_size("cache_limit", &text)).transpose()?;
        options.storage_options = self.storage_options;
        options.components = self.components;
        options.local_files_only = self.local_files_only;
        options.hub_cache = match self.hub_cache {
            _ if self.ignores_hub_cache => HubCache::Ignored,
            Some(folder) => HubCache::Preferred(folder),
            None => HubCache::Usual,
        };
        Ok(options)
    }
}

#[derive(FromPyObject)]
struct SliceFields {
    name: String,
    /// The first index, the count and the step along each leading dimension.
    axes: Vec<(u64, u64, u64)>,
    dtype: Option<String>,
}

#[derive(FromPyObject)]
pub(crate) struct ReadRequest {
    patterns: Option<Vec<String>>,
    names: Option<Vec<String>>,
    slices: Option<Vec<SliceFields>>,
    shard: Option<ShardRequest>,
    dtype: Option<String>,
    concurrency: Option<usize>,
    memory_limit: Option<String>,
    default_memory_limit: Option<u64>,
    progress: Option<bool>,
    verify: Option<bool>,
    whole_files: Option<Vec<String>>,
    gds: Option<String>,
    shared: bool,
    decryption_key: Option<Vec<u8>>,
    passphrase: Option<Vec<u8>>,
    reporter: Option<Py<Reporter>>,
}

impl ReadRequest {
    /// Validates the values, and converts them to the library's options.
    pub(crate) fn check(self) -> Result<LoadOptions> {
        let select_names = |names: Vec<String>| {
            let names: HashSet<_> = names.into_iter().collect();
            Select::predicate(move |tensor| names.contains(tensor.name()))
        };
        let dtype = |name: Option<String>| Dtype::from_name(&name?);
        let slice = |slice: SliceFields| SliceRequest { name: slice.name, axes: slice.axes, dtype: dtype(slice.dtype) };

        let mut options = LoadOptions::default();
        options.select = self.patterns.map(Select::patterns).or(self.names.map(select_names));
        options.slices = self.slices.map(|slices| slices.into_iter().map(slice).collect());
        if let Some(ShardRequest { rank, world_size, dims }) = self.shard {
            let shard = Shard::new(rank, world_size)?;
            options.shard = Some(dims.into_iter().fold(shard, |shard, (pattern, dim)| shard.split(pattern, dim)));
        }
        options.dtype = dtype(self.dtype);
        options.concurrency = self.concurrency;
        options.memory_limit = self.memory_limit.map(|text| parse_size("memory_limit", &text)).transpose()?;
        options.default_memory_limit = self.default_memory_limit;
        options.progress = self.progress;
        options.verify = self.verify;
        options.whole_files = self.whole_files;
        options.gds = self.gds.map(|text| Gds::parse("gds", &text)).transpose()?;
        options.shared = self.shared;
        options.decryption = self.decryption_key.map(Decryption::Key).or(self.passphrase.map(Decryption::Passphrase));
        options.reporter = self.reporter.map(|reporter| reporter.get().0.clone());
        Ok(options)
    }
}
