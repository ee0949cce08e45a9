//! Shows a load's progress on standard error.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::base::runtime::{Task, Threads};
use crate::base::text::Size;
use crate::request::report::Counters;

const TEMPLATE: &str = "{wide_bar} {binary_bytes} of {binary_total_bytes}, {decimal_bytes_per_sec}, {eta} left";

/// A progress display that runs until it is dropped.
///
/// On a terminal it is a bar, which is cleared at the end. Otherwise it logs a line every few seconds while bytes are
/// arriving, which `serve` takes as a sign that the load is alive.
pub(crate) struct Progress {
    bar: ProgressBar,
    _ticker: Task<()>,
}

impl Progress {
    /// Starts to show how many of `total` bytes have arrived, according to `counters`.
    pub(crate) fn show(threads: &Threads, counters: Arc<Counters>, total: u64) -> Self {
        Self::start(threads, counters, total, ["loading", "read"])
    }

    /// The same for the bytes that have reached a destination.
    pub(crate) fn show_upload(threads: &Threads, counters: Arc<Counters>, total: u64) -> Self {
        Self::start(threads, counters, total, ["writing", "wrote"])
    }

    fn start(threads: &Threads, counters: Arc<Counters>, total: u64, [doing, did]: [&'static str; 2]) -> Self {
        let style = ProgressStyle::with_template(&format!("{doing} {TEMPLATE}"))
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(total).with_style(style);
        bar.tick();
        let ticker_bar = bar.clone();
        let ticker = threads.spawn(async move {
            let mut last_logged = None;
            loop {
                let arrived = counters.arrived();
                let done = arrived.min(total);
                ticker_bar.set_position(done);
                if ticker_bar.is_hidden() && last_logged.replace(arrived) != Some(arrived) {
                    // One write, since several ranks may share the log.
                    let line = format!("weightlift: {did} {} of {}\n", Size(done), Size(total));
                    let _ = std::io::stderr().write_all(line.as_bytes());
                }
                tokio::time::sleep(Duration::from_millis(if ticker_bar.is_hidden() { 5000 } else { 100 })).await;
            }
        });
        Self { bar, _ticker: ticker }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
