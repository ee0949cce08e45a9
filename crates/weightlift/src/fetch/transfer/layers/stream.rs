//! Reads a registry's layer from start to end on a blocking thread, while the ranges ahead are fetched in parallel.

use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use ring::digest::{Context, SHA256};
use tokio::sync::mpsc;

use crate::base::digest::hex;
use crate::base::error::Result;
use crate::base::memory::{Loan, Part};
use crate::base::runtime::blocking;
use crate::fetch::cache::BLOCK;
use crate::fetch::transfer::{self, Transfer};
use crate::store::Object;

/// How many blocks are fetched ahead of the reader.
const READ_AHEAD: usize = 8;

/// Consecutive bytes of a layer: either a range of the layer's blob, or all of one file in it that the cache keeps.
pub(super) struct Piece {
    transfer: Arc<Transfer>,
    object: Arc<Object>,
    range: Range<u64>,
}

/// Divides a layer into pieces, in order.
///
/// `files` are files in the layer, each with its offset there. Those that the cache keeps are read through it, so that
/// a later load finds them. The rest is read from the `blob`, and is not cached.
pub(super) fn pieces(
    transfer: &Transfer,
    blob: &Arc<Object>,
    files: &[(u64, &Arc<Transfer>, &Arc<Object>)],
) -> Vec<Piece> {
    let uncached = transfer.uncached();
    let piece = |transfer, object, range| Piece { transfer: Arc::clone(transfer), object: Arc::clone(object), range };
    let mut files = files.to_vec();
    files.sort_by_key(|(offset, ..)| *offset);
    // Links give one file several names.
    files.dedup_by_key(|(offset, ..)| *offset);
    let mut pieces = Vec::new();
    let mut end = 0;
    for (offset, transfer, file) in files.into_iter().filter(|(_, transfer, file)| transfer.caches(file)) {
        pieces.extend([piece(&uncached, blob, end..offset), piece(transfer, file, 0..file.size)]);
        end = offset + file.size;
    }
    pieces.push(piece(&uncached, blob, end..blob.size));
    pieces
}

/// Runs `read` on a thread of its own, with the bytes of `pieces`. If this future is dropped, `read` sees an
/// early end of the input.
pub(super) async fn consume<T: Send + 'static>(
    pieces: Vec<Piece>,
    read: impl FnOnce(LayerReader) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel(1);
    let fetch = async move {
        for piece in pieces {
            let piece = &piece;
            let starts = futures_util::stream::iter(piece.range.clone().step_by(BLOCK as usize));
            let mut blocks = starts.map(|start| fetch_block(piece, start)).buffered(READ_AHEAD);
            while let Some(block) = blocks.try_next().await? {
                if sender.send(block).await.is_err() {
                    return Ok(());
                }
            }
        }
        Ok(())
    };
    let reader = LayerReader { receiver, block: Vec::new(), consumed: 0, hash: Context::new(&SHA256) };
    // A failed fetch also cuts the reader short, so its error must come first.
    tokio::try_join!(biased; fetch, blocking(move || read(reader))).map(|((), found)| found)
}

async fn fetch_block(Piece { transfer, object, range }: &Piece, start: u64) -> Result<Vec<u8>> {
    let len = BLOCK.min(range.end - start);
    let medium = transfer.medium(object, start..start + len).await;
    let (loan, window) = Loan::new(vec![0; len as usize]);
    transfer::finish(transfer.start(object, vec![Part { offset: start, window }], medium, range.end - start).await)
        .await?;
    loan.reclaim()
}

/// Reads a layer's stored bytes, and hashes them. It blocks.
pub(super) struct LayerReader {
    receiver: mpsc::Receiver<Vec<u8>>,
    block: Vec<u8>,
    consumed: usize,
    hash: Context,
}

impl LayerReader {
    /// Reads to the end, and returns the SHA-256 of all the bytes.
    pub(super) fn finish(mut self) -> String {
        while let Some(block) = self.receiver.blocking_recv() {
            self.hash.update(&block);
        }
        hex(self.hash.finish())
    }
}

impl BufRead for LayerReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.block.len() {
            self.block = self.receiver.blocking_recv().unwrap_or_default();
            self.consumed = 0;
            self.hash.update(&self.block);
        }
        Ok(&self.block[self.consumed..])
    }

    fn consume(&mut self, amount: usize) {
        self.consumed += amount;
    }
}

impl Read for LayerReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}
