//! What must hold in every simulated world.
//!
//! `cargo test -p weightlift-serve -- --ignored` checks the same properties with 25 times as many seeds.

use std::collections::BTreeMap;
use std::ops::Range;

use super::simulation::{
    Conditions, Findings, LONGEST_EXIT, LONGEST_GRACE, LONGEST_LAUNCH, LONGEST_OPEN, LONGEST_REQUEST, LONGEST_SWAP,
    MOST_MODELS, Millis, TICK, simulate,
};

const SEEDS: u64 = 40;

/// Short lives in which everything goes wrong often.
const CHAOS: Conditions = Conditions {
    duration: 40_000,
    max_wait: 8000,
    trouble: 0.1,
    hangs_for_ever: false,
    operator_pause: 3000,
    only_rollouts: false,
};

/// Names the seed of a world in which a check fails, or the world or the policy panics.
struct ReportSeed(u64);

impl Drop for ReportSeed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("this happened with the seed {}", self.0);
        }
    }
}

/// Checks the world of each seed, and that each thing in `must_happen`, and each kind of weight swap, happened in at
/// least one of them.
fn check_worlds(seeds: Range<u64>, conditions: Conditions, must_happen: &[&str], check: impl Fn(&Findings)) {
    let mut counts = BTreeMap::<_, u64>::new();
    for seed in seeds {
        let _report = ReportSeed(seed);
        let findings = simulate(seed, conditions);
        check(&findings);
        for (what, count) in findings.counts {
            *counts.entry(what).or_default() += count;
        }
    }
    let swaps = ["swap between models", "swap in a rollout", "good swap", "failed swap", "hung swap"];
    for what in must_happen.iter().chain(&swaps) {
        assert!(counts.get(what).is_some_and(|count| *count > 0), "no world had any {what}: {counts:?}");
    }
}

fn check_memory(seeds: Range<u64>) {
    let must_happen = ["grant", "eviction", "shortage", "crash", "cancelled start", "changed model"];
    check_worlds(seeds, CHAOS, &must_happen, |findings| {
        assert_eq!(findings.overcommitments, [""; 0]);
        assert_eq!(findings.false_shortages, [""; 0]);
        assert_eq!(findings.pinned_evictions, 0);
    });
}

fn check_fairness(seeds: Range<u64>) {
    /// The longest that one model can keep the memory from another: it fetches, tries a swap, starts, serves for the
    /// grace period, finishes its requests and exits.
    const TURN: Millis =
        2 * LONGEST_OPEN + LONGEST_SWAP + LONGEST_LAUNCH + LONGEST_GRACE + TICK + LONGEST_REQUEST + LONGEST_EXIT;
    // A request waits for the end of its own model's last turn, for one turn of each other model, and for its start.
    let longest_fair_wait = (MOST_MODELS as u64 + 1) * TURN;
    // The traffic lasts much longer than that, and no request times out, so that one that starves is seen.
    let conditions = Conditions {
        duration: 3 * longest_fair_wait,
        max_wait: 1_000_000,
        trouble: 0.01,
        hangs_for_ever: false,
        operator_pause: 60_000,
        only_rollouts: false,
    };
    check_worlds(seeds, conditions, &["admission", "eviction", "shortage", "hang"], |findings| {
        let longest = findings.longest_wait_for_a_turn;
        assert!(longest <= longest_fair_wait, "a request waited {longest} ms for its turn");
    });
}

fn check_endings(seeds: Range<u64>) {
    let conditions = Conditions { hangs_for_ever: true, ..CHAOS };
    let must_happen = [
        "admission",
        "timeout",
        "full queue",
        "client that gave up",
        "hang",
        "crash",
        "retryable failure",
        "permanent failure",
        "cancelled start",
        "changed model",
        "change of adapters",
        "removed or restored model",
        "load",
        "unload",
    ];
    check_worlds(seeds, conditions, &must_happen, |findings| {
        assert!(findings.longest_wait <= conditions.max_wait + TICK, "a request waited {} ms", findings.longest_wait);
        assert_eq!(findings.unfinished, [""; 0]);
    });
}

fn check_rollouts(seeds: Range<u64>) {
    let conditions = Conditions { max_wait: 1_000_000, trouble: 0.0, only_rollouts: true, ..CHAOS };
    check_worlds(seeds, conditions, &["rollout", "bad version", "restore", "eviction"], |findings| {
        assert_eq!(findings.refusals_after_service, [""; 0]);
        assert_eq!(findings.stale_admissions, [""; 0]);
        assert_eq!(findings.wrong_weights, [""; 0]);
        assert_eq!(findings.overcommitments, [""; 0]);
        assert_eq!(findings.unfinished, [""; 0]);
    });
}

fn check_weights(seeds: Range<u64>) {
    let must_happen = ["admission", "crash", "cancelled start", "change of adapters", "unload"];
    check_worlds(seeds, CHAOS, &must_happen, |findings| assert_eq!(findings.wrong_weights, [""; 0]));
}

#[test]
fn no_request_is_answered_by_another_models_weights() {
    check_weights(0..SEEDS);
}

#[test]
fn no_rollout_good_or_bad_fails_a_request() {
    check_rollouts(0..SEEDS);
}

#[test]
fn memory_is_never_overcommitted() {
    check_memory(0..SEEDS);
}

#[test]
fn nobody_starves() {
    check_fairness(0..SEEDS);
}

#[test]
fn every_request_ends() {
    check_endings(0..SEEDS);
}

#[test]
#[ignore = "takes about a minute"]
fn the_properties_hold_for_many_more_seeds() {
    let seeds = SEEDS..25 * SEEDS;
    check_memory(seeds.clone());
    check_fairness(seeds.clone());
    check_rollouts(seeds.clone());
    check_weights(seeds.clone());
    check_endings(seeds);
}
