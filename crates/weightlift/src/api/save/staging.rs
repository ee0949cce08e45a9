//! Tensors whose bytes only the caller can produce, such as those on a GPU. No part of the stable interface.
//!
//! The caller makes them piece by piece on its own thread, so that no worker runs its code or touches its device.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use super::joined::Joined;
use super::tensor::{TensorData, checked_size};
use crate::base::error::{Error, Result};
use crate::base::memory::Block;
use crate::base::segments::Segments;
use crate::format::dtype::Dtype;
use crate::publish::Content;

/// The most bytes that the caller is asked for at once.
const PIECE_BYTES: u64 = 8 << 20;

/// Makes staged tensors, and receives the requests for their bytes.
pub struct Staging {
    sender: mpsc::UnboundedSender<PieceRequest>,
    requests: mpsc::UnboundedReceiver<PieceRequest>,
}

/// A request for some of a tensor's bytes, row-major and little-endian. Dropping it fails the save.
pub struct PieceRequest {
    /// What the tensor was made with.
    pub key: usize,
    /// The bytes, which are whole elements.
    pub range: Range<u64>,
    reply: oneshot::Sender<Result<Block>>,
}

impl PieceRequest {
    /// Hands a copy of the bytes to the save.
    pub fn answer(self, bytes: &[u8]) {
        let copy = Block::alone(bytes.len()).map(|mut block| {
            block.as_mut().copy_from_slice(bytes);
            block
        });
        // Without a receiver, the save has failed and will say why.
        let _ = self.reply.send(copy);
    }
}

impl Default for Staging {
    fn default() -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        Self { sender, requests }
    }
}

impl Staging {
    /// A tensor whose bytes are asked for under `key`.
    pub fn tensor(&self, name: String, dtype: Dtype, shape: &[u64], key: usize) -> Result<TensorData> {
        let size = checked_size(&name, dtype, shape)?;
        let piece = |start: u64| -> Arc<dyn Content> {
            let range = start..size.min(start + PIECE_BYTES);
            Arc::new(StagedPiece { key, range, element: dtype.element_size(), requests: self.sender.clone() })
        };
        let pieces = Joined::new((0..size).step_by(PIECE_BYTES as usize).map(piece));
        TensorData::from_content(name, dtype, shape, Arc::new(pieces))
    }

    /// Waits for the next request. It is cancel-safe.
    pub async fn next(&mut self) -> PieceRequest {
        self.requests.recv().await.expect("it holds a sender itself")
    }
}

/// A range of a staged tensor.
struct StagedPiece {
    key: usize,
    range: Range<u64>,
    element: u64,
    requests: mpsc::UnboundedSender<PieceRequest>,
}

#[async_trait]
impl Content for StagedPiece {
    fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    async fn read(&self, range: Range<u64>) -> Result<Segments> {
        let skip = range.start % self.element;
        let whole = self.range.start + range.start - skip..self.range.start + range.end.next_multiple_of(self.element);
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.send(PieceRequest { key: self.key, range: whole.clone(), reply });
        let bytes = Bytes::from_owner(answer.await.map_err(|_| Error::cancelled())??);
        if bytes.len() as u64 != whole.end - whole.start {
            return Err(Error::bug("a staged piece of a tensor has the wrong length"));
        }
        Ok(bytes.slice(skip as usize..(skip + range.end - range.start) as usize).into())
    }
}
