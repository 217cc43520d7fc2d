//! The rows, by the names that select them.

mod cache;
mod cli;
mod data;
mod family;
mod idempotency;
mod limiter;
mod listing;
mod middleware;
mod outage;
mod relay;
mod scale;
mod schedule;
mod sheet;
mod versus;

use std::time::{Duration, Instant};

use datastore_lock::Error;
use futures_util::future::{LocalBoxFuture, try_join_all};

use crate::{
    Fallible,
    stage::Stage,
    table::{Line, Table},
    worker::increment,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Runs {
    OnEachEmulator,
    /// It uses no emulator.
    Once,
    /// It would take longer than all the rest.
    OnlyByName,
}

pub struct Row {
    pub name: &'static str,
    pub table: Table,
    pub runs: Runs,
    pub measure: fn(&Stage) -> LocalBoxFuture<'_, Fallible<Vec<Line>>>,
}

macro_rules! row {
    ($table:ident, $name:literal, $measure:path) => {
        Row {
            name: $name,
            table: Table::$table,
            runs: Runs::OnEachEmulator,
            measure: |stage| Box::pin($measure(stage)),
        }
    };
}

pub const ROWS: &[Row] = &[
    Row { runs: Runs::Once, ..row!(Targets, "relay", relay::precision) },
    row!(Targets, "processes", versus::processes),
    row!(Targets, "think", versus::thinking_processes),
    row!(Targets, "tasks", versus::tasks),
    row!(Targets, "names", versus::names),
    row!(Targets, "names-held", versus::names_partly_held),
    row!(Targets, "held", scale::held),
    Row { runs: Runs::Once, ..row!(Targets, "held-memory", scale::held_in_memory) },
    row!(Targets, "waiting", scale::waiting),
    row!(Targets, "crowd", scale::crowd),
    // Late, as a millisecond shows here, and by now the emulator's JIT compiler has settled.
    row!(Targets, "alone", versus::alone),
    row!(Targets, "again", versus::again_and_again),
    row!(Targets, "update", versus::update),
    row!(Targets, "takeover", versus::takeover),
    row!(Targets, "limiter", limiter::one_key),
    row!(Targets, "run", cli::run),
    row!(Features, "lock-all", family::lock_all),
    row!(Features, "jobs", family::jobs),
    row!(Features, "rw-lock", family::rw_lock),
    row!(Features, "semaphore", family::semaphore),
    row!(Features, "election", family::election),
    row!(Features, "idempotency", idempotency::first_runs_and_replays),
    row!(Features, "forget", idempotency::forgetting),
    row!(Features, "schedule", schedule::ticks),
    row!(Features, "limits", limiter::many_keys),
    row!(Features, "cache", cache::reads_and_writes),
    row!(Features, "data", data::calls),
    row!(Features, "middleware", middleware::layers),
    row!(Features, "reset", limiter::resets),
    Row { runs: Runs::Once, ..row!(Features, "fingerprint", middleware::fingerprints) },
    row!(Features, "outage", outage::known_to_be_down),
    row!(Features, "commands", cli::commands),
    row!(Features, "gc", listing::gc),
    Row { runs: Runs::Once, ..row!(Features, "list-memory", listing::in_memory) },
    // Last, because they leave the emulator full.
    row!(Targets, "query", data::large_queries),
    row!(Features, "list", listing::ten_thousand),
    Row { runs: Runs::OnlyByName, ..row!(Features, "list-large", listing::hundred_thousand) },
];

/// Keeps the emulator busy until its JIT compiler has settled, which takes about a minute on two cores. Until then
/// a commit takes several times as long, at the cost of whoever is timed first. Each contender warms its own paths too.
pub async fn warm_up(stage: &Stage) -> Fallible<()> {
    let end = Instant::now() + (stage.duration() * 8).min(Duration::from_mins(1));
    let (alone, contended) = (stage.names(3), stage.name());
    try_join_all(alone.iter().chain([&contended; 3]).map(async |name| {
        let mutex = stage.direct.client().await.mutex(name);
        while Instant::now() < end {
            mutex.transact(async |tx| increment(tx, name).await).await?;
        }
        Ok::<_, Error>(())
    }))
    .await?;
    Ok(())
}
