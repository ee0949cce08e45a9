//! Several contents, read as one.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use crate::base::digest::short_digest;
use crate::base::error::Result;
use crate::base::memory::Block;
use crate::publish::Content;

/// Its parts, one after the other. A read copies only if it crosses from one part into another.
pub(crate) struct Joined {
    /// Each part that is not empty, after the offset of its end.
    parts: Vec<(u64, Arc<dyn Content>)>,
}

impl Joined {
    pub(crate) fn new(parts: impl IntoIterator<Item = Arc<dyn Content>>) -> Self {
        let mut end = 0u64;
        let place = |part: Arc<dyn Content>| {
            end = end.saturating_add(part.size());
            (end, part)
        };
        Self { parts: parts.into_iter().filter(|part| part.size() > 0).map(place).collect() }
    }

    /// Where each part that is not empty lies.
    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.parts.iter().map(|(end, part)| end - part.size()..*end)
    }
}

#[async_trait]
impl Content for Joined {
    fn size(&self) -> u64 {
        self.parts.last().map_or(0, |(end, _)| *end)
    }

    fn version(&self) -> Option<String> {
        Some(short_digest(&self.parts.iter().map(|(_, part)| part.version()).collect::<Option<String>>()?))
    }

    fn is_sequential(&self) -> bool {
        self.parts.iter().any(|(_, part)| part.is_sequential())
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let first = self.parts.partition_point(|(end, _)| *end <= range.start);
        let last = self.parts.partition_point(|(end, _)| *end < range.end);
        let read = |index: usize| {
            let (end, part) = &self.parts[index];
            let start = end - part.size();
            part.read(range.start.saturating_sub(start)..range.end.min(*end) - start)
        };
        if first == last {
            return read(first).await;
        }
        let mut joined = Block::alone((range.end - range.start) as usize)?;
        let mut filled = 0;
        for index in first..=last {
            let bytes = read(index).await?;
            joined.as_mut()[filled..][..bytes.len()].copy_from_slice(&bytes);
            filled += bytes.len();
        }
        Ok(Bytes::from_owner(joined))
    }
}
