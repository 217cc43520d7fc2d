//! Runs the real library on a modelled database under paused time, so that its figures are free of
//! noise. See docs/evidence.md.

mod case;
mod figures;
mod sweep;
mod targets;
mod workload;

use std::num::NonZero;
use std::process::ExitCode;
use std::sync::mpsc::channel;
use std::{env, thread};

use parking_lot::Mutex;

use case::{Case, Filter, is_timing};
use figures::Figures;

const USAGE: &str = "\
Measures locks and limits under contention, on a modelled database. It needs no emulator.

Usage: benches/run contention [FILTER]...        the cases that have a target, as a Markdown table
       benches/run contention sweep [FILTER]...  other sizes, holds, timings and seeds
       benches/run contention WORKLOAD TIMING CLIENTS HOLD_MS [SEED]

FILTER    a WORKLOAD to run, or the most clients that a case may have
WORKLOAD  loop, herd, distant, holders, readers, permits, outage, blocked or distant-limit
TIMING    relay, region, far, or ONE_WAY/READ/COMMIT in milliseconds";

/// A missed target is a result. Only bad arguments, or a lock with too many holders, fail the run.
fn main() -> ExitCode {
    // Cargo passes `--bench` to `cargo bench`, and not to `cargo test`.
    let (bench, words): (Vec<_>, Vec<_>) = env::args().skip(1).partition(|word| word == "--bench");
    if bench.is_empty() {
        return ExitCode::SUCCESS;
    }
    match command(&words.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(mistake) => {
            eprintln!("error: {mistake}\n\n{USAGE}");
            ExitCode::from(2)
        }
    }
}

fn command(words: &[&str]) -> Result<(), String> {
    match words {
        ["-h" | "--help"] => println!("{USAGE}"),
        ["sweep", filter @ ..] => sweep::report(&Filter::new(filter)?),
        [_, second, ..] if is_timing(second) => println!("{}", workload::run(&words.join(" ").parse()?)),
        filter => targets::report(&Filter::new(filter)?),
    }
    Ok(())
}

/// Runs `cases` on all cores, and gives `each` their indices and figures, in order.
fn run_all(cases: &[Case], mut each: impl FnMut(usize, Figures)) {
    let (senders, receivers): (Vec<_>, Vec<_>) = cases.iter().map(|_| channel()).unzip();
    let jobs = Mutex::new(cases.iter().zip(senders));
    let next = || jobs.lock().next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, NonZero::get) {
            scope.spawn(|| {
                while let Some((case, sender)) = next() {
                    // Nobody listens once a case has panicked.
                    if sender.send(workload::run(case)).is_err() {
                        break;
                    }
                }
            });
        }
        for (index, receiver) in receivers.into_iter().enumerate() {
            each(index, receiver.recv().unwrap_or_else(|_| panic!("`{}` panicked", cases[index])));
        }
    });
}
