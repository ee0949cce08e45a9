//! Reads the headers of all the weight files at once.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{OptionFuture, try_join, try_join_all};

use crate::base::error::Result;
use crate::base::runtime::{Task, blocking, spawn};
use crate::base::text::rows;
use crate::discover::resolve::{Resolution, WeightFile};
use crate::fetch::transfer::Transfer;
use crate::format::{self, Format, ParseStop, Table, View};
use crate::store::Medium;

/// The reads of headers that have been started, by the path of their file.
pub(super) struct Headers {
    transfer: Arc<Transfer>,
    started: HashMap<String, Task<Result<Table>>>,
}

impl Headers {
    pub(super) fn new(transfer: &Arc<Transfer>) -> Self {
        Self { transfer: Arc::clone(transfer), started: HashMap::new() }
    }

    /// Starts reading a file's header, unless that has begun already. The file need not be chosen in the end.
    pub(super) fn start(&mut self, file: &WeightFile) {
        let start = || spawn(read(Arc::clone(&self.transfer), file.clone()));
        self.started.entry(file.object.path.clone()).or_insert_with(start);
    }

    /// The table of each chosen file, or one error that names every bad file.
    pub(super) async fn finish(mut self, resolution: &Resolution) -> Result<Vec<Table>> {
        resolution.chosen.iter().for_each(|file| self.start(file));
        let mut tables = Vec::new();
        let mut errors = Vec::new();
        for task in resolution.chosen.iter().filter_map(|file| self.started.remove(&file.object.path)) {
            match task.await? {
                Ok(table) => tables.push(table),
                // Its retries are used up, and the other files would take as long to fail in the same way.
                Err(error) if error.retryable() => return Err(error),
                Err(error) => errors.push(error),
            }
        }
        match &errors[..] {
            [] => Ok(tables),
            [first, rest @ ..] if rest.iter().all(|error| error.message() == first.message()) => Err(first.clone()),
            [first, ..] => {
                let folder = &resolution.url;
                let total = resolution.chosen.len();
                let each = rows(errors.iter().map(|error| error.message().replace(&format!("{folder}/"), "")));
                Err(first
                    .clone()
                    .map_message(|_| format!("{} of {total} files in {folder} cannot be loaded{each}", errors.len())))
            }
        }
    }
}

/// Reads and parses one file's header. It guesses the header's size, then fetches whatever more the parser asks for.
async fn read(transfer: Arc<Transfer>, file: WeightFile) -> Result<Table> {
    let WeightFile { object, format, .. } = file;
    let guess = match object.usual_medium() {
        // A second round trip takes as long as reading megabytes more, and larger files have larger headers.
        Medium::Network => (object.size / 1024).clamp(128 << 10, 1 << 20),
        _ => 32 << 10,
    };
    let head = 0..guess.min(object.size);
    // A zip archive has its directory at its end.
    let tail_start = object.size.saturating_sub(guess.max(128 << 10)).max(head.end);
    let tail = Some(tail_start..object.size).filter(|tail| format == Some(Format::Pytorch) && !tail.is_empty());
    let tail = OptionFuture::from(tail.map(|tail| transfer.bytes(&object, tail))).map(Option::transpose);
    let (head, tail) = try_join(transfer.bytes(&object, head), tail).await?;
    let mut view = View::new(object.size, head);
    tail.into_iter().for_each(|tail| view.insert(tail_start, tail));
    loop {
        let parsed;
        (parsed, view) = blocking(move || Ok((format::parse(format, &view), view))).await?;
        match parsed {
            Ok(table) => return Ok(table),
            Err(ParseStop::Fail(error)) => {
                return Err(error.map_message(|what| format!("{} {what}", transfer.store.url(&object.path))));
            }
            Err(ParseStop::Need(ranges)) => {
                let found = try_join_all(ranges.iter().map(|range| transfer.bytes(&object, range.clone()))).await?;
                ranges.iter().zip(found).for_each(|(range, bytes)| view.insert(range.start, bytes));
            }
        }
    }
}
