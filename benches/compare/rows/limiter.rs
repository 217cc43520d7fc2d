//! The rate limiter.

use std::time::{Duration, Instant};

use datastore_lock::{
    Error, Redis,
    rate_limit::{Decision, Quota, RateLimiter},
};
use futures_util::future::try_join_all;
use tokio::task::{JoinSet, coop::consume_budget};

use super::sheet::{REDIS, Sheet};
use crate::{
    Fallible,
    crew::Contender,
    ensure,
    stage::Stage,
    support::redis_url,
    table::{Check, Line, number},
};

const DAY: Duration = Duration::from_hours(24);

pub async fn one_key(stage: &Stage) -> Fallible<Vec<Line>> {
    const SMALL_QUOTA: usize = 1000;
    let client = stage.relayed.client().await;
    let limiter = |permits| client.rate_limiter(stage.name(), Quota::sliding_window(permits, DAY));
    let line = |what: &str, count: usize, span: Duration, floor| {
        let rate = count as f64 / span.as_secs_f64();
        let (work, result) =
            (format!("Limiter, 64 tasks, one key: {what}"), format!("{} a second", number(rate)));
        let line = Line::new(work, Contender::Ours, result, Some(stage.take_usage().per(count)));
        Line { musts: vec![Check::at_least(rate, " a second", floor)], ..line }
    };

    let span = stage.duration() / 4;
    let (admitted, refused) = hammer(&limiter(1_000_000_000), 64, span).await?;
    ensure(refused == 0, "a call within the quota was refused")?;
    let admissions = line("admissions", admitted, span, 1000.0);

    let small = limiter(SMALL_QUOTA as u64);
    let first = small.cost(SMALL_QUOTA as u64).check("key").await?;
    stage.take_usage();
    let (admitted, refused) = hammer(&small, 64, span / 2).await?;
    ensure(first.is_admitted() && admitted == 0, "the limiter did not admit exactly its quota")?;
    Ok(vec![admissions, line("refusals", refused, span / 2, 100_000.0)])
}

/// Returns how many calls were admitted, and how many refused, within `span`.
async fn hammer(limiter: &RateLimiter, tasks: usize, span: Duration) -> Fallible<(usize, usize)> {
    let end = Instant::now() + span;
    let task = async move |limiter: RateLimiter| {
        let (mut admitted, mut refused) = (0, 0);
        loop {
            let decision = limiter.check("key").await?;
            if Instant::now() > end {
                return Ok::<_, Error>((admitted, refused));
            }
            *if decision.is_admitted() { &mut admitted } else { &mut refused } += 1;
            consume_budget().await;
        }
    };
    let tasks: JoinSet<_> =
        (0..tasks).map(|_| limiter.clone()).map(|limiter| async move { task(limiter).await }).collect();
    let counts = tasks.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(counts.into_iter().fold((0, 0), |sum, task| (sum.0 + task.0, sum.1 + task.1)))
}

pub async fn many_keys(stage: &Stage) -> Fallible<Vec<Line>> {
    let client = stage.relayed.client().await;
    let mut sheet = Sheet::new(stage, "library");
    let (counter, key) = (client.counter(stage.name(), DAY), stage.name());
    let add = async |index| ensure(counter.add(&key, 1).await?.value == index as u64 + 1, "a count is wrong");
    sheet.time("Counter: add", add).await?;

    let on_datastore = client.rate_limiter(stage.name(), Quota::token_bucket(1000, DAY));
    let on_redis = on_datastore.clone().on_redis(&Redis::new(&redis_url())?);
    for (through, limiter) in [("library", on_datastore), (REDIS, on_redis)] {
        sheet.through = through;
        let admit = async |key: String| ensure(limiter.check(key).await?.is_admitted(), "a call was refused");
        sheet.time("Limiter: a new key", async |_| admit(stage.name()).await).await?;
        admit(key.clone()).await?;
        sheet.time("Limiter: a key used before", async |_| admit(key.clone()).await).await?;
        for keys in [100, 1000] {
            let batches = sheet.batches(keys);
            let all = async |keys: &[String]| try_join_all(keys.iter().cloned().map(&admit)).await.map(drop);
            sheet
                .time_batches(format!("Limiter: {} new keys at once", number(keys as f64)), &batches, all)
                .await?;
        }
    }
    Ok(sheet.lines)
}

pub async fn resets(stage: &Stage) -> Fallible<Vec<Line>> {
    let client = stage.relayed.client().await;
    let mut sheet = Sheet::new(stage, "library");
    let on_datastore = client.rate_limiter(stage.name(), Quota::sliding_window(1, DAY));
    let on_redis = on_datastore.clone().on_redis(&Redis::new(&redis_url())?);
    for (through, limiter) in [("library", on_datastore), (REDIS, on_redis)] {
        sheet.through = through;
        let use_up = async |keys: &[String]| {
            let decisions = try_join_all(keys.iter().map(|key| limiter.check(key))).await?;
            ensure(decisions.iter().all(Decision::is_admitted), "a key with its whole quota was refused")
        };
        let keys = stage.names(sheet.repeats);
        use_up(&keys).await?;
        sheet.time("Limiter: reset", async |index| Ok(limiter.reset(&keys[index]).await?)).await?;
        for count in [100, 1000] {
            let keys = stage.names(count);
            use_up(&keys).await?;
            let all = async || Ok(try_join_all(keys.iter().map(|key| limiter.reset(key))).await.map(drop)?);
            sheet.time_once(format!("Limiter: {} resets at once", number(count as f64)), all).await?;
            use_up(&keys).await?;
        }
    }
    Ok(sheet.lines)
}
