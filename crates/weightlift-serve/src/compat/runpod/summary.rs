//! The summary of a plan that `--print-config` prints, and that the log starts with. Its secrets are hidden.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use weightlift::Result;
use weightlift::internal::printable;

use super::plan::{Mode, Plan};
use super::variables::{IgnoredSetting, Setting};
use crate::engines::drivers::vllm;
use crate::secrets::Secrets;

/// What `weightlift runpod` would run.
#[derive(Serialize)]
pub struct PlanSummary {
    mode: &'static str,
    /// vLLM's command. At a real start, the model is given as a local folder with its config and tokenizer, and the
    /// manager adds a socket and a limit on memory.
    command: Vec<String>,
    /// The variables that are added to the engine's environment.
    environment: BTreeMap<String, String>,
    settings: Vec<SettingRow>,
    ignored: Vec<IgnoredSetting>,
}

#[derive(Serialize)]
struct SettingRow {
    name: String,
    value: String,
    origin: String,
}

impl PlanSummary {
    pub(super) fn of(Plan { model, mode, cache_dir, settings, ignored, .. }: &Plan) -> Result<Self> {
        let launch = &model.launch;
        let secrets = Secrets::of(&launch.env);
        let adapters = launch.adapters.iter().map(|(name, source)| (name.clone(), source.uri.clone())).collect();
        let model_path = &launch.config_source.as_ref().unwrap_or(&launch.source).uri;
        let args =
            vllm::base_job(&model.name, launch, model_path, launch.source.loader_options(cache_dir), adapters)?.args;
        let setting = |(name, Setting { value, origin, .. }): &(String, Setting)| SettingRow {
            name: secrets.hide_named("", name),
            value: secrets.hide_named(name, value),
            origin: origin.clone(),
        };
        // Each argument is paired with the one before it, since a flag's name shows whether its value is a secret.
        let before = [String::new()].into_iter().chain(args.clone());
        let command = before
            .zip(args)
            .map(|(flag, word)| secrets.hide_named(if flag.starts_with("--") { &flag } else { "" }, &word));
        Ok(Self {
            mode: if let Mode::Queue(_) = mode { "queue" } else { "load-balancer" },
            command: ["vllm".into()].into_iter().chain(command).collect(),
            environment: launch
                .env
                .iter()
                .map(|(name, value)| (name.clone(), secrets.hide_named(name, value)))
                .collect(),
            settings: settings.iter().map(setting).collect(),
            ignored: ignored
                .iter()
                .map(|it| IgnoredSetting { name: it.name.clone(), reason: secrets.hide(&it.reason) })
                .collect(),
        })
    }
}

impl fmt::Display for PlanSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |word: &String| shlex::try_quote(&printable(word)).unwrap_or_default().into_owned();
        let variables = self.environment.iter().map(|(name, value)| format!("{name}={}", quoted(value)));
        let command: Vec<_> = variables.chain(self.command.iter().map(quoted)).collect();
        writeln!(f, "mode: {}\ncommand: {}\nsettings:", self.mode, command.join(" "))?;
        for SettingRow { name, value, origin } in &self.settings {
            writeln!(f, "  {:<40}  from {}", printable(format!("{name} {value}").trim()), printable(origin))?;
        }
        if !self.ignored.is_empty() {
            writeln!(f, "ignored:")?;
        }
        self.ignored.iter().try_for_each(|it| writeln!(f, "  {:<40}  {}", printable(&it.name), printable(&it.reason)))
    }
}
