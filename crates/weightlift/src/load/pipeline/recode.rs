//! Converts a tensor's stored elements to this machine's byte order and to the type that was asked for.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::error::{Error, Result, Warning};
use crate::base::memory::Finisher;
use crate::base::text::shown;
use crate::format::layout::Layout;
use crate::load::convert::Conversion;
use crate::request::report::Counters;
use crate::request::tensor::TensorInfo;

/// How many bytes are gathered at a time, so that they are still in the processor's cache when they are converted.
const GATHER_BYTES: usize = 256 << 10;

/// Recodes one tensor: changes the byte order and the type of its elements, where either differs.
#[derive(Clone)]
pub(super) struct Recode {
    info: TensorInfo,
    conversion: Option<Conversion>,
    counters: Arc<Counters>,
}

impl Recode {
    pub(super) fn new(info: &TensorInfo, counters: &Arc<Counters>) -> Self {
        let from = info.entry().stored_dtype();
        let to = info.dtype();
        Self {
            info: info.clone(),
            conversion: (from != to).then_some(Conversion { from, to }),
            counters: Arc::clone(counters),
        }
    }

    /// The size in bytes of a piece of the tensor after it is recoded.
    pub(super) fn output_len(&self, piece: &Layout) -> usize {
        let (before, after) = self.conversion.map_or((1, 1), |conversion| conversion.sizes(1));
        piece.len() / before * after
    }

    /// Recodes `bytes` in place. The stored and the wanted type must have the same size.
    pub(super) fn in_place(&self, bytes: &mut [u8]) {
        self.fix_byte_order(bytes);
        self.warn_if_overflowed(self.conversion.is_some_and(|conversion| conversion.in_place(bytes)));
    }

    /// Gathers the elements of `piece` from `source`, and writes them to `target` recoded.
    pub(super) fn copy(&self, piece: &Layout, source: &[u8], mut target: &mut [u8]) {
        let Some(conversion) = self.conversion else {
            piece.gather(source, target);
            return self.fix_byte_order(target);
        };
        if let Some(source) = piece.contiguous(source).filter(|_| !self.info.entry().is_big_endian()) {
            return self.warn_if_overflowed(conversion.apply(source, target));
        }
        let mut gathered = Vec::new();
        for piece in piece.pieces(GATHER_BYTES) {
            gathered.resize(piece.len(), 0);
            piece.gather(source, &mut gathered);
            self.fix_byte_order(&mut gathered);
            let piece_target = target.split_off_mut(..self.output_len(&piece)).unwrap_or_default();
            self.warn_if_overflowed(conversion.apply(&gathered, piece_target));
        }
    }

    fn fix_byte_order(&self, bytes: &mut [u8]) {
        let entry = self.info.entry();
        if entry.is_big_endian() {
            bytes.chunks_exact_mut(entry.stored_dtype().number_size() as usize).for_each(<[u8]>::reverse);
        }
    }

    fn warn_if_overflowed(&self, overflowed: bool) {
        if overflowed {
            let name = shown(self.info.name());
            let dtype = self.info.dtype();
            let message = format!(
                "values in `{name}`, and perhaps others, are too large for {dtype} and became infinite; \
                 load the model in a type with more range"
            );
            self.counters.warn(Warning::new("overflow", message));
        }
    }
}

/// Recodes a tensor in place as its pieces are read, while each is still in the processor's cache.
pub(super) struct ConvertOnRead {
    recode: Recode,
    recoded_bytes: AtomicU64,
}

impl ConvertOnRead {
    /// Returns `None` unless the tensor needs recoding and no read can end in the middle of an element.
    pub(super) fn new(info: &TensorInfo, counters: &Arc<Counters>) -> Option<Self> {
        let entry = info.entry();
        // Reads of a local file are split at sector boundaries, but bytes from a network can be split anywhere.
        let splits_at_elements =
            info.object().is_file() && entry.range.start.is_multiple_of(info.dtype().element_size());
        (splits_at_elements && entry.needs_recoding())
            .then(|| Self { recode: Recode::new(info, counters), recoded_bytes: 0.into() })
    }

    /// Whether the tensor was recoded as it was read. The reads must have finished.
    pub(super) fn is_done(&self) -> Result<bool> {
        match self.recoded_bytes.load(Ordering::Acquire) {
            0 => Ok(false),
            done if done == self.recode.info.nbytes() => Ok(true),
            _ => Err(Error::bug("only part of a tensor was converted")),
        }
    }
}

impl Finisher for ConvertOnRead {
    fn finish(&self, bytes: &mut [u8]) {
        self.recode.in_place(bytes);
        self.recoded_bytes.fetch_add(bytes.len() as u64, Ordering::Release);
    }
}
