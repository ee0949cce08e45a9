//! Starts a load's reads. Those of a file that is being hashed go through its verifier.

use std::sync::Arc;

use crate::base::error::{Result, Warning};
use crate::base::memory::{Part, lock};
use crate::base::runtime::spawn;
use crate::base::text::abridged_list;
use crate::discover::open::Origin;
use crate::fetch::transfer::{Reads, Transfer};
use crate::fetch::verify::FileVerifier;
use crate::fetch::verify::blocks::BlockVerifier;
use crate::load::hash_plan::HashPlan;
use crate::request::options::Verify;
use crate::request::tensor::TensorInfo;
use crate::store::{Medium, Object};

/// Starts the reads of one span after another, and keeps the verifier of the current file between them.
pub(crate) struct SpanReader {
    pub(super) transfer: Arc<Transfer>,
    pub(crate) plan: Arc<HashPlan>,
    pub(super) origin: Arc<Origin>,
    /// The most memory that a verifier may allocate for itself.
    verifier_memory: u64,
    /// The verifier of the current file, until its last span has been started.
    verifier: Option<FileVerifier>,
    /// The same for a file that is verified block by block.
    block_verifier: Option<BlockVerifier>,
}

impl SpanReader {
    pub(crate) fn new(transfer: Arc<Transfer>, plan: Arc<HashPlan>, origin: Arc<Origin>, verifier_memory: u64) -> Self {
        Self { transfer, plan, origin, verifier_memory, verifier: None, block_verifier: None }
    }

    /// Whether a hash covers each of these tensors. If not, and the caller asked to verify everything, it also warns.
    pub(super) fn covers<'a>(&self, tensors: impl Iterator<Item = &'a TensorInfo>) -> bool {
        let is_covered = |info: &TensorInfo| self.plan.covers(info.object()) || self.plan.checks_tensor(info);
        let mut unhashed = tensors.filter(|info| !info.entry().range.is_empty() && !is_covered(info));
        if self.plan.verify != Verify::Everything {
            return self.plan.verify == Verify::Whole && unhashed.next().is_none();
        }
        let mut files: Vec<_> = unhashed.map(TensorInfo::file).collect();
        files.dedup();
        if !files.is_empty() {
            let message = format!(
                "the source offers no hash for {}, so those bytes were not checked; \
                 put a SHA256SUMS beside the weights",
                abridged_list(&files)
            );
            self.transfer.counters.warn(Warning::new("no_hash", message));
        }
        files.is_empty()
    }

    /// Marks these files as in use in the cache, and starts to revalidate them with the store.
    ///
    /// No tensor may be handed out before the returned reads have finished.
    pub(super) async fn begin(&self, objects: Vec<Arc<Object>>) -> Result<Reads> {
        self.transfer.mark_in_use(&objects).await?;
        Ok(vec![spawn(Arc::clone(&self.transfer).revalidate(self.origin.unpinned(objects)))])
    }

    /// Notes that the load of these files has ended well, and so has verified the headers of those with checksums.
    pub(super) fn end(&self, objects: &[Arc<Object>]) {
        let verified = objects.iter().filter(|object| self.plan.checks(object).blocks);
        lock(&self.origin.verified_headers).extend(verified.map(|object| object.path.clone()));
    }

    /// Like [`Transfer::start`], but also hashes the file if the plan says so.
    ///
    /// Calls for one file must come in file order, and `next` is where the next one starts, if there is one.
    pub(super) async fn start(
        &mut self,
        object: &Arc<Object>,
        parts: Vec<Part>,
        medium: Medium,
        remaining: u64,
        next: Option<u64>,
    ) -> Result<Reads> {
        if let Some((expected, is_whole)) = self.plan.blocks(object) {
            let mut verifier = self.block_verifier.take().unwrap_or_else(|| {
                // One slice after another should not each read the header again, but a proof must vouch for it.
                let is_due = is_whole || !lock(&self.origin.verified_headers).contains(&object.path);
                let headers = self.origin.header_checksums.get(&object.path).filter(|_| is_due);
                let headers = headers.map_or(&[][..], Vec::as_slice);
                BlockVerifier::new(&self.transfer, object, expected.clone(), headers, is_whole, self.verifier_memory)
            });
            let reads = verifier.start(parts, next, medium, remaining).await?;
            self.block_verifier = next.map(|_| verifier);
            return Ok(reads);
        }
        let expected = self.plan.hashed.of(&object.path);
        if expected.is_empty() {
            return Ok(self.transfer.start(object, parts, medium, remaining).await);
        }
        let checksums = &self.origin.header_checksums;
        let new_verifier = || FileVerifier::new(&self.transfer, object, expected, checksums, self.verifier_memory);
        let mut verifier = self.verifier.take().unwrap_or_else(new_verifier);
        let mut reads = verifier.start(parts, medium).await?;
        if next.is_none() {
            reads.extend(verifier.finish(medium).await?);
        } else {
            self.verifier = Some(verifier);
        }
        Ok(reads)
    }
}
