//! The blocks that a load will need and has not yet asked for.
//!
//! Loads read in order, so machines that start together want the same blocks at the same time. Left at that, whichever
//! is a moment ahead would claim them all. So a load that has to wait fetches blocks from further on instead.

use std::collections::{BTreeMap, HashMap};

use super::SharedBlock;
use super::block::BlockKey;

/// A load picks at random among this many of its next blocks, so that machines seldom pick the same one.
const HORIZON: usize = 256;

#[derive(Default)]
pub(super) struct UpcomingBlocks {
    /// By position.
    blocks: BTreeMap<u64, SharedBlock>,
    positions: HashMap<BlockKey, u64>,
    next_position: u64,
}

impl UpcomingBlocks {
    pub(super) fn push(&mut self, block: SharedBlock) {
        self.positions.entry(block.key()).or_insert_with(|| {
            self.next_position += 1;
            self.blocks.insert(self.next_position, block);
            self.next_position
        });
    }

    pub(super) fn remove(&mut self, block: &SharedBlock) {
        if let Some(position) = self.positions.remove(&block.key()) {
            self.blocks.remove(&position);
        }
    }

    pub(super) fn clear(&mut self) {
        *self = Self::default();
    }

    /// Takes out one of the next blocks.
    pub(super) fn pick(&mut self) -> Option<SharedBlock> {
        let skipped = fastrand::usize(..self.blocks.len().clamp(1, HORIZON));
        let block = self.blocks.values().nth(skipped)?.clone();
        self.remove(&block);
        Some(block)
    }
}
