//! Crashes, back-off, and failures that are remembered.

use super::script::Script;
use super::*;
use crate::scheduler::ModelState::*;
use crate::scheduler::policy::{Input, RunReport};

/// Waits until the model's next run begins, and returns after how many whole seconds that was.
fn seconds_until_restart(script: &mut Script, runs_before: usize) -> u32 {
    let mut waited = 0;
    while script.runs_started("a") == runs_before {
        assert!(waited < 1000, "the model was not started again");
        script.wait(1.0);
        waited += 1;
    }
    waited
}

fn crash_and_restart(script: &mut Script) -> u32 {
    let runs = script.runs_started("a");
    script.crash("a");
    let waited = seconds_until_restart(script, runs);
    script.complete_start("a", 10);
    waited
}

#[test]
fn a_crashed_engine_restarts_at_once_and_then_after_a_growing_pause() {
    let mut script = Script::new([model("a")]);
    script.start_idle("a", 10);
    assert_eq!([(); 8].map(|()| crash_and_restart(&mut script)), [0, 2, 4, 8, 16, 32, 60, 60]);
}

#[test]
fn a_minute_of_service_resets_the_pause() {
    let mut script = Script::new([model("a")]);
    script.start_idle("a", 10);
    crash_and_restart(&mut script);
    script.wait(60.0);
    assert_eq!(crash_and_restart(&mut script), 2);
    script.wait(61.0);
    assert_eq!(crash_and_restart(&mut script), 0);
}

#[test]
fn requests_during_a_backoff_get_the_failure_and_the_time_that_is_left() {
    let mut script = Script::new([model("a")]);
    for backoff in [1.0, 2.0, 4.0] {
        let first = script.request("a");
        script.fail_start("a", retryable_failure());
        assert_eq!(script.expect_refusal(first, 503, "was killed").retry_after, seconds(backoff));
        script.wait(backoff - 0.25);
        let early = script.request("a");
        assert_eq!(script.expect_refusal(early, 503, "was killed").retry_after, seconds(0.25));
        script.wait(0.25);
    }
    assert_eq!(script.runs_started("a"), 3);
}

#[test]
fn a_load_skips_the_backoff() {
    let mut script = Script::new([model("a")]);
    script.request("a");
    script.fail_start("a", retryable_failure());
    let load = script.load("a");
    script.complete_start("a", 10);
    assert!(script.is_admitted(load));
}

#[test]
fn a_preloaded_model_is_tried_again_without_a_request() {
    let mut script = Script::new([preloaded("a")]);
    script.fail_start("a", retryable_failure());
    assert_eq!(script.policy.outage(), Some(retryable_failure()));
    assert_eq!(seconds_until_restart(&mut script, 1), 1);
    script.fail_start("a", permanent_failure());
    script.wait(1000.0);
    assert_eq!(script.runs_started("a"), 2);
    script.send(Input::RetryFailed);
    assert_eq!(script.runs_started("a"), 3);
}

#[test]
fn no_engine_starts_again_on_the_files_of_a_permanent_failure() {
    let mut script = Script::new([model("a")]);
    script.request("a");
    script.fail_start("a", permanent_failure());
    for _ in 0..20 {
        let request = script.request("a");
        assert_eq!(script.state("a"), Failed);
        script.open("a", "first version");
        script.expect_refusal(request, 503, "an argument is wrong");
        script.exit("a");
    }
    assert_eq!(script.view("a").starts.len(), 1);
    assert_eq!(script.view("a").counts.failures["bad_config"], 1);

    script.request("a");
    script.open("a", "second version");
    assert_eq!(script.state("a"), Starting);
}

#[test]
fn a_request_that_comes_during_a_crash_waits_for_the_next_engine() {
    let mut script = Script::new([model("a")]);
    script.start_idle("a", 10);
    script.report("a", RunReport::Crashed);
    let request = script.request("a");
    script.report("a", RunReport::Failed(retryable_failure()));
    script.report("a", RunReport::Ended);
    script.complete_start("a", 10);
    assert_eq!(script.admitted_to(request), Some(script.run("a")));
}

#[test]
fn a_client_that_outlasts_a_crashed_engine_does_not_hold_the_next_one() {
    let mut script = Script::new([ModelSpec { idle: Some(seconds(10.0)), ..model("a") }]);
    let _never_ends = script.start_busy("a", 10);
    crash_and_restart(&mut script);
    script.wait(10.0);
    assert!(script.is_told_to_stop("a"));
}

#[test]
fn a_run_that_ends_without_a_reason_has_failed() {
    let mut script = Script::new([model("a")]);
    let request = script.request("a");
    script.report("a", RunReport::Ended);
    script.expect_refusal(request, 503, "the manager failed");
    assert_eq!(script.runs_started("a"), 1);
}

#[test]
fn a_start_that_succeeds_after_it_was_called_off_gets_no_request() {
    let mut script = Script::new([model("a")]);
    script.request("a");
    script.ask_for_memory("a", on_host(10));
    script.send(Input::Unload { model: "a".into(), disables: false });
    let request = script.request("a");
    script.become_ready("a");
    assert!(script.is_waiting(request));
    assert_eq!(script.view("a").starts[0].outcome, Some("cancelled"));
}
