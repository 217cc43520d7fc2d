//! How many requests each path costs.

use std::sync::Arc;
use std::time::Duration;

use datastore_lock::idempotency::Idempotency;
use datastore_lock::{Entity, Error};
use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use crate::support::{Action, Proxy, Signal, Target, eventually, on_emulators};
use crate::{account, begin, credit, give, proxied, replay, scope};

on_emulators!(
    a_first_run_is_two_commits_and_its_replay_one_lookup,
    a_transaction_adds_only_its_own_reads,
    a_cold_replay_is_a_refused_claim_and_a_lookup,
    an_expected_replay_waits_for_one_lookup_only,
    fifty_waiters_poll_as_one,
    duplicates_of_a_run_in_the_same_client_do_not_poll,
);

/// Commits and lookups since the last call.
fn spent(proxy: &Proxy) -> (usize, usize) {
    let counts = proxy.take_counts();
    assert_eq!(counts.requests(), counts.commits + counts.lookups);
    (counts.commits, counts.lookups)
}

async fn a_first_run_is_two_commits_and_its_replay_one_lookup(target: Target) {
    let (proxy, client) = proxied(&target).await;
    give(client.idempotency("pay").key("a"), 1).await.unwrap();
    assert_eq!(spent(&proxy), (2, 0));
    replay(client.idempotency("pay").key("a")).await.unwrap();
    assert_eq!(spent(&proxy), (0, 1));
}

async fn a_transaction_adds_only_its_own_reads(target: Target) {
    let (proxy, client) = proxied(&target).await;
    let pay = client.idempotency("pay");
    let blind = pay.key("a").transact(async |tx| {
        tx.put(Entity::new(account()));
        Ok::<_, Error>(())
    });
    blind.await.unwrap();
    assert_eq!(spent(&proxy), (2, 0));
    pay.key("b").transact(credit).await.unwrap();
    assert_eq!(spent(&proxy), (2, 1));
}

async fn a_cold_replay_is_a_refused_claim_and_a_lookup(target: Target) {
    give(scope(&target).await.key("a"), 1).await.unwrap();
    let (proxy, client) = proxied(&target).await;
    for expected in [(1, 1), (0, 1)] {
        replay(client.idempotency("pay").key("a")).await.unwrap();
        assert_eq!(spent(&proxy), expected);
    }
}

async fn an_expected_replay_waits_for_one_lookup_only(target: Target) {
    give(scope(&target).await.key("a"), 1).await.unwrap();
    let (proxy, client) = proxied(&target).await;
    let pay = client.idempotency("pay").expect_replays();
    let claim = Signal::new();
    let held = claim.clone();
    proxy.set_rule(
        move |request| if request.is_commit() { Action::HoldUntil(held.clone()) } else { Action::Pass },
    );
    assert_eq!(replay(pay.key("a")).await.unwrap(), 1);
    claim.send();
    client.shutdown().await;
    assert_eq!(spent(&proxy), (1, 2));
    give(pay.key("b"), 2).await.unwrap();
    assert_eq!(spent(&proxy), (2, 1));
}

/// Checks that fifty duplicates get the result 7. `meanwhile` runs once they all wait.
async fn with_fifty_waiters(pay: &Idempotency, meanwhile: impl Future<Output = ()>) {
    let waiting = Arc::new(Semaphore::new(0));
    let waiters = join_all((0..50).map(|_| {
        let waiting = waiting.clone();
        replay(pay.key("a").on_wait(move |_| waiting.add_permits(1)))
    }));
    let meanwhile = async {
        eventually("fifty waiters", async || waiting.available_permits() >= 50).await;
        meanwhile.await;
    };
    assert!(tokio::join!(waiters, meanwhile).0.into_iter().all(|result| result.unwrap() == 7));
}

async fn fifty_waiters_poll_as_one(target: Target) {
    let running = begin(scope(&target).await.key("a")).await;
    let (proxy, client) = proxied(&target).await;
    let pay = client.idempotency("pay");
    let observer = async {
        // Polls slow down as a wait goes on.
        sleep(Duration::from_secs(3)).await;
        let began = Instant::now();
        spent(&proxy);
        eventually("five polls", async || proxy.counts().lookups >= 5).await;
        let (commits, lookups) = spent(&proxy);
        assert!(
            commits == 0 && lookups as f64 <= 2.0 * began.elapsed().as_secs_f64() + 2.0,
            "{lookups} lookups"
        );
        running.complete(7).await.unwrap();
    };
    with_fifty_waiters(&pay, observer).await;
}

async fn duplicates_of_a_run_in_the_same_client_do_not_poll(target: Target) {
    let (proxy, client) = proxied(&target).await;
    let pay = client.idempotency("pay").lease(crate::HOUR);
    let running = begin(pay.key("a")).await;
    let work = async {
        sleep(Duration::from_secs(2)).await;
        running.complete(7).await.unwrap();
    };
    with_fifty_waiters(&pay, work).await;
    let (commits, lookups) = spent(&proxy);
    // The duplicates' first lookups share a request, or a few if the sender sets off early.
    assert!(commits == 2 && lookups <= 6, "{commits} commits and {lookups} lookups");
}
