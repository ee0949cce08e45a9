//! `weightlift check`.

use std::fmt;

use serde::Serialize;
use weightlift::Result;
use weightlift::internal::{CheckedFile, Size, block_on, count, printable};

use crate::args::CheckArgs;
use crate::report::Figures;

/// The result of `check`: each file, with the hashes that it matched.
#[derive(Serialize)]
pub(crate) struct Verdict {
    /// Whether every weight file has a hash, and matches it.
    verified: bool,
    files: Vec<CheckedFile>,
    warnings: Vec<serde_json::Value>,
}

pub(crate) fn run(args: &CheckArgs) -> Result<Verdict> {
    let options = args.secret.add_to(args.read.options()?)?;
    let checkpoint = args.source.open_whole()?;
    let files = block_on(checkpoint.check(&options))?;
    let verified = files.iter().all(|file| !file.weights || !file.hashes.is_empty());
    Ok(Verdict { verified, files, warnings: Figures::of(&checkpoint).warnings })
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for file in &self.files {
            let found = if file.hashes.is_empty() {
                "no hash".into()
            } else {
                format!("matches {}", file.hashes.join(" and "))
            };
            writeln!(f, "  {:>10}  {}  ({found})", Size(file.size), printable(&file.name))?;
        }
        let weights = self.files.iter().filter(|file| file.weights);
        let all = count(weights.clone().count(), "weight file");
        let unhashed = weights.filter(|file| file.hashes.is_empty()).count();
        if self.verified {
            return match self.files.iter().filter(|file| !file.weights && !file.hashes.is_empty()).count() {
                0 => writeln!(f, "verified {all}"),
                others => writeln!(f, "verified {all} and {}", count(others, "other file")),
            };
        }
        writeln!(
            f,
            "the source offers no hash for {unhashed} of {all}: sizes and headers are sound, but damage could go unseen"
        )?;
        writeln!(f, "hint: put a SHA256SUMS beside the weights, as `weightlift pull` and `sha256sum` write it")
    }
}
