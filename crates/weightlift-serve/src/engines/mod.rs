//! The inference engines. Each has a [`Driver`] in `drivers`; the other modules hold what all drivers share.

mod args;
mod driver;
pub(crate) mod drivers;
mod environment;
mod ignored_field;
mod known_error;
mod launch;
mod locate;
mod model;
mod plugin;

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::fmt;

pub(crate) use args::{Args, check_argument};
use driver::{AdapterSupport, Api, Driver, Flags, ManagedSetting, PythonPackage, RequestField};
pub(crate) use driver::{
    ControlRequest, GpuAllocation, Job, Preallocation, Runtime, RuntimeAdapters, StartContext, WeightSwap,
};
pub(crate) use environment::{Environment, environment};
pub(crate) use ignored_field::IgnoredField;
use ignored_field::ignored;
pub(crate) use known_error::{Cause, KnownError};
pub(crate) use launch::{EngineSettings, Launch, Source};
pub(crate) use locate::{Install, locate, python_with};
pub(crate) use model::{Adapter, Model, Profile, Shape, Task};
use serde::Serialize;
use weightlift::internal::{Format, Handover};
use weightlift::{Error, ErrorCode};

use crate::failure::{Failure, Result, nearest};

/// One of the registered engines. It is compared, printed and serialised as its name.
#[derive(Clone, Copy, Serialize)]
#[serde(into = "&str")]
pub(crate) struct Engine(&'static dyn Driver);

impl Engine {
    /// Every engine, the preferred ones first.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        drivers::REGISTRY.iter().copied()
    }

    /// The engines that may be chosen for weights in `format`, the preferred ones first.
    pub(crate) fn reading(format: Format) -> impl Iterator<Item = Self> {
        Self::all().filter(move |engine| engine.0.formats().contains(&format))
    }

    /// The same, less those that do not serve `task`.
    pub(crate) fn serving(format: Format, task: Task) -> impl Iterator<Item = Self> {
        Self::reading(format).filter(move |engine| engine.0.api().tasks.contains(&task))
    }

    /// Finds an engine by its name, whatever the case.
    pub(crate) fn parse(name: &str) -> weightlift::Result<Self> {
        Self::all().find(|engine| name.trim().eq_ignore_ascii_case(engine.name())).ok_or_else(|| {
            let names: Vec<_> = Self::all().map(Self::name).collect();
            let suggestion = nearest(name, names.iter().copied()).map(|near| format!("did you mean `{near}`? "));
            let hint = format!("{}choose from {}", suggestion.unwrap_or_default(), names.join(", "));
            Error::new(ErrorCode::InvalidArgument, format!("there is no engine `{name}`"), hint)
        })
    }

    pub(crate) fn driver(self) -> &'static dyn Driver {
        self.0
    }

    pub(crate) fn name(self) -> &'static str {
        self.0.name()
    }

    pub(crate) fn is_python(self) -> bool {
        matches!(self.0.runtime(), Runtime::Python(_))
    }

    /// Whether it will read the weights through weightlift's loader, and so needs no copy of the files.
    pub(crate) fn uses_loader(self, launch: &Launch) -> bool {
        // The loader's source is an argument, and engines log their arguments, so it must not hold a secret.
        let has_no_secret = crate::secrets::hide_in_urls(&launch.source.uri) == launch.source.uri;
        has_no_secret && self.0.can_use_loader(launch)
    }

    /// Fails for a model that this engine is known not to serve.
    pub(crate) fn check(self, launch: &Launch, model: &Model) -> Result<()> {
        let serves_adapters = |engine: &Self| !matches!(engine.0.api().adapters, AdapterSupport::Unsupported);
        if !launch.adapters.is_empty() && !serves_adapters(&self) {
            let message = format!("{self} cannot serve LoRA adapters beside their model");
            let hint = format!("use {}, or merge the adapter", list_names(Self::all().filter(serves_adapters)));
            return Err(Failure::new(ErrorCode::Unsupported, message, hint));
        }
        self.0.check(launch, model)?;
        model.require_tokenizer(&launch.args)?;
        let task = model.shape.task;
        if !self.0.api().tasks.contains(&task) {
            let message = format!("{} {}, and {self} cannot serve it", model.display_source, task.description());
            let hint = format!("set the engine to {}", list_names(Self::serving(model.format, task)));
            return Err(Failure::new(ErrorCode::Unsupported, message, hint));
        }
        Ok(())
    }

    pub(crate) fn job(self, context: &StartContext<'_>) -> Result<Job> {
        let mut job = self.0.job(context)?;
        job.env.extend(context.model.handover.clone().map(|handover| (Handover::VARIABLE.into(), handover)));
        Ok(job)
    }

    /// The field that a request needs in order to get the adapter at index `chosen`, or else the base model.
    /// It is `None` if the request's `model` is enough.
    pub(crate) fn adapter_field(self, adapter_count: usize, chosen: Option<usize>) -> Option<RequestField> {
        match self.0.api().adapters {
            AdapterSupport::ByField(make_field) if adapter_count > 0 => Some(make_field(adapter_count, chosen)),
            _ => None,
        }
    }
}

/// The routes that are forwarded to engines.
pub(crate) fn inference_routes() -> BTreeSet<&'static str> {
    Engine::all().flat_map(|engine| engine.0.api().inference_routes).copied().collect()
}

/// Names engines as alternatives, as in "vllm, llama.cpp or openvino".
pub(crate) fn list_names(engines: impl Iterator<Item = Engine>) -> String {
    let names: Vec<_> = engines.map(Engine::name).collect();
    match names.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => names.concat(),
    }
}

impl From<Engine> for &str {
    fn from(engine: Engine) -> Self {
        engine.name()
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl PartialEq for Engine {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Engine {}

impl PartialOrd for Engine {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Engine {
    fn cmp(&self, other: &Self) -> Ordering {
        self.name().cmp(other.name())
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn no_two_engines_have_one_name() {
        assert_eq!(Engine::all().collect::<BTreeSet<_>>().len(), Engine::all().count());
    }

    #[test]
    fn every_task_has_an_engine_in_each_format() {
        for format in Engine::all().flat_map(|engine| engine.0.formats()) {
            assert!(Task::ALL.iter().all(|task| Engine::serving(*format, *task).next().is_some()));
        }
    }

    #[test]
    fn every_python_engine_has_a_module_that_starts_it() {
        let package = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../python/weightlift/_serve");
        for engine in Engine::all().filter(|engine| engine.is_python()) {
            let name = engine.name().replace('-', "_");
            let modules = [format!("{name}.py"), format!("{name}/__init__.py")];
            assert!(modules.iter().any(|module| package.join(module).is_file()), "{engine}");
        }
    }
}
