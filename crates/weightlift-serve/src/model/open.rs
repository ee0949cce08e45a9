//! Opens a model's weights, and chooses the engine for them.

use std::path::Path;
use std::sync::LazyLock;

use regex_lite::Regex;
use weightlift::internal::{Format, parse_config};
use weightlift::{Checkpoint, ErrorCode};

use super::cache::LeasedCache;
use super::task;
use super::versions::{Access, SourceVersions};
use crate::engines::{Engine, Install, Launch, Profile, Source, Task, list_names, locate};
use crate::failure::{Failure, Result};
use crate::spec::{ModelSpec, Server};

/// Weights whose headers have been read.
pub(super) struct Weights {
    pub(super) checkpoint: Checkpoint,
    /// The source, with whatever `format` makes another reader choose the same files.
    pub(super) source: Source,
}

impl Weights {
    /// Opens the files that suit `engine`, or failing that any others. They are read through `cache`, if it is given.
    pub(super) async fn open(
        source: &Source,
        engine: Option<Engine>,
        cache: Option<&LeasedCache>,
        access: &Access,
    ) -> Result<Self> {
        let mut first_error = None;
        for format in formats_to_try(source, engine) {
            let options = cache.map_or_else(|| source.open_options(), |cache| cache.open_options(source));
            let mut options = access.open_options(options);
            options.format = format.map(String::from);
            match Checkpoint::open_async(&source.uri, &options).await {
                Ok(checkpoint) => {
                    access.refuse_stale_copy(checkpoint.source_files())?;
                    return Ok(Self { checkpoint, source: Source { format: options.format, ..source.clone() } });
                }
                Err(error) if error.code() == ErrorCode::NoWeights => drop(first_error.get_or_insert(error)),
                Err(error) => return Err(error.into()),
            }
        }
        Err(first_error.expect("at least one format was tried").into())
    }

    /// Reads what decides among the engines for these files. With only one, there is nothing to read.
    async fn profile(&self, access: &Access) -> Result<Profile> {
        let weight_bytes = super::weight_files(&self.checkpoint).map(|file| file.size).sum();
        if Engine::reading(self.checkpoint.format()).count() == 1 {
            return Ok(Profile { task: Task::Generation, has_modules: false, weight_bytes });
        }
        let files = self.checkpoint.source_files().read_beside(task::FILES, &access.load_options(&self.source)).await?;
        let read = |name: &str| files.get(name).and_then(|bytes| parse_config(bytes).ok()).unwrap_or_default();
        Ok(Profile { task: task::from_configs(read), has_modules: files.contains_key(task::MODULES), weight_bytes })
    }

    /// Fails unless `engine` reads these files.
    pub(super) async fn check_format(&self, engine: Engine, access: &Access) -> Result<()> {
        let driver = engine.driver();
        let format = self.checkpoint.format();
        if driver.formats().contains(&format) || driver.also_reads(&self.source) {
            return Ok(());
        }
        let shown = crate::secrets::hide_in_urls(&self.source.uri);
        let message = format!("{shown} holds weights in the {} format, which {engine} cannot read", format.name());
        let others = list_names(Engine::serving(format, self.profile(access).await?.task));
        let hint = format!("set the engine to {others}, or {}", driver.conversion_hint());
        Err(Failure::new(ErrorCode::Unsupported, message, hint))
    }
}

/// The values to try, in order, for the loader's `format` option. `None` lets the loader choose.
fn formats_to_try(source: &Source, engine: Option<Engine>) -> Vec<Option<&str>> {
    if source.format.is_some() || source.is_gguf_file() {
        return vec![source.format.as_deref()];
    }
    let mut formats = Vec::new();
    if let Some([only_format]) = engine.map(|engine| engine.driver().formats()) {
        formats.push(Some(only_format.name()));
    }
    formats.push(None);
    // The loader opens OpenVINO's format only when it is asked for by name.
    if !formats.contains(&Some(Format::OpenVino.name())) {
        formats.push(Some(Format::OpenVino.name()));
    }
    formats
}

/// The first installed engine that can serve the weights. If none is installed, the error says how to get the last in
/// the registry, which is the easiest to install.
async fn first_installed(weights: &Weights, launch: &Launch, access: &Access) -> Result<Install> {
    let profile = weights.profile(access).await?;
    let mut engines: Vec<_> = Engine::serving(weights.checkpoint.format(), profile.task).collect();
    let easiest = engines.last().copied();
    engines.sort_by_key(|engine| !engine.driver().is_preferred_for(launch, &profile));
    let mut reported = None;
    for engine in engines {
        match locate(engine, launch).await {
            // An engine that has a `path` in the config was meant to be used, so its failure is not passed over.
            Err(failure) if launch.settings_for(engine).path.is_none() => {
                reported = reported.or((Some(engine) == easiest).then_some(failure));
            }
            found => return found,
        }
    }
    Err(reported.expect("every format has an engine for each task"))
}

/// The engine that a start would choose. The source is opened only if the model names none.
pub(crate) async fn choose_engine(spec: &ModelSpec, server: &Server) -> Result<Install> {
    let launch = &spec.launch;
    launch.check_config()?;
    if let Some(engine) = launch.engine {
        return locate(engine, launch).await;
    }
    let access = Access::default();
    match Weights::open(&launch.source, None, None, &access).await {
        // The store is down, or offline mode is on. Otherwise nothing is cached for a model that may never start.
        Err(failure) if failure.is(ErrorCode::Unavailable) || failure.is(ErrorCode::NotFound) => {
            let access = SourceVersions::of_model(spec, server).await?.last_served().ok_or(failure)?;
            let weights = Weights::open(&launch.source, None, Some(&LeasedCache::new(server).await?), &access).await?;
            first_installed(&weights, launch, &access).await
        }
        opened => first_installed(&opened?, launch, &access).await,
    }
}

/// Opens the weights and finds their engine.
pub(super) async fn open(launch: &Launch, cache: &LeasedCache, access: &Access) -> Result<(Weights, Install)> {
    let opening = Weights::open(&launch.source, launch.engine, Some(cache), access);
    if let Some(engine) = launch.engine {
        let (weights, install) = tokio::join!(opening, locate(engine, launch));
        let weights = weights?;
        weights.check_format(engine, access).await?;
        return Ok((weights, install?));
    }
    let weights = opening.await?;
    let install = first_installed(&weights, launch, access).await?;
    Ok((weights, install))
}

/// Whether an engine that is given `folder` would by itself read the same files that the loader chose.
pub(super) fn engine_would_choose_same_files(checkpoint: &Checkpoint, source: &Source, folder: &Path) -> bool {
    static STANDARD_NAME: LazyLock<Regex> = LazyLock::new(|| {
        crate::support::regex(r"^(?<stem>model|pytorch_model)(?<shard>-\d+-of-\d+)?\.(?<extension>safetensors|bin)$")
    });
    let first_file = super::first_file(checkpoint);
    let has_standard_names = STANDARD_NAME.captures(&first_file).is_some_and(|name| {
        let index = folder.join(format!("{}.{}.index.json", &name["stem"], &name["extension"]));
        name.name("shard").is_none() || index.is_file()
    });
    checkpoint.format() == Format::Gguf || (has_standard_names && source.format.is_none())
}
