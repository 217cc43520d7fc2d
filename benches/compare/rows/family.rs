//! The mutex's relatives: sets of names, read-write locks, semaphores and elections.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use datastore_lock::{Client, Error, Guard, Lock};
use futures_util::{
    StreamExt,
    future::{join_all, try_join_all},
    stream::FuturesUnordered,
};
use tokio::time::{sleep, timeout};

use super::sheet::Sheet;
use crate::{
    Fallible,
    crew::{Contender, Crew},
    ensure,
    history::Samples,
    job::Job,
    stage::Stage,
    table::{Line, number, time},
};

const CLIENTS: usize = 4;

pub async fn lock_all(stage: &Stage) -> Fallible<Vec<Line>> {
    let client = stage.relayed.client().await;
    let mut sheet = Sheet::new(stage, "library");
    for names in [5, 50, 500] {
        let cycle = async |_| Ok(client.lock_all(stage.names(names)).lock().await?.release().await?);
        sheet.time(format!("`lock_all` of {names} names, and release"), cycle).await?;
    }
    Ok(sheet.lines)
}

pub async fn jobs(stage: &Stage) -> Fallible<Vec<Line>> {
    let (client, rival) = (stage.relayed.client().await, stage.direct.client().await);
    let mut sheet = Sheet::new(stage, "library");
    for count in [50, 500] {
        let names = stage.names(count);
        let busy = rival.lock_all(&names[1..]).lock().await?;
        let cycle = async |_| Ok(client.lock_any(&names).lock().await?.release().await?);
        sheet.time(format!("`lock_any` of {count} names with one free, and release"), cycle).await?;
        busy.release().await?;
    }
    for count in [10, 100] {
        let run = |name| {
            client.mutex(name).hold_at_most(Duration::from_secs(60)).run_blocking(|_| Ok::<_, Error>(()))
        };
        let cycle = async |_| Ok(try_join_all(stage.names(count).into_iter().map(run)).await.map(drop)?);
        sheet.time(format!("`run_blocking` with a longest hold, {count} at once"), cycle).await?;
    }
    Ok(sheet.lines)
}

pub async fn rw_lock(stage: &Stage) -> Fallible<Vec<Line>> {
    let mut lines = alone(stage, "Read lock", |client| client.rw_lock(stage.name()).read()).await?;
    for tasks in [8, 80] {
        let name = stage.name();
        // A writer takes the room of all readers.
        let choose = |client: &Client| match fastrand::u32(..10) {
            0 => (client.rw_lock(&name).write(), tasks),
            _ => (client.rw_lock(&name).read(), 1),
        };
        lines.push(share(stage, "Read-write lock, a tenth writes", tasks, tasks, choose).await?);
    }
    Ok(lines)
}

pub async fn semaphore(stage: &Stage) -> Fallible<Vec<Line>> {
    let mut lines = alone(stage, "Semaphore permit", |client| client.semaphore(stage.name(), 4)).await?;
    for permits in [4, 40] {
        let name = stage.name();
        let choose = |client: &Client| (client.semaphore(&name, permits as u32), 1);
        lines.push(share(stage, &format!("Semaphore of {permits}"), permits * 4, permits, choose).await?);
    }
    Ok(lines)
}

async fn alone(stage: &Stage, what: &str, lock: impl Fn(&Client) -> Lock) -> Fallible<Vec<Line>> {
    let lock = lock(&stage.relayed.client().await);
    let mut sheet = Sheet::new(stage, "library");
    sheet
        .time(format!("{what} and release, alone"), async |_| Ok(lock.lock().await?.release().await?))
        .await?;
    Ok(sheet.lines)
}

/// Tasks of several clients hold a lock for 10 ms, over and over. `choose` gives the lock to take
/// and how much of `room` its holder fills.
async fn share(
    stage: &Stage,
    what: &str,
    tasks: usize,
    room: usize,
    choose: impl Fn(&Client) -> (Lock, usize),
) -> Fallible<Line> {
    let clients = join_all((0..CLIENTS).map(|_| stage.relayed.client())).await;
    let (filled, waits) = (Cell::new(0), RefCell::new(Vec::new()));
    let task = async |client: &Client| -> Fallible<()> {
        loop {
            let ((lock, share), asked) = (choose(client), Instant::now());
            let guard = lock.lock().await?;
            waits.borrow_mut().push(asked.elapsed().as_secs_f64());
            filled.set(filled.get() + share);
            ensure(filled.get() <= room, "too many holders at once")?;
            sleep(Duration::from_millis(10)).await;
            filled.set(filled.get() - share);
            guard.release().await?;
        }
    };
    stage.take_usage();
    let span = stage.duration() / 4;
    if let Ok(failure) = timeout(span, try_join_all(clients.iter().cycle().take(tasks).map(task))).await {
        failure?;
    }
    let waits = waits.take();
    let (rate, usage) = (waits.len() as f64 / span.as_secs_f64(), stage.take_usage().per(waits.len()));
    join_all(clients.iter().map(Client::shutdown)).await;

    let work = format!("{what}: {tasks} tasks of {CLIENTS} clients, 10 ms hold");
    let result =
        format!("{} grants a second, p99 wait {}", number(rate), time(Samples::from_iter(waits).p99()));
    Ok(Line::new(work, "library", result, Some(usage)))
}

/// The first leader is a process that is killed, and its successors resign.
pub async fn election(stage: &Stage) -> Fallible<Vec<Line>> {
    const LEASE_MS: u64 = 2000;
    const TERM: Duration = Duration::from_secs(1);
    /// A fail-over takes until the next candidate polls, so their terms end all over its interval.
    const RESIGNATIONS: u32 = 7;
    let mut lines = Vec::new();
    for candidates in [3, 30] {
        let name = stage.name();
        let mut first = Crew::start(stage, Contender::Ours, 1).await?;
        first.run(&Job { lease_ms: Some(LEASE_MS), ..Job::keep(std::slice::from_ref(&name)) }).await?;
        let clients = join_all((0..candidates).map(|_| stage.relayed.client())).await;
        let elections: Vec<_> = clients.iter().map(|client| client.election(&name)).collect();
        let campaign =
            async |index: usize| elections[index].campaign("address").await.map(|guard| (index, guard));
        let mut campaigns: FuturesUnordered<_> = (0..candidates).map(&campaign).collect();

        // Lets a term pass, ends it, and times the start of the next. The leader campaigns again.
        let mut succeed = async |term: Duration, end: Option<(usize, Guard)>, process: Option<Crew<'_>>| {
            ensure(timeout(term, campaigns.next()).await.is_err(), "two leaders at once")?;
            stage.take_usage();
            let (ended, resigned) = (Instant::now(), end.as_ref().map(|(index, _)| *index));
            drop((end, process));
            let leader = campaigns.next().await.ok_or("no candidate is left")??;
            campaigns.extend(resigned.map(&campaign));
            Fallible::Ok((leader, ended.elapsed().as_secs_f64(), stage.take_usage()))
        };
        let line = |how: &str, seconds, usage| {
            let work = format!("Election of {candidates} candidates: fail-over after {how}");
            Line::new(work, "library", time(seconds), Some(usage))
        };
        let (mut leader, seconds, usage) = succeed(TERM, None, Some(first)).await?;
        lines.push(line("a kill, with a 2 s lease", seconds, usage));
        let mut samples = Vec::new();
        for round in 0..RESIGNATIONS {
            let (next, seconds, usage) =
                succeed(TERM + TERM * round / RESIGNATIONS, Some(leader), None).await?;
            samples.push((seconds, usage));
            leader = next;
        }
        samples.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (seconds, usage) = samples.swap_remove(samples.len() / 2);
        lines.push(line("a resignation", seconds, usage));
        drop((campaigns, leader));
        join_all(clients.iter().map(Client::shutdown)).await;
    }
    Ok(lines)
}
