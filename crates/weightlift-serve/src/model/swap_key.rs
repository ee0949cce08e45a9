//! Works out which models differ in nothing but the values of their weights, and so can use one engine in turn.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use weightlift::internal::{has_weights_suffix, short_digest};

use super::OpenedModel;
use crate::engines::{Environment, Launch, Model, WeightSwap};
use crate::scheduler::SwapKey;

/// How the names of files start that tell an engine nothing: notes, checksums, and what is left over from training.
const IGNORED_PREFIXES: [&str; 14] = [
    ".",
    "readme",
    "license",
    "notice",
    "sha256sums",
    "weightlift.json",
    "trainer_",
    "train_",
    "training_",
    "eval_",
    "all_results",
    "requirements",
    "events.out.",
    "rng_state",
];
const IGNORED_SUFFIXES: [&str; 9] = [".md", ".pdf", ".png", ".jpg", ".jpeg", ".svg", ".log", ".jsonl", ".onnx"];
/// What tools leave in a config to say who saved it, and from where. Compile caches leave out the same keys, and
/// tests/serve/test_serve_weight_swaps.py holds this list to theirs.
const PROVENANCE: [&str; 5] = ["_name_or_path", "name_or_path", "_commit_hash", "unsloth_version", "unsloth_fixed"];
/// A folder with more than this beside its weights holds other data too, and reading that would delay every start.
const MAX_BYTES: u64 = 256 << 20;
/// The one folder beside a model's config from which a server of text reads.
const TEMPLATES: &str = "additional_chat_templates";

impl OpenedModel {
    /// Returns digests of all that an engine for this model depends on, but for its name and its weights' values.
    /// It is `None` if a file cannot be read, or there is too much to read.
    pub(crate) async fn swap_key(&self, launch: &Launch, model: &Model, swap: &WeightSwap) -> Option<SwapKey> {
        // Listing every field makes whoever adds one decide whether an engine depends on it.
        let Launch {
            args,
            env,
            devices,
            memory,
            restart_key,
            source,
            config_source: _,
            engine: _,
            engine_settings: _,
            adapters: _,
            config_error: _,
        } = launch;
        // The manager's own variables for an engine follow from the rest, but those that it withholds do not.
        let environment = Environment::new(env.clone());
        let settings = (&self.install, &self.cache.dir, args, environment.describe(), devices, memory, restart_key);
        let settings =
            format!("{settings:?}\n{:?}\n{}\n{:?}\n", source.storage, swap.settings, self.checkpoint.format());

        // An argument may name a chat template, a tokenizer or a file of more arguments, which a new engine would read.
        let values = args.iter().map(|arg| arg.split_once('=').map_or(&**arg, |(_, value)| value));
        let named: Vec<_> = values.map(PathBuf::from).collect();
        let (checkpoint, folder) = (self.checkpoint.clone(), model.config_folder.clone());
        let describe = move || {
            let mut tensors: Vec<_> = checkpoint.tensors().iter().collect();
            tensors.sort_by_key(|tensor| tensor.name());
            let mut text = String::new();
            for tensor in tensors {
                let _ = writeln!(text, "{:?}", (tensor.name(), tensor.dtype(), tensor.shape()));
            }
            let mut others = BTreeMap::from([("the engine's settings".into(), short_digest(&settings))]);
            others.extend(describe_path(&folder.join(TEMPLATES), &format!("{TEMPLATES}/"))?);
            others.extend(describe_path(&folder, "")?);
            for (number, path) in (1..).zip(&named).filter(|(_, path)| may_be_read_at_start(path)) {
                others.extend(describe_path(path, &format!("what word {number} of `args` names/"))?);
            }
            Some(SwapKey { tensors: short_digest(&text), others })
        };
        tokio::task::spawn_blocking(describe).await.ok()?
    }
}

/// Returns the digest of a file, or those of a folder's files, each with `prefix` and its name in the folder.
fn describe_path(path: &Path, prefix: &str) -> Option<Vec<(String, String)>> {
    let mut files = vec![(OsString::new(), path.to_owned())];
    if path.is_dir() {
        let names = fs::read_dir(path).ok()?.map(|entry| Some(entry.ok()?.file_name())).collect::<Option<Vec<_>>>()?;
        let names = names.into_iter().filter(|name| may_matter(&name.to_string_lossy().to_ascii_lowercase()));
        files = names.map(|name| (name.clone(), path.join(name))).collect();
    }
    files.retain(|(_, path)| path.is_file());
    let bytes: u64 = files.iter().filter_map(|(_, path)| Some(path.metadata().ok()?.len())).sum();
    if bytes > MAX_BYTES {
        return None;
    }
    let label = |name: &OsString| format!("{prefix}{}", name.as_encoded_bytes().escape_ascii());
    files.iter().map(|(name, path)| Some((label(name).trim_end_matches('/').into(), digest_of_file(path)?))).collect()
}

/// False for a folder that holds no model or tokenizer, such as one of images that requests may name.
fn may_be_read_at_start(path: &Path) -> bool {
    path.is_file()
        || ["config.json", "tokenizer_config.json", "tokenizer.json"].iter().any(|it| path.join(it).is_file())
}

fn may_matter(name: &str) -> bool {
    !has_weights_suffix(name)
        && !name.contains(".index.")
        && !IGNORED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        && !IGNORED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

fn digest_of_file(path: &Path) -> Option<String> {
    let mut bytes = fs::read(path).ok()?;
    if path.to_string_lossy().ends_with("config.json")
        && let Ok(mut config) = serde_json::from_str(&with_finite_numbers(&bytes))
    {
        remove_provenance(&mut config);
        bytes = config.to_string().into_bytes();
    }
    Some(short_digest(&bytes))
}

/// Makes JSON of a config in which Python has written `Infinity` or `NaN`, and keeps those apart from real values.
fn with_finite_numbers(config: &[u8]) -> String {
    str::from_utf8(config).unwrap_or_default().replace("Infinity", "1e308").replace("NaN", "1e307")
}

/// Removes what says where a config came from, which differs between fine-tunes.
fn remove_provenance(config: &mut Value) {
    let Some(fields) = config.as_object_mut() else { return };
    fields.retain(|name, _| !PROVENANCE.contains(&name.as_str()));
    // Its major version decides whether Mistral's tokenizers are corrected.
    if let Some(Value::String(version)) = fields.get_mut("transformers_version") {
        version.truncate(version.find('.').unwrap_or(version.len()));
    }
    fields.values_mut().for_each(remove_provenance);
}
