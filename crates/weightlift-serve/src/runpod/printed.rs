//! The plan as `--print-config` shows it, and as the log does at a start. It holds no secret.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use weightlift::Result;
use weightlift::internal::printable;

use super::plan::{Mode, Plan};
use super::variables::{Given, Ignored};
use crate::engines::drivers::vllm;
use crate::secrets::Secrets;

/// What `weightlift runpod` would run.
#[derive(Serialize)]
pub struct Printed {
    mode: &'static str,
    /// At a start, the model is a folder of its small files, and the manager adds an address and a share of memory.
    command: Vec<String>,
    /// What the engine's environment gains.
    environment: BTreeMap<String, String>,
    settings: Vec<Setting>,
    ignored: Vec<Ignored>,
}

#[derive(Serialize)]
struct Setting {
    name: String,
    value: String,
    origin: String,
}

impl Printed {
    pub(super) fn of(Plan { model, mode, cache_dir, settings, ignored, .. }: &Plan) -> Result<Self> {
        let (launch, secrets) = (&model.launch, Secrets::of(&model.launch.env));
        let adapters = launch.adapters.iter().map(|(name, source)| (name.clone(), source.uri.clone())).collect();
        let described = &launch.config_source.as_ref().unwrap_or(&launch.source).uri;
        let args =
            vllm::base_job(&model.name, launch, described, launch.source.loader_options(cache_dir), adapters)?.args;
        let setting = |(name, Given { value, origin }): &(String, Given)| Setting {
            name: secrets.hide_named("", name),
            value: secrets.hide_named(name, value),
            origin: origin.clone(),
        };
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
                .map(|it| Ignored { name: it.name.clone(), reason: secrets.hide(&it.reason) })
                .collect(),
        })
    }
}

impl fmt::Display for Printed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |word: &String| shlex::try_quote(&printable(word)).unwrap_or_default().into_owned();
        let variables = self.environment.iter().map(|(name, value)| format!("{name}={}", quoted(value)));
        let command: Vec<_> = variables.chain(self.command.iter().map(quoted)).collect();
        writeln!(f, "mode: {}\ncommand: {}\nsettings:", self.mode, command.join(" "))?;
        for Setting { name, value, origin } in &self.settings {
            writeln!(f, "  {:<40}  from {}", printable(format!("{name} {value}").trim()), printable(origin))?;
        }
        if !self.ignored.is_empty() {
            writeln!(f, "ignored:")?;
        }
        self.ignored.iter().try_for_each(|it| writeln!(f, "  {:<40}  {}", printable(&it.name), printable(&it.reason)))
    }
}
