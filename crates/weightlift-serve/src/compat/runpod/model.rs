//! Works out from the settings which files vLLM serves, under what name, and with which loader.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use weightlift::internal::is_on_hub;
use weightlift::{Checkpoint, Error, ErrorCode, OpenOptions, Result};

use super::flags;
use super::variables::{Setting, Variables};
use crate::config::resolve_argument;
use crate::engines::{Launch, Source};
use crate::env;

/// vLLM's load formats whose files weightlift's loader reads, each with the loader's `format` if it implies one.
const LOAD_FORMATS: [(&str, Option<&str>); 12] = [
    ("auto", None),
    ("fastsafetensors", None),
    ("hf", None),
    ("instanttensor", None),
    ("mistral", Some("mistral")),
    ("pt", Some("pytorch")),
    ("runai_streamer", None),
    ("runai_streamer_sharded", None),
    ("safetensors", Some("safetensors")),
    ("sharded_state", None),
    ("tensorizer", Some("tensorizer")),
    ("weightlift", None),
];
/// The keys of MODEL_LOADER_EXTRA_CONFIG that weightlift's plugin understands, divided by spaces.
const PLUGIN_OPTIONS: &str = "cache_limit compile_cache concurrency distributed encryption_keyfile extras gds \
                              memory_limit pattern progress shared_cache strict timeout verify whole_tensors";
/// For each S3 credential: tensorizer's variable, tensorizer's option, and weightlift's storage option.
const TENSORIZER_CREDENTIALS: [(&str, &str, &str); 3] = [
    ("S3_ACCESS_KEY_ID", "s3_access_key_id", "access_key_id"),
    ("S3_SECRET_ACCESS_KEY", "s3_secret_access_key", "secret_access_key"),
    ("S3_ENDPOINT_URL", "s3_endpoint", "endpoint_url"),
];

pub(super) struct ChosenModel {
    pub(super) name: Setting,
    /// Where the weights are, for the summary.
    pub(super) weights: Setting,
    pub(super) launch: Launch,
}

/// Takes the settings about the model's files out of `variables`. `volume` is where a network volume would be mounted.
pub(super) async fn choose(
    variables: &mut Variables,
    name_before_baking: Option<String>,
    volume: &Path,
) -> Result<ChosenModel> {
    let mut loader_config = take_loader_config(variables)?;
    if let Some(Value::Object(nested)) = loader_config.remove("tensorizer_config") {
        loader_config.extend(nested);
    }
    let tensorizer_uri = variables.take("TENSORIZER_URI").or_else(|| {
        Some(Setting::new(
            loader_config.remove("tensorizer_uri")?.as_str()?,
            "tensorizer_uri in MODEL_LOADER_EXTRA_CONFIG",
        ))
    });
    let Some(model) = variables.take("MODEL").or(tensorizer_uri.clone()) else {
        let causes = variables.ignored.iter().filter(|it| it.name.contains("MODEL") || it.name.ends_with(".json"));
        let causes: String = causes.map(|it| format!("; {} is ignored: {}", it.name, it.reason)).collect();
        let hint = "set it to a Hub id, a URL such as s3://bucket/prefix, or a folder";
        return Err(Error::new(ErrorCode::BadConfig, format!("MODEL_NAME is not set{causes}"), hint));
    };
    let name = served_name(variables, &model, name_before_baking)?;
    let revision = variables.get("REVISION").map(|setting| setting.value.clone());
    let (mut weights, mut source) = find_in_hub_cache(model, revision, volume).await;
    let mut launch = Launch::default();
    if let Some(tensorizer_uri) = tensorizer_uri {
        let storage = credentials(variables, &mut loader_config, &tensorizer_uri.value);
        launch.env.extend(storage.iter().map(|(name, value)| (format!("AWS_{}", name.to_uppercase()), value.clone())));
        // The manager checks and fetches the first rank's file, and each rank then finds its own.
        let uri = crate::support::regex(r"%0(\d)d")
            .replace(&tensorizer_uri.value, |found: &regex_lite::Captures<'_>| {
                "0".repeat(found[1].parse().unwrap_or(1))
            });
        loader_config.extend(
            (uri != tensorizer_uri.value).then(|| ("source".into(), resolve_argument(&tensorizer_uri.value).into())),
        );
        let config_source =
            std::mem::replace(&mut source, Source { uri: resolve_argument(&uri), storage, ..Source::default() });
        launch.config_source = (weights.value != tensorizer_uri.value).then_some(config_source);
        weights = tensorizer_uri;
    }
    match choose_loader(variables) {
        Loader::Weightlift { format } => {
            source.format = format.map(String::from);
            loader_config.retain(|key, _| {
                let is_known = key == "source" || PLUGIN_OPTIONS.split(' ').any(|known| known == key);
                if !is_known {
                    variables.ignore(&format!("{key} in MODEL_LOADER_EXTRA_CONFIG"), "it is for another loader");
                }
                is_known
            });
        }
        Loader::Builtin => {
            source.format = variables.get("LOAD_FORMAT").filter(|it| it.value == "gguf").map(|it| it.value.clone())
        }
    }
    if !loader_config.is_empty() {
        variables.set(
            "MODEL_LOADER_EXTRA_CONFIG",
            &Value::Object(loader_config).to_string(),
            "MODEL_LOADER_EXTRA_CONFIG",
        );
    }
    launch.env.extend(variables.take("HF_TOKEN").map(|token| ("HF_TOKEN".into(), token.value)));
    launch.adapters = adapters(variables)?;
    let sources = launch.config_source.iter_mut().chain(launch.adapters.values_mut()).chain([&mut source]);
    for source in sources.filter(|source| is_on_hub(source.uri.as_ref())) {
        source.storage.extend(launch.env.get("HF_TOKEN").map(|token| ("token".into(), token.clone())));
    }
    Ok(ChosenModel { name, weights, launch: Launch { source, ..launch } })
}

fn take_loader_config(variables: &mut Variables) -> Result<Map<String, Value>> {
    let Some(setting) = variables.take("MODEL_LOADER_EXTRA_CONFIG") else { return Ok(Map::new()) };
    let object = setting.json()?.as_object().cloned();
    object.ok_or_else(|| setting.invalid("a JSON object", "write it like {\"concurrency\": 32}"))
}

/// The name that clients use: SERVED_MODEL_NAME, or else the model as the user named it, wherever its files are.
fn served_name(variables: &mut Variables, model: &Setting, name_before_baking: Option<String>) -> Result<Setting> {
    let name = if let Some(setting) = variables.take("SERVED_MODEL_NAME") {
        let divided = || setting.value.split(',').map(|name| name.trim().into()).collect();
        let names: Vec<String> = serde_json::from_str(&setting.value).unwrap_or_else(|_| divided());
        if names.len() > 1 {
            variables.ignore(&setting.origin, "a model has one name, so only the first is used");
        }
        Setting::new(names.into_iter().next().unwrap_or_default(), setting.origin)
    } else {
        let folder = model.value.split('/').find_map(|part| part.strip_prefix("models--"));
        // A model that is not from a plain variable may be a baked copy, whose folder is named after its Hub id.
        let may_be_baked = model.origin.contains(" in ");
        let name = name_before_baking.or(folder.filter(|_| may_be_baked).map(|folder| folder.replacen("--", "/", 1)));
        Setting::new(crate::secrets::hide_in_urls(&name.unwrap_or(model.value.clone())), &model.origin)
    };
    if name.value.is_empty() || name.value.starts_with('-') || name.value.contains(char::is_control) {
        return Err(name.invalid("a name for a model", "set SERVED_MODEL_NAME to one line that does not start with -"));
    }
    Ok(name)
}

/// Uses a complete copy of a Hub model in a Hub cache, if there is one, and otherwise the model's own source.
///
/// RunPod keeps such a cache on the network volume, sometimes with the model's name in lower case.
async fn find_in_hub_cache(model: Setting, revision: Option<String>, volume: &Path) -> (Setting, Source) {
    let uri = resolve_argument(&model.value);
    if !is_on_hub(uri.as_ref()) {
        return (model, Source { uri, ..Source::default() });
    }
    let wanted = format!("models--{}", uri.trim_start_matches("hf://").replace('/', "--"));
    let roots = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"].into_iter().filter_map(env::text).map(PathBuf::from);
    let roots = roots.chain([volume.join("huggingface-cache/hub")]);
    let repos = roots.flat_map(|root| std::fs::read_dir(root).into_iter().flatten().flatten());
    for repo in repos.filter(|repo| repo.file_name().eq_ignore_ascii_case(&wanted)) {
        let Some(folder) = snapshot(&repo.path(), revision.as_deref()) else { continue };
        // Another worker may have been stopped half-way through its download.
        if folder.join("config.json").is_file()
            && Checkpoint::open_async(&folder, &OpenOptions::default()).await.is_ok()
        {
            let found = Setting::new(folder.to_string_lossy(), format!("{}, found in the Hub's cache", model.origin));
            return (found.clone(), Source { uri: found.value, ..Source::default() });
        }
    }
    (model, Source { uri, revision, ..Source::default() })
}

/// The folder of `revision` in a cached repository. With no revision, it is that of `main`, or else the only one.
fn snapshot(repo: &Path, revision: Option<&str>) -> Option<PathBuf> {
    let commit = std::fs::read_to_string(repo.join("refs").join(revision.unwrap_or("main"))).ok();
    if let Some(commit) = commit.as_deref().or(revision) {
        return Some(repo.join("snapshots").join(commit.trim()));
    }
    let mut all = std::fs::read_dir(repo.join("snapshots")).ok()?.flatten();
    all.next().filter(|_| all.next().is_none()).map(|only| only.path())
}

/// What reads the weights inside vLLM.
enum Loader {
    /// weightlift's plugin, limited to one format if LOAD_FORMAT implies one.
    Weightlift { format: Option<&'static str> },
    /// One of vLLM's own loaders.
    Builtin,
}

fn choose_loader(variables: &mut Variables) -> Loader {
    let lower = |variables: &Variables, name| variables.get(name).map(|setting| setting.value.to_ascii_lowercase());
    let format = lower(variables, "LOAD_FORMAT");
    let quantization = lower(variables, "QUANTIZATION");
    if [&format, &quantization].iter().any(|it| it.as_deref() == Some("bitsandbytes")) {
        for name in ["LOAD_FORMAT", "QUANTIZATION"] {
            if lower(variables, name).as_deref() != Some("bitsandbytes") {
                variables.set(name, "bitsandbytes", "bitsandbytes, which is both a load format and a quantization");
            }
        }
        return Loader::Builtin;
    }
    let known = LOAD_FORMATS.into_iter().find(|(vllm_name, _)| *vllm_name == format.as_deref().unwrap_or("auto"));
    let Some((_, loader_name)) = known else { return Loader::Builtin };
    if format.is_some_and(|format| format != "weightlift") && loader_name.is_none() {
        variables.ignore_setting("LOAD_FORMAT", "weightlift's loader reads the same files");
    }
    variables.take("LOAD_FORMAT");
    Loader::Weightlift { format: loader_name }
}

/// Takes tensorizer's S3 credentials out of the settings, and returns them as weightlift's storage options.
fn credentials(
    variables: &mut Variables,
    loader_config: &mut Map<String, Value>,
    uri: &str,
) -> BTreeMap<String, String> {
    let mut storage = BTreeMap::new();
    for (variable, option, loader_name) in TENSORIZER_CREDENTIALS.into_iter().filter(|_| uri.starts_with("s3://")) {
        let setting = loader_config.remove(option).and_then(|value| value.as_str().map(String::from));
        if setting.is_some() {
            variables.ignore_setting(variable, &format!("{option} in MODEL_LOADER_EXTRA_CONFIG overrides it"));
        }
        storage
            .extend(setting.or(variables.take(variable).map(|it| it.value)).map(|value| (loader_name.into(), value)));
    }
    storage
}

/// Reads a JSON object or a list of them, each with a `name` and a `path`, or else `name=path` pairs.
fn adapters(variables: &mut Variables) -> Result<BTreeMap<String, Source>> {
    if variables.get("ENABLE_LORA").is_some_and(|setting| setting.boolean().is_ok_and(|on| !on)) {
        variables.ignore_setting("LORA_MODULES", "ENABLE_LORA is false");
    }
    let Some(setting) = variables.take("LORA_MODULES") else { return Ok(BTreeMap::new()) };
    let listed = match setting.value.starts_with(['[', '{']).then(|| setting.json()).transpose()? {
        Some(Value::Array(items)) => items,
        Some(one) => vec![one],
        None => flags::items(&setting.value).into_iter().map(Value::from).collect(),
    };
    let pair = |item: &Value| {
        let item = item.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(item.clone());
        let (name, path) =
            item["name"].as_str().zip(item["path"].as_str()).or_else(|| item.as_str()?.split_once('='))?;
        let is_valid = crate::spec::name_problem(name.trim()).is_none() && !path.trim().is_empty();
        is_valid.then(|| (name.trim().to_owned(), Source { uri: resolve_argument(path.trim()), ..Source::default() }))
    };
    let adapters = listed.iter().map(pair).collect::<Option<BTreeMap<_, _>>>().filter(|all| all.len() == listed.len());
    let hint = "write it like [{\"name\": \"sql\", \"path\": \"org/adapter\"}]";
    let adapters =
        adapters.ok_or_else(|| setting.invalid("a list of adapters, each with a path and a name of its own", hint))?;
    if !adapters.is_empty() {
        variables.take("ENABLE_LORA");
    }
    Ok(adapters)
}
