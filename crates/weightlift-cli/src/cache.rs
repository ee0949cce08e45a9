//! `weightlift cache`.

use std::fmt;
use std::time::UNIX_EPOCH;

use serde::Serialize;
use weightlift::internal::{CachedFile, Size, Usage, block_on, count, printable};
use weightlift::{OpenOptions, Result};

use crate::args::{CacheArgs, FillArgs};
use crate::report::Figures;

#[derive(Serialize)]
pub(crate) struct Contents {
    folder: String,
    limit: u64,
    bytes: u64,
    files: Vec<Row>,
    #[serde(skip_serializing_if = "Option::is_none")]
    removed: Option<Vec<Row>>,
}

#[derive(Serialize)]
struct Row {
    url: String,
    size: u64,
    bytes: u64,
    /// Seconds since 1970.
    used: u64,
    #[serde(skip)]
    age: u64,
}

fn usage(args: &CacheArgs) -> Result<Usage> {
    let mut options = args.add_to(OpenOptions::default())?;
    options.cache_dir.get_or_insert_with(weightlift_serve::cache_dir);
    Usage::of(&options)
}

pub(crate) fn list(args: &CacheArgs) -> Result<Contents> {
    Ok(Contents::new(&usage(args)?, None))
}

pub(crate) fn prune(args: &CacheArgs, all: bool) -> Result<Contents> {
    let mut usage = usage(args)?;
    let removed = usage.prune(if all { 0 } else { usage.limit })?;
    Ok(Contents::new(&usage, Some(&removed)))
}

impl Contents {
    fn new(usage: &Usage, removed: Option<&[CachedFile]>) -> Self {
        let row = |file: &CachedFile| Row {
            url: file.url.clone(),
            size: file.size,
            bytes: file.stored,
            used: file.used.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
            age: file.used.elapsed().unwrap_or_default().as_secs(),
        };
        Self {
            folder: usage.folder.to_string_lossy().into(),
            limit: usage.limit,
            bytes: usage.stored(),
            files: usage.files.iter().map(row).collect(),
            removed: removed.map(|removed| removed.iter().map(row).collect()),
        }
    }
}

impl fmt::Display for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(removed) = &self.removed {
            writeln!(
                f,
                "removed {}, {}",
                count(removed.len(), "file"),
                Size(removed.iter().map(|row| row.bytes).sum())
            )?;
        }
        for Row { url, size, bytes, age, .. } in self.removed.as_ref().unwrap_or(&self.files) {
            let (seconds, unit) =
                [(86_400, "d"), (3600, "h"), (60, "min")].into_iter().find(|(unit, _)| age >= unit).unwrap_or((1, "s"));
            writeln!(
                f,
                "  {:>10} of {:<10}  used {:>3} {unit:<3} ago  {url}",
                Size(*bytes.min(size)),
                Size(*size),
                age / seconds
            )?;
        }
        let (files, folder) = (count(self.files.len(), "file"), printable(&self.folder));
        writeln!(f, "{folder} holds {files}, {} of at most {}", Size(self.bytes), Size(self.limit))
    }
}

#[derive(Serialize)]
pub(crate) struct Filled(Figures);

pub(crate) fn fill(args: &FillArgs) -> Result<Filled> {
    let options = args.verify.add_to(args.read.options()?);
    let checkpoint = args.source.open()?;
    block_on(checkpoint.prefetch(&options))?;
    Ok(Filled(Figures::of(&checkpoint)))
}

impl fmt::Display for Filled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cached the weights in {:.2} s\n{}", self.0.seconds, self.0)
    }
}
