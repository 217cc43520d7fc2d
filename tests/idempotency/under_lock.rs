//! `transact_under`: the caller's writes, the result and a lock's release are one commit.

use std::assert_matches;

use datastore_lock::idempotency::{IfInterrupted, State};
use datastore_lock::testing::{Fault, FaultyStore, MemoryStore};
use datastore_lock::{Client, Error, Transaction};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::sync::Barrier;

use crate::support::{Action, Request, Target, on_all_stores, on_emulators};
use crate::{HOUR, account, balance, begin, credit, proxied, state};

on_all_stores!(
    sixty_credits_to_one_user_all_succeed_and_each_counts_once,
    a_failure_writes_nothing_and_its_retry_credits_once,
    duplicates_under_different_locks_credit_once,
    the_record_is_the_same_as_without_a_lock,
    a_duplicate_that_has_claimed_the_key_can_still_take_the_lock,
);
on_emulators!(the_writes_the_result_and_the_release_are_one_commit);

async fn pay(client: &Client, payment: usize) -> Result<i64, Error> {
    let operation = client.idempotency("pay").key(payment.to_string());
    Ok(operation.transact_under(&client.mutex("alice"), credit).await?.into_value())
}

async fn sixty_credits_to_one_user_all_succeed_and_each_counts_once(target: Target) {
    let clients = join_all((0..4).map(|_| target.client())).await;
    let deliveries = (0..120).map(|delivery| pay(&clients[delivery % 4], delivery / 2));
    let balances: Vec<_> = stream::iter(deliveries).buffered(12).map(Result::unwrap).collect().await;
    assert!(balances.chunks(2).all(|duplicates| duplicates[0] == duplicates[1]));
    assert_eq!(balance(&target).await, 600);
}

async fn a_failure_writes_nothing_and_its_retry_credits_once(target: Target) {
    let client = target.client().await;
    let (scope, lock) = (client.idempotency("pay"), client.mutex("alice"));
    let declined = scope.key::<i64>("1").transact_under(&lock, async |_| {
        lock.transact(credit).await?;
        Err(Error::Invalid("declined".to_owned()))
    });
    declined.await.unwrap_err();
    assert!(!scope.key("1").keep_if(|_| false).transact_under(&lock, credit).await.unwrap().is_kept());
    assert_eq!((balance(&target).await, state(&scope, "1").await), (0, None));
    assert_eq!([pay(&client, 1).await.unwrap(), pay(&client, 1).await.unwrap()], [10, 10]);
    assert!(!client.status("alice").await.unwrap().is_held());
}

async fn duplicates_under_different_locks_credit_once(target: Target) {
    let (client, both_inside) = (target.client().await, Barrier::new(2));
    let work = async |tx: &Transaction| (credit(tx).await, both_inside.wait().await).0;
    let deliver =
        async |name| client.idempotency("pay").key("1").transact_under(&client.mutex(name), &work).await;
    let [a, b] = <[_; 2]>::from(tokio::try_join!(deliver("a"), deliver("b")).unwrap());
    assert!(a.is_replay() != b.is_replay() && a.value() == b.value());
    assert_eq!(balance(&target).await, 10);
}

async fn the_record_is_the_same_as_without_a_lock(target: Target) {
    let client = target.client().await;
    let (scope, lock) = (client.idempotency("pay").retention(HOUR), client.mutex("alice"));
    scope.key("a").payload(&1).transact_under(&lock, credit).await.unwrap();
    assert!(scope.key("a").payload(&1).transact(credit).await.unwrap().is_replay());
    let status = scope.status("a").await.unwrap().unwrap();
    assert!(
        status.state == State::Completed && status.expires_at == status.completed_at.map(|time| time + HOUR)
    );

    let other = scope.key("a").payload(&2).transact_under(&lock, credit).await;
    assert_matches!(other, Err(Error::PayloadMismatch { .. }));
    begin(scope.key("b")).await.interrupt().await.unwrap();
    assert_matches!(scope.key("b").transact_under(&lock, credit).await, Err(Error::Interrupted { .. }));
    let _held = lock.lock().await.unwrap();
    assert_matches!(scope.key("c").no_wait().transact_under(&lock, credit).await, Err(Error::Busy(_)));
    let foreign = target.client().await.mutex("alice");
    assert_matches!(scope.key("c").transact_under(&foreign, credit).await, Err(Error::Invalid(_)));
}

async fn a_duplicate_that_has_claimed_the_key_can_still_take_the_lock(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    let (waits, mut is_waiting) = tokio::sync::mpsc::unbounded_channel();
    let duplicate = other.idempotency("pay").key("1").on_wait(move |_| waits.send(()).unwrap_or_default());
    let (lock, mut duplicate_task) = (other.mutex("alice"), None);
    let first = client.idempotency("pay").key("1").run(IfInterrupted::Refuse, async |_| {
        duplicate_task = Some(tokio::spawn(async move { duplicate.transact_under(&lock, credit).await }));
        is_waiting.recv().await;
        client.mutex("alice").transact(credit).await
    });
    first.await.unwrap();
    assert!(duplicate_task.unwrap().await.unwrap().unwrap().is_replay());
    assert_eq!(balance(&target).await, 10);
}

async fn the_writes_the_result_and_the_release_are_one_commit(target: Target) {
    let (proxy, client) = proxied(&target).await;
    pay(&client, 1).await.unwrap();
    let counts = proxy.take_counts();
    assert_eq!((counts.commits, counts.lookups), (2, 2));
    pay(&client, 1).await.unwrap();
    assert_eq!(proxy.take_counts().requests(), 1);

    let is_whole = |request: &Request| {
        let body = request.body.to_string();
        request.commits("delete") && body.contains("Account") && body.contains(crate::KIND)
    };
    let lost = proxy.once(is_whole, Action::LoseReply);
    assert_eq!(pay(&client, 2).await.unwrap(), 20);
    assert!(lost.has_fired() && balance(&target).await == 20);
}

#[tokio::test(start_paused = true)]
async fn a_crash_at_any_request_credits_once() {
    for request in 0..4 {
        for crash in [Fault::CrashBefore, Fault::CrashAfter] {
            let store = MemoryStore::new();
            let doomed = FaultyStore::new(store.clone());
            doomed.inject_after(request, crash);
            assert!(doomed.run(pay(&doomed.client(), 1)).await.is_none());
            assert_eq!(pay(&store.client(), 1).await.unwrap(), 10);
            let stored = store.client().get(&account()).await.unwrap().unwrap();
            assert_eq!(stored.get("balance").unwrap(), Some(10));
        }
    }
}
