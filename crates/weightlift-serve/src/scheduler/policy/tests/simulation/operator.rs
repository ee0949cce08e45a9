//! The simulated models, and an operator who reloads, loads, unloads and disables them.

use std::time::Duration;

use fastrand::Rng;

use super::machine::SimulatedMachine;
use super::{Conditions, Millis, Occurrence, World};
use crate::engines::Source;
use crate::memory::{Amount, MemoryNeed};
use crate::scheduler::policy::tests::{exactly, model};
use crate::scheduler::policy::{Input, RequestKind};
use crate::spec::ModelSpec;

pub(super) struct SimulatedModel {
    pub(super) spec: ModelSpec,
    /// What each of its configs has needed, the oldest first.
    pub(super) needs: Vec<MemoryNeed>,
    /// The numbers of the configs, and of the files, with which no engine can start.
    bad_configs: Vec<usize>,
    bad_files: Vec<usize>,
    /// The numbers of the config and of the files that last became ready.
    pub(super) served_version: Option<(usize, usize)>,
    is_configured: bool,
    /// This changes when the model's files are replaced.
    pub(super) files_version: usize,
    /// Until this time its requests may be waiting for a back-off or a reload, and not for other models.
    pub(super) held_up_until: Millis,
}

impl SimulatedModel {
    pub(super) fn random(
        number: usize,
        machine: &SimulatedMachine,
        family_need: &MemoryNeed,
        conditions: Conditions,
        rng: &mut Rng,
    ) -> Self {
        let idle = [None, Some(Duration::ZERO), Some(Duration::from_secs(1))][rng.usize(..3)];
        let pinned = rng.u8(..12) == 0 && !conditions.only_rollouts;
        Self {
            spec: ModelSpec { idle, pinned, preload: rng.u8(..4) == 0, ..model(&number.to_string()) },
            needs: vec![choose_need(machine, Some(family_need), conditions, rng)],
            bad_configs: Vec::new(),
            bad_files: Vec::new(),
            served_version: None,
            is_configured: true,
            files_version: 0,
            held_up_until: 0,
        }
    }

    pub(super) fn is_bad(&self, (config, files): (usize, usize)) -> bool {
        self.bad_configs.contains(&config) || self.bad_files.contains(&files)
    }
}

/// Configs with the same need count as siblings, which can swap their weights. Half of them get the `family`'s.
pub(super) fn choose_need(
    machine: &SimulatedMachine,
    family: Option<&MemoryNeed>,
    conditions: Conditions,
    rng: &mut Rng,
) -> MemoryNeed {
    if let Some(need) = family.filter(|_| rng.bool()) {
        return need.clone();
    }
    let mut needs = std::iter::repeat_with(|| random_need(machine, rng));
    needs.find(|need| !conditions.only_rollouts || machine.can_hold(need)).expect("there are endlessly many")
}

fn random_need(machine: &SimulatedMachine, rng: &mut Rng) -> MemoryNeed {
    let bytes = if rng.bool() { rng.u64(5..=30) } else { rng.u64(30..=80) };
    let amount = Amount { least: bytes, wanted: if rng.u8(..4) == 0 { bytes + rng.u64(..60) } else { bytes } };
    if machine.gpus == 0 || rng.u8(..5) == 0 {
        return MemoryNeed { host: amount, gpus: Default::default(), count: 0 };
    }
    let mut allowed: Vec<_> = (0..machine.gpus).collect();
    rng.shuffle(&mut allowed);
    allowed.truncate(rng.usize(1..=allowed.len()));
    MemoryNeed {
        host: exactly(rng.u64(..20)),
        count: rng.usize(1..=allowed.len()),
        gpus: allowed.into_iter().map(|gpu| (gpu, amount)).collect(),
    }
}

impl World {
    pub(super) fn send_config(&mut self) {
        let models = self.models.iter().filter(|model| model.is_configured).map(|model| model.spec.clone()).collect();
        self.send(Input::Configure { server: Box::new(self.server.clone()), models });
    }

    pub(super) fn act_as_operator(&mut self) {
        if self.is_shutting_down() {
            return;
        }
        self.plan(0..=self.conditions.operator_pause, Occurrence::OperatorActs);
        let number = self.rng.usize(..self.models.len());
        let model = &mut self.models[number];
        let is_bad = self.conditions.only_rollouts && self.rng.bool();
        match self.rng.u8(..if self.conditions.only_rollouts { 2 } else { 11 }) {
            0 => {
                model.spec.launch.args.push("--another".into());
                model.bad_configs.extend(is_bad.then_some(model.needs.len()));
                model.needs.push(choose_need(&self.machine, Some(&self.family_need), self.conditions, &mut self.rng));
                model.held_up_until = model.held_up_until.max(self.now);
                self.count("changed model");
                self.send_config();
            }
            1 => {
                model.files_version += 1;
                model.bad_files.extend(is_bad.then_some(model.files_version));
                model.held_up_until = model.held_up_until.max(self.now);
                self.send(Input::Recheck);
            }
            5 => {
                if model.spec.launch.adapters.pop_first().is_none() {
                    model.spec.launch.adapters.insert(format!("adapter of {number}"), Source::default());
                }
                model.held_up_until = model.held_up_until.max(self.now);
                self.send_config();
            }
            6 => {
                let input = Input::Enable(model.spec.name.clone());
                self.send(input);
            }
            7 => {
                model.is_configured = !model.is_configured;
                self.count("removed or restored model");
                self.send_config();
            }
            2 => {
                model.spec.preload = !model.spec.preload;
                self.send_config();
            }
            3 => {
                model.files_version += 1;
                self.send(Input::RetryFailed);
            }
            4 => {
                let input = Input::Unload { model: model.spec.name.clone(), disables: self.rng.u8(..4) == 0 };
                self.count("unload");
                self.send(input);
            }
            _ => {
                self.count("load");
                self.arrive(number, RequestKind::Load, None);
            }
        }
    }
}
