//! Idempotent operations.

use std::time::Duration;

use datastore_lock::{
    Error, Redis,
    idempotency::{Idempotency, IfInterrupted},
};
use futures_util::future::try_join_all;

use super::sheet::{REDIS, Sheet, size, text};
use crate::{
    Fallible, ensure,
    stage::Stage,
    support::redis_url,
    table::{Line, number},
    worker::increment,
};

const HOUR: Duration = Duration::from_hours(1);

pub async fn first_runs_and_replays(stage: &Stage) -> Fallible<Vec<Line>> {
    let scope = async || stage.relayed.client().await.idempotency("bench");
    let (here, elsewhere) = (scope().await, scope().await);
    let mut sheet = Sheet::new(stage, "library");

    for bytes in [1000, 10_000] {
        let (keys, result) = (stage.names(sheet.repeats), text(bytes));
        let steps = [
            ("first run", &here, false),
            ("replay", &here, true),
            ("replay by another client", &elsewhere, true),
        ];
        for (step, scope, replay) in steps {
            let work = format!("Idempotent {step}, {} result", size(bytes));
            sheet.time(work, async |index| call(scope, &keys[index], &result, replay).await).await?;
        }
    }
    let result = text(1000);
    for count in [100, 1000] {
        let batches = sheet.batches(count);
        for (step, replay) in [("first runs", false), ("replays", true)] {
            let all = async |keys: &[String]| {
                try_join_all(keys.iter().map(|key| call(&here, key, &result, replay))).await.map(drop)
            };
            sheet
                .time_batches(format!("{} idempotent {step} at once", number(count as f64)), &batches, all)
                .await?;
        }
    }
    let transact = async |index| {
        let outcome = here.key(stage.name()).transact(async |tx| increment(tx, "payments").await).await?;
        ensure(outcome.into_value() == index as i64 + 1, "an update was lost")
    };
    sheet.time("Idempotent read-modify-write", transact).await?;

    let in_memory = here.clone().fast_level_in_memory(1 << 20, HOUR);
    let in_redis = here
        .fast_level_in_redis(&Redis::new(&redis_url())?, HOUR)
        .redis_head_start(Duration::from_millis(50));
    for (through, scope) in [("library, in process", in_memory), (REDIS, in_redis)] {
        let key = stage.name();
        call(&scope, &key, &result, false).await?;
        call(&scope, &key, &result, true).await?;
        sheet.through = through;
        sheet
            .time("Idempotent replay from the fast level", async |_| call(&scope, &key, &result, true).await)
            .await?;
    }
    Ok(sheet.lines)
}

pub async fn forgetting(stage: &Stage) -> Fallible<Vec<Line>> {
    let scope = stage.relayed.client().await.idempotency("bench");
    let (mut sheet, result) = (Sheet::new(stage, "library"), text(1000));
    let completed = async |count| {
        let keys = stage.names(count);
        try_join_all(keys.iter().map(|key| call(&scope, key, &result, false))).await?;
        Fallible::Ok(keys)
    };
    let forget = async |key: &String| ensure(scope.forget(key).await?, "there was nothing to forget");

    let keys = completed(sheet.repeats).await?;
    sheet.time("Forget an operation", async |index| forget(&keys[index]).await).await?;
    for count in [100, 1000] {
        let keys = completed(count).await?;
        let all = async || try_join_all(keys.iter().map(&forget)).await.map(drop);
        sheet.time_once(format!("Forget {} operations at once", number(count as f64)), all).await?;
    }
    Ok(sheet.lines)
}

async fn call(scope: &Idempotency, key: &str, result: &str, is_replay: bool) -> Fallible<()> {
    let work = async |_: &_| Ok::<_, Error>(result.to_owned());
    let outcome = scope.key(key).run(IfInterrupted::Refuse, work).await?;
    ensure(outcome.is_replay() == is_replay && outcome.value() == result, "the outcome is wrong")
}
