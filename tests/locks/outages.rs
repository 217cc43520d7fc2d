//! A store that is cut off, stalls on one key, or sheds load.

use std::assert_matches;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use datastore_lock::testing::{
    self, Committed, Failure, Fault, FaultyStore, MemoryStore, Page, Range, Reading, Request, Store,
    StoreError, Write,
};
use datastore_lock::{Client, Entity, Error, Guard, Key, Transaction};
use futures_util::future::{BoxFuture, join_all, try_join_all};
use tokio::time::{sleep, timeout};

use crate::support::{self, Action, Target, on_emulators};
use crate::{secs, wait_for};

on_emulators!(a_lost_request_does_not_fail_a_timed_wait, a_stalled_key_costs_no_other_lease);

fn process(store: impl Store) -> FaultyStore {
    let process = FaultyStore::with_seed(store, 1);
    process.set_latency(secs(0.01)..=secs(0.02));
    process
}

fn writes_to(request: Request<'_>, is_meant: impl Fn(&Key) -> bool) -> bool {
    matches!(request, Request::Commit(writes) if writes.iter().any(|write| is_meant(&write.key)))
}

async fn hold(client: &Client, names: std::ops::Range<u32>, lease: Duration) -> Vec<Guard> {
    let take = async |name: u32| client.mutex(format!("name-{name}.")).ttl(lease).lock().await;
    try_join_all(names.map(&take)).await.unwrap()
}

async fn a_lost_request_does_not_fail_a_timed_wait(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).client().await;
    for (name, fault) in [("x", Action::Hang), ("y", Action::HangReply)] {
        let lost = proxy.once(support::Request::is_commit, fault);
        let guard = client.mutex(name).lock_timeout(secs(4.0)).await.unwrap();
        assert!(lost.has_fired());
        guard.release().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn two_lost_requests_do_not_fail_a_timed_wait() {
    for lock in [|client: Client| client.mutex("x"), |client: Client| client.lock_all(["x", "y"])] {
        let process = process(MemoryStore::new());
        (0..2).for_each(|request| process.inject_after(request, Fault::LoseRequest));
        drop(lock(process.client()).lock_timeout(secs(4.0)).await.unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_answer_still_counts_when_time_is_short() {
    let process = process(MemoryStore::new());
    process.set_latency(secs(1.7)..=secs(1.7));
    drop(process.client().mutex("x").lock_timeout(secs(4.0)).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_lease_outlasts_a_cut_that_ends_shortly_before_it_would() {
    for end in (240..=285).step_by(3).map(|tenths| secs(f64::from(tenths) / 10.0)) {
        let process = process(MemoryStore::new());
        let client = process.client();
        let guard = client.mutex("x").lock().await.unwrap();
        let begun = client.idempotency("pay").key::<()>("k");
        let begun = begun.begin(datastore_lock::idempotency::IfInterrupted::Refuse).await.unwrap();
        let datastore_lock::idempotency::Begun::Run(attempt) = begun else { panic!("replayed") };
        process.cut();
        sleep(end).await;
        process.heal();
        sleep(secs(30.0)).await;
        assert!(guard.is_held() && attempt.is_held(), "lost to a cut of {end:?}");
    }
}

async fn a_stalled_key_costs_no_other_lease(target: Target) {
    let proxy = target.proxy();
    let guards = hold(&target.through(&proxy).client().await, 0..40, secs(9.0)).await;
    proxy.set_rule(|request| match request.is_commit() && request.body.to_string().contains("name-0.") {
        true => Action::Hang,
        false => Action::Pass,
    });
    guards[0].lost().await;
    sleep(secs(2.0)).await;
    assert!(guards[1..].iter().all(Guard::is_held));
}

#[tokio::test(start_paused = true)]
async fn stalled_keys_cost_no_other_lease_at_any_size() {
    for (held, stalled, lease) in [(2, 1, 30.0), (100, 1, 3.0), (100, 10, 30.0), (2000, 3, 30.0)] {
        let process = process(MemoryStore::new());
        let guards = hold(&process.client(), 0..held, secs(lease)).await;
        let names: Vec<_> = (0..stalled).map(|name| format!("name-{name}.")).collect();
        let is_stalled = move |key: &Key| names.iter().any(|name| key.name() == Some(name));
        process.inject_with(move |request| writes_to(request, &is_stalled).then_some(Fault::LoseRequest));
        sleep(secs(lease * 2.0)).await;
        let lost = guards[stalled..].iter().filter(|guard| !guard.is_held()).count();
        assert_eq!(lost, 0, "of {held}, beside {stalled} stalled");
    }
}

/// Counts the requests that are under way, as a connection's streams do.
#[derive(Clone)]
struct Streams {
    store: FaultyStore,
    open: Arc<()>,
    most: Arc<AtomicUsize>,
}

impl Streams {
    fn count<'a, T: 'a>(&self, request: BoxFuture<'a, T>) -> BoxFuture<'a, T> {
        let stream = self.open.clone();
        // The test and the client have a clone each.
        self.most.fetch_max(Arc::strong_count(&stream) - 2, Ordering::Relaxed);
        Box::pin(async move { (request.await, stream).0 })
    }
}

impl Store for Streams {
    fn lookup(&self, keys: Vec<Key>) -> BoxFuture<'_, Result<Vec<Reading>, StoreError>> {
        self.count(self.store.lookup(keys))
    }

    fn scan(&self, range: Range) -> BoxFuture<'_, Result<Page, StoreError>> {
        self.count(self.store.scan(range))
    }

    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Result<Committed, StoreError>> {
        self.count(self.store.commit(writes))
    }
}

struct PausedClock(tokio::time::Instant);

impl testing::Clock for PausedClock {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }

    fn sleep_until(&self, moment: Duration) -> BoxFuture<'static, ()> {
        Box::pin(tokio::time::sleep_until(self.0 + moment))
    }
}

#[tokio::test(start_paused = true)]
async fn slow_bulk_traffic_stays_within_a_connection_and_leaves_room_for_renewals() {
    let streams = Streams { store: process(MemoryStore::new()), open: Arc::default(), most: Arc::default() };
    let client = testing::client(streams.clone(), PausedClock(tokio::time::Instant::now()), 1);
    let guards = hold(&client, 0..10, secs(3.0)).await;
    let is_bulk = |key: &Key| key.kind() != "locks";
    streams.store.inject_with(move |request| {
        let bulk = match request {
            Request::Lookup(keys) => keys.iter().any(is_bulk),
            Request::Commit(_) => writes_to(request, is_bulk),
            Request::Scan(_) => true,
        };
        bulk.then_some(Fault::DelayReply(secs(4.0)))
    });
    let load = async |number: u32| {
        sleep(secs(0.02) * number).await;
        let (name, key) = (number.to_string(), Key::new("Bulk", i64::from(number) + 1));
        let (mutex, cache, mut list) = (client.mutex(&name), client.cache("bulk"), client.list(""));
        let data = mutex.transact(async |tx| {
            tx.put(Entity::new(key));
            Ok::<_, Error>(())
        });
        let _ = tokio::join!(data, cache.put(&name, &number, None), futures_util::StreamExt::next(&mut list));
    };
    join_all((0..500).map(&load)).await;
    assert!(guards.iter().all(Guard::is_held));
    let most = streams.most.load(Ordering::Relaxed);
    assert!((50..100).contains(&most), "{most} requests at once");
}

/// The requests of `process` in the next `span`.
async fn traffic(process: &FaultyStore, span: Duration) -> u64 {
    let before = process.usage().requests;
    sleep(span).await;
    process.usage().requests - before
}

#[tokio::test(start_paused = true)]
async fn a_client_that_is_told_to_slow_down_sends_less_than_usual() {
    for (holds, waits, calls) in [(1, false, false), (50, false, false), (0, true, false), (0, false, true)] {
        let store = MemoryStore::new();
        let _rival = store.client().mutex("x").lock().await.unwrap();
        let process = process(store);
        let client = process.client();
        let _guards = hold(&client, 0..holds, secs(30.0)).await;
        let work = tokio::spawn(async move {
            loop {
                let client = client.clone();
                if waits {
                    drop(client.mutex("x").lock().await);
                } else {
                    calls.then(|| tokio::spawn(async move { client.status("x").await }));
                    sleep(secs(0.2)).await;
                }
            }
        });
        let usual = traffic(&process, secs(121.0)).await;
        process.inject_with(|_| Some(Fault::Fail(Failure::Transient)));
        let throttled = traffic(&process, secs(121.0)).await;
        assert!(throttled < usual, "{throttled} against {usual}, for {:?}", (holds, waits, calls));
        work.abort();
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_outlasts_throttling_and_the_client_recovers() {
    let process = process(MemoryStore::new());
    let client = process.client();
    let guard = client.mutex("x").lock().await.unwrap();
    process.inject_with(|_| Some(Fault::Fail(Failure::Transient)));
    sleep(secs(26.0)).await;
    process.inject_with(|_| None);
    sleep(secs(10.0)).await;
    assert!(guard.is_held());
    drop(timeout(secs(0.1), wait_for(client.mutex("y"))).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn holders_whose_data_is_shed_try_one_at_a_time() {
    let process = process(MemoryStore::new());
    let client = process.client();
    let guards = hold(&client, 0..100, secs(6.0)).await;
    process.inject_with(|_| Some(Fault::Fail(Failure::Transient)));
    timeout(secs(0.1), client.mutex("first").lock()).await.unwrap_err();
    let checkpoints = join_all(guards.iter().zip(1..).map(|(guard, id)| async move {
        let put = async |tx: &Transaction| {
            tx.put(Entity::new(Key::new("User", id)));
            Ok::<_, Error>(())
        };
        guard.checkpoint(put).await
    }));
    let (_, requests) = tokio::join!(checkpoints, traffic(&process, secs(6.0)));
    assert!(requests < 20, "{requests}");
}

#[tokio::test(start_paused = true)]
async fn an_extension_that_fails_leaves_the_renewals_as_urgent_as_they_were() {
    let process = process(MemoryStore::new());
    let guard = process.client().mutex("x").ttl(secs(30.0)).lock().await.unwrap();
    process.inject_with(|_| Some(Fault::Fail(Failure::Transient)));
    assert!(guard.extend(secs(3600.0)).await.is_err());
    let reason = guard.lost().await;
    assert_matches!(reason, datastore_lock::LossReason::RenewalFailed(_));
}

#[tokio::test(start_paused = true)]
async fn a_permit_is_renewed_while_the_removal_of_an_unused_one_loses_its_races() {
    let store = MemoryStore::new();
    let _other = store.client().semaphore("x", 3).lock().await.unwrap();
    let process = process(store);
    let semaphore = process.client().semaphore("x", 3).ttl(secs(6.0));
    let guard = semaphore.lock().await.unwrap();
    let mut cancelled = Box::pin(semaphore.hold_at_least(secs(600.0)).lock());
    assert!(futures_util::FutureExt::now_or_never(&mut cancelled).is_none());
    sleep(secs(1.0)).await;
    process.inject_with(|request| {
        writes_to(request, |key| key.parent().is_none()).then_some(Fault::Fail(Failure::Conflict))
    });
    drop(cancelled);
    assert!(timeout(secs(20.0), guard.lost()).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_name_that_lock_all_loses_while_it_waits_serves_no_minimum_hold() {
    let store = MemoryStore::new();
    let (other, process) = (store.client(), process(store));
    let mut busy = other.mutex("b").lock().await.unwrap();
    let both = wait_for(process.client().lock_all(["a", "b"]).ttl(secs(6.0)).hold_at_least(secs(3600.0)));
    // One of the names is always busy, until the caller begins to keep the first.
    for name in ["a", "b", "a", "b"].into_iter().chain(["a", "b"]) {
        sleep(secs(2.0)).await;
        let Some(next) = other.mutex(name).try_lock().await.unwrap() else { break };
        busy = next;
    }
    sleep(secs(2.0)).await;
    assert!(other.status("a").await.unwrap().is_held() && busy.name() == "b");
    process.cut();
    sleep(secs(10.0)).await;
    process.heal();
    sleep(secs(10.0)).await;
    drop(busy);
    drop(timeout(secs(10.0), both).await.unwrap().unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_is_paused_during_a_renewal_does_not_blame_the_store() {
    let process = FaultyStore::new(MemoryStore::new());
    let guard = process.client().mutex("x").ttl(secs(3.0)).lock().await.unwrap();
    let (renewing, mut is_renewing) = tokio::sync::watch::channel(());
    process.inject_with(move |_| {
        renewing.send_replace(());
        Some(Fault::LoseRequest)
    });
    is_renewing.changed().await.unwrap();
    process.pause();
    sleep(secs(10.0)).await;
    process.resume();
    sleep(secs(0.1)).await;
    assert_eq!(guard.lost().await, datastore_lock::LossReason::Expired);
}
