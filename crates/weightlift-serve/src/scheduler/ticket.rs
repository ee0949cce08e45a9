//! Holds a request until the policy admits or refuses it, and tells the policy when it has ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::policy::{Input, RequestId, RequestKind, Route};
use super::{Refusal, Scheduler};
use crate::process::Endpoint;

/// The status that is counted for a client that hangs up before its reply begins. nginx uses the same.
pub(crate) const CLIENT_CLOSED_REQUEST: u16 = 499;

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
    answer: oneshot::Receiver<Result<Arc<Endpoint>, Refusal>>,
    pub(crate) arrived: Instant,
    /// How long the request was queued, once it has been admitted or refused.
    pub(crate) waited: Option<Duration>,
    /// The time from its arrival to the first byte of the engine's answer.
    pub(crate) first_byte: Option<Duration>,
    /// The HTTP status of the reply, for the metrics. A request with `None` is not counted.
    pub(crate) status: Option<u16>,
}

impl Ticket {
    /// Waits until the model is ready, and returns its engine's address. It may be called only once.
    pub(crate) async fn admitted(&mut self) -> Result<Arc<Endpoint>, Refusal> {
        let answer = (&mut self.answer).await.unwrap_or_else(|_| Err(Refusal::closing()));
        self.waited = Some(self.arrived.elapsed());
        answer.inspect_err(|refusal| self.status = self.status.and(Some(refusal.status.as_u16())))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let total = self.arrived.elapsed();
        let waited = self.waited.unwrap_or(total);
        let model = std::mem::take(&mut self.model);
        self.scheduler.send_with(|shell| {
            shell.unanswered.remove(&self.request);
            if self.status.is_some() {
                shell.histograms.observe_request(&model, total, waited, self.first_byte);
            }
            (Some(Input::RequestEnded { request: self.request, model, status: self.status, waited }), ())
        });
    }
}

impl Scheduler {
    /// Queues a request for the model that serves `name`.
    pub(crate) fn enqueue(self: &Arc<Self>, name: Option<&str>) -> Result<Ticket, Refusal> {
        self.issue_ticket(name, RequestKind::Inference)
    }

    /// Starts a model whatever its last failure was, and waits until it is ready. Returns the model's name.
    pub(crate) async fn load(self: &Arc<Self>, name: &str) -> Result<String, Refusal> {
        let mut ticket = self.issue_ticket(Some(name), RequestKind::Load)?;
        ticket.admitted().await?;
        Ok(ticket.model.clone())
    }

    fn issue_ticket(self: &Arc<Self>, name: Option<&str>, kind: RequestKind) -> Result<Ticket, Refusal> {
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
        let scheduler = Arc::clone(self);
        Ok(Ticket { scheduler, request, model, adapter, answer, arrived, waited: None, first_byte: None, status })
    }
}
