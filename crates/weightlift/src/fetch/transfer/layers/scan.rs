//! Reads a tar layer from its start to its end. It blocks.

use std::io::{BufRead, Write};
use std::ops::Range;

use ring::digest::{Context, SHA256};

use super::decompress::decompress;
use super::stream::LayerReader;
use super::unpacked::LayerFolder;
use crate::base::digest::hex;
use crate::base::error::{Error, ErrorCode, Result};
use crate::store::oci::Archive;
use crate::store::oci::archive::{Entry, EntryKind, TarParser};

/// Returns the layer's entries with their hashes, if it matches its digest. A compressed one's files go to `folder`.
pub(super) fn scan(
    mut layer: LayerReader,
    archive: &Archive,
    url: &str,
    folder: &mut LayerFolder,
) -> Result<Vec<Entry>> {
    let parser = TarParser::new(archive, url);
    let mut tar = TarReader { bytes: decompress(&mut layer, archive.compression), position: 0, parser };
    let mut entries = Vec::new();
    while let Some(wanted) = tar.parser.wanted() {
        let mut header = Vec::new();
        tar.read(&wanted, |bytes| {
            header.extend_from_slice(bytes);
            Ok(())
        })?;
        let Some(mut entry) = tar.parser.feed(&header)? else { continue };
        if let EntryKind::File { range, sha256 } = &mut entry.kind {
            let mut file = archive.compression.map(|_| folder.create_file(range)).transpose()?;
            let mut hash = Context::new(&SHA256);
            tar.read(range, |bytes| {
                hash.update(bytes);
                file.iter_mut().try_for_each(|file| file.write_all(bytes)).map_err(|error| folder.failure(&error))
            })?;
            if tar.position < range.end {
                return Err(tar.parser.damaged(&format!("it ends inside `{}`", entry.path)));
            }
            *sha256 = Some(hex(hash.finish()));
        }
        entries.push(entry);
    }
    drop(tar);
    let (found, expected) = (layer.finish(), &archive.blob.sha256);
    if found != *expected {
        return Err(Error::new(
            ErrorCode::Corrupt,
            format!("{url} does not match its hash\n  the registry says {expected}\n  its bytes give {found}"),
            "try again, in case it was damaged on the way; otherwise push it again",
        ));
    }
    Ok(entries)
}

struct TarReader<'a> {
    bytes: Box<dyn BufRead + 'a>,
    position: u64,
    parser: TarParser,
}

impl TarReader<'_> {
    /// Skips to `range`, and gives its bytes to `take`. It stops early if the archive does.
    fn read(&mut self, range: &Range<u64>, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        while self.position < range.end {
            let bytes = self.bytes.fill_buf().map_err(|error| self.parser.damaged(&error.to_string()))?;
            let is_inside = self.position >= range.start;
            let len = (bytes.len() as u64).min(if is_inside { range.end } else { range.start } - self.position);
            if len == 0 {
                break;
            } else if is_inside {
                take(&bytes[..len as usize])?;
            }
            self.bytes.consume(len as usize);
            self.position += len;
        }
        Ok(())
    }
}
