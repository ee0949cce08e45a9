//! Groups the wanted tensors into spans, which are the units that a load reads and hands out. It does no I/O.

use std::ops::Range;
use std::sync::Arc;

use crate::base::memory::Window;
use crate::format::Seal;
use crate::format::layout::Layout;
use crate::load::hash_plan::HashChecks;
use crate::request::tensor::TensorInfo;
use crate::store::Object;

/// Tensors are gathered into a span until it has this many bytes.
const TARGET_SPAN_BYTES: u64 = 32 << 20;
/// A slice whose contiguous runs of bytes are at least this long is read run by run. For shorter runs, the whole range
/// is read, gaps included, and the runs are copied out of it.
const MIN_RUN_BYTES: usize = 32 << 10;
/// The same threshold for a local file, whose runs can be copied out of the page cache one by one.
const MIN_LOCAL_RUN_BYTES: usize = 1 << 10;

/// A tensor to read, and the caller's memory for it if there is any.
pub(crate) struct WantedTensor {
    pub(crate) info: TensorInfo,
    pub(crate) destination: Option<Window>,
}

/// One range of a file, which is read once, and the tensors that are made from it.
pub(crate) struct Extent {
    pub(crate) range: Range<u64>,
    /// The range of the tensorizer record just before `range`, if it is needed to check or decrypt the bytes. An extent
    /// with a record has one tensor.
    pub(crate) record: Option<Range<u64>>,
    /// The tensors that are made from the range, in file order.
    pub(crate) tensors: Vec<WantedTensor>,
    /// The total size of the tensors in memory.
    nbytes: u64,
    /// The index of the first tensor that consists of exactly the bytes that are read, in the same order.
    whole: Option<usize>,
    /// Where in the file the runs of its only tensor lie, if the gaps between them are skipped.
    pub(crate) runs: Option<Layout>,
}

impl Extent {
    fn new(tensor: WantedTensor, checks: HashChecks) -> Self {
        let entry = tensor.info.entry();
        let record = match entry.seal() {
            Some(Seal::Tensorizer(record)) if checks.tensors || entry.is_encrypted() => Some(record.range.clone()),
            _ => None,
        };
        let range = entry.range.clone();
        let nbytes = entry.nbytes;
        let is_hashed = checks.file || (checks.tensors && entry.has_hash());
        let may_skip_gaps = entry.strides().is_some() && !range.is_empty() && !is_hashed && !entry.is_encrypted();
        let runs = may_skip_gaps.then(|| Layout::of(entry, 0));
        // The short gaps between runs lie in the same blocks as those, so verifying blocks reads them anyway.
        let min_run =
            if tensor.info.object().stamp().is_some() && !checks.blocks { MIN_LOCAL_RUN_BYTES } else { MIN_RUN_BYTES };
        let runs =
            runs.filter(|runs| runs.len() as u64 == nbytes && runs.ascending_run().is_some_and(|run| run >= min_run));
        let whole = (entry.is_verbatim() || runs.is_some()).then_some(0);
        Self { range, record, tensors: vec![tensor], nbytes, whole, runs }
    }

    /// Adds a tensor that overlaps this extent, if the extent then needs at most `max_memory` bytes. Without that
    /// limit, every such tensor is added, so that no byte is read twice.
    ///
    /// Returns the tensor if it was not added.
    fn join(&mut self, tensor: WantedTensor, max_memory: Option<u64>) -> Option<WantedTensor> {
        let entry = tensor.info.entry();
        let range = self.range.start..self.range.end.max(entry.range.end);
        let is_whole = entry.is_verbatim() && entry.range == range;
        // Short runs are read together with the gaps between them, so tensors that interleave should share that read.
        let has_long_runs = self.runs.as_ref().and_then(Layout::ascending_run).is_some_and(|run| run >= MIN_RUN_BYTES);
        let whole = self
            .whole
            .filter(|_| range == self.range && self.runs.is_none())
            .or(is_whole.then_some(self.tensors.len()));
        let nbytes = self.nbytes.saturating_add(entry.nbytes);
        let overlaps =
            Arc::ptr_eq(self.tensors[0].info.object(), tensor.info.object()) && self.range.contains(&entry.range.start);
        let memory = || nbytes.saturating_add(if whole.is_some() { 0 } else { range.end - range.start });
        if !overlaps || max_memory.is_some_and(|max_memory| has_long_runs || memory() > max_memory) {
            return Some(tensor);
        }
        self.range = range;
        self.whole = whole;
        self.nbytes = nbytes;
        self.runs = None;
        self.tensors.push(tensor);
        None
    }

    pub(crate) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The index of the tensor that the range is read straight into.
    ///
    /// The other tensors are copied from that one, or from a staging buffer if there is none.
    pub(crate) fn in_place_tensor(&self) -> Option<usize> {
        // Several threads copy from that tensor at once, and the caller's memory cannot be shared between them.
        self.whole.filter(|&whole| self.tensors.len() == 1 || self.tensors[whole].destination.is_none())
    }

    /// The temporary memory that the extent needs, in addition to its tensors, until they are decoded.
    fn staging(&self) -> u64 {
        self.record.as_ref().map_or(0, |record| record.end - record.start)
            + self.in_place_tensor().map_or(self.len(), |_| 0)
    }
}

/// Neighbouring extents of one file, which are given memory, read and handed out together.
pub(crate) struct Span {
    pub(crate) object: Arc<Object>,
    /// The extents, in file order. No two overlap.
    pub(crate) extents: Vec<Extent>,
    pub(crate) range: Range<u64>,
    /// The total size of its tensors in memory.
    pub(crate) nbytes: u64,
    /// The temporary memory that it needs, in addition to its tensors, until they are decoded.
    pub(crate) staging: u64,
    /// How many bytes it needs from the file.
    pub(crate) stored: u64,
}

impl Span {
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.extents.iter().flat_map(|extent| &extent.tensors).map(|tensor| &tensor.info)
    }

    /// The total size of the tensors that are read into the caller's memory.
    pub(crate) fn in_callers_memory(&self) -> u64 {
        let tensors = self.extents.iter().flat_map(|extent| &extent.tensors);
        tensors.filter(|tensor| tensor.destination.is_some()).map(|tensor| tensor.info.nbytes()).sum()
    }

    /// The peak memory that the span needs: its tensors and its staging.
    pub(crate) fn memory(&self) -> u64 {
        self.nbytes.saturating_add(self.staging)
    }
}

/// The limits on the size of a span, in bytes of memory.
#[derive(Clone, Copy)]
pub(crate) struct SpanLimits {
    /// A span needs at most this much memory, unless it has only one extent.
    pub(crate) max_memory: u64,
    /// No more extents are added to a span once it needs this much.
    pub(crate) target_memory: u64,
    /// An extent that needs this much gets a span of its own.
    pub(crate) unshared_from: u64,
}

impl SpanLimits {
    pub(crate) fn up_to(max_memory: u64) -> Self {
        Self { max_memory, target_memory: TARGET_SPAN_BYTES.min(max_memory / 4), unshared_from: u64::MAX }
    }
}

/// Groups tensors, which are in file order, into spans.
pub(crate) fn spans(
    wanted: Vec<WantedTensor>,
    SpanLimits { max_memory, target_memory, unshared_from }: SpanLimits,
    checks: impl Fn(&Object) -> HashChecks,
) -> Vec<Span> {
    let mut extents: Vec<Extent> = Vec::new();
    for tensor in wanted {
        let checks = checks(tensor.info.object());
        let unjoined = match extents.last_mut() {
            // A file is verified in one pass from front to back, so none of its bytes may be read twice.
            Some(extent) => extent.join(tensor, Some(max_memory).filter(|_| !checks.file && !checks.blocks)),
            None => Some(tensor),
        };
        extents.extend(unjoined.map(|tensor| Extent::new(tensor, checks)));
    }

    let mut spans: Vec<Span> = Vec::new();
    for extent in extents {
        let object = extent.tensors[0].info.object();
        let nbytes = extent.nbytes;
        let staging = extent.staging();
        let range = extent.record.as_ref().unwrap_or(&extent.range).start..extent.range.end;
        let stored = if extent.runs.is_some() { nbytes } else { range.end - range.start };
        let memory = nbytes.saturating_add(staging);
        let has_room = |span: &Span| {
            let may_share = memory.max(span.extents[0].nbytes) < unshared_from;
            may_share && span.memory() < target_memory && span.memory().saturating_add(memory) <= max_memory
        };
        let follows = |span: &Span| range.start >= span.range.end || range.is_empty();
        match spans.last_mut().filter(|span| Arc::ptr_eq(&span.object, object) && has_room(span) && follows(span)) {
            Some(span) => {
                span.range.end = span.range.end.max(range.end);
                span.nbytes = span.nbytes.saturating_add(nbytes);
                span.staging += staging;
                span.stored += stored;
                span.extents.push(extent);
            }
            None => {
                spans.push(Span { object: Arc::clone(object), extents: vec![extent], range, nbytes, staging, stored })
            }
        }
    }
    spans
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::format::Entry;
    use crate::request::tensor::FileTable;
    use crate::store::Version;

    /// Each tensor is a start, a length in the file and, if it is not verbatim, another in memory.
    fn file(name: &str, mut tensors: Vec<(u64, u64, Option<u64>)>) -> Vec<TensorInfo> {
        tensors.sort();
        let entry = |(row, (start, len, nbytes)): (usize, (u64, u64, Option<u64>))| {
            Entry::of_bytes(format!("{name}{row}"), nbytes.unwrap_or(len), start..start + len)
        };
        let object =
            Arc::new(Object { path: name.into(), size: u64::MAX, version: Version::Commit(Default::default()) });
        let entries = tensors.into_iter().enumerate().map(entry).collect();
        TensorInfo::all_in(&Arc::new(FileTable { name: name.into(), object, entries })).collect()
    }

    fn tensors() -> impl Strategy<Value = Vec<(u64, u64, Option<u64>)>> {
        let tensor = (
            (0..30u64).prop_map(|at| at * 10),
            (0..5u64).prop_map(|len| len * 10),
            prop::option::weighted(0.3, 0..90u64),
        );
        prop::collection::vec(tensor, 0..14)
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn spans_keep_the_order_and_the_limit_and_read_shared_bytes_once(
            files in (tensors(), tensors()),
            max_memory in prop_oneof![Just(u64::MAX), 1..400u64],
        ) {
            let all = [file("a", files.0), file("b", files.1)].concat();
            let wanted = all.iter().map(|info| WantedTensor { info: info.clone(), destination: None });
            let no_checks = |_: &Object| HashChecks { tensors: false, file: false, blocks: false };
            let spans = spans(wanted.collect(), SpanLimits::up_to(max_memory), no_checks);

            let planned = spans.iter().flat_map(|span| &span.extents).flat_map(|extent| &extent.tensors);
            prop_assert!(planned.map(|tensor| tensor.info.name()).eq(all.iter().map(TensorInfo::name)));
            let mut read = Vec::new();
            for span in &spans {
                let (first, mut memory, mut count) = (read.len(), 0, 0);
                for extent in &span.extents {
                    for WantedTensor { info, .. } in &extent.tensors {
                        prop_assert!(Arc::ptr_eq(info.object(), &span.object));
                        prop_assert!(info.entry().range.clone().all(|byte| extent.range.contains(&byte)));
                        (memory, count) = (memory + info.nbytes(), count + 1);
                    }
                    match extent.in_place_tensor().map(|host| extent.tensors[host].info.entry()) {
                        Some(host) => prop_assert!(host.range == extent.range && host.nbytes == extent.len()),
                        None => memory += extent.len(),
                    }
                    read.extend(extent.range.clone().map(|byte| (span.object.path.as_str(), byte)));
                }
                prop_assert!(read[first..].is_sorted_by(|a, b| a < b));
                prop_assert_eq!(span.memory(), memory);
                prop_assert!(memory <= max_memory || count == 1);
            }
            let bytes = all.iter().flat_map(|info| info.entry().range.clone().map(|byte| (info.file(), byte)));
            let needed: std::collections::BTreeSet<_> = bytes.collect();
            prop_assert!(max_memory < u64::MAX || read.iter().eq(&needed));
        }
    }
}
