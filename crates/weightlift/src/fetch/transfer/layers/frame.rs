//! Lets a load check a tar layer as it reads the one large file in it, so that nothing is fetched twice.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::base::error::{Error, Result};
use crate::fetch::transfer::Transfer;
use crate::store::Object;
use crate::store::oci::by_archive;

/// The most bytes of a layer that are held beside its file. It is enough for a config and a tokenizer.
const MAX_FRAME_BYTES: u64 = 32 << 20;
const FRAMES_AT_ONCE: usize = 32;

/// The rest of a tar layer, around one of its files.
pub(crate) struct Frame {
    pub(crate) before: Vec<u8>,
    pub(crate) after: Vec<u8>,
    /// The hash of the frame with the file inside it.
    pub(crate) sha256: String,
}

/// Reads the frame of each of `objects` that is nearly all of its layer, and returns those by path.
///
/// A cached file gets none. It needs a hash of its own, which holds without the registry.
pub(crate) async fn frames(transfer: &Transfer, objects: &[Arc<Object>]) -> Result<Vec<(String, Frame)>> {
    let Some(registry) = transfer.store.registry() else { return Ok(Vec::new()) };
    let uncached = &transfer.uncached();
    let reads = by_archive(objects).into_iter().filter_map(|(archive, files)| {
        let [(member, object)] = <[_; 1]>::try_from(files).ok()?;
        let blob = registry.blob_object(&archive.blob);
        (blob.size - object.size <= MAX_FRAME_BYTES && !transfer.caches(&object)).then_some(async move {
            let (before, after) = (0..member.offset, member.offset + object.size..blob.size);
            let (before, after) = tokio::try_join!(uncached.bytes(&blob, before), uncached.bytes(&blob, after))?;
            Ok::<_, Error>((object.path.clone(), Frame { before, after, sha256: archive.blob.sha256 }))
        })
    });
    stream::iter(reads.collect::<Vec<_>>()).buffer_unordered(FRAMES_AT_ONCE).try_collect().await
}
