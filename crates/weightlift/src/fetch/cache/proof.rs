//! The record that a cached file has matched its SHA-256, so that later loads need not hash it again.
//!
//! It has the checksum of each block of the bytes that matched. Every block that is read from the cache, or fetched
//! again, is compared with that.

use std::ops::Range;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::block::{BLOCK, CacheBlock};
use super::file::CachedFile;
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
    fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(FILE_NAME)).ok()?).ok()
    }

    fn write(&self, folder: &Path) -> io::Result<()> {
        write_atomically(&folder.join(FILE_NAME), &serde_json::to_vec(self)?)
    }
}

impl CachedFile {
    /// The proof as it was when this was first called, which blocks.
    pub(crate) fn proof(&self) -> Option<&Proof> {
        let read = || {
            // A migration copies the proof before it removes the old one, so this order cannot miss both.
            let old = self.legacy().and_then(|legacy| Proof::read(legacy.folder()));
            let proof = Proof::read(self.folder()).or(old)?;
            (proof.blocks.len() as u64 == self.size().div_ceil(BLOCK)).then_some(proof)
        };
        self.proof.get_or_init(read).as_ref()
    }

    /// Without it the next load hashes the file again, so a failure is not reported.
    pub(super) fn store_proof(&self, proof: &Proof) {
        let _ = proof.write(self.folder());
    }

    /// Copies a proof that only version 1 of the layout has.
    pub(super) fn migrate_proof(&self) -> io::Result<()> {
        match self.proof() {
            Some(proof) if !self.folder().join(FILE_NAME).exists() => proof.write(self.folder()),
            _ => Ok(()),
        }
    }
}

impl CacheBlock {
    /// The CRC-32 that the bytes must have, if this is a whole block and its file has a proof. It may block.
    pub(crate) fn proved_checksum(&self) -> Option<u32> {
        self.file.proof().filter(|_| self.is_whole())?.blocks.get((self.range.start / BLOCK) as usize).copied()
    }
}
