//! Steps the policy at the real time, and carries out its actions with channels, tasks and the log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{broadcast, mpsc, oneshot};

use super::policy::{Action, Input, LogEntry, NOTICEABLE_BYTES, Policy, RequestCounts, RequestId, RunId, Time};
use super::standby::StandbySlot;
use super::view::StandbyView;
use super::{Grant, ModelView, Refusal, RunCommand, RunHandle, Scheduler, ServerSentEvent};
use crate::histograms::Histograms;
use crate::log;
use crate::process::{Endpoint, GroupId, Process};
use crate::spec::Server;
use crate::support::lock;

/// The policy, with the channels and processes that it knows only by their ids.
pub(super) struct Shell {
    pub(super) policy: Policy,
    pub(super) runs: BTreeMap<RunId, RunLink>,
    /// Where to send the answer to each request that has not been admitted or refused yet.
    pub(super) unanswered: BTreeMap<RequestId, oneshot::Sender<Result<Arc<Endpoint>, Refusal>>>,
    pub(super) last_request: RequestId,
    /// The standby of each model in the config, by the model's name.
    pub(super) standbys: BTreeMap<String, StandbySlot>,
    /// Each GPU's name for `CUDA_VISIBLE_DEVICES`, in the order of their numbers.
    pub(super) gpu_names: Vec<String>,
    pub(super) histograms: Histograms,
    published_gauges: BTreeMap<String, Gauges>,
}

/// The ways to reach a run's task and its engine.
pub(super) struct RunLink {
    commands: mpsc::UnboundedSender<RunCommand>,
    /// This is set while the run waits for memory.
    pub(super) grant: Option<oneshot::Sender<Grant>>,
    /// The engine's processes, once they have been started.
    pub(super) group: Option<GroupId>,
    /// The engine's server, once it is ready.
    pub(super) endpoint: Option<Arc<Endpoint>>,
    /// The run whose engine this one was given.
    pub(super) donor: Option<RunId>,
    /// That engine, from when the donor lets go of it until this run takes it.
    pub(super) donated: Option<Process>,
}

/// The figures of a model that change too often for an event each time, and are published once a tick instead.
#[derive(Default)]
struct Gauges {
    requests: RequestCounts,
    standby: Option<StandbyView>,
}

impl Gauges {
    fn differ_noticeably(&self, other: &Self) -> bool {
        let standby_differs = match (&self.standby, &other.standby) {
            (Some(one), Some(other)) => {
                one.state != other.state || one.memory.abs_diff(other.memory) > NOTICEABLE_BYTES
            }
            (one, other) => one.is_some() != other.is_some(),
        };
        self.requests != other.requests || standby_differs
    }
}

/// A task that is to be spawned once the lock has been released.
type Spawn = Box<dyn FnOnce()>;

impl Scheduler {
    pub(super) fn send(self: &Arc<Self>, input: Input) {
        self.send_with(|_| (Some(input), ()));
    }

    /// Calls `prepare`, and steps the policy with the input that it returns, without releasing the lock in between.
    pub(super) fn send_with<T>(self: &Arc<Self>, prepare: impl FnOnce(&mut Shell) -> (Option<Input>, T)) -> T {
        let mut shell = lock(&self.shell);
        let (input, result) = prepare(&mut shell);
        let Some(input) = input else { return result };
        // The clock is read under the lock, so that the policy never sees time go backwards.
        let time = Time { monotonic: Instant::now(), unix_seconds: log::now() };
        let actions = shell.policy.step(input, time);
        let spawns: Vec<_> = actions.into_iter().filter_map(|action| self.carry_out(action, &mut shell)).collect();
        drop(shell);
        // A runtime that is shutting down drops a new task at once, and dropping a run's handle takes the lock.
        spawns.into_iter().for_each(|spawn| spawn());
        self.stepped.notify_waiters();
        result
    }

    /// A message whose receiver has gone is dropped. The policy learns of that from the input that says so.
    fn carry_out(self: &Arc<Self>, action: Action, shell: &mut Shell) -> Option<Spawn> {
        match action {
            Action::StartRun { run, spec, restores } => {
                let (commands, receiver) = mpsc::unbounded_channel();
                let link = RunLink { commands, grant: None, group: None, endpoint: None, donor: None, donated: None };
                shell.runs.insert(run, link);
                let scheduler = Arc::clone(self);
                let server = Arc::clone(shell.policy.server());
                return Some(Box::new(move || {
                    (scheduler.runner.run)(RunHandle::new(&scheduler, run, spec, server, restores), receiver);
                }));
            }
            Action::PrepareStandby(spec) => {
                shell.standbys.entry(spec.name.clone()).or_default().enable();
                let scheduler = Arc::clone(self);
                return Some(Box::new(move || (scheduler.runner.prepare_standby)(scheduler, spec)));
            }
            Action::ReleaseStandby(name) => {
                shell.standbys.remove(&name);
            }
            Action::GrantMemory { run, reservation } => {
                let _ = shell.runs.get_mut(&run)?.grant.take()?.send(Grant::Memory(reservation));
            }
            Action::HandOverEngine { from, to } => {
                let donor = shell.runs.get_mut(&from)?;
                let _ = donor.commands.send(RunCommand::HandOver);
                let group = donor.group.take();
                let heir = shell.runs.get_mut(&to)?;
                (heir.group, heir.donor) = (group, Some(from));
                let _ = heir.grant.take()?.send(Grant::Engine);
            }
            Action::Command(run, command) => {
                let _ = shell.runs.get(&run)?.commands.send(command);
            }
            Action::Admit { request, run } => {
                let answer = shell.unanswered.remove(&request)?;
                let _ = answer.send(Ok(shell.runs.get(&run)?.endpoint.clone()?));
            }
            Action::Refuse { request, refusal } => {
                let _ = shell.unanswered.remove(&request)?.send(Err(refusal));
            }
            Action::MeasureMemory => self.measurement_wanted.notify_one(),
            Action::CountStart { model, seconds } => shell.histograms.observe_start(&model, seconds),
            Action::Log { model, entry } => match entry {
                LogEntry::Info(message) => log::info(&model, message),
                LogEntry::Warning(message) => log::warn(&model, message),
                LogEntry::Failure(failure) => log::failure(&model, &failure),
            },
            Action::PublishModel(name) => shell.publish_model(&name, &self.events),
            Action::PublishRemoval(name) => {
                shell.published_gauges.remove(&name);
                shell.histograms.forget(&name);
                log::forget(&name);
                let _ = self.events.send(ServerSentEvent::removed(&name));
            }
            Action::PublishConfig => {
                let _ = self.events.send(ServerSentEvent::config(shell.policy.config_error()));
            }
        }
        None
    }
}

impl Shell {
    pub(super) fn new(server: Server) -> Self {
        Self {
            policy: Policy::new(server),
            runs: BTreeMap::new(),
            unanswered: BTreeMap::new(),
            last_request: RequestId(0),
            standbys: BTreeMap::new(),
            gpu_names: Vec::new(),
            histograms: Histograms::default(),
            published_gauges: BTreeMap::new(),
        }
    }

    pub(super) fn views(&self, now: Instant) -> Vec<ModelView> {
        self.policy.views(now).map(|view| ModelView { standby: self.standby_view(&view.name), ..view }).collect()
    }

    pub(super) fn view(&self, name: &str, now: Instant) -> Option<ModelView> {
        Some(ModelView { standby: self.standby_view(name), ..self.policy.view(name, now)? })
    }

    fn standby_view(&self, name: &str) -> Option<StandbyView> {
        self.standbys.get(name)?.view()
    }

    fn publish_model(&mut self, name: &str, events: &broadcast::Sender<ServerSentEvent>) {
        if events.receiver_count() == 0 {
            return;
        }
        let Some(view) = self.view(name, Instant::now()) else { return };
        let _ = events.send(ServerSentEvent::model(&view));
        let requests = RequestCounts { queued: view.queued, admitted: view.running };
        self.published_gauges.insert(view.name, Gauges { requests, standby: view.standby });
    }

    pub(super) fn publish_changed_gauges(&mut self, events: &broadcast::Sender<ServerSentEvent>) {
        if events.receiver_count() == 0 {
            // The next subscriber begins with the figures of its own time, whatever was published before it.
            return self.published_gauges.clear();
        }
        let mut changed = Vec::new();
        for (name, requests) in self.policy.request_counts() {
            let gauges = Gauges { requests, standby: self.standby_view(name) };
            if self.published_gauges.get(name).is_none_or(|published| published.differ_noticeably(&gauges)) {
                changed.push(name.to_owned());
            }
        }
        for name in changed {
            self.publish_model(&name, events);
        }
    }
}
