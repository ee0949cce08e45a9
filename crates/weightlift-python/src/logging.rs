//! Passes the library's `tracing` events to the `weightlift` logger of Python's `logging`.
//!
//! The library's threads never take the GIL, which could deadlock or outlive the interpreter. They queue their events,
//! and the Python thread that waits for the load logs them.

use std::fmt::Debug;
use std::sync::{Mutex, MutexGuard};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// While Python is busy elsewhere, events past this many are dropped.
const MOST_QUEUED: usize = 1000;

static QUEUE: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());

/// Gives up after a moment, since in a forked child the lock's holder may not exist.
fn queue() -> Option<MutexGuard<'static, Vec<(Level, String)>>> {
    (0..100).find_map(|_| QUEUE.try_lock().inspect_err(|_| std::thread::yield_now()).ok())
}

struct QueueLayer;

impl<S: Subscriber> Layer<S> for QueueLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| message += &format!("{value:?}"));
        if let Some(mut queue) = queue().filter(|queue| queue.len() < MOST_QUEUED) {
            queue.push((*event.metadata().level(), message));
        }
    }
}

/// Does nothing if events have a subscriber already.
pub(crate) fn start() {
    if !tracing::dispatcher::has_been_set() {
        let subscriber = tracing_subscriber::registry().with(QueueLayer).with(weightlift_cli::own_events());
        let _ = tracing::subscriber::set_global_default(subscriber);
    }
}

/// Logs the events that have been queued.
pub(crate) fn flush(py: Python<'_>) -> PyResult<()> {
    let events = queue().map(|mut queue| std::mem::take(&mut *queue)).unwrap_or_default();
    for (level, message) in events {
        let logger = py.import("logging")?.call_method1("getLogger", ("weightlift",))?;
        logger.call_method1(if level <= Level::INFO { "info" } else { "debug" }, (message,))?;
    }
    Ok(())
}
