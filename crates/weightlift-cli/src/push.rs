//! `weightlift push`.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;
use weightlift::internal::{Size, count, printable};
use weightlift::{Published, Result};

use crate::args::PushArgs;
use crate::report::Figures;
use crate::{interrupt, output};

/// The result of `push`.
#[derive(Serialize)]
pub(crate) struct Pushed {
    #[serde(flatten)]
    published: Published,
    bytes: u64,
    bytes_uploaded: u64,
    /// Those of reading the source, but for the time and the warnings, which are of the whole push.
    #[serde(flatten)]
    figures: Figures,
}

pub(crate) fn run(args: &PushArgs) -> Result<Pushed> {
    let began = Instant::now();
    let (read, write) = args.options()?;
    let conversion = args.conversion()?;
    let checkpoint = Arc::new(args.open()?);
    let published = interrupt::run_until_signal(async {
        match conversion {
            Some(conversion) => Arc::clone(&checkpoint).push_converted(conversion, &args.dest, &read, &write).await,
            None => checkpoint.push(&args.dest, &read, &write).await,
        }
    })?;
    let mut figures = Figures::of(&checkpoint);
    published.warnings.iter().for_each(output::warn);
    figures.warnings.extend(published.warnings.iter().map(output::warning_record));
    figures.seconds = began.elapsed().as_secs_f64();
    let bytes = published.files.iter().map(|file| file.size).sum();
    let bytes_uploaded = published.files.iter().filter(|file| !file.kept).map(|file| file.size).sum();
    Ok(Pushed { published, bytes, bytes_uploaded, figures })
}

impl fmt::Display for Pushed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Published { destination, files, removed, left_out, .. } = &self.published;
        let (number, destination) = (count(files.len(), "file"), printable(destination));
        writeln!(f, "pushed {number}, {}, to {destination} in {:.2} s", Size(self.bytes), self.figures.seconds)?;
        for file in files {
            let note = if file.kept { "  (already there)" } else { "" };
            writeln!(f, "  {:>10}  {}{note}", Size(file.size), printable(&file.name))?;
        }
        for (what, names) in [("removed", removed), ("left out", left_out)] {
            if !names.is_empty() {
                writeln!(f, "  {what}: {}", printable(&names.join(", ")))?;
            }
        }
        writeln!(f, "  {} read, {} uploaded", Size(self.figures.bytes_read), Size(self.bytes_uploaded))
    }
}
