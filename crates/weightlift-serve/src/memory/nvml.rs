//! The NVIDIA GPUs, as the driver's management library shows them. It is loaded at run time, and makes no CUDA context.

use std::time::Duration;

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use tokio::sync::Mutex;

use crate::env;

/// A broken GPU can hold a call for ever.
const PATIENCE: Duration = Duration::from_secs(20);

/// Kept open, since starting it takes seconds where no other program keeps the driver awake.
static NVML: Mutex<Option<Nvml>> = Mutex::const_new(None);

/// A whole GPU, or a MIG instance.
#[derive(Clone)]
pub(crate) struct Gpu {
    /// For `CUDA_VISIBLE_DEVICES`. It is a number where one will do, since vLLM copes best with those.
    pub(crate) name: String,
    /// That of the whole GPU.
    index: u32,
    uuid: String,
    pub(crate) memory: GpuMemory,
    /// Each process's id and bytes.
    pub(super) processes: Vec<(u32, u64)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GpuMemory {
    Own {
        free: u64,
        total: u64,
    },
    /// It uses the host's.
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

fn all(nvml: &Nvml) -> Option<Vec<Gpu>> {
    let (count, mut all) = (nvml.device_count().ok()?, Vec::new());
    for index in 0..count {
        let device = nvml.device_by_index(index).ok();
        let Some(divided) = device.as_ref().filter(|device| device.mig_mode().is_ok_and(|mode| mode.current == 1))
        else {
            all.push(Gpu::read(index, device.as_ref()));
            continue;
        };
        // The slots have gaps, and a container sees only its own instances.
        let slots = 0..divided.mig_device_count().unwrap_or(0);
        let instances: Vec<_> = slots.filter_map(|slot| divided.mig_device_by_index(slot).ok()).collect();
        for gpu in instances.iter().map(|instance| Gpu::read(index, Some(instance))) {
            let is_alone = count == 1 && instances.len() == 1;
            all.push(if is_alone { gpu } else { Gpu { name: gpu.uuid.clone(), ..gpu } });
        }
    }
    Some(all)
}

/// Those that this process may use, in the order of `CUDA_VISIBLE_DEVICES`. `None` if NVML is absent or has failed.
pub(crate) async fn gpus() -> Option<Vec<Gpu>> {
    let ask = async {
        let mut nvml = NVML.lock().await;
        let read = move || {
            *nvml = nvml.take().or_else(|| Nvml::init().ok());
            all(nvml.as_ref()?)
        };
        tokio::task::spawn_blocking(read).await.ok()?
    };
    let all = tokio::time::timeout(PATIENCE, ask).await.ok()??;
    let Ok(visible) = std::env::var(env::VISIBLE_GPUS) else { return Some(all) };
    let find = |name: &str| match name.parse::<u32>() {
        // Of a divided GPU, CUDA takes the first instance.
        Ok(index) => all.iter().find(|gpu| gpu.index == index),
        Err(_) => all.iter().find(|gpu| name.len() > 4 && gpu.uuid.starts_with(name)),
    };
    Some(visible.split(',').map(str::trim).map_while(find).cloned().collect())
}
