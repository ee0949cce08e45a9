//! Gives a tensor's stored elements this machine's byte order and the type that was asked for.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::error::{Error, Result, Warning};
use crate::base::memory::Finisher;
use crate::base::text::shown;
use crate::format::layout::Layout;
use crate::load::convert::Conversion;
use crate::request::report::Counters;
use crate::request::tensor::TensorInfo;

/// What is gathered at a time before it is converted. It stays in the cache in between.
const GATHERED: usize = 256 << 10;

#[derive(Clone)]
pub(super) struct Recode {
    info: TensorInfo,
    conversion: Option<Conversion>,
    counters: Arc<Counters>,
}

impl Recode {
    pub(super) fn new(info: &TensorInfo, counters: &Arc<Counters>) -> Self {
        let (from, to) = (info.entry().stored_dtype(), info.dtype());
        Self {
            info: info.clone(),
            conversion: (from != to).then_some(Conversion { from, to }),
            counters: Arc::clone(counters),
        }
    }

    /// The bytes that a piece of the tensor comes to.
    pub(super) fn len(&self, piece: &Layout) -> usize {
        let (before, after) = self.conversion.map_or((1, 1), |conversion| conversion.sizes(1));
        piece.len() / before * after
    }

    /// For elements whose size does not change.
    pub(super) fn in_place(&self, bytes: &mut [u8]) {
        self.reorder(bytes);
        self.note(self.conversion.is_some_and(|conversion| conversion.in_place(bytes)));
    }

    pub(super) fn copy(&self, piece: &Layout, source: &[u8], mut target: &mut [u8]) {
        let Some(conversion) = self.conversion else {
            piece.gather(source, target);
            return self.reorder(target);
        };
        if let Some(source) = piece.contiguous(source).filter(|_| !self.info.entry().is_big_endian()) {
            return self.note(conversion.apply(source, target));
        }
        let mut gathered = Vec::new();
        for piece in piece.pieces(GATHERED) {
            gathered.resize(piece.len(), 0);
            piece.gather(source, &mut gathered);
            self.reorder(&mut gathered);
            self.note(conversion.apply(&gathered, target.split_off_mut(..self.len(&piece)).unwrap_or_default()));
        }
    }

    fn reorder(&self, bytes: &mut [u8]) {
        let entry = self.info.entry();
        if entry.is_big_endian() {
            bytes.chunks_exact_mut(entry.stored_dtype().number_size() as usize).for_each(<[u8]>::reverse);
        }
    }

    fn note(&self, overflowed: bool) {
        if overflowed {
            let (name, dtype) = (shown(self.info.name()), self.info.dtype());
            let message = format!(
                "values in `{name}`, and perhaps others, are too large for {dtype} and became infinite; load the model in a type with more range"
            );
            self.counters.warn(Warning::new("overflow", message));
        }
    }
}

/// Recodes a tensor in place as its pieces are read, while each is still in the processor's cache.
pub(super) struct ConvertOnRead {
    recode: Recode,
    done: AtomicU64,
}

impl ConvertOnRead {
    /// `None` unless the tensor needs it, and its reads are sure to be cut between elements.
    pub(super) fn new(info: &TensorInfo, counters: &Arc<Counters>) -> Option<Self> {
        let entry = info.entry();
        // A file's reads are cut at sectors, and a network's bytes arrive cut anywhere.
        let suits = info.object().is_file() && entry.range.start.is_multiple_of(info.dtype().element_size());
        (suits && entry.needs_recoding()).then(|| Self { recode: Recode::new(info, counters), done: 0.into() })
    }

    /// Whether the reads, which have ended, recoded the tensor.
    pub(super) fn is_done(&self) -> Result<bool> {
        match self.done.load(Ordering::Acquire) {
            0 => Ok(false),
            done if done == self.recode.info.nbytes() => Ok(true),
            _ => Err(Error::bug("only part of a tensor was converted")),
        }
    }
}

impl Finisher for ConvertOnRead {
    fn finish(&self, bytes: &mut [u8]) {
        self.recode.in_place(bytes);
        self.done.fetch_add(bytes.len() as u64, Ordering::Release);
    }
}
