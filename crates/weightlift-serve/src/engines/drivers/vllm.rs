//! `vllm serve`, which reads its weights through weightlift's plugin.

use std::path::Path;

use serde_json::{Map, Value, json};
use weightlift::ErrorCode;
use weightlift::internal::{Format, Handover};

use crate::engines::environment::compile_cache;
use crate::engines::plugin::{user_loader_config, uses_plugin, with_loader_flags};
use crate::engines::{
    AdapterSupport, Api, Args, Cause, ControlRequest, Driver, Engine, Environment, Flags, GpuAllocation, IgnoredField,
    Install, Job, KnownError, Launch, ManagedSetting, Model, Preallocation, PythonPackage, Runtime, RuntimeAdapters,
    Shape, StartContext, Task, WeightSwap, ignored,
};
use crate::failure::Result;

pub(crate) const ENGINE: Engine = Engine(&Vllm);

const GIB: u64 = 1 << 30;
const GPU_SHARE: [&str; 2] = ["--gpu-memory-utilization", "--device-memory-utilization"];
const KV_CACHE_BYTES: &str = "--kv-cache-memory-bytes";
/// The flags whose product is the number of ranks, each with its short form.
const PARALLEL_SIZES: [&[&str]; 4] = [
    &["--tensor-parallel-size", "-tp"],
    &["--pipeline-parallel-size", "-pp"],
    &["--data-parallel-size", "-dp"],
    &["--prefill-context-parallel-size", "-pcp"],
];
const MAX_LORA_RANK: &str = "--max-lora-rank";
/// Turns on the routes that load and unload adapters.
const RUNTIME_LORA: &str = "VLLM_ALLOW_RUNTIME_LORA_UPDATING";
/// The middleware that has the routes for weight swaps.
const CONTROL_ROUTES: &str = "weightlift._vllm.control.ControlRoutes";
/// The values that `--max-lora-rank` accepts, from its default on.
const LORA_RANKS: [u64; 7] = [16, 32, 64, 128, 256, 320, 512];

struct Vllm;

impl Driver for Vllm {
    fn name(&self) -> &'static str {
        "vllm"
    }

    fn runtime(&self) -> Runtime {
        Runtime::Python(PythonPackage { module: "vllm", other_modules: &[], requirements: "vllm", survives_fork: true })
    }

    fn formats(&self) -> &'static [Format] {
        &[Format::Safetensors, Format::Pytorch, Format::Tensorizer]
    }

    fn conversion_hint(&self) -> &'static str {
        "give the model's safetensors files"
    }

    fn can_use_loader(&self, launch: &Launch) -> bool {
        uses_plugin(launch)
    }

    fn check(&self, launch: &Launch, model: &Model) -> Result<()> {
        user_loader_config(launch)?;
        let hint = "copy the model's config and tokenizer beside its weights";
        model.require_one_of(&["config.json", "params.json"], hint)
    }

    fn flags(&self) -> Flags {
        Flags {
            context_length: &["--max-model-len"],
            embeddings: &[],
            reranking: &[],
            reserved: &[
                (ManagedSetting::Address, &["--host", "--port", "--uds"]),
                (ManagedSetting::Source, &["--model"]),
                (ManagedSetting::ModelName, &["--served-model-name"]),
                (ManagedSetting::ApiKey, &["--api-key"]),
                (ManagedSetting::HubToken, &["--hf-token"]),
                (ManagedSetting::Adapters, &["--lora-modules"]),
                (ManagedSetting::Tls, &["--ssl-keyfile", "--ssl-certfile"]),
            ],
        }
    }

    fn api(&self) -> Api {
        Api {
            inference_routes: &[
                "/v1/chat/completions",
                "/v1/completions",
                "/v1/embeddings",
                "/v1/responses",
                "/v1/messages",
                "/v1/messages/count_tokens",
                "/v1/audio/transcriptions",
                "/v1/audio/translations",
                "/v1/rerank",
                "/v1/score",
                "/rerank",
                "/score",
                "/pooling",
                "/classify",
                "/tokenize",
                "/detokenize",
            ],
            health_route: "/health",
            omits_unsuited_routes: true,
            tasks: Task::ALL,
            adapters: AdapterSupport::ByModelName,
        }
    }

    fn ignored_fields(&self, route: &str) -> &'static [IgnoredField] {
        const IGNORED: &[IgnoredField] = &[
            IgnoredField::BEST_OF,
            IgnoredField::FUNCTIONS,
            IgnoredField::FUNCTION_CALL,
            IgnoredField::VERBOSITY,
            IgnoredField::WEB_SEARCH,
            // `structured_outputs` has replaced these.
            ignored("guided_choice", &[]),
            ignored("guided_grammar", &[]),
            ignored("guided_json", &[]),
            ignored("guided_regex", &[]),
        ];
        if matches!(route, "/v1/chat/completions" | "/v1/completions") { IGNORED } else { &[] }
    }

    fn runtime_adapters(&self, launch: &Launch, model: &Model) -> Option<RuntimeAdapters> {
        // A limit that the user has set is not raised by a restart, so vLLM is left to refuse what exceeds it.
        let has_own_limit = Args(&launch.args).has(&[MAX_LORA_RANK]);
        loads_adapters_at_runtime(launch).then(|| RuntimeAdapters {
            load: |adapter| ControlRequest {
                route: "/v1/load_lora_adapter",
                body: json!({"lora_name": adapter.name, "lora_path": adapter.folder.to_string_lossy()}),
            },
            unload: |name| ControlRequest { route: "/v1/unload_lora_adapter", body: json!({"lora_name": name}) },
            max_rank: if has_own_limit { u64::MAX } else { max_lora_rank(model).unwrap_or(LORA_RANKS[0]) },
        })
    }

    fn weight_swap(&self, name: &str, launch: &Launch, model: &Model, cache: &Path) -> Option<WeightSwap> {
        let mut loader_config = model.source.loader_options(cache);
        loader_config.extend(user_loader_config(launch).ok()?);
        let body = json!({"name": name, "loader_config": loader_config, "handover": model.handover});
        may_swap_weights(launch).then(|| WeightSwap {
            settings: format!("{:?}", self.runtime_adapters(launch, model).map(|adapters| adapters.max_rank)),
            check: ControlRequest { route: "/weightlift/check_swap", body: json!({}) },
            swap: ControlRequest { route: "/weightlift/swap", body },
        })
    }

    fn metrics_route(&self) -> Option<&'static str> {
        Some("/metrics")
    }

    fn shares_compile_caches(&self, launch: &Launch) -> bool {
        uses_plugin(launch)
    }

    fn uses_gpus(&self, install: &Install) -> bool {
        // The CPU build has a version such as 0.32.0+cpu.
        !install.version.contains("cpu")
    }

    fn gpu_allocation(&self, launch: &Launch) -> GpuAllocation {
        const CUDA_CONTEXT: u64 = 768 << 20;
        const NCCL_BUFFERS: u64 = GIB;
        let args = Args(&launch.args);
        let ranks = launch.ranks(&PARALLEL_SIZES);
        GpuAllocation::Preallocated(Preallocation {
            ranks,
            can_shrink_weights: args.has(&["--cpu-offload-gb", "--quantization", "-q"]),
            requested_share: args.value(&GPU_SHARE).and_then(|share| share.parse().ok()),
            default_share: 0.92,
            // Published logs show 2 to 5 GiB.
            working_memory: |gpu_size| (gpu_size / 16).max(2 * GIB),
            // vLLM allocates these first, and only then checks that its whole share is free.
            outside_share: if ranks > 1 { CUDA_CONTEXT + NCCL_BUFFERS } else { CUDA_CONTEXT },
        })
    }

    fn memory_overhead(&self, install: &Install, shape: &Shape) -> u64 {
        // A model that makes no text has no logits and no sampler.
        if shape.task == Task::Generation || self.uses_gpus(install) { 2 * GIB } else { GIB }
    }

    fn kv_cache_bytes(&self, launch: &Launch, shape: &Shape) -> u64 {
        let from_variable = launch.variable("VLLM_CPU_KVCACHE_SPACE").and_then(|gib| gib.parse::<u16>().ok());
        let requested = from_variable.map(|gib| u64::from(gib) * GIB).or(Args(&launch.args).number(&[KV_CACHE_BYTES]));
        if let Some(bytes) = requested {
            // The bound keeps a mistyped size from overflowing a sum.
            return bytes.min(1 << 56);
        }
        if shape.kv_bytes_per_token == 0 {
            return 4 * GIB;
        }
        shape.kv_bytes_per_token * shape.preallocated_tokens()
    }

    fn api_key_variables(&self) -> &'static [&'static str] {
        &["VLLM_API_KEY"]
    }

    fn default_variables(&self, install: &Install, launch: &Launch, cache: &Path) -> Vec<(&'static str, String)> {
        let mut variables = vec![("VLLM_CACHE_ROOT", compile_cache(cache, ENGINE, "vllm"))];
        if !self.uses_gpus(install) && !uses_plugin(launch) {
            // On a CPU and without the plugin, vLLM reuses its compiled graphs only if ahead-of-time compilation is
            // off.
            variables.push(("VLLM_USE_AOT_COMPILE", "0".into()));
        }
        if loads_adapters_at_runtime(launch) {
            variables.push((RUNTIME_LORA, "1".into()));
        }
        if is_on_one_machine(launch) && cfg!(target_os = "linux") {
            // Its ranks listen for each other with no authentication, by default on the machine's public address.
            variables.push(("VLLM_HOST_IP", "127.0.0.1".into()));
            variables.push(("GLOO_SOCKET_IFNAME", "lo".into()));
            variables.push(("NCCL_SOCKET_IFNAME", "lo".into()));
        }
        if !is_on_one_machine(launch) {
            // Ray's workers inherit only the variables that vLLM copies for them.
            variables.push(("VLLM_RAY_EXTRA_ENV_VARS_TO_COPY", Handover::VARIABLE.into()));
        }
        variables
    }

    fn job(&self, context: &StartContext<'_>) -> Result<Job> {
        let StartContext { name, launch, model, .. } = context;
        let args = Args(&launch.args);
        let loader_options = model.source.loader_options(context.cache);
        // vLLM exits if an adapter on its command line is bad, but only refuses one that it is given later.
        let adapters = model.adapters.iter().filter(|_| !loads_adapters_at_runtime(launch));
        let adapters = adapters.map(|it| (it.name.clone(), it.folder.to_string_lossy().into())).collect();
        let mut job = base_job(name, launch, &model.folder.to_string_lossy(), loader_options, adapters)?;

        // Unless it is limited, vLLM takes most of each GPU, or of the host, and leaves nothing for other models.
        if let Some(share) = context.gpu_share.filter(|_| !args.has(&GPU_SHARE)) {
            let thousandths = (share * 1000.0 + 1e-6).floor().max(1.0);
            job.add(GPU_SHARE[0], format!("{:.3}", thousandths / 1000.0));
        }
        let has_unified_memory = context.is_on_host && context.gpu_share.is_some();
        if (!model.install.uses_gpus() || has_unified_memory) && !args.has(&GPU_SHARE) && !args.has(&[KV_CACHE_BYTES]) {
            job.add(KV_CACHE_BYTES, context.kv_cache);
        }

        if let Some(max_rank) = max_lora_rank(model).filter(|_| !args.has(&[MAX_LORA_RANK])) {
            job.add(MAX_LORA_RANK, max_rank);
        }
        if may_swap_weights(launch) {
            job.add("--middleware", CONTROL_ROUTES);
        }
        job.add("--uds", context.socket.display());
        Ok(job)
    }

    fn make_dry_run(&self, job: &mut Job, _: &mut Environment) {
        job.is_dry_run = true;
    }

    fn log_prefix(&self) -> &'static str {
        // As in "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] ".
        r"(?:\(\w+ pid=\d+\) ?|\[rank\d+\]: ?)*(?:(?<level>[A-Z]+) [\d-]+ [\d:]+ \[\S+\] ?)?"
    }

    fn known_errors(&self) -> &'static [KnownError] {
        &[
            KnownError { pattern: "architectures? .* not supported", cause: Cause::UNSUPPORTED_ARCHITECTURE },
            KnownError {
                pattern: "greater than the derived max_model_len",
                cause: Cause {
                    code: ErrorCode::BadConfig,
                    summary: "was asked for a longer context than the model has",
                    hint: "lower --max-model-len in the model's `args`",
                },
            },
            KnownError {
                pattern: "KV cache is needed|No available memory for the cache blocks",
                cause: Cause {
                    code: ErrorCode::OutOfMemory,
                    summary: "has too little memory for its KV cache",
                    hint: "lower --max-model-len in the model's `args`, or raise the model's `memory`",
                },
            },
            KnownError {
                pattern: r"invalid (tool call|reasoning) parser|Error: --\S+ (requires|must be)",
                cause: Cause::BAD_ARGUMENT_VALUE,
            },
            KnownError { pattern: "is less than (desired|requested)", cause: Cause::OUT_OF_MEMORY },
        ]
    }
}

/// The part of the command that follows from the config alone, and so can be shown without starting anything.
///
/// `model_path` is where vLLM finds the config and the tokenizer. Each of `adapters` is a name and a path.
pub(crate) fn base_job(
    name: &str,
    launch: &Launch,
    model_path: &str,
    loader_options: Map<String, Value>,
    adapters: Vec<(String, String)>,
) -> Result<Job> {
    let args = Args(&launch.args);
    let mut job = Job::new(vec!["serve".into(), model_path.into()]);
    job.args.extend(with_loader_flags(launch, loader_options)?);
    job.add("--served-model-name", name);
    let ranks = launch.ranks(&PARALLEL_SIZES);
    if ranks > 1 && !args.has(&PARALLEL_SIZES.concat()) {
        job.add("--tensor-parallel-size", ranks);
    }
    if !launch.adapters.is_empty() {
        job.args.push("--enable-lora".into());
    }
    if !adapters.is_empty() {
        job.args.push("--lora-modules".into());
        job.args.extend(adapters.iter().map(|(name, path)| json!({"name": name, "path": path}).to_string()));
    }
    Ok(job)
}

/// The lowest value of `--max-lora-rank` that suits all of the model's adapters, if any says its rank.
fn max_lora_rank(model: &Model) -> Option<u64> {
    let highest = model.adapters.iter().filter_map(|adapter| adapter.rank).max()?;
    LORA_RANKS.into_iter().find(|allowed| *allowed >= highest)
}

/// LoRA slows a model down and not every model supports it, so it is on only if there are adapters or `args` say so.
/// With several API servers, as data parallelism has, vLLM takes adapters only on its command line.
fn loads_adapters_at_runtime(launch: &Launch) -> bool {
    let args = Args(&launch.args);
    let api_servers = args.number(&["--api-server-count", "-asc"]).or(args.number(PARALLEL_SIZES[2]));
    let is_on = |value: String| value.trim() == "1" || value.trim().eq_ignore_ascii_case("true");
    (!launch.adapters.is_empty() || args.has(&["--enable-lora"]))
        && api_servers.is_none_or(|count| count == 1)
        && launch.variable(RUNTIME_LORA).is_none_or(is_on)
}

/// False where the config alone rules a swap out. The engine itself is asked about the rest, since it knows its model
/// and has read every spelling of its arguments.
fn may_swap_weights(launch: &Launch) -> bool {
    ENGINE.uses_loader(launch)
        && (launch.adapters.is_empty() || loads_adapters_at_runtime(launch))
        && !Args(&launch.args).has(&["--omni"])
}

/// Whether nothing in its arguments makes it talk to other machines.
fn is_on_one_machine(launch: &Launch) -> bool {
    const MULTI_MACHINE_FLAGS: [&str; 8] = [
        "--kv-transfer-config",
        "--ec-transfer-config",
        "--weight-transfer-config",
        "--master-addr",
        "--data-parallel-address",
        "-dpa",
        "--data-parallel-size-local",
        "-dpl",
    ];
    let args = Args(&launch.args);
    let uses_ray = args.value(&["--distributed-executor-backend"]) == Some("ray")
        || args.value(&["--data-parallel-backend", "-dpb"]) == Some("ray");
    !uses_ray && !args.has(&MULTI_MACHINE_FLAGS) && args.number(&["--nnodes", "-n"]).is_none_or(|nodes| nodes == 1)
}
