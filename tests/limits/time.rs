//! What the algorithms do as time passes, on the memory store's paused clock.

use std::time::Duration;

use datastore_lock::rate_limit::Quota;
use datastore_lock::testing::MemoryStore;
use datastore_lock::{Client, Error};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::{ALGORITHMS, DAY, HOUR, MILLI, MINUTE, SECOND, admitted};

#[tokio::test(start_paused = true)]
async fn a_fixed_window_opens_with_its_first_permit_and_resets_whole() {
    let limiter = Client::in_memory().rate_limiter("api", Quota::fixed_window(3, MINUTE));
    let first = limiter.check("k").await.unwrap();
    assert_eq!((first.limit(), first.remaining(), first.reset()), (3, 2, MINUTE));
    sleep(MINUTE - MILLI).await;
    assert_eq!(admitted(&limiter, "k", 5).await, 2);
    sleep(MILLI).await;
    assert_eq!(admitted(&limiter, "k", 5).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_sliding_window_never_passes_more_than_its_quota_in_any_interval_nor_refuses_below_it() {
    let store = MemoryStore::new();
    let limiters = [(); 3].map(|()| store.client().rate_limiter("api", Quota::sliding_window(10, MINUTE)));
    let mut random = fastrand::Rng::with_seed(7);
    let mut taken: Vec<(Instant, u64)> = Vec::new();
    for _ in 0..2000 {
        sleep(SECOND / 2 * random.u32(..20)).await;
        let used: u64 = taken.iter().filter(|(at, _)| at.elapsed() < MINUTE).map(|(_, cost)| cost).sum();
        let cost = random.u64(1..=3);
        let decision = limiters[random.usize(..3)].cost(cost).check("k").await.unwrap();
        assert_eq!(decision.is_admitted(), used + cost <= 10);
        if decision.is_admitted() {
            assert_eq!(decision.remaining(), 10 - used - cost);
            taken.push((Instant::now(), cost));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_bucket_passes_its_burst_and_then_its_rate() {
    let limiter = Client::in_memory().rate_limiter("api", Quota::token_bucket(10, SECOND).burst(4));
    assert_eq!(admitted(&limiter, "k", 9).await, 4);
    let refusal = limiter.check("k").await.unwrap();
    assert_eq!((refusal.retry_after(), refusal.reset()), (MILLI * 100, MILLI * 400));
    sleep(MILLI * 250).await;
    assert_eq!(admitted(&limiter, "k", 9).await, 2);
    sleep(MILLI * 50).await;
    assert_eq!(admitted(&limiter, "k", 9).await, 1);
    sleep(DAY).await;
    assert_eq!(admitted(&limiter, "k", 9).await, 4);
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_rounded_up_so_that_an_obedient_client_is_admitted() {
    for algorithm in ALGORITHMS {
        let limiter = Client::in_memory().rate_limiter("api", algorithm(3, SECOND * 7));
        for round in 0..20 {
            admitted(&limiter, "k", 3).await;
            sleep(MILLI * 97 * round).await;
            let refusal = limiter.check("k").await.unwrap();
            assert!(!refusal.is_admitted());
            let seconds = Duration::from_secs(refusal.retry_after_secs());
            assert!((refusal.retry_after()..refusal.retry_after() + SECOND).contains(&seconds));
            sleep(refusal.retry_after()).await;
            assert!(limiter.check("k").await.unwrap().is_admitted());
            sleep(MINUTE).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn raising_a_quota_keeps_the_usage_and_refuses_nobody() {
    for (old, new) in ALGORITHMS.into_iter().flat_map(|old| ALGORITHMS.map(|new| (old, new))) {
        let client = Client::in_memory();
        assert_eq!(admitted(&client.rate_limiter("api", old(5, HOUR)), "k", 9).await, 5);
        assert_eq!(admitted(&client.rate_limiter("api", new(12, HOUR)), "k", 20).await, 7);
    }
}

#[tokio::test(start_paused = true)]
async fn lowering_a_quota_refuses_for_one_period_at_most() {
    for (old, new) in ALGORITHMS.into_iter().flat_map(|old| ALGORITHMS.map(|new| (old, new))) {
        let client = Client::in_memory();
        assert!(
            client.rate_limiter("api", old(1000, MINUTE)).cost(900).check("k").await.unwrap().is_admitted()
        );
        let lowered = client.rate_limiter("api", new(2, MINUTE));
        let refusal = lowered.check("k").await.unwrap();
        assert_eq!((refusal.is_admitted(), refusal.remaining(), refusal.reset()), (false, 0, MINUTE));
        sleep(MINUTE).await;
        assert_eq!(admitted(&lowered, "k", 5).await, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_longer_period_counts_the_usage_so_far() {
    for algorithm in ALGORITHMS {
        let client = Client::in_memory();
        assert_eq!(admitted(&client.rate_limiter("api", algorithm(5, MINUTE)), "k", 3).await, 3);
        sleep(SECOND).await;
        assert_eq!(admitted(&client.rate_limiter("api", algorithm(5, DAY)), "k", 9).await, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn two_algorithms_side_by_side_refuse_nothing_below_the_quota() {
    let store = MemoryStore::new();
    let limiters = ALGORITHMS.map(|algorithm| store.client().rate_limiter("api", algorithm(10, MINUTE)));
    for limiter in limiters.iter().cycle().take(100) {
        assert!(limiter.check("k").await.unwrap().is_admitted());
        sleep(SECOND * 7).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_breach_blocks_the_key_for_every_client_and_later_calls_do_not_extend_it() {
    let store = MemoryStore::new();
    let quota = Quota::fixed_window(5, MINUTE * 2).block_for(MINUTE * 3);
    let [one, other] = [(); 2].map(|()| store.client().rate_limiter("login", quota));
    assert_eq!(admitted(&one, "ann", 5).await, 5);
    sleep(SECOND * 30).await;
    let breach = one.check("ann").await.unwrap();
    assert_eq!((breach.is_blocked(), breach.retry_after()), (true, MINUTE * 3));
    sleep(MINUTE * 3 - SECOND).await;
    let late = other.check("ann").await.unwrap();
    assert_eq!((late.is_blocked(), late.remaining(), late.retry_after()), (true, 0, SECOND));
    assert_eq!(admitted(&one, "ann", 3).await, 0);
    sleep(SECOND).await;
    assert_eq!(admitted(&one, "ann", 5).await, 5);
}

#[tokio::test(start_paused = true)]
async fn using_the_whole_quota_is_no_breach_and_a_short_block_does_not_promise_too_much() {
    let limiter = Client::in_memory().rate_limiter("login", Quota::fixed_window(2, HOUR).block_for(MINUTE));
    assert_eq!(admitted(&limiter, "ann", 2).await, 2);
    assert!(limiter.cost(0).check("ann").await.unwrap().is_admitted());
    assert_eq!(limiter.check("ann").await.unwrap().retry_after(), HOUR);
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_at_the_rate_and_start_no_block() {
    let quota = Quota::token_bucket(1, SECOND).burst(3).block_for(DAY);
    let (limiter, start) = (Client::in_memory().rate_limiter("api", quota), Instant::now());
    let served = join_all([3, 3, 1, 2, 1].map(async |cost| {
        limiter.cost(cost).wait("k").await.unwrap();
        start.elapsed().as_secs()
    }));
    assert_eq!(served.await, [0, 3, 4, 6, 7]);
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_waiters_are_all_served_window_by_window() {
    let (limiter, start) =
        (Client::in_memory().rate_limiter("api", Quota::fixed_window(100, MINUTE)), Instant::now());
    let waiters = (0..10_000)
        .map(|_| limiter.clone())
        .map(|limiter| tokio::spawn(async move { limiter.wait("k").await }));
    for waited in join_all(waiters).await {
        waited.unwrap().unwrap();
    }
    assert_eq!(start.elapsed().as_secs() / 60, 99);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_gives_up_takes_nothing_and_holds_nobody_up() {
    let client = Client::in_memory();
    let (limiter, start) = (client.rate_limiter("api", Quota::token_bucket(5, SECOND * 5)), Instant::now());
    assert_eq!(admitted(&limiter, "k", 5).await, 5);
    let heavy = limiter.cost(5);
    let (gave_up, light) = tokio::join!(biased; timeout(SECOND * 2, heavy.wait("k")), limiter.wait("k"));
    assert!(gave_up.is_err() && light.is_ok());
    client.shutdown().await;
    assert_eq!(start.elapsed(), SECOND * 2);
    assert_eq!(admitted(&limiter, "k", 5).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_closure_runs_only_if_admitted() {
    let limiter = Client::in_memory().rate_limiter("api", Quota::fixed_window(1, MINUTE));
    let spawned = tokio::spawn(async move {
        let mut runs = Vec::new();
        for attempt in 0..2 {
            let work = async || {
                runs.push(attempt);
                Ok::<_, Error>(attempt)
            };
            match limiter.run("k", work).await {
                Ok(value) => assert_eq!(value, 0),
                Err(Error::RateLimited { key, retry_after }) => {
                    assert_eq!((&*key, retry_after), ("k", MINUTE))
                }
                Err(other) => panic!("{other}"),
            }
        }
        runs
    });
    assert_eq!(spawned.await.unwrap(), [0]);
}

#[tokio::test(start_paused = true)]
async fn a_count_expires_one_life_after_its_first_addition() {
    let counter = Client::in_memory().counter("views", MINUTE);
    assert_eq!(counter.get("k").await.unwrap().value, 0);
    sleep(SECOND * 20).await;
    assert_eq!(counter.add("k", 2).await.unwrap().value, 2);
    sleep(SECOND * 45).await;
    let count = counter.add("k", 3).await.unwrap();
    assert_eq!((count.value, count.expires_in), (5, SECOND * 15));
    sleep(SECOND * 15).await;
    let count = counter.add("k", 1).await.unwrap();
    assert_eq!((count.value, count.expires_in), (1, MINUTE));
    sleep(MINUTE).await;
    assert_eq!(counter.get("k").await.unwrap().value, 0);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_was_idle_for_a_month_loses_no_permit() {
    let limiter = Client::in_memory().rate_limiter("report", Quota::sliding_window(1, DAY * 30));
    for _ in 0..3 {
        assert_eq!(admitted(&limiter, "k", 2).await, 1);
        sleep(DAY * 30).await;
    }
}

#[test]
fn a_limiter_outlives_a_runtime_that_stopped_under_a_waiter() {
    let runtime =
        || tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let limiter = Client::in_memory().rate_limiter("api", Quota::fixed_window(3, DAY));
    let first = runtime();
    assert_eq!(first.block_on(admitted(&limiter, "k", 1)), 1);
    let heavy = limiter.cost(3);
    first.spawn(async move { heavy.wait("k").await });
    first.block_on(async { sleep(MILLI * 10).await });
    drop(first);
    assert_eq!(runtime().block_on(admitted(&limiter, "k", 5)), 2);
}
