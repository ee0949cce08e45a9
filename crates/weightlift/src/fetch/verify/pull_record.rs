//! The list, kept in a pulled folder, of the files that pulls have written there.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::sums;
use crate::store::local::{FileVersion, Stamp};

pub(crate) const NAME: &str = ".weightlift-pull.json";

/// The files that pulls have written to a folder, by path relative to that folder.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct PullRecord(pub(crate) BTreeMap<String, RecordedFile>);

/// One file in a [`PullRecord`].
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RecordedFile {
    /// Identifies the version at the source that was copied, if the source has versions.
    pub(crate) version: Option<String>,
    pub(crate) sha256: String,
    /// Identifies the source's folder. Version 1 of the record has neither this nor `written`.
    pub(crate) source: Option<String>,
    /// Identifies the local file as it was when it had that hash, so that later changes can be detected.
    pub(crate) written: Option<FileVersion>,
    /// Whether the file was already there with the right bytes, and so still belongs to the user.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) adopted: bool,
}

impl PullRecord {
    /// Reads the folder's record. An absent or damaged record is treated as empty.
    pub(crate) fn read(folder: &Path) -> Self {
        Self::parse(folder).unwrap_or_default()
    }

    fn parse(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(NAME)).ok()?).ok()
    }

    /// Like `read`, but adds to a version 1 record the files that it omitted: an index, and files with no version.
    ///
    /// Version 1 put their hashes only in `SHA256SUMS`. That may list the user's own files too, so only indexes and
    /// `wanted` names are added.
    pub(crate) fn read_and_upgrade(folder: &Path, wanted: impl Fn(&str) -> bool) -> Self {
        let Some(mut record) = Self::parse(folder) else { return Self::default() };
        if record.0.values().all(|entry| entry.written.is_none()) {
            let listed = fs::read(folder.join(sums::NAME)).ok().and_then(|text| sums::parse(&text, "").ok());
            for (name, sha256) in listed.into_iter().flatten() {
                if wanted(&name) || name.ends_with(".index.json") {
                    record.0.entry(name).or_insert(RecordedFile {
                        version: None,
                        sha256,
                        source: None,
                        written: None,
                        adopted: false,
                    });
                }
            }
        }
        record
    }

    /// Whether a pull recorded the file `name` with this hash, and the file is unchanged since.
    pub(crate) fn proves(&self, name: &str, stamp: &Stamp, sha256: &str) -> bool {
        self.0.get(name).is_some_and(|entry| entry.sha256 == sha256 && entry.written == Some(stamp.version()))
    }
}
