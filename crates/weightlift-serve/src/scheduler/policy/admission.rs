//! Finds a request's model, and then admits the request, queues it or refuses it.

use std::time::Instant;

use axum::http::StatusCode;
use weightlift::ErrorCode;

use super::model::{Goal, ManagedModel, QueuedRequest};
use super::{Action, Policy, RequestId, RequestKind, Route, Step, has_elapsed};
use crate::failure::{Failure, nearest};
use crate::scheduler::Refusal;
use crate::secrets::hide_in_urls;

/// An error repeats at most this many bytes of a name that a client has sent.
const LONGEST_NAME: usize = 200;

impl Policy {
    /// Returns the model that serves `name`, which may be one of its aliases or adapters.
    ///
    /// A request may leave the name out if there is only one model.
    pub(in crate::scheduler) fn route(&self, name: Option<&str>) -> Result<Route, Refusal> {
        let found = match name {
            Some(name) => self.served_names().find(|(served, _)| *served == name).map(|(_, model)| model),
            None => self.configured_models().next().filter(|_| self.has_one_model()),
        };
        match (found, name) {
            (Some(model), _) => {
                let adapter = name.filter(|name| model.spec.launch.adapters.contains_key(*name));
                Ok(Route { model: model.spec.name.clone(), adapter: adapter.map(String::from) })
            }
            (None, Some(name)) => Err(self.unknown_model(name)),
            (None, None) => {
                let hint = "set `model` to one that GET /v1/models lists";
                let failure = Failure::new(ErrorCode::InvalidArgument, "the request names no model", hint);
                Err(Refusal::new(StatusCode::BAD_REQUEST, failure))
            }
        }
    }

    /// Returns the name of the model that serves `name`, or why an operator cannot start it.
    pub(in crate::scheduler) fn loadable(&self, name: &str) -> Result<String, Refusal> {
        let name = self.route(Some(name))?.model;
        match &self.models[&name] {
            _ if self.is_closing => Err(Refusal::closing()),
            model if model.spec.disabled => Err(Refusal::new(StatusCode::CONFLICT, model.disabled_failure())),
            _ => Ok(name),
        }
    }

    /// Returns each name that a request may give, with its model. The models' own names come first.
    fn served_names(&self) -> impl Iterator<Item = (&str, &ManagedModel)> {
        let models = self.configured_models().map(|model| (model.spec.name.as_str(), model));
        let others = self.configured_models().flat_map(|model| {
            let names = model.spec.aliases.iter().chain(model.spec.launch.adapters.keys());
            names.map(move |name| (name.as_str(), model))
        });
        models.chain(others)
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
    pub(super) fn enqueue(&mut self, request: RequestId, route: Route, kind: RequestKind, step: &mut Step) {
        let Route { model: name, adapter } = route;
        if kind == RequestKind::Load
            && let Err(refusal) = self.loadable(&name)
        {
            return step.act(Action::Refuse { request, refusal });
        }
        let Some(model) = self.models.get_mut(&name).filter(|model| model.goal != Goal::Remove) else {
            return step.act(Action::Refuse { request, refusal: self.unknown_model(&name) });
        };
        if kind == RequestKind::Load {
            model.clear_obstacles(step);
        }
        let refusal = if self.is_closing {
            Some(Refusal::closing())
        } else if model.is_disabled() {
            Some(model.disabled_failure().into())
        } else if model.serves(adapter.as_deref()) {
            None
        } else {
            model.refusal_during_backoff(step.now()).or_else(|| model.refusal_if_full(self.server.max_queue))
        };
        match refusal {
            Some(refusal) => step.act(Action::Refuse { request, refusal }),
            None => {
                let max_wait = self.server.max_wait;
                model.queue.push_back(QueuedRequest { id: request, adapter, arrived: step.now(), max_wait });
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
    /// Whether a request for this adapter, or for the model itself, can be admitted now.
    fn serves(&self, adapter: Option<&str>) -> bool {
        self.live_run().is_some_and(|live| adapter.is_none_or(|name| live.adapters.status.served.contains(name)))
    }

    fn refusal_during_backoff(&self, now: Instant) -> Option<Refusal> {
        let retry_after = self.health.remaining_backoff(now).filter(|_| self.live_run().is_none())?;
        Some(Refusal { retry_after, ..self.health.last_error()?.clone().into() })
    }

    fn refusal_if_full(&self, max_queue: usize) -> Option<Refusal> {
        (self.queue.len() >= max_queue).then(|| {
            let message = format!("{max_queue} requests are waiting for `{}` already", self.spec.name);
            let failure = Failure::new(ErrorCode::Unavailable, message, "try again later, or raise `max_queue`");
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, failure)
        })
    }

    /// Admits the queued requests to the live run. One for an adapter that the run lacks waits while that may change.
    pub(super) fn admit_queued(&mut self, step: &mut Step) {
        let Some(run) = self.live_run().map(|live| live.id).filter(|_| !self.queue.is_empty()) else { return };
        for queued in std::mem::take(&mut self.queue) {
            match queued.adapter.as_deref().filter(|adapter| !self.serves(Some(adapter))) {
                None => {
                    self.runs.entry(run).and_modify(|run| run.requests += 1);
                    self.admitted.insert(queued.id, run);
                    step.act(Action::Admit { request: queued.id, run });
                }
                Some(adapter) if self.is_settled() => {
                    step.act(Action::Refuse { request: queued.id, refusal: self.missing_adapter(adapter) });
                }
                Some(_) => self.queue.push_back(queued),
            }
        }
    }

    fn missing_adapter(&self, name: &str) -> Refusal {
        if !self.spec.launch.adapters.contains_key(name) {
            let hint = "ask for one that GET /v1/models lists";
            let failure = Failure::new(ErrorCode::NotFound, "the adapter has left the config", hint);
            return Refusal::new(StatusCode::NOT_FOUND, failure);
        }
        let own_error = self.live_run().and_then(|live| live.adapters.status.errors.get(name).cloned());
        own_error.or_else(|| self.rollout_failure()).map_or_else(Refusal::closing, Refusal::from)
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
