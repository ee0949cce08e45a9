//! `weightlift ovms`: a replacement for OpenVINO Model Server (OVMS), with the same flags, files and routes.

mod actions;
mod calculator;
mod config;
mod flags;
mod graph;
mod options;
mod pbtxt;
mod repository;
mod routes;
mod subconfig;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use flags::OvmsFlags;
use graph::Servable;
use weightlift::{Error, ErrorCode, Result};

use crate::config::{default_server, read_text};
use crate::http::App;
use crate::reload::ConfigReader;
use crate::server::{self, Frontend, block_on};
use crate::spec::{Server, Setup};
use crate::{env, log};

/// Where the models to serve are listed.
enum ModelList {
    /// In the config.json at this path.
    Config(PathBuf),
    /// On the command line. The text is a graph made from the flags, to use in place of the model's graph.pbtxt.
    One(Servable, Option<String>),
}

/// Serves until SIGTERM or SIGINT. With `--pull` it only downloads, and other flags make it only edit or list files.
pub fn ovms(flags: OvmsFlags, json: bool) -> Result<()> {
    log::start(json, flags.log_level()?, flags.log_path.as_deref())?;
    flags.warnings().iter().for_each(|warning| log::warn("", warning));
    block_on(async {
        match actions::run(&flags, json) {
            Some(outcome) => outcome,
            None => run(flags).await,
        }
    })?
}

async fn run(flags: OvmsFlags) -> Result<()> {
    flags.check()?;
    let models = match (&flags.config_path, &flags.source_model) {
        (Some(path), _) => ModelList::Config(absolute(path)),
        (None, Some(source)) => repository::pull(source, &flags).await.map(|(it, graph)| ModelList::One(it, graph))?,
        (None, None) => one_model(&flags)?,
    };
    if flags.pull {
        return Ok(());
    }
    let server = server_settings(&flags)?;
    let cache = flags.cache_dir.as_deref().map(absolute);
    let config_path = flags.config_path.as_deref().map(absolute);
    let has_metrics = match &models {
        ModelList::Config(path) => config::read(path)?.has_metrics,
        ModelList::One(..) => false,
    };
    let config_reader: ConfigReader = Arc::new(move || {
        let (models, warnings) = match &models {
            ModelList::Config(path) => config::read(path)?.into_models(cache.as_deref()),
            ModelList::One(servable, graph) => (vec![servable.model(graph.as_deref(), cache.as_deref())], Vec::new()),
        };
        Ok(Setup { server: server.clone(), models, warnings })
    });
    let has_metrics = has_metrics || flags.metrics_enable;
    let poll = Some(Duration::from_secs(flags.file_system_poll_wait_seconds.into())).filter(|poll| !poll.is_zero());
    let routes = Box::new(move |app: &App| routes::routes(app, config_path, has_metrics, poll));
    server::serve(config_reader, Frontend { routes, poll }).await
}

fn absolute(path: &Path) -> PathBuf {
    crate::config::resolve_path(&path.to_string_lossy(), &std::env::current_dir().unwrap_or_default())
}

/// The model that `--model_name` and `--model_path` give.
fn one_model(flags: &OvmsFlags) -> Result<ModelList> {
    let (Some(name), Some(path)) = (&flags.model_name, &flags.model_path) else {
        let hint = "give --config_path, --source_model, or --model_name with --model_path";
        return Err(Error::new(ErrorCode::InvalidArgument, "no model is given", hint));
    };
    let servable = Servable::new(name, graph::resolve_location(path, &absolute(Path::new(""))), None);
    if servable.graph_file().is_none() || flags.graph.task.is_some() {
        return Ok(ModelList::One(servable, Some(flags.graph.render("./", None)?)));
    }
    if flags.graph != Default::default() {
        log::warn(name, "its graph.pbtxt stands, and the flags for a graph are ignored; give --task to use them");
    }
    Ok(ModelList::One(servable, None))
}

fn server_settings(flags: &OvmsFlags) -> Result<Server> {
    let key = match &flags.api_key_file {
        None => env::text(env::OVMS_API_KEY),
        Some(path) => {
            let key = read_text(path)?.lines().next().map(|line| line.trim().to_owned()).filter(|key| !key.is_empty());
            let message = format!("the first line of {} is empty", path.display());
            Some(key.ok_or_else(|| Error::new(ErrorCode::BadConfig, message, "write the API key there"))?)
        }
    };
    let mut server = Server { host: flags.rest_bind_address.trim().into(), port: flags.rest_port, ..default_server() };
    server.api_keys.extend(key);
    Ok(server)
}
