//! Starts a load's reads, by way of each file's verifier where there is one.

use std::sync::Arc;

use crate::base::error::{Result, Warning};
use crate::base::memory::Part;
use crate::base::runtime::spawn;
use crate::base::text::some_of;
use crate::discover::open::Origin;
use crate::fetch::transfer::{Reads, Transfer};
use crate::fetch::verify::FileVerifier;
use crate::load::hash_plan::HashPlan;
use crate::request::options::Verify;
use crate::request::tensor::TensorInfo;
use crate::store::{Medium, Object};

pub(crate) struct SpanReader {
    pub(super) transfer: Arc<Transfer>,
    pub(crate) plan: Arc<HashPlan>,
    origin: Arc<Origin>,
    /// The most that a verifier may hold of its own.
    memory: u64,
    verifier: Option<FileVerifier>,
}

impl SpanReader {
    pub(crate) fn new(transfer: Arc<Transfer>, plan: Arc<HashPlan>, origin: Arc<Origin>, memory: u64) -> Self {
        Self { transfer, plan, origin, memory, verifier: None }
    }

    /// Whether a hash covers each of these tensors. Warns if not, where everything was to be verified.
    pub(super) fn covers<'a>(&self, tensors: impl Iterator<Item = &'a TensorInfo>) -> bool {
        let is_covered = |info: &TensorInfo| self.plan.covers(info.object()) || self.plan.checks_tensor(info);
        let mut bare = tensors.filter(|info| !info.entry().range.is_empty() && !is_covered(info));
        if self.plan.verify != Verify::Everything {
            return self.plan.verify == Verify::Whole && bare.next().is_none();
        }
        let mut files: Vec<_> = bare.map(TensorInfo::file).collect();
        files.dedup();
        if !files.is_empty() {
            let message = format!(
                "the source offers no hash for {}, so those bytes were not checked; put a SHA256SUMS beside the weights",
                some_of(&files)
            );
            self.transfer.counters.warn(Warning::new("no_hash", message));
        }
        files.is_empty()
    }

    /// Readies the cache for a load of these files. No tensor may be handed out before the returned reads end.
    pub(super) async fn begin(&self, objects: Vec<Arc<Object>>) -> Result<Reads> {
        self.transfer.mark_in_use(&objects).await?;
        Ok(vec![spawn(Arc::clone(&self.transfer).revalidate(self.origin.unpinned(objects)))])
    }

    /// As [`Transfer::start`]. The parts of one file come in file order, and `last` marks the last of them.
    pub(super) async fn start(
        &mut self,
        object: &Arc<Object>,
        parts: Vec<Part>,
        (medium, remaining): (Medium, u64),
        last: bool,
    ) -> Result<Reads> {
        let offers = self.plan.hashed.of(&object.path);
        if offers.is_empty() {
            return Ok(self.transfer.start(object, parts, medium, remaining).await);
        }
        let new = || FileVerifier::new(&self.transfer, object, offers, &self.origin.header_checksums, self.memory);
        let mut verifier = self.verifier.take().unwrap_or_else(new);
        let mut reads = verifier.start(parts, medium).await?;
        if last {
            reads.extend(verifier.finish(medium).await?);
        } else {
            self.verifier = Some(verifier);
        }
        Ok(reads)
    }
}
