//! Carrying on without the store.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::testing::{Failure, Fault, FaultyStore, MemoryStore};
use datastore_lock::{Client, Error, Redis};
use tokio::time::{sleep, timeout};

use crate::support::{RedisServer, Target, eventually, on_emulators};
use crate::{HOUR, Load, MEGABYTE, load};

const SECOND: Duration = Duration::from_secs(1);

on_emulators!(loads_go_on_during_an_outage_and_are_stored_again_after_it);

async fn loads_go_on_during_an_outage_and_are_stored_again_after_it(target: Target) {
    let proxy = target.proxy();
    let strict = target.through(&proxy).builder().retry_for(SECOND / 10).build().await.unwrap().cache("c");
    let open = strict.clone().fail_open();
    proxy.cut();
    assert_eq!((load(&open, "a", 1).await.unwrap(), load(&open, "a", 2).await.unwrap()), (1, 2));
    assert_matches!(load(&strict, "a", 3).await, Err(Error::Unavailable(_)));
    proxy.heal();
    eventually("an answer", async || strict.get("a").await.is_ok()).await;
    assert_eq!(load(&open, "a", 4).await.unwrap(), 4);
    assert_eq!(target.client().await.cache("c").get("a").await.unwrap(), Some(4_u32));
}

#[tokio::test(start_paused = true)]
async fn loads_go_on_without_the_store_and_store_nothing() {
    let process = FaultyStore::new(MemoryStore::new());
    let strict = process.client().cache("c").in_process(MEGABYTE, HOUR);
    let open = strict.clone().fail_open();
    strict.put("kept", &7, None).await.unwrap();
    process.inject_with(|_| Some(Fault::LoseRequest));
    assert_eq!(load(&open, "a", 1).await.unwrap(), 1);
    let while_down = async {
        assert_eq!(load(&open, "a", 2).await.unwrap(), 2);
        assert_eq!(strict.get("kept").await.unwrap(), Some(7));
        assert_matches!(load(&strict, "a", 3).await, Err(Error::Unavailable(_)));
        assert_matches!(open.get("a").await, Err(Error::Unavailable(_)));
    };
    timeout(SECOND, while_down).await.unwrap();
    process.inject_with(|_| None);
    assert_eq!(load(&open, "a", 4).await.unwrap(), 4);
    assert_eq!(load(&open, "a", 5).await.unwrap(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_and_a_loader_that_an_outage_overtakes_both_carry_on() {
    let store = MemoryStore::new();
    let process = FaultyStore::new(store.clone());
    let cache = process.client().cache("c").lease(HOUR).fail_open();
    let _theirs = Load::begin(&store.client().cache("c"), "a").await;
    let ours = Load::begin(&cache, "b").await;
    let (waited, ()) = tokio::join!(timeout(SECOND * 20, load(&cache, "a", 2)), async {
        sleep(SECOND).await;
        process.inject_with(|_| Some(Fault::LoseRequest));
    });
    assert_eq!(waited.unwrap().unwrap(), 2);
    assert_eq!(timeout(SECOND, ours.finish(Ok(3))).await.unwrap().unwrap(), 3);
    process.inject_with(|_| None);
    assert_eq!(timeout(SECOND * 30, load(&store.client().cache("c"), "b", 4)).await.unwrap().unwrap(), 4);
}

#[tokio::test(start_paused = true)]
async fn bad_credentials_and_bad_input_are_still_errors() {
    let process = FaultyStore::new(MemoryStore::new());
    let cache = process.client().cache("c").fail_open();
    process.inject_with(|_| Some(Fault::Fail(Failure::Credentials)));
    assert_matches!(load(&cache, "a", 1).await, Err(Error::Credentials(_)));
    assert_matches!(load(&cache, "", 1).await, Err(Error::Invalid(_)));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Redis: make emulator-test"]
async fn a_handle_made_for_one_call_knows_that_redis_is_down() {
    let mut server = RedisServer::start();
    let (client, redis) = (Client::in_memory(), Redis::new(&server.url()).unwrap());
    let cache = || client.cache("c").on_redis(&redis);
    server.kill();
    assert_eq!(load(&cache().fail_open(), "a", 1).await.unwrap(), 1);
    let error = cache().get("a").await.unwrap_err();
    assert!(error.to_string().starts_with("the store is down"), "{error}");
    server.restart();
    eventually("a stored value", async || load(&cache(), "a", 2).await.is_ok()).await;
    assert_eq!(cache().get("a").await.unwrap(), Some(2));
}
