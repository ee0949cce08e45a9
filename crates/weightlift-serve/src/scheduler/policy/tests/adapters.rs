//! Adapters that are added, removed or bad while their model serves.

use super::script::Script;
use super::*;
use crate::engines::Source;
use crate::scheduler::policy::{AdapterStatus, Input, RunId, RunReport};

fn with_adapters(config: u32, names: &[&str]) -> [ModelSpec; 1] {
    let mut spec = with_config("a", config);
    spec.launch.adapters = names.iter().map(|name| (name.to_string(), Source::default())).collect();
    [spec]
}

fn status(served: &[&str], failed: &[&str]) -> RunReport {
    RunReport::Adapters(AdapterStatus {
        served: served.iter().map(|name| name.to_string()).collect(),
        errors: failed.iter().map(|name| (name.to_string(), permanent_failure())).collect(),
    })
}

/// Returns a script in which `a` serves with the adapter `x`, and that run.
fn serving() -> (Script, RunId) {
    let mut script = Script::new(with_adapters(1, &["x"]));
    script.load("a");
    script.ask_for_memory("a", on_host(10));
    script.report("a", status(&["x"], &[]));
    script.become_ready("a");
    let run = script.run("a");
    (script, run)
}

#[test]
fn only_the_requests_for_a_new_adapter_wait_while_the_engine_loads_it() {
    let (mut script, run) = serving();
    script.configure(default_server(), with_adapters(1, &["x", "y"]));
    let request = script.request_by("y");
    assert!(script.is_waiting(request) && !script.policy.is_settled());
    assert_eq!([script.answering_run("a"), script.answering_run("x")], [Some(run); 2]);
    script.report("a", status(&["x", "y"], &[]));
    assert_eq!((script.admitted_to(request), script.runs_started("a"), script.syncs), (Some(run), 1, 1));
}

#[test]
fn a_bad_adapter_fails_alone_and_is_tried_again_by_a_reload() {
    let (mut script, run) = serving();
    script.configure(default_server(), with_adapters(1, &["x", "y"]));
    script.report("a", status(&["x"], &["y"]));
    let request = script.request_by("y");
    script.expect_refusal(request, 503, "an argument is wrong");
    assert_eq!(script.answering_run("x"), Some(run));
    assert!(script.view("a").adapter_errors.contains_key("y") && script.policy.rollout_failure().is_some());
    script.send(Input::Recheck);
    assert_eq!(script.syncs, 2);
}

#[test]
fn an_adapter_that_the_engine_cannot_take_is_rolled_out() {
    let (mut script, old) = serving();
    script.configure(default_server(), with_adapters(1, &["x", "y"]));
    let request = script.request_by("y");
    script.report("a", RunReport::AdaptersNeedRestart("its rank is too high".into()));
    script.ask_for_memory("a", on_host(10));
    assert_eq!(script.answering_run("x"), Some(old));
    script.report("a", status(&["x", "y"], &[]));
    script.become_ready("a");
    assert_eq!((script.admitted_to(request), script.syncs), (Some(script.run("a")), 1));
}

#[test]
fn a_new_version_that_would_lose_a_served_adapter_does_not_take_over() {
    let (mut script, old) = serving();
    script.configure(default_server(), with_adapters(2, &["x"]));
    script.ask_for_memory("a", on_host(10));
    script.report("a", status(&[], &["x"]));
    script.exit("a");
    assert!(script.answering_run("x") == Some(old) && script.policy.rollout_failure().is_some());
}
