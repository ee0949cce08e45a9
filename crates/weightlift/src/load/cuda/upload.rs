//! A load to a GPU, whose caller supplies the memory there as it goes.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::NumaNode;
use super::chunks::{self, DIRECT, Place};
use super::driver::{DeviceTarget, Event, Gpu};
use super::gds::GdsReader;
use super::ring::Ring;
use super::uploader::Uploader;
use crate::base::error::{Error, Result};
use crate::base::memory::SECTOR;
use crate::base::runtime::{ProcessBound, blocking};
use crate::load::pipeline::{Load, Pipeline, Purpose};
use crate::load::plan::{self, Sizes, Span, WantedTensor};
use crate::request::options::Verify;
use crate::request::tensor::TensorInfo;
use crate::store::Medium;

/// No part of the stable interface. The caller repeats: allocate what is `wanted`, `give` it, and await `next`.
///
/// Dropping it blocks until no write to that memory is under way.
pub struct Upload {
    tensors: Vec<TensorInfo>,
    /// For each tensor, how many must have memory before it can be whole, and how many chunks must have arrived.
    needs: Vec<(usize, usize)>,
    /// The most bytes that are given ahead of what has been handed out.
    limit: u64,
    ahead: u64,
    given: usize,
    arrived: usize,
    done: usize,
    running: Option<ProcessBound<RunningUpload>>,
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
        let (mode, checked) = (load.settings.gds, Arc::clone(&load.reader.plan));
        let hashes = checked.verify == Verify::Everything || !checked.hashed.is_empty();
        let limit = if keeps { u64::MAX } else { load.settings.memory_limit };
        // Half is for the ring, and half for what must be decoded on its way there.
        load.settings.memory_limit = load.settings.memory_limit.div_ceil(2);
        let ring = Ring::new(&gpu, node, load.settings.memory_limit);

        let is_remote = tensors.iter().any(|info| info.object().usual_medium() == Medium::Network);
        let obstacle = [(is_remote, "the files are not local"), (hashes, "`verify` needs the bytes on the host")];
        let (obstacle, opened) = (obstacle.into_iter().find_map(|(holds, why)| holds.then_some(why)), Arc::clone(&gpu));
        let direct = load.threads.spawn(blocking(move || GdsReader::new(&opened, mode, obstacle))).await??;

        let most = (ring.size - SECTOR) as u64;
        let (chunks, places) = chunks::cut(&tensors, most, direct.is_some(), &checked);
        let sizes = Sizes { most, gathered: most, alone: if direct.is_some() { DIRECT } else { u64::MAX } };
        let wanted = chunks.into_iter().map(|info| WantedTensor { info, destination: None });
        let spans = plan::spans(wanted.collect(), sizes, |object| checked.checks(object));
        let needs = needs(&spans, &places, tensors.len());

        let uploader = Uploader::new(&gpu, ring, direct, places)?;
        let pipeline = load.run(spans, Purpose::Upload { buffer: most }, Some(Arc::clone(&uploader) as _))?;
        let running = Some(ProcessBound::new(RunningUpload { pipeline, uploader, gpu }));
        Ok(Self { tensors, needs, limit, ahead: 0, given: 0, arrived: 0, done: 0, running })
    }

    /// Asks for at most this much of the GPU's memory ahead. Reads still run as far ahead as the pinned buffers allow.
    pub fn limit_ahead(&mut self, bytes: u64) {
        self.limit = self.limit.min(bytes);
    }

    /// The next tensors that should be given memory now.
    pub fn wanted(&self) -> &[TensorInfo] {
        let (needed, mut ahead) = (self.needs.get(self.done).map_or(0, |(tensors, _)| *tensors), self.ahead);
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
            (self.running, self.given) = (None, self.tensors.len());
        }
        next
    }

    async fn advance(&mut self) -> Result<Option<TensorInfo>> {
        let RunningUpload { pipeline, uploader, .. } = Self::running(&mut self.running)?;
        let Some(&(tensors, chunks)) = self.needs.get(self.done) else {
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
        (self.done, self.ahead) = (self.done + 1, self.ahead - info.nbytes());
        Ok(Some(info))
    }

    fn running(running: &mut Option<ProcessBound<RunningUpload>>) -> Result<&mut RunningUpload> {
        let forked =
            || Error::invalid("this load has ended, or was started before the process forked", "start a new one");
        running.as_mut().and_then(ProcessBound::get_mut).ok_or_else(forked)
    }
}

/// A span is copied only when all its chunks have their targets, and spans arrive in order.
fn needs(spans: &[Span], mut places: &[Place], tensors: usize) -> Vec<(usize, usize)> {
    let (mut needs, mut reach) = (vec![(0, 0); tensors], (0, 0));
    for span in spans {
        let own = places.split_off(..span.tensors().count()).unwrap_or_default();
        reach.0 = own.iter().map(|place| place.tensor + 1).fold(reach.0, usize::max);
        for place in own {
            reach.1 += 1;
            needs[place.tensor] = reach;
        }
    }
    needs
}
