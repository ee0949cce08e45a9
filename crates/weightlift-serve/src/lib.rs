//! The model manager behind `weightlift serve`. Internal: the command, its config and its routes are the interface.
//!
//! `config`, `ovms` or `runpod` makes a `spec::Setup`. `http` asks the `scheduler` for a model, which starts a `run`:
//! that opens the `model`, reserves `memory`, and starts one of the `engines` as a `process`, whose end `diagnosis`
//! explains.
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

mod check;
mod config;
mod diagnosis;
mod engines;
mod env;
mod failure;
mod http;
mod log;
mod memory;
mod model;
mod ovms;
mod process;
mod reload;
mod run;
mod runpod;
mod scheduler;
mod secrets;
mod server;
mod spec;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use weightlift::{Error, ErrorCode, Result};

pub use check::Checked;
pub use config::Single;
pub use env::cache_dir;
pub use ovms::{OvmsFlags, ovms};
use reload::Provider;
pub use runpod::{Baked, Printed, runpod, runpod_bake, runpod_config};

/// Where the models are listed.
pub enum Models {
    /// In a TOML file, which is read again when it changes.
    File(PathBuf),
    /// On the command line.
    Single(Single),
}

/// What the command line says.
pub struct Options {
    /// What to serve.
    pub models: Models,
    /// Overrides the file's.
    pub host: Option<String>,
    /// Overrides the file's.
    pub port: Option<u16>,
    /// Whether to log one JSON object for each line.
    pub json: bool,
}

impl Options {
    fn provider(self) -> Result<Provider> {
        let Self { models, host, port, .. } = self;
        let read: Provider = match models {
            Models::File(path) if path.is_file() => Arc::new(move || config::read(&path)),
            // A pipe can be read only once.
            Models::File(path) => config::read(&path).map(|setup| Arc::new(move || Ok(setup.clone())))?,
            Models::Single(single) => single.setup().map(|setup| Arc::new(move || Ok(setup.clone())))?,
        };
        Ok(Arc::new(move || {
            let mut setup = read()?;
            setup.server.host = host.clone().unwrap_or(setup.server.host);
            setup.server.port = port.unwrap_or(setup.server.port);
            Ok(setup)
        }))
    }
}

/// Serves until SIGTERM or SIGINT, and then until the requests under way are answered.
pub fn serve(options: Options) -> Result<()> {
    log::start(options.json, log::Level::Info, None)?;
    let front = server::Front { routes: Box::new(http::routes), poll: Some(std::time::Duration::from_secs(1)) };
    block_on(server::serve(options.provider()?, front))?
}

/// The engines' names as alternatives, for the command's help.
pub fn engine_names() -> String {
    engines::list_names(engines::Engine::all())
}

/// Finds what it can without starting an engine. Only a config that cannot be read is an error.
pub fn check(options: Options) -> Result<Checked> {
    block_on(check::check(&options.provider()?()?))
}

/// Does a command's work, and sees that its log is written before the process ends.
fn block_on<T>(work: impl Future<Output = T>) -> Result<T> {
    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(8);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
    let runtime = runtime.map_err(|error| os_failure("start its threads", &error))?;
    let outcome = runtime.block_on(work);
    // A read from a dead network mount may never return.
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    log::flush();
    Ok(outcome)
}

fn os_failure(action: &str, error: &std::io::Error) -> Error {
    Error::new(ErrorCode::Io, format!("the manager cannot {action}: {error}"), "raise `ulimit -n` and `ulimit -u`")
}

/// Nobody sees the file half written.
fn write_whole(path: &std::path::Path, text: &str) -> Result<()> {
    let unfinished = path.with_extension(format!("{}.unfinished", std::process::id()));
    std::fs::write(&unfinished, text).and_then(|()| std::fs::rename(&unfinished, path)).map_err(|error| {
        let _ = std::fs::remove_file(&unfinished);
        let hint = "check that its folder exists, may be written, and has room";
        Error::new(ErrorCode::Io, format!("cannot write {}: {error}", path.display()), hint)
    })
}

/// One task's panic does not stop the others from serving.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn regex(pattern: &str) -> regex_lite::Regex {
    regex_lite::Regex::new(pattern).expect("patterns are constants")
}
