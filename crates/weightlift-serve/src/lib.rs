//! The model manager behind `weightlift serve`. Internal: the command, its config and its routes are the interface.
//!
//! `config` makes a `spec::Setup`. For each request, `http` asks the `scheduler` for a model, which starts a `run` if
//! the model is not running. A run opens the `model`, reserves `memory`, and starts one of the `engines` as a
//! `process`. If that fails, `diagnosis` says why. `compat` has the commands that stand in for other model servers.
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod check;
mod compat;
mod compile;
mod config;
mod diagnosis;
mod engines;
mod env;
mod failure;
mod hints;
mod histograms;
mod http;
mod log;
mod memory;
mod model;
mod process;
mod reload;
mod run;
mod scheduler;
mod secrets;
mod server;
mod spec;
mod support;

use std::path::PathBuf;
use std::sync::Arc;

pub use check::Checked;
pub use compat::ovms::{OvmsFlags, ovms};
pub use compat::runpod::{Baked, PlanSummary, runpod, runpod_bake, runpod_compile, runpod_config};
pub use compile::Compiled;
pub use config::SingleModel;
pub use env::{ADMIN_KEY, API_KEY, cache_dir, text as variable};
use reload::ConfigReader;
use server::block_on;
use weightlift::Result;

/// Where the models are listed.
pub enum Models {
    /// In a TOML file, which is read again when it changes.
    File(PathBuf),
    /// On the command line.
    Single(SingleModel),
}

/// The options of `weightlift serve`.
pub struct Options {
    /// What to serve.
    pub models: Models,
    /// The address to listen on, in place of the config's.
    pub host: Option<String>,
    /// The port to listen on, in place of the config's.
    pub port: Option<u16>,
    /// The cache that machines share, in place of the config's.
    pub shared_cache: Option<String>,
    /// Whether to log one JSON object for each line.
    pub json: bool,
}

impl Options {
    /// A function that reads the config as it is now, and applies the command line's overrides.
    fn config_reader(self) -> Result<ConfigReader> {
        let Self { models, host, port, shared_cache, .. } = self;
        shared_cache.as_deref().map(weightlift::internal::SharedCache::check_location).transpose()?;
        let here = std::env::current_dir().unwrap_or_default();
        let shared_cache = shared_cache.map(|place| config::resolve_shared_cache(&place, &here));
        if matches!(models, Models::File(_)) {
            hints::set_has_config_file();
        }
        let read: ConfigReader = match models {
            Models::File(path) if path.is_file() => Arc::new(move || config::read(&path)),
            // A pipe can be read only once.
            Models::File(path) => config::read(&path).map(|setup| Arc::new(move || Ok(setup.clone())))?,
            Models::Single(single) => single.setup().map(|setup| Arc::new(move || Ok(setup.clone())))?,
        };
        Ok(Arc::new(move || {
            let mut setup = read()?;
            setup.server.host = host.clone().unwrap_or(setup.server.host);
            setup.server.port = port.unwrap_or(setup.server.port);
            setup.server.shared_cache = shared_cache.clone().or(setup.server.shared_cache);
            Ok(setup)
        }))
    }
}

/// Serves until SIGTERM or SIGINT, and then until the requests under way are answered.
pub fn serve(options: Options) -> Result<()> {
    log::start(options.json, log::Level::Info, None)?;
    let frontend = server::Frontend { routes: Box::new(http::routes), poll: Some(std::time::Duration::from_secs(1)) };
    block_on(server::serve(options.config_reader()?, frontend))?
}

/// Starts each model once, so that what its engine compiles is stored. A model's own failure is part of the result.
pub fn compile(options: Options) -> Result<Compiled> {
    log::start(options.json, log::Level::Info, None)?;
    block_on(compile::compile(options.config_reader()?()?))?
}

/// The engines' names as alternatives, for the command's help.
pub fn engine_names() -> String {
    engines::list_names(engines::Engine::all())
}

/// Checks each model as far as is possible without loading it.
///
/// This fails only if the config cannot be read. A model's own failure is part of the result.
pub fn check(options: Options) -> Result<Checked> {
    block_on(check::check(&options.config_reader()?()?))
}
