//! `weightlift pull`.

use std::fmt;

use serde::Serialize;
use weightlift::Result;
use weightlift::internal::{PullOutcome, PulledFile, Size, block_on, count, printable, refuse_url};

use crate::args::PullArgs;
use crate::report::Figures;

/// The result of `pull`.
#[derive(Serialize)]
pub(crate) struct Copied {
    folder: String,
    files: Vec<PulledFile>,
    left_out: Vec<String>,
    removed: Vec<String>,
    bytes: u64,
    #[serde(flatten)]
    figures: Figures,
}

pub(crate) fn run(args: &PullArgs) -> Result<Copied> {
    refuse_url("the folder to pull into", &args.dir)?;
    let options = args.verify.add_to(args.read.options()?);
    let checkpoint = args.source.open_whole()?;
    let PullOutcome { files, left_out, removed } = block_on(checkpoint.pull(&args.dir, args.overwrite, &options))?;
    let folder = args.dir.to_string_lossy().into();
    let bytes = files.iter().map(|file| file.size).sum();
    Ok(Copied { folder, files, left_out, removed, bytes, figures: Figures::of(&checkpoint) })
}

impl fmt::Display for Copied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files = count(self.files.len(), "file");
        let folder = printable(&self.folder);
        writeln!(f, "pulled {files}, {}, into {folder} in {:.2} s", Size(self.bytes), self.figures.seconds)?;
        for file in &self.files {
            let note = match (file.kept, file.verified) {
                (true, _) => "  (already there)",
                (false, true) => "  (matches the source's hash)",
                (false, false) => "",
            };
            writeln!(f, "  {:>10}  {}{note}", Size(file.size), printable(&file.name))?;
        }
        for (what, names) in [("removed", &self.removed), ("left out", &self.left_out)] {
            if !names.is_empty() {
                writeln!(f, "  {what}: {}", printable(&names.join(", ")))?;
            }
        }
        write!(f, "{}", self.figures)
    }
}
