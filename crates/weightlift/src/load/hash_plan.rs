//! Decides which files one load hashes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::base::error::Result;
use crate::base::runtime::blocking;
use crate::discover::open::Origin;
use crate::fetch::transfer::Transfer;
use crate::fetch::verify::blocks::ExpectedBlocks;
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
    /// Whether each block that is touched is compared with its checksum in a block manifest.
    pub(crate) blocks: bool,
}

/// Which files and tensors one load compares with their expected hashes.
pub(crate) struct HashPlan {
    pub(crate) verify: Verify,
    /// The expected hashes of the files that are hashed as they are read.
    pub(crate) hashed: ExpectedHashes,
    /// The paths of the hashed files that are compared with a checksum for each block, in place of their SHA-256.
    /// The value says whether the load reads the whole file.
    by_blocks: HashMap<String, bool>,
    /// The paths of the files that need no hashing, since the same version has matched its hash before.
    verified_before: HashSet<String>,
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
        let mut plan = Self {
            verify,
            hashed: ExpectedHashes::default(),
            by_blocks: HashMap::new(),
            verified_before: HashSet::new(),
        };
        match verify {
            Verify::Nothing => return Ok(plan),
            // Every file that has a hash is hashed, even if it has matched before.
            Verify::Everything => {
                origin.check_hash_list()?;
                plan.hashed = origin.gather_hashes(&transfer, &origin.objects()).await?;
            }
            // The default: a file is hashed if that costs few further reads, and its version has not matched before.
            Verify::Whole => {
                let mut hashes = origin.hashes.clone()?;
                let whole = files.iter().filter(|(_, is_whole)| *is_whole).map(|(object, _)| Arc::clone(object));
                hashes.add_layers_for_load(&transfer, whole.collect()).await?;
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
                    plan.verified_before = blocking(find).await?;
                }
                for (object, is_whole) in
                    with_hashes().filter(|(object, _)| !plan.verified_before.contains(&object.path))
                {
                    let expected = hashes.of(&object.path);
                    let blocks = ExpectedBlocks::among(expected);
                    if let Some(blocks) = blocks {
                        blocks.check_size(&transfer, object).await?;
                        plan.by_blocks.insert(object.path.clone(), *is_whole);
                    }
                    if *is_whole || blocks.is_some() {
                        plan.hashed.insert(&object.path, expected);
                    }
                }
            }
        }
        let mut unverified = files.iter().filter(|(object, _)| !plan.covers(object));
        let hole_error = unverified.find_map(|(object, _)| origin.holes.get(&object.path)).cloned();
        hole_error.map_or(Ok(plan), Err)
    }

    /// Whether the file is compared with a hash as it is read, whole or block by block.
    pub(crate) fn hashes(&self, object: &Object) -> bool {
        !self.hashed.is_empty() && !self.hashed.of(&object.path).is_empty()
    }

    /// The checksums of the file's blocks, if those are what it is compared with, and whether all of it is read.
    pub(crate) fn blocks(&self, object: &Object) -> Option<(&ExpectedBlocks, bool)> {
        let is_whole = *self.by_blocks.get(&object.path)?;
        Some((ExpectedBlocks::among(self.hashed.of(&object.path))?, is_whole))
    }

    /// Which hashes the file's bytes are compared with.
    pub(crate) fn checks(&self, object: &Object) -> HashChecks {
        let tensors = match self.verify {
            Verify::Nothing => false,
            Verify::Whole => !self.covers(object),
            Verify::Everything => true,
        };
        let blocks = self.by_blocks.contains_key(&object.path);
        HashChecks { tensors, file: self.hashes(object) && !blocks, blocks }
    }

    /// Whether the tensor is compared with a hash of its own.
    pub(crate) fn checks_tensor(&self, info: &TensorInfo) -> bool {
        info.entry().has_hash() && self.checks(info.object()).tensors
    }

    /// Whether the bytes that are read from the file are known to be right once the load has ended.
    pub(crate) fn covers(&self, object: &Object) -> bool {
        self.hashes(object) || self.verified_before.contains(&object.path)
    }
}
