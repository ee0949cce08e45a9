//! Simulated runs, whose starts succeed, fail or hang, and whose engines take memory and may crash.

use std::sync::Arc;

use super::clients::Answer;
use super::{LONGEST_EXIT, LONGEST_LAUNCH, LONGEST_OPEN, Millis, Occurrence, World};
use crate::memory::{Pool, Reservation, gpus_in};
use crate::scheduler::policy::tests::{any_engine, files, permanent_failure, retryable_failure};
use crate::scheduler::policy::{AdapterStatus, Input, RunId, RunReport, SwapKey};
use crate::spec::ModelSpec;

/// The policy's longest pause before it restarts an engine that has crashed.
const LONGEST_BACKOFF: Millis = 60_000;

pub(super) struct SimulatedRun {
    pub(super) model: usize,
    spec: Arc<ModelSpec>,
    /// The number of the files that it has opened, or that it is to restore.
    files: Option<usize>,
    pub(super) stage: RunStage,
    /// What the engine holds when it has loaded. This is never more than it was granted.
    pub(super) full_size: Reservation,
    /// What it holds now.
    pub(super) held: Reservation,
    pub(super) is_fetched: bool,
    pub(super) swap_key: Option<SwapKey>,
    pub(super) accepts_swaps: bool,
    /// The model and the version whose weights its engine has, if it has whole ones.
    pub(super) weights: Option<(usize, (usize, usize))>,
}

/// A run only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum RunStage {
    Opening,
    WaitingForMemory,
    /// It has another run's engine, which still has that run's weights.
    Swapping,
    /// That engine has read the new weights, well or badly.
    Swapped,
    /// That engine has exited, and the run waits for memory again.
    SwapFailed,
    Launching,
    /// The engine has taken its memory, but is not ready.
    Loaded,
    Serving,
    Crashed,
    Failed,
    /// It was told to stop.
    Stopping,
    /// Its memory is free, but it has not said so yet.
    Exited,
    Ended,
}

impl SimulatedRun {
    /// The numbers of its config and of its files. Each new config has one more argument.
    pub(super) fn version(&self) -> (usize, usize) {
        (self.spec.launch.args.len(), self.files.unwrap_or_default())
    }
}

fn all_adapters_of(spec: &ModelSpec) -> RunReport {
    RunReport::Adapters(AdapterStatus { served: spec.launch.adapters.keys().cloned().collect(), ..Default::default() })
}

impl World {
    pub(super) fn start_run(&mut self, id: RunId, spec: Arc<ModelSpec>, restores: Option<String>) {
        let model = self.models.iter().position(|model| model.spec.name == spec.name).expect("an unknown model");
        let run = SimulatedRun {
            model,
            spec,
            files: restores.map(|files| files.parse().expect("the files were never opened")),
            stage: RunStage::Opening,
            full_size: Reservation::new(),
            held: Reservation::new(),
            is_fetched: false,
            swap_key: None,
            accepts_swaps: false,
            weights: None,
        };
        if run.files.is_some() {
            self.count("restore");
        }
        assert!(self.runs.insert(id, run).is_none(), "a run's id was used twice");
        let next = if self.has_trouble() { RunStage::Failed } else { RunStage::WaitingForMemory };
        self.plan(0..=LONGEST_OPEN, Occurrence::RunAdvances(id, next));
    }

    pub(super) fn launch_run(&mut self, id: RunId, mut reservation: Reservation) {
        let is_waiting = matches!(self.runs[&id].stage, RunStage::WaitingForMemory | RunStage::SwapFailed);
        assert!(is_waiting, "memory was granted to a run that asked for none");
        self.check_turn_on_gpus(&reservation);
        // Estimates are often too high. The policy can find that out only where it sees the engine's processes.
        for (pool, bytes) in &mut reservation {
            if *pool == Pool::Host || self.machine.shows_gpu_processes {
                *bytes -= self.rng.u64(..=*bytes / 4);
            }
        }
        self.runs.get_mut(&id).expect("checked above").full_size = reservation;
        self.check_memory(id);
        self.plan(0..=0, Occurrence::RunAdvances(id, RunStage::Launching));
        self.count("grant");
    }

    pub(super) fn check_turn_on_gpus(&self, reservation: &Reservation) {
        for other in self.runs.values().filter(|run| run.stage < RunStage::Serving) {
            let shares_gpu = gpus_in(reservation).any(|gpu| other.full_size.contains_key(&Pool::Gpu(gpu)));
            assert!(!shares_gpu, "two engines start on one GPU at the same time");
        }
    }

    /// Records an overcommitment if the engines that have been granted memory would not fit once they had all loaded.
    fn check_memory(&mut self, granted: RunId) {
        for pool in self.runs[&granted].full_size.keys() {
            let alive = self.runs.values().filter(|run| run.stage < RunStage::Exited);
            let needed: u64 = alive.filter_map(|run| run.full_size.get(pool)).sum();
            let available = self.machine.available(*pool);
            if needed > available {
                let finding = format!("at {} ms, engines need {needed} of {pool}, which has {available}", self.now);
                self.findings.overcommitments.push(finding);
            }
        }
    }

    pub(super) fn sync_adapters(&mut self, id: RunId, spec: &ModelSpec) {
        assert_eq!(self.runs[&id].stage, RunStage::Serving, "an engine that does not serve was given adapters");
        let needs_restart = self.rng.u8(..4) == 0;
        let report = if needs_restart { RunReport::AdaptersNeedRestart("why".into()) } else { all_adapters_of(spec) };
        self.count("change of adapters");
        self.plan(0..=LONGEST_OPEN, Occurrence::LateReport(id, report));
    }

    pub(super) fn stop_run(&mut self, id: RunId) {
        let has_request = self.requests.values().any(|request| request.answer == Answer::Admitted(id));
        assert!(!has_request, "an engine was stopped in the middle of a request");
        let run = self.runs.get_mut(&id).expect("a run was told to stop after it had ended");
        let previous = std::mem::replace(&mut run.stage, RunStage::Stopping);
        assert!(previous < RunStage::Crashed, "a run was told to stop while it was {previous:?}");
        if previous < RunStage::Serving {
            self.count("cancelled start");
        }
        // The run may get further with its start before it sees the command.
        if matches!(previous, RunStage::Swapped | RunStage::Loaded) && self.rng.bool() {
            self.plan(0..=0, Occurrence::LateReport(id, RunReport::Ready));
        } else if previous == RunStage::Swapped {
            self.plan(0..=0, Occurrence::LateReport(id, RunReport::SwapFailed("why".into())));
        }
        self.plan(0..=LONGEST_EXIT / 2, Occurrence::RunAdvances(id, RunStage::Exited));
    }

    pub(super) fn advance_run(&mut self, id: RunId, stage: RunStage) {
        let Some(run) = self.runs.get_mut(&id).filter(|run| run.stage < stage) else { return };
        let previous = std::mem::replace(&mut run.stage, stage);
        let model = &mut self.models[run.model];
        match stage {
            RunStage::Opening | RunStage::Swapping | RunStage::Stopping => {
                unreachable!("only the policy's actions lead to these")
            }
            RunStage::WaitingForMemory => {
                let files = files(&run.files.get_or_insert(model.files_version).to_string());
                let need = model.needs[run.version().0].clone();
                let swap_key =
                    (self.rng.u8(..8) > 0).then(|| SwapKey { tensors: format!("{need:?}"), ..SwapKey::default() });
                run.swap_key.clone_from(&swap_key);
                swap_key.into_iter().for_each(|key| self.send(Input::Run(id, RunReport::HasSwapKey(key))));
                self.plan(0..=LONGEST_OPEN, Occurrence::LateReport(id, RunReport::Fetched));
                self.send(Input::Run(id, RunReport::Opened { engine: any_engine(), files }));
                self.send(Input::Run(id, RunReport::NeedsMemory { need, floor: Reservation::new() }));
            }
            RunStage::Swapped => self.plan_end_of_swap(id),
            RunStage::SwapFailed => self.fail_swap(id),
            RunStage::Launching => {
                self.plan(0..=LONGEST_LAUNCH / 2, Occurrence::RunAdvances(id, RunStage::Loaded));
                self.send(Input::Run(id, RunReport::Launched { from_standby: false }));
            }
            RunStage::Loaded => {
                run.held = run.full_size.clone();
                run.weights = Some((run.model, run.version()));
                self.plan_end_of_start(id);
            }
            RunStage::Serving => {
                model.served_version = Some(run.version());
                let adapters = all_adapters_of(&run.spec);
                run.accepts_swaps = run.swap_key.is_some() && self.rng.u8(..8) > 0;
                if run.accepts_swaps {
                    self.send(Input::Run(id, RunReport::AcceptsSwaps));
                }
                self.send(Input::Run(id, adapters));
                if self.has_trouble() {
                    self.plan(0..=3000, Occurrence::RunAdvances(id, RunStage::Crashed));
                }
                self.send(Input::Run(id, RunReport::Ready));
            }
            RunStage::Crashed => {
                run.held.clear();
                model.held_up_until = self.now + LONGEST_BACKOFF;
                self.count("crash");
                self.plan(0..=100, Occurrence::RunAdvances(id, RunStage::Failed));
                self.send(Input::Run(id, RunReport::Crashed));
            }
            RunStage::Failed => {
                let is_retryable =
                    previous == RunStage::Crashed || self.rng.u8(..8) > 2 * u8::from(self.conditions.only_rollouts);
                self.count(if is_retryable { "retryable failure" } else { "permanent failure" });
                self.plan(0..=LONGEST_EXIT / 2, Occurrence::RunAdvances(id, RunStage::Exited));
                let failure = if is_retryable { retryable_failure() } else { permanent_failure() };
                self.send(Input::Run(id, RunReport::Failed(failure)));
            }
            RunStage::Exited => {
                run.held.clear();
                self.plan(0..=LONGEST_EXIT / 2, Occurrence::RunAdvances(id, RunStage::Ended));
            }
            RunStage::Ended => {
                self.runs.remove(&id);
                self.send(Input::Run(id, RunReport::Ended));
            }
        }
    }

    fn plan_end_of_start(&mut self, id: RunId) {
        let rest = LONGEST_LAUNCH / 2;
        let run = &self.runs[&id];
        if self.models[run.model].is_bad(run.version()) {
            self.count("bad version");
            self.plan(0..=rest, Occurrence::RunAdvances(id, RunStage::Failed));
        } else if self.has_trouble() {
            self.count("hang");
            if !self.conditions.hangs_for_ever {
                self.plan(rest..=rest, Occurrence::RunAdvances(id, RunStage::Failed));
            }
        } else {
            let outcome = if self.has_trouble() { RunStage::Failed } else { RunStage::Serving };
            self.plan(0..=rest, Occurrence::RunAdvances(id, outcome));
        }
    }
}
