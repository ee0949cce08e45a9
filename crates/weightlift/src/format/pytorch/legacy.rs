//! The layout before torch 1.6: five pickles, then the storages, each preceded by a count of its elements.
//!
//! The pickles hold a magic number, a version, a description of the machine, the saved value and the storages' keys.

use std::collections::HashMap;

use super::pickle::{self, Item, Pickle};
use super::{Archive, StorageLocation};
use crate::base::error::ErrorCode;
use crate::format::reader::ByteReader;
use crate::format::{Parsed, View, corrupt, fail, truncated, unsupported};

const MAGIC: &[u8] = b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// Reads the five pickles, and works out where each storage lies.
pub(super) fn read(view: &View) -> Parsed<Archive<'_>> {
    let mut reader = ByteReader::at_start(view, 0);
    if !matches!(read_plain(&mut reader)?.root, Item::Long(MAGIC)) {
        let hint = "give a file that `torch.save` wrote";
        return Err(fail(ErrorCode::NotACheckpoint, "is a pickle, but not one from torch.save", hint));
    }
    if !matches!(read_plain(&mut reader)?.root, Item::Int(1001)) {
        return Err(unsupported("is in an unknown version of torch's older layout"));
    }
    // The third pickle describes the machine that saved the file, but storages are little-endian whatever it says.
    read_plain(&mut reader)?;
    let pickle = pickle::read(&mut reader)?;
    let keys = read_plain(&mut reader)?;
    let invalid = || corrupt("its list of storages disagrees with its tensors");
    let Item::List(list) = keys.root else { return Err(invalid()) };

    // The main pickle gives each storage's size, which saves reading the count in front of every storage.
    let mut described: HashMap<_, _> = pickle.storages.iter().rev().map(|storage| (storage.key, storage)).collect();
    let mut storages = HashMap::new();
    let mut counts = Vec::new();
    let mut end = reader.position();
    for key in &keys.containers[list] {
        let Item::Text(key) = *key else { return Err(invalid()) };
        let storage = described.remove(key).ok_or_else(invalid)?;
        counts.push((end, storage.elements));
        let start = end.saturating_add(8);
        end = start.saturating_add(storage.nbytes);
        storages.insert(key, StorageLocation { range: start..end, crc32: None });
    }
    if end > view.size() {
        return Err(truncated(view.size(), end));
    }
    // If the storages end where the file does, their sizes are trusted. Otherwise they are checked against the counts.
    if end < view.size() {
        view.require(counts.iter().map(|&(at, _)| at..at + 8))?;
        for (at, elements) in counts {
            if view.get(at, 8)? != elements.to_le_bytes() {
                return Err(corrupt(format_args!(
                    "the storage at byte {at} does not have the size that its pickle gives"
                )));
            }
        }
    }
    Ok(Archive { pickle, storages, big_endian: false })
}

/// Reads one of the pickles around the main one, which hold only plain data.
fn read_plain<'a>(reader: &mut ByteReader<'a>) -> Parsed<Pickle<'a>> {
    let pickle = pickle::read(reader)?;
    pickle.refuse_unknown().map(|()| pickle)
}
