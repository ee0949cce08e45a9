//! The flags, and the library's options that they stand for.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use weightlift::internal::{Conversion, parse_duration, parse_size};
use weightlift::{
    Checkpoint, Decryption, Dtype, Error, ErrorCode, Gds, LoadOptions, OpenOptions, PublishOptions, Result, Select,
    Shard,
};

/// Loads model weights from disks, object stores and the Hugging Face Hub.
#[derive(Parser)]
#[command(name = "weightlift", bin_name = "weightlift", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Print the result, or the error, as JSON
    #[arg(long, global = true, display_order = 900)]
    pub(crate) json: bool,
    /// Print each step, retry and hedged request on standard error
    #[arg(long, short = 'v', global = true, display_order = 900)]
    pub(crate) verbose: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Stream a model through memory, and report its size, the time taken and where that went
    Load(LoadArgs),
    /// Show the files chosen and skipped, with reasons, and the tensors; reads only headers
    Inspect(SourceArgs),
    /// Read everything, and compare it with every hash that the source offers
    Check(CheckArgs),
    /// Copy the weights, config, tokenizer and chat template into a folder; run it again to resume
    Pull(PullArgs),
    /// Copy what `pull` would to a bucket or a folder, with no local disk; run it again to resume
    ///
    /// With `--format safetensors`, a PyTorch or tensorizer checkpoint is converted on the way.
    Push(PushArgs),
    /// Look after the node cache, or a shared one
    #[command(subcommand)]
    Cache(CacheCommand),
    /// Show what this machine, and a source, offer a load, and what to change
    Doctor(DoctorArgs),
    /// Serve models behind the OpenAI API, starting their engines on demand
    Serve(crate::serve::ServeArgs),
    #[command(flatten)]
    Operate(crate::operate::OperateCommand),
    /// Serve the LLMs, embedding models and rerankers of an OpenVINO Model Server set-up, with its flags and routes
    Ovms(Box<weightlift_serve::OvmsFlags>),
    /// Run as RunPod's vLLM worker, set up by that worker's variables
    Runpod(crate::runpod::RunpodArgs),
    /// Print a script that completes these commands and flags in a shell
    Completions {
        /// The shell that is to read it
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
pub(crate) enum CacheCommand {
    /// Show the cached models, the most recently used first
    List(ListArgs),
    /// Remove one model, or the least recently used files until the cache is within its limit
    Prune(PruneArgs),
    /// Fetch a model's weights into the cache ahead of a load
    Fill(Box<FillArgs>),
}

#[derive(Args)]
pub(crate) struct ListArgs {
    #[command(flatten)]
    pub(crate) cache: CacheArgs,
    /// Show this shared cache, and not the node cache
    #[arg(long, value_name = "PLACE", conflicts_with = "cache_dir")]
    pub(crate) shared_cache: Option<String>,
    /// Show a row for each file instead
    #[arg(long)]
    pub(crate) files: bool,
}

#[derive(Args)]
pub(crate) struct PruneArgs {
    /// The model to remove, as it was loaded or as `cache list` shows it
    pub(crate) source: Option<OsString>,
    #[command(flatten)]
    pub(crate) cache: CacheArgs,
    /// Prune this shared cache, and not the node cache
    #[arg(long, value_name = "PLACE", conflicts_with = "cache_dir")]
    pub(crate) shared_cache: Option<String>,
    /// Remove everything that is not in use
    #[arg(long, conflicts_with = "source")]
    pub(crate) all: bool,
}

#[derive(Args)]
pub(crate) struct SourceArgs {
    /// A path, a URL such as s3://bucket/prefix, oci://registry/name:tag or hf://org/name[@revision][/path], or a Hub
    /// id
    source: OsString,
    #[command(flatten)]
    open: OpenArgs,
}

#[derive(Args)]
pub(crate) struct OpenArgs {
    /// A branch, tag or commit on the Hub
    #[arg(long)]
    revision: Option<String>,
    /// The folder inside the source that holds the weights
    #[arg(long)]
    subfolder: Option<String>,
    /// A variant such as fp16, or a GGUF quant such as Q4_K_M
    #[arg(long)]
    variant: Option<String>,
    /// safetensors, mistral, pytorch, tensorizer or gguf
    #[arg(long)]
    format: Option<String>,
    /// Include the safetensors files that lie beside the chosen set
    #[arg(long)]
    extras: bool,
    /// This process's place in a job, such as 0/4, which picks its files from a checkpoint saved for each rank
    #[arg(long, value_name = "RANK/SIZE")]
    shard: Option<String>,
    /// The most reads at once [default: adapts to the source]
    #[arg(long, value_name = "N")]
    concurrency: Option<usize>,
    /// How long a request may go without progress, retries included [default: 30]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<String>,
    /// A setting of the store, such as anonymous=true; may be repeated
    #[arg(long, short = 'o', value_name = "NAME=VALUE")]
    storage_option: Vec<String>,
    #[command(flatten)]
    cache: CacheArgs,
    /// A bucket prefix or a shared folder, through which several machines share one fetch
    #[arg(long, value_name = "PLACE")]
    shared_cache: Option<String>,
}

#[derive(Args)]
pub(crate) struct CacheArgs {
    /// Keep remote files in this folder, so that the loads on this machine share one fetch
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<OsString>,
    /// The most that the cache may hold, such as 200GiB [default: half of the room on its disk]
    #[arg(long, value_name = "SIZE")]
    cache_limit: Option<String>,
}

#[derive(Args)]
pub(crate) struct ReadArgs {
    /// The most to read ahead, such as 512MiB [default: 1GiB, or a quarter of free memory]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<String>,
    /// Show no progress bar
    #[arg(long)]
    no_progress: bool,
}

#[derive(Args)]
pub(crate) struct VerifyArgs {
    /// Compare all that is read with every hash on offer [default: each file that is read whole, once]
    #[arg(long)]
    verify: bool,
    /// Compare nothing with a hash, and accept a file with holes
    #[arg(long, conflicts_with = "verify")]
    no_verify: bool,
}

#[derive(Args)]
pub(crate) struct SecretArgs {
    /// A file with the 32 bytes that open an encrypted tensorizer file; a passphrase goes in WEIGHTLIFT_PASSPHRASE
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct LoadArgs {
    #[command(flatten)]
    pub(crate) source: SourceArgs,
    /// Read only the tensors that match this name or glob; may be repeated
    #[arg(long, value_name = "GLOB")]
    select: Vec<String>,
    #[command(flatten)]
    verify: VerifyArgs,
    /// Where the tensors go: cpu, or a GPU such as cuda:0
    #[arg(long, default_value = "cpu")]
    device: String,
    /// Whether local files reach a GPU by GPUDirect Storage: auto, on or off [default: auto]
    #[arg(long, value_name = "MODE")]
    gds: Option<String>,
    #[command(flatten)]
    secret: SecretArgs,
    #[command(flatten)]
    read: ReadArgs,
}

#[derive(Args)]
pub(crate) struct CheckArgs {
    #[command(flatten)]
    pub(crate) source: SourceArgs,
    #[command(flatten)]
    pub(crate) secret: SecretArgs,
    #[command(flatten)]
    pub(crate) read: ReadArgs,
}

#[derive(Args)]
pub(crate) struct PullArgs {
    #[command(flatten)]
    pub(crate) source: SourceArgs,
    /// The folder to fill; it is made if it is absent
    pub(crate) dir: PathBuf,
    /// Replace and remove the files in the way, even those that no pull wrote
    #[arg(long)]
    pub(crate) overwrite: bool,
    #[command(flatten)]
    pub(crate) verify: VerifyArgs,
    #[command(flatten)]
    pub(crate) read: ReadArgs,
}

#[derive(Args)]
pub(crate) struct PushArgs {
    #[command(flatten)]
    pub(crate) source: SourceArgs,
    /// A URL such as s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or oci://registry/name:tag, or a
    /// folder
    pub(crate) dest: OsString,
    /// Replace another model that is there
    #[arg(long)]
    overwrite: bool,
    /// A setting of the destination's store, as -o is one of the source's; may be repeated
    #[arg(long, short = 'O', value_name = "NAME=VALUE")]
    dest_option: Vec<String>,
    /// Convert floats to float32, float16 or bfloat16, and write safetensors
    #[arg(long)]
    dtype: Option<String>,
    /// Write safetensors, with at most this much in each file, such as 2GB [default: 1GB]
    #[arg(long, value_name = "SIZE")]
    max_shard_size: Option<String>,
    #[command(flatten)]
    verify: VerifyArgs,
    #[command(flatten)]
    read: ReadArgs,
}

#[derive(Args)]
pub(crate) struct FillArgs {
    #[command(flatten)]
    pub(crate) source: SourceArgs,
    #[command(flatten)]
    pub(crate) verify: VerifyArgs,
    #[command(flatten)]
    pub(crate) read: ReadArgs,
}

#[derive(Args)]
pub(crate) struct DoctorArgs {
    /// A model to open and read for two seconds
    pub(crate) source: Option<OsString>,
    #[command(flatten)]
    pub(crate) open: OpenArgs,
}

impl SourceArgs {
    /// Opens the source, and prints its warnings.
    pub(crate) fn open(&self) -> Result<Checkpoint> {
        self.open_with(&self.open.options()?)
    }

    /// Opens the source for work on whole files, which takes in every component of a pipeline.
    pub(crate) fn open_whole(&self) -> Result<Checkpoint> {
        let mut options = self.open.options()?;
        options.components = true;
        self.open_with(&options)
    }

    fn open_with(&self, options: &OpenOptions) -> Result<Checkpoint> {
        let checkpoint = Checkpoint::open(&self.source, options)?;
        checkpoint.warnings().iter().for_each(crate::output::warn);
        Ok(checkpoint)
    }
}

impl OpenArgs {
    pub(crate) fn options(&self) -> Result<OpenOptions> {
        let mut options = OpenOptions::default();
        options.revision = self.revision.clone();
        options.subfolder = self.subfolder.clone();
        options.variant = self.variant.clone();
        options.format = self.format.clone();
        options.extras = self.extras;
        options.shard = self.shard.as_deref().map(parse_shard).transpose()?;
        options.concurrency = self.concurrency;
        options.timeout = self.timeout.as_deref().map(|text| parse_duration("--timeout", text)).transpose()?;
        options.storage_options = parse_storage_options(&self.storage_option)?;
        options.shared_cache = self.shared_cache.clone();
        self.cache.add_to(options)
    }
}

impl PushArgs {
    /// Opens the source, and prints its warnings. Here `--format safetensors` is about the result, whatever the source.
    pub(crate) fn open(&self) -> Result<Checkpoint> {
        let mut options = self.source.open.options()?;
        options.format.take_if(|_| self.asks_for_safetensors());
        // A conversion is of one set of weights.
        options.components = self.conversion()?.is_none();
        self.source.open_with(&options)
    }

    fn asks_for_safetensors(&self) -> bool {
        self.source.open.format.as_deref() == Some("safetensors")
    }

    /// What to make of the weights, unless they are to be copied.
    pub(crate) fn conversion(&self) -> Result<Option<Conversion>> {
        let dtype = self.dtype.as_deref().map(parse_dtype).transpose()?;
        let max_shard_size =
            self.max_shard_size.as_deref().map(|text| parse_size("--max-shard-size", text)).transpose()?;
        let converts = self.asks_for_safetensors() || dtype.is_some() || max_shard_size.is_some();
        Ok(converts.then_some(Conversion { dtype, max_shard_size }))
    }

    /// How to read the source, and how to write the destination. The limits apply to both.
    pub(crate) fn options(&self) -> Result<(LoadOptions, PublishOptions)> {
        let open = self.source.open.options()?;
        let read = self.verify.add_to(self.read.options()?);
        let mut write = PublishOptions::default();
        write.overwrite = self.overwrite;
        write.storage_options = parse_storage_options(&self.dest_option)?;
        write.timeout = open.timeout;
        write.concurrency = open.concurrency;
        write.memory_limit = read.memory_limit;
        write.progress = read.progress;
        Ok((read, write))
    }
}

fn parse_storage_options(pairs: &[String]) -> Result<BTreeMap<String, String>> {
    // The text is not repeated, since it may be a secret.
    let unpaired = || Error::new(ErrorCode::InvalidArgument, "a storage option has no `=`", "write NAME=VALUE");
    let pairs = pairs.iter().map(|pair| pair.split_once('=').ok_or_else(unpaired));
    pairs.map(|pair| pair.map(|(name, value)| (name.into(), value.into()))).collect()
}

fn parse_dtype(text: &str) -> Result<Dtype> {
    match text.trim().to_ascii_lowercase().as_str() {
        "f32" | "fp32" | "float32" => Ok(Dtype::F32),
        "f16" | "fp16" | "float16" | "half" => Ok(Dtype::F16),
        "bf16" | "bfloat16" => Ok(Dtype::BF16),
        _ => {
            let message = format!("--dtype is `{text}`");
            Err(Error::new(ErrorCode::InvalidArgument, message, "write float32, float16 or bfloat16"))
        }
    }
}

fn parse_shard(text: &str) -> Result<Shard> {
    match text.split_once('/').map(|(rank, size)| (rank.trim().parse(), size.trim().parse())) {
        Some((Ok(rank), Ok(size))) => Shard::new(rank, size),
        _ => {
            Err(Error::new(ErrorCode::InvalidArgument, format!("--shard is `{text}`"), "write RANK/SIZE, such as 0/4"))
        }
    }
}

impl CacheArgs {
    pub(crate) fn add_to(&self, mut options: OpenOptions) -> Result<OpenOptions> {
        options.cache_dir = self.cache_dir.clone().map(Into::into);
        options.cache_limit = self.cache_limit.as_deref().map(|text| parse_size("--cache-limit", text)).transpose()?;
        Ok(options)
    }
}

impl ReadArgs {
    pub(crate) fn options(&self) -> Result<LoadOptions> {
        let mut options = LoadOptions::default();
        options.memory_limit =
            self.memory_limit.as_deref().map(|text| parse_size("--memory-limit", text)).transpose()?;
        options.progress = self.no_progress.then_some(false);
        Ok(options)
    }
}

impl VerifyArgs {
    pub(crate) fn add_to(&self, mut options: LoadOptions) -> LoadOptions {
        options.verify = (self.verify || self.no_verify).then_some(self.verify);
        options
    }
}

impl SecretArgs {
    pub(crate) fn add_to(&self, mut options: LoadOptions) -> Result<LoadOptions> {
        let Some(path) = &self.key_file else { return Ok(options) };
        let mut key = Vec::new();
        std::fs::File::open(path).and_then(|file| file.take(1024).read_to_end(&mut key)).map_err(|error| {
            let message = format!("cannot read the key file {}: {error}", path.display());
            Error::new(ErrorCode::InvalidArgument, message, "check its path and mode")
        })?;
        options.decryption = Some(Decryption::Key(key));
        Ok(options)
    }
}

impl LoadArgs {
    pub(crate) fn options(&self) -> Result<LoadOptions> {
        let mut options = self.verify.add_to(self.secret.add_to(self.read.options()?)?);
        options.select = (!self.select.is_empty()).then(|| Select::patterns(&self.select));
        options.gds = self.gds.as_deref().map(|text| Gds::parse("--gds", text)).transpose()?;
        Ok(options)
    }

    /// The index of the GPU, if the device is one.
    pub(crate) fn gpu(&self) -> Result<Option<u32>> {
        match self.device.trim().to_ascii_lowercase().as_str() {
            "cpu" => Ok(None),
            "cuda" => Ok(Some(0)),
            other => other.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Some).ok_or_else(|| {
                Error::new(ErrorCode::InvalidArgument, format!("--device is `{other}`"), "write cpu, or cuda:N")
            }),
        }
    }
}
