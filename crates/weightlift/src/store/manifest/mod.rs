//! Manifests: what a store said about one version of a model, so that the same version can be opened without asking.
//!
//! A manifest holds the store's answers and not the choice of files that followed from them. Opening one runs the usual
//! code over those answers, so it serves any reader of the source, whichever files that one chooses.

mod recorder;
mod replay;

use std::collections::BTreeMap;

pub(crate) use recorder::Recorder;
pub(crate) use replay::Replay;
use serde::{Deserialize, Serialize};

use super::local::Stamp;
use super::net::Validators;
use super::oci::BlobVersion;
use super::{CommitVersion, FileIdentity, Listing, Object, Version};
use crate::base::digest::short_digest;

/// The listings and lookups of one version of a source. It holds no secret. No part of the stable interface.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// A digest of the source and of the options that choose among its files.
    pub(crate) source: String,
    /// The commit of a Hub repository, or the digest of an artifact in a registry.
    pub(crate) commit: Option<String>,
    /// By folder, and then by the token that asks for the page, which is empty for the first.
    listings: BTreeMap<String, BTreeMap<String, Answer<Page>>>,
    /// By path.
    lookups: BTreeMap<String, Answer<ListedFile>>,
    /// The identity of each file that was read through the cache, by [`ListedFile::key`].
    identities: BTreeMap<String, FileIdentity>,
    /// The weight files that were chosen.
    weights: Vec<ListedFile>,
}

/// A store's reply, unless that was a failure which may pass.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer<T> {
    Found(T),
    /// There is no such file, or the store has no listings.
    Nothing,
    NotFound,
    Denied,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Page {
    files: Vec<ListedFile>,
    folders: Vec<String>,
    next_page: Option<String>,
}

/// An [`Object`] in a form that can be stored.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct ListedFile {
    path: String,
    size: u64,
    version: ListedVersion,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ListedVersion {
    /// A Hub file's copy in the Hub's own cache, or a file that was unpacked from a compressed layer.
    File(Stamp),
    Http(Option<Validators>),
    Commit(CommitVersion),
    Blob(BlobVersion),
}

impl ListedFile {
    /// Returns `None` for a file that is known not to open.
    fn of(object: &Object) -> Option<Self> {
        let version = match &object.version {
            Version::File(stamp) => ListedVersion::File(stamp.clone()),
            Version::Http(validators) => ListedVersion::Http(validators.get().cloned()),
            Version::Commit(version) => ListedVersion::Commit(version.clone()),
            Version::Blob(version) => ListedVersion::Blob(version.clone()),
            Version::Unreadable(_) => return None,
        };
        Some(Self { path: object.path.clone(), size: object.size, version })
    }

    fn object(&self) -> Object {
        let version = match self.version.clone() {
            ListedVersion::File(stamp) => Version::File(stamp),
            ListedVersion::Http(validators) => Version::Http(validators.map_or_else(Default::default, Into::into)),
            ListedVersion::Commit(version) => Version::Commit(version),
            ListedVersion::Blob(version) => Version::Blob(version),
        };
        Object { path: self.path.clone(), size: self.size, version }
    }

    /// It covers the version too, since a file that is replaced between two lookups is in the manifest twice.
    fn key(&self) -> Option<String> {
        Some(short_digest(&serde_json::to_string(self).ok()?))
    }
}

impl Page {
    fn of(listing: &Listing) -> Self {
        let files = listing.files.iter().filter_map(ListedFile::of).collect();
        Self { files, folders: listing.folders.clone(), next_page: listing.next_page.clone() }
    }

    fn listing(&self) -> Listing {
        let files = self.files.iter().map(ListedFile::object).collect();
        Listing { files, folders: self.folders.clone(), next_page: self.next_page.clone() }
    }
}

impl Manifest {
    /// The identity that the store gave this version of the file.
    pub(crate) fn identity(&self, object: &Object) -> Option<&FileIdentity> {
        self.identities.get(&ListedFile::of(object)?.key()?)
    }

    /// The keys in the cache of all the files that were read.
    pub(crate) fn cache_keys(&self) -> Vec<String> {
        self.identities.values().map(FileIdentity::cache_key).collect()
    }

    /// Every file that a listing had.
    pub(crate) fn listed_files(&self) -> impl Iterator<Item = Object> {
        let pages = self.listings.values().flat_map(BTreeMap::values);
        let pages = pages.filter_map(|answer| if let Answer::Found(page) = answer { Some(page) } else { None });
        pages.flat_map(|page| &page.files).map(ListedFile::object)
    }

    pub(crate) fn weights(&self) -> impl Iterator<Item = Object> {
        self.weights.iter().map(ListedFile::object)
    }

    pub(crate) fn set_weights<'a>(&mut self, objects: impl Iterator<Item = &'a Object>) {
        self.weights = objects.filter_map(ListedFile::of).collect();
    }

    /// Adds what only `earlier` knows, provided that both are of one commit. Otherwise they could mix two versions.
    pub(crate) fn add_from(&mut self, earlier: &Self) {
        fn add_missing<T: Clone>(own: &mut BTreeMap<String, T>, other: &BTreeMap<String, T>) {
            for (key, value) in other {
                own.entry(key.clone()).or_insert_with(|| value.clone());
            }
        }
        if self.commit.is_some() && self.commit == earlier.commit {
            add_missing(&mut self.listings, &earlier.listings);
            add_missing(&mut self.lookups, &earlier.lookups);
            add_missing(&mut self.identities, &earlier.identities);
        }
    }

    /// The stored form: a line with a digest of the rest, and then JSON. `None` if a local path is not Unicode.
    pub(crate) fn to_text(&self) -> Option<String> {
        let json = serde_json::to_string(self).ok()?;
        Some(format!("{}\n{json}", short_digest(&json)))
    }

    /// Returns `None` if the text is damaged.
    pub(crate) fn from_text(text: &str) -> Option<Self> {
        let (_, json) = text.split_once('\n').filter(|(digest, json)| *digest == short_digest(json))?;
        serde_json::from_str(json).ok()
    }
}
