//! `weightlift ps`.

use std::collections::BTreeMap;

use clap::Args;
use weightlift::internal::{Size, count, printable};

use super::client::{Client, ConnectArgs};
use super::events::Snapshot;
use super::view::{Model, Rollout};
use super::{Exit, Result, print};
use crate::output;

/// The most characters of a message that the table shows.
const MAX_MESSAGE_CHARS: usize = 100;

#[derive(Args)]
pub(crate) struct PsArgs {
    /// Show all about this model, with its errors in full
    name: Option<String>,
    #[command(flatten)]
    connect: ConnectArgs,
}

pub(super) async fn run(args: &PsArgs, json: bool) -> Result<(), Exit> {
    let client = Client::new(&args.connect)?;
    let snapshot = match &args.name {
        Some(name) => Snapshot::of_model(&client, name).await?,
        None => Snapshot::take(&client).await?,
    };
    if let Some(failure) = &snapshot.config_error {
        output::note(format_args!("warning: the manager keeps its earlier config, because of this:\n{failure}"));
    }
    print(&match args.name {
        _ if json => output::to_json(&snapshot),
        Some(_) => details(&snapshot.models[0], snapshot.server.time),
        None => table(&snapshot),
    })
}

fn table(Snapshot { models, server, .. }: &Snapshot) -> String {
    let header = ["NAME", "STATE", "ENGINE", "VERSION", "MEMORY", "RUNNING", "QUEUED", "NOTES"].map(String::from);
    let row = |model: &Model| {
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        // An engine that has not been measured yet counts with what is reserved for it.
        let memory = sizes(&model.memory.used).or_else(|| sizes(&model.memory.reserved));
        // The ETags that follow a digest are too wide for the table.
        let version = model.version.as_deref().map(|label| label.split_once(" (").map_or(label, |(digest, _)| digest));
        let cells = [
            model.name.clone(),
            model.state.clone(),
            or_dash(model.engine.clone()),
            or_dash(version.map(Into::into)),
            or_dash(memory),
            model.running.to_string(),
            model.queued.to_string(),
            notes(model, server.time).join("; "),
        ];
        cells.map(|cell| printable(&cell))
    };
    let rows: Vec<_> = [header].into_iter().chain(models.iter().map(row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(256);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let mut text = String::new();
    for row in &rows {
        let line: String = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  ")).collect();
        text.extend([line.trim_end(), "\n"]);
    }
    let free = server.memory.iter().map(|(device, it)| format!("{} of {} on {device}", Size(it.free), Size(it.total)));
    format!("{text}\nfree: {}\n", printable(&free.collect::<Vec<_>>().join(", ")))
}

/// As in "1.0 GiB on host + 8.0 GiB on gpu0". The device is left out if it is only the host.
fn sizes(by_device: &BTreeMap<String, u64>) -> Option<String> {
    let held: Vec<_> = by_device.iter().filter(|(_, bytes)| **bytes > 0).collect();
    match held[..] {
        [] => None,
        [(device, bytes)] if device == "host" => Some(Size(*bytes).to_string()),
        _ => Some(held.iter().map(|(on, bytes)| format!("{} on {on}", Size(**bytes))).collect::<Vec<_>>().join(" + ")),
    }
}

fn marks(model: &Model) -> Vec<String> {
    let marks = [(model.removed, "removed"), (model.disabled, "disabled"), (model.pinned, "pinned")];
    marks.into_iter().filter(|(applies, _)| *applies).map(|(_, mark)| mark.into()).collect()
}

/// What an operator should know of a model beside its state, in brief.
fn notes(model: &Model, now: f64) -> Vec<String> {
    let mut notes = marks(model);
    if let Some(rollout) = &model.rollout {
        let reason = rollout.error.as_ref().map(|failure| format!(": {}", brief(&failure.message)));
        notes.push(format!("rollout {}{}", rollout_state(rollout, now), reason.unwrap_or_default()));
    }
    notes.extend(model.activity());
    match (model.state.as_str(), &model.last_error, &model.stopped) {
        ("failed", Some(failure), _) => {
            notes.push(format!("{}{}: {}", failure.code, ago(model.last_error_time, now), brief(&failure.message)));
        }
        ("stopped" | "draining", _, Some(stop)) => {
            notes.push(format!("stopped{} because {}", ago(Some(stop.time), now), stop.reason));
        }
        _ => {}
    }
    notes.extend(model.adapter_errors.keys().map(|name| format!("the adapter `{name}` failed")));
    notes.extend((!model.warnings.is_empty()).then(|| count(model.warnings.len(), "warning")));
    notes
}

fn rollout_state(rollout: &Rollout, now: f64) -> String {
    format!("{}{}", rollout.state, ago(rollout.error_time, now))
}

/// As in " 5 min ago", or nothing if the time is unknown.
fn ago(time: Option<f64>, now: f64) -> String {
    time.map(|time| format!(" {} ago", output::age((now - time) as u64))).unwrap_or_default()
}

/// The beginning of a message.
fn brief(message: &str) -> String {
    let kept: String = message.chars().take_while(|c| *c != '\n').take(MAX_MESSAGE_CHARS).collect();
    if kept.len() < message.len() { kept + "..." } else { kept }
}

fn details(model: &Model, now: f64) -> String {
    let mut text = String::new();
    let mut add = |label: &str, value: Option<String>| {
        if let Some(value) = value.filter(|value| !value.is_empty()) {
            text += &format!("{label:12}{}\n", output::printable_text(&value).replace('\n', &format!("\n{:12}", "")));
        }
    };
    add("name", Some(model.name.clone()));
    add("state", Some([vec![model.state.clone()], marks(model)].concat().join(", ")));
    add(
        "stopped",
        model.stopped.as_ref().map(|it| format!("{} because {}", ago(Some(it.time), now).trim(), it.reason)),
    );
    add("source", Some(model.source.clone()));
    add("version", model.version.clone());
    add("engine", model.engine.clone());
    add("aliases", Some(model.aliases.join(", ")));
    add("adapters", Some(model.adapters.join(", ")));
    add("memory", sizes(&model.memory.used));
    add("reserved", sizes(&model.memory.reserved));
    add("requests", Some(format!("{} running, {} queued", model.running, model.queued)));
    if let Some(start) = model.starts.last() {
        let outcome = start.outcome.as_deref().unwrap_or("under way");
        add("last start", Some(format!("began{}, {outcome} after {start}", ago(Some(start.began), now))));
    }
    add("now", model.activity());
    if let Some(rollout) = &model.rollout {
        let version = rollout.version.as_ref().map(|version| format!(", {version}")).unwrap_or_default();
        add("rollout", Some(format!("{}: {}{version}", rollout_state(rollout, now), rollout.source)));
        add("", rollout.error.as_ref().map(ToString::to_string));
    }
    for (name, failure) in &model.adapter_errors {
        add("adapter", Some(format!("`{name}` failed\n{failure}")));
    }
    let dated = |failure| format!("{}\n{failure}", ago(model.last_error_time, now)).trim_start().into();
    add("last error", model.last_error.as_ref().map(dated));
    model.warnings.iter().for_each(|warning| add("warning", Some(warning.clone())));
    text
}
