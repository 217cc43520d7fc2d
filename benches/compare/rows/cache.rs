//! The cache, on Datastore and on Redis.

use std::time::Duration;

use datastore_lock::{Error, Redis};

use super::sheet::{REDIS, Sheet, size, text};
use crate::{
    Fallible, ensure,
    stage::Stage,
    support::redis_url,
    table::{Line, number},
};

const TTL: Duration = Duration::from_mins(10);
const WRONG: &str = "the cache gave a wrong value";

pub async fn reads_and_writes(stage: &Stage) -> Fallible<Vec<Line>> {
    let on_datastore = stage.relayed.client().await.cache::<String>("bench");
    let on_redis = on_datastore.clone().on_redis(&Redis::new(&redis_url())?);
    let mut sheet = Sheet::new(stage, "library");

    for (through, cache) in [("library", &on_datastore), (REDIS, &on_redis)] {
        sheet.through = through;
        for bytes in [100, 900_000] {
            let (keys, value, size) = (stage.names(sheet.repeats), text(bytes), size(bytes));
            let put = async |index: usize| Ok(cache.put(&keys[index], &value, TTL).await?);
            sheet.time(format!("Cache: put {size}"), put).await?;
            let get =
                async |index: usize| ensure(cache.get(&keys[index]).await?.as_ref() == Some(&value), WRONG);
            sheet.time(format!("Cache: get {size}"), get).await?;
            let invalidate = async |index: usize| Ok(cache.invalidate(&keys[index]).await?);
            sheet.time(format!("Cache: invalidate {size}"), invalidate).await?;
            let load = async |_| {
                let loaded =
                    cache.get_with(&stage.name(), TTL, async || Ok::<_, Error>(value.clone())).await?;
                ensure(loaded == value, WRONG)
            };
            sheet.time(format!("Cache: miss and load {size}"), load).await?;
        }
        for count in [100, 1000] {
            let (batches, value, count) = (sheet.batches(count), text(100), number(count as f64));
            let put = async |keys: &[String]| {
                let entries: Vec<_> = keys.iter().map(|key| (key, value.clone())).collect();
                Ok(cache.put_many(&entries, TTL).await?)
            };
            sheet.time_batches(format!("Cache: put {count} of 100 B"), &batches, put).await?;
            let get = async |keys: &[String]| {
                ensure(cache.get_many(keys).await? == vec![Some(value.clone()); keys.len()], WRONG)
            };
            sheet.time_batches(format!("Cache: get {count} of 100 B"), &batches, get).await?;
        }
    }

    sheet.through = "library, in process";
    let cache = on_datastore.in_process(64 << 20, TTL);
    for bytes in [100, 900_000] {
        let (key, value) = (stage.name(), text(bytes));
        cache.put(&key, &value, TTL).await?;
        cache.get(&key).await?;
        let get = async |_| ensure(cache.get(&key).await?.as_ref() == Some(&value), WRONG);
        sheet.time(format!("Cache: get {}", size(bytes)), get).await?;
    }
    Ok(sheet.lines)
}
