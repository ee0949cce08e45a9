//! Reads a file in parts, several at once and within the job's memory, and hashes them in order.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use ring::digest::{Context, SHA256};

use super::content::{Content, OutputFile};
use super::job::Job;
use crate::base::digest::hex;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::runtime::spawn;
use crate::base::sequencer::Sequencer;
use crate::base::text::shown;
use crate::fetch::verify::blocks::{BlockHasher, FileChecksums};
use crate::store::write::MIN_PART_BYTES;

/// Small enough to still be in the CPU's cache for the second hash.
const HASH_STEP_BYTES: usize = 256 << 10;

/// Reads all of `content`, gives each part to `consume` with its offset, and returns the checksums and the results.
///
/// A part is hashed before it is consumed. The hash is the slowest step and cannot be spread over cores, so uploads that
/// ran ahead would only take the processor from it. A part counts against the job's memory until it has been consumed.
pub(crate) async fn read_in_parts<T, F>(
    job: &Job,
    content: &Arc<dyn Content>,
    part_size: u64,
    consume: impl Fn(u64, Bytes) -> F + Send + Sync + 'static,
) -> Result<(Arc<FileChecksums>, Vec<T>)>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let size = content.size();
    let blocks = Arc::new(BlockHasher::new(content.layout()));
    let consume = Arc::new(consume);
    let mut sha256 = Sequencer::new(Context::new(&SHA256));
    let mut parts = Vec::new();
    for offset in (0..size).step_by(part_size as usize) {
        let range = offset..size.min(offset + part_size);
        let turn = sha256.reserve();
        let (content, blocks, consume) = (Arc::clone(content), Arc::clone(&blocks), Arc::clone(&consume));
        let kib = (range.end - offset).div_ceil(1024).min(job.memory_kib.into()) as u32;
        let memory = Arc::clone(&job.memory);
        parts.push(async move {
            let memory = memory.acquire_many_owned(kib).await;
            let early = if content.is_sequential() { Some(read(&*content, range.clone()).await?) } else { None };
            let part = spawn(async move {
                let _memory = memory;
                let bytes = if let Some(bytes) = early { Ok(bytes) } else { read(&*content, range).await };
                turn.run(bytes.clone(), move |sha256, bytes| hash(sha256, &blocks, offset, &bytes)).await?;
                Ok::<_, Error>((offset, consume(offset, bytes?).await?))
            });
            Ok(async move { part.await? })
        });
    }
    // Parts start one after another, each when there is memory for it, and then run at once.
    let running = stream::iter(parts).then(std::convert::identity).try_buffer_unordered(usize::MAX).boxed();
    let mut results: Vec<_> = running.try_collect().await?;
    results.sort_unstable_by_key(|(offset, _)| *offset);
    let sha256 = hex(sha256.finish().await?.finish());
    Ok((Arc::new(blocks.finish(sha256)?), results.into_iter().map(|(_, result)| result).collect()))
}

async fn read(content: &dyn Content, range: Range<u64>) -> Result<Bytes> {
    let bytes = content.read(range.clone()).await?;
    if bytes.len() as u64 != range.end - range.start {
        return Err(Error::bug(format!("{} bytes were made for the range {range:?}", bytes.len())));
    }
    Ok(bytes)
}

fn hash(sha256: &mut Context, blocks: &BlockHasher, offset: u64, bytes: &[u8]) -> Result<()> {
    for (offset, step) in (offset..).step_by(HASH_STEP_BYTES).zip(bytes.chunks(HASH_STEP_BYTES)) {
        sha256.update(step);
        blocks.update(offset, step);
    }
    Ok(())
}

/// Reads all of `content` for its checksums alone.
pub(crate) async fn checksums(job: &Job, content: &Arc<dyn Content>) -> Result<Arc<FileChecksums>> {
    Ok(read_in_parts(job, content, MIN_PART_BYTES, |_, _| async { Ok(()) }).await?.0)
}

/// Fails unless `sha256`, the hash of the bytes that were read, is what the file must have.
pub(crate) async fn verify(file: &OutputFile, sha256: &str) -> Result<()> {
    file.content.verify(sha256).await?;
    if file.sha256.as_ref().is_some_and(|expected| expected != sha256) {
        let message = format!("{} does not match its hash", shown(&file.name));
        return Err(Error::new(ErrorCode::Corrupt, message, "check that nothing changes it meanwhile, and try again"));
    }
    Ok(())
}
