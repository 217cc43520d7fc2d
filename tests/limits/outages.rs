//! What becomes of waiters and of new calls when the store goes away.

use std::assert_matches;

use datastore_lock::Error;
use datastore_lock::rate_limit::{Quota, RateLimiter};
use datastore_lock::testing::{Failure, Fault, FaultyStore, MemoryStore};
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::{HOUR, MILLI, MINUTE, SECOND, admitted};

/// A limiter that has just used its three permits, and gets one back every ten seconds.
async fn exhausted() -> (FaultyStore, RateLimiter) {
    let process = FaultyStore::new(MemoryStore::new());
    let limiter = process.client().rate_limiter("api", Quota::token_bucket(1, SECOND * 10).burst(3));
    assert_eq!(admitted(&limiter, "k", 3).await, 3);
    (process, limiter)
}

#[tokio::test(start_paused = true)]
async fn waiters_outlast_an_outage_and_keep_their_order() {
    for fault in [Fault::Fail(Failure::Unsent), Fault::Fail(Failure::Transient), Fault::LoseRequest] {
        let ((process, limiter), start) = (exhausted().await, Instant::now());
        let served = join_all([3, 2, 1, 3].map(async |cost| {
            limiter.cost(cost).wait("k").await.unwrap();
            start.elapsed()
        }));
        let outage = async {
            sleep(SECOND).await;
            process.inject_with(move |_| Some(fault));
            sleep(HOUR).await;
            process.inject_with(|_| None);
        };
        let (served, ()) = tokio::join!(served, outage);
        assert!((HOUR..HOUR + SECOND * 30).contains(&served[0]), "{fault:?}: {served:?}");
        let after_the_first: Vec<_> = served.iter().map(|time| (*time - served[0]).as_secs()).collect();
        assert_eq!(after_the_first, [0, 20, 30, 60], "{fault:?}");
        assert!(process.usage().requests < 2 * HOUR.as_secs(), "{fault:?}: {:?}", process.usage());
    }
}

#[tokio::test(start_paused = true)]
async fn checks_and_new_waiters_fail_within_seconds_while_an_earlier_waiter_stays() {
    let (process, limiter) = exhausted().await;
    let newcomers = async {
        process.cut();
        sleep(MINUTE).await;
        let check = timeout(SECOND * 15, limiter.check("k")).await;
        assert_matches!(check, Ok(Err(Error::Unavailable(_))));
        let wait = timeout(SECOND * 15, limiter.wait("k")).await;
        assert_matches!(wait, Ok(Err(Error::Unavailable(_))));
        process.heal();
    };
    let (waited, ()) = tokio::join!(limiter.wait("k"), sleep(SECOND).then(|()| newcomers));
    waited.unwrap();
    assert_eq!(admitted(&limiter, "k", 5).await, 2);
}

#[tokio::test(start_paused = true)]
async fn an_error_that_no_retry_mends_ends_a_wait() {
    for failure in [Failure::Credentials, Failure::Config] {
        let (process, limiter) = exhausted().await;
        let trouble = async {
            process.cut();
            sleep(MINUTE).await;
            process.heal();
            process.inject_with(move |_| Some(Fault::Fail(failure)));
        };
        let (waited, ()) = tokio::join!(timeout(MINUTE * 2, limiter.wait("k")), trouble);
        assert_matches!(waited, Ok(Err(Error::Credentials(_) | Error::Config(_))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_gives_up_in_an_outage_leaves_nothing_running() {
    let (process, limiter) = exhausted().await;
    process.cut();
    assert!(timeout(MINUTE, limiter.wait("k")).await.is_err());
    sleep(SECOND * 15).await;
    let requests = process.usage().requests;
    sleep(HOUR).await;
    assert_eq!(process.usage().requests, requests);
}

/// A limiter whose store has just failed one call in this way.
async fn down(fault: Fault) -> (FaultyStore, RateLimiter) {
    let (process, limiter) = exhausted().await;
    process.inject_with(move |_| Some(fault));
    assert_matches!(limiter.check("first").await, Err(Error::Unavailable(_)));
    (process, limiter)
}

#[tokio::test(start_paused = true)]
async fn calls_fail_quickly_while_the_store_is_down_and_the_first_one_afterwards_succeeds() {
    for fault in [Fault::LoseRequest, Fault::Fail(Failure::Unsent), Fault::Fail(Failure::Unanswered)] {
        let (process, limiter) = down(fault).await;
        let (start, before) = (Instant::now(), process.usage().requests);
        while start.elapsed() < MINUTE * 2 {
            let called = Instant::now();
            let checks = join_all((0..20).map(|key| limiter.check(key.to_string()))).await;
            assert!(checks.iter().all(|check| matches!(check, Err(Error::Unavailable(_)))), "{checks:?}");
            assert!(called.elapsed() <= MILLI * 201, "{fault:?}: {:?}", called.elapsed());
        }
        assert!(process.usage().requests - before <= 5 * 121, "{fault:?}: {:?}", process.usage());
        process.inject_with(|_| None);
        let checks = join_all((0..20).map(|key| limiter.check(key.to_string()))).await;
        assert!(checks.into_iter().all(|check| check.unwrap().is_admitted()), "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_queue_behind_the_first_of_an_outage_end_with_it() {
    let ((process, limiter), start) = (exhausted().await, Instant::now());
    process.inject_with(|_| Some(Fault::LoseRequest));
    let calls = (0..10).map(async |second| {
        sleep(SECOND * second).await;
        limiter.check("busy").await.unwrap_err();
    });
    join_all(calls).await;
    assert!(start.elapsed() < SECOND * 11, "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_store_that_comes_back_slow_is_not_taken_to_be_down() {
    let (process, limiter) = down(Fault::LoseRequest).await;
    process.inject_with(|_| Some(Fault::DelayReply(SECOND * 3)));
    limiter.check("a").await.unwrap_err();
    sleep(SECOND * 3).await;
    assert_eq!(admitted(&limiter, "a", 2).await, 2);
}

#[tokio::test(start_paused = true)]
async fn one_fault_is_ridden_out_by_all_who_share_it_and_long_after_an_outage() {
    let (process, limiter) = down(Fault::LoseRequest).await;
    process.inject_with(|_| None);
    for round in 0..2 {
        sleep(MINUTE).await;
        process.inject_after(0, Fault::LoseRequest);
        let calls = (0..120).map(async |number| {
            sleep(SECOND * (number / 20)).await;
            admitted(&limiter, &format!("{round}-{number}"), 1).await
        });
        assert_eq!(join_all(calls).await, [1; 120]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_does_not_hide_bad_credentials_afterwards() {
    let (process, limiter) = down(Fault::LoseRequest).await;
    process.inject_with(|_| Some(Fault::Fail(Failure::Credentials)));
    assert_matches!(limiter.check("a").await, Err(Error::Credentials(_)));
}

#[tokio::test(start_paused = true)]
async fn a_lock_is_renewed_and_its_data_committed_while_other_calls_fail_quickly() {
    let process = FaultyStore::new(MemoryStore::new());
    let (client, key) = (process.client(), datastore_lock::Key::new("Order", 1));
    let limiter = client.rate_limiter("api", Quota::fixed_window(1, HOUR));
    let guard = client.mutex("m").lock().await.unwrap();
    let fail_for = async |span| {
        let start = Instant::now();
        process.inject_with(|_| Some(Fault::Fail(Failure::Unsent)));
        limiter.check("k").await.unwrap_err();
        while start.elapsed() < span {
            timeout(SECOND, limiter.check("k")).await.unwrap().unwrap_err();
        }
    };
    fail_for(SECOND * 20).await;
    process.inject_with(|_| None);
    sleep(MINUTE).await;
    assert!(guard.is_held());

    fail_for(SECOND * 6).await;
    let commit = guard.transact(async |tx| {
        tx.put(datastore_lock::Entity::new(key.clone()));
        Ok::<_, Error>(())
    });
    let (committed, ()) = tokio::join!(commit, sleep(SECOND * 2).map(|()| process.inject_with(|_| None)));
    committed.unwrap();
    assert!(client.get(&key).await.unwrap().is_some());
}
