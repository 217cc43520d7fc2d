//! Resets, beside other calls and under faults.

use std::assert_matches;

use datastore_lock::rate_limit::Quota;
use datastore_lock::testing::{Fault, FaultyStore, MemoryStore};
use datastore_lock::{Client, Error};
use tokio::time::{Instant, sleep};

use crate::{ALGORITHMS, DAY, MILLI, MINUTE, SECOND, admitted};

const THREE: Quota = Quota::fixed_window(3, DAY);

#[tokio::test(start_paused = true)]
async fn a_reset_reaches_every_quota_under_which_this_client_knows_the_key() {
    let client = Client::in_memory();
    let limiters = ALGORITHMS.map(|algorithm| client.rate_limiter("api", algorithm(3, DAY)));
    for resetter in &limiters {
        for limiter in &limiters {
            admitted(limiter, "k", 4).await;
        }
        resetter.reset("k").await.unwrap();
        for (limiter, remaining) in limiters.iter().zip([2, 1, 0]) {
            let decision = limiter.check("k").await.unwrap();
            assert_eq!((decision.is_admitted(), decision.remaining()), (true, remaining));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_was_on_its_way_during_a_reset_is_not_remembered() {
    let process = FaultyStore::new(MemoryStore::new());
    let client = process.client();
    let [one, other] = [THREE, Quota::token_bucket(3, DAY)].map(|quota| client.rate_limiter("api", quota));
    assert_eq!(admitted(&one, "k", 3).await, 3);
    // After its refused insert.
    process.inject_after(1, Fault::DelayReply(SECOND));
    let (early, ()) = tokio::join!(admitted(&other, "k", 1), async {
        sleep(SECOND / 2).await;
        one.reset("k").await.unwrap();
    });
    assert_eq!((early, admitted(&other, "k", 4).await), (0, 3));
}

#[tokio::test(start_paused = true)]
async fn a_reset_wakes_this_clients_waiters_at_once_and_others_within_seconds() {
    let store = MemoryStore::new();
    let (client, start) = (store.client(), Instant::now());
    let limiter = client.rate_limiter("api", THREE);
    assert_eq!(admitted(&limiter, "k", 3).await, 3);
    let waited = async |client: &Client, quota| {
        client.rate_limiter("api", quota).wait("k").await.unwrap();
        start.elapsed().saturating_sub(MINUTE + SECOND)
    };
    let (elsewhere, bucket) = (store.client(), Quota::token_bucket(3, DAY));
    let reset = async {
        sleep(MINUTE + SECOND).await;
        limiter.reset("k").await.unwrap();
    };
    let (same, other_quota, far, ()) =
        tokio::join!(waited(&client, THREE), waited(&client, bucket), waited(&elsewhere, THREE), reset);
    assert!(same.max(other_quota) < MILLI * 50, "{same:?} {other_quota:?}");
    assert!((SECOND..=SECOND * 5).contains(&far), "{far:?}");
    assert_eq!(admitted(&limiter, "k", 1).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_reset_of_an_unused_key_writes_nothing_and_an_empty_key_is_invalid() {
    let process = FaultyStore::new(MemoryStore::new());
    let limiter = process.client().rate_limiter("api", THREE);
    limiter.reset("k").await.unwrap();
    assert_eq!(process.usage().writes, 0);
    assert_matches!(limiter.reset("").await, Err(Error::Invalid(_)));
}

#[tokio::test(start_paused = true)]
async fn a_reset_whose_reply_is_lost_does_not_forgive_what_came_after_it() {
    // A record remembers its last 16 writes.
    for calls in [3, 20] {
        let (store, quota) = (MemoryStore::new(), Quota::fixed_window(100, DAY));
        let process = FaultyStore::new(store.clone());
        let [ours, theirs] =
            [process.client(), store.client()].map(|client| client.rate_limiter("api", quota));
        assert_eq!(admitted(&ours, "k", 5).await, 5);
        process.inject_after(0, Fault::LoseReply);
        let (reset, _) = tokio::join!(ours.reset("k"), async {
            sleep(SECOND).await;
            admitted(&theirs, "k", calls).await
        });
        assert_matches!((&reset, calls), (Ok(()), 3) | (Err(Error::OutcomeUnknown(_)), 20), "{reset:?}");
        assert_eq!(ours.cost(0).check("k").await.unwrap().remaining(), 100 - calls as u64);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_that_lands_after_its_retry_forgives_nothing() {
    let process = FaultyStore::new(MemoryStore::new());
    let limiter = process.client().rate_limiter("api", THREE);
    assert_eq!(admitted(&limiter, "k", 3).await, 3);
    process.inject_after(0, Fault::LandLate(MINUTE));
    limiter.reset("k").await.unwrap();
    assert_eq!(admitted(&limiter, "k", 4).await, 3);
    sleep(MINUTE * 2).await;
    assert_eq!(admitted(&limiter, "k", 1).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_flood_on_a_blocked_key_costs_one_read_in_five_seconds() {
    let process = FaultyStore::new(MemoryStore::new());
    let limiter = process.client().rate_limiter("api", THREE.block_for(DAY));
    assert_eq!(admitted(&limiter, "k", 4).await, 3);
    let before = process.usage().requests;
    for _ in 0..600 {
        sleep(SECOND / 10).await;
        assert_eq!(admitted(&limiter, "k", 1).await, 0);
    }
    assert_eq!(process.usage().requests - before, 12);
}
