//! The few calls of cuFile that a load makes.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::driver::library;

const OPAQUE_FD: c_int = 1;
const ALREADY_OPEN: c_int = 5026;

#[repr(C)]
struct CuFileStatus {
    cufile: c_int,
    cuda: c_int,
}

#[repr(C)]
struct Description {
    kind: c_int,
    /// A union with a pointer, of which the descriptor is the first half.
    descriptor: [usize; 1],
    operations: usize,
}

#[repr(C)]
#[derive(Default)]
struct DriverProperties {
    version: [c_uint; 2],
    sizes: [usize; 2],
    supported: c_uint,
    /// The fields that are not needed, and room for those that later versions add.
    rest: [[c_uint; 16]; 8],
}

library!(Api from "libcufile.so.0" {
    cuFileDriverOpen() -> CuFileStatus;
    cuFileDriverGetProperties(*mut DriverProperties) -> CuFileStatus;
    cuFileHandleRegister(*mut usize, *mut Description) -> CuFileStatus;
    cuFileHandleDeregister(usize) -> ();
    cuFileRead(usize, u64, usize, i64, i64) -> isize;
});

/// The loaded cuFile library. Its errors are clauses that follow "GPUDirect Storage cannot be used:".
pub(super) struct CuFile {
    api: Api,
    /// A bit for each kind of storage that the kernel's side can read from. In compatibility mode there is none.
    pub(super) supported: u32,
}

impl CuFile {
    /// The session is never closed, since other libraries in the process may share it.
    pub(super) fn open() -> Result<Arc<Self>, String> {
        let api = Api::load().map_err(|_| "libcufile.so.0 cannot be loaded")?;
        let mut properties = DriverProperties::default();
        // SAFETY: the pointer is valid for the call.
        let status = unsafe {
            match (api.cuFileDriverOpen)().cufile {
                0 | ALREADY_OPEN => (api.cuFileDriverGetProperties)(&mut properties).cufile,
                status => status,
            }
        };
        if status != 0 {
            return Err(format!("cuFile cannot start (error {status})"));
        }
        Ok(Arc::new(Self { api, supported: properties.supported }))
    }
}

/// A file that cuFile can read.
pub(super) struct Registered {
    cufile: Arc<CuFile>,
    handle: usize,
    _file: File,
}

impl Registered {
    /// `file` was opened for direct I/O.
    pub(super) fn new(cufile: &Arc<CuFile>, file: File) -> Result<Self, String> {
        let descriptor = [file.as_raw_fd().cast_unsigned() as usize];
        let mut handle = 0;
        let mut description = Description { kind: OPAQUE_FD, descriptor, operations: 0 };
        // SAFETY: the pointers are valid for the call, and the file stays open as long as the handle.
        match unsafe { (cufile.api.cuFileHandleRegister)(&mut handle, &mut description) }.cufile {
            0 => Ok(Self { cufile: Arc::clone(cufile), handle, _file: file }),
            status => Err(format!("cuFile does not take the file (error {status})")),
        }
    }

    /// Reads `range` to `offset` bytes past `base`. It is in no stream, and has ended when it returns.
    ///
    /// # Safety
    /// That must be memory on the GPU whose context is current, and nothing else may be using it.
    pub(super) unsafe fn read(&self, mut range: Range<u64>, base: u64, mut offset: u64) -> Result<(), String> {
        while !range.is_empty() {
            let len = (range.end - range.start) as usize;
            let start = range.start.cast_signed();
            // SAFETY: the caller vouches for the memory.
            match unsafe { (self.cufile.api.cuFileRead)(self.handle, base, len, start, offset.cast_signed()) } {
                -1 => return Err(format!("a read failed: {}", std::io::Error::last_os_error())),
                0 => return Err("the file ended early".into()),
                status @ ..0 => return Err(format!("a read failed (cuFile's error {})", -status)),
                read => (range.start, offset) = (range.start + read as u64, offset + read as u64),
            }
        }
        Ok(())
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle, and no read is under way.
        unsafe { (self.cufile.api.cuFileHandleDeregister)(self.handle) };
    }
}
