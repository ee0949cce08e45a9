//! Copies one file: its chunks are read ahead concurrently, and are hashed and written in order.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::mpsc;

use super::digest::FileDigest;
use super::partial::{CHUNK, PartialFile};
use crate::base::error::{Error, Result};
use crate::base::memory::{Arena, Loan, Part, Request};
use crate::base::runtime::blocking;
use crate::fetch::transfer::{self, Transfer};
use crate::store::Object;

/// The local file that a copy is written to.
pub(super) struct Destination<'a> {
    pub(super) path: PathBuf,
    /// Whether to keep the intact start of a file that an earlier run left there.
    pub(super) resume: bool,
    /// Turns an I/O error at the destination into an error for the user.
    pub(super) failure: &'a (dyn Fn(&std::io::Error) -> Error + Sync),
}

/// Copies `object` to `destination`, holding at most `window` bytes in memory, and feeds all of it to `digest`.
pub(super) async fn copy(
    transfer: &Arc<Transfer>,
    object: &Arc<Object>,
    destination: Destination<'_>,
    window: u64,
    mut digest: FileDigest,
) -> Result<FileDigest> {
    transfer::readable(object)?;
    let Destination { path, resume, failure } = destination;
    let size = object.size;
    let opened =
        blocking(move || Ok(PartialFile::open(&path, size, resume, &mut digest).map(|partial| (partial, digest))))
            .await?;
    let (mut partial, mut digest) = opened.map_err(|error| failure(&error))?;
    let from = partial.len;
    transfer.expect(vec![(Arc::clone(object), from..size)]).await?;
    let (queue, mut queued) = mpsc::channel((window / CHUNK).max(1) as usize);
    let read = async move {
        let mut arena = Arena::new(window.min(size - from));
        for offset in (from..size).step_by(CHUNK as usize) {
            let Ok(permit) = queue.reserve().await else { break };
            let len = CHUNK.min(size - offset);
            let medium = transfer.medium(object, offset..offset + len).await;
            let block =
                arena.allocate(&[Request { len: len as usize, file_offset: Some(offset) }], 4 * CHUNK)?.remove(0);
            let (loan, window) = Loan::new(block);
            permit.send((loan, transfer.start(object, vec![Part { offset, window }], medium, size - offset).await));
        }
        Ok(())
    };
    let write = async {
        while let Some((loan, reads)) = queued.recv().await {
            transfer::finish(reads).await?;
            let chunk = Arc::new(loan.reclaim()?);
            let hashed = Arc::clone(&chunk);
            let hash = blocking(move || {
                digest.update((*hashed).as_ref());
                Ok(digest)
            });
            let append = blocking(move || Ok(partial.append((*chunk).as_ref()).map(|()| partial)));
            let appended;
            (digest, appended) = tokio::try_join!(hash, append)?;
            partial = appended.map_err(|error| failure(&error))?;
        }
        blocking(move || Ok(partial.finish())).await?.map_err(|error| failure(&error))?;
        Ok(digest)
    };
    tokio::try_join!(read, write).map(|((), digest)| digest)
}
