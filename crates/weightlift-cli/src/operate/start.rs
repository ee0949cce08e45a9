//! `weightlift start`.

use clap::Args;
use reqwest::Method;
use weightlift::internal::printable;

use super::client::{Client, ConnectArgs, model_route};
use super::events::find_model;
use super::progress::{self, Visibility};
use super::view::Model;
use super::{Exit, Result, print};
use crate::output;

#[derive(Args)]
pub(crate) struct StartArgs {
    /// The model, or one of its aliases
    name: String,
    /// Only undo `stop --disable`, and leave the start to the next request
    #[arg(long)]
    on_demand: bool,
    /// Return as soon as the start has begun
    #[arg(long, conflicts_with = "on_demand")]
    no_wait: bool,
    /// Show no progress
    #[arg(long)]
    no_progress: bool,
    #[command(flatten)]
    connect: ConnectArgs,
}

pub(super) async fn run(args: &StartArgs, json: bool) -> Result<(), Exit> {
    let client = Client::new(&args.connect)?;
    let before = find_model(&client, &args.name).await?;
    let action = if args.on_demand { "enable".into() } else { format!("load?wait={}", !args.no_wait) };
    let route = format!("{}/{action}", model_route("/api/models", &args.name)?);
    let started = client.patiently(client.call(Method::POST, &route));
    let visibility = Visibility::unless(args.no_progress || args.no_wait || args.on_demand);
    let model: Model = progress::during(&client, visibility, |model| model.name == before.name, started).await?;

    for warning in &model.warnings {
        output::note(format_args!("warning: {}", printable(warning)));
    }
    // The manager tries a failed rollout again now, and forgets its error until that has failed too.
    let earlier_error = before.rollout_error().filter(|_| model.good_start_since(&before).is_none());
    if let Some(failure) = model.rollout_error().or(earlier_error).filter(|_| model.state == "ready") {
        output::note(format_args!("warning: the last good version serves, since the config's has failed:\n{failure}"));
    }
    model
        .adapter_errors
        .values()
        .for_each(|failure| output::note(format_args!("warning: an adapter failed:\n{failure}")));
    print(&if json { output::to_json(&model) } else { printable(&summary(&model, &before, args.on_demand)) + "\n" })
}

fn summary(model: &Model, before: &Model, is_on_demand: bool) -> String {
    let name = &model.name;
    let version = model.version.as_ref().map(|version| format!(", serving {version}")).unwrap_or_default();
    match (model.state.as_str(), model.good_start_since(before)) {
        ("ready", Some(start)) => {
            let previous = start.previous_version.as_ref().map(|previous| format!(" in place of {previous}"));
            format!("{name}: ready after {start}{version}{}", previous.unwrap_or_default())
        }
        ("ready", None) => format!("{name}: ready already{version}"),
        (state, _) if is_on_demand => format!("{name}: enabled, {state}"),
        _ => format!("{name}: starting"),
    }
}
