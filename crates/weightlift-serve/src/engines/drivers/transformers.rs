//! `transformers serve`.

use std::path::Path;

use weightlift::internal::Format;

use crate::engines::environment::folder_with_link;
use crate::engines::{
    AdapterSupport, Api, Cause, Driver, Engine, Environment, Flags, GpuAllocation, IgnoredField, Install, Job,
    KnownError, Launch, ManagedSetting, Model, PythonPackage, Runtime, Shape, StartContext, Task, ignored,
};
use crate::failure::Result;

pub(crate) const ENGINE: Engine = Engine(&Transformers);

/// tests/engines/test_serve_fields.py compares these with the fields that the server says that it ignores.
const IGNORED_IN_CHAT: &[IgnoredField] = &[
    IgnoredField::AUDIO,
    IgnoredField::FUNCTIONS,
    IgnoredField::FUNCTION_CALL,
    IgnoredField::MODALITIES,
    IgnoredField::REASONING_EFFORT,
    IgnoredField::VERBOSITY,
    IgnoredField::WEB_SEARCH,
    ignored("logprobs", &["false"]),
    IgnoredField::MODERATION,
    ignored("n", &["1"]),
    ignored("parallel_tool_calls", &["true"]),
    ignored("presence_penalty", &["0"]),
    ignored("response_format", &[r#"{"type": "text"}"#]),
    ignored("tool_choice", &[r#""auto""#]),
    ignored("top_logprobs", &["0"]),
];
const IGNORED_IN_COMPLETIONS: &[IgnoredField] = &[
    IgnoredField::BEST_OF,
    IgnoredField::ECHO,
    ignored("logit_bias", &["{}"]),
    ignored("logprobs", &["false"]),
    ignored("n", &["1"]),
    ignored("presence_penalty", &["0"]),
];
const IGNORED_IN_RESPONSES: &[IgnoredField] = &[
    IgnoredField::BACKGROUND,
    IgnoredField::CONVERSATION,
    IgnoredField::CONTEXT_MANAGEMENT,
    ignored("include", &["[]"]),
    IgnoredField::MAX_TOOL_CALLS,
    IgnoredField::MODERATION,
    ignored("parallel_tool_calls", &["true"]),
    ignored("previous_response_id", &[]),
    IgnoredField::STORED_PROMPT,
    IgnoredField::REASONING,
    IgnoredField::TEXT,
    ignored("tool_choice", &[r#""auto""#]),
    ignored("top_logprobs", &["0"]),
    IgnoredField::TRUNCATION,
];
const IGNORED_IN_TRANSCRIPTIONS: &[IgnoredField] = &[
    ignored("chunking_strategy", &[r#""auto""#]),
    ignored("include", &[]),
    ignored("keywords", &[]),
    ignored("language", &[r#""""#]),
    ignored("languages", &[]),
    ignored("prompt", &[r#""""#]),
    ignored("response_format", &[r#""json""#]),
    ignored("temperature", &["0"]),
    ignored("timestamp_granularities", &[]),
];

struct Transformers;

impl Driver for Transformers {
    fn name(&self) -> &'static str {
        "transformers"
    }

    fn runtime(&self) -> Runtime {
        Runtime::Python(PythonPackage {
            module: "transformers",
            other_modules: &["torch", "fastapi", "uvicorn", "openai"],
            requirements: "'transformers[serving]' requests",
            survives_fork: true,
        })
    }

    fn formats(&self) -> &'static [Format] {
        &[Format::Safetensors, Format::Pytorch]
    }

    fn conversion_hint(&self) -> &'static str {
        "give the model's safetensors files"
    }

    fn can_use_loader(&self, _: &Launch) -> bool {
        false
    }

    fn check(&self, _: &Launch, model: &Model) -> Result<()> {
        model.require_one_of(&["config.json"], "copy the model's config and tokenizer beside its weights")
    }

    fn flags(&self) -> Flags {
        Flags {
            context_length: &[],
            embeddings: &[],
            reranking: &[],
            reserved: &[(ManagedSetting::Address, &["--host", "--port", "--uds"])],
        }
    }

    fn api(&self) -> Api {
        Api {
            inference_routes: &["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/audio/transcriptions"],
            health_route: "/health",
            omits_unsuited_routes: false,
            tasks: &[Task::Generation],
            adapters: AdapterSupport::Unsupported,
        }
    }

    fn ignored_fields(&self, route: &str) -> &'static [IgnoredField] {
        match route {
            "/v1/chat/completions" => IGNORED_IN_CHAT,
            "/v1/completions" => IGNORED_IN_COMPLETIONS,
            "/v1/responses" => IGNORED_IN_RESPONSES,
            "/v1/audio/transcriptions" => IGNORED_IN_TRANSCRIPTIONS,
            _ => &[],
        }
    }

    fn uses_gpus(&self, _: &Install) -> bool {
        true
    }

    fn gpu_allocation(&self, _: &Launch) -> GpuAllocation {
        GpuAllocation::OnDemand
    }

    fn memory_overhead(&self, _: &Install, _: &Shape) -> u64 {
        1 << 30
    }

    fn kv_cache_bytes(&self, _: &Launch, shape: &Shape) -> u64 {
        shape.typical_kv_cache_bytes()
    }

    fn api_key_variables(&self) -> &'static [&'static str] {
        &[]
    }

    fn default_variables(&self, _: &Install, _: &Launch, _: &Path) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// It serves a model only under its path. So it runs in a folder where the model's name is a link to the files.
    fn job(&self, StartContext { name, launch, model, socket, .. }: &StartContext<'_>) -> Result<Job> {
        let mut job = Job::new(vec!["serve".into(), name.to_string()]);
        job.args.extend_from_slice(&launch.args);
        job.add("--uds", socket.display());
        job.folder = Some(folder_with_link(name, model)?);
        Ok(job)
    }

    fn make_dry_run(&self, job: &mut Job, _: &mut Environment) {
        job.is_dry_run = true;
    }

    fn log_prefix(&self) -> &'static str {
        r"(?:\[rank\d+\]: ?)*"
    }

    fn known_errors(&self) -> &'static [KnownError] {
        &[
            KnownError { pattern: "No such option|unexpected extra argument", cause: Cause::UNKNOWN_ARGUMENT },
            KnownError { pattern: "Invalid value for '-|requires an argument", cause: Cause::BAD_ARGUMENT_VALUE },
        ]
    }
}
