//! The record that a cached file has matched its SHA-256, so that later loads need not hash it again.
//!
//! It has the checksum of each block of the bytes that matched. Every block that is read from the cache, or fetched
//! again, is compared with that.

use std::ops::Range;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::layout::write_atomically;

const FILE_NAME: &str = "verified.json";

#[derive(Serialize, Deserialize)]
pub(crate) struct Proof {
    pub(crate) sha256: String,
    /// The CRC-32 of each block of the bytes that gave that hash.
    pub(crate) blocks: Vec<u32>,
    /// The same for the ranges that the header was read from, which are read apart from the blocks.
    pub(crate) headers: Vec<(Range<u64>, u32)>,
}

impl Proof {
    pub(super) fn exists(folder: &Path) -> bool {
        folder.join(FILE_NAME).exists()
    }

    pub(super) fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(FILE_NAME)).ok()?).ok()
    }

    pub(super) fn write(&self, folder: &Path) -> io::Result<()> {
        write_atomically(&folder.join(FILE_NAME), &serde_json::to_vec(self)?)
    }
}
