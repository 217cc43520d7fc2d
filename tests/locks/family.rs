//! One suite that every primitive passes.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::{Client, Error, Guard, Lock, LossReason};

use crate::support::{Target, eventually_some, on_all_stores, with_short_span};
use crate::{
    LONG, RENEWED_LEASE, add_points, outlast, points, secs, until_free, until_waiting, user, wait_for,
    within_lease,
};

/// A way to hold the name "x", and a way to ask for it that the first excludes.
type Primitive = [fn(&Client) -> Lock; 2];

macro_rules! for_each_primitive {
    ($($primitive:ident: $locks:expr;)+) => {$(
        mod $primitive {
            use super::*;
            for_each_primitive!(@tests $locks;
                a_holder_excludes_others_until_it_releases,
                fences_rise_across_releases,
                renewal_outlasts_the_lease,
                a_dead_holder_is_taken_over_by_one_try,
                a_force_release_is_signalled_at_the_next_renewal,
                a_dropped_guard_is_released_by_shutdown,
                a_cancelled_waiter_leaves_the_queue,
                data_commits_with_the_release
            );
        }
    )+};
    (@tests $locks:expr; $($test:ident),+) => {
        $(async fn $test(target: Target) {
            super::$test(target, $locks).await;
        })+
        on_all_stores!($($test),+);
    };
}

for_each_primitive! {
    mutex: [|client| client.mutex("x"); 2];
    reader: [|client| client.rw_lock("x").read(), |client| client.rw_lock("x").write()];
    writer: [|client| client.rw_lock("x").write(), |client| client.rw_lock("x").read()];
    semaphore: [|client| client.semaphore("x", 1); 2];
    lock_all: [|client| client.lock_all(["x", "y"]), |client| client.lock_all(["w", "x"])];
    election: [|client| client.election("x").candidate("me"); 2];
}

async fn a_holder_excludes_others_until_it_releases(target: Target, [hold, rival]: Primitive) {
    let (client, other) = (target.client().await, target.client().await);
    let guard = hold(&client).owner("first").lock().await.unwrap();
    for asker in [&client, &other] {
        assert!(rival(asker).try_lock().await.unwrap().is_none());
        // On a stalled machine the store's first answer can come too late for so short a wait.
        let answered = async || {
            Some(rival(asker).lock_timeout(secs(0.2)).await)
                .filter(|it| !matches!(it, Err(Error::Unavailable(_))))
        };
        match eventually_some("an answer in time", answered).await {
            Err(Error::Busy(status)) => {
                assert_eq!((&*status.name, &*status.holders[0].owner), ("x", "first"))
            }
            other => panic!("expected busy, got {other:?}"),
        }
        asker.shutdown().await;
    }
    let waiter = wait_for(rival(&other));
    until_waiting(&client, "x", 1).await;
    assert!(guard.is_held() && !waiter.is_finished());
    guard.release().await.unwrap();
    waiter.await.unwrap().release().await.unwrap();
}

async fn fences_rise_across_releases(target: Target, locks: Primitive) {
    let mut last = None;
    for lock in locks.iter().cycle().take(6) {
        let guard = lock(&target.client().await).lock().await.unwrap();
        assert!(guard.fence_of("x") > last);
        last = guard.fence_of("x");
        guard.release().await.unwrap();
    }
}

async fn renewal_outlasts_the_lease(target: Target, [hold, rival]: Primitive) {
    let scenario = async |target: Target, lease| {
        let guard = hold(&target.client().await).ttl(lease).lock().await.unwrap();
        outlast(lease, &guard).await?;
        let taken = rival(&target.client().await).try_lock().await.unwrap();
        if !guard.is_held() {
            return Err(guard.lost().await);
        }
        assert!(taken.is_none());
        guard.release().await.unwrap();
        Ok(())
    };
    with_short_span(target, RENEWED_LEASE, scenario).await;
}

async fn a_dead_holder_is_taken_over_by_one_try(target: Target, [hold, rival]: Primitive) {
    let (client, other) = (target.client().await, target.client().await);
    let detach = async |guard: Guard| Ok((guard.fence_of("x"), guard.detach().await?));
    let (fence, handle) = within_lease(hold(&client), secs(2.0), detach).await;
    until_free(&other, "x").await;

    let successor = rival(&other).try_lock().await.unwrap().expect("the lease has run out");
    assert!(successor.fence_of("x") > fence);
    assert_matches!(client.renew(&handle, None).await, Err(Error::Lost { .. }));
    assert_matches!(client.release(&handle).await, Err(Error::Lost { .. }));
    successor.release().await.unwrap();
}

async fn a_force_release_is_signalled_at_the_next_renewal(target: Target, [hold, _]: Primitive) {
    let scenario = async |target: Target, lease| {
        let guard = hold(&target.client().await).ttl(lease).lock().await.unwrap();
        let forced = target.client().await.force_release("x").await.unwrap();
        match guard.lost().await {
            LossReason::Revoked => assert!(forced.is_some()),
            ran_out => return Err(ran_out),
        }
        assert!(!guard.is_held() && guard.valid_for() == Duration::ZERO);
        assert_matches!(guard.release().await, Err(Error::Lost { reason: LossReason::Revoked, .. }));
        Ok(())
    };
    with_short_span(target, RENEWED_LEASE, scenario).await;
}

async fn a_dropped_guard_is_released_by_shutdown(target: Target, [hold, _]: Primitive) {
    let client = target.client().await;
    drop(hold(&client).ttl(LONG).lock().await.unwrap());
    client.shutdown().await;
    assert!(!client.status("x").await.unwrap().is_held());
}

async fn a_cancelled_waiter_leaves_the_queue(target: Target, [hold, rival]: Primitive) {
    let (client, other) = (target.client().await, target.client().await);
    let guard = hold(&client).ttl(LONG).lock().await.unwrap();
    let waiter = wait_for(rival(&other));
    until_waiting(&client, "x", 1).await;
    waiter.abort();
    assert!(waiter.await.unwrap_err().is_cancelled());
    other.shutdown().await;
    assert_eq!(client.status("x").await.unwrap().waiters, []);
    guard.release().await.unwrap();
}

async fn data_commits_with_the_release(target: Target, [hold, _]: Primitive) {
    let client = target.client().await;
    hold(&client).transact(async |tx| add_points(tx, &user(), 10).await).await.unwrap();
    assert_eq!(points(&client, &user()).await, 10);
    assert!(!client.status("x").await.unwrap().is_held());
}
