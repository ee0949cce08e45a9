//! Holds the worker's settings by their upper-case names, with the origin of each, and a list of those ignored.

use std::collections::BTreeMap;

use serde::Serialize;
use weightlift::{Error, ErrorCode, Result};

/// The value of one setting.
#[derive(Clone)]
pub(super) struct Setting {
    pub(super) value: String,
    /// Where it was given, in words for a message, such as `MAX_MODEL_LEN` or `dtype in /vllm_config.yaml`.
    pub(super) origin: String,
    /// The words after its flag in VLLM_EXTRA_ARGS, if it is from there and vLLM is to get them as they are.
    pub(super) verbatim: Option<Vec<String>>,
}

#[derive(Clone, Serialize)]
pub(super) struct IgnoredSetting {
    pub(super) name: String,
    pub(super) reason: String,
}

#[derive(Default)]
pub(super) struct Variables {
    values: BTreeMap<String, Setting>,
    pub(super) ignored: Vec<IgnoredSetting>,
}

/// The settings of which `none`, in lower case, is one of vLLM's choices.
const TAKES_NONE: [&str; 2] = ["CONVERT", "MAMBA_CACHE_MODE"];

/// Removes the space and the quotes that env files and web forms leave around a value.
fn unquoted(value: &str) -> &str {
    let value = value.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let inside = |(open, close)| value.strip_prefix(open)?.strip_suffix(close).filter(|it: &&str| !it.contains(close));
    [('"', '"'), ('\'', '\''), ('“', '”')].into_iter().find_map(inside).map_or(value, str::trim)
}

/// The unquoted value, or `None` for one that means unset: nothing, `None` or `null`.
pub(super) fn cleaned(value: &str) -> Option<&str> {
    Some(unquoted(value)).filter(|value| !["", "none", "null"].contains(&value.to_ascii_lowercase().as_str()))
}

impl Setting {
    pub(super) fn new(value: impl Into<String>, origin: impl Into<String>) -> Self {
        Self { value: value.into(), origin: origin.into(), verbatim: None }
    }

    /// The error for a value that is not what was `expected`. It quotes the value only if too short to be a secret.
    pub(super) fn invalid(&self, expected: &str, hint: impl AsRef<str>) -> Error {
        let shown = if self.value.len() <= 12 { format!(" `{}`, which is", self.value) } else { String::new() };
        Error::new(ErrorCode::BadConfig, format!("{} is{shown} not {expected}", self.origin), hint)
    }

    pub(super) fn boolean(&self) -> Result<bool> {
        // The library's own error would show the value, which may be a secret in the wrong variable.
        weightlift::internal::parse_switch(&self.origin, &self.value)
            .map_err(|_| self.invalid("true or false", "write true, 1, yes or on, or false, 0, no or off"))
    }

    pub(super) fn number(&self) -> Result<f64> {
        let number = self.value.parse::<f64>().ok().filter(|number| number.is_finite());
        number.ok_or_else(|| self.invalid("a number", "write it like 0.9, with a point"))
    }

    /// Also accepts 4096.0, which is how a web form may store 4096.
    pub(super) fn integer(&self) -> Result<i64> {
        let digits = self.value.strip_suffix(".0").unwrap_or(&self.value);
        digits.parse().map_err(|_| self.invalid("a whole number", "write only digits, as in 4096"))
    }

    pub(super) fn json(&self) -> Result<serde_json::Value> {
        serde_json::from_str(&self.value).map_err(|error| self.not_json(&error))
    }

    /// Checks JSON that only vLLM reads, and that may therefore have Python's `Infinity` and `NaN`.
    pub(super) fn check_python_json(&self) -> Result<()> {
        weightlift::internal::parse_config(self.value.as_bytes()).map(drop).map_err(|error| self.not_json(&error))
    }

    fn not_json(&self, error: &serde_json::Error) -> Error {
        let what = format!("JSON (see its column {})", error.column());
        self.invalid(&what, "write it like {\"name\": \"value\"}, with double quotes")
    }
}

impl Variables {
    /// Sets a value. Any different one that it replaces is listed as ignored.
    pub(super) fn set(&mut self, name: &str, value: &str, origin: &str) {
        let is_choice = unquoted(value) == "none" && TAKES_NONE.contains(&name);
        match cleaned(value).or(is_choice.then_some("none")) {
            Some(value) => self.insert(name, Setting::new(value, origin)),
            None => self.ignore(origin, "it is empty or None, and so unset"),
        }
    }

    /// As `set`, with the value as it is.
    pub(super) fn insert(&mut self, name: &str, setting: Setting) {
        if let Some(old) = self.values.remove(name).filter(|old| old.value != setting.value) {
            self.ignore(&old.origin, format!("{} overrides it", setting.origin));
        }
        self.values.insert(name.into(), setting);
    }

    /// Records, for the user, that what was given at `origin` has no effect.
    pub(super) fn ignore(&mut self, origin: &str, reason: impl Into<String>) {
        self.ignored.push(IgnoredSetting { name: origin.into(), reason: reason.into() });
    }

    /// Removes the setting, if it is there, and lists it as ignored.
    pub(super) fn ignore_setting(&mut self, name: &str, reason: &str) {
        if let Some(setting) = self.take(name) {
            self.ignore(&setting.origin, reason);
        }
    }

    /// Ignores the setting if it is zero, which RunPod's templates write where they mean no value.
    pub(super) fn ignore_if_zero(&mut self, name: &str) {
        if self.get(name).is_some_and(|it| it.verbatim.is_none() && it.integer().is_ok_and(|number| number == 0)) {
            self.ignore_setting(name, "0 means unset here");
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<&Setting> {
        self.values.get(name)
    }

    pub(super) fn take(&mut self, name: &str) -> Option<Setting> {
        self.values.remove(name)
    }

    pub(super) fn take_rest(&mut self) -> BTreeMap<String, Setting> {
        std::mem::take(&mut self.values)
    }
}
