//! Runs many seeds on all cores.

use std::collections::BTreeMap;
use std::io::Write;
use std::num::NonZero;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use crate::plan::Plan;
use crate::run::run;
use crate::world::Check;

/// A loop that never yields stops simulated time too, so only the real clock can tell.
const STUCK: Duration = Duration::from_mins(2);

#[derive(Default)]
pub struct Totals {
    pub seen: BTreeMap<&'static str, u64>,
    /// The first violation of each seed that has one.
    pub failures: BTreeMap<u64, (Check, String)>,
}

pub fn sweep(seeds: u64) -> Totals {
    let (next, (reports, received)) = (AtomicU64::new(0), channel());
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let mut totals = Totals::default();
    thread::scope(|scope| {
        for reports in vec![reports; threads] {
            let next = &next;
            scope.spawn(move || {
                while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| *seed < seeds)
                {
                    reports.send((seed, run(Plan::new(seed), false))).unwrap();
                }
            });
        }
        let mut done = vec![false; seeds as usize];
        loop {
            let (seed, report) = match received.recv_timeout(STUCK) {
                Ok(finished) => finished,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    let seed = done.iter().position(|done| !done).unwrap();
                    // The harness would lose what it has captured.
                    writeln!(std::io::stderr().lock(), "seed {seed} is in an endless loop").unwrap();
                    std::process::exit(1);
                }
            };
            done[seed as usize] = true;
            report.seen.into_iter().for_each(|(what, count)| *totals.seen.entry(what).or_default() += count);
            if let Some((check, message)) = report.violations.into_iter().next() {
                // A long run need not end before its first failure can be looked into.
                writeln!(std::io::stderr().lock(), "seed {seed}: {check:?} {message}").unwrap();
                totals.failures.insert(seed, (check, message));
            }
        }
    });
    totals
}
