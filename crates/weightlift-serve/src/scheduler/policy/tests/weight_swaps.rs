//! Runs that take over the engine of another, and what follows when that goes wrong.

use super::script::Script;
use super::*;
use crate::memory::Pool;
use crate::scheduler::ModelState::*;
use crate::scheduler::policy::{Input, RequestId, RunId, RunReport, SwapKey};

/// Takes a run that has just begun to where it waits for memory.
fn ask(script: &mut Script, name: &str, key: &str, need: MemoryNeed) {
    script.report(name, RunReport::HasSwapKey(SwapKey { tensors: key.into(), ..SwapKey::default() }));
    script.ask_for_memory(name, need);
}

/// Starts a model in an engine of its own that accepts swaps, and returns that run.
fn start_donor(script: &mut Script, name: &str, need: MemoryNeed) -> RunId {
    let request = script.request(name);
    ask(script, name, "llama", need);
    script.report(name, RunReport::AcceptsSwaps);
    script.become_ready(name);
    script.end(request);
    script.run(name)
}

/// Returns a script in which `a` is idle and leaves no room for another of its kind, and that run.
fn serving() -> (Script, RunId) {
    let mut script = Script::new([with_config("a", 1), model("b"), model("c")]);
    let donor = start_donor(&mut script, "a", on_host(60));
    (script, donor)
}

/// Sends a request for a sibling of `a`, and fetches its weights.
fn want_sibling(script: &mut Script, name: &str) -> RequestId {
    let request = script.request(name);
    ask(script, name, "llama", on_host(60));
    script.report(name, RunReport::Fetched);
    request
}

fn fail_swap(script: &mut Script, name: &str) {
    script.report(name, RunReport::SwapFailed("it broke".into()));
}

#[test]
fn a_sibling_takes_the_engine_and_its_memory_once_its_weights_are_fetched() {
    let (mut script, donor) = serving();
    let request = script.request("b");
    ask(&mut script, "b", "llama", on_host(70));
    script.wait(100.0);
    assert_eq!(script.answering_run("a"), Some(donor));

    script.report("b", RunReport::Fetched);
    assert_eq!(script.handovers, [(donor, script.run("b"))]);
    assert!(script.view("a").memory.reserved.is_empty() && script.view("b").memory.reserved[&Pool::Host] == 60);
    assert!(script.told_to_stop.is_empty() && script.is_waiting(request));

    script.send(Input::Run(donor, RunReport::Ended));
    script.report("b", RunReport::Ready);
    assert!(script.is_admitted(request) && script.state("a") == Stopped && script.view("a").last_error.is_none());
    let (a, b) = (script.view("a").counts, script.view("b").counts);
    assert_eq!((a.evictions, b.weight_swaps, b.starts), (1, 1, 0));
}

#[test]
fn a_model_with_room_of_its_own_takes_no_engine() {
    let mut script = Script::new([model("a"), model("b")]);
    start_donor(&mut script, "a", on_host(30));
    script.request("b");
    script.report("b", RunReport::Fetched);
    ask(&mut script, "b", "llama", on_host(30));
    assert!(script.has_memory("b") && script.handovers.is_empty());
}

#[test]
fn an_engine_is_stopped_if_its_key_differs_or_swaps_are_off() {
    for (key, swap_weights) in [("qwen", true), ("llama", false)] {
        let (mut script, donor) = serving();
        script.configure(Server { swap_weights, ..default_server() }, [with_config("a", 1), model("b")]);
        script.request("b");
        ask(&mut script, "b", key, on_host(60));
        assert_eq!(script.told_to_stop, [donor]);
    }
}

#[test]
fn a_busy_donor_finishes_its_requests_and_its_memory_goes_to_no_other() {
    let (mut script, donor) = serving();
    let stream = script.request("a");
    want_sibling(&mut script, "b");
    script.wait(5.0);
    assert!(script.state("a") == Draining && script.handovers.is_empty());

    let held = script.request("a");
    script.request("c");
    script.ask_for_memory("c", on_host(60));
    script.end(stream);
    assert_eq!(script.handovers, [(donor, script.run("b"))]);
    assert!(script.is_waiting(held) && !script.has_memory("c"));
}

#[test]
fn a_donor_whose_stream_outlasts_the_drain_timeout_is_stopped() {
    let (mut script, donor) = serving();
    let stream = script.request("a");
    want_sibling(&mut script, "b");
    script.wait(5.0);
    script.wait(300.0);
    script.end(stream);
    script.exit_run(donor);
    assert!(script.has_memory("b") && script.handovers.is_empty());
}

#[test]
fn a_donor_that_is_no_longer_wanted_stops() {
    let (mut script, donor) = serving();
    let stream = script.request("a");
    want_sibling(&mut script, "b");
    script.wait(5.0);
    script.send(Input::Unload { model: "b".into(), disables: false });
    script.end(stream);
    assert!(script.told_to_stop.contains(&donor) && script.handovers.is_empty());
}

#[test]
fn an_engine_that_is_being_given_adapters_is_not_taken() {
    let (mut script, donor) = serving();
    let mut with_adapter = with_config("a", 1);
    with_adapter.launch.adapters.insert("sql".into(), Default::default());
    script.configure(default_server(), [with_adapter, model("b")]);
    want_sibling(&mut script, "b");
    assert!(script.told_to_stop == [donor] && script.handovers.is_empty());
}

#[test]
fn a_swap_waits_for_a_start_on_its_gpu() {
    let mut script = Script::new([model("a"), model("b"), model("c")]);
    let donor = start_donor(&mut script, "a", on_gpus(&[0], 60));
    script.request("c");
    script.ask_for_memory("c", on_gpus(&[0], 20));
    script.request("b");
    ask(&mut script, "b", "llama", on_gpus(&[0], 60));
    script.report("b", RunReport::Fetched);
    script.wait(10.0);
    assert!(script.handovers.is_empty() && script.told_to_stop.is_empty());
    script.become_ready("c");
    assert_eq!(script.handovers, [(donor, script.run("b"))]);
}

#[test]
fn after_a_failed_swap_the_run_keeps_its_place_in_line_and_the_model_swaps_no_more_until_a_reload() {
    let (mut script, donor) = serving();
    let request = want_sibling(&mut script, "b");
    script.send(Input::Run(donor, RunReport::Ended));
    script.wait(1.0);
    script.request("c");
    script.ask_for_memory("c", on_host(60));
    fail_swap(&mut script, "b");
    assert!(script.has_memory("b") && !script.has_memory("c"));
    script.become_ready("b");
    assert!(script.is_admitted(request) && script.view("b").last_error.is_none());
    assert_eq!((script.view("b").counts.weight_swaps, script.view("b").counts.weight_swap_failures), (0, 1));

    script.end(request);
    for name in ["c", "b"] {
        script.send(Input::Unload { model: name.into(), disables: false });
        script.exit(name);
    }
    start_donor(&mut script, "a", on_host(60));
    script.request("b");
    script.report("b", RunReport::HasSwapKey(SwapKey { tensors: "llama".into(), ..SwapKey::default() }));
    assert!(!script.policy.may_swap(script.run("b")));
    script.send(Input::Recheck);
    assert!(script.policy.may_swap(script.run("b")));
}

#[test]
fn a_rollout_that_fails_in_the_old_engine_and_in_a_new_one_brings_the_old_version_back() {
    let (mut script, old) = serving();
    script.configure(default_server(), [with_config("a", 2)]);
    ask(&mut script, "a", "llama", on_host(60));
    script.report("a", RunReport::Fetched);
    assert_eq!(script.handovers, [(old, script.run("a"))]);
    let held = script.request("a");
    script.send(Input::Run(old, RunReport::Ended));

    fail_swap(&mut script, "a");
    script.report("a", RunReport::Failed(permanent_failure()));
    script.report("a", RunReport::Ended);
    assert_eq!(script.newest_version("a"), ("1".into(), Some("first version")));
    script.complete_start("a", 60);
    assert!(script.is_admitted(held) && script.policy.rollout_failure().is_some());
}
