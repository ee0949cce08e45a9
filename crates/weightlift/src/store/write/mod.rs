//! The write side of the stores that have one. As with reads, each call makes one attempt.

mod payload;

use std::sync::Arc;

use async_trait::async_trait;
pub(crate) use payload::{FRAME_BYTES, Payload};

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::Size;

pub(crate) const FORMS_HINT: &str =
    "give a folder, s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or oci://registry/name:tag";
/// The hidden folder, inside a model's, that holds parts where a store has no place of its own for them.
pub(crate) const STAGING: &str = ".weightlift-upload";
/// The smallest part but for a file's last. S3 needs 5 MiB.
pub(crate) const MIN_PART_BYTES: u64 = 8 << 20;
/// S3's limit, which is below those of the other stores.
const MAX_PARTS: u64 = 10_000;
/// Azure's limit, which is below those of the other stores.
const MAX_PART_BYTES: u64 = 4000 << 20;

/// What must hold of a file for a write to it to succeed. If it does not, the error's code is `changed`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Condition {
    Always,
    Absent,
    /// The file has this tag (see [`super::Object::tag`]).
    Is(String),
}

impl Condition {
    /// The condition that a file is still as it was found.
    pub(crate) fn unchanged(found: Option<&super::Object>) -> Self {
        found.map_or(Self::Absent, |object| object.tag().map_or(Self::Always, Self::Is))
    }

    /// The condition as `If-None-Match` or `If-Match`.
    #[cfg(any(feature = "s3", feature = "azure"))]
    pub(super) fn headers(&self) -> reqwest::header::HeaderMap {
        let header = match self {
            Self::Always => None,
            Self::Absent => Some((reqwest::header::IF_NONE_MATCH, "*".to_owned())),
            Self::Is(tag) => Some((reqwest::header::IF_MATCH, format!("\"{tag}\""))),
        };
        header.and_then(|(name, value)| Some((name, value.parse().ok()?))).into_iter().collect()
    }
}

/// A file that is being uploaded in parts, and that no reader can see yet.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct MultipartUpload {
    pub(crate) path: String,
    pub(super) id: String,
}

/// Writes and removes the files of one model's folder. Paths are those of the store that was connected with it.
///
/// A file appears whole or not at all. `put` and `complete` return its new tag. Once another writer has aborted an
/// upload, calls on it fail with `not_found`.
#[async_trait]
pub(crate) trait Writer: Send + Sync {
    /// Keeps other writers out of the folder until `unlock`, where the store has locks.
    async fn lock(&self) -> Result<()> {
        Ok(())
    }

    /// Ends the lock, once the writer has done all that it will.
    fn unlock(&self) {}

    fn min_part_bytes(&self) -> u64 {
        MIN_PART_BYTES
    }

    /// Whether removing a file also discards the parts that were uploaded for its next version.
    fn removal_discards_parts(&self) -> bool {
        false
    }

    /// Whether the server has refused conditions, so that they are left out.
    fn lacks_conditions(&self) -> bool {
        false
    }

    async fn put(&self, path: &str, payload: Payload, condition: &Condition) -> Result<String>;

    /// Removing a file that is absent may fail with `not_found`.
    async fn remove(&self, path: &str, condition: &Condition) -> Result<()>;

    async fn begin(&self, path: &str) -> Result<MultipartUpload>;

    /// Uploads the part at `offset`, which is the file's `index`th from 0, and returns a receipt for `complete`.
    async fn put_part(&self, upload: &MultipartUpload, index: u64, offset: u64, payload: Payload) -> Result<String>;

    /// Fails unless the parts are safely stored. It is called before the file that they will replace is removed.
    async fn flush(&self, _upload: &MultipartUpload) -> Result<()> {
        Ok(())
    }

    /// Makes the parts, whose receipts are in order, into the file.
    async fn complete(&self, upload: &MultipartUpload, receipts: &[String], condition: &Condition) -> Result<String>;

    /// Whether the parts outlive `complete`, and so need an `abort` after it.
    fn keeps_parts(&self) -> bool {
        false
    }

    /// Discards an upload's parts.
    async fn abort(&self, upload: &MultipartUpload) -> Result<()>;

    /// The uploads to `path` that have begun, and have been neither completed nor aborted.
    async fn unfinished(&self, path: &str) -> Result<Vec<MultipartUpload>>;
}

/// The length of the parts of a file of `size` bytes: the least multiple of `min` that every store's limits allow.
pub(crate) fn part_size(name: &str, size: u64, min: u64) -> Result<u64> {
    let part = size.div_ceil(MAX_PARTS).max(1).next_multiple_of(min);
    if part > MAX_PART_BYTES {
        let message = format!("{name} has {}, which is more than a store takes in one file", Size(size));
        return Err(Error::new(ErrorCode::TooLarge, message, "split the model into shards"));
    }
    Ok(part)
}

/// A folder that can be both read and written.
pub(crate) struct WritableFolder {
    pub(crate) store: Arc<dyn super::Store>,
    pub(crate) writer: Arc<dyn Writer>,
    /// The folder's path in the store.
    pub(crate) path: String,
}

/// The start of the names under which the parts for `path` are staged.
pub(super) fn staging_prefix(path: &str) -> String {
    format!("{}-", crate::base::digest::short_digest(path))
}

/// 16 hex digits that no other writer has, not even a forked copy of this process.
pub(crate) fn random_id() -> Result<String> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    let random = random.map_err(|_| Error::bug("the system gives no random numbers"))?;
    Ok(format!("{:016x}", u64::from_le_bytes(random.expose())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_grow_so_that_a_file_has_at_most_ten_thousand() {
        let mib = |size: u64| part_size("f", size, MIN_PART_BYTES).map(|part| part >> 20).map_err(|error| error.code());
        assert_eq!([0, 80_000 << 20, (80_000 << 20) + 1, 5 << 40].map(mib), [Ok(8), Ok(8), Ok(16), Ok(528)]);
        assert_eq!(mib(50 << 40), Err(ErrorCode::TooLarge));
    }
}
