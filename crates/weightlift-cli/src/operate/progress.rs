//! Shows the starts that a command waits for on standard error: as a line that is redrawn, or as a line for each step.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use weightlift::internal::printable;

use super::client::Client;
use super::failure::Result;
use super::view::Model;
use crate::output;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Visibility {
    Never,
    AtTerminal,
    Always,
}

impl Visibility {
    pub(super) fn unless(no_progress: bool) -> Self {
        if no_progress { Self::Never } else { Self::Always }
    }
}

/// Waits for `work`, and meanwhile shows the starts of the models for which `is_watched` holds.
pub(super) async fn during<T>(
    client: &Client,
    visibility: Visibility,
    is_watched: impl Fn(&Model) -> bool,
    work: impl Future<Output = T>,
) -> T {
    let mut display =
        Display { spinner: ProgressBar::new_spinner(), activities: BTreeMap::new(), printed: BTreeSet::new() };
    if visibility == Visibility::Never || (visibility == Visibility::AtTerminal && display.spinner.is_hidden()) {
        return work.await;
    }
    let shown = async {
        // Progress is an extra, which needs the admin key. Whether the command fails is up to `work`.
        let _ = follow(client, is_watched, &mut display).await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = work => outcome,
        never = shown => never,
    }
}

async fn follow(client: &Client, is_watched: impl Fn(&Model) -> bool, display: &mut Display) -> Result<()> {
    let mut events = client.subscribe("/api/events").await?;
    while let Some(event) = events.next().await? {
        if event.kind == "model"
            && let Some(model) = Some(client.decode(event.data.as_bytes())?).filter(&is_watched)
        {
            if display.spinner.is_hidden() { display.print_new_steps(&model) } else { display.redraw(&model) }
        }
    }
    Ok(())
}

struct Display {
    spinner: ProgressBar,
    /// What each model that is starting does now.
    activities: BTreeMap<String, String>,
    /// The steps that have had their line: a model, the bits of the time at which its start began, and the step.
    printed: BTreeSet<(String, u64, String)>,
}

impl Display {
    fn redraw(&mut self, model: &Model) {
        match model.activity() {
            Some(activity) => drop(self.activities.insert(model.name.clone(), activity)),
            None if model.start_under_way().is_none() => drop(self.activities.remove(&model.name)),
            None => {}
        }
        if self.activities.is_empty() {
            return;
        }
        if self.spinner.message().is_empty() {
            self.spinner
                .set_style(ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}").expect("it is valid"));
            self.spinner.enable_steady_tick(Duration::from_millis(100));
        }
        let each: Vec<_> = self.activities.iter().map(|(name, activity)| format!("{name}: {activity}")).collect();
        self.spinner.set_message(printable(&each.join("; ")));
    }

    /// Prints each phase once, and the fetch at each tenth.
    fn print_new_steps(&mut self, model: &Model) {
        let Some(start) = model.start_under_way() else { return };
        let phases = start.phases.iter().map(|it| (it.phase.clone(), it.phase.clone()));
        let fetch = model.fetch.filter(|fetch| fetch.percent() > 0);
        let fetch = fetch.map(|fetch| (format!("fetch {}", fetch.percent() / 10), format!("fetch {fetch}")));
        for (step, text) in phases.chain(fetch) {
            if self.printed.insert((model.name.clone(), start.began.to_bits(), step)) {
                output::note(printable(&format!("{}: {text}", model.name)));
            }
        }
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        if !self.spinner.message().is_empty() {
            self.spinner.finish_and_clear();
        }
    }
}
