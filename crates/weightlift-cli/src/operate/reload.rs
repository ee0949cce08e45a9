//! `weightlift reload`.

use clap::Args;
use reqwest::Method;
use serde::Serialize;
use serde::de::IgnoredAny;
use weightlift::ErrorCode;
use weightlift::internal::printable;

use super::client::{Client, ConnectArgs};
use super::events::Snapshot;
use super::progress::{self, Visibility};
use super::view::Model;
use super::{Exit, Failure, Result, print};
use crate::output;

#[derive(Args)]
pub(crate) struct ReloadArgs {
    /// Return once the config is read, without waiting for the rollouts
    #[arg(long)]
    no_wait: bool,
    /// Show no progress
    #[arg(long)]
    no_progress: bool,
    #[command(flatten)]
    connect: ConnectArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    models: Vec<ModelReport<'a>>,
    /// The manager's verdict, if that is a failure.
    error: Option<Failure>,
}

#[derive(Serialize)]
struct ModelReport<'a> {
    name: &'a str,
    outcome: Outcome,
    /// `None` for a model that was removed.
    state: Option<&'a str>,
    version: Option<&'a str>,
    /// The version that served before the reload, if that was another.
    previous_version: Option<&'a str>,
    /// Of the rollout, and then of each adapter.
    errors: Vec<&'a Failure>,
    #[serde(skip)]
    summary: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Added,
    Removed,
    RolledOut,
    RollingOut,
    Failed,
    /// No new engine was needed, although aliases or adapters may have changed.
    NoRollout,
}

pub(super) async fn run(args: &ReloadArgs, json: bool) -> Result<(), Exit> {
    let client = Client::new(&args.connect)?;
    let before = Snapshot::take(&client).await?;
    let route = format!("/api/reload?wait={}", !args.no_wait);
    // The inner result is the manager's verdict. The outer one fails if the manager is frozen.
    let reloaded = client.patiently(async { Ok(client.call::<IgnoredAny>(Method::POST, &route).await) });
    let visibility = Visibility::unless(args.no_progress || args.no_wait);
    let error = progress::during(&client, visibility, |model| model.rollout.is_some(), reloaded).await?.err();

    // The verdict names only the first failure, so each model's outcome is read from the state that follows.
    let after = match (Snapshot::take(&client).await, &error) {
        (Ok(Snapshot { config_error: Some(_), .. }) | Err(_), Some(failure)) => return Err(failure.clone().into()),
        (Ok(after), _) => after,
        (Err(failure), None) if failure.is(ErrorCode::AccessDenied) => {
            let message = "the config was reloaded, and has changed the keys, so its rollouts cannot be shown";
            output::note(format_args!("warning: {message}"));
            return print(&if json { output::to_json(&Report { models: Vec::new(), error }) } else { String::new() });
        }
        (Err(failure), None) => return Err(failure.into()),
    };
    let find = |snapshot: &'_ Snapshot, name: &str| snapshot.models.iter().position(|model| model.name == name);
    // The manager's verdict is about rollouts, and a model that has never served has none.
    let has_just_failed = |model: &&Model| {
        let earlier = find(&before, &model.name).and_then(|index| before.models[index].last_error_time);
        model.state == "failed" && model.last_error_time != earlier
    };
    let error = error.or_else(|| after.models.iter().find(has_just_failed)?.last_error.clone());
    let kept = after.models.iter().map(|model| {
        ModelReport::new(find(&before, &model.name).map(|index| &before.models[index]), model, args.no_wait)
    });
    let removed = before.models.iter().filter(|model| find(&after, &model.name).is_none()).map(ModelReport::removed);
    Report { models: kept.chain(removed).collect(), error }.print(json)
}

impl Report<'_> {
    fn print(&self, json: bool) -> Result<(), Exit> {
        let line = |model: &ModelReport<'_>| printable(&format!("{}: {}", model.name, model.summary)) + "\n";
        let printed = print(&if json { output::to_json(self) } else { self.models.iter().map(line).collect() });
        let Some(verdict) = &self.error else { return printed };
        let mut is_explained = false;
        for model in &self.models {
            for failure in &model.errors {
                output::note(format_args!("[{}] {failure}", printable(model.name)));
                is_explained |= verdict.message.ends_with(&failure.message);
            }
        }
        if !is_explained {
            output::note(verdict);
        }
        // The status says that the reload failed even if nothing reads the report.
        Err(Exit::Reported)
    }
}

impl<'a> ModelReport<'a> {
    /// With `is_early`, the manager may not have compared the model's files yet.
    fn new(before: Option<&'a Model>, model: &'a Model, is_early: bool) -> Self {
        let version = model.version.as_deref();
        let previous_version = before.and_then(|it| it.version.as_deref()).filter(|it| Some(*it) != version);
        let serving = match (model.state.as_str(), version) {
            ("ready", Some(version)) => format!("serving {version}"),
            (state, _) => state.into(),
        };
        let was_serving = |before: &&Model| before.state == "ready" || before.rollout.is_some();
        let new_start = before.filter(was_serving).and_then(|before| model.good_start_since(before));
        let (outcome, summary) = match (&model.rollout, new_start) {
            _ if model.removed => return Self::removed(model),
            _ if before.is_none_or(|before| before.removed) => (Outcome::Added, format!("added; {serving}")),
            (Some(rollout), _) if rollout.error.is_some() => {
                (Outcome::Failed, format!("the rollout failed; {serving}"))
            }
            (Some(_), _) => (Outcome::RollingOut, format!("rolling out; {serving}")),
            (None, Some(start)) => {
                let previous = previous_version.map(|it| format!(" in place of {it}")).unwrap_or_default();
                (Outcome::RolledOut, format!("rolled out in {:.2} s; {serving}{previous}", start.seconds))
            }
            (None, None) if model.state != "ready" => (Outcome::NoRollout, format!("not serving; {serving}")),
            (None, None) if is_early => (Outcome::NoRollout, format!("no rollout so far; {serving}")),
            (None, None) => (Outcome::NoRollout, format!("up to date; {serving}")),
        };
        let adapters: String =
            model.adapter_errors.keys().map(|name| format!("; the adapter `{name}` failed")).collect();
        Self {
            name: &model.name,
            outcome: if adapters.is_empty() { outcome } else { Outcome::Failed },
            state: Some(&model.state),
            version,
            previous_version,
            errors: model.rollout_error().into_iter().chain(model.adapter_errors.values()).collect(),
            summary: summary + &adapters,
        }
    }

    fn removed(model: &'a Model) -> Self {
        Self {
            name: &model.name,
            outcome: Outcome::Removed,
            state: None,
            version: None,
            previous_version: model.version.as_deref(),
            errors: Vec::new(),
            summary: "removed".into(),
        }
    }
}
