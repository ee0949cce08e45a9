//! The questions that every engine must answer, and the types of the answers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;
use weightlift::internal::Format;

use super::{Adapter, Args, Environment, IgnoredField, Install, KnownError, Model, Profile, Shape, Task};
use crate::engines::{Launch, Source};
use crate::failure::Result;

/// All that the manager knows about one engine. No other code may depend on which engine it is dealing with.
///
/// A method has a default only if it offers an extra that an engine is correct without. The answer types have no
/// `Default` either, so a new driver does not compile until it has answered everything else.
pub(crate) trait Driver: Sync {
    /// The name in the config, the API and messages.
    fn name(&self) -> &'static str;

    /// How the engine is installed, which decides how it is found and whether it can have a standby.
    fn runtime(&self) -> Runtime;

    /// The formats of weights that it reads, and so is chosen for.
    fn formats(&self) -> &'static [Format];

    /// Whether it reads `source` despite its format, provided that the config asks for this engine by name.
    fn also_reads(&self, _source: &Source) -> bool {
        false
    }

    /// Whether to choose it for this model ahead of the engines before it in the registry.
    fn is_preferred_for(&self, _launch: &Launch, _profile: &Profile) -> bool {
        false
    }

    /// Tells a user with weights in another format how to get some that it reads, as in "give a GGUF of the model".
    fn conversion_hint(&self) -> &'static str;

    /// Whether it can read the weights through weightlift's loader, which lets it start while they are being fetched.
    /// Otherwise it waits for whole files on the local disk.
    fn can_use_loader(&self, launch: &Launch) -> bool;

    /// Whether the manager should look beside a GGUF model for its multimodal projector (`mmproj`) and fetch that too.
    fn wants_projector(&self, _launch: &Launch) -> bool {
        false
    }

    /// Fails for settings or files that it is known to refuse, so that the user hears of them before it starts.
    fn check(&self, launch: &Launch, model: &Model) -> Result<()>;

    /// The flags of its command that the manager reads or sets.
    fn flags(&self) -> Flags;

    /// What its HTTP server offers.
    fn api(&self) -> Api;

    /// The fields of a request to `route` that it accepts and does not act on. The manager refuses those.
    fn ignored_fields(&self, route: &str) -> &'static [IgnoredField];

    /// The GET route at which it has metrics in Prometheus's text format, if it has any.
    fn metrics_route(&self) -> Option<&'static str> {
        None
    }

    /// How to load and unload adapters while it runs, if it can when it is started for `model`. Then `job` must leave
    /// the model's adapters out, and they are loaded in this way too.
    fn runtime_adapters(&self, _launch: &Launch, _model: &Model) -> Option<RuntimeAdapters> {
        None
    }

    /// Whether it keeps what it compiles in the shared cache. Its module must then have a `prefetch`.
    fn shares_compile_caches(&self, _launch: &Launch) -> bool {
        false
    }

    /// How to give it these weights in place of those that it serves, if it is worth asking when it is started for
    /// `model`. The manager does so only between models that agree in their settings, small files and tensors.
    fn weight_swap(&self, _name: &str, _launch: &Launch, _model: &Model, _cache: &Path) -> Option<WeightSwap> {
        None
    }

    /// Whether this installation of it runs on NVIDIA GPUs where there are any.
    fn uses_gpus(&self, install: &Install) -> bool;

    /// How it divides a model among GPUs, and how much of each it takes.
    fn gpu_allocation(&self, launch: &Launch) -> GpuAllocation;

    /// The bytes that it needs on the host, and again on each GPU, apart from the weights and the KV cache.
    fn memory_overhead(&self, install: &Install, shape: &Shape) -> u64;

    /// The bytes to reserve for its KV cache, over all devices.
    fn kv_cache_bytes(&self, launch: &Launch, shape: &Shape) -> u64;

    /// The environment variables that would make it demand an API key. They are withheld from every engine, since
    /// the manager checks keys itself and sends none.
    fn api_key_variables(&self) -> &'static [&'static str];

    /// Environment variables to set unless the user has. `cache` is the manager's cache folder.
    ///
    /// They must not depend on the model's files, because a standby is started with them before any model is opened.
    fn default_variables(&self, install: &Install, launch: &Launch, cache: &Path) -> Vec<(&'static str, String)>;

    /// Its whole command line after the program's name. This must make it listen on `context.socket` alone.
    fn job(&self, context: &StartContext<'_>) -> Result<Job>;

    /// Changes a start so that the engine only parses its arguments, and exits with 0 if it accepts them. It must then
    /// read no weights, listen nowhere, and change no file that a running engine uses.
    fn make_dry_run(&self, job: &mut Job, environment: &mut Environment);

    /// A regular expression for what it prints before each line of its log, such as the time. A group named `level`,
    /// if there is one, captures the line's severity, as in `ERROR` or `E`.
    fn log_prefix(&self) -> &'static str;

    /// Errors in its log whose cause is known. Those that any engine may print are in `diagnosis`.
    fn known_errors(&self) -> &'static [KnownError];
}

/// How an engine is installed.
pub(crate) enum Runtime {
    /// A Python package. It is started by the module of `python/weightlift/_serve` that has the engine's name, with
    /// `_` for `-`.
    Python(PythonPackage),
    /// A program of its own.
    Native {
        /// The file to look for on `PATH`.
        program: &'static str,
        /// Shell commands, any one of which installs it.
        install_commands: &'static [&'static str],
    },
}

pub(crate) struct PythonPackage {
    /// The engine's own top-level module.
    pub(crate) module: &'static str,
    /// Other modules that it needs in order to serve, and that installing `module` alone does not bring.
    pub(crate) other_modules: &'static [&'static str],
    /// The arguments of `pip install` that bring all of those. An engine that is older than a `>=` in the first of them
    /// allows counts as not installed.
    pub(crate) requirements: &'static str,
    /// Whether it works in a process that was forked after its imports. If so, it gets a standby by default.
    pub(crate) survives_fork: bool,
}

/// The flags of an engine's command that the manager reads or sets. Each list has every spelling.
pub(crate) struct Flags {
    /// Those that limit the tokens in one request.
    pub(crate) context_length: &'static [&'static str],
    /// Those that make it serve embeddings in place of text.
    pub(crate) embeddings: &'static [&'static str],
    /// Those that make it serve reranking.
    pub(crate) reranking: &'static [&'static str],
    /// Those that a model's `args` may not have, by what they would set.
    pub(crate) reserved: &'static [(ManagedSetting, &'static [&'static str])],
}

impl Flags {
    /// The flag that selects `task`, if there is one and `args` lack it.
    pub(super) fn missing_for(&self, task: Task, args: Args<'_>) -> Option<String> {
        let spellings = match task {
            Task::Generation => return None,
            Task::Embedding => self.embeddings,
            Task::Reranking => self.reranking,
        };
        spellings.last().filter(|_| !args.has(spellings)).map(|flag| (*flag).into())
    }
}

/// A setting that the manager controls, so that a user may not pass it to an engine.
#[derive(Clone, Copy)]
pub(crate) enum ManagedSetting {
    Address,
    Source,
    ModelName,
    ApiKey,
    HubToken,
    Adapters,
    Tls,
}

/// What an engine's HTTP server offers.
pub(crate) struct Api {
    /// The POST routes that clients may use. The manager forwards a route to any engine once one driver lists it, so
    /// never list one that can stop an engine or run code in it, such as `/sleep`.
    pub(crate) inference_routes: &'static [&'static str],
    /// A GET route that answers with anything but 503 once the server is up.
    pub(crate) health_route: &'static str,
    /// Whether it leaves out the routes that do not suit its model. A 404 for the manager's first requests then
    /// means a model of another kind, such as one for speech, and not a failure.
    pub(crate) omits_unsuited_routes: bool,
    pub(crate) tasks: &'static [Task],
    pub(crate) adapters: AdapterSupport,
}

/// How a request chooses among a model's LoRA adapters.
pub(crate) enum AdapterSupport {
    Unsupported,
    /// The engine reads the adapter's name in the request's `model`.
    ByModelName,
    /// The manager must add a field to each request. The function makes it from the number of adapters and the index
    /// of the chosen one, which is `None` for the base model.
    ByField(fn(usize, Option<usize>) -> RequestField),
}

/// The requests that change the adapters of an engine that is running.
pub(crate) struct RuntimeAdapters {
    pub(crate) load: fn(&Adapter) -> ControlRequest,
    /// Takes the adapter's name.
    pub(crate) unload: fn(&str) -> ControlRequest,
    /// An adapter of a higher rank needs an engine that was started for it.
    pub(crate) max_rank: u64,
}

/// The requests that put a model's weights into an engine that is running.
pub(crate) struct WeightSwap {
    /// What the driver adds to the engine's command for this model, apart from its name, its source and its memory.
    /// It too must be the same for both models.
    pub(crate) settings: String,
    /// Succeeds if the engine, as it has loaded, can take other weights. It changes nothing.
    pub(crate) check: ControlRequest,
    /// Makes an engine with no requests what a new one for this model would be: it has the weights and the name, and
    /// no adapter or cached result. After an error the engine is ended.
    pub(crate) swap: ControlRequest,
}

/// A POST from the manager to a route that clients cannot reach.
pub(crate) struct ControlRequest {
    pub(crate) route: &'static str,
    pub(crate) body: serde_json::Value,
}

/// A field to set in a request's JSON body.
pub(crate) struct RequestField {
    pub(crate) name: &'static str,
    pub(crate) value: serde_json::Value,
}

/// How an engine takes GPU memory.
pub(crate) enum GpuAllocation {
    /// It takes what the model needs, on as many GPUs as it is given, and keeps on the host what does not fit.
    OnDemand,
    /// It runs a fixed number of ranks, each of which takes a set fraction of one GPU as it starts.
    Preallocated(Preallocation),
}

pub(crate) struct Preallocation {
    /// The number of GPUs that it needs, counting any on other machines.
    pub(crate) ranks: usize,
    /// Whether its arguments let it hold less on the GPUs than the weights' files do, by offloading or quantising.
    pub(crate) can_shrink_weights: bool,
    /// The fraction of each GPU that the user's arguments tell it to take.
    pub(crate) requested_share: Option<f64>,
    /// The fraction that it takes when it is not told.
    pub(crate) default_share: f64,
    /// Given a GPU's size, the bytes of its share that go to activations and CUDA graphs.
    pub(crate) working_memory: fn(u64) -> u64,
    /// The bytes that must be free on each GPU in addition to its share.
    pub(crate) outside_share: u64,
}

/// What has been decided about a start by the time that the engine is given its arguments.
pub(crate) struct StartContext<'a> {
    /// The name under which to serve the model.
    pub(crate) name: &'a str,
    pub(crate) launch: &'a Launch,
    pub(crate) model: &'a Model,
    /// The manager's cache folder.
    pub(crate) cache: &'a Path,
    /// The Unix socket to listen on.
    pub(crate) socket: &'a Path,
    /// The fraction of each of its GPUs that was reserved for it, if it preallocates.
    pub(crate) gpu_share: Option<f64>,
    /// Whether all its memory was reserved on the host, as it is on a CPU and with unified memory.
    pub(crate) is_on_host: bool,
    /// The bytes that were reserved for its KV cache.
    pub(crate) kv_cache: u64,
}

/// An engine's arguments and working folder. A Python engine receives this as JSON once its imports are done.
#[derive(Serialize)]
pub(crate) struct Job {
    pub(crate) args: Vec<String>,
    /// The folder to run in, if not the manager's own.
    pub(crate) folder: Option<PathBuf>,
    /// Variables that a Python engine sets for itself, which its standby therefore never has.
    pub(crate) env: BTreeMap<String, String>,
    /// Whether a Python engine's module is to `check` the arguments, and not to `run` with them.
    pub(crate) is_dry_run: bool,
}

impl Job {
    pub(crate) fn new(args: Vec<String>) -> Self {
        Self { args, folder: None, env: BTreeMap::new(), is_dry_run: false }
    }

    pub(super) fn add(&mut self, flag: &str, value: impl ToString) {
        self.args.extend([flag.into(), value.to_string()]);
    }
}
