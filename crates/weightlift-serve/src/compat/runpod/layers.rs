//! Gathers the settings from four places, each of which overrides those before it: vLLM's YAML file, the environment,
//! the file that `weightlift runpod bake` wrote into the image, and VLLM_EXTRA_ARGS.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use weightlift::{Error, ErrorCode, Result};

use super::flags::{self, ALIASES, VariableKind};
use super::variables::{Setting, Variables, cleaned};
use crate::config::read_text;
use crate::engines::check_argument;
use crate::env;

const YAML_FILE_VARIABLE: &str = "VLLM_CONFIG_FILE";
const BAKED_FILE_VARIABLE: &str = "WEIGHTLIFT_RUNPOD_BAKED";
const EXTRA_ARGS_VARIABLE: &str = "VLLM_EXTRA_ARGS";
const LAYER_VARIABLES: [&str; 3] = [YAML_FILE_VARIABLE, BAKED_FILE_VARIABLE, EXTRA_ARGS_VARIABLE];
const PRIVATE_SOCKET: &str = "vLLM listens on a private socket";
/// vLLM's settings that choose the files and their loader, and that weightlift therefore reads first.
const READ_BY_THE_LOADER: [&str; 3] = ["LOAD_FORMAT", "MODEL_LOADER_EXTRA_CONFIG", "REVISION"];
/// Flags whose variable does not follow from their name.
const IRREGULAR_FLAGS: [(&str, &str); 5] = [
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
    pub(super) unknown_flags: Vec<(Vec<String>, String)>,
    /// The model as it was named, if a baked copy has taken its place.
    pub(super) name_before_baking: Option<String>,
}

pub(super) fn baked_path() -> PathBuf {
    read_variable(BAKED_FILE_VARIABLE).unwrap_or("/local_model_args.json".into()).into()
}

/// The cleaned value of an environment variable.
fn read_variable(name: &str) -> Option<String> {
    cleaned(&env::text(name)?).map(String::from)
}

/// The setting's own name in upper case, given an alias or any spelling of it.
fn canonical_name(name: &str) -> String {
    let upper = name.trim().trim_start_matches(['-', '\u{feff}']).to_ascii_uppercase().replace('-', "_");
    ALIASES.iter().find(|(alias, _)| *alias == upper).map_or(upper, |(_, name)| (*name).into())
}

fn variable_of_flag(flag: &str) -> String {
    IRREGULAR_FLAGS
        .iter()
        .find(|(short, _)| *short == flag)
        .map_or_else(|| canonical_name(flag), |(_, name)| (*name).into())
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

impl Layers {
    pub(super) fn read() -> Result<Self> {
        let mut layers = Self::default();
        let usual = || Some("/vllm_config.yaml".to_owned()).filter(|path| Path::new(path).is_file());
        if let Some(path) = read_variable(YAML_FILE_VARIABLE).or_else(usual) {
            layers.add_yaml(&path)?;
        }
        layers.add_environment();
        layers.add_baked(&baked_path());
        layers.add_extra_args(&env::text(EXTRA_ARGS_VARIABLE).unwrap_or_default())?;
        Ok(layers)
    }

    fn add_yaml(&mut self, path: &str) -> Result<()> {
        let text = read_text(Path::new(path))?;
        let settings: Option<Map<String, Value>> = serde_saphyr::from_str(&text).map_err(|error| {
            // The parser's own message quotes the file, which may hold a token, so only its position is used.
            let place = error.location().map(|at| format!(":{}:{}", at.line(), at.column())).unwrap_or_default();
            let hint = "write one `flag: value` on each line, each flag once, with spaces and no tabs before them";
            Error::new(ErrorCode::BadConfig, format!("{path}{place}: this is not YAML that names vLLM's flags"), hint)
        })?;
        for (key, value) in settings.unwrap_or_default() {
            let flag = flags::flag_of(&canonical_name(&key));
            let name = variable_of_flag(&flag);
            let origin = format!("{key} in {path}");
            match (flags::kind_of(&name), &value) {
                _ if name == "PORT" => self.variables.ignore(&origin, PRIVATE_SOCKET),
                (_, Value::Array(items)) if items.is_empty() => self.variables.ignore(&origin, "it is empty"),
                (Some(_), _) => self.variables.set(&name, &text_of(&value), &origin),
                (None, Value::Null) => self.variables.ignore(&origin, "it is empty"),
                (None, Value::Bool(true)) => self.pass_through(vec![flag], origin)?,
                (None, Value::Bool(false)) => self.variables.ignore(&origin, "it is false"),
                (None, Value::Array(items)) => {
                    self.pass_through([flag].into_iter().chain(items.iter().map(text_of)).collect(), origin)?
                }
                (None, _) => self.pass_through(vec![flag, text_of(&value)], origin)?,
            }
        }
        Ok(())
    }

    /// Keeps a flag that weightlift does not know, and its values, for vLLM.
    fn pass_through(&mut self, words: Vec<String>, origin: String) -> Result<()> {
        if let Err(error) = check_argument(&words[0]) {
            return Err(Error::new(ErrorCode::BadConfig, format!("{origin}: {}", error.message()), error.hint()));
        }
        self.unknown_flags.push((words, origin));
        Ok(())
    }

    /// Names may be in any case, since the 2024 worker read them in lower case. Where one setting is given twice, an
    /// alias overrides its own name, and upper case overrides lower.
    pub(super) fn add_environment(&mut self) {
        let all =
            std::env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
        let mut all: Vec<(String, String)> = all.collect::<BTreeMap<_, _>>().into_iter().rev().collect();
        all.sort_by_key(|(name, _)| ALIASES.iter().position(|(alias, _)| name.trim().eq_ignore_ascii_case(alias)));
        for (spelling, value) in all {
            let name = canonical_name(&spelling);
            if spelling == "MODEL" {
                self.variables.ignore(&spelling, "the model is given in MODEL_NAME");
            } else if flags::kind_of(&name).is_some() {
                self.variables.set(&name, &value, &spelling);
            } else if LAYER_VARIABLES.contains(&spelling.as_str()) {
                if cleaned(&value).is_none() {
                    self.variables.ignore(&spelling, "it is empty or None, and so unset");
                }
            } else if flags::is_other_flag(&name) {
                let flag = flags::flag_of(&name);
                self.variables.ignore(&spelling, format!("it is not a setting; put {flag} in {EXTRA_ARGS_VARIABLE}"));
            } else if let Some(near) = likely_intended(&name) {
                self.variables.ignore(&spelling, format!("it is not a setting; did you mean {near}?"));
            }
        }
    }

    /// A problem with the baked file is not an error. The model is then fetched, as for an image with nothing baked.
    fn add_baked(&mut self, path: &Path) {
        let file = path.to_string_lossy();
        if !path.exists() && read_variable(BAKED_FILE_VARIABLE).is_none() {
            return;
        }
        let parse = |text: String| {
            serde_json::from_str::<Map<String, Value>>(&text).map_err(|e| format!("it is not a JSON object: {e}"))
        };
        let settings = match read_text(path).map_err(|error| error.message().to_owned()).and_then(parse) {
            Ok(settings) => settings,
            Err(reason) => return self.variables.ignore(&file, reason),
        };
        for (key, value) in settings {
            let name = canonical_name(&key);
            let origin = format!("{key} in {file}");
            let value = text_of(&value);
            let is_missing_path = value.trim().starts_with('/') && !Path::new(value.trim()).exists();
            if flags::kind_of(&name).is_none() {
                self.variables.ignore(&origin, "it is not a setting");
            } else if is_missing_path && (name != "MODEL" || self.variables.get(&name).is_some()) {
                self.variables.ignore(&origin, format!("{value} is not there; a volume may be mounted over it"));
            } else {
                if name == "MODEL" && cleaned(&value).is_some() {
                    self.name_before_baking = self.variables.take(&name).map(|setting| setting.value);
                }
                self.variables.set(&name, &value, &origin);
            }
        }
    }

    fn add_extra_args(&mut self, text: &str) -> Result<()> {
        let refuse = |what: &str, hint| Error::new(ErrorCode::BadConfig, format!("{EXTRA_ARGS_VARIABLE} {what}"), hint);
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
            let name = variable_of_flag(flag);
            let negated = name.strip_prefix("NO_").filter(|name| flags::kind_of(name).is_some());
            let (value, name) = match (negated, &values[..]) {
                (Some(name), _) => ("false".into(), name),
                (None, []) => ("true".into(), &*name),
                (None, [one]) => ((*one).into(), &*name),
                (None, many) => (Value::from(many).to_string(), &*name),
            };
            let origin = format!("{name} in {EXTRA_ARGS_VARIABLE}");
            match flags::kind_of(name) {
                Some(VariableKind::Switch | VariableKind::SwitchWithoutNegation | VariableKind::Unused(_)) => {
                    self.variables.set(name, &value, &origin)
                }
                Some(_) if values.is_empty() => return Err(refuse(&format!("has no value after {flag}"), "add one")),
                Some(_) if name == "MIDDLEWARE" => self.pass_through(words.to_vec(), EXTRA_ARGS_VARIABLE.into())?,
                Some(_) if name == "PORT" => self.variables.ignore(&origin, PRIVATE_SOCKET),
                Some(kind) if kind == VariableKind::Internal || READ_BY_THE_LOADER.contains(&name) => {
                    self.variables.set(name, &value, &origin)
                }
                Some(_) => {
                    let verbatim = Some(values.into_iter().map(String::from).collect());
                    self.variables.insert(name, Setting { value, origin, verbatim })
                }
                None => self.pass_through(words.to_vec(), EXTRA_ARGS_VARIABLE.into())?,
            }
        }
        Ok(())
    }
}

/// The setting of which `name` is probably a misspelling. Only long names and close matches count, so that other
/// programs' variables are not reported.
fn likely_intended(name: &str) -> Option<&'static str> {
    let known = flags::all().filter(|(_, kind)| !matches!(kind, VariableKind::Unused(_))).map(|(known, _)| known);
    let known: Vec<_> = known.chain(ALIASES.map(|(alias, _)| alias)).chain(LAYER_VARIABLES).collect();
    // Some versions of the worker read their settings with a prefix.
    let bare = name.strip_prefix("VLLM_RUNPOD_").or(name.strip_prefix("VLLM_"));
    if let Some(known) = known.iter().find(|known| Some(**known) == bare) {
        return Some(known);
    }
    let known = known.into_iter().filter(|known| known.len() >= 10);
    let distances =
        known.map(|known| (strsim::damerau_levenshtein(&name[..name.floor_char_boundary(80)], known), known));
    distances.min().filter(|(distance, known)| *distance <= known.len() / 4).map(|(_, known)| known)
}
