//! weightlift's own server around sentence-transformers, which is in `python/weightlift/_serve/sentence_transformers`.

use std::path::Path;

use weightlift::internal::Format;

use crate::engines::{
    AdapterSupport, Api, Driver, Engine, Environment, Flags, GpuAllocation, IgnoredField, Install, Job, KnownError,
    Launch, ManagedSetting, Model, Profile, PythonPackage, Runtime, Shape, StartContext, Task,
};
use crate::failure::Result;

pub(crate) const ENGINE: Engine = Engine(&SentenceTransformers);

/// Up to this size, vLLM's start and its memory cost more than its batching gains. It admits XLM-RoBERTa large.
const SMALL_MODEL_BYTES: u64 = 5 << 29;

struct SentenceTransformers;

impl Driver for SentenceTransformers {
    fn name(&self) -> &'static str {
        "sentence-transformers"
    }

    fn runtime(&self) -> Runtime {
        Runtime::Python(PythonPackage {
            module: "sentence_transformers",
            other_modules: &[],
            requirements: "'sentence-transformers>=6'",
            survives_fork: true,
        })
    }

    fn formats(&self) -> &'static [Format] {
        &[Format::Safetensors, Format::Pytorch]
    }

    /// Arguments, adapters and a choice of several GPUs are taken to be meant for vLLM. Without modules.json, the two
    /// would pool a model's outputs in different ways.
    fn is_preferred_for(&self, launch: &Launch, profile: &Profile) -> bool {
        let has_settings = !launch.args.is_empty()
            || !launch.adapters.is_empty()
            || launch.devices.as_ref().is_some_and(|devices| devices.len() > 1);
        !has_settings
            && profile.weight_bytes <= SMALL_MODEL_BYTES
            && (profile.has_modules || profile.task == Task::Reranking)
    }

    fn conversion_hint(&self) -> &'static str {
        "give the model's safetensors files"
    }

    fn can_use_loader(&self, _: &Launch) -> bool {
        false
    }

    fn check(&self, _: &Launch, model: &Model) -> Result<()> {
        model.require_one_of(
            &["config.json", "modules.json"],
            "copy the model's config and tokenizer beside its weights",
        )
    }

    fn flags(&self) -> Flags {
        Flags {
            context_length: &["--max-model-len"],
            embeddings: &[],
            reranking: &[],
            reserved: &[
                (ManagedSetting::Address, &["--uds"]),
                (ManagedSetting::Source, &["--model"]),
                (ManagedSetting::ModelName, &["--served-model-name"]),
            ],
        }
    }

    fn api(&self) -> Api {
        Api {
            inference_routes: &["/v1/embeddings", "/v1/rerank", "/rerank"],
            health_route: "/health",
            omits_unsuited_routes: false,
            tasks: &[Task::Embedding, Task::Reranking],
            adapters: AdapterSupport::Unsupported,
        }
    }

    /// The worker itself refuses any field that it does not read.
    fn ignored_fields(&self, _: &str) -> &'static [IgnoredField] {
        &[]
    }

    fn uses_gpus(&self, _: &Install) -> bool {
        true
    }

    fn gpu_allocation(&self, _: &Launch) -> GpuAllocation {
        GpuAllocation::OnDemand
    }

    /// Its libraries, and what one layer holds for a batch of texts as long as BERT takes.
    fn memory_overhead(&self, _: &Install, shape: &Shape) -> u64 {
        const LIBRARIES: u64 = 640 << 20;
        const BATCH_TOKENS: u64 = 32 * 512;
        // The layer's input, its attention's output, and twice its MLP's four times wider middle, as 32-bit floats.
        const BYTES_PER_HIDDEN_UNIT: u64 = 10 * 4;
        LIBRARIES + BATCH_TOKENS * shape.hidden_size * BYTES_PER_HIDDEN_UNIT
    }

    fn kv_cache_bytes(&self, _: &Launch, _: &Shape) -> u64 {
        0
    }

    fn api_key_variables(&self) -> &'static [&'static str] {
        &[]
    }

    fn default_variables(&self, _: &Install, _: &Launch, _: &Path) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn job(&self, StartContext { name, launch, model, socket, .. }: &StartContext<'_>) -> Result<Job> {
        let mut job = Job::new(launch.args.clone());
        job.add("--model", model.folder.display());
        job.add("--served-model-name", name);
        if model.shape.task == Task::Reranking {
            job.args.push("--rerank".into());
        }
        job.add("--uds", socket.display());
        Ok(job)
    }

    fn make_dry_run(&self, job: &mut Job, _: &mut Environment) {
        job.is_dry_run = true;
    }

    fn log_prefix(&self) -> &'static str {
        ""
    }

    fn known_errors(&self) -> &'static [KnownError] {
        &[]
    }
}
