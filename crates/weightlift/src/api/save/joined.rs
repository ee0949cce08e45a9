//! Several contents, read as one.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;

use crate::base::digest::short_digest;
use crate::base::error::Result;
use crate::base::segments::Segments;
use crate::publish::Content;

/// Its parts, one after the other.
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

    async fn read(&self, range: Range<u64>) -> Result<Segments> {
        let first = self.parts.partition_point(|(end, _)| *end <= range.start);
        let last = self.parts.partition_point(|(end, _)| *end < range.end);
        let mut reads = Vec::new();
        for (end, part) in &self.parts[first..=last] {
            let start = end - part.size();
            reads.push(part.read(range.start.saturating_sub(start)..range.end.min(*end) - start).await?);
        }
        Ok(reads.into_iter().collect())
    }
}
