//! Finds a request's model, and then admits the request, queues it or refuses it.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use weightlift::ErrorCode;

use super::model::{Goal, ManagedModel};
use super::run::RunState;
use super::{Action, Policy, RequestId, RequestKind, Step, has_elapsed};
use crate::failure::{Failure, nearest};
use crate::scheduler::Refusal;
use crate::secrets::hide_in_urls;

/// An error repeats at most this many bytes of a name that a client has sent.
const LONGEST_NAME: usize = 200;

pub(super) struct QueuedRequest {
    id: RequestId,
    arrived: Instant,
    /// The server's `max_wait` when the request arrived. A reload does not change it.
    max_wait: Duration,
}

impl Policy {
    /// Returns the name of the model that serves `name`, which may be that of one of its adapters.
    ///
    /// A request may leave the name out if there is only one model.
    pub(in crate::scheduler) fn route(&self, name: Option<&str>) -> Result<String, Refusal> {
        let found = match name {
            Some(name) => self.served_names().find(|(served, _)| *served == name).map(|(_, model)| model),
            None => self.configured_models().next().filter(|_| self.has_one_model()),
        };
        match (found, name) {
            (Some(model), _) => Ok(model.spec.name.clone()),
            (None, Some(name)) => Err(self.unknown_model(name)),
            (None, None) => {
                let hint = "set `model` to one that GET /v1/models lists";
                let failure = Failure::new(ErrorCode::InvalidArgument, "the request names no model", hint);
                Err(Refusal::new(StatusCode::BAD_REQUEST, failure))
            }
        }
    }

    /// Returns each name that a request may give, with its model. The models' own names come before the adapters'.
    fn served_names(&self) -> impl Iterator<Item = (&str, &ManagedModel)> {
        let models = self.configured_models().map(|model| (model.spec.name.as_str(), model));
        let adapters = self
            .configured_models()
            .flat_map(|model| model.spec.launch.adapters.keys().map(move |name| (name.as_str(), model)));
        models.chain(adapters)
    }

    fn unknown_model(&self, name: &str) -> Refusal {
        let message = format!("there is no model `{}`", hide_in_urls(&name[..name.floor_char_boundary(LONGEST_NAME)]));
        let failure = if let Some(error) = &self.config_error {
            let message = format!("{message}, and the config was not reloaded: {}", error.message);
            Failure::new(ErrorCode::BadConfig, message, &error.hint)
        } else if let Some(similar) = nearest(name, self.served_names().map(|(served, _)| served)) {
            Failure::new(ErrorCode::NotFound, message, format!("did you mean `{similar}`?"))
        } else {
            Failure::new(ErrorCode::NotFound, message, "ask for one that GET /v1/models lists")
        };
        Refusal::new(StatusCode::NOT_FOUND, failure)
    }

    /// Queues a request, or refuses it. If the model is ready, the request is admitted later in the same step.
    pub(super) fn enqueue(&mut self, request: RequestId, name: &str, kind: RequestKind, step: &mut Step) {
        let Some(model) = self.models.get_mut(name).filter(|model| model.goal != Goal::Remove) else {
            return step.act(Action::Refuse { request, refusal: self.unknown_model(name) });
        };
        if kind == RequestKind::Load {
            model.health.clear_failure();
            model.health.reset_backoff();
        }
        let refusal = match self.is_closing {
            true => Some(Refusal::closing()),
            false => model.refusal_during_backoff(step.now()).or_else(|| model.refusal_if_full(self.server.max_queue)),
        };
        match refusal {
            Some(refusal) => step.act(Action::Refuse { request, refusal }),
            None => {
                let queued = QueuedRequest { id: request, arrived: step.now(), max_wait: self.server.max_wait };
                model.queue.push_back(queued);
            }
        }
    }

    /// Refuses the requests that have waited for `max_wait`. The start that they waited for goes on.
    pub(super) fn expire_queued_requests(&mut self, step: &mut Step) {
        for (name, model) in &mut self.models {
            model.queue.retain(|queued| {
                let has_expired = has_elapsed(queued.max_wait, queued.arrived, step.now());
                if has_expired {
                    let message = format!("`{name}` was not ready after {} s", queued.max_wait.as_secs_f64());
                    let hint = "try again, since its start goes on; or raise `max_wait`";
                    let refusal = Failure::new(ErrorCode::Unavailable, message, hint).into();
                    step.act(Action::Refuse { request: queued.id, refusal });
                }
                !has_expired
            });
        }
    }
}

impl ManagedModel {
    pub(super) fn has_ready_run(&self) -> bool {
        self.runs.values().any(|run| matches!(run.state, RunState::Ready { .. }))
    }

    fn refusal_during_backoff(&self, now: Instant) -> Option<Refusal> {
        let retry_after = self.health.remaining_backoff(now).filter(|_| !self.has_ready_run())?;
        Some(Refusal { retry_after, ..self.health.last_error()?.clone().into() })
    }

    fn refusal_if_full(&self, max_queue: usize) -> Option<Refusal> {
        (self.queue.len() >= max_queue && !self.has_ready_run()).then(|| {
            let message = format!("{max_queue} requests are waiting for `{}` already", self.spec.name);
            let failure = Failure::new(ErrorCode::Unavailable, message, "try again later, or raise `max_queue`");
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, failure)
        })
    }

    /// Admits every queued request to the newest run that is ready, if there is one.
    pub(super) fn admit_queued(&mut self, step: &mut Step) {
        if self.queue.is_empty() {
            return;
        }
        let Some(run) = self.runs.values_mut().rfind(|run| matches!(run.state, RunState::Ready { .. })) else { return };
        for queued in self.queue.drain(..) {
            run.requests += 1;
            self.admitted.insert(queued.id, run.id);
            step.act(Action::Admit { request: queued.id, run: run.id });
        }
    }

    pub(super) fn refuse_queued(&mut self, refusal: &Refusal, step: &mut Step) {
        for queued in self.queue.drain(..) {
            step.act(Action::Refuse { request: queued.id, refusal: refusal.clone() });
        }
    }

    /// Forgets a request, whether it was admitted, is still queued or was refused.
    pub(super) fn end_request(&mut self, request: RequestId, now: Instant) {
        let Some(run) = self.admitted.remove(&request) else {
            return self.queue.retain(|queued| queued.id != request);
        };
        if let Some(run) = self.runs.get_mut(&run) {
            run.requests -= 1;
            run.last_used = now;
        }
    }
}
