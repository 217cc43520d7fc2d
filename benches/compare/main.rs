//! Measures this library beside Google's lock and a bare insert and delete. Start it with `benches/run`.

mod chart;
mod crew;
mod history;
mod job;
mod rows;
mod stage;
#[path = "../../tests/support/mod.rs"]
mod support;
mod table;
mod wire;
mod worker;

use std::{
    env,
    error::Error,
    fs,
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use clap::{Parser, ValueEnum, builder::PossibleValuesParser};
use datastore_lock::{
    Client,
    testing::{FaultyStore, MemoryStore},
};
use tokio::{runtime::Builder, time::timeout};

use rows::{ROWS, Row, Runs};
use stage::{Baselines, Stage};
use support::Backend;
use table::Line;

type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;

const EMULATORS: [(&str, &str, Backend); 2] = [
    ("legacy", "Datastore emulator", Backend::Legacy),
    ("firestore", "Firestore emulator", Backend::Firestore),
];

/// Times locks and the other features through a relay with a 20 ms round trip, and prints Markdown.
#[derive(Parser)]
#[command(bin_name = "benches/run")]
struct Options {
    /// Rows, tables and emulators to run; by default all but list-large
    #[arg(value_parser = PossibleValuesParser::new(selectors()))]
    only: Vec<String>,
    /// The length of a contended run; repeats and leases scale with it
    #[arg(long, env = "DSLOCK_BENCH_SECONDS", default_value_t = 8, value_parser = 1..=600)]
    seconds: i64,
    /// Where to write the chart
    #[arg(long, default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/performance.svg"))]
    chart: PathBuf,
    #[arg(long, hide = true)]
    worker: Option<WorkerStore>,
    /// Cargo passes this to `cargo bench`, and not to `cargo test`.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum WorkerStore {
    Datastore,
    Memory,
}

fn selectors() -> Vec<&'static str> {
    let groups = EMULATORS.iter().map(|emulator| emulator.0).chain(["targets", "features"]);
    groups.chain(ROWS.iter().map(|row| row.name)).collect()
}

impl Options {
    /// The items that the command line names, or all if it names none of them.
    fn choose<'a, T>(&self, items: &'a [T], is_called: impl Fn(&T, &str) -> bool) -> Vec<&'a T> {
        let named = |item: &&T| self.only.iter().any(|word| is_called(item, word));
        let chosen: Vec<_> = items.iter().filter(named).collect();
        if chosen.is_empty() { items.iter().collect() } else { chosen }
    }
}

fn main() -> Fallible<ExitCode> {
    let options = Options::parse();
    if let Some(store) = options.worker {
        // One thread, like the Node workers.
        Builder::new_current_thread().enable_all().build()?.block_on(async {
            match store {
                WorkerStore::Datastore => worker::serve(Client::from_env().await?, None).await,
                WorkerStore::Memory => {
                    let store = FaultyStore::new(MemoryStore::new());
                    worker::serve(store.client(), Some(store)).await
                }
            }
        })?;
    } else if options.bench {
        return Builder::new_multi_thread().enable_all().build()?.block_on(compare(&options));
    }
    Ok(ExitCode::SUCCESS)
}

/// A missed target is a result. Only a row that breaks, or sees a wrong answer, fails the run.
async fn compare(options: &Options) -> Fallible<ExitCode> {
    let started = Instant::now();
    let emulators = options.choose(&EMULATORS, |emulator, word| emulator.0 == word);
    let mut rows = options.choose(ROWS, |row, word| row.name == word || row.table.name() == word);
    rows.retain(|row| row.runs != Runs::OnlyByName || options.only.iter().any(|word| word == row.name));
    let baselines = Baselines::default();
    let (mut failures, mut missed) = (0, 0);
    println!(
        "Round trip 20 ms; contended runs of {} s; {} cores, {} {}. Ratios are against Google's lock on the {}.\n\
         Requests, billed operations and list price are for one operation or grant. Refused commits are not billed.",
        options.seconds,
        std::thread::available_parallelism()?,
        env::consts::OS,
        env::consts::ARCH,
        emulators[0].1,
    );

    for (index, &&(_, emulator, backend)) in emulators.iter().enumerate() {
        let stage = || Stage::new(backend, options.seconds as f64, baselines.clone());
        rows::warm_up(&stage()?).await?;
        let mut lines = Vec::new();
        for rows in rows.chunk_by(|a, b| a.table == b.table) {
            let table = rows[0].table;
            println!("\n### {emulator}: {}\n\n{}", table.name(), table.head());
            for row in rows.iter().filter(|row| index == 0 || row.runs != Runs::Once) {
                let measured = measure(row, stage()?).await.unwrap_or_else(|error| {
                    failures += 1;
                    vec![Line::new(row.name, "", format!("**failed**: {error}"), None)]
                });
                measured.iter().for_each(|line| println!("{}", table.render(line)));
                lines.extend(measured);
            }
        }
        missed += lines.iter().flat_map(|line| &line.musts).filter(|check| !check.met).count();
        if let Some(svg) = chart::draw(emulator, &lines).filter(|_| index == 0) {
            fs::write(&options.chart, svg)
                .map_err(|error| format!("{}: {error}", options.chart.display()))?;
            eprintln!("\nThe chart is in {}", options.chart.display());
        }
    }
    eprintln!(
        "\nMusts missed: {missed}. Rows failed: {failures}. It took {} s.",
        started.elapsed().as_secs()
    );
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn measure(row: &Row, stage: Stage) -> Fallible<Vec<Line>> {
    let limit = Duration::from_secs(180) + stage.duration() * 8;
    timeout(limit, (row.measure)(&stage)).await.map_err(|_| format!("not done after {limit:?}"))?
}

fn ensure(holds: bool, otherwise: impl Into<String>) -> Fallible<()> {
    if holds { Ok(()) } else { Err(otherwise.into().into()) }
}
