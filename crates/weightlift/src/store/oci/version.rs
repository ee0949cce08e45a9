//! Where in a registry the bytes of an artifact's file are.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::layers::{Archive, Blob};
use crate::store::{Object, Version};

/// Where a file's bytes are in the registry. Each object holds its own, so that a new store can read it at once.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct BlobVersion {
    pub(crate) blob: Blob,
    /// `None` if the file is all of the blob.
    pub(crate) member: Option<Member>,
}

/// A file's place in a tar layer that is not compressed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) path: String,
    pub(crate) offset: u64,
    /// Whether the layer is part of a container's file system.
    pub(super) in_image: bool,
}

impl Object {
    /// The tar layer that the file is read from by ranges, and its place there.
    pub(crate) fn place_in_archive(&self) -> Option<(Archive, &Member)> {
        let Version::Blob(BlobVersion { blob, member: Some(member) }) = &self.version else { return None };
        Some((Archive { blob: blob.clone(), compression: None, in_image: member.in_image }, member))
    }
}

/// Groups those of `objects` that are read from a tar layer by that layer, each with its place there.
pub(crate) fn by_archive(objects: &[Arc<Object>]) -> HashMap<Archive, Vec<(Member, Arc<Object>)>> {
    let mut by_archive = HashMap::<_, Vec<_>>::new();
    for object in objects {
        if let Some((archive, member)) = object.place_in_archive() {
            by_archive.entry(archive).or_default().push((member.clone(), Arc::clone(object)));
        }
    }
    by_archive
}
