//! Simulated clients. Each sends requests to one model, one after another, and some of them give up.

use std::time::Duration;

use weightlift::ErrorCode;

use super::engines::RunStage;
use super::{LONGEST_REQUEST, Millis, Occurrence, World};
use crate::scheduler::Refusal;
use crate::scheduler::policy::{Input, RequestId, RequestKind, Route, RunId};

pub(super) struct SimulatedRequest {
    model: usize,
    /// The client's number, or `None` for the operator.
    client: Option<usize>,
    arrived: Millis,
    pub(super) answer: Answer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Answer {
    NoneYet,
    Admitted(RunId),
    Refused,
}

impl World {
    pub(super) fn send_request(&mut self, client: usize) {
        self.arrive(client % self.models.len(), RequestKind::Inference, Some(client));
    }

    pub(super) fn arrive(&mut self, model: usize, kind: RequestKind, client: Option<usize>) {
        self.planned += 1;
        let request = RequestId(self.planned);
        self.requests.insert(request, SimulatedRequest { model, client, arrived: self.now, answer: Answer::NoneYet });
        if self.has_trouble() {
            self.plan(0..=LONGEST_REQUEST, Occurrence::RequestEnds(request));
        }
        let spec = &self.models[model].spec;
        let adapter = spec.launch.adapters.keys().next().filter(|_| client.is_some() && self.rng.bool()).cloned();
        self.send(Input::RequestArrived { request, route: Route { model: spec.name.clone(), adapter }, kind });
    }

    pub(super) fn admit(&mut self, request: RequestId, run: RunId) {
        assert_eq!(self.runs[&run].stage, RunStage::Serving, "a request was admitted to an engine that does not serve");
        assert_eq!(self.runs[&run].model, self.requests[&request].model, "a request was admitted to another model");
        let (version, newest) = (self.runs[&run].version(), self.models[self.runs[&run].model].served_version);
        if Some(version) != newest {
            self.findings.stale_admissions.push(format!("at {} ms, {version:?} and not {newest:?}", self.now));
        }
        let weights = self.runs[&run].weights;
        if weights != Some((self.requests[&request].model, version)) {
            self.findings.wrong_weights.push(format!("at {} ms, {run:?} had those of {weights:?}", self.now));
        }
        self.answer(request, Answer::Admitted(run));
        self.count("admission");
        self.plan(0..=LONGEST_REQUEST, Occurrence::RequestEnds(request));
    }

    pub(super) fn refuse(&mut self, request: RequestId, refusal: &Refusal) {
        self.answer(request, Answer::Refused);
        let failure = &refusal.failure;
        let model = self.requests[&request].model;
        if self.models[model].served_version.is_some() && !self.is_shutting_down() {
            self.findings.refusals_after_service.push(format!("at {} ms, {}", self.now, failure.message));
        }
        if failure.is(ErrorCode::OutOfMemory) {
            self.count("shortage");
            let fits = self.models[model].needs.iter().all(|need| self.machine.can_hold(need));
            if fits && !self.models.iter().any(|model| model.spec.pinned) {
                self.findings.false_shortages.push(format!("at {} ms, {}", self.now, failure.message));
            }
        } else if failure.hint.contains("max_wait") {
            self.count("timeout");
        } else if failure.hint.contains("max_queue") {
            self.count("full queue");
        }
        self.plan(0..=0, Occurrence::RequestEnds(request));
    }

    fn answer(&mut self, id: RequestId, answer: Answer) {
        self.record_wait(id);
        let request = self.requests.get_mut(&id).expect("a request was answered after it had ended");
        assert_eq!(std::mem::replace(&mut request.answer, answer), Answer::NoneYet, "a request was answered twice");
    }

    /// Notes how long a request has waited, if it is still waiting.
    pub(super) fn record_wait(&mut self, id: RequestId) {
        let Some(request) = self.requests.get(&id).filter(|request| request.answer == Answer::NoneYet) else { return };
        let could_start = request.arrived.max(self.models[request.model].held_up_until);
        let findings = &mut self.findings;
        findings.longest_wait = findings.longest_wait.max(self.now - request.arrived);
        findings.longest_wait_for_a_turn = findings.longest_wait_for_a_turn.max(self.now.saturating_sub(could_start));
    }

    pub(super) fn end_request(&mut self, id: RequestId) {
        self.record_wait(id);
        let Some(request) = self.requests.remove(&id) else { return };
        if request.answer == Answer::NoneYet {
            self.count("client that gave up");
        }
        let model = self.models[request.model].spec.name.clone();
        self.send(Input::RequestEnded { request: id, model, status: None, waited: Duration::ZERO });
        if let Some(client) = request.client.filter(|_| !self.is_shutting_down()) {
            // Most clients come back at once, so that a model with several of them is hardly ever idle.
            let longest_pause = if request.answer == Answer::Refused || self.rng.u8(..8) == 0 { 4000 } else { 50 };
            self.plan(0..=longest_pause, Occurrence::ClientSends(client));
        }
    }
}
