//! Lets a test play the clients, the runs and the clock, one step at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{POOL_BYTES, any_engine, default_server, files, on_host, route_to, seconds, time_at};
use crate::failure::Failure;
use crate::memory::{GpuMemory, MemoryNeed, Reservation};
use crate::scheduler::policy::{Action, Input, Measurement, Policy, RequestId, RequestKind, Route, RunId, RunReport};
use crate::scheduler::{ModelState, ModelView, Refusal, RunCommand};
use crate::spec::{ModelSpec, Server};

/// A method that takes a model's name acts on that model's newest run.
pub(super) struct Script {
    pub(super) policy: Policy,
    pub(super) now: Instant,
    /// Every run that was started, with its config and the files that it was to restore.
    started: Vec<(RunId, Arc<ModelSpec>, Option<String>)>,
    granted: BTreeMap<RunId, Reservation>,
    pub(super) told_to_stop: Vec<RunId>,
    /// Each run that gave its engine to another, with that other.
    pub(super) handovers: Vec<(RunId, RunId)>,
    /// How often a run was told to sync its adapters.
    pub(super) syncs: usize,
    /// The model of each request.
    requests: BTreeMap<RequestId, String>,
    answers: BTreeMap<RequestId, Result<RunId, Refusal>>,
}

impl Script {
    /// Begins with the default settings, on a machine whose host and two GPUs are free.
    pub(super) fn new(models: impl Into<Vec<ModelSpec>>) -> Self {
        Self::with_server(default_server(), models)
    }

    pub(super) fn with_server(server: Server, models: impl Into<Vec<ModelSpec>>) -> Self {
        let mut script = Self {
            policy: Policy::new(server.clone()),
            now: Instant::now(),
            started: Vec::new(),
            granted: BTreeMap::new(),
            told_to_stop: Vec::new(),
            handovers: Vec::new(),
            syncs: 0,
            requests: BTreeMap::new(),
            answers: BTreeMap::new(),
        };
        script.measure(POOL_BYTES, [POOL_BYTES; 2], []);
        script.configure(server, models);
        script
    }

    pub(super) fn send(&mut self, input: Input) {
        for action in self.policy.step(input, time_at(self.now)) {
            match action {
                Action::StartRun { run, spec, restores } => self.started.push((run, spec, restores)),
                Action::GrantMemory { run, reservation } => assert!(self.granted.insert(run, reservation).is_none()),
                Action::HandOverEngine { from, to } => self.handovers.push((from, to)),
                Action::Command(run, RunCommand::Stop { .. }) => self.told_to_stop.push(run),
                Action::Command(_, RunCommand::SyncAdapters(_)) => self.syncs += 1,
                Action::Admit { request, run } => assert!(self.answers.insert(request, Ok(run)).is_none()),
                Action::Refuse { request, refusal } => assert!(self.answers.insert(request, Err(refusal)).is_none()),
                _ => {}
            }
        }
    }

    pub(super) fn wait(&mut self, duration: f64) {
        self.now += seconds(duration);
        self.send(Input::Tick);
    }

    pub(super) fn configure(&mut self, server: Server, models: impl Into<Vec<ModelSpec>>) {
        self.send(Input::Configure { server: Box::new(server), models: models.into() });
    }

    /// Sends a measurement in which the engines of the models in `seen` hold that much, and no other can be seen.
    pub(super) fn measure<const N: usize>(
        &mut self,
        host_free: u64,
        gpus_free: [u64; 2],
        seen: [(&str, Reservation); N],
    ) {
        self.send(Input::Measured(Measurement {
            began: self.now,
            host: Some((host_free, POOL_BYTES)),
            gpus: Some(gpus_free.map(|free| GpuMemory::Own { free, total: POOL_BYTES }).into()),
            runs: seen.into_iter().map(|(name, used)| (self.run(name), used)).collect(),
        }));
    }

    pub(super) fn request(&mut self, name: &str) -> RequestId {
        self.arrive(route_to(name), RequestKind::Inference)
    }

    /// Sends a request that names an alias or an adapter.
    pub(super) fn request_by(&mut self, name: &str) -> RequestId {
        let Ok(route) = self.policy.route(Some(name)) else { panic!("no model serves `{name}`") };
        self.arrive(route, RequestKind::Inference)
    }

    /// Returns the run that a request is admitted to at once, if any. The request ends.
    pub(super) fn answering_run(&mut self, name: &str) -> Option<RunId> {
        let request = self.request_by(name);
        self.end(request);
        self.admitted_to(request)
    }

    pub(super) fn load(&mut self, name: &str) -> RequestId {
        self.arrive(route_to(name), RequestKind::Load)
    }

    fn arrive(&mut self, route: Route, kind: RequestKind) -> RequestId {
        let request = RequestId(self.requests.len() as u64);
        self.requests.insert(request, route.model.clone());
        self.send(Input::RequestArrived { request, route, kind });
        request
    }

    pub(super) fn end(&mut self, request: RequestId) {
        let model = self.requests[&request].clone();
        self.send(Input::RequestEnded { request, model, status: Some(200), waited: Duration::ZERO });
    }

    pub(super) fn report(&mut self, name: &str, report: RunReport) {
        self.send(Input::Run(self.run(name), report));
    }

    pub(super) fn open(&mut self, name: &str, fingerprint: &str) {
        self.report(name, RunReport::Opened { engine: any_engine(), files: files(fingerprint) });
    }

    pub(super) fn ask_for_memory(&mut self, name: &str, need: MemoryNeed) {
        self.open(name, "first version");
        self.need_memory(name, need);
    }

    /// Like `ask_for_memory`, for a run whose files are open already.
    pub(super) fn need_memory(&mut self, name: &str, need: MemoryNeed) {
        self.report(name, RunReport::NeedsMemory { need, floor: Reservation::new() });
    }

    pub(super) fn become_ready(&mut self, name: &str) {
        assert!(self.has_memory(name), "`{name}` has no memory to start with");
        self.report(name, RunReport::Launched { from_standby: false });
        self.report(name, RunReport::Ready);
    }

    /// Takes a run that has just begun through a start that succeeds.
    pub(super) fn complete_start(&mut self, name: &str, host_bytes: u64) {
        self.ask_for_memory(name, on_host(host_bytes));
        self.become_ready(name);
    }

    /// Starts a stopped model with a request, which it returns while that is still being answered.
    pub(super) fn start_busy(&mut self, name: &str, host_bytes: u64) -> RequestId {
        let request = self.request(name);
        self.complete_start(name, host_bytes);
        assert!(self.is_admitted(request));
        request
    }

    pub(super) fn start_idle(&mut self, name: &str, host_bytes: u64) {
        let request = self.start_busy(name, host_bytes);
        self.end(request);
    }

    /// Takes a run that has just begun through a start whose engine fails.
    pub(super) fn fail_start(&mut self, name: &str, failure: Failure) {
        self.ask_for_memory(name, on_host(1));
        self.report(name, RunReport::Failed(failure));
        self.report(name, RunReport::Ended);
    }

    pub(super) fn crash(&mut self, name: &str) {
        self.report(name, RunReport::Crashed);
        self.report(name, RunReport::Failed(super::retryable_failure()));
        self.report(name, RunReport::Ended);
    }

    /// Ends a run that has been told to stop.
    pub(super) fn exit(&mut self, name: &str) {
        self.exit_run(self.run(name));
    }

    #[track_caller]
    pub(super) fn exit_run(&mut self, run: RunId) {
        assert!(self.told_to_stop.contains(&run), "{run:?} was not told to stop");
        self.send(Input::Run(run, RunReport::Ended));
    }

    /// Returns the arguments of the model's newest run, and the files that it was to restore.
    pub(super) fn newest_version(&self, name: &str) -> (String, Option<&str>) {
        let (_, spec, restores) = self.started.iter().rfind(|(_, spec, _)| spec.name == name).expect("no run");
        (spec.launch.args.concat(), restores.as_deref())
    }

    pub(super) fn run(&self, name: &str) -> RunId {
        self.started.iter().rfind(|(_, spec, _)| spec.name == name).expect("the model was never started").0
    }

    pub(super) fn runs_started(&self, name: &str) -> usize {
        self.started.iter().filter(|(_, spec, _)| spec.name == name).count()
    }

    pub(super) fn has_memory(&self, name: &str) -> bool {
        self.granted.contains_key(&self.run(name))
    }

    pub(super) fn is_told_to_stop(&self, name: &str) -> bool {
        self.told_to_stop.contains(&self.run(name))
    }

    pub(super) fn view(&self, name: &str) -> ModelView {
        self.policy.view(name, self.now).expect("there is no such model")
    }

    pub(super) fn state(&self, name: &str) -> ModelState {
        self.view(name).state
    }

    pub(super) fn is_waiting(&self, request: RequestId) -> bool {
        !self.answers.contains_key(&request)
    }

    pub(super) fn is_admitted(&self, request: RequestId) -> bool {
        self.admitted_to(request).is_some()
    }

    pub(super) fn admitted_to(&self, request: RequestId) -> Option<RunId> {
        self.answers.get(&request)?.as_ref().ok().copied()
    }

    /// Checks that the request was refused with this status, and with `text` in its message or its hint.
    #[track_caller]
    pub(super) fn expect_refusal(&self, request: RequestId, status: u16, text: &str) -> &Refusal {
        let Some(Err(refusal)) = self.answers.get(&request) else { panic!("the request was not refused") };
        assert_eq!(refusal.status.as_u16(), status);
        assert!(refusal.failure.to_string().contains(text), "{}", refusal.failure);
        refusal
    }
}
