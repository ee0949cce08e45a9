//! The variables that an engine runs with, over those of the manager.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Install, vllm};
use crate::env;
use crate::spec::{Engine, Launch};

/// The manager's keys, and those with which an engine would refuse the manager.
const WITHHELD: [&str; 6] =
    [env::API_KEY, env::ADMIN_KEY, env::OVMS_API_KEY, env::PYTHON, "VLLM_API_KEY", "LLAMA_API_KEY"];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Environment(pub(crate) BTreeMap<String, String>);

impl Environment {
    pub(crate) fn apply(&self, command: &mut tokio::process::Command) {
        // Container images often set this, and without bytecode every start compiles torch again.
        command.env_remove("PYTHONDONTWRITEBYTECODE").envs(&self.0);
        WITHHELD.iter().for_each(|name| _ = command.env_remove(name));
    }
}

/// `gpus` is the value for `CUDA_VISIBLE_DEVICES`, if the ledger placed the model.
pub(crate) fn environment(install: &Install, launch: &Launch, cache: &Path, gpus: Option<String>) -> Environment {
    let kept = |name: &str| cache.join("serve/compiled").join(name).to_string_lossy().into_owned();
    let mut defaults = Vec::new();
    if install.engine.is_python() {
        defaults.push(("PYTHONUNBUFFERED", "1".into()));
        defaults.extend([("TORCHINDUCTOR_CACHE_DIR", kept("inductor")), ("TRITON_CACHE_DIR", kept("triton"))]);
        defaults.extend(install.lacks_bytecode.then(|| ("PYTHONPYCACHEPREFIX", kept("bytecode"))));
    }
    if install.engine == Engine::OpenVino {
        defaults.push(("OPENVINO_TELEMETRY_OPTOUT", "1".into()));
    }
    if install.engine == Engine::Vllm {
        defaults.push(("VLLM_CACHE_ROOT", kept("vllm")));
        // On a CPU, vLLM finds its compiled graphs again only without this.
        defaults.extend((!install.uses_gpus()).then(|| ("VLLM_USE_AOT_COMPILE", "0".into())));
        // Its ranks listen for each other with no authentication, by default on the machine's own address.
        if vllm::is_on_one_machine(launch) && cfg!(target_os = "linux") {
            defaults.push(("VLLM_HOST_IP", "127.0.0.1".into()));
            defaults.extend(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"].map(|name| (name, "lo".into())));
        }
    }
    // CUDA's own order is not that of NVML.
    defaults.extend(gpus.as_ref().map(|_| ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into())));
    let unset = defaults.into_iter().filter(|(name, _)| launch.variable(name).is_none());
    let mut variables = launch.env.clone();
    variables.extend(unset.map(|(name, value)| (name.into(), value)));
    variables.extend(gpus.map(|gpus| (env::VISIBLE_GPUS.into(), gpus)));
    // A load to a GPU shows in nothing else that the stall watch sees.
    variables.extend(install.engine.is_python().then(|| ("WEIGHTLIFT_PROGRESS".into(), "1".into())));
    // Compilers such as ninja are installed beside the interpreter.
    if let Some(folder) = install.program.parent().filter(|_| install.engine.is_python()) {
        let rest = launch.variable("PATH").map(|path| format!(":{path}")).unwrap_or_default();
        variables.insert("PATH".into(), format!("{}{rest}", folder.display()));
    }
    Environment(variables)
}
