//! Each check has to fail on a system that is broken from outside.

use crate::dice::{ms, secs};
use crate::locks::{LockPlan, Use};
use crate::nemesis::Trouble;
use crate::plan::{Plan, Sabotage, Weather, Workload};
use crate::run::run;
use crate::world::Check;

/// Three clients at one workload, with no faults.
fn contended(seed: u64, workload: Workload) -> Plan {
    Plan {
        weather: Weather::Calm,
        workloads: vec![workload],
        clients: 3,
        ghosts: 0,
        tasks: 1,
        rounds: 8,
        timings: Vec::new(),
        latency: ms(3),
        lease: secs(1),
        work: vec![ms(30)],
        rest: ms(10),
        cancel: 0.0,
        locks: LockPlan::one_mutex(&[Use::Transact]),
        ..Plan::new(seed)
    }
}

/// Some seed breaks each of `checks` under `sabotage`, and that seed breaks nothing without it.
fn assert_noticed(sabotage: Sabotage, checks: &[Check], plan: impl Fn(u64) -> Plan) {
    for check in checks {
        let breaks = |seed: &u64| {
            let report = run(Plan { sabotage: Some(sabotage), ..plan(*seed) }, false);
            report.violations.iter().any(|(broken, _)| broken == check)
        };
        let seed = (0..200).find(breaks).unwrap_or_else(|| panic!("{check:?} does not notice {sabotage:?}"));
        assert_eq!(run(plan(seed), false).violations, []);
    }
}

#[test]
fn a_store_that_ignores_preconditions_fails_the_lock_checks() {
    use Check::*;
    let checks = [Exclusion, OnlyTheHolder, StaleWrite, LostUpdate, RisingFences];
    assert_noticed(Sabotage::IgnorePreconditions, &checks, |seed| contended(seed, Workload::Locks));
}

#[test]
fn a_store_that_hides_a_waiter_fails_the_queue_check() {
    assert_noticed(Sabotage::HideFirstTicket, &[Check::QueueOrder], |seed| Plan {
        clients: 5,
        ..contended(seed, Workload::Locks)
    });
}

#[test]
fn a_lock_that_is_released_before_the_commit_loses_updates() {
    let checks = [Check::StaleWrite, Check::LostUpdate];
    assert_noticed(Sabotage::ReleaseBeforeCommit, &checks, |seed| contended(seed, Workload::Locks));
}

#[test]
fn a_paused_holder_that_writes_without_its_fence_loses_updates() {
    assert_noticed(Sabotage::WriteWithoutFence, &[Check::LostUpdate], |seed| Plan {
        weather: Weather::Storm { share: 0.1, until: secs(30) },
        troubles: vec![Trouble::Pause],
        locks: LockPlan::one_mutex(&[Use::Outside]),
        ..contended(seed, Workload::Locks)
    });
}

#[test]
fn a_store_that_ignores_preconditions_runs_an_operation_twice() {
    let checks = [Check::Exclusion, Check::ExactlyOnce];
    assert_noticed(Sabotage::IgnorePreconditions, &checks, |seed| contended(seed, Workload::Idempotency));
}

#[test]
fn a_store_that_ignores_preconditions_overruns_the_quota() {
    assert_noticed(Sabotage::IgnorePreconditions, &[Check::Quota], |seed| contended(seed, Workload::Limiter));
}

#[test]
fn a_store_that_ignores_preconditions_loses_additions_to_a_counter() {
    assert_noticed(Sabotage::IgnorePreconditions, &[Check::ExactlyOnce], |seed| {
        contended(seed, Workload::Counter)
    });
}

#[test]
fn a_store_that_ignores_preconditions_brings_back_an_invalidated_value() {
    let checks = [Check::StaleValue, Check::Exclusion];
    assert_noticed(Sabotage::IgnorePreconditions, &checks, |seed| contended(seed, Workload::Cache));
}
