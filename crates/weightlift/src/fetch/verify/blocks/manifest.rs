//! Reads and writes `weightlift.json`. It does no I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::BlockLayout;
use crate::base::digest::{is_hex, is_sha256};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::shown;

pub(crate) const NAME: &str = "weightlift.json";
/// The value of `format`, which tells a block manifest from any other file of its name.
const FORMAT: &str = "weightlift-blocks";
const VERSION: u64 = 1;
const UNFINISHED: &str = "unfinished";
const COMPLETE: &str = "complete";

/// What a folder's `weightlift.json` says.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum BlockManifest {
    /// The writer with this id is replacing the folder's files, or was stopped while it did.
    Unfinished { writer: String },
    /// The files that were written, by their paths from the manifest's folder.
    Complete(BTreeMap<String, Arc<FileChecksums>>),
    /// A complete manifest of this later version, whose entries cannot be read.
    Later(u64),
    /// JSON that is no block manifest.
    Foreign,
}

/// One file's entry in a block manifest.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct FileChecksums {
    /// In lower-case hex.
    pub(crate) sha256: String,
    pub(crate) layout: Arc<BlockLayout>,
    /// One for each block.
    pub(super) crc32: Vec<u32>,
}

impl FileChecksums {
    pub(crate) fn size(&self) -> u64 {
        self.layout.size()
    }
}

/// The fields that every version has, with the same meaning. In a foreign file they may hold anything.
#[derive(Deserialize, Default)]
#[serde(default)]
struct Envelope {
    format: Value,
    version: Value,
    state: Value,
    writer: Value,
}

#[derive(Deserialize)]
struct StoredFiles {
    files: BTreeMap<String, StoredFile>,
}

#[derive(Serialize, Deserialize)]
struct StoredFile {
    size: u64,
    sha256: String,
    min_block: u64,
    regions: Vec<u64>,
    /// Eight hex digits for each block.
    crc32: String,
}

impl BlockManifest {
    /// The text of the record with which `writer` claims a folder.
    pub(crate) fn unfinished_text(writer: &str) -> String {
        format!("{{{}, \"writer\": {}}}\n", envelope(UNFINISHED), json!(writer))
    }

    /// The text of a complete manifest, with a line for each file. The same files always give the same text.
    pub(crate) fn complete_text(files: &BTreeMap<String, Arc<FileChecksums>>) -> String {
        let line = |(name, file): (&String, &Arc<FileChecksums>)| {
            let stored = StoredFile {
                size: file.size(),
                sha256: file.sha256.clone(),
                min_block: file.layout.min_block,
                regions: file.layout.regions.clone(),
                crc32: file.crc32.iter().map(|crc32| format!("{crc32:08x}")).collect(),
            };
            format!("\n{}: {}", json!(name), serde_json::to_string(&stored).expect("numbers and text are JSON"))
        };
        let lines: Vec<_> = files.iter().map(line).collect();
        format!("{{{}, \"files\": {{{}\n}}}}\n", envelope(COMPLETE), lines.join(","))
    }

    /// Fails with `corrupt` for anything that is not JSON, or that claims to be a block manifest and is not a valid
    /// one. `url` names the file in that error.
    pub(crate) fn parse(bytes: &[u8], url: &str) -> Result<Self> {
        let damaged = |why: String| {
            let hint = "pull or push the model again, or delete that file to load without it";
            Error::new(ErrorCode::Corrupt, format!("{url} is damaged: {}", shown(&why)), hint)
        };
        let envelope = match serde_json::from_slice::<Envelope>(bytes) {
            Ok(envelope) if envelope.format == FORMAT => envelope,
            Err(error) if !error.is_data() || Self::is_named_in(bytes) => return Err(damaged(error.to_string())),
            _ => return Ok(Self::Foreign),
        };
        match (envelope.state.as_str(), envelope.version.as_u64()) {
            (Some(UNFINISHED), _) => Ok(Self::Unfinished { writer: envelope.writer.as_str().unwrap_or("").into() }),
            (Some(COMPLETE), Some(VERSION)) => {
                let StoredFiles { files } =
                    serde_json::from_slice(bytes).map_err(|error| damaged(error.to_string()))?;
                let entry = |(name, stored): (String, StoredFile)| match stored.validate() {
                    Some(file) => Ok((name, Arc::new(file))),
                    None => Err(damaged(format!("bad entry for {name}"))),
                };
                files.into_iter().map(entry).collect::<Result<_>>().map(Self::Complete)
            }
            (Some(COMPLETE), Some(version)) if version > VERSION => Ok(Self::Later(version)),
            _ => Err(damaged("it has no valid `version` and `state`".into())),
        }
    }

    /// Whether bytes that may not parse name this format, and so were meant as a block manifest.
    pub(crate) fn is_named_in(bytes: &[u8]) -> bool {
        bytes.windows(FORMAT.len()).any(|window| window == FORMAT.as_bytes())
    }
}

fn envelope(state: &str) -> String {
    format!("\"format\": \"{FORMAT}\", \"version\": {VERSION}, \"state\": \"{state}\"")
}

impl StoredFile {
    fn validate(self) -> Option<FileChecksums> {
        let blocks = self.crc32.len() / 8;
        if !is_sha256(&self.sha256) || !is_hex(&self.crc32, 8 * blocks) {
            return None;
        }
        let layout = BlockLayout::from_stored(self.size, self.min_block, self.regions, blocks)?;
        let crc32 = (0..blocks).map(|block| u32::from_str_radix(&self.crc32[8 * block..][..8], 16).ok());
        Some(FileChecksums { sha256: self.sha256, layout: Arc::new(layout), crc32: crc32.collect::<Option<_>>()? })
    }
}
