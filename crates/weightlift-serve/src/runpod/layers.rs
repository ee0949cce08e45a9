//! Gathers the settings from, lowest first: vLLM's YAML file, the environment, the baked file and VLLM_EXTRA_ARGS.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use weightlift::{Error, ErrorCode, Result};

use super::flags::{self, ALIASES, Kind};
use super::variables::{Variables, cleaned};
use crate::config::read_text;
use crate::engines::check_argument;
use crate::env;

const YAML: &str = "VLLM_CONFIG_FILE";
const BAKED: &str = "WEIGHTLIFT_RUNPOD_BAKED";
const EXTRA: &str = "VLLM_EXTRA_ARGS";
/// Flags whose variable does not follow from their name.
const SHORT: [(&str, &str); 5] = [
    ("--api-key", "VLLM_API_KEY"),
    ("-tp", "TENSOR_PARALLEL_SIZE"),
    ("-pp", "PIPELINE_PARALLEL_SIZE"),
    ("-dp", "DATA_PARALLEL_SIZE"),
    ("-q", "QUANTIZATION"),
];

#[derive(Default)]
pub(super) struct Layers {
    pub(super) variables: Variables,
    /// Flags that weightlift does not know, which vLLM gets as they are, each with its origin.
    pub(super) others: Vec<(Vec<String>, String)>,
    /// The model as it was named, if a baked copy has taken its place.
    pub(super) unbaked: Option<String>,
}

pub(super) fn baked_path() -> PathBuf {
    setting(BAKED).unwrap_or("/local_model_args.json".into()).into()
}

fn setting(name: &str) -> Option<String> {
    cleaned(&env::text(name)?).map(String::from)
}

fn canonical(name: &str) -> String {
    let upper = name.trim().trim_start_matches(['-', '\u{feff}']).to_ascii_uppercase().replace('-', "_");
    ALIASES.iter().find(|(alias, _)| *alias == upper).map_or(upper, |(_, name)| (*name).into())
}

fn name_of(flag: &str) -> String {
    SHORT.iter().find(|(short, _)| *short == flag).map_or_else(|| canonical(flag), |(_, name)| (*name).into())
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

impl Layers {
    pub(super) fn read() -> Result<Self> {
        let mut layers = Self::default();
        let usual = || Some("/vllm_config.yaml".to_owned()).filter(|path| Path::new(path).is_file());
        if let Some(path) = setting(YAML).or_else(usual) {
            layers.yaml(&path)?;
        }
        layers.environment();
        layers.baked(&baked_path());
        layers.extra(&env::text(EXTRA).unwrap_or_default())?;
        Ok(layers)
    }

    fn yaml(&mut self, path: &str) -> Result<()> {
        let text = read_text(Path::new(path))?;
        let settings: Option<Map<String, Value>> = serde_saphyr::from_str(&text).map_err(|error| {
            // Its whole message quotes the file, which may hold a token.
            let place = error.location().map(|at| format!(":{}:{}", at.line(), at.column())).unwrap_or_default();
            let hint = "write one `flag: value` on each line, each flag once, with spaces and no tabs before them";
            Error::new(ErrorCode::BadConfig, format!("{path}{place}: this is not YAML that names vLLM's flags"), hint)
        })?;
        for (key, value) in settings.unwrap_or_default() {
            let flag = flags::flag_of(&canonical(&key));
            let name = name_of(&flag);
            let origin = format!("{key} in {path}");
            match (flags::kind_of(&name), &value) {
                (Some(_), _) => self.variables.set(&name, &text_of(&value), &origin),
                (None, Value::Null) => self.variables.ignore(&origin, "it is empty"),
                (None, Value::Bool(true)) => self.pass(vec![flag], origin)?,
                (None, Value::Bool(false)) => self.variables.ignore(&origin, "it is false"),
                (None, Value::Array(items)) => {
                    self.pass([flag].into_iter().chain(items.iter().map(text_of)).collect(), origin)?
                }
                (None, _) => self.pass(vec![flag, text_of(&value)], origin)?,
            }
        }
        Ok(())
    }

    fn pass(&mut self, words: Vec<String>, origin: String) -> Result<()> {
        if let Err(error) = check_argument(&words[0]) {
            let what = error.message();
            let hint = error.hint();
            return Err(Error::new(ErrorCode::BadConfig, format!("{origin}: {what}"), hint));
        }
        self.others.push((words, origin));
        Ok(())
    }

    /// The 2024 worker read names in lower case, so any case will do. Upper case wins, and so does an alias.
    pub(super) fn environment(&mut self) {
        let all =
            std::env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
        let mut all: Vec<(String, String)> = all.collect::<BTreeMap<_, _>>().into_iter().rev().collect();
        all.sort_by_key(|(name, _)| ALIASES.iter().position(|(alias, _)| name.trim().eq_ignore_ascii_case(alias)));
        for (given, value) in all {
            let name = canonical(&given);
            if given == "MODEL" {
                self.variables.ignore(&given, "the model is given in MODEL_NAME");
            } else if flags::kind_of(&name).is_some() {
                self.variables.set(&name, &value, &given);
            } else if let Some(near) = misspelt(&name).filter(|_| ![YAML, BAKED, EXTRA].contains(&given.as_str())) {
                self.variables.ignore(&given, format!("it is not a setting; did you mean {near}?"));
            }
        }
    }

    /// A fault here leaves the model to be fetched, as it would be from an image with nothing baked.
    fn baked(&mut self, path: &Path) {
        let file = path.to_string_lossy();
        if !path.exists() && setting(BAKED).is_none() {
            return;
        }
        let parse = |text: String| {
            serde_json::from_str::<Map<String, Value>>(&text).map_err(|e| format!("it is not a JSON object: {e}"))
        };
        let settings = match read_text(path).map_err(|error| error.message().to_owned()).and_then(parse) {
            Ok(settings) => settings,
            Err(why) => return self.variables.ignore(&file, why),
        };
        for (key, value) in settings {
            let (name, origin, value) = (canonical(&key), format!("{key} in {file}"), text_of(&value));
            let is_hidden = value.trim().starts_with('/') && !Path::new(value.trim()).exists();
            if flags::kind_of(&name).is_none() {
                self.variables.ignore(&origin, "it is not a setting");
            } else if is_hidden && (name != "MODEL" || self.variables.get(&name).is_some()) {
                self.variables.ignore(&origin, format!("{value} is not there; a volume may be mounted over it"));
            } else {
                if name == "MODEL" && cleaned(&value).is_some() {
                    self.unbaked = self.variables.take(&name).map(|given| given.value);
                }
                self.variables.set(&name, &value, &origin);
            }
        }
    }

    fn extra(&mut self, text: &str) -> Result<()> {
        let refuse = |what: &str, hint| Error::new(ErrorCode::BadConfig, format!("{EXTRA} {what}"), hint);
        let words = shlex::split(cleaned(text).unwrap_or_default());
        let words = words.ok_or_else(|| refuse("has a quote that is never closed", "quote its words as in a shell"))?;
        let is_flag = |word: &str| {
            word.strip_prefix('-').is_some_and(|rest| rest.starts_with(|c: char| c == '-' || c.is_alphabetic()))
        };
        for words in words.chunk_by(|_, next| !is_flag(next)) {
            if !is_flag(&words[0]) {
                return Err(refuse("does not start with a flag", "write it like --max-num-seqs 64"));
            }
            let (flag, joined) =
                words[0].split_once('=').map_or((&*words[0], None), |(flag, value)| (flag, Some(value)));
            let values: Vec<_> = joined.into_iter().chain(words[1..].iter().map(String::as_str)).collect();
            let name = name_of(flag);
            let negated = name.strip_prefix("NO_").filter(|name| flags::kind_of(name).is_some());
            let (value, name) = match (negated, &values[..]) {
                (Some(name), _) => ("false".into(), name),
                (None, []) => ("true".into(), &*name),
                (None, [one]) => ((*one).into(), &*name),
                (None, many) => (Value::from(many).to_string(), &*name),
            };
            let origin = format!("{name} in {EXTRA}");
            match flags::kind_of(name) {
                Some(Kind::Switch | Kind::Lone | Kind::Unused(_)) => self.variables.set(name, &value, &origin),
                Some(_) if values.is_empty() => return Err(refuse(&format!("has no value after {flag}"), "add one")),
                Some(_) if name == "MIDDLEWARE" => self.pass(words.to_vec(), EXTRA.into())?,
                Some(_) if name == "PORT" => self.variables.ignore(&origin, "vLLM listens on a private socket"),
                Some(_) => self.variables.set(name, &value, &origin),
                None => self.pass(words.to_vec(), EXTRA.into())?,
            }
        }
        Ok(())
    }
}

/// The setting that a name is nearly, by a bar that other programs' variables do not pass.
fn misspelt(name: &str) -> Option<&'static str> {
    let known = flags::all().filter(|(_, kind)| !matches!(kind, Kind::Unused(_))).map(|(known, _)| known);
    let known = known.chain(ALIASES.map(|(alias, _)| alias)).filter(|known| known.len() >= 10);
    let distances =
        known.map(|known| (strsim::damerau_levenshtein(&name[..name.floor_char_boundary(80)], known), known));
    distances.min().filter(|(distance, known)| *distance <= known.len() / 4).map(|(_, known)| known)
}
