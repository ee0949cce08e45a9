//! Notices an engine that lives on and has stopped answering.
//!
//! A long generation sends nothing until it ends, and may keep other requests waiting too. So silence alone proves
//! nothing: an engine is given up only if it also ignores the manager's own requests, and its processes do no work.
//! One that works and never answers may be spinning in a deadlock, and is given up much later.

use std::time::Duration;

use axum::http::Method;
use futures_util::FutureExt;
use futures_util::future::Fuse;

use super::progress::{Activity, BUSY_TIMEOUT_FACTOR};
use super::readiness::{first_token, request};
use crate::diagnosis::Ending;
use crate::engines::Task;
use crate::process::{Endpoint, GroupId};
use crate::scheduler::RunHandle;

const HINT: &str = "send the request again; if the engine was only slow, raise `stall_timeout`";
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
/// A generation that keeps every other request waiting for longer than this, and sends nothing, is taken for a
/// deadlock.
const LONGEST_GENERATION: Duration = Duration::from_secs(30 * 60);

/// For how long an engine has shown each sign of trouble without a break.
///
/// These are sums of intervals, so that a pause of the whole machine does not count against the engine.
#[derive(Default)]
struct Silence {
    without_health: Duration,
    without_replies: Duration,
    /// The part of `without_replies` since the last client left, in which only the manager's own request has waited.
    without_clients: Duration,
    without_work: Duration,
}

impl Silence {
    fn longest(&self) -> Duration {
        self.without_health.max(self.without_replies)
    }

    fn exceeds(&self, timeout: Duration) -> bool {
        let busy_timeout = BUSY_TIMEOUT_FACTOR * timeout;
        self.longest().min(self.without_work) > timeout
            || self.without_health.max(self.without_clients) > busy_timeout
            || self.without_replies > busy_timeout.max(LONGEST_GENERATION)
    }
}

/// Returns only if the engine has stopped answering.
pub(super) async fn unresponsive(handle: &RunHandle, endpoint: &Endpoint, group: GroupId, task: Task) -> Ending {
    let mut activity = Activity::default();
    let mut replies = endpoint.reply_count();
    let mut silence = Silence::default();
    let mut health_check = std::pin::pin!(is_healthy(endpoint).fuse());
    let mut test_request = std::pin::pin!(Fuse::terminated());
    let mut is_testing = false;
    loop {
        let timeout = handle.scheduler.server().stall_timeout;
        let interval = (timeout / 4).min(LONGEST_INTERVAL);
        let mut pause = std::pin::pin!(tokio::time::sleep(interval));
        let mut health = None;
        loop {
            tokio::select! {
                () = &mut pause => break,
                is_healthy = &mut health_check => health = Some(is_healthy),
                // Any answer shows that the engine works, even a refusal.
                _ = &mut test_request => {
                    is_testing = false;
                    silence.without_replies = Duration::ZERO;
                }
            }
        }
        if health.is_some() {
            health_check.set(is_healthy(endpoint).fuse());
        }
        let has_replied = std::mem::replace(&mut replies, endpoint.reply_count()) != replies;
        let add_unless = |sum: Duration, resets: bool| if resets { Duration::ZERO } else { sum + interval };
        let has_clients = handle.has_requests();
        silence.without_health = add_unless(silence.without_health, has_replied || health == Some(true));
        // Clients that give up on a frozen engine must not make it look idle, so the test request counts as one.
        silence.without_replies = add_unless(silence.without_replies, has_replied || !(is_testing || has_clients));
        silence.without_clients = add_unless(silence.without_clients, has_clients || silence.without_replies.is_zero());
        let is_working = silence.longest().is_zero() || activity.has_worked(group, interval);
        silence.without_work = add_unless(silence.without_work, is_working);

        // Its HTTP server may be healthy while the process that generates is not.
        if silence.without_replies > timeout / 2 && !is_testing {
            is_testing = true;
            test_request.set(first_token(endpoint, &handle.spec.name, task).fuse());
        }
        if silence.exceeds(timeout) {
            return Ending::Abandoned(format!("has not answered for {} s", silence.longest().as_secs().max(1)), HINT);
        }
    }
}

async fn is_healthy(endpoint: &Endpoint) -> bool {
    let route = endpoint.engine.driver().api().health_route;
    request(endpoint, Method::GET, route, String::new()).await.is_some_and(|(status, _)| !status.is_server_error())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_that_works_for_a_client_has_half_an_hour_however_short_the_timeout() {
        let working_for =
            |minutes: u64| Silence { without_replies: Duration::from_secs(60 * minutes), ..Silence::default() };
        assert!(!working_for(30).exceeds(Duration::from_secs(1)));
        assert!(working_for(31).exceeds(Duration::from_secs(1)));
        assert!(!working_for(31).exceeds(Duration::from_secs(600)));
    }
}
