//! Reads a file in parts, several at once and within the job's memory, and hashes them in order.

use std::ops::Range;
use std::sync::Arc;

use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::sync::watch;

use super::content::Content;
use super::hash_pairs::FileHasher;
use super::job::Job;
use crate::base::digest::hex;
use crate::base::error::{Error, Result};
use crate::base::runtime::spawn;
use crate::base::segments::Segments;
use crate::base::sequencer::{Sequencer, Turn};
use crate::fetch::verify::blocks::{BlockHasher, FileChecksums};
use crate::store::write::MIN_PART_BYTES;

/// How far the parts that are consumed may be ahead of the SHA-256.
///
/// With no lead, the processor would idle while the last parts are on their way. With a long one, uploads would take it
/// from the hash, which cannot be spread over cores and would be left to finish alone.
const MAX_LEAD_BYTES: u64 = 256 << 20;

/// A file's checksums, which may still be being computed.
pub(super) type PendingChecksums = Shared<BoxFuture<'static, Result<Arc<FileChecksums>>>>;

/// One part of a file, in memory.
pub(crate) struct FilePart {
    pub(crate) offset: u64,
    pub(crate) bytes: Segments,
    pub(crate) crc32: u32,
}

/// Reads all of `content`, gives each part to `consume`, and returns the checksums and the results.
///
/// It returns once every part has been consumed, when the hash may still be running. A part counts against the job's
/// memory until it has been both hashed and consumed.
pub(super) async fn consume_parts<T, F>(
    job: &Job,
    content: &Arc<dyn Content>,
    part_size: u64,
    consume: impl Fn(FilePart) -> F + Send + Sync + 'static,
) -> Result<(PendingChecksums, Vec<T>)>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let size = content.size();
    let offsets: Vec<_> = (0..size).step_by(part_size as usize).collect();
    let blocks = BlockHasher::with_cuts(content.layout(), offsets.clone());
    let reader = Arc::new(PartReader { blocks, hashed: watch::Sender::new(0), consume });
    let mut sha256 = Sequencer::new(FileHasher::new(&job.hash_pairs, size));
    let mut parts = Vec::new();
    for offset in offsets {
        let range = offset..size.min(offset + part_size);
        let turn = sha256.reserve();
        let (content, reader) = (Arc::clone(content), Arc::clone(&reader));
        let kib = (range.end - offset).div_ceil(1024).min(job.memory_kib.into()) as u32;
        let memory = Arc::clone(&job.memory);
        parts.push(async move {
            let memory = memory.acquire_many_owned(kib).await;
            let early = if content.is_sequential() { Some(read(&*content, range.clone()).await?) } else { None };
            let part = spawn(async move {
                let memory = Arc::new(memory);
                let bytes = if let Some(bytes) = early { bytes } else { read(&*content, range).await? };
                let hashing = spawn(reader.hash(turn, bytes.clone(), Arc::clone(&memory)));
                Ok::<_, Error>((offset, reader.consume(offset, bytes).await?, hashing))
            });
            Ok(async move { part.await? })
        });
    }
    // Parts start one after another, each when there is memory for it, and then run at once.
    let running = stream::iter(parts).then(std::convert::identity).try_buffer_unordered(usize::MAX).boxed();
    let mut results: Vec<_> = running.try_collect().await?;
    results.sort_unstable_by_key(|(offset, ..)| *offset);
    let (results, hashing): (_, Vec<_>) = results.into_iter().map(|(_, result, hashing)| (result, hashing)).unzip();
    let checksums = async move {
        let _hashing = hashing;
        Ok(Arc::new(reader.blocks.finish(hex(sha256.finish().await?.finish()))?))
    };
    Ok((checksums.boxed().shared(), results))
}

async fn read(content: &dyn Content, range: Range<u64>) -> Result<Segments> {
    let bytes = content.read(range.clone()).await?;
    if bytes.len() as u64 != range.end - range.start {
        return Err(Error::bug(format!("{} bytes were made for the range {range:?}", bytes.len())));
    }
    Ok(bytes)
}

/// What the parts of one file share.
struct PartReader<C> {
    blocks: BlockHasher,
    /// How many bytes the SHA-256 has had.
    hashed: watch::Sender<u64>,
    consume: C,
}

impl<C> PartReader<C> {
    /// It keeps `memory` until the bytes have been hashed. An error comes out when the hash is finished.
    fn hash<M>(&self, turn: Turn<FileHasher>, bytes: Segments, memory: M) -> impl Future<Output = ()> + use<C, M> {
        let hashed = self.hashed.clone();
        let step = move |sha256: &mut FileHasher, bytes: Segments| {
            sha256.update(&bytes);
            hashed.send_modify(|hashed| *hashed += bytes.len() as u64);
            Ok(())
        };
        turn.run(Ok(bytes), step).map(move |_| drop(memory))
    }

    async fn consume<T, F: Future<Output = Result<T>>>(&self, offset: u64, bytes: Segments) -> Result<T>
    where
        C: Fn(FilePart) -> F,
    {
        drop(self.hashed.subscribe().wait_for(|hashed| offset < hashed + MAX_LEAD_BYTES).await);
        bytes.with_offsets(offset).for_each(|(offset, buffer)| self.blocks.update(offset, buffer));
        let crc32 = self.blocks.checksum(offset..offset + bytes.len() as u64);
        let crc32 = crc32.ok_or_else(|| Error::bug("a part has no checksum"))?;
        (self.consume)(FilePart { offset, bytes, crc32 }).await
    }
}

/// Reads all of `content` for its checksums alone.
pub(crate) async fn checksums(job: &Job, content: &Arc<dyn Content>) -> Result<Arc<FileChecksums>> {
    let (checksums, _) = consume_parts(job, content, MIN_PART_BYTES, |_| async { Ok(()) }).await?;
    checksums.await
}
