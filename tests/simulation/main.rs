//! The real library, many clients and seeded faults, under paused time. See docs/evidence.md.
//!
//! `DSLOCK_SEEDS=N` runs the first N seeds. `DSLOCK_SEED=N` replays one, and prints its history.

mod actor;
mod cache;
mod checkers;
mod clock;
mod data;
mod dice;
mod faulty_store;
mod health;
mod idempotency;
mod ledger;
mod limits;
mod locks;
mod nemesis;
mod plan;
mod regressions;
mod run;
mod sweep;
mod world;

use std::io::{Write, stdout};

use plan::Plan;
use run::run;

const USUAL_SEEDS: u64 = 400;
const LONG_RUN: u64 = 10_000;
const FAILURES_SHOWN: usize = 20;

/// What the seeds must have exercised, or their passing would mean little. What follows the blank
/// line is rare, and certain only in a long run.
const EXPECTED: &str = include_str!("expected.txt");

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    let number = text.trim().replace(['_', ','], "").parse();
    Some(number.unwrap_or_else(|_| panic!("{name} is {text:?}; it must be a whole number")))
}

/// Output goes straight to stdout, past the test harness, so that a passing run shows it too.
#[test]
fn no_seed_breaks_a_promise() {
    if let Some(seed) = setting("DSLOCK_SEED") {
        let report = run(Plan::new(seed), true);
        write!(stdout(), "{:?}\n{}", Plan::new(seed), report.trace).unwrap();
        return assert_eq!(report.violations, []);
    }
    let seeds = setting("DSLOCK_SEEDS").unwrap_or(USUAL_SEEDS);
    let totals = sweep::sweep(seeds);
    let counts: String = totals.seen.iter().map(|(what, count)| format!("{count:>12}  {what}\n")).collect();
    write!(stdout(), "\n{seeds:>12}  seeds\n{counts}").unwrap();

    let describe = |(seed, (check, message))| format!("\nDSLOCK_SEED={seed}: {check:?} {message}");
    let failures = totals.failures.len();
    let shown: String = totals.failures.into_iter().take(FAILURES_SHOWN).map(describe).collect();
    assert!(failures == 0, "{failures} of {seeds} seeds failed:{shown}");
    if seeds >= USUAL_SEEDS {
        let due = EXPECTED.lines().take_while(|what| seeds >= LONG_RUN || !what.is_empty());
        let missing: Vec<_> =
            due.filter(|what| !what.is_empty() && !totals.seen.contains_key(what)).collect();
        assert!(missing.is_empty(), "no seed exercised {missing:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    // Several tasks in a client, as the order in which they wake is what most easily escapes a seed.
    let plan = |seed| Plan { tasks: 4, rounds: 3, clients: 2, ..Plan::new(seed) };
    let history = move |seed| run(plan(seed), true);
    for seed in 2..62 {
        let first = history(seed);
        let again = std::thread::spawn(move || history(seed)).join().unwrap();
        assert!(first.trace.lines().count() > 10 && first.trace == again.trace, "seed {seed} differs");
        assert_eq!(first.seen, run(plan(seed), false).seen, "tracing changes seed {seed}");
    }
    assert_ne!(history(2).trace, history(3).trace);
}
