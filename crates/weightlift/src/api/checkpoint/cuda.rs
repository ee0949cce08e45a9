//! The ways to read a checkpoint to a GPU.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::Checkpoint;
use crate::api::files::Caching;
use crate::base::error::Result;
use crate::base::runtime::blocking;
use crate::load::cuda::{CudaTensor, CudaTensors, Gpu, NumaNode, Upload};
use crate::load::pipeline;
use crate::request::options::LoadOptions;
use crate::request::tensor::TensorInfo;

/// These need NVIDIA's driver at run time, and nothing at build time. They are experimental: see docs/gpu.md.
impl Checkpoint {
    /// Reads the tensors to the GPU of this index, in file order, after checking that they fit.
    pub fn load_cuda(&self, gpu: u32, options: &LoadOptions) -> Result<Vec<CudaTensor>> {
        pollster::block_on(self.allocating_upload(gpu, options, true))?.collect()
    }

    /// Starts reading the tensors to a GPU, no further ahead of the caller than `memory_limit`.
    pub fn stream_cuda(&self, gpu: u32, options: &LoadOptions) -> Result<CudaTensors> {
        pollster::block_on(self.stream_cuda_async(gpu, options))
    }

    /// [`Checkpoint::stream_cuda`] for async code.
    pub async fn stream_cuda_async(&self, gpu: u32, options: &LoadOptions) -> Result<CudaTensors> {
        self.allocating_upload(gpu, options, false).await
    }

    /// [`Checkpoint::slice`], to a GPU.
    pub fn slice_cuda(&self, gpu: u32, name: &str, ranges: &[Range<u64>], options: &LoadOptions) -> Result<CudaTensor> {
        Ok(self.load_cuda(gpu, &options.for_slice(name, ranges)?)?.remove(0))
    }

    /// [`Checkpoint::read_into`], for the caller's memory on a GPU. Each buffer is a range of `CUdeviceptr`s.
    ///
    /// No write starts until the work already queued on `stream` is done, and none is under way when this returns.
    ///
    /// # Safety
    /// The buffers must be allocated in that GPU's primary context, must not overlap, and must be left alone until this
    /// returns. `stream` must be a `CUstream` of that context, or zero for its default stream.
    #[allow(unsafe_code)]
    pub unsafe fn read_into_cuda<'a>(
        &self,
        gpu: u32,
        buffers: impl IntoIterator<Item = (&'a str, Range<u64>)>,
        stream: usize,
        options: &LoadOptions,
    ) -> Result<()> {
        let buffers: Vec<_> = buffers.into_iter().collect();
        let tensors = self.selected(&options.for_names(buffers.iter().map(|(name, _)| *name)))?;
        pipeline::check_buffers(
            &tensors,
            buffers.iter().map(|(name, range)| (*name, range.end.saturating_sub(range.start))),
        )?;
        let starts: HashMap<_, _> = buffers.into_iter().map(|(name, range)| (name, range.start)).collect();
        let addresses: Vec<_> = tensors.iter().map(|info| starts[info.name()]).collect();
        pollster::block_on(async {
            let (mut upload, _) = self.start_upload(gpu, tensors, options, true).await?;
            // SAFETY: the lengths were checked, the caller vouches for the rest, and `upload` ends here.
            unsafe { upload.give(&addresses, stream) }?;
            while upload.next().await?.is_some() {}
            Ok(())
        })
    }

    /// Starts a load to a GPU, for which the caller allocates the memory.
    ///
    /// If the caller `keeps` every tensor, it is asked for all their memory at once.
    #[doc(hidden)]
    pub async fn upload(&self, gpu: u32, options: &LoadOptions, keeps: bool) -> Result<Upload> {
        Ok(self.start_upload(gpu, self.selected(options)?, options, keeps).await?.0)
    }

    /// Starts a load to a GPU, for which the library allocates the memory.
    async fn allocating_upload(&self, gpu: u32, options: &LoadOptions, keeps: bool) -> Result<CudaTensors> {
        let (upload, gpu) = self.start_upload(gpu, self.selected(options)?, options, keeps).await?;
        Ok(CudaTensors::new(upload, gpu))
    }

    /// Opens the GPU of this index and starts reading `tensors` for it, on threads of its NUMA node if that is known.
    async fn start_upload(
        &self,
        index: u32,
        tensors: Vec<TensorInfo>,
        options: &LoadOptions,
        keeps: bool,
    ) -> Result<(Upload, Arc<Gpu>)> {
        let connection = self.source_files.connection().await?;
        let open = move || Gpu::open(index).map(|gpu| (NumaNode::of(&gpu), gpu));
        let (node, gpu) = connection.threads.spawn(blocking(open)).await??;
        // Connections belong to the threads that made them, so readers near the GPU need their own.
        let connection = match node.clone().filter(|node| !node.cpus.is_empty()) {
            Some(node) => self.source_files.connect(Some(node)).await?,
            None => connection,
        };
        let load = self.prepare_on(connection, &tensors, options, Caching::BestEffort).await?;
        Ok((Upload::start(load, Arc::clone(&gpu), node, tensors, keeps).await?, gpu))
    }
}
