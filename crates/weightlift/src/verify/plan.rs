//! Decides which files one load hashes.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Offers, proved};
use crate::Result;
use crate::open::Origin;
use crate::session::blocking;
use crate::store::Object;
use crate::transfer::Transfer;

/// What the option `verify` asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verify {
    Nothing,
    /// The files that are read whole, unless this version of them has matched its hash before.
    WholeFiles,
    /// Every file that is touched, and the hashes of single tensors too.
    Everything,
}

#[derive(Default)]
pub(crate) struct Plan {
    /// The files that are hashed as they are read.
    pub(crate) hashed: Offers,
    /// The paths of those that need not be, since they have matched before.
    proved: HashSet<String>,
}

impl Plan {
    /// `files` are those that the load touches, each with whether it reads all of it.
    ///
    /// It fails for a half-downloaded file, unless a hash will settle whether its holes are true zeros.
    pub(crate) async fn new(
        transfer: Arc<Transfer>,
        origin: Arc<Origin>,
        files: Vec<(Arc<Object>, bool)>,
        verify: Verify,
    ) -> Result<Self> {
        let mut plan = Self::default();
        match verify {
            Verify::Nothing => return Ok(plan),
            Verify::Everything => plan.hashed = Offers::gather(&transfer, &origin.folder, &origin.objects()).await?,
            Verify::WholeFiles => {
                let offers = origin.offers.as_ref().map_err(Clone::clone)?;
                let offered = || files.iter().filter(|(object, _)| !offers.of(&object.path).is_empty());
                // A file whose offers disagree is hashed, and fails.
                let agreed = offered().filter_map(|(object, _)| {
                    let (first, rest) = offers.of(&object.path).split_first()?;
                    rest.iter()
                        .all(|offer| offer.sha256 == first.sha256)
                        .then(|| (Arc::clone(object), first.sha256.clone()))
                });
                let agreed: Vec<_> = agreed.collect();
                if !agreed.is_empty() {
                    let (transfer, origin) = (Arc::clone(&transfer), Arc::clone(&origin));
                    plan.proved = blocking(move || Ok(proved::among(&transfer, &origin, &agreed))).await?;
                }
                for (object, _) in
                    offered().filter(|(object, is_whole)| *is_whole && !plan.proved.contains(&object.path))
                {
                    plan.hashed.insert(&object.path, offers.of(&object.path));
                }
            }
        }
        let unsettled = files.iter().filter(|(object, _)| !plan.covers(object));
        unsettled.filter_map(|(object, _)| origin.holes.get(&object.path)).next().cloned().map_or(Ok(plan), Err)
    }

    pub(crate) fn hashes(&self, object: &Object) -> bool {
        !self.hashed.is_empty() && !self.hashed.of(&object.path).is_empty()
    }

    /// Whether the file's bytes are known to be right once the load has ended.
    pub(crate) fn covers(&self, object: &Object) -> bool {
        self.hashes(object) || self.proved.contains(&object.path)
    }
}
