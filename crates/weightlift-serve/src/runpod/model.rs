//! Which files vLLM serves, under what name, and how they reach it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use weightlift::{Checkpoint, Error, ErrorCode, OpenOptions, Result};

use super::flags;
use super::variables::{Given, Variables};
use crate::env;
use crate::spec::{Launch, Source};

/// The load formats whose files weightlift reads, with its own name for them where they name one.
const OURS: [(&str, Option<&str>); 12] = [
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
/// What the plugin takes of other loaders' extra config.
const EXTRA: &str = "cache_limit concurrency distributed encryption_keyfile extras gds memory_limit pattern progress \
                     strict timeout verify";
/// tensorizer's names for them as variables and as options, and then ours.
const CREDENTIALS: [(&str, &str, &str); 3] = [
    ("S3_ACCESS_KEY_ID", "s3_access_key_id", "access_key_id"),
    ("S3_SECRET_ACCESS_KEY", "s3_secret_access_key", "secret_access_key"),
    ("S3_ENDPOINT_URL", "s3_endpoint", "endpoint_url"),
];

pub(super) struct Chosen {
    pub(super) name: Given,
    pub(super) weights: Given,
    pub(super) launch: Launch,
}

/// The Hub's oldest models have no owner in their names.
pub(super) fn here(text: &str) -> String {
    if !text.contains(['/', '~']) && !text.starts_with('.') && !Path::new(text).exists() {
        return format!("hf://{text}");
    }
    crate::config::resolve_source(text, &std::env::current_dir().unwrap_or_default())
}

pub(super) fn is_on_hub(uri: &str) -> bool {
    uri.starts_with("hf://") || !(uri.starts_with('/') || uri.contains("://"))
}

/// `unbaked` is the model's name from before it was baked, and `volume` is where a network volume would be.
pub(super) async fn choose(variables: &mut Variables, unbaked: Option<String>, volume: &Path) -> Result<Chosen> {
    let mut extra = extra_config(variables)?;
    if let Some(Value::Object(nested)) = extra.remove("tensorizer_config") {
        extra.extend(nested);
    }
    let tensors = variables.take("TENSORIZER_URI").or_else(|| {
        Some(Given::new(extra.remove("tensorizer_uri")?.as_str()?, "tensorizer_uri in MODEL_LOADER_EXTRA_CONFIG"))
    });
    let Some(model) = variables.take("MODEL").or(tensors.clone()) else {
        let causes = variables.ignored.iter().filter(|it| it.name.contains("MODEL") || it.name.ends_with(".json"));
        let causes: String = causes.map(|it| format!("; {} is ignored: {}", it.name, it.reason)).collect();
        let hint = "set it to a Hub id, a URL such as s3://bucket/prefix, or a folder";
        return Err(Error::new(ErrorCode::BadConfig, format!("MODEL_NAME is not set{causes}"), hint));
    };
    let name = name(variables, &model, unbaked)?;
    let revision = variables.get("REVISION").map(|given| given.value.clone());
    let (mut weights, mut source) = locate(model, revision, volume).await;
    let mut launch = Launch::default();
    if let Some(tensors) = tensors {
        let storage = credentials(variables, &mut extra, &tensors.value);
        launch.env.extend(storage.iter().map(|(name, value)| (format!("AWS_{}", name.to_uppercase()), value.clone())));
        // The manager checks and fetches the first rank's file, and each rank then finds its own.
        let uri = crate::regex(r"%0(\d)d")
            .replace(&tensors.value, |found: &regex_lite::Captures<'_>| "0".repeat(found[1].parse().unwrap_or(1)));
        extra.extend((uri != tensors.value).then(|| ("source".into(), here(&tensors.value).into())));
        let described = std::mem::replace(&mut source, Source { uri: here(&uri), storage, ..Source::default() });
        (launch.config_source, weights) = ((weights.value != tensors.value).then_some(described), tensors);
    }
    match load_format(variables) {
        Some(format) => {
            source.format = format.map(String::from);
            extra.retain(|key, _| {
                let is_known = key == "source" || EXTRA.split(' ').any(|known| known == key);
                if !is_known {
                    variables.ignore(&format!("{key} in MODEL_LOADER_EXTRA_CONFIG"), "it is for another loader");
                }
                is_known
            });
        }
        None => source.format = variables.get("LOAD_FORMAT").filter(|it| it.value == "gguf").map(|it| it.value.clone()),
    }
    if !extra.is_empty() {
        variables.set("MODEL_LOADER_EXTRA_CONFIG", &Value::Object(extra).to_string(), "MODEL_LOADER_EXTRA_CONFIG");
    }
    launch.env.extend(variables.take("HF_TOKEN").map(|token| ("HF_TOKEN".into(), token.value)));
    launch.adapters = adapters(variables)?;
    let sources = launch.config_source.iter_mut().chain(launch.adapters.values_mut()).chain([&mut source]);
    for source in sources.filter(|source| is_on_hub(&source.uri)) {
        source.storage.extend(launch.env.get("HF_TOKEN").map(|token| ("token".into(), token.clone())));
    }
    Ok(Chosen { name, weights, launch: Launch { source, ..launch } })
}

fn extra_config(variables: &mut Variables) -> Result<Map<String, Value>> {
    let Some(given) = variables.take("MODEL_LOADER_EXTRA_CONFIG") else { return Ok(Map::new()) };
    let object = given.json()?.as_object().cloned();
    object.ok_or_else(|| given.is_not("a JSON object", "write it like {\"concurrency\": 32}"))
}

/// Clients know the model by the name that it was given, wherever its files turn out to be.
fn name(variables: &mut Variables, model: &Given, unbaked: Option<String>) -> Result<Given> {
    let name = if let Some(given) = variables.take("SERVED_MODEL_NAME") {
        let divided = || given.value.split(',').map(|name| name.trim().into()).collect();
        let names: Vec<String> = serde_json::from_str(&given.value).unwrap_or_else(|_| divided());
        if names.len() > 1 {
            variables.ignore(&given.origin, "a model has one name, so only the first is used");
        }
        Given::new(names.into_iter().next().unwrap_or_default(), given.origin)
    } else {
        let folder = model.value.split('/').find_map(|part| part.strip_prefix("models--"));
        let is_baked = model.origin.contains(" in ");
        let name = unbaked.or(folder.filter(|_| is_baked).map(|folder| folder.replacen("--", "/", 1)));
        Given::new(crate::secrets::hide_in_urls(&name.unwrap_or(model.value.clone())), &model.origin)
    };
    if name.value.is_empty() || name.value.starts_with('-') || name.value.contains(char::is_control) {
        return Err(name.is_not("a name for a model", "set SERVED_MODEL_NAME to one line that does not start with -"));
    }
    Ok(name)
}

/// RunPod puts the models that it caches on the volume, sometimes under a name in lower case.
async fn locate(model: Given, revision: Option<String>, volume: &Path) -> (Given, Source) {
    let uri = here(&model.value);
    if !is_on_hub(&uri) {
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
            let found = Given::new(folder.to_string_lossy(), format!("{}, found in the Hub's cache", model.origin));
            return (found.clone(), Source { uri: found.value, ..Source::default() });
        }
    }
    (model, Source { uri, revision, ..Source::default() })
}

fn snapshot(repo: &Path, revision: Option<&str>) -> Option<PathBuf> {
    let commit = std::fs::read_to_string(repo.join("refs").join(revision.unwrap_or("main"))).ok();
    if let Some(commit) = commit.as_deref().or(revision) {
        return Some(repo.join("snapshots").join(commit.trim()));
    }
    let mut all = std::fs::read_dir(repo.join("snapshots")).ok()?.flatten();
    all.next().filter(|_| all.next().is_none()).map(|only| only.path())
}

/// `None` if the files are left to one of vLLM's own loaders.
fn load_format(variables: &mut Variables) -> Option<Option<&'static str>> {
    let lower = |variables: &Variables, name| variables.get(name).map(|given| given.value.to_ascii_lowercase());
    let (format, quantization) = (lower(variables, "LOAD_FORMAT"), lower(variables, "QUANTIZATION"));
    if [&format, &quantization].iter().any(|it| it.as_deref() == Some("bitsandbytes")) {
        for name in ["LOAD_FORMAT", "QUANTIZATION"] {
            if lower(variables, name).as_deref() != Some("bitsandbytes") {
                variables.set(name, "bitsandbytes", "bitsandbytes, which is both a load format and a quantization");
            }
        }
        return None;
    }
    let (_, ours) = OURS.into_iter().find(|(theirs, _)| *theirs == format.as_deref().unwrap_or("auto"))?;
    if format.is_some_and(|format| format != "weightlift") && ours.is_none() {
        variables.drop("LOAD_FORMAT", "weightlift's loader reads the same files");
    }
    variables.take("LOAD_FORMAT");
    Some(ours)
}

fn credentials(variables: &mut Variables, extra: &mut Map<String, Value>, uri: &str) -> BTreeMap<String, String> {
    let mut storage = BTreeMap::new();
    for (variable, option, ours) in CREDENTIALS.into_iter().filter(|_| uri.starts_with("s3://")) {
        let given = extra.remove(option).and_then(|value| value.as_str().map(String::from));
        storage.extend(given.or(variables.take(variable).map(|it| it.value)).map(|value| (ours.into(), value)));
    }
    storage
}

/// Reads a JSON object or a list of them, each with a `name` and a `path`, or else `name=path` pairs.
fn adapters(variables: &mut Variables) -> Result<BTreeMap<String, Source>> {
    if variables.get("ENABLE_LORA").is_some_and(|given| given.switch().is_ok_and(|on| !on)) {
        variables.drop("LORA_MODULES", "ENABLE_LORA is false");
    }
    let Some(given) = variables.take("LORA_MODULES") else { return Ok(BTreeMap::new()) };
    let listed = match given.value.starts_with(['[', '{']).then(|| given.json()).transpose()? {
        Some(Value::Array(items)) => items,
        Some(one) => vec![one],
        None => flags::items(&given.value).into_iter().map(Value::from).collect(),
    };
    let pair = |item: &Value| {
        let item = item.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(item.clone());
        let (name, path) =
            item["name"].as_str().zip(item["path"].as_str()).or_else(|| item.as_str()?.split_once('='))?;
        let is_sound = crate::spec::name_problem(name.trim()).is_none() && !path.trim().is_empty();
        is_sound.then(|| (name.trim().to_owned(), Source { uri: here(path.trim()), ..Source::default() }))
    };
    let adapters = listed.iter().map(pair).collect::<Option<BTreeMap<_, _>>>().filter(|all| all.len() == listed.len());
    let hint = "write it like [{\"name\": \"sql\", \"path\": \"org/adapter\"}]";
    let adapters =
        adapters.ok_or_else(|| given.is_not("a list of adapters, each with a path and a name of its own", hint))?;
    if !adapters.is_empty() {
        variables.take("ENABLE_LORA");
    }
    Ok(adapters)
}
