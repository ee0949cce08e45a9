//! Drives a load: gives each span of the plan its memory and its reads, and hands the tensors out in order.

mod budget;
mod decode;
mod decrypt;
mod device;
mod feeder;
mod into;
mod reader;
mod recode;
mod span;
mod stream;
mod stream_into;
mod verify;
mod workers;

use std::sync::Arc;
use std::vec;

use budget::Budget;
use decode::Decoder;
pub(crate) use device::{Device, StagedSpan};
use feeder::{Feeder, Pending, total};
pub(crate) use into::{check_buffers, fill};
pub(crate) use reader::SpanReader;
use span::{Arenas, LoadedTensor};
pub use stream::Stream;
pub use stream_into::StreamInto;
use tokio::sync::{mpsc, oneshot};

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::machine::FreeMemory;
use crate::base::memory::{Window, prefer_huge_pages};
use crate::base::runtime::{Task, Threads};
use crate::base::text::Size;
use crate::load::plan::{self, Span, SpanLimits, WantedTensor};
use crate::request::options::LoadSettings;
use crate::request::report::{Meter, Progress};

/// What the caller does with the tensors, which decides what counts against `memory_limit`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The caller keeps every tensor, so reading ahead costs no extra memory.
    Keep,
    /// The caller takes the tensors one at a time, so those that are read ahead count against the limit.
    Stream,
    /// The tensors are read into the caller's own memory.
    Fill,
    /// The tensors go to a GPU, through staging buffers of `buffer` bytes each.
    Upload { buffer: u64 },
}

impl Purpose {
    /// How many bytes of the budget a span holds until its tensors are handed out.
    fn charge(self, span: &Span) -> u64 {
        match self {
            Self::Stream => span.memory() - span.in_callers_memory(),
            Self::Upload { buffer } if span.nbytes > buffer => span.memory(),
            _ => span.staging,
        }
    }
}

/// All that a load needs to start.
pub(crate) struct Load {
    pub(crate) threads: Arc<Threads>,
    pub(crate) reader: SpanReader,
    pub(crate) settings: LoadSettings,
    pub(crate) meter: Arc<Meter>,
}

/// A load in progress. Dropping it stops the reads and frees the tensors that were not handed out.
pub(crate) struct Pipeline {
    /// The tensors of the current span that have yet to be handed out.
    ready: vec::IntoIter<LoadedTensor>,
    /// What the current span took from the budget. It is released with the last of `ready`.
    ready_charge: u64,
    /// The span that is being waited for. It is kept here so that cancelling `next` does not lose it.
    awaited: Option<Pending>,
    /// The spans that the feeder has started, in file order.
    queue: mpsc::UnboundedReceiver<Pending>,
    feeder: Task<Result<()>>,
    /// Signalled when the last tensor has been handed out, which lets the feeder end.
    reading: Option<oneshot::Sender<()>>,
    budget: Arc<Budget>,
    pub(crate) meter: Arc<Meter>,
    /// Whether a hash covers every tensor.
    verifies: bool,
    _progress: Option<Progress>,
    _threads: Arc<Threads>,
}

impl Load {
    /// Groups `wanted`, which must be in file order, into spans, and starts reading them into host memory.
    fn start(self, wanted: Vec<WantedTensor>, purpose: Purpose) -> Result<Pipeline> {
        let destinations = wanted.iter().filter_map(|tensor| tensor.destination.as_ref());
        prefer_huge_pages(destinations.map(Window::addresses).collect());
        let max_span_memory =
            if purpose == Purpose::Stream { Budget::max_read_ahead(self.settings.memory_limit) } else { u64::MAX };
        let spans = plan::spans(wanted, SpanLimits::up_to(max_span_memory), |object| self.reader.plan.checks(object));
        self.run(spans, purpose, None)
    }

    /// Starts reading `spans` in the background, and sending them to `device` if there is one.
    ///
    /// Fails at once if the load cannot fit in the free memory, or if a tensor is encrypted and no usable secret is
    /// set.
    pub(crate) fn run(self, spans: Vec<Span>, purpose: Purpose, device: Option<Arc<dyn Device>>) -> Result<Pipeline> {
        let Self { threads, reader, settings, meter } = self;
        let tensors = || spans.iter().flat_map(Span::tensors);
        let verifies = reader.covers(tensors());
        let nbytes = total(&spans, |span| span.nbytes);
        let allocated = nbytes - total(&spans, Span::in_callers_memory);
        let arenas = Arenas::new(if matches!(purpose, Purpose::Keep | Purpose::Stream) { allocated } else { 0 });
        let budget = Arc::new(Budget::new(settings.memory_limit, settings.tuning.cores, arenas.pool()));
        let decoder = Arc::new(Decoder::new(&reader, &settings, tensors())?);
        let kept = if purpose == Purpose::Keep { nbytes } else { 0 };
        let largest_charge = spans.iter().map(|span| purpose.charge(span)).max().unwrap_or(0);
        check_free_memory(kept.saturating_add(largest_charge), settings.free_memory, purpose)?;

        let stored = total(&spans, |span| span.stored);
        tracing::debug!("reading {}, at most {} ahead", Size(stored), Size(settings.memory_limit));
        let (sender, queue) = mpsc::unbounded_channel();
        let feeder = Feeder {
            reader,
            decoder,
            device,
            shared: settings.shared,
            budget: Arc::clone(&budget),
            meter: Arc::clone(&meter),
            queue: sender,
        };
        let progress = settings.progress.then(|| Progress::show(&threads, Arc::clone(&meter.transfer), stored));
        let (reading, all_read) = oneshot::channel();
        let feeder = threads.spawn(async move {
            let transfer = Arc::clone(&feeder.reader.transfer);
            feeder.run(spans, purpose, arenas, all_read).await?;
            transfer.flush_cache().await;
            Ok(())
        });
        let ready = Vec::new().into_iter();
        Ok(Pipeline {
            ready,
            ready_charge: 0,
            awaited: None,
            queue,
            feeder,
            reading: Some(reading),
            budget,
            meter,
            verifies,
            _progress: progress,
            _threads: threads,
        })
    }
}

/// Fails if the free memory is known, and is less than `needed` bytes.
fn check_free_memory(needed: u64, free: Option<FreeMemory>, purpose: Purpose) -> Result<()> {
    let Some(free) = free.filter(|free| needed > free.bytes) else { return Ok(()) };
    let place = free
        .cgroup_limit
        .map_or("on this machine".into(), |limit| format!("under the cgroup's limit of {}", Size(limit)));
    let (what, hint) = match purpose {
        Purpose::Keep => {
            ("the tensors need", "use `stream` or `select` to hold fewer at once, or give the process more memory")
        }
        _ => ("the largest tensor needs", "give the process more memory"),
    };
    let message = format!("{what} {}, but only {} is free {place}", Size(needed), Size(free.bytes));
    Err(Error::new(ErrorCode::OutOfMemory, message, hint))
}

impl Pipeline {
    /// Waits for the next tensor in file order.
    ///
    /// It is cancel-safe, but must not be called again after it has returned `None` or an error.
    async fn next(&mut self) -> Result<Option<LoadedTensor>> {
        Ok(self.next_piece().await?.inspect(|tensor| self.meter.handed_out(tensor.info.nbytes())))
    }

    /// Like `next`, but does not count the result in the report, since it may be only a piece of a tensor.
    pub(crate) async fn next_piece(&mut self) -> Result<Option<LoadedTensor>> {
        loop {
            if let Some(tensor) = self.ready.next() {
                if self.ready.len() == 0 {
                    self.budget.release(self.ready_charge);
                }
                return Ok(Some(tensor));
            }
            let _lap = self.meter.waiting.lap();
            if let Some(Pending { tensors, charge }) = &mut self.awaited {
                self.ready = tensors.await??.into_iter();
                self.ready_charge = *charge;
                self.awaited = None;
                continue;
            }
            self.budget.set_caller_waits(self.queue.is_empty());
            self.awaited = self.queue.recv().await;
            self.budget.set_caller_waits(false);
            if self.awaited.is_none() {
                if let Some(reading) = self.reading.take() {
                    let _ = reading.send(());
                }
                (&mut self.feeder).await??;
                self.meter.set_verified(self.verifies);
                tracing::debug!("the read ended after {:.2?}", self.meter.elapsed());
                return Ok(None);
            }
        }
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.meter.stop();
    }
}
