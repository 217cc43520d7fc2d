//! `transact`: the caller's writes and the result are one commit.

use std::assert_matches;
use std::future::pending;

use datastore_lock::{Entity, Error};
use futures_util::future::join_all;

use crate::support::{Action, Request, Signal, Target, on_all_stores, on_emulators};
use crate::{SHORT_LEASE, account, balance, begin, credit, proxied, scope, state};

on_all_stores!(
    twenty_deliveries_credit_once,
    a_failure_or_a_rejected_result_writes_nothing,
    a_conflict_writes_nothing_and_frees_the_key,
    a_cancelled_transaction_is_simply_run_again,
    a_transaction_with_an_oversized_result_commits_once,
    a_transaction_does_not_run_over_an_interrupted_outside_effect,
);
on_emulators!(
    a_commit_whose_reply_is_lost_credits_once,
    a_commit_that_lands_after_its_retry_credits_once,
    a_dead_transaction_is_run_again_and_its_late_commit_is_refused,
);

fn carries_data(request: &Request) -> bool {
    request.is_commit() && request.body.to_string().contains("Account")
}

async fn twenty_deliveries_credit_once(target: Target) {
    let scopes = join_all((0..4).map(|_| scope(&target))).await;
    let outcomes = join_all((0..20).map(|number| scopes[number % 4].key("a").transact(credit))).await;
    assert!(outcomes.into_iter().all(|outcome| outcome.unwrap().into_value() == 10));
    assert_eq!(balance(&target).await, 10);
}

async fn a_failure_or_a_rejected_result_writes_nothing(target: Target) {
    let pay = scope(&target).await;
    let failed = pay.key::<i64>("a").transact(async |tx| {
        credit(tx).await?;
        Err(Error::Invalid("declined".to_owned()))
    });
    failed.await.unwrap_err();
    let invalid = pay.key("a").no_wait().transact(async |tx| {
        tx.put(Entity::embedded());
        credit(tx).await
    });
    assert_matches!(invalid.await, Err(Error::Invalid(_)));
    assert!(!pay.key("a").no_wait().keep_if(|_| false).transact(credit).await.unwrap().is_kept());
    assert_eq!((balance(&target).await, state(&pay, "a").await), (0, None));
}

async fn a_conflict_writes_nothing_and_frees_the_key(target: Target) {
    let (pay, other) = (scope(&target).await, scope(&target).await);
    let overtaken = pay.key("a").transact(async |tx| {
        let balance = credit(tx).await?;
        other.key("b").transact(credit).await.map(|_| balance)
    });
    assert_matches!(overtaken.await, Err(Error::Conflict(key)) if key == account());
    assert_eq!(pay.key("a").no_wait().transact(credit).await.unwrap().into_value(), 20);
}

async fn a_cancelled_transaction_is_simply_run_again(target: Target) {
    let pay = scope(&target).await;
    let (credited, has_credited) = tokio::sync::oneshot::channel();
    let first = pay.key::<i64>("a").transact(async |tx| {
        credited.send(credit(tx).await?).unwrap();
        pending::<Result<_, Error>>().await
    });
    tokio::select! {
        _ = has_credited => {}
        ended = first => panic!("{ended:?}"),
    }
    assert!(!pay.key("a").transact(credit).await.unwrap().is_replay());
    assert_eq!(balance(&target).await, 10);
}

async fn a_transaction_with_an_oversized_result_commits_once(target: Target) {
    let pay = scope(&target).await;
    let call = || pay.key("a").transact(async |tx| credit(tx).await.map(|_| "x".repeat(2_000_000)));
    assert!(call().await.unwrap().not_stored().is_some());
    assert_matches!(call().await, Err(Error::ResultNotStored { .. }));
    assert_eq!(balance(&target).await, 10);
}

async fn a_transaction_does_not_run_over_an_interrupted_outside_effect(target: Target) {
    let pay = scope(&target).await;
    begin(pay.key("a")).await.interrupt().await.unwrap();
    assert_matches!(pay.key("a").transact(credit).await, Err(Error::Interrupted { .. }));
}

async fn a_commit_whose_reply_is_lost_credits_once(target: Target) {
    let (proxy, client) = proxied(&target).await;
    let fault = proxy.once(carries_data, Action::LoseReply);
    let outcome = client.idempotency("pay").key("a").transact(credit).await.unwrap();
    assert!(fault.has_fired() && !outcome.is_replay());
    assert_eq!(balance(&target).await, 10);
}

async fn a_commit_that_lands_after_its_retry_credits_once(target: Target) {
    let (proxy, client) = proxied(&target).await;
    let late = Signal::new();
    proxy.once(carries_data, Action::DeliverOn(late.clone()));
    let pay = client.idempotency("pay");
    pay.key("a").transact(credit).await.unwrap();
    pay.key("b").transact(credit).await.unwrap();
    late.deliver().await;
    assert_eq!(balance(&target).await, 20);
}

async fn a_dead_transaction_is_run_again_and_its_late_commit_is_refused(target: Target) {
    let (proxy, client) = proxied(&target).await;
    let late = Signal::new();
    let held = proxy.once(carries_data, Action::DeliverOn(late.clone()));
    let pay = client.idempotency("pay").lease(SHORT_LEASE);
    let blind_write = async |tx: &datastore_lock::Transaction| {
        let mut entity = Entity::new(account());
        entity.set("balance", 999);
        tx.put(entity);
        proxy.set_rule(|_| Action::DropRequest);
        Ok::<_, Error>(999)
    };
    let successor = async {
        held.fired().await;
        let pay = scope(&target).await;
        assert!(!pay.key("a").transact(credit).await.unwrap().is_replay());
        late.deliver().await;
        proxy.heal();
    };
    let (first, ()) = tokio::join!(pay.key::<i64>("a").transact(blind_write), successor);
    assert_matches!(first, Err(Error::Lost { .. }));
    assert_eq!(balance(&target).await, 10);
}
