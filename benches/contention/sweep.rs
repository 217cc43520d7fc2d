//! The workloads at sizes, holds, timings and seeds that have no target, where tuning would show.

use crate::case::{Case, Filter, Workload};
use crate::figures::Figures;
use crate::run_all;

const TIMINGS: &[&str] = &["relay", "region", "20/10/60", "far"];
/// Of the one client that is not in the database's region.
const DISTANCES: &[&str] = &["region", "30/10/40", "far", "250/15/80"];

/// The timings, the numbers of clients, and the holds in milliseconds.
fn ranges(workload: Workload) -> (&'static [&'static str], &'static [u32], &'static [u32]) {
    match workload {
        Workload::Loop => (TIMINGS, &[2, 3, 5, 16, 100, 500], &[0, 50, 500]),
        Workload::Herd => (TIMINGS, &[2, 10, 60, 500], &[0, 100]),
        Workload::Distant => (DISTANCES, &[2, 8, 30], &[0, 200]),
        Workload::Holders => (TIMINGS, &[2, 30, 150, 500], &[20_000, 100_000, 300_000]),
        Workload::Readers => (TIMINGS, &[2, 6, 50, 200], &[10, 500, 5000]),
        Workload::Permits => (TIMINGS, &[2, 6, 60, 200], &[10, 500, 5000]),
        Workload::Outage => (TIMINGS, &[2, 10, 50], &[0, 1000]),
        Workload::Blocked => (TIMINGS, &[1, 3], &[45_000, 120_000]),
        Workload::DistantLimit => (DISTANCES, &[2, 4, 12], &[20, 300]),
    }
}

/// Every timing at every size. The holds take turns, and each case has a seed of its own.
fn cases(workload: Workload) -> Vec<Case> {
    let (timings, sizes, holds) = ranges(workload);
    let mut cases = Vec::new();
    for (row, clients) in sizes.iter().enumerate() {
        for (column, timing) in timings.iter().enumerate() {
            let (hold, seed) = (holds[(row + column) % holds.len()], cases.len() + 2);
            cases.push(format!("{} {timing} {clients} {hold} {seed}", workload.name()).parse().unwrap());
        }
    }
    cases
}

pub fn report(filter: &Filter) {
    println!("### Contention at other sizes, holds, timings and seeds\n\n{}\n", Figures::LEGEND);
    println!("| Arguments | {} |\n{}|", Figures::HEAD, "|---".repeat(8));
    let cases: Vec<_> =
        Workload::ALL.into_iter().flat_map(cases).filter(|case| filter.admits(case)).collect();
    let mut failing = Vec::new();
    run_all(&cases, |index, figures| {
        println!("| `{}` | {} |", cases[index], figures.cells());
        if figures.errors > 0 {
            failing.push(format!("- `{}`: {}", cases[index], figures.errors));
        }
    });
    println!("\n{} of {} cases have errors.", failing.len(), cases.len());
    if !failing.is_empty() {
        println!("\n{}", failing.join("\n"));
    }
}
