//! Keeps a cloud's credentials, and renews them before they expire.

use std::time::{Duration, Instant, SystemTime};

use tokio::sync::Mutex;

use crate::base::error::{Error, Fault, Result};

/// How long a provider's refusal stands. A provider may be a program that prompts its user each time.
const REFUSAL_STANDS: Duration = Duration::from_secs(10);

pub(super) trait Provider {
    type Credentials: Expiring;

    /// `None` means that there are none to be had.
    fn ask(&self) -> impl Future<Output = Result<Option<Self::Credentials>>> + Send;
}

pub(super) trait Expiring: Clone {
    fn expiry(&self) -> Option<SystemTime>;

    /// Whether a server would see the two as the same.
    fn same_as(&self, other: &Self) -> bool;
}

pub(super) struct Renewing<P: Provider> {
    provider: P,
    state: Mutex<RenewalState<P::Credentials>>,
}

struct RenewalState<C> {
    current: Option<Current<C>>,
    failure: Option<(Error, Instant)>,
}

struct Current<C> {
    credentials: Option<C>,
    /// By the wall clock, which runs on while a machine sleeps.
    renew_at: Option<SystemTime>,
    /// When a renewal last brought these same credentials again.
    confirmed: Option<Instant>,
}

impl<P: Provider> Renewing<P> {
    pub(super) fn new(provider: P) -> Self {
        Self { provider, state: Mutex::new(RenewalState { current: None, failure: None }) }
    }

    /// `None` means that there are none, and requests go unsigned.
    pub(super) async fn get(&self) -> Result<Option<P::Credentials>> {
        let queued = Instant::now();
        let RenewalState { current, failure } = &mut *self.state.lock().await;
        if let Some(current) = current.as_ref().filter(|c| c.renew_at.is_none_or(|at| SystemTime::now() < at)) {
            return Ok(current.credentials.clone());
        }
        // All who waited for an attempt share its outcome.
        if let Some((error, at)) = failure
            && (*at > queued || (error.fault().is_none() && at.elapsed() < REFUSAL_STANDS))
        {
            return Err(error.clone());
        }
        let old = current.as_ref().and_then(|current| current.credentials.clone());
        let outcome = self.provider.ask().await;
        let now = SystemTime::now();
        let credentials = match (outcome, &old) {
            (Ok(Some(new)), _) => Some(new),
            (_, Some(old)) if old.expiry().is_some_and(|expiry| now < expiry) => Some(old.clone()),
            (Ok(None), None) => None,
            (outcome, _) => {
                let message = "the credentials have expired, and their provider no longer answers";
                let error = outcome.err().unwrap_or_else(|| Error::from_fault(Fault::Transient, message));
                return Err(failure.insert((error, Instant::now())).0.clone());
            }
        };
        // Halving the time left keeps short-lived credentials, and a failing provider, from being asked at every request.
        let left = credentials.as_ref().and_then(Expiring::expiry).map(|at| at.duration_since(now).unwrap_or_default());
        let wait = left.map(|left| (left / 2).max(left.saturating_sub(Duration::from_secs(300))));
        let renew_at = wait.map(|wait| now + wait.max(Duration::from_secs(1)));
        let confirmed = credentials.as_ref().zip(old).is_some_and(|(new, old)| new.same_as(&old)).then(Instant::now);
        *failure = None;
        Ok(current.insert(Current { credentials, renew_at, confirmed }).credentials.clone())
    }

    /// Makes the next call ask the provider again, unless `stale` has been replaced already or has just been confirmed.
    pub(super) async fn forget(&self, stale: &P::Credentials) {
        if let Some(current) = &mut self.state.lock().await.current
            && current.credentials.as_ref().is_some_and(|credentials| credentials.same_as(stale))
            && current.confirmed.is_none_or(|at| at.elapsed() > REFUSAL_STANDS)
        {
            current.renew_at = Some(SystemTime::UNIX_EPOCH);
        }
    }
}
