//! Reads the tar layers of an artifact in a registry.
//!
//! A plain tar is listed from its headers alone, and its files are then read by ranges. Its digest covers the whole
//! archive, so it is checked, and gives each file's own hash, only for a caller that wants whole files. A compressed
//! tar can be read only from its start, so it is checked and unpacked when the artifact is opened.

mod decompress;
mod frame;
mod scan;
mod stream;
mod tally;
mod unpacked;

use std::collections::HashSet;
use std::sync::Arc;

pub(crate) use frame::{Frame, frames};
use futures_util::{StreamExt, TryStreamExt};
use tally::Tally;
use unpacked::LayerFolder;

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::runtime::blocking;
use crate::fetch::transfer::Transfer;
use crate::format::has_weights_suffix;
use crate::store::Object;
use crate::store::oci::archive::{Entry, EntryKind, TarParser};
use crate::store::oci::{Archive, Contents, Member, Registry, by_archive};

/// How many layers are read through at once. Each takes a core, and the memory of its reads ahead.
const STREAMS: usize = 4;
/// How many layers have their headers read at once.
const LISTINGS: usize = 32;
/// The bytes that are first read for a header, and the most where small files follow one another.
const HEADER_READS: std::ops::Range<u64> = 16 << 10..4 << 20;
/// A larger layer is not read through just to check a config or a tokenizer in it.
const MAX_CHECK_FOR_SMALL_FILES: u64 = 64 << 20;

/// Finds what the registry's archives hold, so that it can be listed.
pub(crate) async fn open(transfer: &Transfer, registry: &Registry) -> Result<()> {
    let read_all = |archives: HashSet<Archive>| async move {
        let tally = &Tally::new(transfer.store.url(""), &archives);
        let (plain, compressed): (Vec<_>, Vec<_>) = archives.into_iter().partition(|it| it.compression.is_none());
        let read = |archives: Vec<Archive>, at_once| {
            let reads: Vec<_> =
                archives.into_iter().map(|archive| contents(transfer, registry, archive, tally)).collect();
            futures_util::stream::iter(reads).buffer_unordered(at_once).try_collect::<Vec<_>>()
        };
        let (plain, compressed) = tokio::try_join!(read(plain, LISTINGS), read(compressed, STREAMS))?;
        Ok(plain.into_iter().chain(compressed).collect())
    };
    registry.read_archives(read_all).await
}

async fn contents(
    transfer: &Transfer,
    registry: &Registry,
    archive: Archive,
    tally: &Tally,
) -> Result<(Archive, Contents)> {
    let blob = registry.blob_object(&archive.blob);
    let contents = if archive.compression.is_some() {
        read_through(transfer, &archive, &blob, stream::pieces(transfer, &blob, &[])).await?
    } else {
        Contents { entries: read_headers(&transfer.uncached(), &archive, &blob).await?, ..Contents::default() }
    };
    tally.add(&contents.entries)?;
    Ok((archive, contents))
}

async fn read_headers(transfer: &Arc<Transfer>, archive: &Archive, blob: &Arc<Object>) -> Result<Vec<Entry>> {
    let mut parser = TarParser::new(archive, &transfer.store.url(&blob.path));
    let mut entries = Vec::new();
    let (mut held, mut bytes) = (0..0, Vec::new());
    while let Some(wanted) = parser.wanted() {
        let wanted = wanted.start.min(blob.size)..wanted.end.min(blob.size);
        if wanted.end > held.end {
            let last_len = held.end - held.start;
            let len = if wanted.start < held.end + last_len { 2 * last_len } else { 0 };
            let end = wanted.start + len.clamp(HEADER_READS.start, HEADER_READS.end);
            held = wanted.start..end.clamp(wanted.end, blob.size);
            bytes = transfer.bytes(blob, held.clone()).await?;
        }
        entries.extend(parser.feed(&bytes[(wanted.start - held.start) as usize..(wanted.end - held.start) as usize])?);
    }
    Ok(entries)
}

/// Checks a layer against its digest, hashes its files, and unpacks them if it is compressed. With a cache, that is
/// done once for all the processes that use it.
async fn read_through(
    transfer: &Transfer,
    archive: &Archive,
    blob: &Object,
    pieces: Vec<stream::Piece>,
) -> Result<Contents> {
    let mut folder = LayerFolder::open(transfer, archive).await?;
    if let Some(contents) = folder.find_or_claim(transfer.timeout()).await? {
        return Ok(contents);
    }
    let (archive, url) = (archive.clone(), transfer.store.url(&blob.path));
    tracing::info!("reading all of {url}");
    stream::consume(pieces, move |layer| {
        let entries = scan::scan(layer, &archive, &url, &mut folder)?;
        folder.finish(entries)
    })
    .await
}

/// The SHA-256 of each of `objects` that is in a plain tar layer, by path, from bytes that matched the layer's digest.
pub(crate) async fn hashes(transfer: &Arc<Transfer>, objects: &[Arc<Object>]) -> Result<Vec<(String, String)>> {
    let Some(registry) = transfer.store.registry() else { return Ok(Vec::new()) };
    let checks: Vec<_> =
        by_archive(objects).into_iter().map(|(archive, files)| check(transfer, registry, archive, files)).collect();
    futures_util::stream::iter(checks).buffer_unordered(STREAMS).try_concat().await
}

async fn check(
    transfer: &Arc<Transfer>,
    registry: &Registry,
    archive: Archive,
    files: Vec<(Member, Arc<Object>)>,
) -> Result<Vec<(String, String)>> {
    let blob = registry.blob_object(&archive.blob);
    let is_small = |object: &Object| object.size <= MAX_CHECK_FOR_SMALL_FILES && !has_weights_suffix(&object.path);
    let entries = match registry.checked_entries(&archive) {
        Some(entries) => entries,
        None if blob.size > MAX_CHECK_FOR_SMALL_FILES && files.iter().all(|(_, object)| is_small(object)) => {
            let folder = LayerFolder::open(transfer, &archive).await?;
            let Some(contents) = blocking(move || Ok(folder.find())).await? else { return Ok(Vec::new()) };
            contents.entries.into()
        }
        None => {
            // The files go through the cache, so that they are not fetched again when they are loaded.
            let cached: Vec<_> = files.iter().map(|(member, object)| (member.offset, transfer, object)).collect();
            let outcome = read_through(transfer, &archive, &blob, stream::pieces(transfer, &blob, &cached)).await;
            if outcome.as_ref().is_err_and(|error| error.code() == ErrorCode::Corrupt) {
                for (_, object) in &files {
                    transfer.discard_cached(object).await;
                }
            }
            outcome?.entries.into()
        }
    };
    registry.set_checked_entries(&archive, Arc::clone(&entries));
    let hash = |(member, object): &(Member, Arc<Object>)| {
        let place = member.offset..member.offset + object.size;
        let found = entries.iter().find_map(|entry| match &entry.kind {
            EntryKind::File { range, sha256 } if *range == place && entry.path == member.path => sha256.clone(),
            _ => None,
        });
        Ok((object.path.clone(), found.ok_or_else(|| damaged_header(transfer, object))?))
    };
    files.iter().map(hash).collect()
}

fn damaged_header(transfer: &Transfer, object: &Object) -> Error {
    let message = format!("the tar header of {} was damaged on the way", transfer.store.url(&object.path));
    Error::new(ErrorCode::Corrupt, message, "load it again, and check any proxy between here and the registry")
}
