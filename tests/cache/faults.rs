//! Lost replies, late writes, dead loaders and outages.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::Error;
use datastore_lock::testing::{self, Failure, Fault, FaultyStore, MemoryStore};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::support::{Action, RedisServer, Request, Signal, Target, eventually, on_emulators};
use crate::{HOUR, Load, MEGABYTE, Site, load, proxied};

on_emulators!(
    a_lost_reply_to_any_write_changes_nothing,
    a_put_that_lands_late_does_not_undo_an_invalidation,
    an_invalidation_shuts_out_a_put_that_failed_but_is_still_on_its_way,
    a_put_whose_reply_is_lost_is_not_repeated_over_an_invalidation,
    a_cancelled_invalidation_still_reaches_the_in_process_level,
    a_dead_loader_is_replaced_and_cannot_store_its_value,
    an_outage_is_an_error_and_not_a_miss,
    a_waiter_outlasts_a_cut_connection,
    a_loaded_value_is_returned_when_the_store_cannot_take_it,
    a_loaded_value_that_was_not_stored_frees_its_key_and_is_not_stored_later,
);

async fn a_lost_reply_to_any_write_changes_nothing(target: Target) {
    let (proxy, cache) = proxied(&target).await;
    proxy.set_rule(|request| if request.is_commit() { Action::LoseReply } else { Action::Pass });
    cache.put("a", &1, None).await.unwrap();
    assert_eq!(cache.get("a").await.unwrap(), Some(1));
    cache.invalidate("a").await.unwrap();
    assert_eq!(load(&cache, "a", 2).await.unwrap(), 2);
    assert_eq!(cache.get("a").await.unwrap(), Some(2));
    assert_eq!(proxy.counts().commits, 4);
}

async fn a_put_that_lands_late_does_not_undo_an_invalidation(target: Target) {
    let (proxy, cache) = proxied(&target).await;
    for operation in ["insert", "update"] {
        let late = Signal::new();
        proxy.once(move |request| request.commits(operation), Action::DeliverOn(late.clone()));
        cache.put("a", &1, None).await.unwrap();
        cache.invalidate("a").await.unwrap();
        late.deliver().await;
        assert_eq!(cache.get("a").await.unwrap(), None, "{operation}");
    }
}

async fn an_invalidation_shuts_out_a_put_that_failed_but_is_still_on_its_way(target: Target) {
    let (proxy, late) = (target.proxy(), Signal::new());
    let impatient =
        target.through(&proxy).builder().retry_for(Duration::from_millis(100)).build().await.unwrap();
    proxy.once(Request::is_commit, Action::DeliverOn(late.clone()));
    proxy.set_rule(|request| if request.is_commit() { Action::DropRequest } else { Action::Pass });
    let put = impatient.cache("c").put("a", &1, None).await;
    assert_matches!(put, Err(Error::OutcomeUnknown(_)));
    let cache = target.client().await.cache::<u32>("c");
    cache.invalidate("a").await.unwrap();
    late.deliver().await;
    assert_eq!(cache.get("a").await.unwrap(), None);
}

async fn a_put_whose_reply_is_lost_is_not_repeated_over_an_invalidation(target: Target) {
    let (proxy, cache) = proxied(&target).await;
    let other = target.client().await.cache::<u32>("c");
    // A record remembers its last 16 writes, so after 20 the put cannot tell whether it landed.
    for (key, invalidations) in [("traced", 1), ("untraced", 20)] {
        let rereading = Signal::new();
        proxy.once(Request::is_lookup, Action::Pass);
        proxy.once(Request::is_commit, Action::LoseReply);
        let held = proxy.once(Request::is_lookup, Action::HoldUntil(rereading.clone()));
        let invalidate = async {
            held.fired().await;
            assert_eq!(other.get(key).await.unwrap(), Some(1));
            for _ in 0..invalidations {
                other.invalidate(key).await.unwrap();
            }
            rereading.send();
        };
        let (put, ()) = tokio::join!(cache.put(key, &1, None), invalidate);
        assert_matches!(
            (&put, key),
            (Ok(()), "traced") | (Err(Error::OutcomeUnknown(_)), "untraced"),
            "{put:?}"
        );
        assert_eq!(other.get(key).await.unwrap(), None);
    }
}

async fn a_cancelled_invalidation_still_reaches_the_in_process_level(target: Target) {
    let (proxy, late) = (target.proxy(), Signal::new());
    let client = target.through(&proxy).client().await;
    let cache = client.cache("c").in_process(MEGABYTE, HOUR);
    cache.put("a", &1, None).await.unwrap();
    let held = proxy.once(Request::is_commit, Action::HoldUntil(late.clone()));
    tokio::select! {
        () = held.fired() => late.send(),
        ended = cache.invalidate("a") => panic!("{ended:?}"),
    }
    client.shutdown().await;
    assert_eq!(cache.get("a").await.unwrap(), None);
}

async fn a_dead_loader_is_replaced_and_cannot_store_its_value(target: Target) {
    let (proxy, cache) = proxied(&target).await;
    let dead = Load::begin(&cache.lease(Duration::from_secs(3)), "a").await;
    proxy.cut();
    let other = target.client().await.cache("c");
    assert_eq!(load(&other, "a", 2).await.unwrap(), 2);
    proxy.heal();
    dead.finish(Ok(1)).await.unwrap();
    assert_eq!(other.get("a").await.unwrap(), Some(2));
}

async fn an_outage_is_an_error_and_not_a_miss(target: Target) {
    let (proxy, cache) = proxied(&target).await;
    proxy.cut();
    let (got, loaded, invalidated) =
        tokio::join!(cache.get("a"), load(&cache, "a", 1), cache.invalidate("a"));
    for result in [got.map(drop), loaded.map(drop), invalidated] {
        assert_matches!(result, Err(Error::Unavailable(_)));
    }
}

async fn a_loaded_value_is_returned_when_the_store_cannot_take_it(target: Target) {
    let (proxy, cache) = proxied(&target).await;
    let loading = Load::begin(&cache, "a").await;
    proxy.cut();
    assert_eq!(loading.finish(Ok(1)).await.unwrap(), 1);
}

async fn a_loaded_value_that_was_not_stored_frees_its_key_and_is_not_stored_later(target: Target) {
    let proxy = target.proxy();
    let impatient = target.through(&proxy).builder().retry_for(Duration::from_millis(100));
    let impatient = impatient.request_timeout(Duration::from_secs(60)).build().await.unwrap();
    let loading = Load::begin(&impatient.cache("c").lease(HOUR), "a").await;
    proxy.set_rule(|request| if request.is_commit() { Action::DropRequest } else { Action::Pass });
    assert_eq!(loading.finish(Ok(1)).await.unwrap(), 1);
    proxy.set_rule(|_| Action::Pass);
    let other = target.client().await.cache("c");
    let loaded = timeout(Duration::from_secs(120), load(&other, "a", 2)).await;
    assert_eq!(loaded.expect("the claim to be undone").unwrap(), 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Redis: make emulator-test"]
async fn a_redis_restart_in_mid_load_loses_values_but_brings_back_no_old_one() {
    let mut server = RedisServer::start();
    let site = Site::on_redis(server.url());
    let (ours, theirs) = (site.cache().await, site.cache().await);
    let stale = Load::begin(&ours, "a").await;
    theirs.put("b", &1, None).await.unwrap();
    theirs.invalidate("a").await.unwrap();
    server.restart();
    let fresh = Load::begin(&theirs, "a").await;
    stale.finish(Ok(1)).await.unwrap();
    assert_eq!(ours.get_many(&["a", "b"]).await.unwrap(), [None, None]);
    let (waiters, _) = tokio::join!(join_all((0..10).map(|_| load(&ours, "a", 3))), fresh.finish(Ok(2)));
    assert!(waiters.into_iter().all(|value| value.unwrap() == 2));
}

async fn a_waiter_outlasts_a_cut_connection(target: Target) {
    let (proxy, loading) = (target.proxy(), Load::begin(&target.client().await.cache("c"), "a").await);
    let impatient = target.through(&proxy).builder().retry_for(Duration::from_millis(100));
    let cache = impatient.build().await.unwrap().cache("c");
    let outage = async {
        eventually("a poll", async || proxy.counts().lookups > 2).await;
        proxy.cut();
        proxy.next_request().await;
        sleep(Duration::from_secs(3)).await;
        loading.finish(Ok(1)).await.unwrap();
        proxy.heal();
    };
    assert_eq!(tokio::join!(load(&cache, "a", 2), outage).0.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_outlasts_an_hour_without_the_store_but_not_a_refusal_of_its_credentials() {
    for afterwards in [None, Some(Fault::Fail(Failure::Credentials))] {
        let store = MemoryStore::new();
        let (faulty, loading) =
            (FaultyStore::new(store.clone()), Load::begin(&store.client().cache("c"), "a").await);
        let cache = faulty.client().cache("c");
        let outage = async {
            sleep(Duration::from_secs(1)).await;
            faulty.cut();
            let newcomer = timeout(Duration::from_secs(20), load(&cache, "a", 3)).await;
            assert_matches!(newcomer, Ok(Err(Error::Unavailable(_))));
            sleep(HOUR).await;
            loading.finish(Ok(1)).await.unwrap();
            faulty.inject_with(move |_| afterwards);
            faulty.heal();
        };
        let (result, ()) = tokio::join!(load(&cache, "a", 2), outage);
        assert_matches!(
            (&result, afterwards),
            (Ok(1), None) | (Err(Error::Credentials(_)), Some(_)),
            "{result:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_does_not_wait_out_the_lease_of_its_own_unanswered_claim() {
    let store = MemoryStore::new();
    let (faulty, loading) =
        (FaultyStore::new(store.clone()), Load::begin(&store.client().cache("c"), "a").await);
    let (cache, began) = (faulty.client().cache("c").lease(24 * HOUR), Instant::now());
    let outage = async {
        sleep(Duration::from_secs(1)).await;
        faulty.inject_with(|request| {
            matches!(request, testing::Request::Commit(_)).then_some(Fault::LoseReply)
        });
        loading.finish(Err(Error::Invalid("failed".to_owned()))).await.unwrap_err();
        sleep(Duration::from_secs(1)).await;
        faulty.cut();
        faulty.inject_with(|_| None);
        sleep(HOUR).await;
        faulty.heal();
    };
    assert_eq!(tokio::join!(load(&cache, "a", 2), outage).0.unwrap(), 2);
    assert!(began.elapsed() < HOUR + Duration::from_secs(20));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Redis: make emulator-test"]
async fn a_waiter_outlasts_an_outage_of_redis_and_then_loads() {
    let mut server = RedisServer::start();
    let site = Site::on_redis(server.url());
    let (_loading, cache) = (Load::begin(&site.cache().await, "a").await, site.cache().await);
    cache.get("a").await.unwrap();
    let before = server.hits();
    let outage = async {
        eventually("the waiter's polls", async || server.hits() > before + 10).await;
        server.kill();
        // Each of these fails only once its retries are used up, as the waiter's polls do.
        for _ in 0..2 {
            cache.get("a").await.unwrap_err();
        }
        server.restart();
    };
    assert_eq!(tokio::join!(load(&cache, "a", 2), outage).0.unwrap(), 2);
}
