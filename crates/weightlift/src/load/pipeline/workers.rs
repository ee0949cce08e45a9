//! Runs a load's computation off the async threads, on as many threads as there are cores.

use futures_util::future::try_join_all;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::base::error::Result;
use crate::base::memory::Loan;
use crate::base::runtime::blocking;

/// How many bytes one job processes. A job cannot be stopped, so this sets how soon a cancelled load ends.
pub(super) const JOB_BYTES: usize = 8 << 20;

/// Limits a load's CPU-bound jobs to one for each core at a time.
pub(super) struct Workers(Semaphore);

impl Workers {
    pub(super) fn new(cores: usize) -> Self {
        Self(Semaphore::new(cores))
    }

    /// Waits for a free core, first come first served. Jobs that must run in sequence hold one permit throughout.
    pub(super) async fn reserve(&self) -> Option<SemaphorePermit<'_>> {
        self.0.acquire().await.ok()
    }

    /// Splits `buffer` into consecutive pieces, and runs one job on each in parallel. Each job comes with the length of
    /// its piece.
    pub(super) async fn run_split<B, F>(&self, buffer: B, jobs: impl IntoIterator<Item = (usize, F)>) -> Result<B>
    where
        B: AsMut<[u8]> + Send + 'static,
        F: FnOnce(&mut [u8]) -> Result<()> + Send + 'static,
    {
        let (loan, mut rest) = Loan::new(buffer);
        let mut tasks = Vec::new();
        for (len, job) in jobs {
            let mut window = rest.split_to(len);
            tasks.push(async move {
                let _core = self.reserve().await;
                blocking(move || job(window.as_mut())).await
            });
        }
        drop(rest);
        try_join_all(tasks).await?;
        loan.reclaim()
    }

    /// Applies `change` to all of `buffer`, in pieces of whole elements.
    pub(super) async fn apply<B, F>(&self, mut buffer: B, change: F) -> Result<B>
    where
        B: AsMut<[u8]> + Send + 'static,
        F: Fn(&mut [u8]) + Clone + Send + 'static,
    {
        let len = buffer.as_mut().len();
        let job = move |bytes: &mut [u8]| {
            change(bytes);
            Ok(())
        };
        let jobs: Vec<_> = (0..len).step_by(JOB_BYTES).map(|at| (JOB_BYTES.min(len - at), job.clone())).collect();
        self.run_split(buffer, jobs).await
    }
}
