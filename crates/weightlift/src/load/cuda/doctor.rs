//! What `weightlift doctor` says about GPUs.
#![allow(unsafe_code)]

use std::path::Path;
use std::sync::Arc;

use super::driver::{Allocation, Copy, Event, Gpu, NO_DRIVER, Queue};
use super::ring::Ring;
use super::{NumaNode, gds};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::{Size, shown};
use crate::request::options::Gds;
use crate::store::local;

/// Why there is no GPU to examine, or `None` if there is one or if the driver has failed.
pub(crate) fn why_absent() -> Option<&'static str> {
    match Gpu::count() {
        Ok(0) => Some("the driver sees no GPU"),
        Err(error) if error.message() == NO_DRIVER => Some(NO_DRIVER),
        _ => None,
    }
}

/// Each topic, and what was found about it. `file` is a local file to try GPUDirect Storage on.
pub(crate) fn diagnose(file: Option<&Path>, mode: Gds) -> Vec<(&'static str, Result<String>)> {
    let count = match Gpu::count() {
        Ok(count) => count,
        Err(error) => return vec![("cuda", Err(error))],
    };
    let mut findings = Vec::new();
    let mut path = None;
    for index in 0..count {
        let examined = Gpu::open(index).and_then(|gpu| {
            path.get_or_insert_with(|| path_taken(&gpu, file, mode));
            examine(&gpu)
        });
        findings.push(("cuda", examined));
    }
    findings.extend(path.map(|path| ("GPU path", Ok(path))));
    findings
}

/// Describes the GPU, after copying random bytes to it and back.
fn examine(gpu: &Arc<Gpu>) -> Result<String> {
    let free = Size(gpu.free_memory()?);
    let node = NumaNode::of(gpu);
    let mut pinned = Ring::new(gpu, node.clone(), 8 << 20).pin()?;
    fastrand::fill(pinned.block.as_mut());
    let len = pinned.block.as_ref().len();
    let memory = Allocation::new(gpu, len)?;
    // SAFETY: zero is the default stream, and the memory has `len` bytes and outlives the copy.
    unsafe {
        Queue::new(gpu)?.send(&pinned, &[Copy { from: 0..len, to: memory.address, ready: &Event::after(gpu, 0)? }])
    }?;
    if memory.read()? != pinned.block.as_ref() {
        let message = format!("bytes that were copied to cuda:{} came back changed", gpu.index);
        return Err(Error::new(ErrorCode::Device, message, "do not use it; look for its faults in `nvidia-smi -q`"));
    }
    let node = node.map(|node| format!(", on NUMA node {}", node.number)).unwrap_or_default();
    Ok(format!(
        "cuda:{} is {}, with {free} free{node}; a round trip gave the same bytes",
        gpu.index,
        shown(&gpu.name())
    ))
}

fn path_taken(gpu: &Gpu, file: Option<&Path>, mode: Gds) -> String {
    let tried = match (mode, file) {
        (Gds::Off, _) => Err("`gds` is off".into()),
        (_, None) => gds::start(gpu, mode).map(|_| "storage that supports it".into()),
        (_, Some(file)) => gds::start(gpu, mode)
            .and_then(|cufile| gds::register(gpu, &cufile, local::open_direct(file)))
            .map(|_| shown(&file.to_string_lossy())),
    };
    match tried {
        Ok(place) => format!("GPUDirect Storage for {place}; pinned buffers for cached and remote files"),
        Err(why) => format!("pinned buffers, and not GPUDirect Storage, since {why}"),
    }
}
