//! The listings and small files that have been fetched from a source so far, and the requests for more.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::{Index, Resolved, Unresolved, WeightFile};
use crate::base::error::{Error, ErrorCode, Result};
use crate::store::{self, Listing, Object, Store};

/// The hint for a source that cannot be listed.
pub(super) const UNLISTED: &str = "this server cannot be listed, so give the URL of the weight file or of its index";

/// Something that `resolve` asks its caller to fetch.
pub(crate) enum Need {
    /// The listing of the folder at this path.
    Listing(String),
    /// The size and version of the file at this path, or that there is none.
    File(String),
    /// The bytes of a small file.
    Text(Arc<Object>),
    /// An index, parsed.
    Index(Arc<Object>),
    /// The header of a file that is likely to be chosen. It is not needed yet, but fetching it now saves a round trip.
    Header(WeightFile),
}

/// The answer to a [`Need`], with the path that it is about.
pub(crate) enum Fact {
    Folder(String, Folder),
    /// The error is always "access denied", which is also how a store that forbids listing reports an absent file.
    File(String, Result<Option<Arc<Object>>>),
    Text(String, Vec<u8>),
    Index(String, Result<Arc<Index>>),
}

/// The outcome of listing a folder.
pub(crate) enum Folder {
    Listed(FolderListing),
    /// The store has no listings (`None`), or denied this one.
    Unlistable(Option<Error>),
    Absent(Error),
}

impl Folder {
    pub(crate) fn listed(listing: Listing) -> Self {
        let files = listing.files.into_iter().map(|file| (file.path.clone(), Arc::new(file))).collect();
        Self::Listed(FolderListing { files, folders: listing.folders.into_iter().collect() })
    }
}

/// A folder's files and subfolders, by their paths in the store.
pub(crate) struct FolderListing {
    pub(crate) files: BTreeMap<String, Arc<Object>>,
    pub(crate) folders: BTreeSet<String>,
}

/// Every [`Fact`] that has been fetched, by path. A look-up of any other returns the [`Need`] for it.
pub(crate) struct SourceFacts {
    /// Used only to describe paths.
    store: Arc<dyn Store>,
    folders: HashMap<String, Folder>,
    files: BTreeMap<String, Result<Option<Arc<Object>>>>,
    texts: HashMap<String, Vec<u8>>,
    indexes: HashMap<String, Result<Arc<Index>>>,
}

fn need<T>(need: Need) -> Resolved<T> {
    Err(Unresolved::Need(vec![need]))
}

/// Collects the results of several look-ups, or else all of their needs, so that those share one round trip.
pub(super) fn all<T>(lookups: impl IntoIterator<Item = Resolved<T>>) -> Resolved<Vec<T>> {
    let mut found = Vec::new();
    let mut needs = Vec::new();
    for lookup in lookups {
        match lookup {
            Ok(value) => found.push(value),
            Err(Unresolved::Need(more)) => needs.extend(more),
            Err(failure) => return Err(failure),
        }
    }
    if needs.is_empty() { Ok(found) } else { Err(Unresolved::Need(needs)) }
}

impl SourceFacts {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        Self { store, folders: HashMap::new(), files: BTreeMap::new(), texts: HashMap::new(), indexes: HashMap::new() }
    }

    pub(crate) fn add(&mut self, fact: Fact) {
        match fact {
            Fact::Folder(path, folder) => drop(self.folders.insert(path, folder)),
            Fact::File(path, file) => drop(self.files.insert(path, file)),
            Fact::Text(path, text) => drop(self.texts.insert(path, text)),
            Fact::Index(path, index) => drop(self.indexes.insert(path, index)),
        }
    }

    pub(super) fn url(&self, path: &str) -> String {
        self.store.url(path)
    }

    pub(super) fn is_local(&self) -> bool {
        self.store.local_path("").is_some()
    }

    /// Looks a file up without asking for a request: `None` if it is not known yet, `Some(None)` if there is no such
    /// file.
    pub(crate) fn peek(&self, path: &str) -> Option<Option<Arc<Object>>> {
        self.file(path).ok()
    }

    /// The listing of a folder, if it has been fetched.
    pub(crate) fn into_listing(mut self, path: &str) -> Option<FolderListing> {
        let Folder::Listed(listing) = self.folders.remove(path)? else { return None };
        Some(listing)
    }

    pub(super) fn folder(&self, path: &str) -> Resolved<&Folder> {
        self.folders.get(path).map_or_else(|| need(Need::Listing(path.into())), Ok)
    }

    /// Looks a file up, in its folder's listing if that is known. A file that was denied counts as absent.
    pub(super) fn file(&self, path: &str) -> Resolved<Option<Arc<Object>>> {
        match (self.files.get(path), self.folders.get(store::split(path).0)) {
            (Some(found), _) => Ok(found.clone().unwrap_or(None)),
            (None, Some(Folder::Listed(FolderListing { files, .. }))) => Ok(files.get(path).cloned()),
            (None, Some(Folder::Absent(_))) => Ok(None),
            (None, _) => need(Need::File(path.into())),
        }
    }

    /// Looks many files up, by listing their folders where that is possible.
    pub(super) fn files(&self, paths: &[String]) -> Resolved<Vec<Option<Arc<Object>>>> {
        let folders: BTreeSet<_> = paths.iter().map(|path| store::split(path).0).collect();
        all(folders.into_iter().map(|folder| self.folder(folder)))?;
        all(paths.iter().map(|path| self.file(path)))
    }

    pub(super) fn text(&self, object: &Arc<Object>) -> Resolved<&[u8]> {
        self.texts.get(&object.path).map_or_else(|| need(Need::Text(Arc::clone(object))), |text| Ok(&text[..]))
    }

    /// The parsed index, or the error from parsing it.
    pub(super) fn index(&self, object: &Arc<Object>) -> Resolved<Result<Arc<Index>>> {
        self.indexes.get(&object.path).cloned().map_or_else(|| need(Need::Index(Arc::clone(object))), Ok)
    }

    pub(super) fn was_denied(&self, path: &str) -> bool {
        matches!(self.files.get(path), Some(Err(_)))
    }

    /// The error for a source at which nothing was found.
    pub(super) fn why_absent(&self, path: &str) -> Error {
        let url = self.url(path);
        let denial =
            self.files.iter().filter(|(file, _)| file.starts_with(path)).find_map(|(_, found)| found.as_ref().err());
        match (self.folders.get(path), denial) {
            (Some(Folder::Absent(error) | Folder::Unlistable(Some(error))), _) | (_, Some(error)) => error.clone(),
            (Some(Folder::Unlistable(None)), _) => Error::new(
                ErrorCode::NotFound,
                format!("{url} is not a file, and has no weights under their usual names"),
                UNLISTED,
            ),
            _ => Error::new(
                ErrorCode::NotFound,
                format!("there is nothing at {url}"),
                "check its spelling; letter case counts",
            ),
        }
    }
}
