//! Runs the policy in a simulated world of clients, engines and an operator, all of whose choices come from one seed.
//!
//! The world keeps its own records and sees only the policy's actions, so that a fault in the policy's records cannot
//! hide itself. It panics if an action is impossible, and `properties` judges the rest from its [`Findings`].

mod clients;
mod engines;
mod machine;
mod operator;
mod weight_swaps;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use clients::SimulatedRequest;
use engines::{RunStage, SimulatedRun};
use fastrand::Rng;
use machine::SimulatedMachine;
use operator::{SimulatedModel, choose_need};

use super::{default_server, time_at};
use crate::memory::MemoryNeed;
use crate::scheduler::policy::{Action, Input, Measurement, Policy, RequestId, RunCommand, RunId, RunReport};
use crate::spec::Server;

/// Milliseconds. Moments are counted from the beginning of the simulation.
pub(super) type Millis = u64;

pub(super) const TICK: Millis = 500;
pub(super) const MOST_MODELS: usize = 5;
pub(super) const LONGEST_GRACE: Millis = 1000;
pub(super) const LONGEST_REQUEST: Millis = 2000;
pub(super) const LONGEST_OPEN: Millis = 300;
pub(super) const LONGEST_LAUNCH: Millis = 2000;
pub(super) const LONGEST_SWAP: Millis = 600;
pub(super) const LONGEST_EXIT: Millis = 400;
/// A shutdown that takes longer than this is taken never to end.
const SHUTDOWN_TIMEOUT: Millis = 300_000;

/// What kind of world to simulate. Everything else is chosen by the seed.
#[derive(Clone, Copy)]
pub(super) struct Conditions {
    /// How long the clients and the operator are active before the server is shut down.
    pub(super) duration: Millis,
    pub(super) max_wait: Millis,
    /// The chance of each kind of trouble, for each run or request. With 0, every start succeeds and nothing crashes.
    pub(super) trouble: f64,
    /// Whether a start that hangs does so until it is told to stop. Otherwise it fails after `LONGEST_LAUNCH`.
    pub(super) hangs_for_ever: bool,
    /// The longest pause between two reloads, loads or unloads.
    pub(super) operator_pause: Millis,
    /// Whether the operator does nothing but roll out new configs and files, half of which cannot start. Every model
    /// then fits the machine by itself, and no queue is ever full.
    pub(super) only_rollouts: bool,
}

/// What the world has observed.
#[derive(Default)]
pub(super) struct Findings {
    /// Each grant after which the engines could take more of a pool than there is.
    pub(super) overcommitments: Vec<String>,
    /// Each start that was refused for lack of memory although the model fits the machine.
    pub(super) false_shortages: Vec<String>,
    /// Each request that was refused although a version of its model had served before.
    pub(super) refusals_after_service: Vec<String>,
    /// Each request that went to an older version than the newest one that had become ready.
    pub(super) stale_admissions: Vec<String>,
    /// Each request whose engine did not have its model's weights from its beginning to its end.
    pub(super) wrong_weights: Vec<String>,
    /// How often a pinned model was evicted.
    pub(super) pinned_evictions: u64,
    /// The longest that any request was queued.
    pub(super) longest_wait: Millis,
    /// The same, but without the time before its model's last back-off had ended or its config had last changed.
    pub(super) longest_wait_for_a_turn: Millis,
    /// What had not ended when the shutdown should have been over.
    pub(super) unfinished: Vec<String>,
    /// How often each kind of thing happened.
    pub(super) counts: BTreeMap<&'static str, u64>,
}

/// Something that is going to happen in the world.
enum Occurrence {
    Tick,
    MeasurementBegins,
    MeasurementArrives(Measurement),
    /// The client with this number sends its next request.
    ClientSends(usize),
    /// The reply is complete, or the client gives up.
    RequestEnds(RequestId),
    /// The run enters this stage, unless something else has happened to it meanwhile.
    RunAdvances(RunId, RunStage),
    /// A report that may arrive after the run was told to stop.
    LateReport(RunId, RunReport),
    OperatorActs,
    Shutdown,
}

struct World {
    conditions: Conditions,
    rng: Rng,
    policy: Policy,
    origin: Instant,
    now: Millis,
    /// What is going to happen, by its time and then by the order in which it was planned.
    agenda: BTreeMap<(Millis, u64), Occurrence>,
    planned: u64,
    server: Server,
    machine: SimulatedMachine,
    models: Vec<SimulatedModel>,
    /// What the fine-tunes of one base model need, which many of the configs are.
    family_need: MemoryNeed,
    runs: BTreeMap<RunId, SimulatedRun>,
    requests: BTreeMap<RequestId, SimulatedRequest>,
    findings: Findings,
}

pub(super) fn simulate(seed: u64, conditions: Conditions) -> Findings {
    let mut world = World::new(seed, conditions);
    while let Some(((time, _), occurrence)) = world.agenda.pop_first() {
        world.now = time;
        world.handle(occurrence);
        let is_over = world.is_shutting_down() && world.runs.is_empty() && world.requests.is_empty();
        if is_over || time > conditions.duration + SHUTDOWN_TIMEOUT {
            break;
        }
    }
    world.finish()
}

impl World {
    fn new(seed: u64, conditions: Conditions) -> Self {
        let mut rng = Rng::with_seed(seed);
        let machine = SimulatedMachine::random(&mut rng);
        let server = Server {
            memory: machine.host_limit,
            max_queue: if rng.bool() && !conditions.only_rollouts { 2 } else { 256 },
            max_wait: Duration::from_millis(conditions.max_wait),
            swap_grace: Duration::from_millis(if rng.bool() { 0 } else { LONGEST_GRACE }),
            ..default_server()
        };
        let family_need = choose_need(&machine, None, conditions, &mut rng);
        let models = (0..rng.usize(2..=MOST_MODELS))
            .map(|number| SimulatedModel::random(number, &machine, &family_need, conditions, &mut rng))
            .collect();
        let mut world = Self {
            conditions,
            rng,
            policy: Policy::new(server.clone()),
            origin: Instant::now(),
            now: 0,
            agenda: BTreeMap::new(),
            planned: 0,
            server,
            machine,
            models,
            family_need,
            runs: BTreeMap::new(),
            requests: BTreeMap::new(),
            findings: Findings::default(),
        };
        world.send(Input::Measured(world.measure()));
        world.send_config();
        world.plan(TICK..=TICK, Occurrence::Tick);
        world.plan(0..=conditions.operator_pause, Occurrence::OperatorActs);
        world.plan(conditions.duration..=conditions.duration, Occurrence::Shutdown);
        for client in 0..world.rng.usize(1..=3) * world.models.len() {
            world.plan(0..=3000, Occurrence::ClientSends(client));
        }
        world
    }

    fn instant(&self) -> Instant {
        self.origin + Duration::from_millis(self.now)
    }

    fn is_shutting_down(&self) -> bool {
        self.findings.counts.contains_key("shutdown")
    }

    fn plan(&mut self, delay: RangeInclusive<Millis>, occurrence: Occurrence) {
        self.planned += 1;
        self.agenda.insert((self.now + self.rng.u64(delay), self.planned), occurrence);
    }

    fn has_trouble(&mut self) -> bool {
        self.rng.f64() < self.conditions.trouble
    }

    fn count(&mut self, what: &'static str) {
        *self.findings.counts.entry(what).or_default() += 1;
    }

    fn handle(&mut self, occurrence: Occurrence) {
        match occurrence {
            Occurrence::Tick => {
                self.send(Input::Tick);
                self.plan(TICK..=TICK, Occurrence::Tick);
                if self.now.is_multiple_of(4 * TICK) {
                    self.request_measurement();
                }
            }
            Occurrence::MeasurementBegins => self.begin_measurement(),
            Occurrence::MeasurementArrives(measurement) => self.deliver_measurement(measurement),
            Occurrence::ClientSends(client) => self.send_request(client),
            Occurrence::RequestEnds(request) => self.end_request(request),
            Occurrence::RunAdvances(run, stage) => self.advance_run(run, stage),
            Occurrence::LateReport(run, report) => {
                self.runs.entry(run).and_modify(|run| run.is_fetched |= matches!(report, RunReport::Fetched));
                self.send(Input::Run(run, report));
            }
            Occurrence::OperatorActs => self.act_as_operator(),
            Occurrence::Shutdown => {
                self.count("shutdown");
                self.send(Input::Close);
            }
        }
    }

    fn send(&mut self, input: Input) {
        for action in self.policy.step(input, time_at(self.instant())) {
            match action {
                Action::StartRun { run, spec, restores } => self.start_run(run, spec, restores),
                Action::GrantMemory { run, reservation } => self.launch_run(run, reservation),
                Action::HandOverEngine { from, to } => self.hand_over_engine(from, to),
                Action::Command(run, RunCommand::Stop { .. }) => self.stop_run(run),
                Action::Command(run, RunCommand::SyncAdapters(spec)) => self.sync_adapters(run, &spec),
                Action::Admit { request, run } => self.admit(request, run),
                Action::Refuse { request, refusal } => self.refuse(request, &refusal),
                Action::MeasureMemory => self.request_measurement(),
                _ => {}
            }
        }
    }

    fn finish(mut self) -> Findings {
        for request in self.requests.keys().copied().collect::<Vec<_>>() {
            self.record_wait(request);
            self.findings.unfinished.push(format!("{request:?}"));
        }
        self.findings.unfinished.extend(self.runs.keys().map(|run| format!("{run:?}")));
        if !self.policy.is_empty() {
            self.findings.unfinished.push("something in the policy's own records".into());
        }
        for view in self.policy.views(self.instant()) {
            *self.findings.counts.entry("eviction").or_default() += view.counts.evictions;
            *self.findings.counts.entry("good swap").or_default() += view.counts.weight_swaps;
            *self.findings.counts.entry("rollout").or_default() += view.counts.rollouts;
            self.findings.pinned_evictions += if view.pinned { view.counts.evictions } else { 0 };
        }
        self.findings
    }
}
