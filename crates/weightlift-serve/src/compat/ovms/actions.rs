//! The flags that look at a repository or edit its files, and serve nothing.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use weightlift::internal::{parse_switch, printable};
use weightlift::{Error, ErrorCode, Result};

use super::flags::{OvmsFlags, invalid};
use super::graph::Servable;
use super::{absolute, config, repository};
use crate::compat::write_atomically;
use crate::config::read_text;
use crate::log;

/// Ends a search that links would lead in a circle.
const MAX_DEPTH: usize = 8;

/// Does what such a flag says. Returns `None` if there is none.
pub(super) fn run(flags: &OvmsFlags, json: bool) -> Option<Result<()>> {
    let is_on = |value: &&str| parse_switch("", value).unwrap_or(true);
    if let Some(value) = flags.add_to_config.as_deref().filter(is_on) {
        Some(add_to_config(flags, value))
    } else if let Some(value) = flags.remove_from_config.as_deref().filter(is_on) {
        Some(remove_from_config(flags, value))
    } else if flags.list_models {
        Some(list_models(flags, json))
    } else {
        flags.configure.then(|| configure(flags))
    }
}

fn list_models(flags: &OvmsFlags, json: bool) -> Result<()> {
    let root = repository::path(flags)?;
    if !root.is_dir() {
        let message = format!("{} is not a folder", root.display());
        return Err(Error::new(ErrorCode::NotFound, message, "check --model_repository_path"));
    }
    let mut names = BTreeSet::new();
    find_models(&root, Path::new(""), &mut names);
    let text: String = match json {
        true => format!("{}\n", json!({"models": names})),
        false => names.iter().map(|name| printable(name) + "\n").collect(),
    };
    // A reader that has left needs no more.
    let _ = std::io::stdout().write_all(text.as_bytes());
    Ok(())
}

/// Adds the paths from `root` of the folders in `inside` that hold a graph or the versions of a classic model.
fn find_models(root: &Path, inside: &Path, names: &mut BTreeSet<String>) {
    for entry in std::fs::read_dir(root.join(inside)).into_iter().flatten().flatten() {
        let name = inside.join(entry.file_name());
        if entry.path().join("graph.pbtxt").is_file() || config::is_classic(&entry.path()) {
            names.insert(name.to_string_lossy().into());
        } else if name.components().count() < MAX_DEPTH {
            find_models(root, &name, names);
        }
    }
}

fn configure(flags: &OvmsFlags) -> Result<()> {
    let folder = flags.model_path.as_deref().ok_or_else(|| invalid("no model is given", "give --model_path"))?;
    let folder = absolute(Path::new(folder));
    let graph = flags.graph.render("./", None)?;
    Servable::new("", folder.clone(), None)
        .model(Some(&graph), None)
        .launch
        .config_error
        .map_or(Ok(()), |failure| Err(Error::new(ErrorCode::InvalidArgument, &failure.message, &failure.hint)))?;
    let path = folder.join("graph.pbtxt");
    write_atomically(&path, &graph)?;
    log::info("", format!("wrote {}", path.display()));
    Ok(())
}

fn add_to_config(flags: &OvmsFlags, value: &str) -> Result<()> {
    let path = config_path(flags, value)?;
    let name = model_name(flags)?;
    let mut file = if path.exists() { read_config(&path)? } else { json!({}) };
    if remove_entries(&mut file.clone(), name) {
        let message = format!("{} has `{name}` already", path.display());
        return Err(invalid(message, "give another --model_name, or use --remove_from_config first"));
    }
    let in_repository = || repository::path(flags).ok().map(|root| root.join(name).to_string_lossy().into_owned());
    let base_path = flags.model_path.clone().or_else(in_repository).unwrap_or(name.into());
    let mut entries = file["model_config_list"].as_array().cloned().unwrap_or_default();
    entries.push(json!({"config": {"name": name, "base_path": base_path}}));
    file["model_config_list"] = entries.into();
    write_config(&path, &file)
}

fn remove_from_config(flags: &OvmsFlags, value: &str) -> Result<()> {
    let path = config_path(flags, value)?;
    let name = model_name(flags)?;
    let mut file = read_config(&path)?;
    if !remove_entries(&mut file, name) {
        let message = format!("{} has no model `{name}`", path.display());
        return Err(Error::new(ErrorCode::NotFound, message, "give one of its names as --model_name"));
    }
    write_config(&path, &file)
}

/// Returns whether the config had a model of this name.
fn remove_entries(file: &mut Value, name: &str) -> bool {
    let mut was_there = false;
    for (list, pointer) in [("model_config_list", "/config/name"), ("mediapipe_config_list", "/name")] {
        if let Some(Value::Array(entries)) = file.get_mut(list) {
            let count = entries.len();
            entries.retain(|entry| entry.pointer(pointer).and_then(Value::as_str).map(str::trim) != Some(name));
            was_there |= entries.len() < count;
        }
    }
    was_there
}

/// `value` is that of the flag. It is a switch in current versions of OVMS, and was the config or its folder before.
fn config_path(flags: &OvmsFlags, value: &str) -> Result<PathBuf> {
    let given = flags.config_path.clone().or(parse_switch("", value).is_err().then(|| value.into()));
    let path = given.or_else(|| repository::path(flags).ok());
    let path = absolute(&path.ok_or_else(|| invalid("no config is given", "give --config_path"))?);
    Ok(if path.is_dir() { path.join("config.json") } else { path })
}

fn model_name(flags: &OvmsFlags) -> Result<&str> {
    flags.checked_model_name()?.ok_or_else(|| invalid("no model is given", "give --model_name"))
}

/// Reads a config that a server would accept.
fn read_config(path: &Path) -> Result<Value> {
    config::read(path)?;
    serde_json::from_str::<serde_json::Map<_, _>>(&read_text(path)?).map(Value::Object).map_err(|error| {
        Error::new(ErrorCode::BadConfig, format!("{}: {error}", path.display()), "write one JSON object there")
    })
}

fn write_config(path: &Path, file: &Value) -> Result<()> {
    // A link to the config stays a link.
    write_atomically(&path.canonicalize().unwrap_or(path.into()), &format!("{file:#}\n"))?;
    log::info("", format!("wrote {}", path.display()));
    Ok(())
}
