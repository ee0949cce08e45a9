//! Turns the settings into a plan: one model, vLLM's arguments, and the worker's own behaviour.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde_json::Map;
use weightlift::Result;

use super::flags::{self, VariableKind};
use super::layers::Layers;
use super::model::{self, ChosenModel};
use super::variables::{IgnoredSetting, Setting, Variables};
use crate::engines::Launch;
use crate::engines::drivers::vllm;
use crate::spec::ModelSpec;
use crate::{env, memory};

/// How requests reach the worker.
pub(super) enum Mode {
    /// RunPod's SDK takes them from a queue, as jobs.
    Queue(QueueSettings),
    /// RunPod's load balancer sends them straight to the manager.
    LoadBalancer { port: u16, health_port: u16, health_path: String, keys: Vec<String> },
}

/// The settings of the job handler in python/weightlift/_serve/runpod, which receives them as JSON.
#[derive(Serialize)]
pub(super) struct QueueSettings {
    max_concurrency: u32,
    request_timeout: u32,
    /// Whether `prompt` and `messages` are answered as they were before the worker's version 2.24.
    token_output: bool,
    raw_openai_output: bool,
    max_batch_size: u32,
    min_batch_size: u32,
    batch_size_growth_factor: f64,
}

pub(super) struct Plan {
    pub(super) model: ModelSpec,
    pub(super) mode: Mode,
    pub(super) cache_dir: PathBuf,
    pub(super) max_wait: Duration,
    /// The settings in effect, each with the name under which the summary shows it.
    pub(super) settings: Vec<(String, Setting)>,
    pub(super) ignored: Vec<IgnoredSetting>,
}

/// Reads the worker's own settings, and records those that were given for the summary.
struct WorkerSettings {
    variables: Variables,
    settings: Vec<(String, Setting)>,
}

impl WorkerSettings {
    fn take(&mut self, name: &str) -> Option<Setting> {
        self.variables.take(name).inspect(|setting| self.settings.push((name.to_ascii_lowercase(), setting.clone())))
    }

    /// A whole number from 1 to `max`.
    fn count(&mut self, name: &str, default: u32, max: u32) -> Result<u32> {
        let Some(setting) = self.take(name) else { return Ok(default) };
        let count = u32::try_from(setting.integer()?).ok().filter(|count| (1..=max).contains(count));
        count.ok_or_else(|| setting.invalid(&format!("from 1 to {max}"), format!("leave it out to get {default}")))
    }

    /// Whether the setting is `second` rather than `first`, if it is there.
    fn choice(&mut self, name: &str, first: &str, second: &str) -> Result<Option<bool>> {
        let choose = |setting: Setting| match setting.value.to_ascii_lowercase().replace(['_', ' '], "-") {
            word if word == first || word == second => Ok(word == second),
            _ => Err(setting.invalid("one of its choices", format!("write {first} or {second}"))),
        };
        self.take(name).map(choose).transpose()
    }

    fn mode(&mut self, has_sdk_args: bool) -> Result<Mode> {
        let has_jobs = env::text("RUNPOD_WEBHOOK_GET_JOB").is_some() && self.variables.get("PORT_HEALTH").is_none();
        if self.choice("WEIGHTLIFT_RUNPOD_MODE", "load-balancer", "queue")?.unwrap_or(has_jobs || has_sdk_args) {
            return Ok(Mode::Queue(QueueSettings {
                max_concurrency: self.count("MAX_CONCURRENCY", 30, 100_000)?,
                request_timeout: self.count("REQUEST_TIMEOUT", 3600, u32::MAX)?,
                token_output: self.choice("WEIGHTLIFT_RUNPOD_OUTPUT", "openai", "tokens")?.unwrap_or(false),
                raw_openai_output: self.take("RAW_OPENAI_OUTPUT").map_or(Ok(true), |setting| setting.boolean())?,
                max_batch_size: self.count("DEFAULT_BATCH_SIZE", 50, u32::MAX)?,
                min_batch_size: self.count("MIN_BATCH_SIZE", 1, u32::MAX)?,
                batch_size_growth_factor: self.take("BATCH_SIZE_GROWTH_FACTOR").map_or(Ok(3.0), |it| it.number())?,
            }));
        }
        let port = self.count("PORT", 80, u16::MAX.into())?;
        let health_port = self.count("PORT_HEALTH", port, u16::MAX.into())? as u16;
        let keys = |setting: Setting| serde_json::from_str(&setting.value).unwrap_or(vec![setting.value]);
        let keys = self.take("VLLM_API_KEY").map_or(Vec::new(), keys);
        let path = self.take("HEALTH_CHECK_PATH").map_or("ping".into(), |setting| setting.value);
        Ok(Mode::LoadBalancer {
            port: port as u16,
            health_port,
            keys,
            health_path: format!("/{}", path.trim_start_matches('/')),
        })
    }

    /// WEIGHTLIFT_CACHE_DIR, or else DOWNLOAD_DIR, or else a folder on the network volume, or else the usual cache.
    fn cache_dir(&mut self, volume: &Path) -> PathBuf {
        let is_mounted = volume.is_dir() && rustix::fs::access(volume, rustix::fs::Access::WRITE_OK).is_ok();
        let from_own_variable =
            env::text("WEIGHTLIFT_CACHE_DIR").map(|_| (env::cache_dir(), "WEIGHTLIFT_CACHE_DIR".into()));
        let from_download_dir =
            || self.variables.take("DOWNLOAD_DIR").map(|setting| (setting.value.into(), setting.origin));
        let usual = || match is_mounted {
            true => (volume.join("weightlift"), "the network volume".into()),
            false => (env::cache_dir(), format!("the default, since no volume is at {}", volume.display())),
        };
        let (folder, origin): (PathBuf, String) = from_own_variable.or_else(from_download_dir).unwrap_or_else(usual);
        let folder = std::path::absolute(&folder).unwrap_or(folder);
        self.settings.push(("cache".into(), Setting::new(folder.to_string_lossy(), origin)));
        folder
    }
}

impl Plan {
    pub(super) async fn new(has_sdk_args: bool) -> Result<Self> {
        let Layers { mut variables, unknown_flags, name_before_baking } = Layers::read()?;
        let volume =
            PathBuf::from(variables.take("BASE_PATH").map_or("/runpod-volume".into(), |setting| setting.value));
        let ChosenModel { name, weights, launch } = model::choose(&mut variables, name_before_baking, &volume).await?;
        for name in ["MAX_MODEL_LEN", "MAX_NUM_BATCHED_TOKENS", "MAX_CPU_LORAS", "MAX_PARALLEL_LOADING_WORKERS"] {
            variables.ignore_if_zero(name);
        }
        combine_speculative_settings(&mut variables)?;
        default_to_all_gpus(&mut variables).await?;

        let mut reader =
            WorkerSettings { variables, settings: vec![("name".into(), name.clone()), ("weights".into(), weights)] };
        let cache_dir = reader.cache_dir(&volume);
        let mode = reader.mode(has_sdk_args)?;
        let max_wait = Duration::from_secs(reader.count("VLLM_STARTUP_TIMEOUT", 1200, u32::MAX)?.into());
        let WorkerSettings { mut variables, mut settings } = reader;
        let mut args = Vec::new();
        let mut pass = |words: Vec<String>, origin: String| {
            settings.push((words[0].clone(), Setting::new(words[1..].join(" "), origin)));
            args.extend(words);
        };
        for (name, setting) in variables.take_rest() {
            match flags::kind_of(&name).unwrap_or(VariableKind::Internal) {
                VariableKind::Unused(reason) => variables.ignore(&setting.origin, reason),
                VariableKind::Internal => {
                    variables.ignore(&setting.origin, "it has no use in this mode, or with this model")
                }
                kind => match flags::to_args(&name, kind, &setting)? {
                    words if words.is_empty() => variables.ignore(&setting.origin, "false is vLLM's default"),
                    words => pass(words, setting.origin),
                },
            }
        }
        unknown_flags.into_iter().for_each(|(words, origin)| pass(words, origin));

        let launch = Launch { engine: Some(vllm::ENGINE), args, ..launch };
        let model = ModelSpec { name: name.value, preload: true, launch, ..ModelSpec::default() };
        variables.ignored.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self { model, mode, cache_dir, max_wait, settings, ignored: variables.ignored })
    }
}

/// Builds SPECULATIVE_CONFIG from the separate variables that older versions of the worker had for its keys.
fn combine_speculative_settings(variables: &mut Variables) -> Result<()> {
    /// Each variable and its key. The first two are text, and the others are numbers.
    const PARTS: [(&str, &str); 5] = [
        ("SPECULATIVE_METHOD", "method"),
        ("SPECULATIVE_MODEL", "model"),
        ("NUM_SPECULATIVE_TOKENS", "num_speculative_tokens"),
        ("NGRAM_PROMPT_LOOKUP_MAX", "prompt_lookup_max"),
        ("NGRAM_PROMPT_LOOKUP_MIN", "prompt_lookup_min"),
    ];
    PARTS[2..].iter().for_each(|(name, _)| variables.ignore_if_zero(name));
    let has = |name| variables.get(name).is_some();
    let reason_to_ignore = match (
        has("SPECULATIVE_CONFIG"),
        ["SPECULATIVE_METHOD", "SPECULATIVE_MODEL", "NGRAM_PROMPT_LOOKUP_MAX"].into_iter().any(has),
    ) {
        (true, _) => Some("SPECULATIVE_CONFIG overrides it"),
        (false, false) => Some("there is no SPECULATIVE_METHOD or SPECULATIVE_MODEL"),
        (false, true) => None,
    };
    if let Some(reason) = reason_to_ignore {
        PARTS.iter().for_each(|(name, _)| variables.ignore_setting(name, reason));
        return Ok(());
    }
    let mut config = Map::new();
    let mut origins = Vec::new();
    for (position, (name, key)) in PARTS.into_iter().enumerate() {
        let Some(setting) = variables.take(name) else { continue };
        config.insert(key.into(), if position < 2 { setting.value.clone().into() } else { setting.integer()?.into() });
        origins.push(setting.origin);
    }
    if config.get("model").map_or(!config.contains_key("method"), |model| model == "[ngram]") {
        config.remove("model");
        config.insert("method".into(), "ngram".into());
    }
    variables.set("SPECULATIVE_CONFIG", &serde_json::Value::Object(config).to_string(), &origins.join(", "));
    Ok(())
}

/// Gives the model every GPU, unless it was told how many to take.
async fn default_to_all_gpus(variables: &mut Variables) -> Result<()> {
    let listed = || env::text(env::VISIBLE_GPUS).map(|all| all.split(',').filter(|it| !it.starts_with('-')).count());
    let from_runpod = || env::text("RUNPOD_GPU_COUNT")?.parse().ok();
    let gpus = memory::gpus().await.map(|gpus| gpus.len()).or_else(listed).or_else(from_runpod).unwrap_or(0) as i64;
    let size =
        |variables: &Variables, name| variables.get(name).map_or(Ok(1), Setting::integer).map(|size| size.max(1));
    let each = gpus / size(variables, "PIPELINE_PARALLEL_SIZE")? / size(variables, "DATA_PARALLEL_SIZE")?;
    variables.ignore_if_zero("TENSOR_PARALLEL_SIZE");
    if variables.get("TENSOR_PARALLEL_SIZE").is_none() && each > 1 {
        variables.set("TENSOR_PARALLEL_SIZE", &each.to_string(), &format!("the {gpus} GPUs"));
    }
    if size(variables, "TENSOR_PARALLEL_SIZE")? > 1 {
        variables.ignore_setting("MAX_PARALLEL_LOADING_WORKERS", "the ranks load together");
    }
    Ok(())
}
