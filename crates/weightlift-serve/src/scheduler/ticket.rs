//! Holds a request until the policy admits or refuses it, and tells the policy when it has ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::policy::{Input, RequestId, RequestKind, Route};
use super::{Refusal, Scheduler};
use crate::process::Endpoint;

/// The status that is counted for a client that hangs up before its reply begins. nginx uses the same.
const CLIENT_CLOSED_REQUEST: u16 = 499;

/// A request's place in a model's queue, and once it is admitted, what keeps the model from being stopped.
///
/// Dropping it ends the request.
pub(crate) struct Ticket {
    scheduler: Arc<Scheduler>,
    request: RequestId,
    /// The model that serves the request, even if the request named one of its aliases or adapters.
    pub(crate) model: String,
    /// The adapter that the request named.
    pub(crate) adapter: Option<String>,
    arrived: Instant,
    /// How long the request was queued, once it has been admitted or refused.
    waited: Option<Duration>,
    /// The HTTP status of the reply, for the metrics. A request with `None` is not counted.
    pub(crate) status: Option<u16>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let input = Input::RequestEnded {
            request: self.request,
            model: std::mem::take(&mut self.model),
            status: self.status,
            waited: self.waited.unwrap_or_else(|| self.arrived.elapsed()),
        };
        self.scheduler.send_with(|shell| {
            shell.unanswered.remove(&self.request);
            (Some(input), ())
        });
    }
}

impl Scheduler {
    /// Waits until the model that serves `name` is ready, and returns its engine's address.
    pub(crate) async fn admit(self: &Arc<Self>, name: Option<&str>) -> Result<(Ticket, Arc<Endpoint>), Refusal> {
        self.wait_for_admission(name, RequestKind::Inference).await
    }

    /// Starts a model whatever its last failure was, and waits until it is ready. Returns the model's name.
    pub(crate) async fn load(self: &Arc<Self>, name: &str) -> Result<String, Refusal> {
        let (ticket, _) = self.wait_for_admission(Some(name), RequestKind::Load).await?;
        Ok(ticket.model.clone())
    }

    async fn wait_for_admission(
        self: &Arc<Self>,
        name: Option<&str>,
        kind: RequestKind,
    ) -> Result<(Ticket, Arc<Endpoint>), Refusal> {
        let arrived = Instant::now();
        let (sender, answer) = oneshot::channel();
        let (request, Route { model, adapter }) = self.send_with(|shell| match shell.policy.route(name) {
            Ok(route) => {
                shell.last_request.0 += 1;
                let request = shell.last_request;
                shell.unanswered.insert(request, sender);
                (Some(Input::RequestArrived { request, route: route.clone(), kind }), Ok((request, route)))
            }
            Err(refusal) => (None, Err(refusal)),
        })?;
        let status = (kind == RequestKind::Inference).then_some(CLIENT_CLOSED_REQUEST);
        let mut ticket = Ticket { scheduler: Arc::clone(self), request, model, adapter, arrived, waited: None, status };

        let answer = answer.await.unwrap_or_else(|_| Err(Refusal::closing()));
        ticket.waited = Some(arrived.elapsed());
        match answer {
            Ok(endpoint) => Ok((ticket, endpoint)),
            Err(refusal) => {
                ticket.status = ticket.status.and(Some(refusal.status.as_u16()));
                Err(refusal)
            }
        }
    }
}
