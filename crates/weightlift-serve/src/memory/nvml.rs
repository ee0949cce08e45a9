//! The NVIDIA GPUs, as the driver's management library shows them. It is loaded at run time, and makes no CUDA context.

use std::time::Duration;

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use tokio::sync::Mutex;

use crate::env;

/// A broken GPU can block a call for ever.
const NVML_TIMEOUT: Duration = Duration::from_secs(20);

/// Kept open, since starting it takes seconds where no other program keeps the driver awake.
static NVML: Mutex<Option<Nvml>> = Mutex::const_new(None);

/// A whole GPU, or a MIG instance.
#[derive(Clone)]
pub(crate) struct Gpu {
    /// Its name in `CUDA_VISIBLE_DEVICES`. This is a number where possible, since engines handle those best, and a
    /// UUID otherwise.
    pub(crate) name: String,
    /// NVML's index of the whole GPU.
    index: u32,
    uuid: String,
    pub(crate) memory: GpuMemory,
    /// Each process's id and bytes.
    pub(super) processes: Vec<(u32, u64)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GpuMemory {
    /// It has memory of its own, of so many bytes.
    Own {
        free: u64,
        total: u64,
    },
    /// It shares the host's memory.
    Unified,
    Unreadable,
}

impl Gpu {
    fn read(index: u32, device: Option<&Device<'_>>) -> Self {
        let memory = match device.map(Device::memory_info) {
            Some(Ok(info)) if info.total > 0 => GpuMemory::Own { free: info.free, total: info.total },
            Some(Ok(_) | Err(NvmlError::NotSupported)) => GpuMemory::Unified,
            _ => GpuMemory::Unreadable,
        };
        let processes = device.and_then(|device| device.running_compute_processes().ok()).into_iter().flatten();
        let processes = processes.filter_map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some((process.pid, bytes)),
            UsedGpuMemory::Unavailable => None,
        });
        let uuid = device.and_then(|device| device.uuid().ok()).unwrap_or_default();
        Self { name: index.to_string(), index, uuid, memory, processes: processes.collect() }
    }
}

/// Every GPU on the machine. One that MIG divides is listed as its instances.
fn all_gpus(nvml: &Nvml) -> Option<Vec<Gpu>> {
    let count = nvml.device_count().ok()?;
    let mut all = Vec::new();
    for index in 0..count {
        let device = nvml.device_by_index(index).ok();
        let Some(mig_device) = device.as_ref().filter(|device| device.mig_mode().is_ok_and(|mode| mode.current == 1))
        else {
            all.push(Gpu::read(index, device.as_ref()));
            continue;
        };
        // The slots have gaps, and a container sees only its own instances.
        let slots = 0..mig_device.mig_device_count().unwrap_or(0);
        let instances: Vec<_> = slots.filter_map(|slot| mig_device.mig_device_by_index(slot).ok()).collect();
        for gpu in instances.iter().map(|instance| Gpu::read(index, Some(instance))) {
            let is_alone = count == 1 && instances.len() == 1;
            all.push(if is_alone { gpu } else { Gpu { name: gpu.uuid.clone(), ..gpu } });
        }
    }
    Some(all)
}

/// The GPUs that this process may use, in the order of `CUDA_VISIBLE_DEVICES`.
///
/// Returns `None` if NVML is absent or has failed.
pub(crate) async fn gpus() -> Option<Vec<Gpu>> {
    let ask = async {
        let mut nvml = NVML.lock().await;
        let read = move || {
            *nvml = nvml.take().or_else(|| Nvml::init().ok());
            all_gpus(nvml.as_ref()?)
        };
        tokio::task::spawn_blocking(read).await.ok()?
    };
    let all = tokio::time::timeout(NVML_TIMEOUT, ask).await.ok()??;
    let Ok(visible) = std::env::var(env::VISIBLE_GPUS) else { return Some(all) };
    let find = |name: &str| match name.parse::<u32>() {
        // Given the index of a GPU that MIG divides, CUDA takes its first instance.
        Ok(index) => all.iter().find(|gpu| gpu.index == index),
        Err(_) => all.iter().find(|gpu| name.len() > 4 && gpu.uuid.starts_with(name)),
    };
    Some(visible.split(',').map(str::trim).map_while(find).cloned().collect())
}
