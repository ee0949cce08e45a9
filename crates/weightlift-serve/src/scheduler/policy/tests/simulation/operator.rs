//! The simulated models, and an operator who reloads, loads and unloads them.

use std::time::Duration;

use fastrand::Rng;

use super::machine::SimulatedMachine;
use super::{Millis, Occurrence, World};
use crate::memory::{Amount, MemoryNeed};
use crate::scheduler::policy::tests::{exactly, model};
use crate::scheduler::policy::{Input, RequestKind};
use crate::spec::ModelSpec;

pub(super) struct SimulatedModel {
    pub(super) spec: ModelSpec,
    pub(super) need: MemoryNeed,
    is_configured: bool,
    /// This changes when the model's files are replaced.
    pub(super) files_version: u32,
    /// Until this time its requests may be waiting for a back-off or a reload, and not for other models.
    pub(super) held_up_until: Millis,
}

impl SimulatedModel {
    pub(super) fn random(number: usize, machine: &SimulatedMachine, rng: &mut Rng) -> Self {
        let idle = [None, Some(Duration::ZERO), Some(Duration::from_secs(1))][rng.usize(..3)];
        Self {
            spec: ModelSpec { idle, preload: rng.u8(..4) == 0, ..model(&number.to_string()) },
            need: random_need(machine, rng),
            is_configured: true,
            files_version: 0,
            held_up_until: 0,
        }
    }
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
        match self.rng.u8(..7) {
            0 => {
                model.spec.launch.args.push("--another".into());
                model.need = random_need(&self.machine, &mut self.rng);
                model.held_up_until = model.held_up_until.max(self.now);
                self.count("changed model");
                self.send_config();
            }
            1 => {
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
                let input = Input::Unload { model: model.spec.name.clone(), disables: false };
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
