//! Queues, idle stops, removals and shutdowns.

use super::script::Script;
use super::*;
use crate::scheduler::ModelState::*;
use crate::scheduler::policy::Input;

fn idle_after(idle: f64) -> ModelSpec {
    ModelSpec { idle: Some(seconds(idle)), ..model("a") }
}

#[test]
fn the_idle_time_runs_from_the_end_of_the_last_request() {
    let mut script = Script::new([idle_after(300.0)]);
    let stream = script.start_busy("a", 10);
    script.wait(1000.0);
    assert_eq!(script.state("a"), Ready);
    script.end(stream);
    script.wait(299.0);
    let another = script.request("a");
    script.end(another);
    script.wait(299.9);
    assert_eq!(script.state("a"), Ready);
    script.wait(0.1);
    script.exit("a");
    assert_eq!(script.state("a"), Stopped);
}

#[test]
fn a_model_with_no_idle_time_serves_those_who_waited_before_it_stops() {
    let mut script = Script::new([idle_after(0.0)]);
    let request = script.start_busy("a", 10);
    assert!(!script.is_told_to_stop("a"));
    script.end(request);
    assert!(script.is_told_to_stop("a"));
}

#[test]
fn a_request_during_a_stop_waits_for_the_next_run() {
    let mut script = Script::new([idle_after(0.0)]);
    script.start_idle("a", 10);
    let request = script.request("a");
    assert_eq!(script.runs_started("a"), 1);
    script.exit("a");
    script.complete_start("a", 10);
    assert_eq!(script.admitted_to(request), Some(script.run("a")));
}

#[test]
fn a_full_queue_refuses_until_a_client_gives_up_and_does_not_limit_a_ready_model() {
    let mut script = Script::with_server(Server { max_queue: 2, ..default_server() }, [model("a")]);
    let [first, second, third] = [(); 3].map(|()| script.request("a"));
    script.expect_refusal(third, 429, "2 requests are waiting");
    script.end(first);
    let fourth = script.request("a");
    script.complete_start("a", 10);
    assert!(script.is_waiting(first) && script.is_admitted(second) && script.is_admitted(fourth));
    let more = [(); 5].map(|()| script.request("a"));
    assert!(more.iter().all(|request| script.is_admitted(*request)));
}

#[test]
fn a_request_is_refused_after_the_max_wait_of_its_arrival_and_the_start_goes_on() {
    let mut script = Script::new([model("a")]);
    let early = script.request("a");
    script.configure(Server { max_wait: seconds(2.0), ..default_server() }, [model("a")]);
    let late = script.request("a");
    script.wait(1.9);
    assert!(script.is_waiting(late));
    script.wait(0.1);
    script.expect_refusal(late, 503, "not ready after 2 s");
    script.wait(597.0);
    assert!(script.is_waiting(early));
    script.wait(1.0);
    script.expect_refusal(early, 503, "not ready after 600 s");
    script.complete_start("a", 10);
    assert_eq!(script.state("a"), Ready);
}

#[test]
fn a_removed_model_refuses_its_queue_and_is_forgotten_after_its_last_request() {
    let mut script = Script::new([model("busy"), model("starting"), model("kept")]);
    let stream = script.start_busy("busy", 10);
    let queued = script.request("starting");
    script.configure(default_server(), [model("kept")]);
    script.expect_refusal(queued, 404, "has left the config");
    script.exit("starting");
    assert!(script.policy.has_one_model() && !script.policy.has_applied_config());
    script.end(stream);
    script.exit("busy");
    assert_eq!(script.policy.views(script.now).count(), 1);
    assert!(script.policy.has_applied_config());
}

#[test]
fn turning_preload_on_for_a_running_model_leaves_nothing_to_wait_for() {
    let mut script = Script::new([model("a")]);
    script.start_idle("a", 10);
    script.configure(default_server(), [preloaded("a")]);
    assert!(script.policy.has_applied_config());
}

#[test]
fn the_server_is_ready_once_each_preloaded_model_has_started_or_failed() {
    let mut script = Script::new([preloaded("a"), preloaded("b"), model("c")]);
    script.complete_start("a", 10);
    assert!(!script.policy.is_ready());
    script.fail_start("b", permanent_failure());
    assert!(script.policy.is_ready() && script.policy.outage().is_none());
    assert_eq!(script.runs_started("c"), 0);
}

#[test]
fn a_shutdown_serves_the_queue_and_an_abort_does_not() {
    let mut script = Script::new([model("a"), model("b"), preloaded("c")]);
    let served = script.request("a");
    let aborted = script.request("b");
    script.send(Input::Close);
    let late = script.request("a");
    script.expect_refusal(late, 503, "shutting down");
    script.exit("c");
    script.complete_start("a", 10);
    assert!(script.is_admitted(served) && !script.is_told_to_stop("a"));

    script.send(Input::Abort);
    script.expect_refusal(aborted, 503, "shutting down");
    script.exit("a");
    script.exit("b");
    assert!(!script.policy.is_empty());
    script.end(served);
    assert!(script.policy.is_empty());
}
