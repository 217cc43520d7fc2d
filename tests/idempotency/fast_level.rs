//! Copies of results in memory and in Redis.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::idempotency::{Idempotency, IfInterrupted};
use datastore_lock::{Client, Error, Redis};
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::support::{Action, RedisServer, Target, eventually, on_emulators, redis_url};
use crate::{HOUR, SHORT_LEASE, balance, begin, credit, give, proxied, replay, scope, until_state};

on_emulators!(
    a_hit_in_memory_costs_no_request_and_still_checks_the_payload,
    a_hit_in_redis_waits_for_no_datastore_request_and_still_checks_the_payload,
    with_a_head_start_a_hit_in_redis_costs_no_datastore_request,
    a_copy_in_redis_expires_by_itself_and_with_its_original,
    a_result_that_was_not_committed_is_not_copied,
    a_redis_that_refuses_or_hangs_stops_nothing,
    a_redis_restart_in_mid_run_repeats_nothing,
);

fn in_redis(client: &Client, url: &str, retention: Duration) -> Idempotency {
    client.idempotency("pay").fast_level_in_redis(&Redis::new(url).unwrap(), retention)
}

/// Leaves a copy of the result 7 in the shared Redis, by a first run or by a replay.
async fn copy_to_redis(target: &Target, key: &str) {
    let client = target.client().await;
    give(in_redis(&client, &redis_url(), Duration::MAX).keep_forever().key(key).payload(&1), 7)
        .await
        .unwrap();
    client.shutdown().await;
}

async fn a_hit_in_memory_costs_no_request_and_still_checks_the_payload(target: Target) {
    let (proxy, client) = proxied(&target).await;
    let pay = || client.idempotency("pay").fast_level_in_memory(1 << 20, HOUR);
    give(pay().key("ours").payload(&1), 7).await.unwrap();
    assert_eq!(proxy.take_counts().requests(), 2);
    give(scope(&target).await.key("theirs").payload(&1), 7).await.unwrap();
    replay(pay().key("theirs").payload(&1)).await.unwrap();
    proxy.take_counts();
    for key in ["ours", "theirs"] {
        assert_eq!(replay(pay().key(key).payload(&1)).await.unwrap(), 7);
        assert_matches!(replay(pay().key(key).payload(&2)).await, Err(Error::PayloadMismatch { .. }));
    }
    client.shutdown().await;
    assert_eq!(proxy.counts().requests(), 0);
}

async fn a_hit_in_redis_waits_for_no_datastore_request_and_still_checks_the_payload(target: Target) {
    give(scope(&target).await.key("replayed").payload(&1), 7).await.unwrap();
    let (proxy, client) = proxied(&target).await;
    proxy.set_rule(|_| Action::Hang);
    let pay = in_redis(&client, &redis_url(), HOUR);
    for key in ["ran", "replayed"] {
        copy_to_redis(&target, key).await;
        assert_eq!(replay(pay.key(key).payload(&1)).await.unwrap(), 7);
        assert_matches!(replay(pay.key(key).payload(&2)).await, Err(Error::PayloadMismatch { .. }));
    }
}

async fn with_a_head_start_a_hit_in_redis_costs_no_datastore_request(target: Target) {
    copy_to_redis(&target, "a").await;
    let (proxy, client) = proxied(&target).await;
    let pay = in_redis(&client, &redis_url(), HOUR).redis_head_start(HOUR);
    assert_eq!(replay(pay.key("a").payload(&1)).await.unwrap(), 7);
    client.shutdown().await;
    assert_eq!(proxy.counts().requests(), 0);
    give(pay.key("b"), 1).await.unwrap();
    assert_eq!(proxy.counts().requests(), 2);
}

async fn a_copy_in_redis_expires_by_itself_and_with_its_original(target: Target) {
    let (proxy, client) = proxied(&target).await;
    let moment = Duration::from_millis(500);
    let brief_copy = in_redis(&client, &redis_url(), moment).redis_head_start(HOUR);
    give(brief_copy.key("a"), 7).await.unwrap();
    client.shutdown().await;
    sleep(moment).await;
    proxy.take_counts();
    assert_eq!(replay(brief_copy.key("a")).await.unwrap(), 7);
    assert_eq!(proxy.counts().lookups, 1);

    let brief_original = in_redis(&client, &redis_url(), HOUR).redis_head_start(HOUR).retention(moment);
    give(brief_original.key("b"), 1).await.unwrap();
    until_state(&brief_original, "b", None).await;
    assert!(!give(brief_original.key("b"), 2).await.unwrap().is_replay());
}

async fn a_result_that_was_not_committed_is_not_copied(target: Target) {
    let (proxy, client) = proxied(&target).await;
    let in_memory = client.idempotency("pay").fast_level_in_memory(1 << 20, HOUR);
    for (key, pay) in [("a", in_memory), ("b", in_redis(&client, &redis_url(), HOUR).redis_head_start(HOUR))]
    {
        let slow = begin(pay.clone().lease(SHORT_LEASE).key(key)).await;
        proxy.cut();
        begin(scope(&target).await.key(key)).await.complete(2).await.unwrap();
        proxy.heal();
        slow.complete(1).await.unwrap_err();
        client.shutdown().await;
        assert_eq!(replay(pay.key(key)).await.unwrap(), 2);
    }
}

async fn a_redis_that_refuses_or_hangs_stops_nothing(target: Target) {
    let mut stopped = RedisServer::start();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    stopped.kill();
    let client = target.client().await;
    for (key, url) in
        [("refuses", stopped.url()), ("hangs", format!("redis://{}", silent.local_addr().unwrap()))]
    {
        let pay = in_redis(&client, &url, HOUR);
        assert!(!give(pay.key(key), 7).await.unwrap().is_replay());
        assert_eq!(replay(pay.key(key)).await.unwrap(), 7);
        assert_eq!(replay(pay.redis_head_start(Duration::from_millis(20)).key(key)).await.unwrap(), 7);
    }
    client.shutdown().await;
}

async fn a_redis_restart_in_mid_run_repeats_nothing(target: Target) {
    let mut server = RedisServer::start();
    let (proxy, client) = proxied(&target).await;
    let pay = in_redis(&client, &server.url(), HOUR).redis_head_start(Duration::from_secs(2));
    for number in 0..6 {
        let deliveries = join_all((0..=number).map(|earlier| pay.key(earlier.to_string()).transact(credit)));
        let restart = async {
            if number % 2 == 1 {
                server.restart();
            }
        };
        let (outcomes, ()) = tokio::join!(deliveries, restart);
        for (earlier, outcome) in (0..).zip(outcomes) {
            assert_eq!(outcome.unwrap().into_value(), 10 * (earlier + 1));
        }
    }
    assert_eq!(balance(&target).await, 60);
    let served_by_redis = async || {
        proxy.take_counts();
        pay.key("0").transact(credit).await.unwrap();
        proxy.counts().requests() == 0
    };
    eventually("the copies to come back", served_by_redis).await;
}

#[tokio::test(start_paused = true)]
async fn a_copy_in_memory_does_not_outlive_its_original() {
    let pay = Client::in_memory().idempotency("pay").retention(HOUR).fast_level_in_memory(1 << 20, 24 * HOUR);
    give(pay.key("a"), 1).await.unwrap();
    sleep(HOUR).await;
    let again = pay.key("a").run(IfInterrupted::Refuse, async |_| Ok::<_, Error>(2)).await.unwrap();
    assert_eq!((again.is_replay(), again.into_value()), (false, 2));
}
