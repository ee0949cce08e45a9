//! `weightlift runpod`: a replacement for RunPod's vLLM worker, with the same environment variables and modes.
//!
//! `layers` gathers the settings, `plan` turns them into a model and a mode, and `worker` runs that.

mod bake;
mod flags;
mod layers;
mod model;
mod plan;
mod summary;
mod variables;
mod worker;

pub use bake::Baked;
use plan::Plan;
pub use summary::PlanSummary;
use weightlift::Result;

use crate::compile::{Compiled, compile};
use crate::config::default_server;
use crate::log::{self, Level};
use crate::server::block_on;
use crate::spec::{Server, Setup};

/// Serves until SIGTERM or SIGINT. `sdk_args` are for RunPod's SDK, and `host` is the load balancer's address.
pub fn runpod(host: String, sdk_args: Vec<String>, json: bool) -> Result<()> {
    log::start(json, Level::Info, None)?;
    block_on(async {
        let plan = Plan::new(!sdk_args.is_empty()).await?;
        PlanSummary::of(&plan)?.to_string().lines().for_each(|line| log::info("", line));
        worker::run(plan, host, sdk_args).await
    })?
}

/// Starts the model once as [`runpod`] would, so that what vLLM compiles is stored.
pub fn runpod_compile(json: bool) -> Result<Compiled> {
    log::start(json, Level::Info, None)?;
    block_on(async {
        let Plan { model, cache_dir, .. } = Plan::new(false).await?;
        let server = Server { cache_dir, ..default_server() };
        compile(Setup { server, models: vec![model], warnings: Vec::new() }).await
    })?
}

/// What [`runpod`] would run. It starts nothing, and needs no vLLM.
pub fn runpod_config(has_sdk_args: bool) -> Result<PlanSummary> {
    PlanSummary::of(&block_on(Plan::new(has_sdk_args))??)
}

/// Copies the model that the variables name into `folder`, and records its place in a file that [`runpod`] reads.
pub fn runpod_bake(folder: &std::path::Path) -> Result<Baked> {
    let baked = block_on(bake::bake(folder))??;
    super::write_atomically(&layers::baked_path(), &baked.to_json()).map(|()| baked)
}
