//! What differs between the engines: where each is, what it needs, and how it is started.

mod args;
mod environment;
mod llama;
mod locate;
mod model;
mod openvino;
mod transformers;
mod vllm;

use std::path::{Path, PathBuf};

use serde::Serialize;
use weightlift::ErrorCode;

use crate::failure::{Failure, Result};
use crate::spec::{Engine, Launch};
pub(crate) use args::{Args, fault_in_argument};
pub(crate) use environment::{Environment, environment};
pub(crate) use locate::{Install, locate, python_with};
pub(crate) use model::{Adapter, Model, Shape};
pub(crate) use vllm::{command as vllm_command, ranks};

/// What a start has settled before the engine gets its arguments.
pub(crate) struct Context<'a> {
    pub(crate) name: &'a str,
    pub(crate) launch: &'a Launch,
    pub(crate) model: &'a Model,
    pub(crate) cache: &'a Path,
    /// The Unix socket to listen on.
    pub(crate) socket: &'a Path,
    /// The share of each of its GPUs that the ledger gave it.
    pub(crate) gpu_share: Option<f64>,
    /// Whether all its memory was counted on the host, as it is on a CPU and with unified memory.
    pub(crate) is_on_host: bool,
    /// The bytes that its KV cache was counted at.
    pub(crate) kv_cache: u64,
}

#[derive(Default, Serialize)]
pub(crate) struct Job {
    pub(crate) args: Vec<String>,
    /// The folder to run in.
    pub(crate) folder: Option<PathBuf>,
}

impl Job {
    fn add(&mut self, flag: &str, value: impl ToString) {
        self.args.extend([flag.into(), value.to_string()]);
    }
}

impl Engine {
    /// Whether it reads the weights through the loader, and so needs no copy of the files.
    pub(crate) fn uses_loader(self, launch: &Launch) -> bool {
        // An engine prints its arguments, so it never learns an address that holds a secret.
        let is_public = crate::secrets::hide_in_urls(&launch.source.uri) == launch.source.uri;
        let is_ir = self == Self::OpenVino && !launch.source.is_gguf_file();
        is_public && (is_ir || self == Self::Vllm && vllm::uses_plugin(launch))
    }

    pub(crate) fn wants_projector(self, launch: &Launch) -> bool {
        self == Self::LlamaCpp && llama::wants_projector(launch)
    }

    /// Fails for what this engine is known not to serve.
    pub(crate) fn check(self, launch: &Launch, model: &Model) -> Result<()> {
        if !launch.adapters.is_empty() && !matches!(self, Self::Vllm | Self::LlamaCpp) {
            let message = format!("{self} cannot serve LoRA adapters beside their model");
            return Err(Failure::new(ErrorCode::Unsupported, message, "use vllm or llama.cpp, or merge the adapter"));
        }
        match self {
            Self::Vllm => vllm::check(launch, model),
            Self::LlamaCpp => Ok(()),
            Self::Transformers => transformers::check(model),
            Self::OpenVino => openvino::check(launch, model),
        }
    }

    pub(crate) fn job(self, context: &Context<'_>) -> Result<Job> {
        let mut job = match self {
            Self::Vllm => vllm::job(context)?,
            Self::LlamaCpp => llama::job(context),
            Self::Transformers => transformers::job(context)?,
            Self::OpenVino => openvino::job(context),
        };
        job.add(if self == Self::LlamaCpp { "--host" } else { "--uds" }, context.socket.display());
        Ok(job)
    }

    /// The field to add to a request for `adapter`, or for the model itself, where its name is not enough.
    pub(crate) fn adapter_field(self, adapters: &[String], adapter: Option<usize>) -> Option<(&'static str, String)> {
        (self == Self::LlamaCpp && !adapters.is_empty()).then(|| llama::adapter_field(adapters.len(), adapter))
    }
}

/// Fails unless one of `names` lies beside the weights.
fn require(model: &Model, names: &[&str], hint: &str) -> Result<()> {
    if names.iter().any(|name| model.beside.join(name).is_file()) {
        return Ok(());
    }
    let message = format!("{} has no {}, which {} needs", model.shown, names[0], model.install.engine);
    Err(Failure::new(ErrorCode::NotFound, message, hint))
}
