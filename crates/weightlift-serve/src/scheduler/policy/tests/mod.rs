//! Tests of the policy. They pass the time in, so none of them waits.
//!
//! `properties` runs random scripts in `simulation`. The others each follow a short script.

mod adapters;
mod failures;
mod memory;
mod operator;
mod properties;
mod requests;
mod rollouts;
mod script;
mod simulation;
mod weight_swaps;

use std::time::{Duration, Instant};

use weightlift::ErrorCode;

use super::{Files, Route, Time};
use crate::engines::{Engine, Launch};
use crate::failure::{Failure, Phase};
use crate::memory::{Amount, MemoryNeed};
use crate::spec::{ModelSpec, Server};

/// The size of every memory pool.
const POOL_BYTES: u64 = 100;

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

fn time_at(now: Instant) -> Time {
    Time { monotonic: now, unix_seconds: 0.0 }
}

fn default_server() -> Server {
    Server::new("cache".into())
}

/// Returns a model that starts on demand and is never stopped for being idle.
fn model(name: &str) -> ModelSpec {
    ModelSpec { name: name.into(), ..ModelSpec::default() }
}

fn preloaded(name: &str) -> ModelSpec {
    ModelSpec { preload: true, ..model(name) }
}

/// Returns a model whose engine starts differently for each `number`.
fn with_config(name: &str, number: u32) -> ModelSpec {
    ModelSpec { launch: Launch { args: vec![number.to_string()], ..Launch::default() }, ..model(name) }
}

/// The policy treats every engine alike.
fn any_engine() -> Engine {
    Engine::all().next().expect("there is an engine")
}

/// Returns files at a store, which the cache keeps.
fn files(version: &str) -> Files {
    Files {
        fingerprint: Some(version.into()),
        adapters_fingerprint: Some(String::new()),
        version: Some(version.into()),
        are_cached: true,
        are_from_outage: false,
        warnings: Vec::new(),
    }
}

fn route_to(model: &str) -> Route {
    Route { model: model.into(), adapter: None }
}

fn exactly(bytes: u64) -> Amount {
    Amount { least: bytes, wanted: bytes }
}

fn on_host(bytes: u64) -> MemoryNeed {
    MemoryNeed { host: exactly(bytes), gpus: Default::default(), count: 0 }
}

/// Returns a need for `bytes` on each of these GPUs.
fn on_gpus(gpus: &[u32], bytes: u64) -> MemoryNeed {
    MemoryNeed { host: exactly(0), gpus: gpus.iter().map(|gpu| (*gpu, exactly(bytes))).collect(), count: gpus.len() }
}

fn permanent_failure() -> Failure {
    Failure::new(ErrorCode::BadConfig, "an argument is wrong", "correct it").during(Phase::Load)
}

fn retryable_failure() -> Failure {
    Failure::new(ErrorCode::EngineFailed, "the engine was killed", "try again").during(Phase::Load).retryable()
}
