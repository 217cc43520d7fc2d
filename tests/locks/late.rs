//! Commits that land after their client has stopped waiting for them.

use std::assert_matches;

use datastore_lock::testing::{
    Committed, Failure, Fault, FaultyStore, MemoryStore, Page, Range, Reading, Request, Scope, Store,
    StoreError, Write,
};
use datastore_lock::{Error, Key};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::time::{sleep, timeout};

use crate::{LONG, add_points, points, secs, user, wait_for};

fn process(store: &MemoryStore) -> FaultyStore {
    let process = FaultyStore::with_seed(store.clone(), 1);
    process.set_latency(secs(0.002)..=secs(0.002));
    process
}

/// Gives `fault` to the commit that follows `skip` others.
fn fail_a_commit(process: &FaultyStore, skip: usize, fault: Fault) {
    let mut faults = std::iter::repeat_n(None, skip).chain([Some(fault)]);
    process.inject_with(move |request| matches!(request, Request::Commit(_)).then(|| faults.next()?)?);
}

#[tokio::test(start_paused = true)]
async fn a_grant_whose_removal_has_been_sent_goes_to_no_later_caller() {
    for skip in 0..3 {
        let store = MemoryStore::new();
        let (holder, process) = (store.client().mutex("x").lock().await.unwrap(), process(&store));
        let mutex = process.client().mutex("x").ttl(LONG);
        let cancelled = wait_for(mutex.clone());
        sleep(secs(0.1)).await;
        holder.extend(LONG).await.unwrap();
        sleep(secs(0.1)).await;
        fail_a_commit(&process, skip, Fault::LandLate(secs(0.5)));
        holder.release().await.unwrap();
        cancelled.abort();
        sleep(secs(0.015)).await;

        let guard = mutex.lock().await.unwrap();
        sleep(secs(5.0)).await;
        let holders = store.client().status("x").await.unwrap().holders;
        assert_eq!(holders.iter().map(|holder| holder.fence).collect::<Vec<_>>(), [guard.fence()], "{skip}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_ticket_or_a_record_that_lands_after_its_caller_has_gone_is_removed() {
    for is_held in [true, false] {
        let store = MemoryStore::new();
        let _holder = store.client().mutex(if is_held { "x" } else { "y" }).ttl(LONG).lock().await.unwrap();
        let process = process(&store);
        let client = process.client();
        fail_a_commit(&process, is_held.into(), Fault::DelayRequest(secs(1.5)));
        timeout(secs(0.1), client.mutex("x").lock_timeout(secs(1.0))).await.unwrap_err();
        client.shutdown().await;
        sleep(secs(1.0)).await;

        let tickets =
            Range { kind: "dslock_tickets".into(), scope: Scope::Children, limit: 9, ..Range::default() };
        assert_eq!(store.scan(tickets).await.unwrap().entities.len(), 0);
        assert_eq!(store.client().status("x").await.unwrap().is_held(), is_held);
    }
}

#[tokio::test(start_paused = true)]
async fn the_next_task_does_not_start_while_its_predecessors_data_can_still_land() {
    let process = process(&MemoryStore::new());
    let mutex = process.client().mutex("x").ttl(LONG);
    let mut is_failing = false;
    process.inject_with(move |request| {
        let Request::Commit(writes) = request else { return None };
        is_failing |= writes.iter().any(|write| write.key == user());
        is_failing.then_some(Fault::Fail(Failure::Unanswered))
    });
    // A brief hold makes the client write its heir in during the next one.
    let task = async |transacts: bool| {
        let guard = mutex.lock_timeout(secs(120.0)).await?;
        sleep(secs(0.006)).await;
        if transacts { guard.transact(async |tx| add_points(tx, &user(), 1).await).await } else { Ok(()) }
    };
    let results = join_all([false, true, false].map(task)).await;
    assert_matches!(results[..], [Ok(()), Err(Error::OutcomeUnknown(_)), Err(_)], "{results:?}");
}

#[tokio::test(start_paused = true)]
async fn a_detach_that_is_cancelled_at_any_point_leaves_the_lock_free() {
    for pause in [0.0, 1.0] {
        let client = process(&MemoryStore::new()).client();
        let mut detach = Box::pin(client.mutex("x").ttl(LONG).lock().await.unwrap().detach());
        assert!((&mut detach).now_or_never().is_none());
        if pause > 0.0 {
            sleep(secs(pause)).await;
        }
        drop(detach);
        client.shutdown().await;
        assert!(!client.status("x").await.unwrap().is_held(), "{pause}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_checkpoint_that_is_cancelled_before_its_turn_writes_nothing() {
    let process = process(&MemoryStore::new());
    let client = process.client();
    let guard = client.mutex("x").ttl(LONG).lock().await.unwrap();
    fail_a_commit(&process, 0, Fault::DelayReply(secs(1.0)));
    let checkpoint = timeout(secs(0.5), guard.checkpoint(async |tx| add_points(tx, &user(), 1).await));
    let (extended, cancelled) = tokio::join!(guard.extend(LONG), checkpoint);
    assert!(extended.is_ok() && cancelled.is_err());
    guard.release().await.unwrap();
    assert_eq!(points(&client, &user()).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_dead_waiter_whose_first_commit_was_slow_gets_no_longer_than_others() {
    let store = MemoryStore::new();
    let (holder, process) = (store.client().mutex("x").lock().await.unwrap(), process(&store));
    let client = process.client();
    fail_a_commit(&process, 0, Fault::PauseAfter(secs(4.0)));
    let (_other, _dead) = (client.mutex("y").lock().await.unwrap(), wait_for(client.mutex("x")));
    sleep(secs(1.0)).await;
    process.crash();
    let live = wait_for(store.client().mutex("x"));
    sleep(secs(60.0)).await;
    holder.release().await.unwrap();
    assert!(timeout(secs(3.5), live).await.unwrap().unwrap().is_held());
}

/// Answers for root keys a second after those of missing children, as Datastore may by deferring them.
struct Deferring(MemoryStore);

impl Store for Deferring {
    fn lookup(&self, keys: Vec<Key>) -> BoxFuture<'_, Result<Vec<Reading>, StoreError>> {
        Box::pin(async move {
            let (is_child, first) = (|key: &Key| key.parent().is_some(), self.0.lookup(keys.clone()).await?);
            if !keys.iter().zip(&first).any(|(key, reading)| is_child(key) && reading.stored.is_none()) {
                return Ok(first);
            }
            sleep(secs(1.0)).await;
            let both = first.into_iter().zip(self.0.lookup(keys.clone()).await?);
            Ok(keys
                .iter()
                .zip(both)
                .map(|(key, (first, second))| if is_child(key) { first } else { second })
                .collect())
        })
    }

    fn scan(&self, range: Range) -> BoxFuture<'_, Result<Page, StoreError>> {
        self.0.scan(range)
    }

    fn commit(&self, writes: Vec<Write>) -> BoxFuture<'_, Result<Committed, StoreError>> {
        self.0.commit(writes)
    }
}

#[tokio::test(start_paused = true)]
async fn a_share_that_was_read_just_before_its_late_grant_does_not_count_as_gone() {
    let store = MemoryStore::new();
    let deferring = FaultyStore::with_seed(Deferring(store.clone()), 2);
    deferring.set_latency(secs(0.002)..=secs(0.002));
    let permit = deferring.client().semaphore("x", 2);
    let (leaving, _staying) = (permit.lock().await.unwrap(), permit.lock().await.unwrap());
    let rival = wait_for(process(&store).client().semaphore("x", 2));
    sleep(secs(0.1)).await;
    let third = wait_for(permit);
    sleep(secs(0.5)).await;
    // It lands between the two replies to the read that follows.
    let mut fault = Some(Fault::LandLate(secs(0.2)));
    deferring.inject_with(move |request| fault.take_if(|_| matches!(request, Request::Commit(_))));
    leaving.transact(async |tx| add_points(tx, &user(), 1).await).await.unwrap();
    let rival = timeout(secs(1.0), rival).await.unwrap().unwrap();
    assert!(timeout(secs(20.0), rival.lost()).await.is_err() && !third.is_finished());
}
