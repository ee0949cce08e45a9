//! Notices an engine that lives on and has stopped answering.
//!
//! A long generation sends nothing until it ends, and may keep other requests waiting too. So silence alone proves
//! nothing: an engine is given up only if it also ignores the manager's own requests, and its processes do no work.

use std::time::Duration;

use axum::http::Method;
use futures_util::FutureExt;
use futures_util::future::Fuse;

use super::progress::{Activity, BUSY_TIMEOUT_FACTOR};
use super::readiness::{first_token, request};
use crate::diagnosis::Ending;
use crate::process::{Endpoint, GroupId};
use crate::scheduler::RunHandle;

const HINT: &str = "send the request again; if the engine was only slow, raise `stall_timeout`";
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);

/// Returns only if the engine has stopped answering. `embeds` says that it makes embeddings, and no tokens.
pub(super) async fn unresponsive(handle: &RunHandle, endpoint: &Endpoint, group: GroupId, embeds: bool) -> Ending {
    let mut activity = Activity::default();
    let mut replies = endpoint.reply_count();
    // These are sums of intervals, so that a pause of the whole machine does not count against the engine.
    let mut without_health = Duration::ZERO;
    let mut without_replies = Duration::ZERO;
    let mut without_work = Duration::ZERO;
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
                    without_replies = Duration::ZERO;
                }
            }
        }
        if health.is_some() {
            health_check.set(is_healthy(endpoint).fuse());
        }
        let has_replied = std::mem::replace(&mut replies, endpoint.reply_count()) != replies;
        let add_unless = |sum: Duration, resets: bool| if resets { Duration::ZERO } else { sum + interval };
        without_health = add_unless(without_health, has_replied || health == Some(true));
        // Clients that give up on a frozen engine must not make it look idle, so the test request counts as one.
        without_replies = add_unless(without_replies, has_replied || !(is_testing || handle.has_requests()));
        let is_in_doubt = !without_health.max(without_replies).is_zero();
        without_work = add_unless(without_work, !is_in_doubt || activity.has_worked(group, interval));

        // Its HTTP server may be healthy while the process that generates is not.
        if without_replies > timeout / 2 && !is_testing {
            is_testing = true;
            test_request.set(first_token(endpoint, &handle.spec.name, embeds).fuse());
        }
        let silence = without_health.max(without_replies);
        if silence.min(without_work) > timeout || without_health > BUSY_TIMEOUT_FACTOR * timeout {
            return Ending::Abandoned(format!("has not answered for {} s", silence.as_secs().max(1)), HINT);
        }
    }
}

async fn is_healthy(endpoint: &Endpoint) -> bool {
    let route = endpoint.engine.driver().api().health_route;
    request(endpoint, Method::GET, route, String::new()).await.is_some_and(|(status, _)| !status.is_server_error())
}
