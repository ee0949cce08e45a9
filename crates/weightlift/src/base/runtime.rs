//! The async runtime that each checkpoint owns, and tasks that are aborted when dropped.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use crate::base::error::{Error, ErrorCode, Result};

/// A spawned task that is stopped when its handle is dropped.
pub(crate) struct Task<T>(AbortOnDropHandle<T>);

impl<T> Task<T> {
    fn new(handle: JoinHandle<T>) -> Self {
        Self(AbortOnDropHandle::new(handle))
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.0).poll(context).map_err(|error| {
            if error.is_cancelled() { Error::cancelled() } else { Error::bug(format!("a worker failed: {error}")) }
        })
    }
}

/// Spawns on the runtime that the caller is running on.
pub(crate) fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> Task<T> {
    Task::new(tokio::spawn(work))
}

/// Runs `work`, which may block or compute for long, on a thread of its own.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    Task::new(tokio::task::spawn_blocking(work)).await?
}

/// A tokio runtime that belongs to one checkpoint, since a process-wide one would not survive a fork.
pub(crate) struct Threads {
    runtime: Option<Runtime>,
    handle: Handle,
}

impl Threads {
    /// Starts `workers` worker threads. Every thread, including those for blocking work, runs `on_start` first.
    pub(crate) fn start(workers: usize, on_start: impl Fn() + Send + Sync + 'static) -> Result<Arc<Self>> {
        let mut builder = Builder::new_multi_thread();
        builder.on_thread_start(on_start);
        builder.worker_threads(workers).max_blocking_threads(1024).thread_keep_alive(Duration::from_secs(1));
        let runtime = builder.thread_name("weightlift").enable_all().build().map_err(|error| {
            Error::new(
                ErrorCode::Io,
                format!("cannot start worker threads: {error}"),
                "raise `ulimit -n` and `ulimit -u`",
            )
        })?;
        Ok(Arc::new(Self { handle: runtime.handle().clone(), runtime: Some(runtime) }))
    }

    pub(crate) fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Task<T> {
        Task::new(self.handle.spawn(work))
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // A read from a dead network mount may never return, so nothing waits for the threads.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// A value that only the process which created it may use.
///
/// A forked child lacks the threads that the value depends on, so there `get` returns `None` and the value is leaked
/// rather than dropped.
pub(crate) struct ProcessBound<T> {
    value: Option<T>,
    process: u32,
}

impl<T> ProcessBound<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Some(value), process: std::process::id() }
    }

    pub(crate) fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.process == std::process::id())
    }

    pub(crate) fn get_mut(&mut self) -> Option<&mut T> {
        self.value.as_mut().filter(|_| self.process == std::process::id())
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}
