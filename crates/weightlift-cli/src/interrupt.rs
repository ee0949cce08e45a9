//! Lets work that must clean up after itself do so when the command is interrupted.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};
use weightlift::{Error, ErrorCode, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Runs `work`. On SIGINT or SIGTERM it drops it, and then dies of that signal. A second signal ends it at once.
pub(crate) fn run_until_signal<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let failed = |error| Error::new(ErrorCode::Io, format!("cannot wait for signals: {error}"), "raise `ulimit -n`");
    let received = Arc::new(AtomicUsize::new(0));
    let is_ending = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, Arc::clone(&is_ending)).map_err(failed)?;
        flag::register_usize(signal, Arc::clone(&received), signal as usize).map_err(failed)?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().map_err(failed)?;
    let signalled = async {
        while received.load(SeqCst) == 0 {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    let mut work = Box::pin(work);
    let outcome = runtime.block_on(async {
        tokio::select! {
            outcome = &mut work => Some(outcome),
            () = signalled => None,
        }
    });
    is_ending.store(true, SeqCst);
    drop(work);
    outcome.unwrap_or_else(|| {
        let _ = low_level::emulate_default_handler(received.load(SeqCst) as i32);
        Err(Error::new(ErrorCode::Cancelled, "the command was stopped", "run it again"))
    })
}
