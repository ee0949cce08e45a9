//! The timings and counters that the commands print after a load, a pull or a cache fill.

use std::fmt;

use serde::Serialize;
use weightlift::internal::{Size, count};
use weightlift::{Bottleneck, Checkpoint};

use crate::output;

/// The timings, counters and warnings of one operation on a checkpoint.
#[derive(Serialize)]
pub(crate) struct Figures {
    pub(crate) seconds: f64,
    pub(crate) phases: Phases,
    pub(crate) bytes_read: u64,
    pub(crate) bytes_cached: u64,
    bytes_from_shared: u64,
    bytes_to_shared: u64,
    requests: u64,
    retries: u64,
    hedges: u64,
    cache_hits: u64,
    pub(crate) warnings: Vec<serde_json::Value>,
    #[serde(skip)]
    pub(crate) limited_by: Option<Bottleneck>,
}

/// The seconds spent finding the files, reading their headers and reading their contents.
#[derive(Serialize)]
pub(crate) struct Phases {
    pub(crate) resolve: f64,
    pub(crate) headers: f64,
    pub(crate) read: f64,
}

impl Figures {
    /// Returns the figures of the checkpoint's last operation, and prints that operation's warnings.
    pub(crate) fn of(checkpoint: &Checkpoint) -> Self {
        let report = checkpoint.report();
        report.warnings.iter().for_each(output::warn);
        let [resolve, headers, read] = [report.resolve, report.headers, report.read].map(|time| time.as_secs_f64());
        let mut warnings = output::warnings(checkpoint);
        warnings.extend(report.warnings.iter().map(output::warning_record));
        Self {
            seconds: resolve + headers + read,
            phases: Phases { resolve, headers, read },
            bytes_read: report.bytes_read,
            bytes_cached: report.bytes_cached,
            bytes_from_shared: report.bytes_from_shared,
            bytes_to_shared: report.bytes_to_shared,
            requests: report.requests,
            retries: report.retries,
            hedges: report.hedges,
            cache_hits: report.cache_hits,
            warnings,
            limited_by: report.limited_by,
        }
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let requests = count(self.requests as usize, "request");
        writeln!(f, "  {} in {requests}: {} retried, {} hedged", Size(self.bytes_read), self.retries, self.hedges)?;
        if self.cache_hits > 0 {
            writeln!(f, "  {} from the cache in {}", Size(self.bytes_cached), count(self.cache_hits as usize, "read"))?;
        }
        if self.bytes_from_shared + self.bytes_to_shared > 0 {
            let [from, to] = [self.bytes_from_shared, self.bytes_to_shared].map(Size);
            writeln!(f, "  {from} from the shared cache, and {to} added to it")?;
        }
        Ok(())
    }
}
