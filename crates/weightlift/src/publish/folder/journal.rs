//! `.weightlift-push.json`, in which writers note what they have put in a folder. Readers ignore it.
//!
//! Each note names the version of the file that it is true of. So a journal that is lost or out of date costs a later
//! writer time, and nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::fetch::verify::blocks::{BlockManifest, FileChecksums};
use crate::publish::file_names::is_plain_name;
use crate::store::Object;

pub(super) const NAME: &str = ".weightlift-push.json";
const VERSION: u32 = 1;

/// The entries of a block manifest.
pub(super) type Checksums = BTreeMap<String, Arc<FileChecksums>>;

#[derive(Clone, Default, PartialEq)]
pub(super) struct Journal {
    pub(super) files: BTreeMap<String, Note>,
    /// The files of uploads that have not ended. Parts of them may be in the store.
    pub(super) pending: BTreeSet<String>,
    /// Stored only while files are pending, since the block manifest has them otherwise.
    pub(super) checksums: Checksums,
}

/// What is known of one version of a file at the destination.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Note {
    pub(super) tag: String,
    pub(super) sha256: String,
    /// The version of the content that it was made from.
    pub(super) source: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    files: BTreeMap<String, Note>,
    pending: BTreeSet<String>,
    /// The text of a block manifest.
    checksums: Option<String>,
}

impl Journal {
    /// A journal that is damaged, or of another version, counts as empty.
    pub(super) fn parse(bytes: &[u8]) -> Self {
        let stored = serde_json::from_slice(bytes).ok().filter(|stored: &Stored| stored.version == VERSION);
        let Some(Stored { mut files, mut pending, checksums, .. }) = stored else { return Self::default() };
        // Anyone may have edited it, so names that lead out of the folder are dropped.
        files.retain(|name, _| is_plain_name(name));
        pending.retain(|name| is_plain_name(name));
        let checksums = match checksums.map(|text| BlockManifest::parse(text.as_bytes(), NAME)) {
            Some(Ok(BlockManifest::Complete(checksums))) => checksums,
            _ => Checksums::new(),
        };
        Self { files, pending, checksums }
    }

    pub(super) fn text(&self) -> String {
        let checksums = (!self.pending.is_empty()).then(|| BlockManifest::complete_text(&self.checksums));
        let stored = Stored { version: VERSION, files: self.files.clone(), pending: self.pending.clone(), checksums };
        serde_json::to_string(&stored).expect("numbers and text are JSON") + "\n"
    }

    /// The note on exactly this version of the file.
    pub(super) fn note(&self, name: &str, object: &Object) -> Option<&Note> {
        self.files.get(name).filter(|note| object.tag().as_ref() == Some(&note.tag))
    }
}
