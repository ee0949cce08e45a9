//! Evictions, the order in which models get memory, and what measurements change.

use super::script::Script;
use super::*;
use crate::memory::{Pool, Reservation};
use crate::scheduler::ModelState::*;
use crate::scheduler::policy::{Input, RunReport};

const FREE_GPUS: [u64; 2] = [POOL_BYTES; 2];

fn three_models() -> Script {
    Script::new([model("a"), model("b"), model("c")])
}

fn begin_start(script: &mut Script, name: &str, need: MemoryNeed) {
    script.request(name);
    script.ask_for_memory(name, need);
}

fn host(bytes: u64) -> Reservation {
    Reservation::from([(Pool::Host, bytes)])
}

#[test]
fn the_least_recently_used_model_leaves_and_its_memory_is_given_only_when_it_has_gone() {
    let mut script = three_models();
    script.start_idle("a", 40);
    script.wait(1.0);
    script.start_idle("b", 40);
    script.wait(1.0);
    let again = script.request("a");
    script.end(again);
    begin_start(&mut script, "c", on_host(40));
    script.wait(100.0);
    assert!(!script.has_memory("c") && !script.is_told_to_stop("a"));
    script.exit("b");
    assert!(script.has_memory("c"));
    assert_eq!(script.view("b").counts.evictions, 1);
}

#[test]
fn a_busy_model_takes_requests_for_the_grace_period_and_then_drains() {
    let mut script = three_models();
    let stream = script.start_busy("a", 60);
    script.wait(100.0);
    begin_start(&mut script, "b", on_host(60));
    script.wait(4.9);
    let in_time = script.request("a");
    script.wait(0.1);
    let too_late = script.request("a");
    assert!(script.is_admitted(in_time) && script.is_waiting(too_late));
    script.end(in_time);
    assert!(!script.is_told_to_stop("a"));
    script.end(stream);
    script.exit("a");
    assert!(script.has_memory("b"));
}

#[test]
fn the_grace_period_begins_only_when_the_model_is_ready() {
    let mut script = three_models();
    begin_start(&mut script, "a", on_host(60));
    begin_start(&mut script, "b", on_host(60));
    script.wait(100.0);
    script.become_ready("a");
    script.wait(4.9);
    assert_eq!(script.state("a"), Ready);
    script.wait(0.1);
    assert_eq!(script.state("a"), Draining);
}

#[test]
fn a_later_model_may_take_memory_that_an_earlier_one_does_not_need() {
    let mut script = three_models();
    begin_start(&mut script, "a", on_gpus(&[0], 60));
    script.become_ready("a");
    begin_start(&mut script, "b", on_gpus(&[0, 1], 60));
    begin_start(&mut script, "c", on_gpus(&[1], 40));
    assert!(!script.has_memory("b") && script.has_memory("c"));
}

#[test]
fn memory_that_an_earlier_model_waits_for_is_not_given_to_a_later_one() {
    let mut script = three_models();
    script.start_busy("a", 50);
    begin_start(&mut script, "b", on_host(80));
    begin_start(&mut script, "c", on_host(30));
    assert!(!script.has_memory("c"));
}

#[test]
fn a_model_that_needs_two_gpus_is_not_overtaken_by_starts_on_each_in_turn() {
    let mut script = three_models();
    begin_start(&mut script, "a", on_gpus(&[0], 10));
    begin_start(&mut script, "b", on_gpus(&[0, 1], 10));
    begin_start(&mut script, "c", on_gpus(&[1], 10));
    assert!(!script.has_memory("b") && !script.has_memory("c"));
    script.become_ready("a");
    assert!(script.has_memory("b") && !script.has_memory("c"));
    script.become_ready("b");
    assert!(script.has_memory("c"));
}

#[test]
fn a_start_fails_when_other_programs_have_left_too_little_for_three_seconds() {
    let mut script = three_models();
    script.measure(30, FREE_GPUS, []);
    let request = script.request("a");
    script.ask_for_memory("a", on_host(50));
    script.wait(2.9);
    assert!(script.is_waiting(request));
    script.wait(0.1);
    assert!(script.expect_refusal(request, 503, "other programs leave 30").failure.retryable);
    script.exit("a");
}

#[test]
fn a_shortage_waits_for_memory_that_was_just_released_but_not_for_ever() {
    let mut script = Script::new([model("large"), ModelSpec { idle: Some(Duration::ZERO), ..model("brief") }]);
    script.measure(30, FREE_GPUS, []);
    let request = script.request("large");
    script.ask_for_memory("large", on_host(50));
    for _ in 0..10 {
        assert!(script.is_waiting(request));
        script.start_idle("brief", 10);
        script.exit("brief");
        script.wait(1.0);
    }
    script.expect_refusal(request, 503, "other programs leave 30");
}

#[test]
fn an_engine_that_cannot_be_seen_on_its_gpu_is_not_counted_twice_while_it_starts() {
    let mut script = three_models();
    script.measure(POOL_BYTES, [50, 0], []);
    begin_start(&mut script, "a", on_gpus(&[0], 40));
    begin_start(&mut script, "b", on_gpus(&[0], 40));
    // The engine has not taken its memory yet.
    script.measure(POOL_BYTES, [50, 0], []);
    script.become_ready("a");
    assert!(!script.has_memory("b"));
}

#[test]
fn no_start_fails_for_memory_that_a_starting_engine_may_be_holding() {
    let mut script = three_models();
    script.measure(POOL_BYTES, [30, 0], []);
    begin_start(&mut script, "a", on_gpus(&[0], 20));
    begin_start(&mut script, "b", on_gpus(&[0], 90));
    // The other programs have gone, and the missing 20 bytes are the engine's.
    script.measure(POOL_BYTES, [80, 0], []);
    script.wait(100.0);
    assert_eq!(script.state("b"), Starting);
    script.become_ready("a");
    script.wait(0.1);
    script.measure(POOL_BYTES, [80, 0], []);
    script.wait(5.0);
    assert_eq!([script.state("a"), script.state("b")], [Draining, Starting]);
}

#[test]
fn a_reservation_grows_at_once_and_shrinks_only_when_the_ready_engine_was_measured() {
    let mut script = three_models();
    let reserved = |script: &Script| script.view("a").memory.reserved[&Pool::Host];
    script.request("a");
    script.open("a", "first version");
    script.report("a", RunReport::NeedsMemory { need: on_host(50), floor: host(20) });
    script.measure(95, FREE_GPUS, [("a", host(5))]);
    script.become_ready("a");
    script.measure(95, FREE_GPUS, [("a", host(5))]);
    assert_eq!(reserved(&script), 50);
    script.wait(0.1);
    script.measure(90, FREE_GPUS, [("a", host(10))]);
    assert_eq!(reserved(&script), 20);
    script.measure(30, FREE_GPUS, [("a", host(70))]);
    script.measure(90, FREE_GPUS, [("a", host(10))]);
    assert_eq!(reserved(&script), 70);

    script.send(Input::Abort);
    script.exit("a");
    assert_eq!(script.policy.peak_memory_of("a"), host(70));
}

#[test]
fn a_lower_memory_limit_applies_before_the_next_measurement() {
    let mut script = three_models();
    script.start_busy("a", 40);
    script.configure(Server { memory: Some(60), ..default_server() }, [model("a"), model("b")]);
    begin_start(&mut script, "b", on_host(40));
    assert!(!script.has_memory("b"));
}
