//! How long to wait for a quota of requests to be renewed, and how the user hears of it.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::base::error::Error;
use crate::base::memory::lock;

/// How many times one request waits for the quota, which is as often as `huggingface_hub` does.
pub(super) const MAX_WAITS: u32 = 5;
/// The Hub's windows last five minutes. A wait of more than two is a ban, which is better reported than sat out.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(601);

/// Says once for each window that the load waits, however many of its requests were refused.
#[derive(Default)]
pub(super) struct RateLimitNotice {
    window_end: Mutex<Option<Instant>>,
}

impl RateLimitNotice {
    pub(super) fn give(&self, error: &Error, wait: Duration) {
        let now = Instant::now();
        let mut window_end = lock(&self.window_end);
        if window_end.is_none_or(|end| end <= now) {
            *window_end = Some(now + wait);
            tracing::warn!("{}; waiting for that", error.message());
        }
    }
}
