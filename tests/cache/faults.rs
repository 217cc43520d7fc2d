//! Lost replies, late writes, dead loaders and outages.

use std::time::Duration;

use datastore_lock::Error;
use futures_util::future::join_all;

use crate::support::{Action, RedisServer, Request, Signal, Target, on_emulators};
use crate::{HOUR, Load, MEGABYTE, Site, load, proxied};

on_emulators!(
    a_lost_reply_to_any_write_changes_nothing,
    a_put_that_lands_late_does_not_undo_an_invalidation,
    an_invalidation_shuts_out_a_put_that_failed_but_is_still_on_its_way,
    a_put_whose_reply_is_lost_is_not_repeated_over_an_invalidation,
    a_cancelled_invalidation_still_reaches_the_in_process_level,
    a_dead_loader_is_replaced_and_cannot_store_its_value,
    an_outage_is_an_error_and_not_a_miss,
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
    assert!(matches!(put, Err(Error::OutcomeUnknown(_))), "{put:?}");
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
        assert!(
            matches!((&put, key), (Ok(()), "traced") | (Err(Error::OutcomeUnknown(_)), "untraced")),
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
        assert!(matches!(result, Err(Error::Unavailable(_))), "{result:?}");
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
    let loaded = tokio::time::timeout(Duration::from_secs(120), load(&other, "a", 2)).await;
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
