//! Waits with a limit.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::Error;
use datastore_lock::rate_limit::{Quota, RateLimiter};
use datastore_lock::testing::{Failure, Fault, FaultyStore, MemoryStore};
use tokio::time::{Instant, sleep};

use crate::support::{Target, on_emulators};
use crate::{DAY, MINUTE, SECOND, admitted};

on_emulators!(a_wait_whose_connection_is_cut_ends_in_the_outage_and_not_in_a_refusal);

async fn a_wait_whose_connection_is_cut_ends_in_the_outage_and_not_in_a_refusal(target: Target) {
    let proxy = target.proxy();
    let limiter = target.through(&proxy).client().await.rate_limiter("api", Quota::sliding_window(1, DAY));
    assert_eq!(admitted(&limiter, "k", 1).await, 1);
    proxy.cut();
    // It outlasts the five seconds for which a refusal is repeated from memory.
    let waited = limiter.wait_timeout("k", SECOND * 6).await;
    assert_matches!(waited, Err(Error::Unavailable(_)));
}

/// A bucket of three, which gains a permit every ten seconds.
async fn bucket(taken: usize) -> (FaultyStore, RateLimiter, Instant) {
    let process = FaultyStore::new(MemoryStore::new());
    let limiter =
        process.client().rate_limiter("api", Quota::token_bucket(1, SECOND * 10).burst(3).block_for(MINUTE));
    assert_eq!(admitted(&limiter, "k", taken).await, taken);
    (process, limiter, Instant::now())
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_runs_out_says_how_long_is_left_and_takes_nothing() {
    let (_, limiter, start) = bucket(3).await;
    let waited = limiter.wait_timeout("k", SECOND * 7).await;
    let Err(Error::RateLimited { retry_after, .. }) = waited else { panic!("{waited:?}") };
    assert_eq!((start.elapsed().as_secs(), retry_after.as_secs()), (7, 3));
    limiter.wait_timeout("k", SECOND * 7).await.unwrap();
    assert_eq!(start.elapsed().as_secs(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_limit_of_zero_still_gets_a_verdict_from_a_slow_store() {
    let (process, limiter, _) = bucket(2).await;
    process.set_latency(SECOND / 4..=SECOND / 4);
    limiter.wait_timeout("k", Duration::ZERO).await.unwrap();
    assert_matches!(limiter.wait_timeout("k", Duration::ZERO).await, Err(Error::RateLimited { .. }));
}

#[tokio::test(start_paused = true)]
async fn waiters_run_out_wherever_they_stand_and_the_rest_move_up() {
    let (_, limiter, start) = bucket(3).await;
    let wait = async |cost, limit| {
        (limiter.cost(cost).wait_timeout("k", SECOND * limit).await.is_ok(), start.elapsed().as_secs())
    };
    let ends = futures_util::future::join_all([wait(3, 22), wait(1, 13), wait(1, 60), wait(2, 60)]).await;
    assert_eq!(ends, [(false, 22), (false, 13), (true, 22), (true, 30)]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_runs_out_in_an_outage_reports_the_outage_on_time() {
    for fault in [Fault::Fail(Failure::Unsent), Fault::LoseRequest] {
        for limit in [SECOND * 6, MINUTE] {
            let (process, limiter, start) = bucket(3).await;
            let (waited, ()) = tokio::join!(limiter.wait_timeout("k", limit), async {
                sleep(SECOND).await;
                process.inject_with(move |_| Some(fault));
            });
            assert_matches!(waited, Err(Error::Unavailable(_)));
            assert!((limit..limit + SECOND * 3).contains(&start.elapsed()), "{:?}", start.elapsed());
        }
    }
}
