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
use crate::load::plan::{self, Sizes, Span, WantedTensor};
use crate::request::options::LoadSettings;
use crate::request::report::{Meter, Progress};

/// What the caller does with the tensors, which decides what counts against `memory_limit`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// It keeps them all, so reading ahead costs no extra memory.
    Keep,
    Stream,
    /// They land in its own memory.
    Fill,
    /// They pass to a GPU, through buffers that hold this many bytes.
    Upload {
        buffer: u64,
    },
}

impl Purpose {
    /// What a span takes from the budget.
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

/// A load under way. Dropping it stops the reads and frees what was not handed out.
pub(crate) struct Pipeline {
    ready: vec::IntoIter<LoadedTensor>,
    ready_charge: u64,
    awaited: Option<Pending>,
    queue: mpsc::UnboundedReceiver<Pending>,
    feeder: Task<Result<()>>,
    /// Dropped when the last tensor has been handed out, which lets the feeder end.
    reading: Option<oneshot::Sender<()>>,
    budget: Arc<Budget>,
    pub(crate) meter: Arc<Meter>,
    /// Whether a hash covers every tensor.
    verifies: bool,
    _progress: Option<Progress>,
    _threads: Arc<Threads>,
}

impl Load {
    /// `wanted` is in file order.
    fn start(self, wanted: Vec<WantedTensor>, purpose: Purpose) -> Result<Pipeline> {
        prefer_huge_pages(
            wanted.iter().filter_map(|tensor| tensor.destination.as_ref()).map(Window::addresses).collect(),
        );
        let most = if purpose == Purpose::Stream { Budget::window_of(self.settings.memory_limit) } else { u64::MAX };
        let spans = plan::spans(wanted, Sizes::up_to(most), |object| self.reader.plan.checks(object));
        self.run(spans, purpose, None)
    }

    pub(crate) fn run(self, spans: Vec<Span>, purpose: Purpose, device: Option<Arc<dyn Device>>) -> Result<Pipeline> {
        let Self { threads, reader, settings, meter } = self;
        let tensors = || spans.iter().flat_map(Span::tensors);
        let verifies = reader.covers(tensors());
        let nbytes = total(&spans, |span| span.nbytes);
        let own = nbytes - total(&spans, Span::in_callers_memory);
        let arenas = Arenas::new(if matches!(purpose, Purpose::Keep | Purpose::Stream) { own } else { 0 });
        let budget = Arc::new(Budget::new(settings.memory_limit, settings.tuning.cores, arenas.pool()));
        let decoder = Arc::new(Decoder::new(&reader, &settings, tensors())?);
        let kept = if purpose == Purpose::Keep { nbytes } else { 0 };
        let largest = spans.iter().map(|span| purpose.charge(span)).max().unwrap_or(0);
        check_fit(kept.saturating_add(largest), settings.free_memory, purpose)?;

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
            feeder.run(spans, purpose, arenas).await?;
            let _ = all_read.await;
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

fn check_fit(needed: u64, free: Option<FreeMemory>, purpose: Purpose) -> Result<()> {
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
    /// The next tensor in file order. It may be cancelled and called again, but not called after `None` or an error.
    async fn next(&mut self) -> Result<Option<LoadedTensor>> {
        Ok(self.next_piece().await?.inspect(|tensor| self.meter.handed_out(tensor.info.nbytes())))
    }

    /// As `next`, for what is only a piece of a tensor, and so is not counted as one.
    pub(crate) async fn next_piece(&mut self) -> Result<Option<LoadedTensor>> {
        loop {
            if let Some(tensor) = self.ready.next() {
                if self.ready.len() == 0 {
                    self.budget.give_back(self.ready_charge);
                }
                return Ok(Some(tensor));
            }
            let _lap = self.meter.waiting.lap();
            if let Some(Pending { tensors, charge }) = &mut self.awaited {
                (self.ready, self.ready_charge) = (tensors.await??.into_iter(), *charge);
                self.awaited = None;
                continue;
            }
            self.budget.set_caller_waits(self.queue.is_empty());
            self.awaited = self.queue.recv().await;
            self.budget.set_caller_waits(false);
            if self.awaited.is_none() {
                self.reading = None;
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
