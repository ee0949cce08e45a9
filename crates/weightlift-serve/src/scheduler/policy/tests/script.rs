//! Lets a test play the clients, the runs and the clock, one step at a time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{POOL_BYTES, any_engine, default_server, files, on_host, route_to, seconds, time_at};
use crate::failure::Failure;
use crate::memory::{GpuMemory, MemoryNeed, Reservation};
use crate::scheduler::policy::{Action, Input, Measurement, Policy, RequestId, RequestKind, RunId, RunReport};
use crate::scheduler::{ModelState, ModelView, Refusal, RunCommand};
use crate::spec::{ModelSpec, Server};

/// A method that takes a model's name acts on that model's newest run.
pub(super) struct Script {
    pub(super) policy: Policy,
    pub(super) now: Instant,
    /// Every run that was started, with its model's name.
    started: Vec<(String, RunId)>,
    granted: BTreeMap<RunId, Reservation>,
    told_to_stop: Vec<RunId>,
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
                Action::StartRun { run, spec, .. } => self.started.push((spec.name.clone(), run)),
                Action::GrantMemory { run, reservation } => assert!(self.granted.insert(run, reservation).is_none()),
                Action::Command(run, RunCommand::Stop { .. }) => self.told_to_stop.push(run),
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
        self.arrive(name, RequestKind::Inference)
    }

    pub(super) fn load(&mut self, name: &str) -> RequestId {
        self.arrive(name, RequestKind::Load)
    }

    fn arrive(&mut self, name: &str, kind: RequestKind) -> RequestId {
        let request = RequestId(self.requests.len() as u64);
        self.requests.insert(request, name.into());
        self.send(Input::RequestArrived { request, route: route_to(name), kind });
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
        assert!(self.is_told_to_stop(name), "`{name}` was not told to stop");
        self.report(name, RunReport::Ended);
    }

    pub(super) fn run(&self, name: &str) -> RunId {
        self.started.iter().rfind(|(model, _)| model == name).expect("the model was never started").1
    }

    pub(super) fn runs_started(&self, name: &str) -> usize {
        self.started.iter().filter(|(model, _)| model == name).count()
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
