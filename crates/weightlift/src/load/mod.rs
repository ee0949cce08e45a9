//! Drives a load: gives each span of the plan its memory and its reads, and hands the tensors out in order.

mod budget;
mod decode;
mod decrypt;
mod feeder;
mod into;
mod meter;
mod pipeline;
mod progress;
mod reader;
mod recode;
mod reporter;
mod span;
mod stream;
mod stream_into;
mod verify;
mod workers;

pub(crate) use into::{check_buffers, fill};
pub(crate) use meter::Meter;
pub(crate) use pipeline::{Load, Pipeline, Purpose};
pub(crate) use progress::Progress;
pub(crate) use reader::Reader;
pub use reporter::Reporter;
pub use stream::Stream;
pub use stream_into::StreamInto;
