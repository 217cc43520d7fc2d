//! Leases, `run`, and what a mutex costs.

use std::assert_matches;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use datastore_lock::{Client, Error, Guard, Lock, LossReason};
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::support::{Target, on_all_stores, on_emulators, with_short_span};
use crate::{
    LONG, RENEWED_LEASE, add_points, outlast, secs, until, until_free, user, wait_for, within_lease,
};

on_emulators!(acquire_is_one_insert_and_release_one_delete);
async fn acquire_is_one_insert_and_release_one_delete(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).client().await;
    let guard = client.mutex("reports/daily").ttl(LONG).owner("me").lock().await.unwrap();
    let counts = proxy.take_counts();
    assert_eq!((counts.requests(), counts.writes), (1, 1));
    let stored = target.read("locks", "reports/daily").await.unwrap().to_string();
    assert!(stored.contains(r#""stringValue":"me""#), "{stored}");

    guard.release().await.unwrap();
    client.shutdown().await;
    let counts = proxy.take_counts();
    assert_eq!((counts.requests(), counts.deletes), (1, 1));
    assert_eq!(target.read("locks", "reports/daily").await, None);
}

on_all_stores!(
    tasks_and_clients_never_overlap_and_fences_rise,
    exactly_one_of_many_takes_an_expired_lock,
    a_fixed_lease_ends_unless_it_is_extended,
    a_late_release_reports_the_loss_and_spares_the_successor,
    run_releases_after_an_error_and_after_a_panic,
    run_stops_the_work_when_the_lock_is_lost,
    shutdown_leaves_a_working_holder_its_lock,
    a_minimum_hold_outlasts_the_release_without_delaying_it,
);

async fn tasks_and_clients_never_overlap_and_fences_rise(target: Target) {
    let shared = Arc::new((AtomicBool::new(false), AtomicU64::new(0)));
    let mut tasks = Vec::new();
    for _ in 0..3 {
        let client = target.client().await;
        for _ in 0..4 {
            let (mutex, shared) = (client.mutex("x"), shared.clone());
            tasks.push(tokio::spawn(async move {
                for _ in 0..10 {
                    let work = async |guard: &Guard| {
                        assert!(!shared.0.swap(true, SeqCst), "two holders");
                        assert!(shared.1.swap(guard.fence().get(), SeqCst) < guard.fence().get());
                        sleep(secs(0.001)).await;
                        shared.0.store(false, SeqCst);
                        Ok::<_, Error>(())
                    };
                    mutex.run(work).await.unwrap();
                }
            }));
        }
    }
    join_all(tasks).await.into_iter().for_each(|task| task.unwrap());
}

async fn exactly_one_of_many_takes_an_expired_lock(target: Target) {
    let client = target.client().await;
    within_lease(client.mutex("x"), secs(2.0), Guard::detach).await;
    until_free(&client, "x").await;
    let tries = (0..12).map(async |_| target.client().await.mutex("x").ttl(LONG).try_lock().await.unwrap());
    assert_eq!(join_all(tries).await.iter().flatten().count(), 1);
}

async fn a_fixed_lease_ends_unless_it_is_extended(target: Target) {
    let client = target.client().await;
    let extend_and_shorten = async |guard: Guard| {
        guard.extend(LONG).await?;
        outlast(secs(3.0), &guard).await.unwrap();
        assert!(client.status("x").await.unwrap().is_held());
        guard.extend(secs(2.0)).await.map(|()| guard)
    };
    let guard = within_lease(client.mutex("x"), secs(3.0), extend_and_shorten).await;
    assert!(guard.valid_for() <= secs(2.0));
    let successor = wait_for(target.client().await.mutex("x")).await.unwrap();
    assert!(!guard.is_held(), "the holder must know before anyone else has the lock");
    assert_eq!(guard.lost().await, LossReason::Expired);
    assert_matches!(guard.extend(LONG).await, Err(Error::Lost { .. }));
    successor.release().await.unwrap();
}

async fn a_late_release_reports_the_loss_and_spares_the_successor(target: Target) {
    let other = target.client().await;
    for successor_stays in [true, false] {
        let old = target.client().await.mutex("x").ttl(LONG).lock().await.unwrap();
        other.force_release("x").await.unwrap();
        let mut successor = Some(other.mutex("x").ttl(LONG).lock().await.unwrap());
        if let Some(guard) = successor.take_if(|_| !successor_stays) {
            guard.release().await.unwrap();
        }
        assert_matches!(old.release().await, Err(Error::Lost { reason: LossReason::Revoked, .. }));
        if let Some(guard) = successor {
            guard.release().await.unwrap();
        }
    }
}

#[derive(Debug)]
enum AppError {
    Declined,
    Lock(Error),
}

impl From<Error> for AppError {
    fn from(error: Error) -> Self {
        Self::Lock(error)
    }
}

async fn run_releases_after_an_error_and_after_a_panic(target: Target) {
    let client = target.client().await;
    let mutex = client.mutex("x").ttl(LONG);
    assert_matches!(mutex.run(async |_| Err::<(), _>(AppError::Declined)).await, Err(AppError::Declined));
    assert!(!client.status("x").await.unwrap().is_held());

    let task = tokio::spawn(async move { mutex.run::<(), Error, _>(async |_| panic!("on purpose")).await });
    assert!(task.await.unwrap_err().is_panic());
    assert!(!client.status("x").await.unwrap().is_held());
}

async fn run_stops_the_work_when_the_lock_is_lost(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    let work = async |_: &Guard| {
        other.force_release("x").await?;
        std::future::pending::<Result<(), AppError>>().await
    };
    let result = client.mutex("x").ttl(secs(3.0)).run(work).await;
    assert_matches!(result, Err(AppError::Lock(Error::Lost { .. })));
}

async fn shutdown_leaves_a_working_holder_its_lock(target: Target) {
    let scenario = async |target: Target, lease| {
        let client = target.client().await;
        let guard = client.mutex("x").ttl(lease).lock().await.unwrap();
        client.shutdown().await;
        outlast(lease, &guard).await?;
        guard.release().await.unwrap();
        Ok::<_, LossReason>(())
    };
    with_short_span(target, RENEWED_LEASE, scenario).await;
}

async fn a_minimum_hold_outlasts_the_release_without_delaying_it(target: Target) {
    let (client, late_host) = (target.client().await, target.client().await);
    client.mutex("cron").hold_at_least(LONG).run(async |_| Ok::<_, Error>(())).await.unwrap();
    client.shutdown().await;
    for asker in [&client, &late_host] {
        assert!(asker.mutex("cron").try_lock().await.unwrap().is_none());
    }
    until(&client, "cron", "a released holder", |status| status.holders[0].released).await;

    let guard = client.mutex("brief").ttl(LONG).hold_at_least(secs(1.0)).lock().await.unwrap();
    let granted = client.status("brief").await.unwrap().holders[0].acquired_at.unwrap();
    guard.release().await.unwrap();
    let _next = late_host.mutex("brief").lock_timeout(secs(60.0)).await.unwrap();
    assert!(client.status("brief").await.unwrap().holders[0].acquired_at.unwrap() >= granted + secs(1.0));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_was_granted_but_slept_through_its_lease_gets_a_new_one() {
    let client = Client::in_memory();
    let mutex = client.mutex("x").fixed_lease(secs(1.0));
    let mut waiting = Box::pin(mutex.lock());
    assert!(futures_util::FutureExt::now_or_never(&mut waiting).is_none());
    sleep(secs(5.0)).await;
    assert!(waiting.await.unwrap().valid_for() > secs(0.5));
}

#[test]
fn a_guard_can_be_dropped_and_a_client_reused_after_its_runtime_is_gone() {
    let runtime =
        || tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let client = Client::in_memory();
    let guard = runtime().block_on(client.mutex("x").ttl(secs(0.2)).lock()).unwrap();
    drop(guard);
    runtime().block_on(async {
        client.shutdown().await;
        client.mutex("x").lock().await.unwrap().release().await.unwrap();
    });
}

#[tokio::test]
async fn closures_borrow_and_compile_in_spawned_tasks_and_handlers() {
    fn shareable<T: Send + Sync + 'static>() {}
    let _ = (shareable::<Client>, shareable::<Lock>, shareable::<Guard>, shareable::<Error>);

    async fn handler(axum::extract::State(client): axum::extract::State<Client>, body: String) -> String {
        let (key, mut seen) = (user(), Vec::new());
        let mutex = client.mutex(&body);
        let ran = mutex.run(async |guard| {
            seen.push(guard.fence());
            mutex.transact(async |tx| add_points(tx, &key, body.len() as i64).await).await?;
            guard.checkpoint(async |tx| add_points(tx, &key, 1).await).await
        });
        format!("{:?} {}", ran.await, seen.len())
    }
    let _: axum::Router<Client> = axum::Router::new().route("/", axum::routing::post(handler));
    let reply = tokio::spawn(handler(axum::extract::State(Client::in_memory()), "name".to_owned()));
    assert_eq!(reply.await.unwrap(), "Ok(()) 1");
}
