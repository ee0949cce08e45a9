//! Supplies the tensors of one converted file from a stream of the source, which verifies and converts them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::Mutex;

use crate::api::checkpoint::Checkpoint;
use crate::base::error::{Error, Result};
use crate::base::segments::Segments;
use crate::load::pipeline::Stream;
use crate::publish::Content;
use crate::request::options::LoadOptions;

/// Hands out the pieces of a file, each a tensor or some of its rows, by their position in that file.
///
/// It reads the source once if the positions ascend. Going back starts the stream again.
pub(super) struct Feed {
    checkpoint: Arc<Checkpoint>,
    /// Its `slices` are the pieces.
    options: LoadOptions,
    /// The position of each piece, in the order in which the stream hands them out.
    arrivals: Vec<usize>,
    /// It changes with the source's files, and with the code that converts them.
    version: Option<String>,
    pass: Mutex<Option<Pass>>,
}

/// One run through the stream.
struct Pass {
    stream: Stream,
    /// The positions of the pieces that are still to arrive.
    coming: VecDeque<usize>,
    /// The pieces that have arrived, from the one that is being read onwards.
    held: BTreeMap<usize, Bytes>,
    /// The position that was last asked for.
    position: usize,
}

impl Feed {
    /// `options.slices` names the pieces, in the order of the file.
    pub(super) fn new(checkpoint: Arc<Checkpoint>, options: LoadOptions) -> Result<Arc<Self>> {
        let arrivals = checkpoint.slice_order(&options)?;
        let version = checkpoint.source_files().fingerprint().map(|source| source + env!("CARGO_PKG_VERSION"));
        Ok(Arc::new(Self { checkpoint, options, arrivals, version, pass: Mutex::default() }))
    }

    /// The content of the piece at `position`, which has `size` bytes.
    pub(super) fn piece(self: &Arc<Self>, position: usize, size: u64) -> Arc<dyn Content> {
        Arc::new(ConvertedPiece { feed: Arc::clone(self), position, size })
    }

    async fn read(&self, position: usize, range: Range<usize>) -> Result<Bytes> {
        let mut current = self.pass.lock().await;
        // It is put back only after a success, so a read that fails or is dropped stops the stream.
        let mut pass = match current.take().filter(|pass| pass.position <= position) {
            Some(pass) => pass,
            None => Pass {
                stream: self.checkpoint.stream_async(&self.options).await?,
                coming: self.arrivals.iter().copied().collect(),
                held: BTreeMap::new(),
                position,
            },
        };
        let piece = pass.advance_to(position).await?;
        let is_finished = position + 1 == self.arrivals.len() && range.end == piece.len();
        *current = (!is_finished).then_some(pass);
        Ok(piece.slice(range))
    }
}

impl Pass {
    async fn advance_to(&mut self, position: usize) -> Result<Bytes> {
        self.position = position;
        self.held = self.held.split_off(&position);
        loop {
            if let Some(piece) = self.held.get(&position) {
                return Ok(piece.clone());
            }
            let (Some(arrived), Some(tensor)) = (self.coming.pop_front(), self.stream.next_async().await.transpose()?)
            else {
                return Err(Error::bug("the source's stream ended before its last tensor"));
            };
            if arrived >= position {
                self.held.insert(arrived, Bytes::from_owner(tensor.block));
            }
            // A file that does not match its hash may be reported only at the end of the stream.
            if self.coming.is_empty() {
                self.stream.next_async().await.transpose()?;
            }
        }
    }
}

struct ConvertedPiece {
    feed: Arc<Feed>,
    position: usize,
    size: u64,
}

#[async_trait]
impl Content for ConvertedPiece {
    fn size(&self) -> u64 {
        self.size
    }

    fn version(&self) -> Option<String> {
        self.feed.version.clone()
    }

    fn is_sequential(&self) -> bool {
        true
    }

    async fn read(&self, range: Range<u64>) -> Result<Segments> {
        Ok(self.feed.read(self.position, range.start as usize..range.end as usize).await?.into())
    }
}
