//! Simulated weight swaps, which succeed, fail or hang whatever the conditions are.

use super::clients::Answer;
use super::engines::RunStage;
use super::{LONGEST_SWAP, Occurrence, World};
use crate::scheduler::policy::{Input, RunId, RunReport};

impl World {
    pub(super) fn hand_over_engine(&mut self, from: RunId, to: RunId) {
        if self.requests.values().any(|request| request.answer == Answer::Admitted(from)) {
            self.findings.wrong_weights.push(format!("at {} ms, they were replaced during a request", self.now));
        }
        let donor = self.runs.get_mut(&from).expect("an engine was taken from a run that had ended");
        assert_eq!(donor.stage, RunStage::Serving, "an engine was taken from a run that does not serve");
        assert!(donor.accepts_swaps, "an engine was taken that cannot swap");
        donor.stage = RunStage::Stopping;
        let (key, weights, model) = (donor.swap_key.clone(), donor.weights.take(), donor.model);
        let (full_size, held) = (std::mem::take(&mut donor.full_size), std::mem::take(&mut donor.held));
        self.check_turn_on_gpus(&full_size);

        let heir = self.runs.get_mut(&to).expect("an engine was given to a run that had ended");
        assert_eq!(heir.stage, RunStage::WaitingForMemory, "an engine was given to a run that asked for none");
        assert!(heir.is_fetched, "an engine was taken before the weights had been fetched");
        assert!(key.is_some() && heir.swap_key == key, "an engine was given to a model that it does not fit");
        (heir.stage, heir.weights, heir.full_size, heir.held) = (RunStage::Swapping, weights, full_size, held);
        let is_rollout = heir.model == model;
        self.count(if is_rollout { "swap in a rollout" } else { "swap between models" });
        self.plan(0..=50, Occurrence::RunAdvances(from, RunStage::Exited));
        self.plan(0..=LONGEST_SWAP / 2, Occurrence::RunAdvances(to, RunStage::Swapped));
    }

    /// Decides what follows once the engine has read the run's weights.
    pub(super) fn plan_end_of_swap(&mut self, id: RunId) {
        let rest = LONGEST_SWAP / 2;
        let run = self.runs.get_mut(&id).expect("the run is swapping");
        run.weights = None;
        if self.models[run.model].is_bad(run.version()) || self.rng.u8(..16) == 0 {
            self.count("failed swap");
            self.plan(0..=rest, Occurrence::RunAdvances(id, RunStage::SwapFailed));
        } else if self.rng.u8(..16) == 0 {
            self.count("hung swap");
            if !self.conditions.hangs_for_ever {
                self.plan(rest..=rest, Occurrence::RunAdvances(id, RunStage::SwapFailed));
            }
        } else {
            run.weights = Some((run.model, run.version()));
            self.plan(0..=rest, Occurrence::RunAdvances(id, RunStage::Serving));
        }
    }

    pub(super) fn fail_swap(&mut self, id: RunId) {
        let run = self.runs.get_mut(&id).expect("the run is swapping");
        run.held.clear();
        run.full_size.clear();
        self.send(Input::Run(id, RunReport::SwapFailed("why".into())));
    }
}
