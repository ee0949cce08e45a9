//! `GET /metrics`, for Prometheus. All the figures about models come from one snapshot, so that they agree.

use std::collections::BTreeMap;
use std::convert::Infallible;

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use prometheus::core::Metric as _;
use prometheus::proto::MetricType::{COUNTER, GAUGE, HISTOGRAM};
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{Histogram, TEXT_FORMAT, TextEncoder};

use super::App;
use crate::failure::Failure;
use crate::scheduler::{ModelState, ModelView, Refusal, RolloutState};

pub(crate) async fn metrics(State(App { scheduler, front, .. }): State<App>) -> Result<Response, Refusal> {
    let engines = front.engine_scraper.scrape(&scheduler).await;
    let views = scheduler.views();
    let mut out = Families { views: &views, families: Vec::new() };
    out.per_model("model_state", GAUGE, "1 for the state that the model is in.", |view| {
        labelled("state", ModelState::ALL.map(|state| (<&str>::from(state), f64::from(state == view.state))))
    });
    out.per_model("requests_queued", GAUGE, "Requests that wait for the model.", |view| single(view.queued as f64));
    out.per_model("requests_running", GAUGE, "Requests that the model's engine is answering.", |view| {
        single(view.running as f64)
    });
    out.per_model("requests_total", COUNTER, "Requests that have ended, by status.", |view| {
        counts("status", &view.counts.requests)
    });
    out.per_model("wait_seconds_total", COUNTER, "The time that ended requests spent queued.", |view| {
        single(view.counts.wait_seconds)
    });
    out.per_model("starts_total", COUNTER, "Engines started.", |view| single(view.counts.starts as f64));
    out.per_model("evictions_total", COUNTER, "Stops to make room for another model.", |view| {
        single(view.counts.evictions as f64)
    });
    out.per_model("weight_swaps_total", COUNTER, "Starts that took over a running engine.", |view| {
        single(view.counts.weight_swaps as f64)
    });
    out.per_model("weight_swap_failures_total", COUNTER, "Weight swaps that gave way to a new engine.", |view| {
        single(view.counts.weight_swap_failures as f64)
    });
    out.per_model("failures_total", COUNTER, "Failed starts and crashes, by error code.", |view| {
        counts("code", &view.counts.failures)
    });
    out.per_model("start_seconds", GAUGE, "The last good start, by phase and in total. Phases overlap.", |view| {
        let last = view.starts.iter().rfind(|start| start.outcome == Some("ready"));
        let phases = last.into_iter().flat_map(|start| start.phases().chain([("total", start.seconds)]));
        labelled("phase", phases.collect::<BTreeMap<_, _>>())
    });
    out.per_model("memory_reserved_bytes", GAUGE, "The memory that is reserved for the model.", |view| {
        counts("device", &view.memory.reserved)
    });
    out.per_model("memory_used_bytes", GAUGE, "The memory of the model's engine when last measured.", |view| {
        counts("device", &view.memory.used)
    });
    out.per_model("standby_memory_bytes", GAUGE, "The memory of the model's standby, which may be shared.", |view| {
        view.standby.iter().flat_map(|standby| single(standby.memory as f64)).collect()
    });
    out.per_model("model_disabled", GAUGE, "1 while it is kept stopped.", |view| single(view.disabled.into()));
    out.per_model("model_version_info", GAUGE, "The version of the files that are served, or last were.", |view| {
        labelled("version", view.version.iter().map(|version| (version, 1.0)))
    });
    out.per_model("rollouts_total", COUNTER, "New versions that took over from one that was serving.", |view| {
        single(view.counts.rollouts as f64)
    });
    out.per_model("rollout_failures_total", COUNTER, "New versions that failed, by error code.", |view| {
        counts("code", &view.counts.rollout_failures)
    });
    out.per_model("rollout_in_progress", GAUGE, "1 while a new version starts.", |view| {
        single(view.rollout.as_ref().is_some_and(|rollout| rollout.state != RolloutState::Failed).into())
    });
    out.per_model("rollout_error", GAUGE, "1 while the config's version has failed, with its error code.", |view| {
        labelled("code", view.rollout.iter().flat_map(|rollout| &rollout.error).map(|error| (&error.code, 1.0)))
    });
    out.per_model("adapter_error", GAUGE, "1 for an adapter that failed to load, with its error code.", |view| {
        let labels = view.adapter_errors.iter().map(|(name, it)| vec![label("adapter", name), label("code", &it.code)]);
        labels.map(|labels| Sample { labels, value: SampleValue::Number(1.0) }).collect()
    });
    out.per_model("engine_metrics_up", GAUGE, "1 if the engine gave its own metrics for this scrape.", |view| {
        let asked = engines.answered.iter().filter(|(model, _)| *model == view.name);
        asked.flat_map(|(_, answered)| single((*answered).into())).collect()
    });

    let histograms: BTreeMap<_, _> = views.iter().map(|view| (&view.name, scheduler.histograms(&view.name))).collect();
    out.per_model("request_seconds", HISTOGRAM, "From a request's arrival to its end.", |view| {
        distribution(&histograms[&view.name].request)
    });
    out.per_model("time_to_first_byte_seconds", HISTOGRAM, "From its arrival to its answer's first byte.", |view| {
        distribution(&histograms[&view.name].first_byte)
    });
    out.per_model("request_wait_seconds", HISTOGRAM, "The time that a request spent queued.", |view| {
        distribution(&histograms[&view.name].wait)
    });
    out.per_model("start_duration_seconds", HISTOGRAM, "From a start's beginning to its first token.", |view| {
        distribution(&histograms[&view.name].start)
    });

    let usable = labelled("device", scheduler.capacities().iter().map(|(pool, room)| (pool, room.usable as f64)));
    out.add("memory_usable_bytes", GAUGE, "The memory that all engines together may take.", usable);
    let in_flight: usize = views.iter().map(|view| view.queued + view.running).sum();
    out.add("requests_in_flight", GAUGE, "Requests queued or running, over all models.", single(in_flight as f64));
    let has_config_error = f64::from(scheduler.has_config_error());
    out.add("config_error", GAUGE, "1 while the config cannot be reloaded.", single(has_config_error));
    out.add("connections", GAUGE, "Open connections from clients.", single(front.connections.count() as f64));
    out.add("connections_limit", GAUGE, "The most that it keeps.", single(front.connections.limit() as f64));
    let closed = counts("reason", &front.connections.closed_counts());
    out.add("connections_closed_total", COUNTER, "Connections that the server closed, by reason.", closed);
    out.add("body_memory_bytes", GAUGE, "The memory that large bodies hold.", single(front.body_memory.used() as f64));

    let text = TextEncoder::new().encode_to_string(&out.families);
    let text = text.map_err(|error| Failure::bug(format!("the metrics cannot be encoded: {error}")))?;
    // The engines' part may be large, so scrapes share it and do not copy it.
    let length = (text.len() + engines.text.len()).to_string();
    let body =
        Body::from_stream(futures_util::stream::iter([text.into(), engines.text.clone()].map(Ok::<_, Infallible>)));
    let headers = [(header::CONTENT_TYPE, format!("{TEXT_FORMAT}; charset=utf-8")), (header::CONTENT_LENGTH, length)];
    Ok((headers, body).into_response())
}

struct Sample {
    labels: Vec<LabelPair>,
    value: SampleValue,
}

enum SampleValue {
    Number(f64),
    /// A histogram's counts, in a metric that has no labels yet.
    Distribution(Metric),
}

fn label(name: &str, value: impl ToString) -> LabelPair {
    let mut label = LabelPair::default();
    label.set_name(name.into());
    label.set_value(value.to_string());
    label
}

/// One sample with no label.
fn single(value: f64) -> Vec<Sample> {
    vec![Sample { labels: Vec::new(), value: SampleValue::Number(value) }]
}

fn distribution(histogram: &Histogram) -> Vec<Sample> {
    vec![Sample { labels: Vec::new(), value: SampleValue::Distribution(histogram.metric()) }]
}

/// One sample for each key, which becomes the value of the label `name`.
fn labelled(name: &str, values: impl IntoIterator<Item = (impl ToString, f64)>) -> Vec<Sample> {
    let sample = |(key, value)| Sample { labels: vec![label(name, key)], value: SampleValue::Number(value) };
    values.into_iter().map(sample).collect()
}

/// As [`labelled`], for whole numbers.
fn counts(name: &str, values: &BTreeMap<impl std::fmt::Display, u64>) -> Vec<Sample> {
    labelled(name, values.iter().map(|(key, count)| (key, *count as f64)))
}

/// Collects the metrics of one reply.
struct Families<'a> {
    views: &'a [ModelView],
    families: Vec<MetricFamily>,
}

impl Families<'_> {
    /// Adds a metric that has the samples of every model, each with a `model` label.
    fn per_model(&mut self, name: &str, kind: MetricType, help: &str, samples_of: impl Fn(&ModelView) -> Vec<Sample>) {
        let mut samples = Vec::new();
        for view in self.views {
            for mut sample in samples_of(view) {
                sample.labels.insert(0, label("model", &view.name));
                samples.push(sample);
            }
        }
        self.add(name, kind, help, samples);
    }

    /// Adds a metric, unless it has no samples, which the encoder would refuse.
    fn add(&mut self, name: &str, kind: MetricType, help: &str, samples: Vec<Sample>) {
        if samples.is_empty() {
            return;
        }
        let to_metric = |Sample { labels, value }| {
            let mut metric = Metric::default();
            match value {
                SampleValue::Distribution(counts) => metric = counts,
                SampleValue::Number(value) if kind == COUNTER => {
                    let mut counter = Counter::default();
                    counter.set_value(value);
                    metric.set_counter(counter);
                }
                SampleValue::Number(value) => {
                    let mut gauge = Gauge::default();
                    gauge.set_value(value);
                    metric.set_gauge(gauge);
                }
            }
            metric.set_label(labels);
            metric
        };
        let mut family = MetricFamily::default();
        family.set_name(format!("weightlift_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(samples.into_iter().map(to_metric).collect());
        self.families.push(family);
    }
}
