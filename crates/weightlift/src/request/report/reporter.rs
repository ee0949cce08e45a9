//! Collects the figures and warnings of one load.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::Meter;
use crate::base::memory::lock;
use crate::request::report::Report;

/// Collects the figures and warnings of the reads that are given it in [`LoadOptions`](crate::LoadOptions).
///
/// Loads that overlap on one checkpoint each need their own. Reads that share one are reported as a single load.
/// [`Checkpoint::reporter`](crate::Checkpoint::reporter) makes it, and its clones share their figures.
#[derive(Clone)]
pub struct Reporter {
    opening: Report,
    reads: Arc<Mutex<Vec<Arc<Meter>>>>,
}

impl Reporter {
    /// `opening` has the figures of opening the checkpoint, with which every report begins.
    pub(crate) fn new(opening: Report) -> Self {
        Self { opening, reads: Arc::default() }
    }

    /// Includes one more pass through the files in the report.
    pub(crate) fn add(&self, read: Arc<Meter>) {
        lock(&self.reads).push(read);
    }

    /// The figures so far.
    pub fn report(&self) -> Report {
        let reads = lock(&self.reads);
        let mut report = self.opening.clone();
        reads.iter().for_each(|read| read.add_to(&mut report));
        report.verified = !reads.is_empty() && reads.iter().all(|read| read.is_verified());
        report.limited_by = reads.iter().max_by_key(|read| read.elapsed()).map(|longest| longest.bottleneck(&report));
        report
    }
}

impl fmt::Debug for Reporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reporter").finish_non_exhaustive()
    }
}
