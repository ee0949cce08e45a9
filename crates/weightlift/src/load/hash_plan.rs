//! Decides which files one load hashes.

use std::collections::HashSet;
use std::sync::Arc;

use crate::base::error::Result;
use crate::base::runtime::blocking;
use crate::discover::open::Origin;
use crate::fetch::transfer::Transfer;
use crate::fetch::verify::{ExpectedHashes, proved};
use crate::request::options::Verify;
use crate::request::tensor::TensorInfo;
use crate::store::Object;

/// Which hashes the bytes of one file are compared with.
#[derive(Clone, Copy)]
pub(crate) struct HashChecks {
    /// Whether each tensor is compared with its own hash, if it has one.
    pub(crate) tensors: bool,
    /// Whether the whole file is compared with the file's hash.
    pub(crate) file: bool,
}

/// Which files and tensors one load compares with their expected hashes.
pub(crate) struct HashPlan {
    pub(crate) verify: Verify,
    /// The expected hashes of the files that are hashed as they are read.
    pub(crate) hashed: ExpectedHashes,
    /// The paths of the files that need no hashing, since the same version has matched its hash before.
    proved: HashSet<String>,
}

impl HashPlan {
    /// Plans the hashing for a load. `files` are the files that it reads, each with whether it reads the whole file.
    ///
    /// Fails if a file looks half-downloaded, unless a hash will show whether its holes are meant to be zeros.
    pub(crate) async fn new(
        transfer: Arc<Transfer>,
        origin: Arc<Origin>,
        files: Vec<(Arc<Object>, bool)>,
        verify: Verify,
    ) -> Result<Self> {
        let mut plan = Self { verify, hashed: ExpectedHashes::default(), proved: HashSet::new() };
        match verify {
            Verify::Nothing => return Ok(plan),
            Verify::Everything => {
                origin.check_hash_list()?;
                plan.hashed = ExpectedHashes::gather(&transfer, &origin.root, &origin.objects()).await?;
            }
            Verify::Whole => {
                let hashes = origin.hashes.as_ref().map_err(Clone::clone)?;
                let with_hashes = || files.iter().filter(|(object, _)| !hashes.of(&object.path).is_empty());
                // A file whose expected hashes conflict never counts as verified before. It is hashed, and fails.
                let agreed = with_hashes().filter_map(|(object, _)| {
                    let (first, rest) = hashes.of(&object.path).split_first()?;
                    rest.iter()
                        .all(|hash| hash.sha256 == first.sha256)
                        .then(|| (Arc::clone(object), first.sha256.clone()))
                });
                let agreed: Vec<_> = agreed.collect();
                if !agreed.is_empty() {
                    let transfer = Arc::clone(&transfer);
                    let origin = Arc::clone(&origin);
                    let find = move || {
                        Ok(proved::already_verified(&transfer, &origin.folder, &origin.header_checksums, &agreed))
                    };
                    plan.proved = blocking(find).await?;
                }
                for (object, is_whole) in with_hashes() {
                    if *is_whole && !plan.proved.contains(&object.path) {
                        plan.hashed.insert(&object.path, hashes.of(&object.path));
                    }
                }
            }
        }
        let mut unverified = files.iter().filter(|(object, _)| !plan.covers(object));
        let hole_error = unverified.find_map(|(object, _)| origin.holes.get(&object.path)).cloned();
        hole_error.map_or(Ok(plan), Err)
    }

    /// Whether the whole file is hashed as it is read.
    pub(crate) fn hashes(&self, object: &Object) -> bool {
        !self.hashed.is_empty() && !self.hashed.of(&object.path).is_empty()
    }

    /// Which hashes the file's bytes are compared with.
    pub(crate) fn checks(&self, object: &Object) -> HashChecks {
        let tensors = match self.verify {
            Verify::Nothing => false,
            Verify::Whole => !self.covers(object),
            Verify::Everything => true,
        };
        HashChecks { tensors, file: self.hashes(object) }
    }

    /// Whether the tensor is compared with a hash of its own.
    pub(crate) fn checks_tensor(&self, info: &TensorInfo) -> bool {
        info.entry().has_hash() && self.checks(info.object()).tensors
    }

    /// Whether the file's bytes are known to be right once the load has ended.
    pub(crate) fn covers(&self, object: &Object) -> bool {
        self.hashes(object) || self.proved.contains(&object.path)
    }
}
