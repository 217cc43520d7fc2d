//! Many locks, many waiters and many processes. The other locks cannot renew or queue.

use std::time::{Duration, Instant};

use futures_util::future::{select_all, try_join_all};
use tokio::time::sleep;

use crate::{
    Fallible,
    crew::{Contender, Crew},
    ensure,
    job::{Job, Usage, Work},
    stage::{Stage, delaying_proxy},
    table::{Check, Line, number, time},
};

pub async fn held(stage: &Stage) -> Fallible<Vec<Line>> {
    let (line, checks) = hold(stage, Contender::Ours, 10_000).await?;
    Ok(vec![Line { musts: checks, ..line }])
}

/// The store's own copy of each record is in the same process, and counts.
pub async fn held_in_memory(stage: &Stage) -> Fallible<Vec<Line>> {
    let (line, checks) = hold(stage, Contender::OursInMemory, 100_000).await?;
    Ok(vec![Line { aims: checks, ..line }])
}

async fn hold(stage: &Stage, contender: Contender, locks: usize) -> Fallible<(Line, Vec<Check>)> {
    let mut crew = Crew::start(stage, contender, 1).await?;
    let before = crew.resident_bytes().await?;
    let tasks = stage.names(locks).chunks(locks / 500).map(<[_]>::to_vec).collect();
    let lease = stage.seconds * 2.0;
    let lease_ms = Some((lease * 1e3) as u64);
    let taken = crew.run(&Job { lease_ms, ..Job::new(Work::Keep, tasks, locks) }).await?;
    ensure(taken.grants() == locks, format!("only {} locks were granted", taken.grants()))?;

    let total = crew.idle(lease * 3.0).await?.usage;
    let kibibytes = (crew.resident_bytes().await? - before) / 1024.0 / locks as f64;
    let released = crew.release().await?;

    let mut checks =
        vec![Check::none(released.lost, "lost"), Check::at_most(kibibytes, " KiB of RSS each", 4.0)];
    let renewals = total.writes as usize;
    let usage = (renewals > 0).then(|| total.per(renewals));
    checks
        .extend(usage.map(|usage| Check::at_most(usage.requests * 100.0, " requests for 100 renewals", 1.0)));
    let work = format!("{} locks held for 3 leases of {lease} s: a renewal", number(locks as f64));
    let result = format!("taken in {}, {} renewals", time(taken.span()), number(renewals as f64));
    Ok((Line::new(work, contender, result, usage), checks))
}

pub async fn waiting(stage: &Stage) -> Fallible<Vec<Line>> {
    try_join_all([1, 100, 1000].map(|tasks| wait_behind_a_long_hold(stage, tasks))).await
}

async fn wait_behind_a_long_hold(stage: &Stage, tasks: usize) -> Fallible<Line> {
    let name = stage.name();
    let holder = stage.relayed.client().await.mutex(&name).lock().await?;
    sleep(Duration::from_secs(1)).await;

    let proxy = delaying_proxy(stage.direct.host());
    let mutex = stage.direct.through(&proxy).client().await.mutex(&name);
    let mut first_grant = select_all((0..tasks).map(|_| Box::pin(mutex.lock())));
    // The random part moves the release against the rhythm of the polls.
    let hold = stage.duration() + Duration::from_millis(fastrand::u64(..1000));
    tokio::select! {
        (granted, ..) = &mut first_grant => return Err(format!("a held lock answered {granted:?}").into()),
        () = sleep(hold) => {}
    }
    let usage = Usage::from(proxy.counts());
    let releasing = Instant::now();
    let (released, (granted, ..)) = tokio::join!(holder.release(), first_grant);
    let delay = releasing.elapsed().as_secs_f64();
    released.and(granted).map(drop)?;

    let reads = usage.reads / hold.as_secs_f64();
    let work = format!("{} waiting behind a long hold: the whole wait", number(tasks as f64));
    let result = format!("granted {} after a wait of {}", time(delay), time(hold.as_secs_f64()));
    let musts = vec![
        Check::at_most(reads, " reads a second", 2.0),
        Check::at_most(delay, " s after the release", 1.0),
    ];
    Ok(Line { musts, ..Line::new(work, Contender::Ours, result, Some(usage)) })
}

pub async fn crowd(stage: &Stage) -> Fallible<Vec<Line>> {
    let contend = async |processes, seconds| {
        Crew::start(stage, Contender::Ours, processes)
            .await?
            .run(&Job::contend(&stage.name(), 1, seconds))
            .await
    };
    let few = contend(8, stage.seconds / 2.0).await?;
    let seconds = stage.seconds * 2.5;
    let many = contend(100, seconds).await?;

    let usage = many.usage_a_grant();
    let musts = vec![
        Check::none(many.shares.iter().filter(|&&share| share == 0).count(), "not served"),
        Check::none(many.lost, "lost"),
        Check::at_most(usage.requests / few.usage_a_grant().requests, "x the requests at 8", 3.0),
    ];
    let rate = number(many.grants() as f64 / seconds);
    let result = format!("{rate} grants a second, p99 wait {}", time(many.waits().p99()));
    Ok(vec![Line {
        musts,
        ..Line::new("100 processes, one name, 10 ms hold", Contender::Ours, result, Some(usage))
    }])
}
