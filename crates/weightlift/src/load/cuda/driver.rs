//! The few calls of CUDA's driver API that a load makes, each in the device's primary context.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::Arc;

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::{Size, count};

/// A context, stream or event. They are pointers that any thread may use.
type Handle = usize;
type Status = c_int;

const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALIZED: Status = 3;
const NO_DEVICE: Status = 100;
const STREAM_NON_BLOCKING: c_uint = 1;
/// Waiting for it sleeps rather than spins, and it takes no times.
const EVENT_BLOCKING_UNTIMED: c_uint = 1 | 2;
const POINTER_IS_LEGACY_IPC_CAPABLE: c_int = 10;

/// Declares a table of functions, and a `load` that finds them in a library.
macro_rules! library {
    ($table:ident from $file:literal { $($name:ident($($argument:ty),*) -> $result:ty;)* }) => {
        #[allow(non_snake_case)]
        struct $table {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            fn load() -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the library is NVIDIA's, the signatures are those in its header, and it is never unloaded.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(libloading::Library::new($file)?);
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* })
                }
            }
        }
    };
}
pub(super) use library;

library!(Api from "libcuda.so.1" {
    cuInit(c_uint) -> Status;
    cuGetErrorName(Status, *mut *const c_char) -> Status;
    cuDeviceGetCount(*mut c_int) -> Status;
    cuDeviceGet(*mut c_int, c_int) -> Status;
    cuDeviceGetName(*mut c_char, c_int, c_int) -> Status;
    cuDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> Status;
    cuDevicePrimaryCtxRetain(*mut Handle, c_int) -> Status;
    cuDevicePrimaryCtxRelease_v2(c_int) -> Status;
    cuCtxPushCurrent_v2(Handle) -> Status;
    cuCtxPopCurrent_v2(*mut Handle) -> Status;
    cuMemGetInfo_v2(*mut usize, *mut usize) -> Status;
    cuMemAlloc_v2(*mut u64, usize) -> Status;
    cuMemFree_v2(u64) -> Status;
    cuMemHostRegister_v2(*mut c_void, usize, c_uint) -> Status;
    cuMemHostUnregister(*mut c_void) -> Status;
    cuPointerGetAttribute(*mut c_void, c_int, u64) -> Status;
    cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle) -> Status;
    cuMemcpyDtoH_v2(*mut c_void, u64, usize) -> Status;
    cuStreamCreate(*mut Handle, c_uint) -> Status;
    cuStreamDestroy_v2(Handle) -> Status;
    cuStreamSynchronize(Handle) -> Status;
    cuStreamWaitEvent(Handle, Handle, c_uint) -> Status;
    cuEventCreate(*mut Handle, c_uint) -> Status;
    cuEventDestroy_v2(Handle) -> Status;
    cuEventRecord(Handle, Handle) -> Status;
    cuEventSynchronize(Handle) -> Status;
});

pub(super) const NO_DRIVER: &str = "there is no CUDA driver: libcuda.so.1 cannot be loaded";

impl Api {
    /// Also returns the number of GPUs.
    fn start() -> Result<(Self, u32)> {
        let api = Self::load().map_err(|_| {
            let hint = "install NVIDIA's driver; in a container, give it the GPU, as `docker run --gpus all` does";
            Error::new(ErrorCode::Device, NO_DRIVER, hint)
        })?;
        let mut found = 0;
        // SAFETY: the pointer is valid for the call.
        let status = unsafe {
            Some((api.cuInit)(0)).filter(|&status| status != 0).unwrap_or_else(|| (api.cuDeviceGetCount)(&mut found))
        };
        let hint = match status {
            0 | NO_DEVICE => return Ok((api, found.cast_unsigned())),
            NOT_INITIALIZED => "a child that was forked after CUDA started cannot use it; start children with `spawn`",
            _ => "check that `nvidia-smi` works here",
        };
        Err(Error::new(ErrorCode::Device, format!("CUDA cannot start: {}", api.name_of(status)), hint))
    }

    fn name_of(&self, status: Status) -> String {
        let mut name = std::ptr::null();
        // SAFETY: on success, `name` points to a static string.
        let name = unsafe { ((self.cuGetErrorName)(status, &mut name) == 0).then(|| CStr::from_ptr(name)) };
        name.map_or(format!("error {status}"), |name| name.to_string_lossy().into())
    }
}

/// One GPU, with a hold on its primary context, which is the one that torch uses.
pub(crate) struct Gpu {
    api: Api,
    pub(super) index: u32,
    device: c_int,
    context: Handle,
}

/// Calls a function of the driver in the GPU's context. Each use says why its arguments are sound.
macro_rules! call {
    ($gpu:expr, $name:ident($($argument:expr),*)) => {
        $gpu.with_context(|| ($gpu.api.$name)($($argument),*)).and_then(|status| $gpu.check(stringify!($name), status))
    };
}

impl Gpu {
    pub(super) fn count() -> Result<u32> {
        Ok(Api::start()?.1)
    }

    /// It blocks, for as long as a second if nothing in the process has used the GPU yet.
    pub(crate) fn open(index: u32) -> Result<Arc<Self>> {
        let (api, found) = Api::start()?;
        if index >= found {
            let message = format!("there is no cuda:{index}: this process sees {}", count(found as usize, "GPU"));
            return Err(Error::new(ErrorCode::Device, message, "GPUs count from zero; check CUDA_VISIBLE_DEVICES"));
        }
        let mut gpu = Self { api, index, device: 0, context: 0 };
        // SAFETY: the pointers are valid for the calls.
        unsafe {
            let status = (gpu.api.cuDeviceGet)(&mut gpu.device, index.cast_signed());
            gpu.check("cuDeviceGet", status)?;
            let status = (gpu.api.cuDevicePrimaryCtxRetain)(&mut gpu.context, gpu.device);
            gpu.check("cuDevicePrimaryCtxRetain", status)?;
        }
        Ok(Arc::new(gpu))
    }

    /// Runs `work` with the context current, and leaves the thread as it was.
    pub(super) fn with_context<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        // SAFETY: the context is retained.
        self.check("cuCtxPushCurrent", unsafe { (self.api.cuCtxPushCurrent_v2)(self.context) })?;
        let result = work();
        // SAFETY: it pops what was just pushed.
        unsafe { (self.api.cuCtxPopCurrent_v2)(&mut 0) };
        Ok(result)
    }

    fn check(&self, call: &str, status: Status) -> Result<()> {
        let (code, hint) = match status {
            0 => return Ok(()),
            OUT_OF_MEMORY => (ErrorCode::OutOfMemory, "see what holds the GPU's memory with `nvidia-smi`"),
            _ => {
                (ErrorCode::Device, "restart the process, and look for the GPU's faults in `nvidia-smi -q` and `dmesg`")
            }
        };
        let index = self.index;
        let call = call.trim_end_matches("_v2");
        Err(Error::new(code, format!("cuda:{index} failed in {call}: {}", self.api.name_of(status)), hint))
    }

    pub(super) fn name(&self) -> String {
        self.text(self.api.cuDeviceGetName)
    }

    pub(super) fn bus_id(&self) -> String {
        self.text(self.api.cuDeviceGetPCIBusId)
    }

    fn text(&self, get: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> Status) -> String {
        let mut text = [0u8; 256];
        // SAFETY: the buffer is longer than the length given.
        unsafe { get(text.as_mut_ptr().cast(), 255, self.device) };
        CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into()
    }

    pub(super) fn free_memory(&self) -> Result<u64> {
        let mut free = 0;
        // SAFETY: the pointers are valid for the call.
        unsafe { call!(self, cuMemGetInfo_v2(&mut free, &mut 0)) }.map(|()| free as u64)
    }

    /// The error for tensors that do not fit.
    pub(super) fn full(&self, what: &str, needed: u64) -> Error {
        let free = Size(self.free_memory().unwrap_or(0));
        let message = format!("{what} {}, but only {free} is free on cuda:{}", Size(needed), self.index);
        Error::new(
            ErrorCode::OutOfMemory,
            message,
            "use `shard`, `select` or a smaller `dtype`, or free the GPU's memory",
        )
    }

    /// Whether the address is in memory from `cuMemAlloc`, rather than mapped piece by piece.
    pub(super) fn is_plain(&self, address: u64) -> bool {
        let mut capable = 0u64;
        // SAFETY: the attribute is no larger than `capable`, and any address may be asked about.
        let asked = unsafe {
            call!(self, cuPointerGetAttribute((&raw mut capable).cast(), POINTER_IS_LEGACY_IPC_CAPABLE, address))
        };
        asked.is_ok() && capable != 0
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.context != 0 {
            // SAFETY: it was retained once, and all that was made in it holds this value.
            unsafe { (self.api.cuDevicePrimaryCtxRelease_v2)(self.device) };
        }
    }
}

/// Memory on the GPU. An empty one has the address zero.
pub(super) struct Allocation {
    pub(super) gpu: Arc<Gpu>,
    pub(super) address: u64,
    len: usize,
}

impl Allocation {
    pub(super) fn new(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        let mut address = 0;
        if len > 0 {
            // SAFETY: the pointer is valid for the call.
            unsafe { call!(gpu, cuMemAlloc_v2(&mut address, len)) }?;
        }
        Ok(Self { gpu: Arc::clone(gpu), address, len })
    }

    pub(super) fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0u8; self.len];
        if self.len > 0 {
            // SAFETY: both sides have `len` bytes, and the copy has ended when the call returns.
            unsafe { call!(self.gpu, cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), self.address, self.len)) }?;
        }
        Ok(bytes)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: this value owns the memory.
            let _ = unsafe { call!(self.gpu, cuMemFree_v2(self.address)) };
        }
    }
}

/// Host memory that the GPU can copy from without the processor's help.
pub(super) struct Pinned {
    gpu: Arc<Gpu>,
    pub(super) block: crate::base::memory::Block,
}

impl Pinned {
    pub(super) fn new(gpu: &Arc<Gpu>, mut block: crate::base::memory::Block) -> Result<Self> {
        let bytes = block.as_mut();
        // SAFETY: the block stays mapped until it has been unregistered.
        let pinned = unsafe { call!(gpu, cuMemHostRegister_v2(bytes.as_mut_ptr().cast(), bytes.len(), 0)) };
        pinned.map_err(|error| error.with_hint("the host could not pin memory; free some, or lower `memory_limit`"))?;
        Ok(Self { gpu: Arc::clone(gpu), block })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it was registered, and `Queue::send` returns only when its copies have ended.
        let _ = unsafe { call!(self.gpu, cuMemHostUnregister(self.block.as_mut().as_mut_ptr().cast())) };
    }
}

/// A point in a stream's work.
pub(super) struct Event {
    gpu: Arc<Gpu>,
    handle: Handle,
}

impl Event {
    /// The end of all that the stream has been given so far.
    ///
    /// # Safety
    /// `stream` must be a stream of the GPU's primary context, or zero for its default one.
    pub(super) unsafe fn after(gpu: &Arc<Gpu>, stream: usize) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the pointer is valid for the call, and the caller vouches for the stream.
        unsafe {
            call!(gpu, cuEventCreate(&mut handle, EVENT_BLOCKING_UNTIMED))?;
            let event = Self { gpu: Arc::clone(gpu), handle };
            call!(gpu, cuEventRecord(handle, stream)).map(|()| event)
        }
    }

    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: the event lives.
        unsafe { call!(self.gpu, cuEventSynchronize(self.handle)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this value owns the event. The driver keeps it for streams that still wait for it.
        let _ = unsafe { call!(self.gpu, cuEventDestroy_v2(self.handle)) };
    }
}

/// A tensor's memory on the GPU, which may be written once `ready` has passed.
#[derive(Clone)]
pub(super) struct DeviceTarget {
    pub(super) address: u64,
    pub(super) ready: Arc<Event>,
}

/// Some bytes of a pinned buffer, and where on the GPU they go once `ready` has passed.
pub(super) struct Copy<'a> {
    pub(super) from: std::ops::Range<usize>,
    pub(super) to: u64,
    pub(super) ready: &'a Event,
}

/// A stream of our own, which waits for no other unless told to.
pub(super) struct Queue {
    gpu: Arc<Gpu>,
    handle: Handle,
}

impl Queue {
    pub(super) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(gpu, cuStreamCreate(&mut handle, STREAM_NON_BLOCKING)) }?;
        Ok(Self { gpu: Arc::clone(gpu), handle })
    }

    /// Makes the copies, and returns only when none is under way, after an error too.
    ///
    /// # Safety
    /// Each destination must be memory on this GPU that stays allocated until then.
    pub(super) unsafe fn send(&self, buffer: &Pinned, copies: &[Copy<'_>]) -> Result<()> {
        let Self { gpu, handle } = self;
        // SAFETY: the sources are pinned and borrowed until the copies have ended, and the caller vouches for the rest.
        unsafe {
            let queue = |copies: &[Copy<'_>]| {
                call!(gpu, cuStreamWaitEvent(*handle, copies[0].ready.handle, 0))?;
                let mut sources = copies.iter().map(|copy| (copy.to, &buffer.block.as_ref()[copy.from.clone()]));
                sources.try_for_each(|(to, from)| {
                    call!(gpu, cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), *handle))
                })
            };
            let queued = copies.chunk_by(|a, b| a.ready.handle == b.ready.handle).try_for_each(queue);
            let ended = queued.and_then(|()| Event::after(gpu, *handle)?.wait());
            ended.inspect_err(|_| drop(call!(gpu, cuStreamSynchronize(*handle))))
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: this value owns the stream.
        let _ = unsafe { call!(self.gpu, cuStreamDestroy_v2(self.handle)) };
    }
}
