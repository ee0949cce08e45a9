//! Turns the headers of a tar layer into a list of entries. It does no I/O: it names the bytes that it needs next.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tar::{EntryType, Header, PaxExtensions};

use super::layers::{Archive, outside_its_folder};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::limits;
use crate::base::text::{Size, shown};
use crate::store::normalize_relative_path;

/// Where a container image has its model, by KServe's convention.
pub(super) const IMAGE_FOLDER: &str = "models";
/// The start of the name of an entry that removes a lower layer's file.
pub(super) const WHITEOUT: &str = ".wh.";
const RECORD: u64 = 512;
/// The most bytes in a long name or a set of PAX attributes.
const MAX_EXTENSION: u64 = 1 << 20;
/// The most bytes in a path, as on Linux.
const MAX_PATH: usize = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// A normalised path from the archive's root.
    pub(crate) path: String,
    pub(crate) kind: EntryKind,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum EntryKind {
    /// The range is in the uncompressed archive. The hash is known only if all of the layer was read and checked.
    File {
        range: Range<u64>,
        sha256: Option<String>,
    },
    Folder,
    Symlink(String),
    HardLink(String),
    /// A pipe or a device.
    Special,
}

/// What the extension records before an entry's header say about it.
#[derive(Default)]
struct Overrides {
    path: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    size: Option<u64>,
}

pub(crate) struct TarParser {
    /// The layer, as messages name it.
    url: String,
    archive: Archive,
    /// `None` once the archive has ended.
    wanted: Option<Range<u64>>,
    /// The type of the extension whose body is wanted, if it is not a header that is.
    extension: Option<EntryType>,
    overrides: Overrides,
    kept: usize,
}

impl TarParser {
    pub(crate) fn new(archive: &Archive, url: &str) -> Self {
        let (url, archive) = (url.to_owned(), archive.clone());
        Self { url, archive, wanted: Some(0..RECORD), extension: None, overrides: Overrides::default(), kept: 0 }
    }

    /// The range to give to [`Self::feed`] next, or `None` at the end. It never starts before the last one's end.
    pub(crate) fn wanted(&self) -> Option<Range<u64>> {
        self.wanted.clone()
    }

    /// Takes the wanted bytes, or fewer if the archive ends there. Returns the entry that they complete, if it matters.
    pub(crate) fn feed(&mut self, bytes: &[u8]) -> Result<Option<Entry>> {
        let Some(read) = self.wanted.take() else { return Ok(None) };
        // Some writers leave out the empty records at the end.
        if self.extension.is_none() && bytes.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        if (bytes.len() as u64) < read.end - read.start {
            return Err(self.damaged("it ends inside a header"));
        }
        if let Some(kind) = self.extension.take() {
            self.read_extension(kind, bytes)?;
            self.want_header_after(read.end);
            return Ok(None);
        }
        let header = Header::from_byte_slice(bytes);
        let mut recomputed = header.clone();
        recomputed.set_cksum();
        if header.cksum().ok() != recomputed.cksum().ok() {
            return Err(self.damaged(&format!("there is no tar header at byte {}", read.start)));
        }
        let kind = header.entry_type();
        let size = header.entry_size().map_err(|_| self.damaged("a header has no size"))?;
        if kind.is_gnu_longname() || kind.is_gnu_longlink() || kind.is_pax_local_extensions() {
            if size > MAX_EXTENSION {
                return Err(self.too_large(&format!("a header of {}", Size(size))));
            }
            self.wanted = Some(self.body(read.end, size)?);
            self.extension = Some(kind);
            return Ok(None);
        }
        let Overrides { path, link, size: long_size } = std::mem::take(&mut self.overrides);
        let range = self.body(read.end, long_size.unwrap_or(size))?;
        self.want_header_after(range.end);
        let path = self.text(&path.unwrap_or_else(|| header.path_bytes().into()))?;
        let link = self.text(&link.or_else(|| header.link_name_bytes().map(Into::into)).unwrap_or_default())?;
        let kind = match kind {
            EntryType::XGlobalHeader => return Ok(None),
            EntryType::GNUSparse => return Err(self.sparse()),
            EntryType::Regular if path.ends_with('/') => EntryKind::Folder,
            EntryType::Regular | EntryType::Continuous => EntryKind::File { range, sha256: None },
            EntryType::Directory => EntryKind::Folder,
            EntryType::Symlink => EntryKind::Symlink(link),
            EntryType::Link => EntryKind::HardLink(self.normalize(&link)?),
            _ => EntryKind::Special,
        };
        let path = self.normalize(&path)?;
        let top = path.split('/').next().unwrap_or_default();
        if path.is_empty() || (self.archive.in_image && top != IMAGE_FOLDER && !top.starts_with(WHITEOUT)) {
            return Ok(None);
        }
        self.kept += 1;
        if self.kept > limits::ARTIFACT_ENTRIES {
            return Err(self.too_large(&format!("more than {} entries", limits::ARTIFACT_ENTRIES)));
        }
        Ok(Some(Entry { path, kind }))
    }

    fn want_header_after(&mut self, end: u64) {
        let start = end.next_multiple_of(RECORD);
        self.wanted = Some(start..start + RECORD);
    }

    /// The range of an entry's body. Checking it here bounds what a layer can expand to, before any of that is done.
    fn body(&self, start: u64, size: u64) -> Result<Range<u64>> {
        let end = start.saturating_add(size);
        let stored = self.archive.blob.size.min(u64::MAX >> 8);
        let most = limits::EXPANSION_ALLOWANCE + limits::EXPANSION_RATIO * stored;
        match self.archive.compression {
            None if end > stored => Err(self.damaged("an entry goes on past its end")),
            Some(_) if end > most => {
                let message = format!("{} has {}, and expands to more than {}", self.url, Size(stored), Size(most));
                let hint = "no real model compresses so well; if you trust it, pack it again without compression";
                Err(Error::new(ErrorCode::TooLarge, message, hint))
            }
            _ => Ok(start..end),
        }
    }

    fn read_extension(&mut self, kind: EntryType, bytes: &[u8]) -> Result<()> {
        let up_to_nul = || bytes.split(|&byte| byte == 0).next().map(Vec::from);
        if kind.is_gnu_longname() {
            self.overrides.path = up_to_nul();
        } else if kind.is_gnu_longlink() {
            self.overrides.link = up_to_nul();
        } else {
            // A record with a newline in its value, such as an extended attribute's, yields nothing.
            for attribute in pax_records(bytes).filter_map(|record| PaxExtensions::new(record).next()?.ok()) {
                match attribute.key_bytes() {
                    b"path" => self.overrides.path = Some(attribute.value_bytes().into()),
                    b"linkpath" => self.overrides.link = Some(attribute.value_bytes().into()),
                    b"size" => {
                        let size = attribute.value().ok().and_then(|text| text.parse().ok());
                        self.overrides.size = Some(size.ok_or_else(|| self.damaged("a header has no size"))?);
                    }
                    key if key.starts_with(b"GNU.sparse.") => return Err(self.sparse()),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn text(&self, name: &[u8]) -> Result<String> {
        if name.len() > MAX_PATH {
            return Err(self.too_large(&format!("a name of {} bytes", name.len())));
        }
        Ok(String::from_utf8_lossy(name).into())
    }

    /// The root's path is empty. Some builders of images write absolute names, which start at the image's own root.
    fn normalize(&self, name: &str) -> Result<String> {
        if name.split('/').all(|part| matches!(part, "" | ".")) {
            return Ok(String::new());
        }
        let relative = if self.archive.in_image { name.trim_start_matches('/') } else { name };
        normalize_relative_path(relative).ok_or_else(|| outside_its_folder(&self.url, name))
    }

    pub(crate) fn damaged(&self, why: &str) -> Error {
        let message = format!("{} is damaged: {}", self.url, shown(why));
        Error::new(ErrorCode::Corrupt, message, "try again, in case that happened on the way; otherwise push it again")
    }

    fn too_large(&self, what: &str) -> Error {
        Error::new(ErrorCode::TooLarge, format!("{} has {what}", self.url), "pack the model's own files alone")
    }

    fn sparse(&self) -> Error {
        Error::new(
            ErrorCode::Unsupported,
            format!("{} holds a sparse file", self.url),
            "pack it again without --sparse",
        )
    }
}

/// Splits PAX attributes by the length that each starts with. The library splits them into lines, and stops at the
/// first empty one, which a value may hold.
fn pax_records(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let digits = bytes.split(|&byte| byte == b' ').next()?;
        let len = std::str::from_utf8(digits).ok()?.parse().ok().filter(|&len| len > 0)?;
        bytes.split_off(..len)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::layers::Blob;
    use super::*;

    fn entries(bytes: &[u8]) -> Result<Vec<Entry>> {
        let blob = Blob { sha256: String::new(), size: bytes.len() as u64 };
        let mut parser = TarParser::new(&Archive { blob, compression: None, in_image: false }, "layer");
        let mut entries = Vec::new();
        while let Some(Range { start, end }) = parser.wanted() {
            entries.extend(parser.feed(&bytes[bytes.len().min(start as usize)..bytes.len().min(end as usize)])?);
        }
        Ok(entries)
    }

    proptest! {
        #[test]
        fn any_header_gives_an_error_or_a_file_inside_the_archive(
            changes in prop::collection::vec((0..512usize, prop::sample::select(b"0179/.\\xLKS\0\x80\xff".to_vec())), 0..6),
        ) {
            let mut header = Header::new_gnu();
            header.set_path("a/b").unwrap();
            header.set_size(700);
            for (at, byte) in changes {
                // Favour the name, the size and the type.
                header.as_mut_bytes()[[at % 4, 124 + at % 12, 156, at][at / 128]] = byte;
            }
            header.set_cksum();
            let bytes = [&header.as_bytes()[..], &[b'7'; 1024]].concat();
            for Entry { path, kind } in entries(&bytes).unwrap_or_default() {
                prop_assert!(!path.starts_with('/') && path.split('/').all(|part| part != ".."));
                if let EntryKind::File { range, .. } = kind {
                    prop_assert!(range.end <= bytes.len() as u64);
                }
            }
        }
    }
}
