//! Letting a completed operation run again.

use std::assert_matches;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use datastore_lock::idempotency::{Idempotency, State};
use datastore_lock::testing::{Fault, FaultyStore, MemoryStore};
use datastore_lock::{Error, Redis};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::support::{Action, Request, Target, on_all_stores, on_emulators, redis_url};
use crate::{HOUR, begin, give, proxied, replay, scope, state};

on_all_stores!(
    a_forgotten_operation_runs_afresh_with_any_payload,
    only_a_completed_operation_is_forgotten,
    forgetting_drops_the_clients_copy_in_memory,
);
on_emulators!(
    forgetting_drops_the_copy_in_redis_and_shuts_out_a_late_one,
    a_copy_that_redis_may_still_have_is_reported_and_goes_with_a_second_call,
);

const SECOND: Duration = Duration::from_secs(1);

async fn runs_afresh(scope: &Idempotency, value: u32) -> bool {
    !give(scope.key("a"), value).await.unwrap().is_replay()
}

async fn a_forgotten_operation_runs_afresh_with_any_payload(target: Target) {
    let (pay, admin) = (scope(&target).await.keep_forever(), scope(&target).await);
    give(pay.key("a").payload(&1), 7).await.unwrap();
    assert!(admin.forget("a").await.unwrap());
    assert!(!admin.forget("a").await.unwrap());
    let running = begin(pay.key("a").payload(&2)).await;
    assert_eq!(running.number(), 1);
    running.complete(8).await.unwrap();
    assert_eq!(replay(admin.key("a").payload(&2)).await.unwrap(), 8);
}

async fn only_a_completed_operation_is_forgotten(target: Target) {
    let pay = scope(&target).await;
    assert!(!pay.forget("a").await.unwrap());
    assert_matches!(pay.forget(" ").await, Err(Error::Invalid(_)));
    let running = begin(pay.key("a")).await;
    assert_matches!(pay.forget("a").await, Err(Error::InProgress { .. }));
    running.interrupt().await.unwrap();
    assert_matches!(pay.forget("a").await, Err(Error::Interrupted { attempt: 1, .. }));
    assert_eq!(state(&pay, "a").await, Some(State::Interrupted));
}

async fn forgetting_drops_the_clients_copy_in_memory(target: Target) {
    let plain = scope(&target).await;
    let fast = plain.clone().fast_level_in_memory(1 << 20, HOUR);
    give(fast.key("a"), 7).await.unwrap();
    assert!(plain.forget("a").await.unwrap());
    assert!(runs_afresh(&fast, 8).await);
}

#[tokio::test(start_paused = true)]
async fn a_replay_that_was_under_way_leaves_no_copy_behind() {
    let process = FaultyStore::new(MemoryStore::new());
    let plain = process.client().idempotency("pay");
    let fast = plain.clone().fast_level_in_memory(1 << 20, HOUR);
    give(plain.key("a"), 7).await.unwrap();
    process.inject_after(0, Fault::DelayReply(2 * SECOND));
    let late = tokio::spawn(replay(fast.key("a")));
    sleep(SECOND).await;
    assert!(fast.forget("a").await.unwrap());
    assert!(!late.is_finished());
    assert_eq!(late.await.unwrap().unwrap(), 7);
    assert!(runs_afresh(&fast, 8).await);
}

#[tokio::test(start_paused = true)]
async fn a_retry_or_a_late_write_does_not_forget_the_next_run() {
    for fault in [Fault::LoseReply, Fault::DelayRequest(3 * SECOND), Fault::DelayRequest(60 * SECOND)] {
        let store = MemoryStore::new();
        let (process, other) = (FaultyStore::new(store.clone()), store.client().idempotency("pay"));
        give(other.key("a"), 7).await.unwrap();
        process.inject_after(1, fault);
        let rerun = async {
            sleep(SECOND).await;
            other.forget("a").await.unwrap();
            runs_afresh(&other, 8).await
        };
        let pay = process.client().idempotency("pay");
        let (forgotten, ran) = tokio::join!(pay.forget("a"), rerun);
        assert!(forgotten.unwrap() && ran, "{fault:?}");
        sleep(HOUR).await;
        assert_eq!(replay(other.key("a")).await.unwrap(), 8, "{fault:?}");
    }
}

/// Redis answers before Datastore is asked, so a stale copy always shows.
fn in_redis(scope: Idempotency, url: &str) -> Idempotency {
    scope.fast_level_in_redis(&Redis::new(url).unwrap(), HOUR).redis_head_start(5 * SECOND)
}

async fn forgetting_drops_the_copy_in_redis_and_shuts_out_a_late_one(target: Target) {
    let client = target.client().await;
    let pay = in_redis(client.idempotency("pay"), &redis_url());
    give(scope(&target).await.key("a"), 7).await.unwrap();

    // This replay reads the result before it is forgotten, and tries to copy it after.
    let (proxy, slow) = proxied(&target).await;
    let late = in_redis(slow.idempotency("pay"), &redis_url());
    let (was_read, was_forgotten) = (Arc::new(Notify::new()), Arc::new(OnceLock::new()));
    let (read, forgotten) = (was_read.clone(), was_forgotten.clone());
    let hold_reply = Action::rewrite_reply(move |_| {
        read.notify_one();
        forgotten.wait();
    });
    proxy.once(Request::is_lookup, hold_reply);
    let forget = async {
        was_read.notified().await;
        let forgotten = pay.forget("a").await;
        was_forgotten.get_or_init(|| ());
        assert!(forgotten.unwrap());
    };
    assert_eq!(tokio::join!(replay(late.key("a")), forget).0.unwrap(), 7);
    slow.shutdown().await;
    assert!(runs_afresh(&pay, 8).await);

    client.shutdown().await;
    proxy.take_counts();
    assert_eq!(replay(late.key("a")).await.unwrap(), 8);
    assert_eq!(proxy.counts().requests(), 0, "the new result was not copied");
    assert!(pay.forget("a").await.unwrap());
    assert!(runs_afresh(&late, 9).await);
}

async fn a_copy_that_redis_may_still_have_is_reported_and_goes_with_a_second_call(target: Target) {
    let client = target.client().await;
    let pay = in_redis(client.idempotency("pay"), &redis_url());
    give(pay.key("a"), 7).await.unwrap();
    client.shutdown().await;
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let unreached = in_redis(scope(&target).await, &format!("redis://{closed}")).forget("a").await;
    assert_matches!(&unreached, Err(error @ Error::OutcomeUnknown(_)) if error.to_string().contains("Redis"));
    assert_eq!(replay(pay.key("a")).await.unwrap(), 7);
    assert!(!pay.forget("a").await.unwrap());
    assert!(runs_afresh(&pay, 8).await);
}
