//! Takes a load's bytes on to a GPU.
//!
//! Tensors are cut into chunks, which the usual pipeline reads into a ring of pinned buffers. Each buffer is then
//! copied to the GPU, and reused when that copy has ended. The driver is loaded at run time.

mod chunks;
mod cufile;
pub(crate) mod doctor;
mod driver;
mod gds;
mod numa;
mod ring;
mod tensor;
mod upload;
mod uploader;

pub(crate) use driver::Gpu;
pub(crate) use numa::NumaNode;
pub use tensor::{CudaTensor, CudaTensors};
pub use upload::Upload;
