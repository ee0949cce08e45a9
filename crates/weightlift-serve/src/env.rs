//! Every environment variable that the manager reads for itself.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Mutex;

use weightlift::internal::{expand_home, is_standard_variable, refuse_url, user_cache};

use crate::support::lock;

/// The key for inference, which the manager demands and the command sends.
pub const API_KEY: &str = "WEIGHTLIFT_API_KEY";
/// The same for the routes under /api.
pub const ADMIN_KEY: &str = "WEIGHTLIFT_ADMIN_KEY";
pub(crate) const OVMS_API_KEY: &str = "API_KEY";
/// The Python package's command sets this to its own interpreter, which is the first place to look for an engine.
pub(crate) const PYTHON: &str = "_WEIGHTLIFT_PYTHON";
/// Where a Python engine reports the phases of its start.
pub(crate) const REPORTS: &str = "_WEIGHTLIFT_REPORTS";
/// Makes an engine store what it has compiled before it listens, and fail if it cannot.
pub(crate) const COMPILE_AHEAD: &str = "_WEIGHTLIFT_COMPILE_AHEAD";
pub(crate) const SHARED_CACHE: &str = "WEIGHTLIFT_SHARED_CACHE";
pub(crate) const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";

/// The variables that hold a model's secrets. One stays here when its model leaves the config, since it stays in the
/// manager's environment too.
static WITHHELD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Keeps engines from inheriting a variable, unless it is one such as `HF_TOKEN` that every model's loader reads.
pub(crate) fn withhold(name: &str) {
    if !is_standard_variable(name) {
        lock(&WITHHELD).insert(name.into());
    }
}

/// The variables that [`withhold`] has been given.
pub(crate) fn withheld() -> BTreeSet<String> {
    lock(&WITHHELD).clone()
}

/// The variable's trimmed value, unless it is unset or blank.
pub fn text(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The cache folder to use when the config names none.
pub fn cache_dir() -> PathBuf {
    let usual = || user_cache().unwrap_or_else(|| ".cache".into()).join("weightlift");
    let folder = expand_home(text("WEIGHTLIFT_CACHE_DIR").map_or_else(usual, PathBuf::from));
    // A URL stays as it is, to be refused before anything is written.
    std::path::absolute(&folder).ok().filter(|_| refuse_url("", &folder).is_ok()).unwrap_or(folder)
}

/// The first executable file of this name on `PATH`.
pub(crate) fn which(program: &str) -> Option<PathBuf> {
    let found = std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok())?;
    std::path::absolute(found).ok()
}
