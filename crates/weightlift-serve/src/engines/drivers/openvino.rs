//! weightlift's own server around OpenVINO GenAI, which is in `python/weightlift/_serve/openvino`.

use std::path::Path;

use serde_json::Value;
use weightlift::ErrorCode;
use weightlift::internal::Format;

use crate::engines::environment::compile_cache;
use crate::engines::{
    AdapterSupport, Api, Args, Cause, Driver, Engine, Environment, Flags, GpuAllocation, IgnoredField, Install, Job,
    KnownError, Launch, ManagedSetting, Model, PythonPackage, Runtime, Shape, Source, StartContext, Task,
};
use crate::failure::{Failure, Result};

pub(crate) const ENGINE: Engine = Engine(&OpenVino);

struct OpenVino;

impl Driver for OpenVino {
    fn name(&self) -> &'static str {
        "openvino"
    }

    fn runtime(&self) -> Runtime {
        Runtime::Python(PythonPackage {
            module: "openvino_genai",
            other_modules: &[],
            requirements: "openvino-genai",
            survives_fork: true,
        })
    }

    fn formats(&self) -> &'static [Format] {
        &[Format::OpenVino]
    }

    /// OpenVINO GenAI converts a single GGUF file as it reads it.
    fn also_reads(&self, source: &Source) -> bool {
        source.is_gguf_file()
    }

    fn conversion_hint(&self) -> &'static str {
        "convert the model with `optimum-cli export openvino`"
    }

    fn can_use_loader(&self, launch: &Launch) -> bool {
        !launch.source.is_gguf_file()
    }

    fn check(&self, launch: &Launch, model: &Model) -> Result<()> {
        if launch.devices.as_ref().is_some_and(|devices| !devices.is_empty()) {
            let message = "`devices` names NVIDIA GPUs, which openvino does not use";
            let hint = "choose OpenVINO's device in `args`, as in [\"--device\", \"GPU\"]";
            return Err(Failure::new(ErrorCode::BadConfig, message, hint));
        }
        if launch.source.is_gguf_file() {
            return Ok(());
        }
        let graph = Path::new(&model.first_file).with_extension("xml");
        let mut needed = vec![graph.to_str().unwrap_or_default()];
        if !Args(&launch.args).has(&["--tokenizer"]) {
            needed.extend(["openvino_tokenizer.xml", "openvino_tokenizer.bin"]);
        }
        if model.shape.task == Task::Generation {
            needed.extend(["openvino_detokenizer.xml", "openvino_detokenizer.bin"]);
        }
        let hint = "export the model again with `optimum-cli export openvino`, with openvino-tokenizers installed";
        needed.into_iter().try_for_each(|name| model.require_one_of(&[name], hint))
    }

    fn flags(&self) -> Flags {
        Flags {
            context_length: &["--max-model-len"],
            embeddings: &["--embeddings"],
            reranking: &["--rerank"],
            reserved: &[
                (ManagedSetting::Address, &["--uds"]),
                (ManagedSetting::Source, &["--model"]),
                (ManagedSetting::ModelName, &["--served-model-name"]),
            ],
        }
    }

    fn api(&self) -> Api {
        Api {
            inference_routes: &[
                "/v1/chat/completions",
                "/v1/completions",
                "/v1/embeddings",
                "/v1/rerank",
                "/rerank",
                "/tokenize",
            ],
            health_route: "/health",
            omits_unsuited_routes: false,
            tasks: Task::ALL,
            adapters: AdapterSupport::Unsupported,
        }
    }

    /// The worker itself refuses any field that it does not read.
    fn ignored_fields(&self, _: &str) -> &'static [IgnoredField] {
        &[]
    }

    fn uses_gpus(&self, _: &Install) -> bool {
        false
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
        vec![("OPENVINO_TELEMETRY_OPTOUT", "1".into())]
    }

    fn job(&self, StartContext { name, launch, model, cache, socket, .. }: &StartContext<'_>) -> Result<Job> {
        let mut job = Job::new(launch.args.clone());
        if launch.source.is_gguf_file() {
            job.add("--model", model.folder.join(&model.first_file).display());
        } else {
            job.add("--model", model.folder.display());
        }
        job.add("--served-model-name", name);
        job.add("--loader", Value::Object(model.source.loader_options(cache)));
        job.add("--compiled", compile_cache(cache, ENGINE, "openvino"));
        job.args.extend(self.flags().missing_for(model.shape.task, Args(&launch.args)));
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
        &[
            KnownError {
                pattern: "Unsupported property|Wrong value .* for property|is not registered in the OpenVINO Runtime",
                cause: Cause {
                    code: ErrorCode::BadConfig,
                    summary: "refuses its device or a property",
                    hint: "correct the device or the plugin config, in the graph or in the model's `args`",
                },
            },
            KnownError {
                pattern: "doesn't contain the operation with type|architectures? .* not supported",
                cause: Cause::UNSUPPORTED_ARCHITECTURE,
            },
        ]
    }
}
