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
pub(crate) struct Checks {
    /// Those of single tensors.
    pub(crate) tensors: bool,
    /// That of the whole file.
    pub(crate) file: bool,
}

pub(crate) struct HashPlan {
    pub(crate) verify: Verify,
    /// The files that are hashed as they are read.
    pub(crate) hashed: ExpectedHashes,
    /// The paths of the files that need no hashing, since they have matched before.
    proved: HashSet<String>,
}

impl HashPlan {
    /// `files` are those that the load touches, each with whether it reads all of it.
    ///
    /// It fails for a half-downloaded file, unless a hash will settle whether its holes are true zeros.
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
                // A file whose expected hashes disagree with each other is never taken as proved. It is hashed, and fails.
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
                    let find = move || Ok(proved::among(&transfer, &origin.folder, &origin.header_checksums, &agreed));
                    plan.proved = blocking(find).await?;
                }
                for (object, _) in
                    with_hashes().filter(|(object, is_whole)| *is_whole && !plan.proved.contains(&object.path))
                {
                    plan.hashed.insert(&object.path, hashes.of(&object.path));
                }
            }
        }
        let unsettled = files.iter().filter(|(object, _)| !plan.covers(object));
        unsettled.filter_map(|(object, _)| origin.holes.get(&object.path)).next().cloned().map_or(Ok(plan), Err)
    }

    pub(crate) fn hashes(&self, object: &Object) -> bool {
        !self.hashed.is_empty() && !self.hashed.of(&object.path).is_empty()
    }

    pub(crate) fn checks(&self, object: &Object) -> Checks {
        let tensors = match self.verify {
            Verify::Nothing => false,
            Verify::Whole => !self.covers(object),
            Verify::Everything => true,
        };
        Checks { tensors, file: self.hashes(object) }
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
