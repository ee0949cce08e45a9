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

/// Further events are dropped while this many are queued, which happens when Python is busy elsewhere.
const MAX_QUEUED_EVENTS: usize = 1000;

static QUEUE: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());

/// Locks the queue, or gives up after a few tries. In a forked child, the thread that holds the lock may not exist.
fn try_lock_queue() -> Option<MutexGuard<'static, Vec<(Level, String)>>> {
    (0..100).find_map(|_| QUEUE.try_lock().inspect_err(|_| std::thread::yield_now()).ok())
}

/// A `tracing` layer that adds each event to the queue.
struct QueueLayer;

impl<S: Subscriber> Layer<S> for QueueLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| message += &format!("{value:?}"));
        if let Some(mut queue) = try_lock_queue().filter(|queue| queue.len() < MAX_QUEUED_EVENTS) {
            queue.push((*event.metadata().level(), message));
        }
    }
}

/// Starts queueing events, unless a `tracing` subscriber is already set.
pub(crate) fn start() {
    if !tracing::dispatcher::has_been_set() {
        let subscriber = tracing_subscriber::registry().with(QueueLayer).with(weightlift_cli::own_events());
        let _ = tracing::subscriber::set_global_default(subscriber);
    }
}

/// Logs the events that have been queued.
pub(crate) fn flush(py: Python<'_>) -> PyResult<()> {
    let events = try_lock_queue().map(|mut queue| std::mem::take(&mut *queue)).unwrap_or_default();
    for (level, message) in events {
        let logger = py.import("logging")?.call_method1("getLogger", ("weightlift",))?;
        let method = match level {
            Level::ERROR | Level::WARN => "warning",
            Level::INFO => "info",
            _ => "debug",
        };
        logger.call_method1(method, (message,))?;
    }
    Ok(())
}
