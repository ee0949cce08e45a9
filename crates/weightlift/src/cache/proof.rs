//! The record that a cached file has matched its SHA-256, with which a block that is fetched again is checked alone.

use std::fs;
use std::io::Write;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::folder::{Shelf, private_file, unique};
use super::{BLOCK, Block};

pub(super) const PROOF: &str = "verified.json";

#[derive(Serialize, Deserialize)]
pub(crate) struct Proof {
    pub(crate) sha256: String,
    /// The CRC-32 of each block of the bytes that gave that hash.
    pub(crate) blocks: Vec<u32>,
    /// The same for the ranges that the header was read from, which are cached apart.
    pub(crate) headers: Vec<(Range<u64>, u32)>,
}

impl Shelf {
    /// It blocks the first time.
    pub(crate) fn proof(&self) -> Option<&Proof> {
        self.proof.get_or_init(|| serde_json::from_slice(&fs::read(self.path.join(PROOF)).ok()?).ok()).as_ref()
    }

    /// Without it the next load hashes the file again, so a failure is not reported.
    pub(crate) fn store_proof(&self, proof: &Proof) {
        let temporary = self.path.join(format!("{:016x}.tmp", unique()));
        let write = || {
            private_file().create_new(true).open(&temporary)?.write_all(&serde_json::to_vec(proof)?)?;
            fs::rename(&temporary, self.path.join(PROOF))
        };
        let _ = write().or_else(|_| fs::remove_file(&temporary));
    }
}

impl Block {
    /// The CRC-32 that its bytes must have, if its file has a proof. It may block.
    pub(crate) fn proved_crc(&self) -> Option<u32> {
        let Range { start, end } = self.range;
        let is_of_whole_file = start.is_multiple_of(BLOCK) && end == self.shelf.size.min(start + BLOCK);
        self.shelf.proof().filter(|_| is_of_whole_file)?.blocks.get((start / BLOCK) as usize).copied()
    }
}
