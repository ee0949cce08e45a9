//! The environment variables that an engine runs with, and the folders in the cache that it is pointed to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use weightlift::internal::{compile_cache_path, short_digest};

use super::{Engine, Install, Model};
use crate::engines::Launch;
use crate::env;
use crate::failure::{Result, disk_failure};

/// The manager's own variables, which no engine inherits.
const MANAGER_VARIABLES: [&str; 4] = [env::API_KEY, env::ADMIN_KEY, env::OVMS_API_KEY, env::PYTHON];

/// The variables to set for an engine, in addition to those that it inherits from the manager, and those with
/// models' secrets that it must not inherit. A standby that has inherited one of the latter so belongs to no engine.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Environment(pub(crate) BTreeMap<String, String>, BTreeSet<String>);

impl Environment {
    pub(crate) fn new(variables: BTreeMap<String, String>) -> Self {
        Self(variables, env::withheld())
    }

    /// Text that differs whenever two environments do. It may hold secrets.
    pub(crate) fn describe(&self) -> String {
        format!("{:?} {:?}", self.0, self.1)
    }

    /// Sets these variables for `command`, and removes those that an engine must not see.
    pub(crate) fn apply(&self, command: &mut tokio::process::Command) {
        // Container images often set this, and without bytecode every start compiles torch's source again.
        command.env_remove("PYTHONDONTWRITEBYTECODE");
        self.1.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(&self.0);
        let api_keys = Engine::all().flat_map(|engine| engine.driver().api_key_variables());
        for name in api_keys.chain(&MANAGER_VARIABLES) {
            command.env_remove(name);
        }
    }
}

/// `visible_gpus` is the value for `CUDA_VISIBLE_DEVICES`, if the manager has chosen the model's GPUs.
pub(crate) fn environment(
    install: &Install,
    launch: &Launch,
    cache: &Path,
    visible_gpus: Option<String>,
) -> Environment {
    let mut variables = launch.env.clone();
    let mut defaults = install.engine.driver().default_variables(install, launch, cache);
    if install.engine.is_python() {
        defaults.push(("PYTHONUNBUFFERED", "1".into()));
        defaults.push(("TORCHINDUCTOR_CACHE_DIR", compile_cache(cache, install.engine, "inductor")));
        defaults.push(("TRITON_CACHE_DIR", compile_cache(cache, install.engine, "triton")));
        if install.lacks_bytecode {
            defaults.push(("PYTHONPYCACHEPREFIX", compile_cache(cache, install.engine, "bytecode")));
        }
        // A load to a GPU does not grow the process, so without the loader's progress lines it would look stalled.
        variables.insert("WEIGHTLIFT_PROGRESS".into(), "1".into());
        // Build tools such as ninja are installed beside the interpreter.
        if let Some(folder) = install.program.parent() {
            let rest = launch.variable("PATH").map(|path| format!(":{path}")).unwrap_or_default();
            variables.insert("PATH".into(), format!("{}{rest}", folder.display()));
        }
    }
    if let Some(visible_gpus) = visible_gpus {
        variables.insert(env::VISIBLE_GPUS.into(), visible_gpus);
        // The manager numbers GPUs as NVML does, which is not CUDA's default order.
        defaults.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()));
    }
    let unset = defaults.into_iter().filter(|(name, _)| launch.variable(name).is_none());
    variables.extend(unset.map(|(name, value)| (name.into(), value)));
    Environment::new(variables)
}

/// The folder in which `compiler` keeps its output from one start to the next. It is part of the engine's compile
/// cache, which is leased and evicted as a whole.
pub(super) fn compile_cache(cache: &Path, engine: Engine, compiler: &str) -> String {
    compile_cache_path(cache, engine.driver().name()).join(compiler).to_string_lossy().into_owned()
}

/// Makes a folder in which the relative path `name` is a symbolic link to the model's folder.
pub(super) fn folder_with_link(name: &str, model: &Model) -> Result<PathBuf> {
    let target = &model.folder;
    let key = short_digest(&format!("link\n{name}\n{}", target.display()));
    let folder = model.lease.scratch_folder(&key, &model.name_in_cache)?;
    let link = folder.join(name);
    let linked = std::fs::create_dir_all(link.parent().unwrap_or(&folder))
        .and_then(|()| std::os::unix::fs::symlink(target, &link));
    match linked {
        // A link that is already there was made by an earlier start, to the same target.
        Err(error) if !link.is_symlink() => Err(disk_failure(&folder, &error)),
        _ => Ok(folder),
    }
}
