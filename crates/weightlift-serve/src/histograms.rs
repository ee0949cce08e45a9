//! The histograms of `/metrics`. The scheduler keeps them, so that counting a request takes no further lock.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus::{Histogram, HistogramOpts};

/// In seconds. A request may be an embedding that takes a millisecond, or wait minutes for a start.
const REQUEST_BOUNDS: &[f64] =
    &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0];
const START_BOUNDS: &[f64] = &[0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 30.0, 45.0, 60.0, 90.0, 120.0, 300.0, 600.0, 1800.0];

/// One model's histograms. A clone shares their counts.
#[derive(Clone)]
pub(crate) struct ModelHistograms {
    pub(crate) request: Histogram,
    pub(crate) first_byte: Histogram,
    pub(crate) wait: Histogram,
    pub(crate) start: Histogram,
}

impl Default for ModelHistograms {
    fn default() -> Self {
        // `/metrics` gives each its name and its labels.
        let new = |bounds: &[f64]| {
            Histogram::with_opts(HistogramOpts::new("seconds", "A time.").buckets(bounds.into())).expect("bounds rise")
        };
        let [request, first_byte, wait, start] =
            [REQUEST_BOUNDS, REQUEST_BOUNDS, REQUEST_BOUNDS, START_BOUNDS].map(new);
        Self { request, first_byte, wait, start }
    }
}

#[derive(Default)]
pub(crate) struct Histograms(BTreeMap<String, ModelHistograms>);

impl Histograms {
    /// Counts a request that has ended. Each time is from its arrival.
    pub(crate) fn observe_request(
        &mut self,
        model: &str,
        total: Duration,
        wait: Duration,
        first_byte: Option<Duration>,
    ) {
        let histograms = self.of(model);
        histograms.request.observe(total.as_secs_f64());
        histograms.wait.observe(wait.as_secs_f64());
        if let Some(first_byte) = first_byte {
            histograms.first_byte.observe(first_byte.as_secs_f64());
        }
    }

    /// Counts a start of `model` that took `seconds` to make its first token.
    pub(crate) fn observe_start(&mut self, model: &str, seconds: f64) {
        self.of(model).start.observe(seconds);
    }

    /// Drops the series of a model that has left the config.
    pub(crate) fn forget(&mut self, model: &str) {
        self.0.remove(model);
    }

    pub(crate) fn of(&mut self, model: &str) -> &ModelHistograms {
        if !self.0.contains_key(model) {
            self.0.insert(model.into(), ModelHistograms::default());
        }
        &self.0[model]
    }
}
