//! Every environment variable that the manager reads for itself.

use std::path::PathBuf;

use weightlift::internal::{expand_home, refuse_url, user_cache};

pub(crate) const API_KEY: &str = "WEIGHTLIFT_API_KEY";
pub(crate) const ADMIN_KEY: &str = "WEIGHTLIFT_ADMIN_KEY";
pub(crate) const OVMS_API_KEY: &str = "API_KEY";
/// The Python package's command sets this to its own interpreter, which is the first place to look for an engine.
pub(crate) const PYTHON: &str = "_WEIGHTLIFT_PYTHON";
pub(crate) const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";

/// The variable's trimmed value, unless it is unset or blank.
pub(crate) fn text(name: &str) -> Option<String> {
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
