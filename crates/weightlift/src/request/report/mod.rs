//! What a load counts as it runs, and how its caller sees that: as a report, and as a progress bar.

mod counters;
mod figures;
mod meter;
mod progress;
mod reporter;

pub(crate) use counters::Counters;
pub use figures::{Bottleneck, Report};
pub(crate) use meter::Meter;
pub(crate) use progress::Progress;
pub use reporter::Reporter;
