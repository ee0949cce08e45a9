//! llama.cpp's `llama-server`.

use std::path::Path;

use serde_json::json;
use weightlift::ErrorCode;
use weightlift::internal::Format;

use crate::engines::{
    AdapterSupport, Api, Args, Cause, Driver, Engine, Environment, Flags, GpuAllocation, IgnoredField, Install, Job,
    KnownError, Launch, ManagedSetting, Model, RequestField, Runtime, Shape, StartContext, Task, ignored,
};
use crate::failure::Result;

pub(crate) const ENGINE: Engine = Engine(&LlamaCpp);

/// It takes the choice of one function for `auto`.
const TOOL_CHOICE: IgnoredField = ignored("tool_choice", &[r#""auto""#, r#""none""#, r#""required""#]);
/// tests/engines/test_serve_fields.py checks that these make no difference to the server's answers.
const IGNORED_IN_CHAT: &[IgnoredField] = &[
    IgnoredField::AUDIO,
    IgnoredField::FUNCTIONS,
    IgnoredField::FUNCTION_CALL,
    IgnoredField::MODALITIES,
    IgnoredField::MODERATION,
    IgnoredField::REASONING_EFFORT,
    IgnoredField::VERBOSITY,
    IgnoredField::WEB_SEARCH,
    TOOL_CHOICE,
];
const IGNORED_IN_COMPLETIONS: &[IgnoredField] = &[
    IgnoredField::BEST_OF,
    IgnoredField::ECHO,
    ignored("response_format", &[r#"{"type": "text"}"#]),
    ignored("suffix", &[r#""""#]),
];
const IGNORED_IN_RESPONSES: &[IgnoredField] = &[
    IgnoredField::BACKGROUND,
    IgnoredField::CONTEXT_MANAGEMENT,
    IgnoredField::CONVERSATION,
    IgnoredField::MAX_TOOL_CALLS,
    IgnoredField::MODERATION,
    IgnoredField::REASONING,
    IgnoredField::STORED_PROMPT,
    IgnoredField::TEXT,
    IgnoredField::TRUNCATION,
    TOOL_CHOICE,
    // A client that keeps no state on the server asks for this so as to send the reasoning back, as it can anyway.
    ignored("include", &["[]", r#"["reasoning.encrypted_content"]"#]),
];
const IGNORED_IN_EMBEDDINGS: &[IgnoredField] = &[ignored("dimensions", &[])];
const IGNORED_IN_RERANKING: &[IgnoredField] = &[ignored("return_documents", &["false"])];

struct LlamaCpp;

impl Driver for LlamaCpp {
    fn name(&self) -> &'static str {
        "llama.cpp"
    }

    fn runtime(&self) -> Runtime {
        Runtime::Native {
            program: "llama-server",
            install_commands: &["brew install llama.cpp", "conda install -c conda-forge llama.cpp"],
        }
    }

    fn formats(&self) -> &'static [Format] {
        &[Format::Gguf]
    }

    fn conversion_hint(&self) -> &'static str {
        "give a GGUF of the model"
    }

    fn can_use_loader(&self, _: &Launch) -> bool {
        false
    }

    /// True unless the user has named a projector, or has turned projectors off.
    fn wants_projector(&self, launch: &Launch) -> bool {
        let flags = ["--mmproj", "-mm", "--mmproj-url", "-mmu", "--no-mmproj", "--no-mmproj-auto"];
        let variables = ["LLAMA_ARG_MMPROJ", "LLAMA_ARG_MMPROJ_URL"];
        !Args(&launch.args).has(&flags) && variables.iter().all(|name| launch.variable(name).is_none())
    }

    /// A GGUF file holds its own config and tokenizer, so nothing can be missing.
    fn check(&self, _: &Launch, _: &Model) -> Result<()> {
        Ok(())
    }

    fn flags(&self) -> Flags {
        Flags {
            context_length: &["--ctx-size", "-c"],
            embeddings: &["--embedding", "--embeddings"],
            reranking: &["--rerank", "--reranking"],
            reserved: &[
                (ManagedSetting::Address, &["--host", "--port"]),
                (ManagedSetting::Source, &["--model", "-m", "-hf", "--hf-repo", "--model-url"]),
                (ManagedSetting::ModelName, &["--alias", "-a"]),
                (ManagedSetting::ApiKey, &["--api-key", "--api-key-file"]),
                (ManagedSetting::HubToken, &["--hf-token", "-hft"]),
                (ManagedSetting::Adapters, &["--lora"]),
                (ManagedSetting::Tls, &["--ssl-key-file", "--ssl-cert-file"]),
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
                "/v1/rerank",
                "/rerank",
                "/tokenize",
                "/detokenize",
                "/infill",
            ],
            health_route: "/health",
            omits_unsuited_routes: false,
            tasks: Task::ALL,
            adapters: AdapterSupport::ByField(adapter_scales),
        }
    }

    fn ignored_fields(&self, route: &str) -> &'static [IgnoredField] {
        match route {
            "/v1/chat/completions" => IGNORED_IN_CHAT,
            "/v1/completions" => IGNORED_IN_COMPLETIONS,
            "/v1/responses" => IGNORED_IN_RESPONSES,
            "/v1/embeddings" => IGNORED_IN_EMBEDDINGS,
            "/v1/rerank" | "/rerank" => IGNORED_IN_RERANKING,
            _ => &[],
        }
    }

    fn metrics_route(&self) -> Option<&'static str> {
        Some("/metrics")
    }

    fn uses_gpus(&self, _: &Install) -> bool {
        true
    }

    fn gpu_allocation(&self, _: &Launch) -> GpuAllocation {
        GpuAllocation::OnDemand
    }

    fn memory_overhead(&self, _: &Install, _: &Shape) -> u64 {
        256 << 20
    }

    /// It allocates one whole context as it starts.
    fn kv_cache_bytes(&self, _: &Launch, shape: &Shape) -> u64 {
        shape.kv_cache_bytes(shape.context_length)
    }

    fn api_key_variables(&self) -> &'static [&'static str] {
        &["LLAMA_API_KEY"]
    }

    fn default_variables(&self, _: &Install, _: &Launch, _: &Path) -> Vec<(&'static str, String)> {
        vec![("LLAMA_ARG_ENDPOINT_METRICS", "1".into())]
    }

    fn job(&self, StartContext { name, launch, model, socket, .. }: &StartContext<'_>) -> Result<Job> {
        let args = Args(&launch.args);
        let mut job = Job::new(launch.args.clone());
        job.add("--model", model.folder.join(&model.first_file).display());
        job.add("--alias", name);
        if let Some(projector) = &model.projector {
            job.add("--mmproj", model.folder.join(projector).display());
        }
        job.args.extend(self.flags().missing_for(model.shape.task, args));
        if !model.adapters.is_empty() {
            let paths = model.adapters.iter().map(|adapter| csv_field(&adapter.folder.join(&adapter.file)));
            job.add("--lora", paths.collect::<Vec<_>>().join(","));
        }
        job.add("--host", socket.display());
        Ok(job)
    }

    /// It handles its arguments in order, and exits at `--version`. `--help` would let it download models first.
    fn make_dry_run(&self, job: &mut Job, environment: &mut Environment) {
        // It empties its log file as soon as it reads that setting.
        let is_log_file = |flag: &str| Args(&[flag.into()]).has(&["--log-file"]);
        for index in 1..job.args.len() {
            if is_log_file(&job.args[index - 1]) {
                job.args[index] = "/dev/null".into();
            }
        }
        environment.0.extend(["LLAMA_LOG_FILE", "LLAMA_ARG_LOG_FILE"].map(|name| (name.into(), "/dev/null".into())));
        job.args.push("--version".into());
    }

    fn log_prefix(&self) -> &'static str {
        // As in "0.00.123.456 E ".
        r"[\d.]+ (?<level>[A-Z]) "
    }

    fn known_errors(&self) -> &'static [KnownError] {
        &[
            KnownError { pattern: "invalid argument: -", cause: Cause::UNKNOWN_ARGUMENT },
            KnownError {
                pattern: "^error: invalid argument: ",
                cause: Cause {
                    code: ErrorCode::BadConfig,
                    summary: "got a word that belongs to no flag",
                    hint: "check that each flag in the model's `args` has its value, and only one",
                },
            },
            KnownError { pattern: "error while handling argument", cause: Cause::BAD_ARGUMENT_VALUE },
            KnownError { pattern: "unknown model architecture", cause: Cause::UNSUPPORTED_ARCHITECTURE },
        ]
    }
}

/// Quotes a path for `--lora`, whose value is a row of CSV.
fn csv_field(path: &Path) -> String {
    format!("\"{}\"", path.to_string_lossy().replace('"', "\"\""))
}

/// llama-server ignores a request's `model`, and applies every adapter unless the request gives each one a scale.
fn adapter_scales(adapter_count: usize, chosen: Option<usize>) -> RequestField {
    let scales = (0..adapter_count).map(|id| json!({"id": id, "scale": if chosen == Some(id) { 1.0 } else { 0.0 }}));
    RequestField { name: "lora", value: scales.collect() }
}
