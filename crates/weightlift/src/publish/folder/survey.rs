//! What a folder holds before an upload.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::client::{Contents, FolderClient};
use super::journal::{self, Checksums, Journal};
use crate::base::error::{ErrorCode, Result};
use crate::fetch::verify::blocks::{self, BlockManifest};
use crate::fetch::verify::sums;
use crate::publish::content::OutputFile;
use crate::publish::file_names::is_plain_name;
use crate::store::Object;

pub(super) struct Survey {
    pub(super) contents: Contents,
    /// The commit record. One that is damaged counts as foreign.
    pub(super) record: Option<BlockManifest>,
    pub(super) record_bytes: Option<Vec<u8>>,
    /// Its checksums include the record's.
    pub(super) journal: Journal,
    pub(super) journal_bytes: Option<Vec<u8>>,
    pub(super) sums_bytes: Option<Vec<u8>>,
    /// The files that earlier uploads, or a pull, wrote as part of a model.
    pub(super) published: BTreeSet<String>,
}

impl Survey {
    pub(super) async fn take(client: &FolderClient, files: &[OutputFile]) -> Result<Self> {
        let names: Vec<_> = files.iter().map(|file| file.name.clone()).collect();
        let mut contents = client.list(&names).await?;
        let [record, journal, sums] =
            [blocks::NAME, journal::NAME, sums::NAME].map(|name| client.read(contents.files.get(name)));
        let (record_bytes, journal_bytes, sums_bytes) = tokio::try_join!(record, journal, sums)
            .map_err(|error| if error.code() == ErrorCode::Changed { client.lost_race() } else { error })?;
        let record =
            record_bytes.as_ref().map(|bytes| BlockManifest::parse(bytes, "").unwrap_or(BlockManifest::Foreign));
        let mut journal = journal_bytes.as_deref().map(Journal::parse).unwrap_or_default();
        if let Some(BlockManifest::Complete(checksums)) = &record {
            journal.checksums = checksums.clone();
        }
        journal.checksums.retain(|name, _| is_plain_name(name));
        let published: BTreeSet<_> = journal.checksums.keys().chain(journal.files.keys()).cloned().collect();
        let nested: Vec<_> = published.iter().filter(|name| name.contains('/')).cloned().collect();
        if !nested.is_empty() {
            for (name, object) in client.list(&nested).await?.files.into_iter().filter(|(name, _)| name.contains('/')) {
                contents.files.entry(name).or_insert(object);
            }
        }
        Ok(Self { contents, record, record_bytes, journal, journal_bytes, sums_bytes, published })
    }

    pub(super) fn file(&self, name: &str) -> Option<&Arc<Object>> {
        self.contents.files.get(name)
    }

    /// The id of the writer that holds the record, which may have been killed.
    pub(super) fn unfinished_writer(&self) -> Option<&str> {
        if let Some(BlockManifest::Unfinished { writer }) = &self.record { Some(writer) } else { None }
    }

    /// The recorded checksums of the files that show no sign of having changed since.
    pub(super) fn current_checksums(&self) -> Checksums {
        let mut checksums = self.journal.checksums.clone();
        checksums.retain(|name, recorded| {
            self.file(name).is_some_and(|object| {
                let is_noted = self.journal.note(name, object).is_some_and(|note| note.sha256 == recorded.sha256);
                object.size == recorded.size() && (is_noted || !self.journal.files.contains_key(name))
            })
        });
        checksums
    }
}
