//! `weightlift load`.

use std::fmt;

use serde::Serialize;
use weightlift::internal::{Size, count};
use weightlift::{Bottleneck, Result};

use crate::args::LoadArgs;
use crate::hints;
use crate::report::Figures;

/// The result of `load`.
#[derive(Serialize)]
pub(crate) struct Loaded {
    files: usize,
    tensors: u64,
    bytes: u64,
    bytes_per_second: f64,
    bytes_gds: u64,
    verified: bool,
    limited_by: Option<&'static str>,
    #[serde(flatten)]
    figures: Figures,
}

pub(crate) fn run(args: &LoadArgs) -> Result<Loaded> {
    let options = args.options()?;
    let gpu = args.gpu()?;
    let checkpoint = args.source.open()?;
    match gpu {
        Some(gpu) => checkpoint.stream_cuda(gpu, &options)?.try_for_each(|tensor| tensor.map(drop))?,
        None => checkpoint.stream(&options)?.try_for_each(|tensor| tensor.map(drop))?,
    }
    let report = checkpoint.report();
    let figures = Figures::of(&checkpoint);
    Ok(Loaded {
        files: checkpoint.files().iter().filter(|file| file.chosen).count(),
        tensors: report.tensors,
        bytes: report.bytes,
        bytes_per_second: report.bytes as f64 / figures.seconds,
        bytes_gds: report.bytes_gds,
        verified: report.verified,
        limited_by: figures.limited_by.map(Bottleneck::as_str),
        figures,
    })
}

impl fmt::Display for Loaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tensors = count(self.tensors as usize, "tensor");
        let files = count(self.files, "file");
        let size = Size(self.bytes);
        let rate = self.bytes_per_second / 1e9;
        let Figures { seconds, phases, .. } = &self.figures;
        let done = if self.verified { "loaded and verified" } else { "loaded" };
        writeln!(f, "{done} {tensors}, {size}, from {files} in {seconds:.2} s ({rate:.2} GB/s)")?;
        writeln!(f, "  finding files    {:7.3} s", phases.resolve)?;
        writeln!(f, "  reading headers  {:7.3} s", phases.headers)?;
        writeln!(f, "  reading tensors  {:7.3} s", phases.read)?;
        write!(f, "{}", self.figures)?;
        if self.bytes_gds > 0 {
            writeln!(f, "  {} went by GPUDirect Storage", Size(self.bytes_gds))?;
        }
        let Some(limit) = self.figures.limited_by else { return Ok(()) };
        writeln!(f, "  limit: {} ({})", limit.as_str(), hints::reword(limit.advice()))
    }
}
