//! Going through many records: `list` and `gc`.

use std::time::{Duration, Instant};

use datastore_lock::{
    Client,
    testing::{FaultyStore, MemoryStore},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::{cli::dslock, sheet::Sheet};
use crate::{
    Fallible, ensure,
    job::Usage,
    stage::{ROUND_TRIP, Stage},
    table::{Line, number, time},
};

const HOUR: Duration = Duration::from_hours(1);

pub async fn ten_thousand(stage: &Stage) -> Fallible<Vec<Line>> {
    list(stage, 10_000).await
}

pub async fn hundred_thousand(stage: &Stage) -> Fallible<Vec<Line>> {
    list(stage, 100_000).await
}

/// The library's own share of a listing, behind the same round trip. The emulators' time for a page
/// grows with the number of records.
pub async fn in_memory(_: &Stage) -> Fallible<Vec<Line>> {
    let mut lines = Vec::new();
    for locks in [10_000, 100_000] {
        let memory = MemoryStore::new();
        let holder = memory.client();
        for first in (0..locks).step_by(500) {
            let names = (first..first + 500).map(|index| format!("lock-{index}"));
            holder.lock_all(names).fixed_lease(HOUR).lock().await?.detach().await?;
        }
        let store = FaultyStore::new(memory);
        store.set_latency(ROUND_TRIP / 2..=ROUND_TRIP / 2);
        let (before, started) = (store.usage(), Instant::now());
        ensure(count(&store.client()).await? == locks, "not all locks were listed")?;
        let (result, usage) = (time(started.elapsed().as_secs_f64()), Usage::between(before, store.usage()));
        lines.push(Line::new(title(locks), "library, memory store", result, Some(usage)));
    }
    Ok(lines)
}

fn title(locks: usize) -> String {
    format!("List {} locks", number(locks as f64))
}

async fn count(client: &Client) -> Fallible<usize> {
    Ok(client.list("").try_fold(0, async |count, _| Ok(count + 1)).await?)
}

async fn list(stage: &Stage, locks: usize) -> Fallible<Vec<Line>> {
    fill(stage, locks, HOUR).await?;
    let client = stage.relayed.client().await;
    let work = title(locks);
    let is_all = |listed: usize| ensure(listed == locks, format!("{listed} were listed"));

    let mut sheet = Sheet::new(stage, "library");
    sheet.time_once(&work, async || is_all(count(&client).await?)).await?;
    sheet.through = "CLI";
    let print = async || {
        let printed = dslock(stage, &["list", "--json"]).await?;
        is_all(serde_json::from_str::<Vec<serde::de::IgnoredAny>>(&printed)?.len())
    };
    sheet.time_once(&work, print).await?;
    Ok(sheet.lines)
}

pub async fn gc(stage: &Stage) -> Fallible<Vec<Line>> {
    const LEASE: Duration = Duration::from_secs(1);
    let client = stage.relayed.client().await;
    let mut sheet = Sheet::new(stage, "library");
    for locks in [1000, 10_000] {
        fill(stage, locks, LEASE).await?;
        tokio::time::sleep(LEASE).await;
        let collect = async || {
            let removed: u64 = client.gc().run(|_| {}).await?.iter().map(|tally| tally.removed).sum();
            ensure(removed == locks as u64, format!("{removed} were removed"))
        };
        sheet.time_once(format!("Remove {} expired locks", number(locks as f64)), collect).await?;
    }
    Ok(sheet.lines)
}

/// Takes one lock, and copies its record until there are `locks`, which is far quicker than taking each.
async fn fill(stage: &Stage, locks: usize, lease: Duration) -> Fallible<()> {
    let (target, names) = (&stage.direct, stage.names(locks));
    target.client().await.mutex(&names[0]).fixed_lease(lease).lock().await?.detach().await?;
    let record = target.read("locks", &names[0]).await.ok_or("a held lock has no record")?;
    let copy = async |names: &[String]| {
        let insert =
            |name: &String| json!({"insert": {"key": target.key("locks", name), "properties": record}});
        let mutations: Value = names.iter().map(insert).collect();
        let commit = json!({"mode": "NON_TRANSACTIONAL", "mutations": mutations});
        let (status, reply) = target.try_call("commit", &commit).await?;
        ensure(status == 200, format!("filling the emulator: {status} {}", reply["error"]))
    };
    stream::iter(names[1..].chunks(500)).map(copy).buffer_unordered(2).try_collect().await
}
