//! What the settings come to: one model, vLLM's arguments, and the worker's own behaviour.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde_json::Map;
use weightlift::Result;

use super::flags::{self, Kind};
use super::layers::Layers;
use super::model::{self, Chosen};
use super::variables::{Given, Ignored, Variables};
use crate::engines::drivers::vllm;
use crate::spec::{Launch, ModelSpec};
use crate::{env, memory};

pub(super) enum Mode {
    Queue(Jobs),
    LoadBalancer { port: u16, health_port: u16, health_path: String, keys: Vec<String> },
}

/// What python/weightlift/_serve/runpod is told.
#[derive(Serialize)]
pub(super) struct Jobs {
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
    /// What each setting is called in print, with its value.
    pub(super) settings: Vec<(String, Given)>,
    pub(super) ignored: Vec<Ignored>,
}

/// Reads the worker's own settings, and notes those that were given.
struct Reader {
    variables: Variables,
    settings: Vec<(String, Given)>,
}

impl Reader {
    fn take(&mut self, name: &str) -> Option<Given> {
        self.variables.take(name).inspect(|given| self.settings.push((name.to_ascii_lowercase(), given.clone())))
    }

    fn count(&mut self, name: &str, default: u32, most: u32) -> Result<u32> {
        let Some(given) = self.take(name) else { return Ok(default) };
        let count = u32::try_from(given.whole()?).ok().filter(|count| (1..=most).contains(count));
        count.ok_or_else(|| given.is_not(&format!("from 1 to {most}"), format!("leave it out to get {default}")))
    }

    /// Whether the setting is `second` rather than `first`, if it is there.
    fn choice(&mut self, name: &str, first: &str, second: &str) -> Result<Option<bool>> {
        let choose = |given: Given| match given.value.to_ascii_lowercase().replace(['_', ' '], "-") {
            word if word == first || word == second => Ok(word == second),
            _ => Err(given.is_not("one of its choices", format!("write {first} or {second}"))),
        };
        self.take(name).map(choose).transpose()
    }

    fn mode(&mut self, has_sdk_args: bool) -> Result<Mode> {
        let has_jobs = env::text("RUNPOD_WEBHOOK_GET_JOB").is_some() && self.variables.get("PORT_HEALTH").is_none();
        if self.choice("WEIGHTLIFT_RUNPOD_MODE", "load-balancer", "queue")?.unwrap_or(has_jobs || has_sdk_args) {
            return Ok(Mode::Queue(Jobs {
                max_concurrency: self.count("MAX_CONCURRENCY", 30, 100_000)?,
                request_timeout: self.count("REQUEST_TIMEOUT", 3600, u32::MAX)?,
                token_output: self.choice("WEIGHTLIFT_RUNPOD_OUTPUT", "openai", "tokens")?.unwrap_or(false),
                raw_openai_output: self.take("RAW_OPENAI_OUTPUT").map_or(Ok(true), |given| given.switch())?,
                max_batch_size: self.count("DEFAULT_BATCH_SIZE", 50, u32::MAX)?,
                min_batch_size: self.count("MIN_BATCH_SIZE", 1, u32::MAX)?,
                batch_size_growth_factor: self.take("BATCH_SIZE_GROWTH_FACTOR").map_or(Ok(3.0), |it| it.number())?,
            }));
        }
        let port = self.count("PORT", 80, u16::MAX.into())?;
        let health_port = self.count("PORT_HEALTH", port, u16::MAX.into())? as u16;
        let keys = |given: Given| serde_json::from_str(&given.value).unwrap_or(vec![given.value]);
        let keys = self.take("VLLM_API_KEY").map_or(Vec::new(), keys);
        let path = self.take("HEALTH_CHECK_PATH").map_or("ping".into(), |given| given.value);
        Ok(Mode::LoadBalancer {
            port: port as u16,
            health_port,
            keys,
            health_path: format!("/{}", path.trim_start_matches('/')),
        })
    }

    fn cache_dir(&mut self, volume: &Path) -> PathBuf {
        let is_mounted = volume.is_dir() && rustix::fs::access(volume, rustix::fs::Access::WRITE_OK).is_ok();
        let own = env::text("WEIGHTLIFT_CACHE_DIR").map(|_| (env::cache_dir(), "WEIGHTLIFT_CACHE_DIR".into()));
        let given = || self.variables.take("DOWNLOAD_DIR").map(|given| (given.value.into(), given.origin));
        let usual = || match is_mounted {
            true => (volume.join("weightlift"), "the network volume".into()),
            false => (env::cache_dir(), format!("the default, since no volume is at {}", volume.display())),
        };
        let (folder, origin): (PathBuf, String) = own.or_else(given).unwrap_or_else(usual);
        let folder = std::path::absolute(&folder).unwrap_or(folder);
        self.settings.push(("cache".into(), Given::new(folder.to_string_lossy(), origin)));
        folder
    }
}

impl Plan {
    pub(super) async fn new(has_sdk_args: bool) -> Result<Self> {
        let Layers { mut variables, others, unbaked } = Layers::read()?;
        let volume = PathBuf::from(variables.take("BASE_PATH").map_or("/runpod-volume".into(), |given| given.value));
        let Chosen { name, weights, launch } = model::choose(&mut variables, unbaked, &volume).await?;
        for name in ["MAX_MODEL_LEN", "MAX_NUM_BATCHED_TOKENS", "MAX_CPU_LORAS", "MAX_PARALLEL_LOADING_WORKERS"] {
            variables.drop_zero(name);
        }
        speculate(&mut variables)?;
        spread(&mut variables).await?;

        let mut reader =
            Reader { variables, settings: vec![("name".into(), name.clone()), ("weights".into(), weights)] };
        let (cache_dir, mode) = (reader.cache_dir(&volume), reader.mode(has_sdk_args)?);
        let max_wait = Duration::from_secs(reader.count("VLLM_STARTUP_TIMEOUT", 1200, u32::MAX)?.into());
        let (Reader { mut variables, mut settings }, mut args) = (reader, Vec::new());
        let mut pass = |words: Vec<String>, origin: String| {
            settings.push((words[0].clone(), Given::new(words[1..].join(" "), origin)));
            args.extend(words);
        };
        for (name, given) in variables.take_rest() {
            match flags::kind_of(&name).unwrap_or(Kind::Own) {
                Kind::Unused(reason) => variables.ignore(&given.origin, reason),
                Kind::Own => variables.ignore(&given.origin, "it has no use in this mode, or with this model"),
                kind => match flags::words(&name, kind, &given)? {
                    words if words.is_empty() => variables.ignore(&given.origin, "false is vLLM's default"),
                    words => pass(words, given.origin),
                },
            }
        }
        others.into_iter().for_each(|(words, origin)| pass(words, origin));

        let launch = Launch { engine: Some(vllm::ENGINE), args, ..launch };
        let model = ModelSpec { name: name.value, idle: None, preload: true, launch, warnings: Vec::new() };
        variables.ignored.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self { model, mode, cache_dir, max_wait, settings, ignored: variables.ignored })
    }
}

fn speculate(variables: &mut Variables) -> Result<()> {
    const PARTS: [(&str, &str); 5] = [
        ("SPECULATIVE_METHOD", "method"),
        ("SPECULATIVE_MODEL", "model"),
        ("NUM_SPECULATIVE_TOKENS", "num_speculative_tokens"),
        ("NGRAM_PROMPT_LOOKUP_MAX", "prompt_lookup_max"),
        ("NGRAM_PROMPT_LOOKUP_MIN", "prompt_lookup_min"),
    ];
    PARTS[2..].iter().for_each(|(name, _)| variables.drop_zero(name));
    let has = |name| variables.get(name).is_some();
    let obstacle = match (has("SPECULATIVE_CONFIG"), has(PARTS[0].0) || has(PARTS[1].0) || has(PARTS[3].0)) {
        (true, _) => Some("SPECULATIVE_CONFIG overrides it"),
        (false, false) => Some("there is no SPECULATIVE_METHOD or SPECULATIVE_MODEL"),
        (false, true) => None,
    };
    if let Some(reason) = obstacle {
        PARTS.iter().for_each(|(name, _)| variables.drop(name, reason));
        return Ok(());
    }
    let (mut config, mut origins) = (Map::new(), Vec::new());
    for (position, (name, key)) in PARTS.into_iter().enumerate() {
        let Some(given) = variables.take(name) else { continue };
        config.insert(key.into(), if position < 2 { given.value.clone().into() } else { given.whole()?.into() });
        origins.push(given.origin);
    }
    if config.get("model").map_or(!config.contains_key("method"), |model| model == "[ngram]") {
        config.remove("model");
        config.insert("method".into(), "ngram".into());
    }
    variables.set("SPECULATIVE_CONFIG", &serde_json::Value::Object(config).to_string(), &origins.join(", "));
    Ok(())
}

/// Gives the model every GPU, unless it was told how many to take.
async fn spread(variables: &mut Variables) -> Result<()> {
    let listed = || env::text(env::VISIBLE_GPUS).map(|all| all.split(',').filter(|it| !it.starts_with('-')).count());
    let told = || env::text("RUNPOD_GPU_COUNT")?.parse().ok();
    let gpus = memory::gpus().await.map(|gpus| gpus.len()).or_else(listed).or_else(told).unwrap_or(0) as i64;
    let size = |variables: &Variables, name| variables.get(name).map_or(Ok(1), Given::whole).map(|size| size.max(1));
    let each = gpus / size(variables, "PIPELINE_PARALLEL_SIZE")? / size(variables, "DATA_PARALLEL_SIZE")?;
    variables.drop_zero("TENSOR_PARALLEL_SIZE");
    if variables.get("TENSOR_PARALLEL_SIZE").is_none() && each > 1 {
        variables.set("TENSOR_PARALLEL_SIZE", &each.to_string(), &format!("the {gpus} GPUs"));
    }
    if size(variables, "TENSOR_PARALLEL_SIZE")? > 1 {
        variables.drop("MAX_PARALLEL_LOADING_WORKERS", "the ranks load together");
    }
    Ok(())
}
