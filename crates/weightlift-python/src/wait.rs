//! Waits for the library without holding the GIL, and without ignoring Ctrl-C.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::logging;

const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// A waker that unparks the waiting thread.
struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Runs `future` to completion without the GIL. If a signal handler raises, it drops the future and returns the error.
pub(crate) fn wait<T: Send>(py: Python<'_>, future: impl Future<Output = T> + Send) -> PyResult<T> {
    logging::start();
    let mut future = Box::pin(future);
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        let polled = py.detach(|| {
            let deadline = Instant::now() + SIGNAL_CHECK_INTERVAL;
            loop {
                let polled = future.as_mut().poll(&mut Context::from_waker(&waker));
                match deadline.checked_duration_since(Instant::now()) {
                    Some(remaining) if polled.is_pending() => thread::park_timeout(remaining),
                    _ => return polled,
                }
            }
        });
        if let Poll::Ready(value) = polled {
            return logging::flush(py).map(|()| value);
        }
        if let Err(interrupt) = py.check_signals().and_then(|()| logging::flush(py)) {
            py.detach(|| drop(future));
            return Err(interrupt);
        }
    }
}

/// Like [`wait`], but keeps the GIL if the result is ready at once, since taking the GIL back can cost milliseconds.
pub(crate) fn wait_if_needed<T: Send>(py: Python<'_>, future: impl Future<Output = T> + Send) -> PyResult<T> {
    let mut future = std::pin::pin!(future);
    match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => logging::flush(py).map(|()| value),
        Poll::Pending => wait(py, future),
    }
}
