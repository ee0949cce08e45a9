//! A load to a GPU, whose caller supplies the memory there as it goes.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::NumaNode;
use super::chunks::{self, ChunkPlace, MIN_GDS_BYTES};
use super::driver::{DeviceTarget, Event, Gpu};
use super::gds::GdsReader;
use super::ring::Ring;
use super::uploader::Uploader;
use crate::base::error::{Error, Result};
use crate::base::memory::SECTOR;
use crate::base::runtime::{ProcessBound, blocking};
use crate::load::pipeline::{Load, Pipeline, Purpose};
use crate::load::plan::{self, Span, SpanLimits, WantedTensor};
use crate::request::options::Verify;
use crate::request::tensor::TensorInfo;
use crate::store::Medium;

/// A load to a GPU. It is no part of the stable interface.
///
/// The caller repeats three steps: allocate the tensors that are `wanted`, `give` their addresses, and await `next`.
///
/// Dropping it blocks until no write to that memory is under way.
pub struct Upload {
    tensors: Vec<TensorInfo>,
    /// One for each tensor.
    needs: Vec<Prerequisites>,
    /// The most GPU memory to ask for beyond the tensors that have been handed out.
    limit: u64,
    /// The bytes of the tensors that have memory and have not been handed out.
    ahead: u64,
    /// How many tensors have memory.
    given: usize,
    /// How many chunks are on the GPU.
    arrived: usize,
    /// How many tensors have been handed out.
    done: usize,
    /// `None` once the load has ended.
    running: Option<ProcessBound<RunningUpload>>,
}

/// How far the load must have come before a tensor is whole on the GPU. Both counts are from the load's start.
#[derive(Clone, Copy, Default)]
struct Prerequisites {
    /// The tensors that must have been given memory.
    tensors: usize,
    /// The chunks that must have been copied.
    chunks: usize,
}

struct RunningUpload {
    pipeline: Pipeline,
    uploader: Arc<Uploader>,
    gpu: Arc<Gpu>,
}

impl Drop for RunningUpload {
    fn drop(&mut self) {
        self.uploader.close();
    }
}

impl Upload {
    /// If the caller `keeps` every tensor, it is asked for all their memory at once.
    pub(crate) async fn start(
        mut load: Load,
        gpu: Arc<Gpu>,
        node: Option<NumaNode>,
        tensors: Vec<TensorInfo>,
        keeps: bool,
    ) -> Result<Self> {
        let hash_plan = Arc::clone(&load.reader.plan);
        let hashes = hash_plan.verify == Verify::Everything || !hash_plan.hashed.is_empty();
        let limit = if keeps { u64::MAX } else { load.settings.memory_limit };
        // Half is for the ring, and half for what must be decoded on its way there.
        load.settings.memory_limit = load.settings.memory_limit.div_ceil(2);
        let ring = Ring::new(&gpu, node, load.settings.memory_limit);

        let is_remote = tensors.iter().any(|info| info.object().usual_medium() == Medium::Network);
        let gds_obstacle = if is_remote {
            Some("the files are not local")
        } else {
            hashes.then_some("`verify` needs the bytes on the host")
        };
        let gds_mode = load.settings.gds;
        let gds_gpu = Arc::clone(&gpu);
        let direct = load.threads.spawn(blocking(move || GdsReader::new(&gds_gpu, gds_mode, gds_obstacle))).await??;

        // One sector of each buffer is kept for the padding that aligns a direct read.
        let max_memory = (ring.size - SECTOR) as u64;
        let (chunks, places) = chunks::cut(&tensors, max_memory, direct.is_some(), &hash_plan);
        let unshared_from = if direct.is_some() { MIN_GDS_BYTES } else { u64::MAX };
        let limits = SpanLimits { max_memory, target_memory: max_memory, unshared_from };
        let wanted = chunks.into_iter().map(|info| WantedTensor { info, destination: None });
        let spans = plan::spans(wanted.collect(), limits, |object| hash_plan.checks(object));
        let needs = prerequisites(&spans, &places, tensors.len());

        let uploader = Uploader::new(&gpu, ring, direct, places)?;
        let pipeline = load.run(spans, Purpose::Upload { buffer: max_memory }, Some(Arc::clone(&uploader) as _))?;
        let running = Some(ProcessBound::new(RunningUpload { pipeline, uploader, gpu }));
        Ok(Self { tensors, needs, limit, ahead: 0, given: 0, arrived: 0, done: 0, running })
    }

    /// Asks for at most this much of the GPU's memory ahead. Reads still run as far ahead as the pinned buffers allow.
    pub fn limit_ahead(&mut self, bytes: u64) {
        self.limit = self.limit.min(bytes);
    }

    /// The next tensors that should be given memory now.
    pub fn wanted(&self) -> &[TensorInfo] {
        let needed = self.needs.get(self.done).map_or(0, |needs| needs.tensors);
        let mut ahead = self.ahead;
        let rest = &self.tensors[self.given..];
        let is_due = |(index, info): &(usize, &TensorInfo)| {
            ahead = ahead.saturating_add(info.nbytes());
            *index < needed || ahead <= self.limit
        };
        &rest[..(self.given..).zip(rest).take_while(is_due).count()]
    }

    /// Gives the next tensors their memory. No copy to it starts before the work that `stream` has now.
    ///
    /// # Safety
    /// Each address must be that of as many bytes on this GPU as its tensor has. They must stay allocated, and be left
    /// alone, until `next` has returned that tensor or this has been dropped. `stream` is a `CUstream` of the GPU's
    /// primary context, or zero for its default stream.
    pub unsafe fn give(&mut self, addresses: &[u64], stream: usize) -> Result<()> {
        if addresses.is_empty() {
            return Ok(());
        }
        self.ahead += self.tensors[self.given..][..addresses.len()].iter().map(TensorInfo::nbytes).sum::<u64>();
        self.given += addresses.len();
        let running = Self::running(&mut self.running)?;
        // SAFETY: the caller vouches for the stream.
        let ready = Arc::new(unsafe { Event::after(&running.gpu, stream) }?);
        let targets = addresses.iter().map(|&address| Some(DeviceTarget { address, ready: Arc::clone(&ready) }));
        running.uploader.targets.send_modify(|given| given.extend(targets));
        Ok(())
    }

    /// The next tensor in file order, once it is whole on the GPU. After `None` or an error, nothing more is written.
    ///
    /// No tensor is lost if its future is dropped.
    pub async fn next(&mut self) -> Result<Option<TensorInfo>> {
        let next = if self.running.is_some() { self.advance().await } else { Ok(None) };
        if !matches!(next, Ok(Some(_))) {
            self.running = None;
            self.given = self.tensors.len();
        }
        next
    }

    async fn advance(&mut self) -> Result<Option<TensorInfo>> {
        let RunningUpload { pipeline, uploader, .. } = Self::running(&mut self.running)?;
        let Some(&Prerequisites { tensors, chunks }) = self.needs.get(self.done) else {
            return pipeline.next_piece().await.map(|_| None);
        };
        assert!(self.given >= tensors, "the wanted tensors are given before the next is awaited");
        while self.arrived < chunks {
            pipeline.next_piece().await?.ok_or_else(Error::cancelled)?;
            self.arrived += 1;
        }
        let info = self.tensors[self.done].clone();
        uploader.targets.send_modify(|targets| targets[self.done] = None);
        pipeline.meter.handed_out(info.nbytes());
        self.done += 1;
        self.ahead -= info.nbytes();
        Ok(Some(info))
    }

    fn running(running: &mut Option<ProcessBound<RunningUpload>>) -> Result<&mut RunningUpload> {
        let forked =
            || Error::invalid("this load has ended, or was started before the process forked", "start a new one");
        running.as_mut().and_then(ProcessBound::get_mut).ok_or_else(forked)
    }
}

/// Works out each tensor's prerequisites. A span is copied only when the tensors of all its chunks have memory, and
/// spans arrive in order.
fn prerequisites(spans: &[Span], mut places: &[ChunkPlace], tensor_count: usize) -> Vec<Prerequisites> {
    let mut needs = vec![Prerequisites::default(); tensor_count];
    let mut so_far = Prerequisites::default();
    for span in spans {
        let span_places = places.split_off(..span.tensors().count()).unwrap_or_default();
        so_far.tensors = span_places.iter().map(|place| place.tensor + 1).fold(so_far.tensors, usize::max);
        for place in span_places {
            so_far.chunks += 1;
            needs[place.tensor] = so_far;
        }
    }
    needs
}
