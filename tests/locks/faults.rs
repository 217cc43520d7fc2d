//! Lost, late and failing requests.

use std::assert_matches;

use datastore_lock::testing::{self, Failure, Fault, FaultyStore, MemoryStore};
use datastore_lock::{Client, Error, LossReason};
use tokio::time::Instant;

use crate::support::{Action, Proxy, Request, Signal, Target, eventually, on_emulators, with_short_span};
use crate::{LONG, RENEWED_LEASE, outlast, secs, until_free, until_waiting, wait_for};

on_emulators!(
    lost_replies_to_acquire_and_release_are_resolved_by_reading,
    a_cancelled_acquire_that_landed_is_released,
    a_late_insert_is_never_taken_for_a_live_grant,
    renewal_goes_on_after_a_timeout_and_after_a_lost_reply,
    a_holder_that_is_cut_off_is_told_before_the_takeover,
    a_grant_whose_reply_outlasted_its_lease_is_not_handed_out,
    retryable_statuses_are_retried_and_others_are_not,
    an_outage_is_not_reported_as_busy,
    a_release_that_failed_is_finished_in_the_background,
);

async fn behind_proxy(target: &Target) -> (Proxy, Client) {
    let proxy = target.proxy();
    let client = target.through(&proxy).client().await;
    (proxy, client)
}

async fn lost_replies_to_acquire_and_release_are_resolved_by_reading(target: Target) {
    let (proxy, client) = behind_proxy(&target).await;
    for fault in [Action::LoseReply, Action::DropRequest] {
        let first = proxy.once(Request::is_commit, fault.clone());
        let guard = client.mutex("x").ttl(LONG).try_lock().await.unwrap().unwrap();
        assert_eq!(client.status("x").await.unwrap().holders[0].fence, guard.fence());
        let second = proxy.once(Request::is_commit, fault);
        guard.release().await.unwrap();
        assert!(first.has_fired() && second.has_fired() && target.read("locks", "x").await.is_none());
    }
}

async fn a_cancelled_acquire_that_landed_is_released(target: Target) {
    let (proxy, client) = behind_proxy(&target).await;
    for lock in [client.mutex("x"), client.lock_all(["x", "y"])] {
        let resume = Signal::new();
        let insert = proxy.once(Request::is_commit, Action::HoldUntil(resume.clone()));
        let acquire = wait_for(lock.ttl(LONG).hold_at_least(LONG));
        insert.fired().await;
        acquire.abort();
        acquire.await.unwrap_err();
        resume.deliver().await;
        client.shutdown().await;
        assert_eq!((target.read("locks", "x").await, target.read("locks", "y").await), (None, None));
    }
}

async fn a_late_insert_is_never_taken_for_a_live_grant(target: Target) {
    let (proxy, client) = behind_proxy(&target).await;
    let late = Signal::new();
    proxy.once(Request::is_commit, Action::DeliverOn(late.clone()));
    let guard = client.mutex("x").ttl(LONG).lock().await.unwrap();
    target.client().await.force_release("x").await.unwrap();
    late.deliver().await;
    assert_matches!(guard.extend(LONG).await, Err(Error::Lost { reason: LossReason::Revoked, .. }));
    until_free(&client, "x").await;
}

async fn renewal_goes_on_after_a_timeout_and_after_a_lost_reply(target: Target) {
    let scenario = async |target: Target, lease| {
        let (proxy, client) = behind_proxy(&target).await;
        let guard = client.mutex("x").ttl(lease).lock().await.unwrap();
        for fault in [Action::Hang, Action::LoseReply, Action::HangReply] {
            let renewed = async {
                proxy.once(Request::is_commit, fault).fired().await;
                let (left, since) = (guard.valid_for(), Instant::now());
                eventually("a renewal", async || since.elapsed() + guard.valid_for() > left + secs(1.0))
                    .await;
            };
            tokio::select! {
                biased;
                reason = guard.lost() => return Err(reason),
                () = renewed => {}
            }
        }
        guard.release().await.unwrap();
        Ok(())
    };
    with_short_span(target, RENEWED_LEASE, scenario).await;
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_is_shorter_than_a_requests_timeout_survives_a_renewal_without_an_answer() {
    for fault in [Fault::LoseRequest, Fault::LoseReply, Fault::FailAfterLanding(Failure::Unanswered)] {
        let store = FaultyStore::new(MemoryStore::new());
        let guard = store.client().mutex("x").ttl(secs(3.0)).lock().await.unwrap();
        let mut fault = Some(fault);
        store.inject_with(move |request| fault.take_if(|_| matches!(request, testing::Request::Commit(_))));
        outlast(secs(3.0), &guard).await.unwrap();
        guard.release().await.unwrap();
    }
}

async fn a_holder_that_is_cut_off_is_told_before_the_takeover(target: Target) {
    let scenario = async |target: Target, lease| {
        for fault in [Action::Hang, Action::error(503, "UNAVAILABLE")] {
            let (proxy, client) = behind_proxy(&target).await;
            let guard = client.mutex("x").ttl(lease).lock().await.unwrap();
            proxy.set_rule(move |_| fault.clone());
            let successor = wait_for(target.client().await.mutex("x")).await.unwrap();
            assert!(!guard.is_held());
            match guard.lost().await {
                LossReason::RenewalFailed(_) => successor.release().await.unwrap(),
                never_tried => return Err(never_tried),
            }
        }
        Ok(())
    };
    with_short_span(target, secs(3.0), scenario).await;
}

async fn a_grant_whose_reply_outlasted_its_lease_is_not_handed_out(target: Target) {
    // Its requests are held for as long as the rival takes.
    let (proxy, resume) = (target.proxy(), Signal::new());
    let client = target.through(&proxy).builder().retry_for(LONG).build().await.unwrap();
    proxy.once(Request::is_commit, Action::LoseReply);
    proxy.set_rule({
        let resume = resume.clone();
        move |_| Action::HoldUntil(resume.clone())
    });
    let waiter = wait_for(client.mutex("x").ttl(secs(1.0)));
    eventually("the insert", async || target.read("locks", "x").await.is_some()).await;
    let rival = target.client().await;
    let guard = rival.mutex("x").ttl(LONG).lock().await.unwrap();
    resume.send();
    until_waiting(&rival, "x", 1).await;
    assert!(!waiter.is_finished());
    guard.release().await.unwrap();
    drop(waiter.await.unwrap());
}

async fn retryable_statuses_are_retried_and_others_are_not(target: Target) {
    let (proxy, client) = behind_proxy(&target).await;
    let mutex = client.mutex("x").ttl(LONG);
    for (code, status) in [
        (409, "ABORTED"),
        (503, "UNAVAILABLE"),
        (504, "DEADLINE_EXCEEDED"),
        (500, "INTERNAL"),
        (429, "RESOURCE_EXHAUSTED"),
    ] {
        let fault = proxy.once(Request::is_commit, Action::error(code, status));
        mutex.try_lock().await.unwrap().unwrap().release().await.unwrap();
        assert!(fault.has_fired());
    }
    proxy.once(Request::is_commit, Action::error(400, "INVALID_ARGUMENT"));
    assert_matches!(mutex.try_lock().await, Err(Error::Unavailable(_)));
    proxy.once(Request::is_commit, Action::error(403, "PERMISSION_DENIED"));
    assert_matches!(mutex.try_lock().await, Err(Error::Credentials(_)));
}

async fn an_outage_is_not_reported_as_busy(target: Target) {
    let (proxy, client) = behind_proxy(&target).await;
    let holder = target.client().await;
    let _guard = holder.mutex("x").ttl(LONG).lock().await.unwrap();
    let mutex = client.mutex("x");
    let cut = async {
        until_waiting(&holder, "x", 1).await;
        proxy.cut();
    };
    let (timed, ()) = tokio::join!(mutex.lock_timeout(secs(10.0)), cut);
    for result in [timed, mutex.lock_timeout(secs(0.1)).await, mutex.lock().await] {
        assert_matches!(result, Err(Error::Unavailable(_)));
    }
}

async fn a_release_that_failed_is_finished_in_the_background(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).builder().retry_for(secs(0.1)).build().await.unwrap();
    let guard = client.mutex("x").ttl(LONG).lock().await.unwrap();
    proxy.cut();
    assert_matches!(guard.release().await, Err(Error::OutcomeUnknown(_)));
    client.shutdown().await;
    proxy.heal();
    until_free(&client, "x").await;
}
