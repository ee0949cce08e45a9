//! New versions that start beside the old one or in its place, and what follows when they fail.

use super::script::Script;
use super::*;
use crate::scheduler::ModelState::*;
use crate::scheduler::policy::{Input, RunId, RunReport};
use crate::scheduler::view::RolloutState;

/// Returns a script in which config 1 of `a` is idle and holds `bytes`, and that run.
fn serving(bytes: u64) -> (Script, RunId) {
    let mut script = Script::new([with_config("a", 1)]);
    script.start_idle("a", bytes);
    let old = script.run("a");
    (script, old)
}

fn reconfigure(script: &mut Script, number: u32) {
    script.configure(default_server(), [with_config("a", number)]);
}

fn rollout_state(script: &Script) -> Option<RolloutState> {
    script.view("a").rollout.map(|rollout| rollout.state)
}

/// Takes a rollout whose files are open to the point where the `old` run has gone and the new one has 60 bytes.
fn swap(script: &mut Script, old: RunId) {
    script.need_memory("a", on_host(60));
    script.report("a", RunReport::Fetched);
    script.exit_run(old);
}

fn fail(script: &mut Script, failure: Failure) {
    script.report("a", RunReport::Failed(failure));
    script.report("a", RunReport::Ended);
}

#[test]
fn the_old_version_serves_until_the_new_one_is_ready_and_then_finishes_its_streams() {
    let (mut script, old) = serving(10);
    let stream = script.request("a");
    reconfigure(&mut script, 2);
    script.ask_for_memory("a", on_host(10));
    assert_eq!(script.answering_run("a"), Some(old));
    assert!(rollout_state(&script) == Some(RolloutState::Starting) && !script.policy.is_settled());

    script.become_ready("a");
    assert_eq!(script.answering_run("a"), Some(script.run("a")));
    assert!(script.told_to_stop.is_empty() && script.policy.is_settled());
    script.end(stream);
    script.exit_run(old);
    assert_eq!((script.state("a"), rollout_state(&script)), (Ready, None));
    assert_eq!(script.view("a").counts.rollouts, 1);
}

#[test]
fn a_change_that_needs_no_new_engine_starts_none() {
    let (mut script, old) = serving(10);
    let spec = ModelSpec { idle: Some(seconds(60.0)), aliases: vec!["b".into()], ..with_config("a", 1) };
    script.configure(default_server(), [spec]);
    assert_eq!((script.answering_run("b"), script.runs_started("a")), (Some(old), 1));
}

#[test]
fn a_stream_that_outlasts_the_drain_timeout_is_cut_short() {
    let (mut script, old) = serving(10);
    script.request("a");
    reconfigure(&mut script, 2);
    script.complete_start("a", 10);
    script.wait(299.9);
    assert!(script.told_to_stop.is_empty());
    script.wait(0.1);
    assert_eq!(script.told_to_stop, [old]);
}

#[test]
fn a_failed_rollout_leaves_the_old_version_serving_until_the_config_is_put_back() {
    let (mut script, old) = serving(10);
    reconfigure(&mut script, 2);
    script.fail_start("a", permanent_failure());
    script.wait(1000.0);
    assert_eq!((script.answering_run("a"), script.runs_started("a")), (Some(old), 2));
    assert!(rollout_state(&script) == Some(RolloutState::Failed) && script.policy.is_settled());
    assert!(script.policy.rollout_failure().is_some_and(|failure| failure.message.contains("an argument is wrong")));
    assert!(script.policy.outage().is_none());

    reconfigure(&mut script, 1);
    assert_eq!((script.answering_run("a"), script.runs_started("a")), (Some(old), 2));
    assert!(rollout_state(&script).is_none() && script.policy.rollout_failure().is_none());
}

#[test]
fn a_rollout_whose_failure_may_pass_is_tried_again_beside_the_old_version() {
    let (mut script, old) = serving(10);
    reconfigure(&mut script, 2);
    script.fail_start("a", retryable_failure());
    assert!(script.policy.is_settled() && script.policy.rollout_failure().is_some());
    script.wait(1.0);
    assert_eq!(script.answering_run("a"), Some(old));
    script.complete_start("a", 10);
    assert!(script.told_to_stop == [old] && script.policy.rollout_failure().is_none());
}

#[test]
fn a_newer_config_calls_off_the_rollout_that_is_under_way() {
    let (mut script, old) = serving(10);
    reconfigure(&mut script, 2);
    script.ask_for_memory("a", on_host(10));
    let overtaken = script.run("a");
    reconfigure(&mut script, 3);
    assert_eq!((&script.told_to_stop, script.newest_version("a")), (&vec![overtaken], ("3".into(), None)));
    assert_eq!(script.answering_run("a"), Some(old));
}

#[test]
fn a_reload_rolls_out_replaced_files_and_leaves_no_trace_if_there_are_none() {
    let (mut script, old) = serving(10);
    script.send(Input::Recheck);
    assert!(rollout_state(&script).is_none() && !script.policy.is_settled());
    script.open("a", "first version");
    script.exit("a");
    assert_eq!((script.answering_run("a"), script.view("a").starts.len()), (Some(old), 1));

    script.send(Input::Recheck);
    script.open("a", "second version");
    script.need_memory("a", on_host(10));
    script.become_ready("a");
    script.exit_run(old);
    assert_eq!(script.view("a").version.as_deref(), Some("second version"));
}

#[test]
fn versions_that_do_not_fit_together_swap_only_once_the_new_one_is_fetched() {
    let (mut script, old) = serving(60);
    reconfigure(&mut script, 2);
    script.ask_for_memory("a", on_host(60));
    script.wait(100.0);
    let stream = script.request("a");
    assert_eq!(script.admitted_to(stream), Some(old));

    script.report("a", RunReport::Fetched);
    let held = script.request("a");
    assert!(script.is_waiting(held) && rollout_state(&script) == Some(RolloutState::Swapping));
    script.end(stream);
    script.exit_run(old);
    script.become_ready("a");
    assert_eq!(script.admitted_to(held), Some(script.run("a")));
}

#[test]
fn a_swap_that_fails_brings_the_old_version_back_for_the_held_requests_and_is_not_repeated() {
    for failure in [permanent_failure(), retryable_failure()] {
        let (mut script, old) = serving(60);
        reconfigure(&mut script, 2);
        script.open("a", "second version");
        swap(&mut script, old);
        let held = script.request("a");
        fail(&mut script, failure);
        assert_eq!(script.newest_version("a"), ("1".into(), Some("first version")));
        assert!(script.is_waiting(held) && !script.policy.is_settled());
        script.complete_start("a", 60);
        script.end(held);
        script.wait(1000.0);
        assert_eq!((script.admitted_to(held), script.runs_started("a")), (Some(script.run("a")), 3));
        assert!(rollout_state(&script) == Some(RolloutState::Failed) && script.policy.is_settled());
    }
}

#[test]
fn if_the_old_version_cannot_come_back_requests_get_the_failure_of_the_new_one() {
    let (mut script, old) = serving(60);
    reconfigure(&mut script, 2);
    script.open("a", "second version");
    swap(&mut script, old);
    let held = script.request("a");
    fail(&mut script, permanent_failure());
    fail(&mut script, Failure::new(ErrorCode::NotFound, "the old files are gone", "put them back"));
    script.expect_refusal(held, 503, "an argument is wrong");
    assert!(script.policy.rollout_failure().is_some_and(|failure| failure.message.contains("cannot come back")));
    assert!(script.policy.is_settled() && script.policy.outage().is_some());
}

#[test]
fn a_version_that_can_never_fit_does_not_stop_the_old_one() {
    let (mut script, old) = serving(30);
    script.measure(30, [POOL_BYTES; 2], [("a", [(crate::memory::Pool::Host, 30)].into())]);
    reconfigure(&mut script, 2);
    script.ask_for_memory("a", on_host(80));
    script.report("a", RunReport::Fetched);
    script.wait(3.0);
    script.exit("a");
    assert_eq!((script.answering_run("a"), rollout_state(&script)), (Some(old), Some(RolloutState::Failed)));
}

#[test]
fn a_rollout_evicts_an_idle_model_but_swaps_rather_than_evict_a_busy_one() {
    for is_busy in [false, true] {
        let mut script = Script::new([with_config("a", 1), model("b")]);
        script.start_idle("a", 40);
        let old = script.run("a");
        let request = script.start_busy("b", 40);
        if !is_busy {
            script.end(request);
        }
        script.configure(default_server(), [with_config("a", 2), model("b")]);
        script.ask_for_memory("a", on_host(40));
        script.report("a", RunReport::Fetched);
        script.wait(100.0);
        assert_eq!(script.told_to_stop, [if is_busy { old } else { script.run("b") }]);
    }
}

#[test]
fn a_stopped_model_whose_new_config_fails_starts_as_it_last_served() {
    let (mut script, _) = serving(10);
    script.send(Input::Unload { model: "a".into(), disables: false });
    script.exit("a");
    reconfigure(&mut script, 2);
    let request = script.request("a");
    script.fail_start("a", permanent_failure());
    assert_eq!(script.newest_version("a").0, "1");
    script.complete_start("a", 10);
    assert!(script.is_admitted(request) && rollout_state(&script) == Some(RolloutState::Failed));
}

fn crash(script: &mut Script, run: RunId) {
    for report in [RunReport::Crashed, RunReport::Failed(retryable_failure()), RunReport::Ended] {
        script.send(Input::Run(run, report));
    }
}

#[test]
fn after_a_crash_requests_wait_for_a_new_version_that_has_its_weights() {
    let (mut script, old) = serving(10);
    reconfigure(&mut script, 2);
    script.report("a", RunReport::Fetched);
    crash(&mut script, old);
    let request = script.request("a");
    script.complete_start("a", 10);
    assert_eq!((script.admitted_to(request), script.runs_started("a")), (Some(script.run("a")), 2));
}

#[test]
fn after_a_crash_the_old_version_comes_back_if_the_new_one_is_still_being_fetched() {
    let (mut script, old) = serving(10);
    reconfigure(&mut script, 2);
    script.ask_for_memory("a", on_host(10));
    let postponed = script.run("a");
    crash(&mut script, old);
    script.exit_run(postponed);
    assert_eq!(script.newest_version("a"), ("1".into(), Some("first version")));
    script.complete_start("a", 10);
    assert_eq!((script.state("a"), script.newest_version("a")), (Ready, ("2".into(), None)));
    assert!(!script.policy.is_settled());
}

#[test]
fn a_check_of_the_files_does_not_hold_up_a_model_that_was_evicted_meanwhile() {
    let mut script = Script::new([model("a"), model("b")]);
    script.start_idle("a", 60);
    let old = script.run("a");
    script.send(Input::Recheck);
    let check = script.run("a");
    script.request("b");
    script.ask_for_memory("b", on_host(60));
    script.exit_run(old);
    script.request("a");
    assert!(script.told_to_stop.contains(&check) && script.runs_started("a") == 3);
}

#[test]
fn a_reload_waits_for_a_second_edit_during_a_swap() {
    let (mut script, old) = serving(60);
    reconfigure(&mut script, 2);
    script.open("a", "first version");
    swap(&mut script, old);
    let overtaken = script.run("a");
    reconfigure(&mut script, 3);
    script.exit_run(overtaken);
    assert!(!script.policy.is_settled());
    script.fail_start("a", permanent_failure());
    script.complete_start("a", 60);
    assert!(script.policy.is_settled() && script.policy.rollout_failure().is_some());
}

#[test]
fn a_reload_waits_for_a_preloaded_model_and_tries_one_that_has_failed_again() {
    let mut script = Script::new([]);
    script.configure(default_server(), [preloaded("a")]);
    assert!(!script.policy.is_settled());
    script.fail_start("a", permanent_failure());
    assert!(script.policy.is_settled() && script.state("a") == Failed);
    script.send(Input::Recheck);
    script.open("a", "mended version");
    script.need_memory("a", on_host(10));
    script.become_ready("a");
    assert!(script.policy.is_settled() && script.state("a") == Ready);
}

#[test]
fn old_settings_that_come_back_with_new_files_are_not_called_the_old_version() {
    let (mut script, old) = serving(60);
    reconfigure(&mut script, 2);
    script.open("a", "second version");
    swap(&mut script, old);
    fail(&mut script, permanent_failure());
    script.open("a", "second version");
    script.need_memory("a", on_host(60));
    script.become_ready("a");
    assert!(script.policy.rollout_failure().is_some_and(|failure| failure.message.contains("with the new files")));
}
