//! The scheduler's decisions, as a state machine.
//!
//! [`Policy::step`] takes one input and the current time, and returns the actions to carry out. Nothing in this folder
//! reads a clock, does I/O, takes a lock or spawns a task, so the same inputs at the same times give the same actions.
//!
//! A *run* is one life of a model's engine, from the opening of its files to the exit of its last process. A step first
//! records its input. It then starts and stops runs, admits queued requests and hands out memory, as the new state
//! requires.
//!
//! `model`, `run`, `health`, `files` and `messages` hold the state, and know nothing of the rules. Each other file adds
//! the rules for one concern, as methods of [`Policy`] and of its models.

mod adapters;
mod admission;
mod allocation;
mod control;
mod files;
mod health;
mod lifecycle;
mod measurement;
mod messages;
mod model;
mod reports;
mod rollout;
mod run;
#[cfg(test)]
mod tests;
mod view;
mod weight_swap;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use files::Files;
use measurement::Capacity;
pub(super) use measurement::NOTICEABLE_BYTES;
use messages::Step;
pub(super) use messages::{Action, Input, LogEntry, Measurement, RequestKind, Route, RunReport};
pub(crate) use messages::{AdapterStatus, RunCommand, SwapKey};
use model::{Goal, ManagedModel};
use run::Run;

use super::Refusal;
pub(super) use super::ids::{RequestId, RunId, Time};
use crate::engines::Engine;
use crate::failure::Failure;
use crate::memory::Reservation;
use crate::spec::{ModelSpec, Server};

/// Everything that the scheduler's decisions depend on.
pub(super) struct Policy {
    server: Arc<Server>,
    models: BTreeMap<String, ManagedModel>,
    capacity: Capacity,
    /// Set once a shutdown has begun. New requests are refused from then on.
    is_closing: bool,
    /// Why the last reload of the config failed. A reload that succeeds clears it.
    config_error: Option<Failure>,
    last_run: RunId,
}

impl Policy {
    /// Returns a policy that has no models, and no memory until it is given a measurement.
    pub(super) fn new(server: Server) -> Self {
        Self {
            server: Arc::new(server),
            models: BTreeMap::new(),
            capacity: Capacity::default(),
            is_closing: false,
            config_error: None,
            last_run: RunId(0),
        }
    }

    /// Returns the actions that follow from `input`, in the order in which to carry them out.
    ///
    /// `time` must not be earlier than that of the previous step.
    pub(super) fn step(&mut self, input: Input, time: Time) -> Vec<Action> {
        let mut step = Step::at(time);
        self.record(input, &mut step);
        self.advance_models(&mut step);
        self.allocate_memory(&mut step);
        self.forget_removed_models(&mut step);
        step.into_actions()
    }

    fn record(&mut self, input: Input, step: &mut Step) {
        match input {
            Input::Tick => self.expire_queued_requests(step),
            Input::Configure { server, models } => self.configure(server, models, step),
            Input::ConfigError(error) => self.set_config_error(error, step),
            Input::EngineChosen { spec, engine } => {
                if let Some(model) = self.models.get_mut(&spec.name).filter(|model| model.is_current(&spec)) {
                    model.engine.get_or_insert(engine);
                    step.model_changed(&spec.name);
                }
            }
            Input::RequestArrived { request, route, kind } => self.enqueue(request, route, kind, step),
            Input::RequestEnded { request, model, status, waited } => {
                if let Some(model) = self.models.get_mut(&model) {
                    model.end_request(request, step.now());
                    if let Some(status) = status {
                        model.counts.add_request(status, waited);
                    }
                }
            }
            Input::Run(run, report) => self.record_report(run, report, step),
            Input::Measured(measurement) => self.record_measurement(&measurement, step),
            Input::Unload { model, disables } => {
                self.models.entry(model).and_modify(|model| model.unload(disables, step));
            }
            Input::Start(model) => {
                self.models.entry(model).and_modify(|model| {
                    model.clear_obstacles(step);
                    model.start_unasked();
                });
            }
            Input::Enable(model) => {
                self.models.entry(model).and_modify(|model| model.enable(step));
            }
            Input::Recheck => self.models.values_mut().for_each(|model| model.recheck(step)),
            Input::RetryFailed => self.models.values_mut().for_each(ManagedModel::retry_if_failed),
            Input::Close => self.is_closing = true,
            Input::Abort => {
                self.is_closing = true;
                for model in self.models.values_mut() {
                    model.refuse_queued(&Refusal::closing(), step);
                    model.stop_all_for_shutdown(step);
                }
            }
        }
    }

    fn configure(&mut self, server: Box<Server>, specs: Vec<ModelSpec>, step: &mut Step) {
        self.capacity.limit_host(server.memory);
        self.server = server.into();
        for (name, model) in &mut self.models {
            if model.goal != Goal::Remove && specs.iter().all(|spec| spec.name != *name) {
                model.remove(step);
            }
        }
        for spec in specs.into_iter().map(Arc::new) {
            match self.models.get_mut(&spec.name) {
                Some(model) => model.reconfigure(spec, step),
                None => {
                    self.models.insert(spec.name.clone(), ManagedModel::new(spec, step));
                }
            }
        }
        step.act(Action::MeasureMemory);
    }

    fn set_config_error(&mut self, error: Option<Failure>, step: &mut Step) {
        if self.config_error == error {
            return;
        }
        if let Some(failure) = &error {
            step.log("", LogEntry::Failure(failure.clone()));
        }
        self.config_error = error;
        step.act(Action::PublishConfig);
    }

    fn forget_removed_models(&mut self, step: &mut Step) {
        self.models.retain(|name, model| {
            let is_gone = model.goal == Goal::Remove && model.is_empty();
            if is_gone {
                step.act(Action::PublishRemoval(name.clone()));
            }
            !is_gone
        });
    }

    fn all_runs(&self) -> impl Iterator<Item = &Run> {
        self.models.values().flat_map(|model| model.runs.values())
    }

    fn run(&self, id: RunId) -> Option<&Run> {
        self.models.values().find_map(|model| model.runs.get(&id))
    }

    fn run_mut(&mut self, id: RunId) -> Option<&mut Run> {
        self.model_with_run(id)?.runs.get_mut(&id)
    }

    fn model_with_run(&mut self, id: RunId) -> Option<&mut ManagedModel> {
        self.models.values_mut().find(|model| model.runs.contains_key(&id))
    }

    /// Returns the models that the config names. The others only finish the requests that they had.
    fn configured_models(&self) -> impl Iterator<Item = &ManagedModel> {
        self.models.values().filter(|model| model.goal != Goal::Remove)
    }
}

/// Questions about the state. None of them changes it.
impl Policy {
    pub(super) fn server(&self) -> &Arc<Server> {
        &self.server
    }

    pub(super) fn config_error(&self) -> Option<&Failure> {
        self.config_error.as_ref()
    }

    /// Whether the server takes requests, and each preloaded model has started or failed once.
    pub(super) fn is_ready(&self) -> bool {
        !self.is_closing && self.models.values().all(|model| model.goal != Goal::Preload)
    }

    /// Returns why the first model cannot answer, if none can.
    pub(super) fn outage(&self) -> Option<Failure> {
        let failures: Option<Vec<_>> = self.configured_models().map(ManagedModel::outage).collect();
        failures?.into_iter().next()
    }

    /// Whether no rollout is due or under way, nor a start that no request has asked for.
    pub(super) fn is_settled(&self) -> bool {
        self.is_closing || self.configured_models().all(|model| model.is_settled() && model.has_reached_goal())
    }

    /// Returns why the first model that does not serve all that its config asks for fails to.
    pub(super) fn rollout_failure(&self) -> Option<Failure> {
        self.configured_models().find_map(ManagedModel::rollout_failure)
    }

    /// Returns each model that takes requests, with the run that it admits them to.
    pub(super) fn live_runs(&self) -> impl Iterator<Item = (&str, RunId)> {
        self.models.iter().filter_map(|(name, model)| Some((name.as_str(), model.live_run()?.id)))
    }

    pub(super) fn has_requests(&self, id: RunId) -> bool {
        self.all_runs().any(|run| run.id == id && run.requests > 0)
    }

    /// Whether each model that is to start has done so or failed, and each that has left the config is gone.
    pub(super) fn has_applied_config(&self) -> bool {
        let is_applied = |model: &ManagedModel| match model.goal {
            Goal::OnDemand => model.is_settled(),
            _ => model.has_reached_goal(),
        };
        self.is_closing || self.models.values().all(is_applied)
    }

    /// Whether no run and no request is left.
    pub(super) fn is_empty(&self) -> bool {
        self.models.values().all(ManagedModel::is_empty)
    }

    pub(super) fn has_one_model(&self) -> bool {
        self.configured_models().count() == 1
    }

    /// Whether the config still asks for the engine that `spec` would start.
    pub(super) fn is_current(&self, spec: &ModelSpec) -> bool {
        self.models.get(&spec.name).is_some_and(|model| model.is_current(spec))
    }

    /// Whether one of the model's runs was started with its present config.
    pub(super) fn has_current_run(&self, name: &str) -> bool {
        self.models.get(name).is_some_and(|model| model.runs.values().any(|run| model.is_current(&run.spec)))
    }

    pub(super) fn runs_of(&self, name: &str) -> Vec<RunId> {
        self.models.get(name).map(|model| model.runs.keys().copied().collect()).unwrap_or_default()
    }

    /// Whether a run is still to go on with its start, which it is not once it has failed or been told to stop.
    pub(super) fn is_starting(&self, run: RunId) -> bool {
        self.models.values().filter_map(|model| model.runs.get(&run)).any(|run| run.state.is_starting())
    }

    pub(super) fn only_looks_for_new_files(&self, run: RunId) -> bool {
        self.models.values().any(|model| model.runs.get(&run).is_some_and(|run| model.only_looks_for_new_files(run)))
    }

    pub(super) fn changes_args(&self, spec: &ModelSpec) -> bool {
        let live = self.models.get(&spec.name).and_then(|model| model.live_run());
        live.is_some_and(|live| live.spec.launch.args != spec.launch.args)
    }

    /// Returns the engine that the config names for the model, or else the one that was last chosen for it.
    pub(super) fn engine_of(&self, name: &str) -> Option<Engine> {
        self.models.get(name)?.engine
    }

    /// Returns the most memory at which the model was measured since its config last changed.
    pub(super) fn peak_memory_of(&self, name: &str) -> Reservation {
        self.models.get(name).map(|model| model.peak_memory.clone()).unwrap_or_default()
    }

    pub(super) fn reservation_of(&self, run: RunId) -> Reservation {
        self.run(run).map(|run| run.memory.reserved.clone()).unwrap_or_default()
    }

    /// Returns each model's name with its numbers of queued and admitted requests.
    pub(super) fn request_counts(&self) -> impl Iterator<Item = (&str, RequestCounts)> {
        self.models.iter().map(|(name, model)| {
            (name.as_str(), RequestCounts { queued: model.queue.len(), admitted: model.admitted.len() })
        })
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct RequestCounts {
    pub(super) queued: usize,
    pub(super) admitted: usize,
}

/// Returns whether `duration` has passed between `since` and `now`.
fn has_elapsed(duration: Duration, since: Instant, now: Instant) -> bool {
    now.saturating_duration_since(since) >= duration
}
