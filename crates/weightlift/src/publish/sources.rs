//! Where the files of a push's source are, so that the push never writes among them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::base::error::Result;
use crate::base::runtime::blocking;
use crate::store::{Object, Store};

/// Files by their addresses in a store, or by their real paths on this machine.
#[derive(Clone, Default)]
pub(crate) struct SourcePlaces {
    /// These may hold secrets.
    addresses: BTreeSet<String>,
    paths: BTreeSet<PathBuf>,
}

impl SourcePlaces {
    pub(crate) async fn of(store: &dyn Store, files: &[Arc<Object>]) -> Result<Self> {
        let addresses = files.iter().filter_map(|file| store.address(&file.path)).collect();
        let paths: Vec<_> = files.iter().filter_map(|file| store.local_path(&file.path)).collect();
        // A link's target is a part of the source too.
        let both = |path: &PathBuf| [real_path(path), path.canonicalize().ok()];
        blocking(move || Ok(Self { addresses, paths: paths.iter().flat_map(both).flatten().collect() })).await
    }

    /// The name, for a message, of one of `files` that is among these.
    pub(super) async fn find<'a>(
        &self,
        store: &dyn Store,
        files: impl Iterator<Item = &'a Arc<Object>>,
    ) -> Result<Option<String>> {
        let mut local = Vec::new();
        for file in files {
            if store.address(&file.path).is_some_and(|address| self.addresses.contains(&address)) {
                return Ok(Some(store.url(&file.path)));
            }
            let path = store.local_path(&file.path).filter(|_| !self.paths.is_empty());
            local.extend(path.map(|path| (path, store.url(&file.path))));
        }
        let paths = self.paths.clone();
        let is_among = move |(path, _): &(PathBuf, String)| real_path(path).is_some_and(|path| paths.contains(&path));
        blocking(move || Ok(local.into_iter().find(is_among).map(|(_, url)| url))).await
    }
}

/// The path with every link resolved but the file itself, which is what a write would replace.
fn real_path(path: &Path) -> Option<PathBuf> {
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}
