//! Calls that are made while the store is known to be down.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::testing::{Fault, FaultyStore, MemoryStore};
use datastore_lock::{Client, Error, Key};
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, TryFutureExt, TryStreamExt};
use tokio::time::{Instant, sleep, timeout};

use crate::{Item, is_invalid, item, items, key, price};

const SECOND: Duration = Duration::from_secs(1);
const PROBE: Duration = Duration::from_millis(201);

async fn take_down(store: &FaultyStore, client: &Client) {
    store.inject_with(|_| Some(Fault::LoseRequest));
    let start = Instant::now();
    client.get(&key("a")).await.unwrap_err();
    assert!(start.elapsed() > SECOND * 5, "the first call of an outage keeps trying");
}

#[tokio::test(start_paused = true)]
async fn every_new_call_fails_quickly_and_works_as_soon_as_the_store_is_back() {
    let store = FaultyStore::new(MemoryStore::new());
    let (client, a) = (store.client(), Item { key: key("a"), price: 1 });
    let (cache, operations) = (client.cache::<u32>("c"), client.idempotency("payments"));
    let calls = || -> Vec<(&str, LocalBoxFuture<'_, Result<(), Error>>)> {
        vec![
            ("get", client.get_as::<Item>(&a.key).map_ok(drop).boxed_local()),
            ("put", client.put(item("a", 1)).boxed_local()),
            ("save", client.save(&a.key, &a).boxed_local()),
            ("delete", client.delete(&a.key).boxed_local()),
            ("query", client.query(&items()).try_collect::<Vec<_>>().map_ok(drop).boxed_local()),
            ("all keys", async { client.query_keys(&items()).fetch_all().await.map(drop) }.boxed_local()),
            ("id", client.allocate_id("Item").map_ok(drop).boxed_local()),
            ("lock", client.mutex("m").lock().and_then(|guard| guard.release()).boxed_local()),
            ("lock_all", client.lock_all(["m", "n"]).lock().and_then(|guard| guard.release()).boxed_local()),
            ("status", client.status("m").map_ok(drop).boxed_local()),
            ("list", client.list("").try_collect::<Vec<_>>().map_ok(drop).boxed_local()),
            ("operation", operations.status("k").map_ok(drop).boxed_local()),
            ("cache put", cache.put("k", &1, None).boxed_local()),
            ("invalidate", cache.invalidate("k").boxed_local()),
        ]
    };
    for ((name, while_down), (_, afterwards)) in calls().into_iter().zip(calls()) {
        take_down(&store, &client).await;
        let result = timeout(PROBE, while_down).await;
        assert_matches!(result, Ok(Err(Error::Unavailable(_))), "{name}");
        store.inject_with(|_| None);
        afterwards.await.expect(name);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_hides_no_mistake_and_fails_no_call_that_needs_no_request() {
    let store = FaultyStore::new(MemoryStore::new());
    let (client, nameless) = (store.client(), Key::new("Item", ""));
    take_down(&store, &client).await;
    is_invalid(client.get(&nameless).await, "empty");
    is_invalid(client.delete(&nameless).await, "empty");
    is_invalid(client.save(&nameless, &Item { key: nameless.clone(), price: 1 }).await, "empty");
    is_invalid(client.query(&datastore_lock::Query::new("")).fetch_all().await, "empty");
    assert_eq!(client.get_many(&[]).await.unwrap(), []);
    client.put_many([]).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_lock_that_this_client_holds_is_busy_and_can_be_waited_for() {
    let store = FaultyStore::new(MemoryStore::new());
    let client = store.client();
    let mutex = client.mutex("m").ttl(SECOND * 600);
    let guard = mutex.lock().await.unwrap();
    take_down(&store, &client).await;
    assert!(mutex.try_lock().await.unwrap().is_none());
    let waiter = tokio::spawn(mutex.lock());
    sleep(SECOND * 30).await;
    store.inject_with(|_| None);
    sleep(SECOND * 15).await;
    guard.release().await.unwrap();
    assert!(waiter.await.unwrap().unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn work_under_a_lock_and_a_query_that_has_begun_keep_trying() {
    let store = FaultyStore::new(MemoryStore::new());
    let client = store.client();
    client.put_many((0..600).map(|price| item(&price.to_string(), price))).await.unwrap();
    let (guard, mut results) =
        (client.mutex("m").ttl(SECOND * 600).lock().await.unwrap(), client.query(&items()));
    results.try_next().await.unwrap();
    take_down(&store, &client).await;
    let with_id = guard.transact(async |tx| {
        client.allocate_id("Item").await?;
        tx.put(item("a", 1));
        Ok::<_, Error>(())
    });
    let recovery = sleep(SECOND * 2).map(|()| store.inject_with(|_| None));
    let (committed, rest, ()) = tokio::join!(with_id, results.fetch_all(), recovery);
    committed.unwrap();
    assert!(rest.unwrap().len() >= 599);
    assert_eq!(price(&client, "a").await, Some(1));
}
