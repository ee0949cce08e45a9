//! Reads the `[models]` and `[engines]` tables.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::Duration;

use weightlift::Result;

use super::document::TomlEntry;
use crate::engines;
use crate::engines::{Engine, EngineSettings, Launch, Source};
use crate::spec::{ModelSpec, name_problem};

pub(super) const KEYS: [&str; 13] = [
    "source",
    "revision",
    "subfolder",
    "variant",
    "format",
    "engine",
    "args",
    "env",
    "idle",
    "preload",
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

/// Checks the name in `entry`'s key and adds it to `names`. Models and adapters share one set of names, since a
/// request's `model` may be either.
fn register_name<'a>(entry: &TomlEntry<'a>, names: &mut HashSet<&'a str>) -> Result<String> {
    match name_problem(entry.key).or_else(|| (!names.insert(entry.key)).then_some("is given twice")) {
        Some(problem) => Err(entry.key_error(format!("the name `{}` {problem}", entry.key), "choose another name")),
        None => Ok(entry.key.into()),
    }
}

fn model<'a>(
    table: &TomlEntry<'a>,
    engine_settings: &BTreeMap<Engine, EngineSettings>,
    folder: &Path,
    names: &mut HashSet<&'a str>,
) -> Result<ModelSpec> {
    let name = register_name(table, names)?;
    let entries = table.table()?;
    let mut launch = Launch::default();
    let mut idle = None;
    let mut preload = false;
    for entry in &entries {
        match entry.key {
            "source" => launch.source.uri = super::resolve_source(entry.text()?, folder),
            "revision" => launch.source.revision = Some(entry.text()?.into()),
            "subfolder" => launch.source.subfolder = Some(entry.text()?.into()),
            "variant" => launch.source.variant = Some(entry.text()?.into()),
            "format" => launch.source.format = Some(entry.text()?.to_ascii_lowercase()),
            "engine" => {
                launch.engine = Some(
                    Engine::parse(entry.text()?).map_err(|error| entry.value_error(error.message(), error.hint()))?,
                )
            }
            "args" => launch.args = args(entry)?,
            "env" => launch.env = entry.table()?.iter().map(variable).collect::<Result<_>>()?,
            "idle" => idle = Some(entry.duration_or_never()?),
            "preload" => preload = entry.boolean()?,
            "devices" => launch.devices = Some(devices(entry)?),
            "memory" => launch.memory = Some(entry.size()?),
            "adapters" => {
                for adapter in entry.table()? {
                    let source = Source { uri: super::resolve_source(adapter.text()?, folder), ..Source::default() };
                    launch.adapters.insert(register_name(&adapter, names)?, source);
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
    launch.engine_settings = engine_settings.clone();
    launch.engine_settings.retain(|engine, _| launch.engine.is_none_or(|chosen| chosen == *engine));
    Ok(ModelSpec {
        name,
        idle: idle.unwrap_or((!preload).then_some(DEFAULT_IDLE)),
        preload,
        launch,
        warnings: Vec::new(),
    })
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
