//! The options that callers set, and the validated settings made from them and from the environment.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::io::IsTerminal;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::base::error::{Error, Result};
use crate::base::setting::{parse_duration, parse_size, parse_switch};
use crate::base::text::shown;
use crate::base::{env, machine};
use crate::format::dtype::Dtype;
use crate::request::report::Reporter;
use crate::request::select::{Select, SliceRequest};
use crate::request::shard::Shard;
use crate::store::manifest::Manifest;
use crate::store::source::HubCache;

/// Which files to open, and how to reach them.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// A branch, tag or commit of a Hub repository or of its cache folder.
    pub revision: Option<String>,
    /// The folder inside the source that holds the weights.
    pub subfolder: Option<String>,
    /// The path of one file or index inside the subfolder.
    #[doc(hidden)]
    pub file: Option<String>,
    /// A variant such as `fp16`, or a GGUF quant such as `Q4_K_M`.
    pub variant: Option<String>,
    /// One of `safetensors`, `mistral`, `pytorch`, `tensorizer` and `gguf`.
    pub format: Option<String>,
    /// Also load the safetensors files that lie beside the chosen set, such as `mtp.safetensors`.
    pub extras: bool,
    /// This process's rank, which picks its files from a checkpoint saved for each rank, and is each load's default.
    pub shard: Option<Shard>,
    /// How long a request may go without progress, retries included. The default is 30 s, and with that the
    /// Hub's rate limit is waited out.
    pub timeout: Option<Duration>,
    /// The most reads at once, for the headers and for each load that sets none. The default adapts to the source.
    pub concurrency: Option<usize>,
    /// A folder in which remote files are kept, so that the loads on this machine share one fetch. The default is none.
    pub cache_dir: Option<PathBuf>,
    /// The most bytes that the cache may hold. The default is half of the room on its disk.
    pub cache_limit: Option<u64>,
    /// A bucket prefix or a folder through which machines share one fetch of remote files. The default is none.
    pub shared_cache: Option<String>,
    /// Endpoints and credentials, by the names in docs/sources.md.
    pub storage_options: BTreeMap<String, String>,
    /// Whether a pipeline is opened with all its components. Their tensors may share names, so it is only for work on
    /// whole files.
    #[doc(hidden)]
    pub components: bool,
    /// Whether a remote source is opened from the caches alone, with no request.
    #[doc(hidden)]
    pub local_files_only: bool,
    /// Where to look for the files that `huggingface_hub` has downloaded.
    #[doc(hidden)]
    pub hub_cache: HubCache,
    /// Whether to record a manifest, or to open one.
    #[doc(hidden)]
    pub manifest: ManifestUse,
    /// A bound on `timeout` while the source is opened, for a caller that has something to fall back on.
    #[doc(hidden)]
    pub max_timeout: Option<Duration>,
}

/// What opening a remote source does with manifests. No part of the stable interface.
#[derive(Clone, Default)]
pub enum ManifestUse {
    /// With a cache, one is recorded. That of a Hub model is stored there, for offline mode.
    #[default]
    Automatic,
    /// With a cache, one is recorded, and the caller decides whether to store it.
    Manual,
    /// The version in this one is opened, if it is of the same source.
    Replay {
        /// The manifest.
        manifest: Arc<Manifest>,
        /// Whether to fail, rather than to ask the store for what the cache lacks.
        offline: bool,
    },
}

impl fmt::Debug for OpenOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpenOptions")
            .field("revision", &self.revision)
            .field("subfolder", &self.subfolder)
            .field("variant", &self.variant)
            .field("format", &self.format)
            .field("storage_options", &self.storage_options.keys())
            .finish_non_exhaustive()
    }
}

/// Which tensors to read, and how.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The tensors to read. The default is all.
    pub select: Option<Select>,
    /// Which part of each tensor to read.
    pub shard: Option<Shard>,
    /// F32, F16 or BF16, to which floats of 16 bits or more are converted. The default is to convert none.
    pub dtype: Option<Dtype>,
    /// Exact slices to read, which override `select` and `shard`.
    #[doc(hidden)]
    pub slices: Option<Vec<SliceRequest>>,
    /// The most reads at once. The default adapts to the source.
    pub concurrency: Option<usize>,
    /// The most bytes read ahead of the caller. The default is 1 GiB, or a quarter of free memory if that is less.
    pub memory_limit: Option<u64>,
    /// Whether to draw a progress bar on standard error. The default is to draw one on a terminal.
    pub progress: Option<bool>,
    /// Whether to verify hashes. By default, each file that is read whole is compared with the hash that its source
    /// provides, unless that version has matched before. `true` checks every file and tensor that the load touches
    /// against every known hash, and `false` checks nothing.
    pub verify: Option<bool>,
    /// The files to verify as if read whole, because several loads or ranks together read all of each.
    #[doc(hidden)]
    pub whole_files: Option<Vec<String>>,
    /// The key or passphrase of an encrypted tensorizer file.
    pub decryption: Option<Decryption>,
    /// Whether a load to a GPU uses GPUDirect Storage.
    pub gds: Option<Gds>,
    /// Whether other processes read the same local files at the same time. They are then read through the page cache.
    #[doc(hidden)]
    pub shared: bool,
    /// The limit to use when neither `memory_limit` nor its environment variable is set.
    #[doc(hidden)]
    pub default_memory_limit: Option<u64>,
    /// A bound on the checkpoint's `timeout` for this load.
    #[doc(hidden)]
    pub max_timeout: Option<Duration>,
    /// Where the load's figures and warnings go, so that they stay apart from those of other loads.
    pub reporter: Option<Reporter>,
}

/// Which hashes a load checks, as chosen by the option `verify`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verify {
    Nothing,
    /// The files and the tensors that are read whole, unless this version has matched its hash before.
    Whole,
    /// Every file that is touched, and the hashes of single tensors too.
    Everything,
}

/// The secret of an encrypted file.
#[derive(Clone)]
#[non_exhaustive]
pub enum Decryption {
    /// The key itself.
    Key(Vec<u8>),
    /// The passphrase that the key was derived from.
    Passphrase(Vec<u8>),
}

impl fmt::Debug for Decryption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if matches!(self, Self::Key(_)) { "Key(..)" } else { "Passphrase(..)" })
    }
}

/// Whether local files go to a GPU by GPUDirect Storage.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gds {
    /// Where it is really available and the file is not in the page cache. If it fails, the load uses ordinary reads.
    #[default]
    Auto,
    /// Always. The load fails if it is not available.
    On,
    /// Never.
    Off,
}

impl Gds {
    #[doc(hidden)]
    pub fn parse(setting: &str, text: &str) -> Result<Self> {
        match parse_switch(setting, text) {
            _ if text.trim().eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            Ok(on) => Ok(if on { Self::On } else { Self::Off }),
            Err(error) => Err(error.with_hint("write auto, on or off")),
        }
    }
}

/// The validated settings of `fetch::transfer`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TransferSettings {
    pub(crate) timeout: Duration,
    /// Whether the wait for a rate limit to be renewed may outlast `timeout`, which it may if nobody chose that.
    pub(crate) waits_out_rate_limits: bool,
    pub(crate) concurrency: Option<usize>,
    pub(crate) cores: usize,
}

impl TransferSettings {
    pub(crate) fn with_max_timeout(self, max_timeout: Option<Duration>) -> Self {
        match max_timeout.filter(|max| *max < self.timeout) {
            Some(timeout) => Self { timeout, waits_out_rate_limits: false, ..self },
            None => self,
        }
    }
}

/// The validated location and size limit of the cache.
#[derive(Debug, Clone)]
pub(crate) struct CacheSettings {
    pub(crate) dir: PathBuf,
    /// The most bytes that the cache may hold. The default is half of the room on its disk.
    pub(crate) limit: Option<u64>,
}

impl OpenOptions {
    /// Resolves the timeout and the concurrency from the options, then the environment, then the defaults.
    pub(crate) fn tuning(&self) -> Result<TransferSettings> {
        let timeout = given_or_env(self.timeout, || env::WEIGHTLIFT_TIMEOUT.parse(parse_duration))?;
        if timeout == Some(Duration::ZERO) {
            return Err(Error::invalid("timeout is zero", "give a number of seconds above zero"));
        }
        Ok(TransferSettings {
            timeout: timeout.unwrap_or(Duration::from_secs(30)).min(crate::base::setting::YEAR),
            waits_out_rate_limits: timeout.is_none(),
            concurrency: resolve_concurrency(self.concurrency)?,
            cores: machine::cores(),
        })
    }

    /// Resolves `shared_cache` from the option, then the environment. An empty option turns the variable's off.
    pub(crate) fn shared_cache(&self) -> Option<String> {
        self.shared_cache.clone().or_else(|| env::WEIGHTLIFT_SHARED_CACHE.text()).filter(|text| !text.trim().is_empty())
    }

    /// Resolves the cache's settings from the options, then the environment. `None` means that no cache is used.
    pub(crate) fn cache(&self) -> Result<Option<CacheSettings>> {
        // An empty path turns off a cache that the environment sets.
        let dir = self.cache_dir.clone().map(env::expand_home).or_else(|| env::WEIGHTLIFT_CACHE_DIR.folder());
        let Some(dir) = dir.filter(|dir| !dir.as_os_str().is_empty()) else { return Ok(None) };
        env::refuse_url("cache_dir", &dir)?;
        let limit = given_or_env(self.cache_limit, || env::WEIGHTLIFT_CACHE_LIMIT.parse(parse_size))?;
        Ok(Some(CacheSettings { dir: std::path::absolute(&dir).unwrap_or(dir), limit }))
    }
}

/// The validated form of [`LoadOptions`], with the environment and the defaults applied.
pub(crate) struct LoadSettings {
    pub(crate) tuning: TransferSettings,
    pub(crate) memory_limit: u64,
    pub(crate) free_memory: Option<machine::FreeMemory>,
    pub(crate) progress: bool,
    pub(crate) verify: Verify,
    pub(crate) gds: Gds,
    pub(crate) shared: bool,
    pub(crate) decryption: Option<Decryption>,
}

impl LoadOptions {
    /// A copy of these options that reads one slice of one tensor, given a range for each leading dimension.
    pub(crate) fn for_slice(&self, name: &str, ranges: &[Range<u64>]) -> Result<Self> {
        if let Some(range) = ranges.iter().find(|range| range.end < range.start) {
            return Err(Error::invalid(format!("the range {range:?} ends before it starts"), "swap its ends"));
        }
        let axes = ranges.iter().map(|range| (range.start, range.end - range.start, 1)).collect();
        Ok(Self { slices: Some(vec![SliceRequest { name: name.into(), axes, dtype: None }]), ..self.clone() })
    }

    /// A copy of these options that selects exactly the named tensors.
    pub(crate) fn for_names<'a>(&self, names: impl Iterator<Item = &'a str>) -> Self {
        let names: HashSet<_> = names.map(String::from).collect();
        Self { select: Some(Select::predicate(move |info| names.contains(info.name()))), ..self.clone() }
    }

    /// Resolves `verify` from the option, then the environment.
    pub(crate) fn verifies(&self) -> Result<Verify> {
        Ok(match given_or_env(self.verify, || env::WEIGHTLIFT_VERIFY.parse(parse_switch))? {
            Some(false) => Verify::Nothing,
            None => Verify::Whole,
            Some(true) => Verify::Everything,
        })
    }

    /// Validates the options and fills in what is unset. `opened_with` is the checkpoint's tuning, which the load
    /// inherits unless it sets its own concurrency.
    pub(crate) fn settings(&self, opened_with: TransferSettings) -> Result<LoadSettings> {
        let free_memory = machine::free_memory();
        let memory_limit = given_or_env(self.memory_limit, || env::WEIGHTLIFT_MEMORY_LIMIT.parse(parse_size))?;
        let memory_limit = memory_limit.or(self.default_memory_limit);
        if memory_limit == Some(0) {
            return Err(Error::invalid("memory_limit is zero", "give a size above zero, or none for the default"));
        }
        let progress = given_or_env(self.progress, || env::WEIGHTLIFT_PROGRESS.parse(parse_switch))?;
        Ok(LoadSettings {
            tuning: TransferSettings {
                concurrency: resolve_concurrency(self.concurrency.or(opened_with.concurrency))?,
                ..opened_with.with_max_timeout(self.max_timeout)
            },
            memory_limit: memory_limit.unwrap_or(free_memory.map_or(u64::MAX, |free| free.bytes / 4).clamp(1, 1 << 30)),
            free_memory,
            progress: progress.unwrap_or_else(|| std::io::stderr().is_terminal()),
            verify: self.verifies()?,
            gds: given_or_env(self.gds, || env::WEIGHTLIFT_GDS.parse(Gds::parse))?.unwrap_or_default(),
            shared: self.shared,
            decryption: self
                .decryption
                .clone()
                .or_else(|| env::WEIGHTLIFT_PASSPHRASE.bytes().map(Decryption::Passphrase)),
        })
    }
}

/// Returns `given` if it is set, and only otherwise reads and parses the environment variable.
fn given_or_env<T>(given: Option<T>, variable: impl FnOnce() -> Result<Option<T>>) -> Result<Option<T>> {
    if given.is_some() { Ok(given) } else { variable() }
}

/// The concurrency from the option or else the environment, checked to be from 1 to 1024.
fn resolve_concurrency(given: Option<usize>) -> Result<Option<usize>> {
    let parse = |setting: &str, text: &str| {
        text.parse().ok().filter(|n| (1..=1024).contains(n)).ok_or_else(|| {
            Error::invalid(format!("{setting} is `{}`", shown(text)), "give a whole number from 1 to 1024")
        })
    };
    match given {
        Some(number) => parse("concurrency", &number.to_string()).map(Some),
        None => env::WEIGHTLIFT_CONCURRENCY.parse(parse),
    }
}
