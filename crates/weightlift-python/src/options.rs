//! The options, as the package passes them once it has checked their types.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use weightlift::internal::{Piece, parse_seconds, parse_size};
use weightlift::{Decryption, Dtype, Gds, LoadOptions, OpenOptions, Result, Select, Shard};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Open {
    file: Option<String>,
    revision: Option<String>,
    subfolder: Option<String>,
    variant: Option<String>,
    format: Option<String>,
    extras: bool,
    shard: Option<(u32, u32)>,
    timeout: Option<String>,
    concurrency: Option<usize>,
    cache_dir: Option<PathBuf>,
    cache_limit: Option<String>,
    storage_options: BTreeMap<String, String>,
}

impl Open {
    pub(crate) fn check(self) -> Result<OpenOptions> {
        let mut options = OpenOptions::default();
        options.file = self.file;
        options.revision = self.revision;
        options.subfolder = self.subfolder;
        options.variant = self.variant;
        options.format = self.format;
        options.extras = self.extras;
        options.shard = self.shard.map(|(rank, world_size)| Shard::new(rank, world_size)).transpose()?;
        options.timeout = self.timeout.map(|text| parse_seconds("timeout", &text)).transpose()?;
        options.concurrency = self.concurrency;
        options.cache_dir = self.cache_dir;
        options.cache_limit = self.cache_limit.map(|text| parse_size("cache_limit", &text)).transpose()?;
        options.storage_options = self.storage_options;
        Ok(options)
    }
}

type GivenPiece = (String, Vec<(u64, u64, u64)>, Option<String>);
type Dims = Vec<(String, Option<i32>)>;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Load {
    patterns: Option<Vec<String>>,
    /// The names that the caller's predicate chose, none of which is a glob.
    names: Option<Vec<String>>,
    pieces: Option<Vec<GivenPiece>>,
    shard: Option<(u32, u32, Dims)>,
    dtype: Option<String>,
    concurrency: Option<usize>,
    memory_limit: Option<String>,
    progress: Option<bool>,
    verify: Option<bool>,
    whole_files: Option<Vec<String>>,
    gds: Option<String>,
    shared: bool,
    decryption_key: Option<Vec<u8>>,
    passphrase: Option<Vec<u8>>,
}

impl Load {
    pub(crate) fn check(self) -> Result<LoadOptions> {
        let exactly = |names: Vec<String>| {
            let names: std::collections::HashSet<_> = names.into_iter().collect();
            Select::predicate(move |tensor| names.contains(tensor.name()))
        };
        let mut options = LoadOptions::default();
        options.select = self.patterns.map(Select::patterns).or(self.names.map(exactly));
        let dtype = |name: Option<String>| Dtype::from_name(&name?);
        let piece = |(name, axes, converted)| Piece { name, axes, dtype: dtype(converted) };
        options.pieces = self.pieces.map(|pieces| pieces.into_iter().map(piece).collect());
        if let Some((rank, world_size, dims)) = self.shard {
            let shard = Shard::new(rank, world_size)?;
            options.shard = Some(dims.into_iter().fold(shard, |shard, (pattern, dim)| shard.split(pattern, dim)));
        }
        options.dtype = dtype(self.dtype);
        options.concurrency = self.concurrency;
        options.memory_limit = self.memory_limit.map(|text| parse_size("memory_limit", &text)).transpose()?;
        options.progress = self.progress;
        options.verify = self.verify;
        options.whole_files = self.whole_files;
        options.gds = self.gds.map(|text| Gds::parse("gds", &text)).transpose()?;
        options.shared = self.shared;
        options.decryption = self.decryption_key.map(Decryption::Key).or(self.passphrase.map(Decryption::Passphrase));
        Ok(options)
    }
}
