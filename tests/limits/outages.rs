//! What becomes of waiters when the store goes away.

use datastore_lock::Error;
use datastore_lock::rate_limit::{Quota, RateLimiter};
use datastore_lock::testing::{Failure, Fault, FaultyStore, MemoryStore};
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::{HOUR, MINUTE, SECOND, admitted};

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
        assert!(matches!(check, Ok(Err(Error::Unavailable(_)))), "{check:?}");
        let wait = timeout(SECOND * 15, limiter.wait("k")).await;
        assert!(matches!(wait, Ok(Err(Error::Unavailable(_)))), "{wait:?}");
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
        assert!(matches!(waited, Ok(Err(Error::Credentials(_) | Error::Config(_)))), "{waited:?}");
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
