//! Any one of several names, blocking work, and the longest hold.

use std::assert_matches;
use std::collections::BTreeSet;
use std::sync::mpsc::channel;

use datastore_lock::testing::{FaultyStore, MemoryStore, TimedStore, Timing};
use datastore_lock::{Client, Error, Guard, LossReason};
use futures_util::FutureExt;
use futures_util::future::join_all;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::support::{Target, eventually, on_all_stores, on_emulators};
use crate::{LONG, add_points, points, secs, until_free, user, wait_for};

on_all_stores!(
    workers_get_a_shard_each,
    blocking_work_keeps_its_lock_when_its_caller_is_cancelled,
    a_stuck_holder_frees_its_lock_at_its_longest_hold_and_cannot_commit
);
on_emulators!(
    the_one_free_name_of_64_takes_two_requests,
    a_damaged_name_keeps_no_worker_from_the_others,
    a_waiting_worker_gets_the_shard_that_was_freed_while_it_was_cut_off,
    blocking_work_that_is_cut_off_learns_of_its_loss_before_the_next_holder_starts
);

fn shards(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("shard/{number}")).collect()
}

async fn workers_get_a_shard_each(target: Target) {
    let take = async |_| target.client().await.lock_any(shards(6)).ttl(LONG).try_lock().await.unwrap();
    let mut guards: Vec<_> = join_all((0..8).map(&take)).await.into_iter().flatten().collect();
    assert_eq!(guards.len(), 6);
    assert_eq!(
        guards
            .iter()
            .map(|guard| guard.name().to_owned())
            .collect::<Vec<_>>()
            .into_iter()
            .collect::<BTreeSet<_>>()
            .len(),
        6
    );

    let (waiter, freed) = (wait_for(target.client().await.lock_any(shards(6))), guards.remove(3));
    let name = freed.name().to_owned();
    freed.release().await.unwrap();
    assert_eq!(waiter.await.unwrap().name(), name);
}

async fn the_one_free_name_of_64_takes_two_requests(target: Target) {
    let (other, proxy, names) = (target.client().await, target.proxy(), shards(64));
    let _busy = other.lock_all(&names[1..]).ttl(LONG).lock().await.unwrap();
    for has_dead_holder in [false, true] {
        if has_dead_holder {
            other.mutex(&names[0]).fixed_lease(secs(2.0)).lock().await.unwrap().detach().await.unwrap();
            until_free(&other, &names[0]).await;
        }
        let client = target.through(&proxy).client().await;
        proxy.take_counts();
        let guard = client.lock_any(&names).ttl(LONG).lock().await.unwrap();
        assert_eq!((guard.name(), proxy.take_counts().requests()), ("shard/0", 2));
        guard.release().await.unwrap();
    }
}

async fn a_damaged_name_keeps_no_worker_from_the_others(target: Target) {
    let damaged = json!({"dslock_format": {"integerValue": "1"}, "state": {"stringValue": "{"}});
    target.overwrite("locks", "a", damaged).await;
    let client = target.client().await;
    assert_eq!(client.lock_any(["a", "b"]).lock().await.unwrap().name(), "b");
    assert_matches!(client.lock_any(["a"]).lock().await, Err(Error::BadRecord { .. }));
}

#[tokio::test(start_paused = true)]
async fn a_crowd_of_workers_spreads_over_its_shards_in_a_few_requests_each() {
    let database = TimedStore::new(MemoryStore::new(), Timing::REGION, 1);
    let processes: Vec<_> = (0..200).map(|_| database.process()).collect();
    let guards =
        join_all(processes.iter().map(|process| process.client().lock_any(shards(200)).lock())).await;
    assert_eq!(guards.iter().map(|guard| guard.as_ref().unwrap().name()).collect::<BTreeSet<_>>().len(), 200);
    assert!(processes.iter().map(|process| process.usage().requests).sum::<u64>() < 200 * 5);
}

#[tokio::test(start_paused = true)]
async fn names_that_readers_have_long_held_are_busy_and_cost_a_few_reads_each() {
    let database = TimedStore::new(MemoryStore::new(), Timing::REGION, 1);
    let (reader, process) = (database.process().client(), database.process());
    let _guards = join_all(shards(200).iter().map(|name| reader.rw_lock(name).read().lock())).await;
    sleep(secs(60.0)).await;
    let any = process.client().lock_any(shards(200));
    assert!(any.try_lock().await.unwrap().is_none() && process.usage().reads < 200 * 6);
    assert_matches!(timeout(secs(2.0), any.lock_timeout(secs(1.0))).await.unwrap(), Err(Error::Busy(_)));
}

#[tokio::test(start_paused = true)]
async fn a_worker_passes_no_waiter_and_nests_on_another_name() {
    let store = MemoryStore::new();
    let (client, both) = (store.client(), store.client().lock_any(["a", "b"]));
    let nested = async |outer: &Guard| Ok::<_, Error>(both.lock().await?.name() != outer.name());
    assert!(both.run(nested).await.unwrap());

    let (holder, waiter) = (client.mutex("c").lock().await.unwrap(), wait_for(store.client().mutex("c")));
    sleep(secs(5.0)).await;
    holder.release().await.unwrap();
    assert!(store.client().lock_any(["c"]).try_lock().await.unwrap().is_none());
    assert!(waiter.await.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn a_waiting_worker_outlasts_an_outage_and_tells_it_from_busy() {
    let store = MemoryStore::new();
    let (holder, process) =
        (store.client().lock_all(shards(2)).lock().await.unwrap(), FaultyStore::new(store));
    let (any, began) = (process.client().lock_any(shards(2)), Instant::now());
    assert_matches!(any.lock_timeout(secs(3.0)).await, Err(Error::Busy(_)));
    assert_eq!(began.elapsed().as_secs(), 3);

    let (patient, timed) = (wait_for(any.clone()), tokio::spawn(any.lock_timeout(secs(60.0))));
    sleep(secs(1.0)).await;
    process.cut();
    assert_matches!(timed.await.unwrap(), Err(Error::Unavailable(_)));
    assert_eq!(began.elapsed().as_secs(), 63);
    assert_matches!(any.lock().await, Err(Error::Unavailable(_)), "a first contact");
    holder.release().await.unwrap();
    process.heal();
    assert!(timeout(secs(20.0), patient).await.unwrap().unwrap().is_held());
}

async fn a_waiting_worker_gets_the_shard_that_was_freed_while_it_was_cut_off(target: Target) {
    let (other, proxy) = (target.client().await, target.proxy());
    let mut held = join_all(shards(2).iter().map(|name| other.mutex(name).ttl(LONG).lock())).await;
    let client = target.through(&proxy).builder().retry_for(secs(0.2)).build().await.unwrap();
    let (saw_busy, mut has_seen_busy) = tokio::sync::mpsc::unbounded_channel();
    let any = client.lock_any(shards(2)).ttl(LONG);
    let patient = wait_for(any.clone().on_wait(move |_| _ = saw_busy.send(())));
    has_seen_busy.recv().await.unwrap();

    proxy.cut();
    proxy.take_counts();
    assert_matches!(any.try_lock().await, Err(Error::Unavailable(_)));
    held.remove(1).unwrap().release().await.unwrap();
    let during = proxy.counts().requests();
    eventually("the waiter to fail for longer than one call tries", async || {
        proxy.counts().requests() > during + 10
    })
    .await;
    assert!(!patient.is_finished());
    proxy.heal();
    assert_eq!(patient.await.unwrap().name(), "shard/1");
}

async fn blocking_work_that_is_cut_off_learns_of_its_loss_before_the_next_holder_starts(target: Target) {
    let proxy = target.proxy();
    let mutex = target.through(&proxy).client().await.mutex("x").ttl(secs(5.0));
    let ((started, has_started), (stop, stopped)) = (tokio::sync::oneshot::channel(), channel::<()>());
    let caller = tokio::spawn(mutex.run_blocking(move |guard| {
        started.send(guard.loss_signal()).unwrap();
        let _ = stopped.recv();
        Ok::<_, Error>(())
    }));
    let signal = has_started.await.unwrap();
    proxy.cut();
    let next = target.client().await.mutex("x").ttl(LONG).lock().await.unwrap();
    assert!(!signal.is_held() && !caller.is_finished());
    proxy.heal();
    drop(stop);
    let ended = caller.await.unwrap();
    assert_matches!(ended, Err(Error::Lost { reason: LossReason::RenewalFailed(_), .. }));
    next.release().await.unwrap();
}

async fn a_stuck_holder_frees_its_lock_at_its_longest_hold_and_cannot_commit(target: Target) {
    let (client, began) = (target.client().await, Instant::now());
    let stuck = client.mutex("x").ttl(LONG).hold_at_most(secs(2.0)).lock().await.unwrap();
    let next = target.client().await.mutex("x").lock_timeout(secs(60.0)).await.unwrap();
    assert!(began.elapsed() >= secs(2.0) && !stuck.is_held() && next.fence() > stuck.fence());
    let late = stuck.transact(async |tx| add_points(tx, &user(), 1).await).await;
    assert_matches!(late, Err(Error::Lost { reason: LossReason::HeldTooLong, .. }));
    assert_eq!(points(&client, &user()).await, 0);
}

async fn blocking_work_keeps_its_lock_when_its_caller_is_cancelled(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    let ((started, has_started), (stop, stopped)) = (tokio::sync::oneshot::channel(), channel::<()>());
    let caller = tokio::spawn(client.mutex("x").run_blocking(move |guard| {
        started.send(guard.loss_signal()).unwrap();
        let _ = stopped.recv();
        Ok::<_, Error>(())
    }));
    let signal = has_started.await.unwrap();
    caller.abort();
    assert!(caller.await.unwrap_err().is_cancelled());
    assert!(other.mutex("x").try_lock().await.unwrap().is_none() && signal.is_held());
    drop(stop);
    client.shutdown().await;
    assert!(!other.status("x").await.unwrap().is_held() && !signal.is_held());
}

#[tokio::test]
async fn blocking_work_is_released_although_its_caller_is_no_longer_polled() {
    let client = Client::in_memory();
    let (stop, stopped) = channel::<()>();
    let guard = client.mutex("x").lock().await.unwrap();
    let mut caller = Box::pin(guard.run_blocking(move |_| Ok::<_, Error>(stopped.recv().is_err())));
    assert!((&mut caller).now_or_never().is_none());
    drop(stop);
    timeout(secs(30.0), client.shutdown()).await.unwrap();
    assert!(!client.status("x").await.unwrap().is_held() && caller.await.unwrap());
}

#[tokio::test]
async fn blocking_work_reports_its_error_its_panic_and_a_loss_and_always_releases() {
    let client = Client::in_memory();
    let mutex = client.mutex("x");
    assert_eq!(mutex.run_blocking(|guard| Ok::<_, Error>(guard.name().len())).await.unwrap(), 1);
    let failed = mutex.run_blocking(|_| Err::<(), _>(Error::Invalid("mine".into()))).await;
    assert_matches!(failed, Err(Error::Invalid(text)) if text == "mine");
    let panicked = tokio::spawn(mutex.run_blocking(|_| -> Result<(), Error> { panic!("on purpose") })).await;
    assert!(panicked.unwrap_err().is_panic() && !client.status("x").await.unwrap().is_held());

    let until_lost = |guard: &Guard| {
        while guard.is_held() {
            std::thread::sleep(secs(0.005));
        }
        Ok(())
    };
    assert_matches!(
        mutex.clone().fixed_lease(secs(0.2)).run_blocking(until_lost).await,
        Err(Error::Lost { .. })
    );
    let nested = mutex.run(async |_| mutex.run_blocking(|_| Ok(())).await).await;
    assert_matches!(nested, Err(Error::Invalid(text)) if text.contains("re-entered"));
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_is_stuck_lets_go_at_its_longest_hold() {
    for (lease, limit) in [(3.0, 100.0), (600.0, 7.0)] {
        let store = MemoryStore::new();
        let (mutex, began) =
            (store.client().mutex("x").ttl(secs(lease)).hold_at_most(secs(limit)), Instant::now());
        let guard = mutex.lock().await.unwrap();
        let waiter = wait_for(store.client().mutex("x"));
        guard.extend(secs(lease * 2.0)).await.unwrap();
        assert!(guard.valid_for() <= secs(limit));
        assert!(waiter.await.unwrap().is_held());
        assert!((secs(limit)..secs(limit + 1.0)).contains(&began.elapsed()), "{:?}", began.elapsed());
        assert_eq!(guard.lost().await, LossReason::HeldTooLong);
    }
    let mutex = Client::in_memory().mutex("x").hold_at_least(secs(9.0)).hold_at_most(secs(8.0));
    assert_matches!(mutex.lock().await, Err(Error::Invalid(text)) if text.contains("longest hold"));
}
