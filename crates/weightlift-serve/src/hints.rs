//! Rewords the library's hints, which name the options of Python and of `weightlift load`, for users of the manager.
//!
//! Most options are keys of a model's table under the same name, so hints about those need no change.

use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use regex_lite::{Captures, Regex};

/// Each phrase of the library's that cannot be followed here, with what to say in its place.
const REWORDINGS: &[(&str, &str)] = &[
    ("; set `extras` to load that too", ", which the engine is not given unless it asks for it"),
    (
        "say which to load with `shard`, whose world size must be",
        "merge them into one checkpoint; the number of ranks that they were saved for is",
    ),
    ("`shard` has a world size of", "the engine's number of ranks is"),
    (
        "give its `decryption_key` or `passphrase`, or set WEIGHTLIFT_PASSPHRASE",
        "set WEIGHTLIFT_PASSPHRASE in the model's `env`, or give `encryption_keyfile` in --model-loader-extra-config",
    ),
    ("give its `decryption_key`", "give `encryption_keyfile` in --model-loader-extra-config, in the model's `args`"),
    ("text goes in `passphrase`", "text goes in WEIGHTLIFT_PASSPHRASE, in the model's `env`"),
    ("use `stream` or `select` to hold fewer at once, or give", "serve a smaller model, or give"),
    ("use `stream` or `select`, free some memory,", "free some memory,"),
    ("only versioned files are cached; use `weightlift pull`", "serve a copy from `weightlift pull` to fetch it once"),
    ("give --cache-dir, or set WEIGHTLIFT_CACHE_DIR", "set `cache_dir`"),
];

/// The keys that hints name, each with the variable, if any, that does the same without a config file.
const KEYS: &[(&str, Option<&str>)] = &[
    ("cache_dir", Some("WEIGHTLIFT_CACHE_DIR")),
    ("cache_limit", Some("WEIGHTLIFT_CACHE_LIMIT")),
    ("concurrency", Some("WEIGHTLIFT_CONCURRENCY")),
    ("shared_cache", Some("WEIGHTLIFT_SHARED_CACHE")),
    ("timeout", Some("WEIGHTLIFT_TIMEOUT")),
    ("verify", Some("WEIGHTLIFT_VERIFY")),
    ("devices", None),
    ("format", None),
    ("memory", None),
    ("revision", None),
    ("storage_options", None),
    ("subfolder", None),
    ("variant", None),
];
const NEEDS_CONFIG: &str = "(a key of the file for `weightlift serve --config`)";
/// A model's `env` does not reach the manager's own reads, and its `storage_options` take the place of these variables.
const ABOUT_VARIABLES: &str = "; such variables are the manager's own, and the model's `storage_options` override them";

/// Whether the models come from a TOML file. One process has one setup, and errors are made everywhere in it.
static HAS_CONFIG_FILE: AtomicBool = AtomicBool::new(false);

static STORAGE_OPTION: LazyLock<Regex> = LazyLock::new(|| {
    crate::support::regex(r"the storage options? `(\w+)`(?: and `(\w+)`|; for a public one, `(\w+)`)?")
});
static STORE_VARIABLE: LazyLock<Regex> = LazyLock::new(|| crate::support::regex(r"\b(AWS_|AZURE_|GOOGLE_|HF_TOKEN)"));
static KEY: LazyLock<Regex> = LazyLock::new(|| crate::support::regex(r"`(\w+)(?:\.\w+)?`"));

pub(crate) fn set_has_config_file() {
    HAS_CONFIG_FILE.store(true, Relaxed);
}

/// Rewords a hint or a warning. Rewording its result changes nothing more.
pub(crate) fn reword(text: &str) -> String {
    reword_for(text, HAS_CONFIG_FILE.load(Relaxed))
}

/// With a config file, storage options are named as its keys. Without one, each key gives way to its variable, or else
/// to a note that it needs such a file.
fn reword_for(text: &str, has_config_file: bool) -> String {
    let text = REWORDINGS.iter().fold(text.to_owned(), |text, (phrase, reworded)| text.replace(phrase, reworded));
    let text = STORAGE_OPTION.replace_all(&text, |found: &Captures<'_>| {
        let second = found.get(2).map(|name| format!(" and `storage_options.{}`", name.as_str()));
        let other = found.get(3).map(|name| format!("; for a public one, `storage_options.{}`", name.as_str()));
        format!("`storage_options.{}`{}", &found[1], second.or(other).unwrap_or_default())
    });
    if has_config_file && STORE_VARIABLE.is_match(&text) && !text.contains(ABOUT_VARIABLES) {
        return format!("{text}{ABOUT_VARIABLES}");
    }
    if has_config_file || text.contains(NEEDS_CONFIG) {
        return text.into();
    }
    let mut is_explained = false;
    let reword_key = |found: &Captures<'_>| match KEYS.iter().find(|(key, _)| *key == &found[1]) {
        Some((_, Some(variable))) => (*variable).into(),
        Some((_, None)) if !std::mem::replace(&mut is_explained, true) => format!("{} {NEEDS_CONFIG}", &found[0]),
        _ => found[0].into(),
    };
    KEY.replace_all(&text, reword_key).into()
}
