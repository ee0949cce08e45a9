//! The list, kept in a pulled folder, of the files that pulls have written there.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::sums;
use crate::store::local::{FileVersion, Stamp};

pub(crate) const NAME: &str = ".weightlift-pull.json";

/// By path from the folder.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct PullRecord(pub(crate) BTreeMap<String, RecordedFile>);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RecordedFile {
    /// Stands for the version at the source that it is a copy of, if the source tells versions apart.
    pub(crate) version: Option<String>,
    pub(crate) sha256: String,
    /// Stands for the source's folder. Version 1 of the record has neither this nor `written`.
    pub(crate) source: Option<String>,
    /// The file as it was when it had that hash.
    pub(crate) written: Option<FileVersion>,
    /// Whether it was there already with the right bytes, and so is still the user's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) adopted: bool,
}

impl PullRecord {
    /// One that is absent or damaged lists nothing.
    pub(crate) fn read(folder: &Path) -> Self {
        Self::parse(folder).unwrap_or_default()
    }

    fn parse(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(NAME)).ok()?).ok()
    }

    /// As `read`, with the files that version 1 wrote and did not list: an index, and those that have no version.
    ///
    /// It put their hashes in `SHA256SUMS`. That may list the user's own files too, so only `wanted` names count.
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

    /// Whether this is still the very file that a pull wrote with that hash.
    pub(crate) fn proves(&self, name: &str, stamp: &Stamp, sha256: &str) -> bool {
        self.0.get(name).is_some_and(|entry| entry.sha256 == sha256 && entry.written == Some(stamp.version()))
    }
}
