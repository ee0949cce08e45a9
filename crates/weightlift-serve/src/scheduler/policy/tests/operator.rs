//! Models that are pinned, preloaded or disabled.

use super::script::Script;
use super::*;
use crate::scheduler::ModelState::*;
use crate::scheduler::policy::Input;

fn unload(script: &mut Script, name: &str, disables: bool) {
    script.send(Input::Unload { model: name.into(), disables });
}

#[test]
fn a_pinned_model_is_not_evicted_and_the_one_that_needs_its_memory_is_told_so() {
    let mut script = Script::new([ModelSpec { pinned: true, ..model("a") }, model("b")]);
    script.start_idle("a", 60);
    let request = script.request("b");
    script.ask_for_memory("b", on_host(60));
    script.wait(3.0);
    script.expect_refusal(request, 503, "unload `a` or remove its `pinned`");
    assert_eq!(script.state("a"), Ready);
}

#[test]
fn a_preloaded_model_that_was_evicted_comes_back_when_there_is_room() {
    let mut script = Script::new([preloaded("a"), model("b")]);
    script.complete_start("a", 60);
    let request = script.request("b");
    script.ask_for_memory("b", on_host(60));
    script.exit("a");
    script.become_ready("b");
    script.end(request);
    script.wait(100.0);
    assert_eq!(script.runs_started("a"), 1);
    assert!(script.view("a").stopped.is_some());

    unload(&mut script, "b", false);
    script.exit("b");
    script.complete_start("a", 60);
    assert_eq!((script.state("a"), script.runs_started("a")), (Ready, 2));
}

#[test]
fn a_preloaded_model_that_an_operator_has_unloaded_does_not_come_back_unasked() {
    let mut script = Script::new([preloaded("a")]);
    script.complete_start("a", 60);
    unload(&mut script, "a", false);
    script.exit("a");
    script.wait(100.0);
    assert_eq!(script.runs_started("a"), 1);
}

#[test]
fn a_disabled_model_stays_stopped_under_traffic_and_reloads_until_it_is_loaded() {
    let mut script = Script::new([preloaded("a")]);
    script.complete_start("a", 10);
    let stream = script.request("a");
    unload(&mut script, "a", true);
    script.end(stream);
    script.exit("a");
    script.configure(default_server(), [ModelSpec { preload: true, ..with_config("a", 2) }]);
    script.send(Input::Recheck);
    script.send(Input::RetryFailed);
    let request = script.request("a");
    assert!(!script.expect_refusal(request, 503, "weightlift start a").failure.retryable);
    assert!(script.runs_started("a") == 1 && script.policy.outage().is_some());

    let load = script.load("a");
    script.complete_start("a", 10);
    assert!(script.is_admitted(load) && script.policy.outage().is_none());
}

#[test]
fn a_model_that_the_config_disables_cannot_be_loaded() {
    let mut script = Script::new([ModelSpec { disabled: true, ..preloaded("a") }]);
    let load = script.load("a");
    script.expect_refusal(load, 409, "remove `disabled`");
    assert!(script.runs_started("a") == 0 && script.policy.is_ready());
    script.configure(default_server(), [preloaded("a")]);
    assert_eq!(script.runs_started("a"), 1);
}

#[test]
fn there_is_an_outage_only_while_no_model_can_answer() {
    let mut script = Script::new([model("a"), model("b")]);
    script.request("a");
    script.fail_start("a", permanent_failure());
    assert!(script.policy.outage().is_none());
    script.request("b");
    script.fail_start("b", retryable_failure());
    assert!(script.policy.outage().is_some());
    script.load("b");
    script.complete_start("b", 10);
    assert!(script.policy.outage().is_none());
}
