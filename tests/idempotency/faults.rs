//! Lost replies, late requests and outages.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::idempotency::{IfInterrupted, Resolution, State};
use datastore_lock::{Client, Error};
use futures_util::future::join_all;

use crate::support::{Action, Proxy, Request, Signal, Target, eventually, on_emulators};
use crate::{KIND, SHORT_LEASE, begin, give, proxied, replay, scope, state, until_state};

on_emulators!(
    a_lost_reply_to_any_write_changes_nothing,
    a_claim_that_lands_after_its_attempt_has_failed_is_refused,
    a_claim_that_was_never_acknowledged_is_withdrawn,
    a_claim_that_is_over_when_its_reply_arrives_is_not_run_on,
    a_completion_sits_out_an_outage_while_the_lease_lasts,
    a_completion_that_cannot_be_written_says_so_and_lands_later,
    duplicates_share_one_failure_when_the_store_is_down,
);

/// A client that gives up soon after its requests fail.
pub async fn impatient(target: &Target) -> (Proxy, Client) {
    let proxy = target.proxy();
    let client = target.through(&proxy).builder().retry_for(Duration::from_millis(100)).build().await;
    (proxy, client.unwrap())
}

async fn a_lost_reply_to_any_write_changes_nothing(target: Target) {
    let (proxy, client) = proxied(&target).await;
    proxy.set_rule(|request| if request.is_commit() { Action::LoseReply } else { Action::Pass });
    let pay = client.idempotency("pay");
    begin(pay.key("a")).await.fail().await.unwrap();
    begin(pay.key("a")).await.interrupt().await.unwrap();
    pay.resolve("a", Resolution::not_done()).await.unwrap();
    assert!(!give(pay.key("a"), 7).await.unwrap().is_replay());
    assert_eq!(replay(pay.key("a")).await.unwrap(), 7);
    assert_eq!(proxy.counts().commits, 7);
}

async fn a_claim_that_lands_after_its_attempt_has_failed_is_refused(target: Target) {
    let (proxy, client) = proxied(&target).await;
    let late = Signal::new();
    proxy.once(Request::is_commit, Action::DeliverOn(late.clone()));
    let pay = client.idempotency("pay");
    begin(pay.key("a")).await.fail().await.unwrap();
    late.deliver().await;
    assert_eq!(state(&pay, "a").await, None);
}

async fn a_claim_that_was_never_acknowledged_is_withdrawn(target: Target) {
    let (proxy, client) = impatient(&target).await;
    proxy.once(Request::is_commit, Action::LoseReply);
    proxy.set_rule(|_| Action::DropRequest);
    let failed = replay(client.idempotency("pay").lease(SHORT_LEASE).key("a")).await;
    assert_matches!(failed, Err(Error::Unavailable(_)));
    assert!(target.read(KIND, "pay/a").await.is_some());
    proxy.heal();
    until_state(&scope(&target).await, "a", None).await;
}

async fn a_claim_that_is_over_when_its_reply_arrives_is_not_run_on(target: Target) {
    let (proxy, client) = proxied(&target).await;
    let (pay, other) = (client.idempotency("pay").lease(SHORT_LEASE), scope(&target).await);
    let rereading = Signal::new();
    let held = rereading.clone();
    proxy.once(Request::is_commit, Action::LoseReply);
    proxy.set_rule(move |_| Action::HoldUntil(held.clone()));
    let successor = async {
        until_state(&other, "a", Some(State::Interrupted)).await;
        begin(other.key("a")).await.complete(2).await.unwrap();
        rereading.send();
    };
    // If the successor is slow, the call gives up. Either way it must not run.
    let (first, ()) = tokio::join!(replay(pay.key("a")), successor);
    assert_matches!(first, Ok(2) | Err(Error::Unavailable(_)));
}

async fn a_completion_sits_out_an_outage_while_the_lease_lasts(target: Target) {
    let (proxy, client) = impatient(&target).await;
    let running = begin(client.idempotency("pay").key("a")).await;
    proxy.cut();
    let outage = async {
        proxy.next_request().await;
        tokio::time::sleep(Duration::from_secs(2)).await;
        proxy.heal();
    };
    tokio::join!(running.complete(7), outage).0.unwrap();
    assert_eq!(replay(scope(&target).await.key("a")).await.unwrap(), 7);
}

async fn a_completion_that_cannot_be_written_says_so_and_lands_later(target: Target) {
    let (proxy, client) = impatient(&target).await;
    let call = client.idempotency("pay").lease(SHORT_LEASE).key("a").run(IfInterrupted::Refuse, async |_| {
        proxy.set_rule(|_| Action::error(429, "RESOURCE_EXHAUSTED"));
        Ok::<u32, Error>(7)
    });
    let error = call.await.unwrap_err();
    assert_matches!(&error, Error::OutcomeUnknown(message) if message.contains("ran, but"));
    let pay = scope(&target).await;
    assert_matches!(replay(pay.key("a")).await, Err(Error::Interrupted { .. }));
    proxy.heal();
    eventually("the late completion", async || matches!(replay(pay.key("a")).await, Ok(7))).await;
}

async fn duplicates_share_one_failure_when_the_store_is_down(target: Target) {
    let (proxy, client) = impatient(&target).await;
    let pay = client.idempotency("pay");
    proxy.set_rule(
        |request| if request.is_commit() { Action::error(403, "PERMISSION_DENIED") } else { Action::Pass },
    );
    let results = join_all((0..50).map(|_| replay(pay.key("a")))).await;
    assert!(results.iter().all(|result| matches!(result, Err(Error::Credentials(_)))), "{results:?}");
    assert!(proxy.counts().commits <= 2, "{:?}", proxy.counts());
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_the_withdrawal_of_its_claim_has_shut_out_is_a_plain_failure() {
    use datastore_lock::testing::{self, Failure, Fault, FaultyStore, MemoryStore};
    use datastore_lock::{Entity, Key};

    let (store, key) = (FaultyStore::with_seed(MemoryStore::new(), 1), Key::new("things", "one"));
    let (client, data) = (store.client(), key.clone());
    store.inject_with(move |request| match request {
        testing::Request::Commit(writes) if writes.iter().all(|write| write.key != data) => None,
        _ => Some(Fault::Fail(Failure::Unanswered)),
    });
    let call = client.idempotency("pay").key("a").transact(async |tx| {
        tx.put(Entity::new(key));
        Ok::<_, Error>(())
    });
    let error = call.await.unwrap_err();
    assert_matches!(error, Error::Unavailable(_));
}
