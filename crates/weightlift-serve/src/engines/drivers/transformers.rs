//! `transformers serve`.

use std::path::Path;

use weightlift::internal::Format;

use crate::engines::environment::folder_with_link;
use crate::engines::{
    AdapterSupport, Api, Cause, Driver, Engine, Environment, Flags, GpuAllocation, Install, Job, KnownError, Launch,
    ManagedSetting, Model, PythonPackage, Runtime, Shape, StartContext,
};
use crate::failure::Result;

pub(crate) const ENGINE: Engine = Engine(&Transformers);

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
            reserved: &[(ManagedSetting::Address, &["--host", "--port", "--uds"])],
        }
    }

    fn api(&self) -> Api {
        Api {
            inference_routes: &["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/audio/transcriptions"],
            health_route: "/health",
            omits_unsuited_routes: false,
            serves_embeddings: false,
            adapters: AdapterSupport::Unsupported,
        }
    }

    fn uses_gpus(&self, _: &Install) -> bool {
        true
    }

    fn gpu_allocation(&self, _: &Launch) -> GpuAllocation {
        GpuAllocation::OnDemand
    }

    fn memory_overhead(&self) -> u64 {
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
