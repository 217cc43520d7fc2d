//! The in-process level, and its bounds.

use std::time::Duration;

use datastore_lock::{Client, Redis};
use tokio::time::sleep;

use crate::support::{Action, Backend, Request, Target, on_emulators, redis_url};
use crate::{HOUR, MEGABYTE, Site, everywhere, load, proxied};

everywhere!(a_write_through_any_handle_of_the_client_reaches_its_level);
on_emulators!(a_hit_costs_no_request, a_read_that_an_invalidation_overtook_is_not_kept);

async fn a_write_through_any_handle_of_the_client_reaches_its_level(site: Site) {
    let client = site.target.client().await;
    let (plain, near) =
        (site.cache_of::<u32>(&client), site.cache_of::<u32>(&client).in_process(MEGABYTE, HOUR));
    for value in [1, 2] {
        plain.put("a", &value, None).await.unwrap();
        assert_eq!(near.get("a").await.unwrap(), Some(value));
    }
    plain.invalidate("a").await.unwrap();
    assert_eq!(near.get("a").await.unwrap(), None);
}

async fn a_hit_costs_no_request(target: Target) {
    let (proxy, cache) = proxied(&target).await;
    let cache = cache.in_process(MEGABYTE, HOUR);
    target.client().await.cache("c").put("read", &1, None).await.unwrap();
    cache.get("read").await.unwrap();
    cache.put("put", &2, None).await.unwrap();
    load(&cache, "loaded", 3).await.unwrap();
    proxy.take_counts();
    assert_eq!(cache.get_many(&["read", "put", "loaded"]).await.unwrap(), [Some(1), Some(2), Some(3)]);
    assert_eq!(load(&cache, "loaded", 4).await.unwrap(), 3);
    assert_eq!(proxy.counts().requests(), 0);
}

async fn a_read_that_an_invalidation_overtook_is_not_kept(target: Target) {
    target.client().await.cache("c").put("a", &1, None).await.unwrap();
    let (proxy, cache) = proxied(&target).await;
    let cache = cache.in_process(MEGABYTE, HOUR);
    // The reader's request goes out, but it is not polled for the answer until afterwards.
    let (answered, was_answered) = tokio::sync::watch::channel(false);
    proxy.once(
        Request::is_lookup,
        Action::rewrite_reply(move |_| answered.send_modify(|answered| *answered = true)),
    );
    let mut read = std::pin::pin!(cache.get("a"));
    assert!(std::future::poll_fn(|context| read.as_mut().poll(context).is_pending().into()).await);
    was_answered.clone().wait_for(|answered| *answered).await.unwrap();
    cache.invalidate("a").await.unwrap();
    assert_eq!(read.await.unwrap(), Some(1));
    assert_eq!(cache.get("a").await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn another_clients_write_is_seen_within_the_staleness_bound() {
    let site = Site { target: Target::new(Backend::Memory), redis: None };
    let bound = Duration::from_secs(10);
    let (ours, theirs) = (site.cache::<u32>().await.in_process(MEGABYTE, bound), site.cache().await);
    ours.put("a", &1, None).await.unwrap();
    theirs.put("a", &2, None).await.unwrap();
    sleep(bound / 2).await;
    assert_eq!(ours.get("a").await.unwrap(), Some(1));
    assert_eq!(ours.clone().in_process(MEGABYTE, bound / 4).get("a").await.unwrap(), Some(2));
    theirs.invalidate("a").await.unwrap();
    sleep(bound).await;
    assert_eq!(ours.get("a").await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_copy_expires_with_its_value() {
    let cache = Client::in_memory().cache("c").in_process(MEGABYTE, 24 * HOUR);
    cache.put("a", &1, HOUR).await.unwrap();
    sleep(HOUR).await;
    assert_eq!(cache.get("a").await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn the_level_keeps_only_the_latest_values_that_fit() {
    let site = Site { target: Target::new(Backend::Memory), redis: None };
    let ours = site.cache::<String>().await.in_process(MEGABYTE, HOUR);
    let keys: Vec<_> = (0..30).map(|number| number.to_string()).collect();
    for key in &keys {
        ours.put(key, &"x".repeat(100_000), None).await.unwrap();
    }
    site.cache::<String>().await.invalidate_many(&keys).await.unwrap();
    let kept: Vec<_> = ours.get_many(&keys).await.unwrap().iter().map(Option::is_some).collect();
    assert_eq!(kept, (0..30).map(|number| number >= 20).collect::<Vec<_>>());
}

#[tokio::test]
#[ignore = "needs Redis: make emulator-test"]
async fn caches_of_one_name_on_two_stores_have_levels_of_their_own() {
    let name = Target::new(Backend::Memory).namespace;
    let on_datastore = Client::in_memory().cache::<u32>(name).in_process(MEGABYTE, HOUR);
    let on_redis = on_datastore.clone().on_redis(&Redis::new(&redis_url()).unwrap());
    on_datastore.put("a", &1, None).await.unwrap();
    assert_eq!(on_redis.get("a").await.unwrap(), None);
}
