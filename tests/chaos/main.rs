//! Real processes on real emulators, while the network, the processes and the emulator misbehave.
//!
//! `DSLOCK_CHAOS_SECONDS` is how long the faults last, and `DSLOCK_CHAOS_DELAY_MS` is a round trip
//! to add to every request. These tests freeze the emulators, so they run only under `emulator/run`,
//! which starts a private pair.
#![cfg(unix)]

mod audit;
mod faults;
mod history;
mod outside;
mod post;
mod report;
mod run;
#[path = "../support/mod.rs"]
mod support;
mod timing;
mod worker;
mod workloads;

use std::{collections::BTreeSet, time::Duration};

use serde_json::json;

use history::{Rule, Workload};
use run::{Flaw, Plan};
use support::{Target, on_emulators};
use timing::{lease, setting};

/// The test that worker processes enter this binary through.
const WORKER_ENTRY: &str = "the_guarantees_hold_under_faults::legacy";

async fn the_guarantees_hold_under_faults(target: Target) {
    worker::take_over_if_asked().await;
    let seconds = setting("DSLOCK_CHAOS_SECONDS").unwrap_or(15);
    let plan = Plan {
        flaw: None,
        faults_for: Duration::from_secs(seconds),
        overtime: lease() * 180,
        recovery: Some(lease() * 60),
    };
    let report = run::run(&target, plan).await;
    println!("\n{report}");
    assert!(report.violations.is_empty(), "{} violations; the first are above", report.violations.len());
    assert!(report.gaps.is_empty(), "the run proves too little, as it had no {}", report.gaps.join(", no "));
}

async fn the_checks_catch_a_store_that_ignores_preconditions(target: Target) {
    let expected = [
        (Workload::Counter, Rule::TotalsAddUp),
        (Workload::Transfers, Rule::TotalsAddUp),
        (Workload::Fenced, Rule::AnswersAreTrue),
        (Workload::Payments, Rule::NothingAppliesTwice),
        (Workload::Charges, Rule::NothingAppliesTwice),
    ];
    assert_caught(&target, Flaw::IgnoredPreconditions, &expected).await;
}

async fn the_checks_catch_a_release_before_the_commit(target: Target) {
    let expected = [(Workload::Counter, Rule::TotalsAddUp), (Workload::Transfers, Rule::TotalsAddUp)];
    assert_caught(&target, Flaw::ReleaseBeforeCommit, &expected).await;
}

async fn the_checks_catch_a_stale_holder_writing_without_its_fence(target: Target) {
    assert_caught(&target, Flaw::NoFence, &[(Workload::Fenced, Rule::AcknowledgedIsApplied)]).await;
}

async fn the_checks_catch_holders_that_should_not_hold_together(target: Target) {
    let expected = [(Workload::Editions, Rule::TotalsAddUp), (Workload::Permits, Rule::PermitsAreBounded)];
    assert_caught(&target, Flaw::LooseSharing, &expected).await;
}

async fn the_checks_catch_a_lock_that_never_comes_free(target: Target) {
    let foreign = json!({"description": {"stringValue": "never expires"}});
    assert!(target.insert("locks", workloads::COUNTER, foreign).await);
    let recovery = Some(lease() * 2);
    let plan = Plan { flaw: None, faults_for: Duration::ZERO, overtime: Duration::ZERO, recovery };
    let report = run::run(&target, plan).await;
    assert!(report.broken().any(|found| found == (Workload::Counter, Rule::ProgressResumes)), "{report}");
    assert!(report.gaps.iter().any(|gap| gap == "acknowledged Counter"), "{report}");
}

on_emulators!(
    the_guarantees_hold_under_faults,
    the_checks_catch_a_store_that_ignores_preconditions,
    the_checks_catch_a_release_before_the_commit,
    the_checks_catch_a_stale_holder_writing_without_its_fence,
    the_checks_catch_holders_that_should_not_hold_together,
    the_checks_catch_a_lock_that_never_comes_free,
);

/// A flaw shows only when a race goes its way, so this runs for longer and longer until it has.
async fn assert_caught(target: &Target, flaw: Flaw, expected: &[(Workload, Rule)]) {
    let mut unseen = BTreeSet::from_iter(expected.iter().copied());
    for leases in [4, 8, 16, 32, 64] {
        let faults_for = lease() * leases;
        let plan = Plan { flaw: Some(flaw), faults_for, overtime: Duration::ZERO, recovery: None };
        for found in run::run(&Target::new(target.backend), plan).await.broken() {
            unseen.remove(&found);
        }
        if unseen.is_empty() {
            return;
        }
    }
    panic!("{flaw:?} went unnoticed by {unseen:?}");
}
