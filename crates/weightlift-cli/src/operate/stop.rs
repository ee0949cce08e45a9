//! `weightlift stop`.

use clap::Args;
use futures_util::future::try_join_all;
use reqwest::Method;
use serde_json::json;
use weightlift::ErrorCode;
use weightlift::internal::{count, printable};

use super::client::{Client, ConnectArgs, model_route};
use super::events::{Snapshot, find_model};
use super::view::Model;
use super::{Exit, Result, print};
use crate::output;

#[derive(Args)]
pub(crate) struct StopArgs {
    /// The model, or one of its aliases
    #[arg(required_unless_present = "all")]
    name: Option<String>,
    /// Stop every model
    #[arg(long, conflicts_with = "name")]
    all: bool,
    /// Keep it stopped and refuse its requests, until `weightlift start` or a restart of the manager
    #[arg(long)]
    disable: bool,
    /// Return without waiting for its requests and its engine to end
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    connect: ConnectArgs,
}

pub(super) async fn run(args: &StopArgs, json: bool) -> Result<(), Exit> {
    let client = Client::new(&args.connect)?;
    let models = match &args.name {
        Some(name) => vec![find_model(&client, name).await?],
        None => Snapshot::take(&client).await?.models.into_iter().filter(|model| !model.removed).collect(),
    };
    let stopped = client.patiently(try_join_all(models.iter().map(|model| stop(&client, args, model)))).await?;
    let stopped: Vec<_> = stopped.into_iter().flatten().collect();
    print(&match &stopped[..] {
        [model] if json && !args.all => output::to_json(model),
        _ if json => output::to_json(&json!({"models": stopped})),
        _ => stopped.iter().map(|model| printable(&format!("{}: {}", model.name, outcome(model))) + "\n").collect(),
    })
}

/// Returns the model as it is afterwards. With `--all`, one that has left the config meanwhile is passed over.
async fn stop(client: &Client, args: &StopArgs, model: &Model) -> Result<Option<Model>> {
    if model.running > 0 && !args.no_wait {
        let requests = count(model.running as usize, "request");
        output::note(printable(&format!("{}: waiting for {requests} to end", model.name)));
    }
    let action = if args.disable { "disable" } else { "unload" };
    let route = format!("{}/{action}?wait={}", model_route("/api/models", &model.name)?, !args.no_wait);
    match client.call(Method::POST, &route).await {
        Err(failure) if args.all && failure.is(ErrorCode::NotFound) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn outcome(model: &Model) -> &'static str {
    match (model.state.as_str(), model.disabled) {
        ("draining", true) => "disabled, and stopping",
        ("draining", false) => "stopping",
        (_, true) => "stopped and disabled",
        ("starting" | "ready", false) => "stopped, and started again by a request; --disable keeps it stopped",
        (_, false) => "stopped, until its next request",
    }
}
