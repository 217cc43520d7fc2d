//! Attempts that stop half-way, and what becomes of them.

use std::assert_matches;
use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use datastore_lock::idempotency::{IfInterrupted, Resolution, State};
use datastore_lock::{Client, Error, LossReason};
use tokio::sync::oneshot;

use crate::support::{Target, on_all_stores, on_emulators, with_short_span};
use crate::{KIND, SHORT_LEASE, begin, give, proxied, replay, scope, state, until_state};

on_all_stores!(
    a_cancelled_run_is_interrupted_and_the_caller_chooses_what_follows,
    a_panic_is_an_interruption,
    a_failed_second_attempt_does_not_hide_the_interrupted_first,
    interrupted_operations_are_listed_and_resolved,
    only_an_interrupted_operation_can_be_resolved,
    listing_gets_past_large_results,
);
on_emulators!(
    a_dead_attempt_is_interrupted_after_its_lease_and_not_after_the_retention,
    run_drops_its_work_when_the_lease_is_lost,
    a_slow_attempt_still_completes_if_nobody_has_acted_on_its_death,
    a_slow_attempt_cannot_overwrite_its_successor_or_a_resolution,
    an_attempt_whose_record_is_deleted_is_told,
);

async fn a_cancelled_run_is_interrupted_and_the_caller_chooses_what_follows(target: Target) {
    let client = target.client().await;
    let (started, has_started) = oneshot::channel();
    let run = client.idempotency("pay").key::<u32>("a").run(IfInterrupted::Refuse, async |attempt| {
        started.send((attempt.number(), attempt.downstream_key().to_owned())).unwrap();
        pending::<Result<_, Error>>().await
    });
    let (number, downstream) = tokio::select! {
        first = has_started => first.unwrap(),
        ended = run => panic!("{ended:?}"),
    };
    client.shutdown().await;

    let pay = scope(&target).await;
    assert_matches!(replay(pay.key("a").no_wait()).await, Err(Error::Interrupted { attempt: 1, .. }));
    let second = begin(pay.key("a")).await;
    assert_eq!(
        (number, second.number(), second.downstream_key(), downstream.len()),
        (1, 2, &*downstream, 32)
    );
    assert_ne!(begin(pay.key("b")).await.downstream_key(), downstream);
    second.complete(7).await.unwrap();
    assert_eq!(replay(pay.key("a")).await.unwrap(), 7);
}

async fn a_panic_is_an_interruption(target: Target) {
    let pay = scope(&target).await;
    assert!(tokio::spawn(replay(pay.key("a"))).await.unwrap_err().is_panic());
    assert_matches!(give(pay.key("a"), 1).await, Err(Error::Interrupted { attempt: 1, .. }));
}

async fn a_failed_second_attempt_does_not_hide_the_interrupted_first(target: Target) {
    let pay = scope(&target).await;
    begin(pay.key("a")).await.interrupt().await.unwrap();
    begin(pay.key("a")).await.fail().await.unwrap();
    assert_matches!(replay(pay.key("a")).await, Err(Error::Interrupted { attempt: 1, .. }));
    assert_eq!(begin(pay.key("a")).await.number(), 2);
}

async fn interrupted_operations_are_listed_and_resolved(target: Target) {
    let client = target.client().await;
    let (pay, payroll) = (client.idempotency("pay"), client.idempotency("payroll"));
    for operation in [pay.key("a"), pay.key("b").payload(&1), pay.key("c"), payroll.key("d")] {
        begin(operation).await.interrupt().await.unwrap();
    }
    give(pay.key("completed"), 1).await.unwrap();
    let _running = begin(pay.key("running")).await;
    let listed = pay.interrupted().await.unwrap().operations;
    assert_eq!(listed.iter().map(|status| &*status.key).collect::<Vec<_>>(), ["a", "b", "c"]);
    assert_eq!(client.interrupted_operations().await.unwrap().operations.len(), 4);

    pay.resolve("a", Resolution::not_done()).await.unwrap();
    pay.resolve("b", Resolution::done(&7).unwrap()).await.unwrap();
    pay.resolve("c", Resolution::done_without_result()).await.unwrap();
    assert_eq!(pay.interrupted().await.unwrap().operations, []);
    assert_eq!(begin(pay.key("a")).await.number(), 1);
    assert_eq!(replay(pay.key("b").payload(&1)).await.unwrap(), 7);
    assert_matches!(replay(pay.key("b").payload(&2)).await, Err(Error::PayloadMismatch { .. }));
    assert_matches!(replay(pay.key("c")).await, Err(Error::ResultNotStored { .. }));
}

async fn listing_gets_past_large_results(target: Target) {
    let pay = scope(&target).await;
    for key in 0..6 {
        let large = async |_: &_| Ok::<_, Error>("x".repeat(900_000));
        pay.key(key.to_string()).run(IfInterrupted::Refuse, large).await.unwrap();
    }
    begin(pay.key("last")).await.interrupt().await.unwrap();
    assert_eq!(pay.interrupted().await.unwrap().operations.len(), 1);
}

async fn only_an_interrupted_operation_can_be_resolved(target: Target) {
    let pay = scope(&target).await;
    let resolve = || pay.resolve("a", Resolution::not_done());
    assert_matches!(resolve().await, Err(Error::Invalid(_)));
    let running = begin(pay.key("a")).await;
    assert_matches!(resolve().await, Err(Error::InProgress { .. }));
    running.complete(7).await.unwrap();
    assert_matches!(resolve().await, Err(Error::Invalid(_)));
    assert_eq!(replay(pay.key("a")).await.unwrap(), 7);
}

async fn a_dead_attempt_is_interrupted_after_its_lease_and_not_after_the_retention(target: Target) {
    let (proxy, client) = proxied(&target).await;
    let _dead = begin(client.idempotency("pay").lease(SHORT_LEASE).key("a")).await;
    proxy.cut();
    let pay = scope(&target).await;
    let waited = replay(pay.key("a").wait_at_most(Duration::from_secs(60))).await;
    assert_matches!(waited, Err(Error::Interrupted { attempt: 1, .. }));
    assert_eq!(pay.interrupted().await.unwrap().operations.len(), 1);
    assert_eq!(begin(pay.key("a")).await.number(), 2);
}

async fn run_drops_its_work_when_the_lease_is_lost(target: Target) {
    let scenario = async |target: Target, lease| {
        let (proxy, client) = proxied(&target).await;
        let call = client.idempotency("pay").lease(lease).key::<u32>("a");
        let lost = call.run(IfInterrupted::Refuse, async |_| {
            proxy.cut();
            pending::<Result<_, Error>>().await
        });
        match lost.await {
            Err(Error::Lost { reason: LossReason::RenewalFailed(_), .. }) => proxy.heal(),
            Err(Error::Lost { reason: never_tried, .. }) => return Err(never_tried),
            other => panic!("{other:?}"),
        }
        until_state(&scope(&target).await, "a", Some(State::Interrupted)).await;
        Ok(())
    };
    with_short_span(target, SHORT_LEASE, scenario).await;
}

async fn a_slow_attempt_still_completes_if_nobody_has_acted_on_its_death(target: Target) {
    let (proxy, client) = proxied(&target).await;
    let slow = begin(client.idempotency("pay").lease(SHORT_LEASE).key("a")).await;
    proxy.cut();
    let pay = scope(&target).await;
    until_state(&pay, "a", Some(State::Interrupted)).await;
    assert_eq!((slow.is_held(), slow.remaining()), (false, Duration::ZERO));
    assert_matches!(replay(pay.key("a")).await, Err(Error::Interrupted { .. }));
    proxy.heal();
    slow.complete(7).await.unwrap();
    assert_eq!(replay(pay.key("a")).await.unwrap(), 7);
}

async fn a_slow_attempt_cannot_overwrite_its_successor_or_a_resolution(target: Target) {
    let (proxy, client) = proxied(&target).await;
    let slow = client.idempotency("pay").lease(SHORT_LEASE);
    let (a, b, c) = tokio::join!(begin(slow.key("a")), begin(slow.key("b")), begin(slow.key("c")));
    proxy.cut();
    let pay = scope(&target).await;
    give(pay.key("a"), 0).await.unwrap_err();
    begin(pay.key("a")).await.complete(2).await.unwrap();
    until_state(&pay, "b", Some(State::Interrupted)).await;
    pay.resolve("b", Resolution::done(&2).unwrap()).await.unwrap();
    let successor = begin(pay.key("c")).await;
    proxy.heal();
    assert_matches!(a.complete(1).await, Err(Error::Lost { .. }));
    assert_matches!(b.complete(1).await, Err(Error::Lost { .. }));
    assert_matches!(c.fail().await, Err(Error::Lost { .. }));
    successor.complete(2).await.unwrap();
    for key in ["a", "b", "c"] {
        assert_eq!(replay(pay.key(key)).await.unwrap(), 2);
    }
}

async fn an_attempt_whose_record_is_deleted_is_told(target: Target) {
    let scenario = async |target: Target, lease| {
        let pay = scope(&target).await.lease(lease);
        let running = begin(pay.key("a")).await;
        target.delete(KIND, "pay/a").await;
        match running.lost().await {
            LossReason::Revoked => assert_matches!(running.complete(1).await, Err(Error::Lost { .. })),
            ran_out => return Err(ran_out),
        }
        assert_eq!(state(&pay, "a").await, None);
        Ok(())
    };
    with_short_span(target, 3 * SHORT_LEASE, scenario).await;
}

#[tokio::test(start_paused = true)]
async fn cancelling_at_any_await_point_leaves_a_record_that_tells_how_far_the_work_got() {
    let mut seen = Vec::new();
    for polls in 0..60 {
        let client = Client::in_memory();
        let pay = client.idempotency("pay");
        let progress = std::cell::Cell::new(None);
        {
            let mut run = pin!(pay.key("a").run(IfInterrupted::Refuse, async |_| {
                progress.set(Some(State::Interrupted));
                tokio::task::yield_now().await;
                progress.set(Some(State::Completed));
                Ok::<_, Error>(1)
            }));
            for _ in 0..polls {
                if std::future::poll_fn(|context| run.as_mut().poll(context).is_ready().into()).await {
                    break;
                }
                tokio::task::yield_now().await;
            }
        }
        client.shutdown().await;
        assert_eq!(state(&pay, "a").await, progress.get(), "after {polls} polls");
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
        seen.push(progress.get());
    }
    seen.dedup();
    assert_eq!(seen, [None, Some(State::Interrupted), Some(State::Completed)]);
}
