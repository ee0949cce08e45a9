//! Reads the keys that say where a model's or an adapter's files are, and how to reach them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use regex_lite::Regex;
use weightlift::Result;
use weightlift::internal::{StorageOptionKind, parse_switch, storage_option, store_of};

use super::document::TomlEntry;
use crate::engines::Source;
use crate::{env, secrets};

/// The keys that `read_key` knows.
const KEYS: [&str; 9] =
    ["source", "revision", "subfolder", "variant", "format", "storage_options", "timeout", "concurrency", "verify"];

/// The ways in which shells and other programs' configs refer to a variable.
static INTERPOLATION: LazyLock<Regex> =
    LazyLock::new(|| crate::support::regex(r"^(\$\{[\w.:-]+\}|\$[A-Z_][A-Z0-9_]*|%\w+%|(os\.environ/|env:)\w+)$"));
static VARIABLE_NAME: LazyLock<Regex> = LazyLock::new(|| crate::support::regex(r"^[A-Z_][A-Z0-9_]*$"));

/// Applies `entry` to `source`, and returns whether its key is one of a source's.
pub(super) fn read_key(source: &mut Source, entry: &TomlEntry<'_>, folder: &Path) -> Result<bool> {
    match entry.key {
        "source" => source.uri = super::resolve_source(entry.text()?, folder),
        "revision" => source.revision = Some(entry.text()?.into()),
        "subfolder" => source.subfolder = Some(entry.text()?.into()),
        "variant" => source.variant = Some(entry.text()?.into()),
        "format" => source.format = Some(entry.text()?.to_ascii_lowercase()),
        "storage_options" => source.storage = storage_options(entry, folder)?,
        "timeout" => source.timeout = Some(entry.nonzero_duration()?),
        "concurrency" => source.concurrency = Some(entry.number(1, 1024)? as usize),
        "verify" => source.verify = Some(entry.boolean()?),
        _ => return Ok(false),
    }
    Ok(true)
}

/// Reads an adapter, which is a source or a table of a source's keys. What it does not set, it takes from its `model`.
///
/// It takes the storage options only if it is in the same kind of store, so that no token goes to another server.
pub(super) fn adapter(entry: &TomlEntry<'_>, model: &Source, folder: &Path) -> Result<Source> {
    let Source { timeout, concurrency, verify, .. } = *model;
    let mut source = Source { timeout, concurrency, verify, ..Source::default() };
    let keys = if entry.is_table() { entry.table()? } else { Vec::new() };
    if !entry.is_table() {
        source.uri = super::resolve_source(entry.text()?, folder);
    }
    for key in &keys {
        if !read_key(&mut source, key, folder)? {
            return Err(key.unknown_key(&format!("in the adapter `{}`", entry.key), &KEYS));
        }
    }
    if source.uri.is_empty() {
        let hint = "add one, such as source = \"hf://org/adapter\"";
        return Err(entry.key_error(format!("the adapter `{}` has no `source`", entry.key), hint));
    }
    if keys.iter().all(|key| key.key != "storage_options")
        && store_of(source.uri.as_ref()) == store_of(model.uri.as_ref())
    {
        source.storage = model.storage.clone();
    }
    Ok(source)
}

/// Returns the options by their canonical names.
fn storage_options(table: &TomlEntry<'_>, folder: &Path) -> Result<BTreeMap<String, String>> {
    if !table.is_table() {
        return Err(table.value_error("`storage_options` must be a table", "write it like { region = \"eu-west-1\" }"));
    }
    let mut options = BTreeMap::new();
    for entry in table.table()? {
        let (name, kind) = storage_option(entry.key).map_err(|error| entry.key_error(error.message(), error.hint()))?;
        let is_secret = kind == StorageOptionKind::Secret;
        let mut value = if entry.is_table() { from_variable(&entry, is_secret)? } else { literal(&entry)? };
        if kind == StorageOptionKind::Switch && parse_switch(name, &value).is_err() {
            return Err(entry.value_error(format!("`{}` must be true or false", entry.key), "write it like true"));
        }
        if name == "ca_bundle" || (name == "credentials" && value.ends_with(".json")) {
            value = super::resolve_path(&value, folder).to_string_lossy().into();
        } else if is_secret {
            secrets::register(&value);
        }
        if options.insert(name.to_owned(), value).is_some() {
            return Err(entry.key_error(format!("the storage option `{name}` is given twice"), "give it once"));
        }
    }
    Ok(options)
}

fn literal(entry: &TomlEntry<'_>) -> Result<String> {
    let value = entry.scalar()?.trim();
    if value.is_empty() {
        return Err(entry.value_error(format!("`{}` is empty", entry.key), "give it a value, or remove it"));
    }
    if INTERPOLATION.is_match(value) {
        let message = format!("`{}` seems to name a variable, and text is taken as it is", entry.key);
        return Err(entry.value_error(message, format!("write {} = {{ env = \"NAME\" }}", entry.key)));
    }
    Ok(value.into())
}

/// Reads `{ env = "NAME" }`. The variable of a secret is withheld from the engines from then on.
fn from_variable(entry: &TomlEntry<'_>, is_secret: bool) -> Result<String> {
    let keys = entry.table()?;
    let reference = match &keys[..] {
        [only] if only.key == "env" => only,
        _ => {
            let message = format!("`{}` must be text, or a table with only `env`", entry.key);
            return Err(entry.value_error(message, "write it like { env = \"NAME\" }"));
        }
    };
    let name = reference.text()?;
    let Some(value) = env::text(name) else {
        // Anything else may be the secret itself, written in the wrong place.
        let is_name = VARIABLE_NAME.is_match(name) && (name.contains('_') || name.len() < 16);
        let variable = if is_name { format!("the variable {name}") } else { "the variable".into() };
        let message = format!("{variable} for `{}` is not set, or is empty", entry.key);
        let hint = "give the bare name of a variable that the manager was started with";
        return Err(reference.value_error(message, hint));
    };
    if is_secret {
        env::withhold(name);
    }
    Ok(value)
}
