//! `sglang serve`, which reads its weights through weightlift's plugin.

use std::path::Path;

use serde_json::{Value, json};
use weightlift::ErrorCode;
use weightlift::internal::Format;

use crate::engines::environment::compile_cache;
use crate::engines::plugin::{user_loader_config, uses_plugin, with_loader_flags};
use crate::engines::{
    AdapterSupport, Api, Args, Cause, Driver, Engine, Environment, Flags, GpuAllocation, IgnoredField, Install, Job,
    KnownError, Launch, ManagedSetting, Model, Preallocation, PythonPackage, RequestField, Runtime, Shape,
    StartContext, Task, ignored,
};
use crate::failure::{Failure, Result};

pub(super) const ENGINE: Engine = Engine(&Sglang);

const GIB: u64 = 1 << 30;
/// The fraction of a GPU's free memory that holds the weights and the KV cache.
const STATIC_FRACTION: &str = "--mem-fraction-static";
/// Tells python/weightlift/_sglang/startup.py that the fraction is one of the whole GPU.
const OF_WHOLE_GPU: &str = "_WEIGHTLIFT_FRACTION_OF_WHOLE_GPU";
const KV_CACHE_TOKENS: &str = "--max-total-tokens";
/// About the fraction of a GPU that SGLang itself sets aside for activations and CUDA graphs.
const WORKING_SHARE: f64 = 0.15;
/// What it takes in all when it is left to choose.
const DEFAULT_SHARE: f64 = 0.95;
/// The flags whose product is the number of ranks, each in all its spellings.
const PARALLEL_SIZES: [&[&str]; 3] = [
    &["--tp-size", "--tensor-parallel-size", "--tp"],
    &["--pp-size", "--pipeline-parallel-size"],
    &["--dp-size", "--data-parallel-size", "--dp"],
];

struct Sglang;

impl Driver for Sglang {
    fn name(&self) -> &'static str {
        "sglang"
    }

    fn runtime(&self) -> Runtime {
        let package =
            PythonPackage { module: "sglang", other_modules: &[], requirements: "sglang", survives_fork: true };
        Runtime::Python(package)
    }

    fn formats(&self) -> &'static [Format] {
        &[Format::Safetensors, Format::Pytorch]
    }

    fn conversion_hint(&self) -> &'static str {
        "give the model's safetensors files"
    }

    fn can_use_loader(&self, launch: &Launch) -> bool {
        uses_plugin(launch)
    }

    fn check(&self, launch: &Launch, model: &Model) -> Result<()> {
        user_loader_config(launch)?;
        if let Some(name) = launch.adapters.keys().find(|name| name.contains(':')) {
            let message = format!("sglang cannot serve an adapter as `{name}`, since the name has a colon");
            return Err(Failure::new(ErrorCode::BadConfig, message, "give the adapter another name"));
        }
        model.require_one_of(&["config.json"], "copy the model's config and tokenizer beside its weights")
    }

    fn flags(&self) -> Flags {
        Flags {
            context_length: &["--context-length"],
            embeddings: &["--is-embedding"],
            reranking: &[],
            reserved: &[
                (ManagedSetting::Address, &["--host", "--port"]),
                (ManagedSetting::Source, &["--model", "--model-path"]),
                (ManagedSetting::ModelName, &["--served-model-name"]),
                (ManagedSetting::ApiKey, &["--api-key", "--admin-api-key"]),
                (ManagedSetting::Adapters, &["--lora-paths"]),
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
                "/tokenize",
                "/detokenize",
            ],
            health_route: "/health",
            omits_unsuited_routes: false,
            // Its reply to /v1/rerank is not the one that clients of the other engines expect.
            tasks: &[Task::Generation, Task::Embedding],
            adapters: AdapterSupport::ByField(|_, chosen| RequestField {
                name: "lora_path",
                value: chosen.map_or(Value::Null, |index| adapter_name(index).into()),
            }),
        }
    }

    fn ignored_fields(&self, route: &str) -> &'static [IgnoredField] {
        const CHAT: &[IgnoredField] = &[
            IgnoredField::AUDIO,
            IgnoredField::BEST_OF,
            IgnoredField::FUNCTIONS,
            IgnoredField::FUNCTION_CALL,
            IgnoredField::MODALITIES,
            IgnoredField::VERBOSITY,
            IgnoredField::WEB_SEARCH,
        ];
        const COMPLETIONS: &[IgnoredField] = &[IgnoredField::BEST_OF, ignored("suffix", &[r#""""#])];
        match route {
            "/v1/chat/completions" => CHAT,
            "/v1/completions" => COMPLETIONS,
            _ => &[],
        }
    }

    fn metrics_route(&self) -> Option<&'static str> {
        Some("/metrics")
    }

    fn shares_compile_caches(&self, launch: &Launch) -> bool {
        uses_plugin(launch)
    }

    fn uses_gpus(&self, _: &Install) -> bool {
        true
    }

    fn gpu_allocation(&self, launch: &Launch) -> GpuAllocation {
        let args = Args(&launch.args);
        let requested = args.value(&[STATIC_FRACTION]).and_then(|fraction| fraction.parse::<f64>().ok());
        GpuAllocation::Preallocated(Preallocation {
            ranks: launch.ranks(&PARALLEL_SIZES),
            can_shrink_weights: args.has(&["--cpu-offload-gb", "--offload-group-size", "--quantization"]),
            requested_share: requested.map(|fraction| (fraction + WORKING_SHARE).min(DEFAULT_SHARE)),
            default_share: DEFAULT_SHARE,
            working_memory: |gpu_size| (gpu_size as f64 * WORKING_SHARE) as u64,
            // It measures what is free after it has made its context and its communicators.
            outside_share: 0,
        })
    }

    fn memory_overhead(&self, _: &Install, _: &Shape) -> u64 {
        2 * GIB
    }

    fn kv_cache_bytes(&self, launch: &Launch, shape: &Shape) -> u64 {
        if shape.kv_bytes_per_token == 0 {
            return 4 * GIB;
        }
        let tokens = Args(&launch.args).number(&[KV_CACHE_TOKENS]).unwrap_or(shape.preallocated_tokens());
        // The bound keeps a mistyped size from overflowing a sum.
        shape.kv_bytes_per_token.saturating_mul(tokens).min(1 << 56)
    }

    fn api_key_variables(&self) -> &'static [&'static str] {
        &["SGLANG_ADMIN_API_KEY"]
    }

    fn default_variables(&self, _: &Install, launch: &Launch, cache: &Path) -> Vec<(&'static str, String)> {
        let mut variables = vec![
            ("SGLANG_CACHE_DIR", compile_cache(cache, ENGINE, "sglang")),
            ("SGLANG_JIT_CACHE_DIR", compile_cache(cache, ENGINE, "jit")),
            // Otherwise /health makes a token, and takes a second.
            ("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION", "0".into()),
        ];
        if is_on_one_machine(launch) && cfg!(target_os = "linux") {
            // Its ranks listen for each other with no authentication, by default on the machine's public address.
            variables.push(("SGLANG_HOST_IP", "127.0.0.1".into()));
            variables.push(("GLOO_SOCKET_IFNAME", "lo".into()));
            variables.push(("NCCL_SOCKET_IFNAME", "lo".into()));
        }
        variables
    }

    fn job(&self, context: &StartContext<'_>) -> Result<Job> {
        let StartContext { name, launch, model, .. } = context;
        let args = Args(&launch.args);
        let mut job = Job::new(with_loader_flags(launch, model.source.loader_options(context.cache))?);
        job.add("--model-path", model.folder.display());
        job.add("--served-model-name", name);
        job.args.push("--enable-metrics".into());
        // Otherwise each rank keeps a core busy while it has no requests, and a frozen one would seem to work.
        job.args.push("--sleep-on-idle".into());
        job.args.extend(self.flags().missing_for(model.shape.task, args));
        let ranks = launch.ranks(&PARALLEL_SIZES);
        if ranks > 1 && !args.has(&PARALLEL_SIZES.concat()) {
            job.add("--tp-size", ranks);
        }
        if !model.adapters.is_empty() {
            job.args.push("--lora-paths".into());
            job.args.extend(model.adapters.iter().enumerate().map(|(index, adapter)| {
                json!({"lora_name": adapter_name(index), "lora_path": adapter.folder.to_string_lossy()}).to_string()
            }));
        }

        // Unless it is limited, SGLang takes most of each GPU, or of the host, and leaves nothing for other models.
        if context.is_on_host {
            let tokens = context.kv_cache.checked_div(model.shape.kv_bytes_per_token);
            if let Some(tokens) = tokens.filter(|_| !args.has(&[KV_CACHE_TOKENS])) {
                job.add(KV_CACHE_TOKENS, tokens);
            }
        } else if let Some(fraction) = context.gpu_share.and_then(static_fraction)
            && !args.has(&[STATIC_FRACTION])
        {
            job.add(STATIC_FRACTION, format!("{fraction:.3}"));
            job.env.insert(OF_WHOLE_GPU.into(), "1".into());
        }
        job.add("--uds", context.socket.display());
        Ok(job)
    }

    fn make_dry_run(&self, job: &mut Job, _: &mut Environment) {
        job.is_dry_run = true;
    }

    fn log_prefix(&self) -> &'static str {
        // As in "[2026-01-02 03:04:05 TP0] ". Only the lines of its HTTP server have a level.
        r"(?:\[rank\d+\]: ?)?(?:\[[\d-]+ [\d:.]+(?: \w+)*\] (?:(?<level>[A-Z]+): +)?)?"
    }

    fn known_errors(&self) -> &'static [KnownError] {
        &[
            KnownError {
                pattern: "architectures .* are not supported|has no SGLang implementation|Cannot find model module",
                cause: Cause::UNSUPPORTED_ARCHITECTURE,
            },
            KnownError {
                pattern: "greater than the derived context_length",
                cause: Cause {
                    code: ErrorCode::BadConfig,
                    summary: "was asked for a longer context than the model has",
                    hint: "lower --context-length in the model's `args`",
                },
            },
            KnownError {
                pattern: "leave no GPU memory for the KV cache|Not enough (GPU )?memory",
                cause: Cause {
                    code: ErrorCode::OutOfMemory,
                    summary: "has too little memory for its KV cache",
                    hint: "raise the model's `memory`, or --mem-fraction-static if its `args` have that",
                },
            },
            KnownError { pattern: "was removed in SGLang|error: ambiguous option", cause: Cause::UNKNOWN_ARGUMENT },
        ]
    }
}

/// What SGLang knows the adapter at this index of the model's as.
fn adapter_name(index: usize) -> String {
    format!("adapter-{index}")
}

/// The part of a GPU's `share` that is for the weights and the KV cache. With the whole GPU, SGLang chooses better.
fn static_fraction(share: f64) -> Option<f64> {
    // A share that is small beside the GPU comes from the model's `memory`, and must still hold some weights.
    (share < DEFAULT_SHARE - 0.001).then(|| (share - WORKING_SHARE).max(share / 2.0).max(0.001))
}

/// Whether nothing in its arguments makes it talk to other machines.
fn is_on_one_machine(launch: &Launch) -> bool {
    let args = Args(&launch.args);
    !args.has(&["--dist-init-addr", "--nccl-init-addr", "--disaggregation-mode"])
        && args.number(&["--nnodes"]).is_none_or(|nodes| nodes == 1)
}
