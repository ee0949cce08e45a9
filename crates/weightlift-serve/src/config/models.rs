//! Reads the `[models]` and `[engines]` tables.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::Duration;

use weightlift::Result;

use super::document::TomlEntry;
use super::source;
use crate::engines;
use crate::engines::{Engine, EngineSettings, Launch};
use crate::spec::{ModelSpec, name_problem};

pub(super) const KEYS: [&str; 20] = [
    "source",
    "revision",
    "subfolder",
    "variant",
    "format",
    "storage_options",
    "timeout",
    "concurrency",
    "verify",
    "engine",
    "args",
    "env",
    "idle",
    "preload",
    "pinned",
    "disabled",
    "aliases",
    "devices",
    "memory",
    "adapters",
];
const DEFAULT_IDLE: Duration = Duration::from_secs(300);

pub(super) fn read_engines(entries: &[TomlEntry<'_>], folder: &Path) -> Result<BTreeMap<Engine, EngineSettings>> {
    let mut engine_settings = BTreeMap::new();
    for entry in entries {
        let mut name = entry.key.to_owned();
        let mut keys = entry.table()?;
        // Without quotes, TOML reads a name with a dot, as in [engines.llama.cpp], as one table inside another.
        if let [inner] = &keys[..]
            && let Ok(engine) = Engine::parse(&format!("{name}.{}", inner.key))
        {
            name = engine.name().into();
            keys = inner.table()?;
        }
        let engine = Engine::parse(&name).map_err(|error| entry.key_error(error.message(), error.hint()))?;
        let settings: &mut EngineSettings = engine_settings.entry(engine).or_default();
        for key in keys {
            match key.key {
                "path" => settings.path = Some(super::resolve_path(key.text()?, folder)),
                "standby" if engine.is_python() => settings.standby = Some(key.boolean()?),
                "standby" => {
                    return Err(key.key_error(format!("{engine} has no imports to do ahead"), "remove `standby`"));
                }
                _ => return Err(key.unknown_key(&format!("in [engines.{engine}]"), &["path", "standby"])),
            }
        }
    }
    Ok(engine_settings)
}

pub(super) fn read_models(
    entries: &[TomlEntry<'_>],
    engine_settings: &BTreeMap<Engine, EngineSettings>,
    folder: &Path,
) -> Result<Vec<ModelSpec>> {
    let mut names = HashSet::new();
    entries.iter().map(|entry| model(entry, engine_settings, folder, &mut names)).collect()
}

/// Checks the name in `entry`'s key and adds it to `names`. Models, aliases and adapters share one set of names, since
/// a request's `model` may be any of them.
fn register_name(entry: &TomlEntry<'_>, names: &mut HashSet<String>) -> Result<String> {
    match register(entry.key, names) {
        Some(message) => Err(entry.key_error(message, "choose another name")),
        None => Ok(entry.key.into()),
    }
}

/// Adds `name` to `names`, or says what is wrong with it.
fn register(name: &str, names: &mut HashSet<String>) -> Option<String> {
    let problem = name_problem(name).or_else(|| (!names.insert(name.into())).then_some("is given twice"))?;
    Some(format!("the name `{name}` {problem}"))
}

fn aliases(entry: &TomlEntry<'_>, names: &mut HashSet<String>) -> Result<Vec<String>> {
    let alias = |item: &TomlEntry<'_>| match register(item.text()?, names) {
        Some(message) => Err(item.value_error(message, "choose another name")),
        None => Ok(item.text()?.into()),
    };
    entry.list("[\"gpt-4o\", \"default\"]")?.iter().map(alias).collect()
}

fn model(
    table: &TomlEntry<'_>,
    engine_settings: &BTreeMap<Engine, EngineSettings>,
    folder: &Path,
    names: &mut HashSet<String>,
) -> Result<ModelSpec> {
    let name = register_name(table, names)?;
    let entries = table.table()?;
    let mut launch = Launch::default();
    let mut idle = None;
    let mut adapters = Vec::new();
    let mut spec = ModelSpec::default();
    for entry in &entries {
        if source::read_key(&mut launch.source, entry, folder)? {
            continue;
        }
        match entry.key {
            "engine" => {
                launch.engine = Some(
                    Engine::parse(entry.text()?).map_err(|error| entry.value_error(error.message(), error.hint()))?,
                )
            }
            "args" => launch.args = args(entry)?,
            "env" => launch.env = entry.table()?.iter().map(variable).collect::<Result<_>>()?,
            "idle" => idle = Some(entry.duration_or_never()?),
            "preload" => spec.preload = entry.boolean()?,
            "pinned" => spec.pinned = entry.boolean()?,
            "disabled" => spec.disabled = entry.boolean()?,
            "aliases" => spec.aliases = aliases(entry, names)?,
            "devices" => launch.devices = Some(devices(entry)?),
            "memory" => launch.memory = Some(entry.size()?),
            "adapters" => {
                for adapter in entry.table()? {
                    adapters.push((register_name(&adapter, names)?, adapter));
                }
            }
            key if entry.is_table() && entries.iter().all(TomlEntry::is_table) => {
                let hint = format!("a name with a dot needs quotes: [models.\"{name}.{key}\"]");
                return Err(entry.key_error(format!("unknown key `{key}` in [models.{name}]"), hint));
            }
            _ => return Err(entry.unknown_key(&format!("in [models.{name}]"), &KEYS)),
        }
    }
    if launch.source.uri.is_empty() {
        let hint = "add one, such as source = \"s3://models/llama\"";
        return Err(table.key_error(format!("the model `{name}` has no `source`"), hint));
    }
    for (name, entry) in adapters {
        launch.adapters.insert(name, source::adapter(&entry, &launch.source, folder)?);
    }
    launch.engine_settings = engine_settings.clone();
    launch.engine_settings.retain(|engine, _| launch.engine.is_none_or(|chosen| chosen == *engine));
    let idle = idle.unwrap_or((!spec.preload && !spec.pinned).then_some(DEFAULT_IDLE));
    Ok(ModelSpec { name, idle, launch, ..spec })
}

fn args(entry: &TomlEntry<'_>) -> Result<Vec<String>> {
    let arg = |item: &TomlEntry<'_>| {
        let arg = item.scalar()?;
        engines::check_argument(arg).map_err(|error| item.value_error(error.message(), error.hint()))?;
        Ok(arg.into())
    };
    entry.list("[\"--max-model-len\", \"8192\"]")?.iter().map(arg).collect()
}

fn variable(entry: &TomlEntry<'_>) -> Result<(String, String)> {
    if entry.key == crate::env::VISIBLE_GPUS {
        return Err(
            entry.key_error(format!("the manager sets {}", entry.key), "give `devices` instead, such as [0, 1]")
        );
    }
    if entry.key.is_empty() || entry.key.contains(['=', '\0']) {
        return Err(entry.key_error("a variable's name is empty or has `=`", "write NAME = \"value\""));
    }
    Ok((entry.key.into(), entry.scalar()?.into()))
}

fn devices(entry: &TomlEntry<'_>) -> Result<Vec<u32>> {
    let mut devices = Vec::new();
    for item in entry.list("[0, 1]")? {
        let device = item.number(0, 1023)?;
        if devices.contains(&device) {
            return Err(item.value_error(format!("the device {device} is given twice"), "give each once"));
        }
        devices.push(device);
    }
    Ok(devices)
}
