//! Decides where GPUDirect Storage is really there, and reads through it.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::cufile::{CuFile, Registered};
use super::driver::{DeviceTarget, Gpu};
use crate::base::env;
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::memory::lock;
use crate::base::text::shown;
use crate::request::options::Gds;
use crate::store::local::OpenFile;
use crate::store::{Medium, Object};

/// The `statfs` magic numbers of ext4, XFS, Lustre, WekaFS, NFS, GPFS and BeeGFS, each with the bits of
/// `CUfileDriverStatusFlags` of which one must be set.
const FILE_SYSTEMS: [(u32, u32); 7] = [
    (0xEF53, BLOCK_DEVICES),
    (0x5846_5342, BLOCK_DEVICES),
    (0x0BD0_0BD0, 1 << 0),
    (0x1803_1977, 1 << 1),
    (0x6969, 1 << 2),
    (0x4750_4653, 1 << 3),
    (0x1983_0326, 1 << 9),
];
const BLOCK_DEVICES: u32 = 1 << 4 | 1 << 5 | 1 << 6 | 1 << 7 | 1 << 8 | 1 << 11;
const KERNEL_MODULE: &str = "/proc/driver/nvidia-fs/version";
const MAPPED: &str = "the tensors are in memory that is mapped piece by piece, as with `expandable_segments`";

/// Starts cuFile, or says why it could only fall back to reading through host memory.
pub(super) fn start(gpu: &Gpu, mode: Gds) -> Result<Arc<CuFile>, String> {
    let allocator = [env::PYTORCH_ALLOC_CONF, env::PYTORCH_CUDA_ALLOC_CONF].map(|name| name.text().unwrap_or_default());
    if allocator.concat().replace(' ', "").contains("expandable_segments:True") {
        return Err(MAPPED.into());
    }
    if env::CUFILE_FORCE_COMPAT_MODE.is_on() {
        return Err("CUFILE_FORCE_COMPAT_MODE is set".into());
    }
    // Starting cuFile is slow and leaves a log, which a machine that plainly lacks it should be spared.
    if mode == Gds::Auto && !Path::new(KERNEL_MODULE).exists() && !env::CUFILE_USE_PCIP2PDMA.is_on() {
        return Err("the nvidia-fs kernel module is not loaded".into());
    }
    let cufile = gpu.with_context(CuFile::open).map_err(|error| error.message().to_owned())??;
    if cufile.supported == 0 { Err("cuFile has only its compatibility mode here".into()) } else { Ok(cufile) }
}

/// Registers a file with cuFile, or says why not. `file` is `None` if it could not be opened for direct I/O.
pub(super) fn register(gpu: &Gpu, cufile: &Arc<CuFile>, file: Option<File>) -> Result<Registered, String> {
    let file = file.ok_or("the file's mount does not offer direct I/O")?;
    let kind = rustix::fs::fstatfs(&file).map_or(0, |mount| mount.f_type as u32);
    if !FILE_SYSTEMS.iter().any(|&(known, bits)| known == kind && cufile.supported & bits != 0) {
        return Err("cuFile has only its compatibility mode for the file's storage".into());
    }
    gpu.with_context(|| Registered::new(cufile, file)).map_err(|error| error.message().to_owned())?
}

fn unavailable(why: &str) -> Error {
    let hint = "set `gds` to auto, or see `weightlift doctor SOURCE` and NVIDIA's `gdscheck -p`";
    Error::new(ErrorCode::Device, format!("GPUDirect Storage cannot be used: {}", shown(why)), hint)
}

/// Reads one load's files through GPUDirect Storage.
pub(super) struct GdsReader {
    gpu: Arc<Gpu>,
    cufile: Arc<CuFile>,
    /// Whether `gds` is on, so that a failure ends the load and nothing falls back to the pinned buffers.
    is_required: bool,
    /// Set by the first failure, after which no more reads are tried.
    given_up: AtomicBool,
    /// Loads go through files in order, so only the latest is kept.
    latest: Mutex<Option<Arc<DirectFile>>>,
}

struct DirectFile {
    object: Arc<Object>,
    open: OpenFile,
    registered: Registered,
}

impl GdsReader {
    /// Returns `None` if the load is to use pinned buffers. `obstacle` is a reason why this load cannot use GDS.
    pub(super) fn new(gpu: &Arc<Gpu>, mode: Gds, obstacle: Option<&str>) -> Result<Option<Self>> {
        if mode == Gds::Off {
            return Ok(None);
        }
        let gpu = Arc::clone(gpu);
        let is_required = mode == Gds::On;
        match obstacle.map_or_else(|| start(&gpu, mode), |why| Err(why.into())) {
            Ok(cufile) => Ok(Some(Self { gpu, cufile, is_required, given_up: false.into(), latest: Mutex::default() })),
            Err(why) if is_required => Err(unavailable(&why)),
            Err(_) => Ok(None),
        }
    }

    /// Whether to try GPUDirect Storage for bytes on this medium.
    pub(super) fn suits(&self, medium: Medium) -> bool {
        self.is_required || medium == Medium::Disk && !self.given_up.load(Relaxed)
    }

    /// Returns whether the bytes are there. If not, they are to be read the usual way.
    ///
    /// # Safety
    /// The target must stay allocated until this returns.
    #[allow(unsafe_code)]
    pub(super) unsafe fn read(
        &self,
        object: &Arc<Object>,
        range: Range<u64>,
        target: &DeviceTarget,
        offset: u64,
    ) -> Result<bool> {
        let read = || {
            let file = match self.file(object)? {
                Ok(_) if !self.gpu.is_plain(target.address) => return Ok(Err(MAPPED.into())),
                Ok(file) => file,
                Err(why) => return Ok(Err(why)),
            };
            // cuFile knows nothing of streams, so the memory's earlier use must really have ended.
            target.ready.wait()?;
            // SAFETY: the caller vouches for the target, and no other chunk has these bytes of it.
            let read = self.gpu.with_context(|| unsafe { file.registered.read(range, target.address, offset) })?;
            file.open.check_unchanged().map(|()| read)
        };
        match read()? {
            Err(why) if self.is_required => Err(unavailable(&why)),
            outcome => Ok(outcome.map_err(|_| self.given_up.store(true, Relaxed)).is_ok()),
        }
    }

    fn file(&self, object: &Arc<Object>) -> Result<Result<Arc<DirectFile>, String>> {
        let mut latest = lock(&self.latest);
        if let Some(file) = latest.as_ref().filter(|file| Arc::ptr_eq(&file.object, object)) {
            return Ok(Ok(Arc::clone(file)));
        }
        let open = OpenFile::of(object)?;
        let registered = register(&self.gpu, &self.cufile, open.direct().and_then(|file| file.try_clone().ok()));
        let file = |registered| Arc::new(DirectFile { object: Arc::clone(object), open, registered });
        Ok(registered.map(|registered| Arc::clone(latest.insert(file(registered)))))
    }
}
