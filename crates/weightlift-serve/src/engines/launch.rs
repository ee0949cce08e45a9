//! The settings with which an engine is started.
//!
//! These types do not derive `Debug`, because they hold addresses and variables that may be secret.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Map, Value};
use weightlift::{LoadOptions, OpenOptions};

use super::{Args, Engine};
use crate::failure::Failure;

/// The settings with which a model's engine is started. A change to any but `adapters` needs a new engine.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Launch {
    pub(crate) source: Source,
    /// Where the config and the tokenizer are, if not beside the weights.
    pub(crate) config_source: Option<Source>,
    /// With `None`, the engine is chosen by the format of the files and by what is installed.
    pub(crate) engine: Option<Engine>,
    /// The config's `[engines]` tables, for the engines that this model might use.
    pub(crate) engine_settings: BTreeMap<Engine, EngineSettings>,
    pub(crate) args: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    /// GPUs by their number among the visible ones. With `None`, the manager chooses.
    pub(crate) devices: Option<Vec<u32>>,
    /// The bytes to reserve on each of its GPUs, or else on the host, in place of the estimate.
    pub(crate) memory: Option<u64>,
    /// LoRA adapters, by the name that requests give as their model.
    pub(crate) adapters: BTreeMap<String, Source>,
    /// A hash of whatever else should restart the engine when it changes, such as the text of an OVMS graph.
    pub(crate) restart_key: String,
    /// An error in this model's part of the config. Each of its starts fails with it, while other models still run.
    pub(crate) config_error: Option<Failure>,
}

/// Where a model's files are, and which of them to choose.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Source {
    pub(crate) uri: String,
    pub(crate) revision: Option<String>,
    pub(crate) subfolder: Option<String>,
    pub(crate) variant: Option<String>,
    pub(crate) format: Option<String>,
    /// Storage options, such as credentials. An engine's loader gets them in a `Handover`, never in its arguments.
    pub(crate) storage: BTreeMap<String, String>,
    /// With `None`, this and the next two are left to the environment, or else to the library's defaults.
    pub(crate) timeout: Option<Duration>,
    pub(crate) concurrency: Option<usize>,
    pub(crate) verify: Option<bool>,
    /// The server's `cache_limit`, in a source that an engine's loader is given.
    pub(crate) cache_limit: Option<u64>,
    /// The same for its `shared_cache`.
    pub(crate) shared_cache: Option<String>,
}

impl Source {
    /// The options with which an engine's loader finds the same files, and the blocks that were fetched for it.
    pub(crate) fn loader_options(&self, cache: &Path) -> Map<String, Value> {
        let Self { uri, revision, subfolder, variant, format, .. } = self.clone();
        let cache = cache.to_string_lossy().into_owned();
        let chosen = [("revision", revision), ("subfolder", subfolder), ("variant", variant), ("format", format)];
        let options = [("source", Some(uri)), ("cache_dir", Some(cache))].into_iter().chain(chosen);
        let settings = [
            ("cache_limit", self.cache_limit.map(Value::from)),
            ("shared_cache", self.shared_cache.clone().map(Value::from)),
            ("timeout", self.timeout.map(|timeout| timeout.as_secs_f64().into())),
            ("concurrency", self.concurrency.map(Value::from)),
            ("verify", self.verify.map(Value::from)),
        ];
        let options = options.map(|(name, text)| (name, text.map(Value::from))).chain(settings);
        options.filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }

    /// Whether it names one GGUF file, and not a folder.
    pub(crate) fn is_gguf_file(&self) -> bool {
        weightlift::internal::has_gguf_suffix(&self.uri)
    }

    /// The options with which the manager opens this source. An empty `cache_dir` turns the node cache off.
    pub(crate) fn open_options(&self) -> OpenOptions {
        let mut options = OpenOptions::default();
        options.revision = self.revision.clone();
        options.subfolder = self.subfolder.clone();
        options.variant = self.variant.clone();
        options.format = self.format.clone();
        options.storage_options = self.storage.clone();
        options.timeout = self.timeout;
        options.concurrency = self.concurrency;
        options.cache_dir = Some(PathBuf::new());
        options
    }

    /// The options with which the manager reads this source's files. It prints no progress.
    pub(crate) fn load_options(&self) -> LoadOptions {
        let mut options = LoadOptions::default();
        options.verify = self.verify;
        options.progress = Some(false);
        options
    }
}

/// An `[engines.NAME]` table of the config.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct EngineSettings {
    /// An environment's folder, or the interpreter or program itself.
    pub(crate) path: Option<PathBuf>,
    /// Whether to keep a process with the engine's imports done, to fork from. `None` does so where that is safe.
    pub(crate) standby: Option<bool>,
}

impl Launch {
    /// Whether the two differ at most in their adapters, which an engine may be able to change while it runs.
    pub(crate) fn starts_like(&self, other: &Self) -> bool {
        self == other || *self == Self { adapters: self.adapters.clone(), ..other.clone() }
    }

    pub(crate) fn settings_for(&self, engine: Engine) -> EngineSettings {
        self.engine_settings.get(&engine).cloned().unwrap_or_default()
    }

    /// Fails if this model's part of the config has an error.
    pub(crate) fn check_config(&self) -> Result<(), Failure> {
        self.config_error.clone().map_or(Ok(()), Err)
    }

    /// The number of ranks that its arguments ask for, or else one for each of its `devices`.
    ///
    /// `parallel_sizes` are the engine's flags whose product is that number, each in all its spellings.
    pub(super) fn ranks(&self, parallel_sizes: &[&[&str]]) -> usize {
        let sizes = parallel_sizes.iter().filter_map(|names| Args(&self.args).number(names));
        match sizes.reduce(u64::saturating_mul) {
            Some(ranks) => ranks as usize,
            None => self.devices.as_ref().map_or(1, Vec::len).max(1),
        }
    }

    /// An environment variable as the engine will see it. An empty one counts as unset.
    pub(crate) fn variable(&self, name: &str) -> Option<String> {
        self.env.get(name).cloned().or_else(|| std::env::var(name).ok()).filter(|value| !value.is_empty())
    }
}
