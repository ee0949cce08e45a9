//! Keeps a cloud's credentials, and renews them before they expire.

use std::time::{Duration, Instant, SystemTime};

use tokio::sync::Mutex;

use crate::base::error::{Error, Fault, Result};

/// How long a provider is left alone after it fails permanently, or returns the same credentials again. A provider may
/// be a program that prompts its user each time.
const PROVIDER_COOLDOWN: Duration = Duration::from_secs(10);

/// A source of credentials.
pub(super) trait Provider {
    type Credentials: Expiring;

    /// Fetches credentials. `None` means that the provider has none.
    fn provide(&self) -> impl Future<Output = Result<Option<Self::Credentials>>> + Send;
}

/// Credentials that may expire.
pub(super) trait Expiring: Clone {
    fn expiry(&self) -> Option<SystemTime>;

    /// Whether a server would see the two as the same.
    fn same_as(&self, other: &Self) -> bool;
}

/// Caches a provider's credentials, and renews them before they expire. One renewal runs at a time.
pub(super) struct Renewing<P: Provider> {
    provider: P,
    state: Mutex<RenewalState<P::Credentials>>,
}

struct RenewalState<C> {
    current: Option<CachedCredentials<C>>,
    /// The last renewal's error and its time, if it failed.
    failure: Option<(Error, Instant)>,
}

struct CachedCredentials<C> {
    credentials: Option<C>,
    /// When to renew, or `None` for never. It uses the wall clock, which keeps running while a machine sleeps.
    renew_at: Option<SystemTime>,
    /// When the last renewal ended, if it left the credentials unchanged.
    confirmed_at: Option<Instant>,
}

impl<P: Provider> Renewing<P> {
    pub(super) fn new(provider: P) -> Self {
        Self { provider, state: Mutex::new(RenewalState { current: None, failure: None }) }
    }

    /// Returns the credentials, renewing them first if that is due. `None` means that requests go unsigned.
    ///
    /// If a renewal fails, the old credentials are used until they expire.
    pub(super) async fn get(&self) -> Result<Option<P::Credentials>> {
        let queued_at = Instant::now();
        let RenewalState { current, failure } = &mut *self.state.lock().await;
        if let Some(current) = current.as_ref().filter(|c| c.renew_at.is_none_or(|at| SystemTime::now() < at)) {
            return Ok(current.credentials.clone());
        }
        // Callers that queued during a failed attempt share its error. A permanent error is also reused until the
        // cooldown ends.
        if let Some((error, at)) = failure
            && (*at > queued_at || (error.fault().is_none() && at.elapsed() < PROVIDER_COOLDOWN))
        {
            return Err(error.clone());
        }
        let old = current.as_ref().and_then(|current| current.credentials.clone());
        let outcome = self.provider.provide().await;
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
        // Renew five minutes before expiry or halfway to it, whichever is later. The halfway rule keeps short-lived
        // credentials, or a failing provider, from causing a renewal at every request.
        let left = credentials.as_ref().and_then(Expiring::expiry).map(|at| at.duration_since(now).unwrap_or_default());
        let wait = left.map(|left| (left / 2).max(left.saturating_sub(Duration::from_secs(300))));
        let renew_at = wait.map(|wait| now + wait.max(Duration::from_secs(1)));
        let confirmed_at = credentials.as_ref().zip(old).is_some_and(|(new, old)| new.same_as(&old)).then(Instant::now);
        *failure = None;
        Ok(current.insert(CachedCredentials { credentials, renew_at, confirmed_at }).credentials.clone())
    }

    /// Makes the next `get` renew the credentials, because a server has rejected `stale`.
    ///
    /// It does nothing if `stale` has been replaced already, or if a renewal within the cooldown left it unchanged.
    pub(super) async fn invalidate(&self, stale: &P::Credentials) {
        if let Some(current) = &mut self.state.lock().await.current
            && current.credentials.as_ref().is_some_and(|credentials| credentials.same_as(stale))
            && current.confirmed_at.is_none_or(|at| at.elapsed() > PROVIDER_COOLDOWN)
        {
            current.renew_at = Some(SystemTime::UNIX_EPOCH);
        }
    }
}
