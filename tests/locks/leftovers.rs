//! Tickets and shares, as `status`, `list`, `gc` and `force_release` meet them.

use std::assert_matches;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use datastore_lock::testing::{
    self, Clock, Committed, Failure, MemoryStore, Page, Range, Reading, Store, StoreError, Write,
};
use datastore_lock::{Client, Error, Key, LossReason, Mode, Status, Timestamp};
use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::support::{Action, Method, Target, eventually, on_all_stores, on_emulators};
use crate::{LONG, add_points, points, secs, until_free, until_waiting, user, wait_for};

on_all_stores!(
    status_and_list_show_waiters_from_their_tickets_in_order,
    status_and_list_show_the_expiry_that_a_share_was_renewed_to,
    gc_removes_a_crashed_readers_share_and_then_its_record,
    gc_keeps_a_renewed_share_and_its_record_past_the_first_lease,
    a_force_release_of_readers_removes_their_shares,
);
on_emulators!(gc_removes_a_silent_ticket_and_a_vacant_record_by_the_stores_time);

/// Runs `gc`. Gives how many it scanned and removed: of records, and of tickets and shares.
async fn collect(client: &Client) -> [(u64, u64); 2] {
    let tallies = client.gc().run(|_| {}).await.unwrap();
    ["locks", "dslock_tickets"].map(|kind| {
        let tally = tallies.iter().find(|tally| tally.kind == kind).unwrap();
        (tally.scanned, tally.removed)
    })
}

/// The lock `x` as `status` shows it, and as `list` does.
async fn both_views(client: &Client) -> [Status; 2] {
    let mut listed: Vec<_> = client.list("").try_collect().await.unwrap();
    assert_eq!(listed.len(), 1, "{listed:?}");
    [client.status("x").await.unwrap(), listed.remove(0)]
}

async fn status_and_list_show_waiters_from_their_tickets_in_order(target: Target) {
    let client = target.client().await;
    let guard = client.mutex("x").ttl(LONG).lock().await.unwrap();
    let writer = wait_for(target.client().await.mutex("x").owner("writer"));
    until_waiting(&client, "x", 1).await;
    let reader = wait_for(target.client().await.rw_lock("x").read().owner("reader"));
    until_waiting(&client, "x", 2).await;

    assert_eq!(collect(&client).await, [(1, 0), (2, 0)]);
    for status in both_views(&client).await {
        let waiters: Vec<_> = status.waiters.iter().map(|waiter| (&*waiter.owner, waiter.mode)).collect();
        assert_eq!(waiters, [("writer", Mode::Exclusive), ("reader", Mode::Shared)]);
    }
    guard.release().await.unwrap();
    writer.await.unwrap().release().await.unwrap();
    reader.await.unwrap().release().await.unwrap();
}

async fn status_and_list_show_the_expiry_that_a_share_was_renewed_to(target: Target) {
    let client = target.client().await;
    let reader = client.rw_lock("x").read().fixed_lease(LONG);
    let (first, second) = (reader.lock().await.unwrap(), reader.lock().await.unwrap());
    let (first, second) = (first.detach().await.unwrap(), second.detach().await.unwrap());
    let renewed = client.renew(&second, Some(LONG * 3)).await.unwrap();
    assert!(renewed.expires_at() >= second.expires_at() + LONG * 2);
    for status in both_views(&target.client().await).await {
        let ends: Vec<_> = status.holders.iter().map(|holder| holder.expires_at.unwrap()).collect();
        assert_eq!(ends, [first.expires_at(), renewed.expires_at()]);
    }
}

async fn gc_removes_a_crashed_readers_share_and_then_its_record(target: Target) {
    let client = target.client().await;
    let guard = client.rw_lock("x").read().fixed_lease(secs(3.0)).lock().await.unwrap();
    let _handle = guard.detach().await.unwrap();
    until_free(&client, "x").await;
    assert_eq!(collect(&client).await, [(1, 1), (1, 1)]);
    assert_eq!(collect(&client).await, [(0, 0), (0, 0)]);
}

async fn gc_keeps_a_renewed_share_and_its_record_past_the_first_lease(target: Target) {
    let (client, collector) = (target.client().await, target.client().await);
    let guard = client.semaphore("x", 2).ttl(secs(4.0)).lock().await.unwrap();
    sleep(secs(5.0)).await;
    assert_eq!(collect(&collector).await, [(1, 0), (1, 0)]);
    assert!(both_views(&collector).await.iter().all(Status::is_held));
    guard.release().await.unwrap();
}

async fn a_force_release_of_readers_removes_their_shares(target: Target) {
    let (forcer, mut guards) = (target.client().await, Vec::new());
    for _ in 0..2 {
        guards.push(target.client().await.rw_lock("x").read().ttl(LONG).lock().await.unwrap());
    }
    assert_eq!(collect(&forcer).await, [(1, 0), (2, 0)]);
    assert_eq!(forcer.force_release("x").await.unwrap().unwrap().holders.len(), 2);
    assert_eq!(collect(&forcer).await[1], (0, 0));
    assert!(!forcer.status("x").await.unwrap().is_held());
    for guard in guards {
        let result = guard.transact(async |tx| add_points(tx, &user(), 1).await).await;
        assert_matches!(result, Err(Error::Lost { reason: LossReason::Revoked, .. }));
    }
    assert_eq!(points(&forcer, &user()).await, 0);
}

async fn gc_removes_a_silent_ticket_and_a_vacant_record_by_the_stores_time(target: Target) {
    let (client, proxy) = (target.client().await, target.proxy());
    let _handle = client.mutex("x").fixed_lease(secs(60.0)).lock().await.unwrap().detach().await.unwrap();
    let waiter = wait_for(target.through(&proxy).client().await.mutex("x"));
    until_waiting(&client, "x", 1).await;
    proxy.cut();
    waiter.abort();

    for (minutes, expected) in [(0, [(1, 0), (1, 0)]), (9, [(1, 1), (1, 0)]), (11, [(0, 0), (1, 1)])] {
        let (ahead, time) = (target.proxy(), Timestamp::now() + secs(60.0) * minutes);
        ahead.set_rule(move |request| match request.method {
            Method::RunQuery => Action::rewrite_reply(move |reply| reply["batch"]["readTime"] = json!(time)),
            _ => Action::Pass,
        });
        assert_eq!(collect(&target.through(&ahead).client().await).await, expected, "in {minutes} minutes");
    }
}

/// One client's way to a store in memory, which takes time and can fail.
#[derive(Clone, Default)]
struct Wire {
    store: MemoryStore,
    is_cut: Arc<AtomicBool>,
    /// The next commit ends with this after a while, and is not applied.
    fault: Arc<Mutex<Option<Failure>>>,
}

impl Wire {
    const ONE_WAY: Duration = Duration::from_millis(10);

    fn to(store: &MemoryStore) -> Self {
        Self { store: store.clone(), ..Self::default() }
    }

    fn client(&self, seed: u64) -> Client {
        testing::client(self.clone(), PausedClock(Instant::now()), seed)
    }

    async fn carry<T>(&self, request: impl AsyncFnOnce() -> T) -> T {
        if self.is_cut.load(Ordering::Relaxed) {
            return std::future::pending().await;
        }
        sleep(Self::ONE_WAY).await;
        let reply = request().await;
        sleep(Self::ONE_WAY).await;
        reply
    }
}

impl Store for Wire {
    fn lookup(&self, keys: Vec<Key>) -> BoxFuture<'_, Result<Vec<Reading>, StoreError>> {
        Box::pin(self.carry(async || self.store.lookup(keys).await))
    }

    fn scan(&self, range: Range) -> BoxFuture<'_, Result<Page, StoreError>> {
        Box::pin(self.carry(async || self.store.scan(range).await))
    }

    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Result<Committed, StoreError>> {
        let Some(failure) = self.fault.lock().take() else {
            return Box::pin(self.carry(async || self.store.commit(writes).await));
        };
        Box::pin(async move {
            sleep(secs(0.5)).await;
            Err(StoreError::new(failure, "injected"))
        })
    }
}

struct PausedClock(Instant);

impl Clock for PausedClock {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }

    fn sleep_until(&self, moment: Duration) -> BoxFuture<'static, ()> {
        Box::pin(sleep(moment.saturating_sub(self.now())))
    }
}

/// Leaves a ticket for `x`, and the mark in its record.
async fn crash_while_waiting(store: &MemoryStore) {
    let wire = Wire::to(store);
    let waiter = wait_for(wire.client(1).mutex("x"));
    until_waiting(&store.client(), "x", 1).await;
    sleep(secs(1.0)).await;
    wire.is_cut.store(true, Ordering::Relaxed);
    waiter.abort();
}

#[tokio::test(start_paused = true)]
async fn gc_removes_a_crashed_waiters_ticket_after_ten_minutes() {
    let store = MemoryStore::new();
    let guard = store.client().mutex("x").lock().await.unwrap();
    crash_while_waiting(&store).await;
    sleep(secs(590.0)).await;
    assert_eq!(collect(&store.client()).await, [(1, 0), (1, 0)]);
    sleep(secs(20.0)).await;
    assert_eq!(collect(&store.client()).await, [(1, 0), (1, 1)]);
    guard.release().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn gc_removes_a_vacant_marked_record_once_its_waiter_has_let_its_turn_pass() {
    let store = MemoryStore::new();
    let client = store.client();
    let handle = client.mutex("x").fixed_lease(LONG).lock().await.unwrap().detach().await.unwrap();
    crash_while_waiting(&store).await;
    // A young ticket would be handed the lock.
    sleep(secs(10.0)).await;
    client.release(&handle).await.unwrap();
    assert_eq!(collect(&client).await, [(1, 0), (1, 0)]);
    sleep(secs(5.0)).await;
    assert_eq!(collect(&client).await, [(1, 1), (1, 0)]);
    client.mutex("x").lock_timeout(secs(5.0)).await.unwrap().release().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn gc_never_removes_the_ticket_or_the_share_of_a_live_client() {
    let store = MemoryStore::new();
    let guard = store.client().rw_lock("x").read().lock().await.unwrap();
    let writer = wait_for(store.client().rw_lock("x").write());
    until_waiting(&store.client(), "x", 1).await;
    for _ in 0..200 {
        sleep(secs(7.0)).await;
        assert_eq!(collect(&store.client()).await, [(1, 0), (2, 0)]);
    }
    guard.release().await.unwrap();
    writer.await.unwrap().release().await.unwrap();
}

/// The next caller is in the record before its turn, but is not a holder that the forcer saw.
#[tokio::test(start_paused = true)]
async fn a_retried_force_release_spares_the_next_caller_in_a_run_of_brief_holds() {
    for failure in [Failure::Conflict, Failure::Refused, Failure::Unanswered] {
        for offset in (0..80).step_by(5) {
            let store = MemoryStore::new();
            let (client, wire) = (Wire::to(&store).client(1), Wire::to(&store));
            *wire.fault.lock() = Some(failure);
            let (stayer, mut callers) = (Arc::new(Mutex::new(None)), JoinSet::new());
            for _ in 0..3 {
                let (mutex, fault, stayer) = (client.mutex("x"), wire.fault.clone(), stayer.clone());
                callers.spawn(async move {
                    loop {
                        let guard = mutex.lock().await.unwrap();
                        // The first to start after the forcer has looked is still there for the retry.
                        if fault.lock().is_none() {
                            return *stayer.lock() = Some(guard);
                        }
                        sleep(secs(0.04)).await;
                        guard.release().await.unwrap();
                    }
                });
            }
            sleep(secs(1.0) + Duration::from_millis(offset)).await;
            let seen = wire.client(2).force_release("x").await.unwrap();
            eventually("the next caller", async || stayer.lock().is_some()).await;
            let guard = stayer.lock().take().unwrap();
            // The store can have granted it before the forcer looked, with the reply still on its way.
            if seen.iter().flat_map(|status| &status.holders).all(|holder| holder.fence != guard.fence()) {
                let kept = guard.extend(LONG).await;
                assert!(kept.is_ok(), "{failure:?} at {offset} ms: {kept:?}, though the forcer saw {seen:?}");
            }
        }
    }
}
