//! Each bug that the simulation found, as a scenario that needs no seed.

use std::assert_matches;
use std::cell::Cell;
use std::sync::Arc;

use datastore_lock::idempotency::{Begun, IfInterrupted};
use datastore_lock::testing::{Failure, Fault, FaultyStore, MemoryStore, Request, Write};
use datastore_lock::{Client, Entity, Error, Guard, Key, Transaction};
use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::dice::{ms, secs};

/// A client with a round trip of 4 ms.
fn process(database: &MemoryStore) -> (FaultyStore, Client) {
    thread_local!(static SEED: Cell<u64> = const { Cell::new(0) });
    let store = FaultyStore::with_seed(database.clone(), SEED.replace(SEED.get() + 1));
    store.set_latency(ms(2)..=ms(2));
    (store.clone(), store.client())
}

fn key() -> Key {
    Key::new("things", "one")
}

async fn write(tx: &Transaction) -> Result<(), Error> {
    tx.put(Entity::new(key()));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_grant_is_not_passed_to_the_next_task_while_its_data_is_on_the_way() {
    let mutex = process(&MemoryStore::new()).1.mutex("job");
    // A brief hold makes the client write its heir in during the next one.
    let task = async |transacts: bool| {
        let guard = mutex.lock().await?;
        sleep(ms(6)).await;
        if transacts { guard.transact(write).await } else { guard.release().await }
    };
    for result in join_all([false, true, false].map(task)).await {
        result.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_wait_behind_a_guard_of_the_same_client_ends_as_busy() {
    let mutex = process(&MemoryStore::new()).1.mutex("job");
    let _guard = mutex.lock().await.unwrap();
    assert_matches!(mutex.lock_timeout(secs(5)).await, Err(Error::Busy(_)));
}

#[tokio::test(start_paused = true)]
async fn a_try_just_after_a_long_local_hold_is_no_store_failure() {
    let mutex = process(&MemoryStore::new()).1.mutex("job");
    let guard = mutex.lock().await.unwrap();
    let hold_then_try = async {
        sleep(secs(5)).await;
        drop(guard);
        mutex.try_lock().await
    };
    let (next, tried) = tokio::join!(mutex.lock(), hold_then_try);
    assert!(next.is_ok() && matches!(tried, Ok(None)), "{tried:?}");
}

#[tokio::test(start_paused = true)]
async fn releasing_a_lost_set_of_names_leaves_a_detached_successor_alone() {
    let (_, client) = process(&MemoryStore::new());
    let lost = client.lock_all(["a", "b"]).fixed_lease(secs(1)).lock().await.unwrap();
    let handle = client.mutex("a").lock().await.unwrap().detach().await.unwrap();
    sleep(ms(10)).await;
    assert_matches!(lost.release().await, Err(Error::Lost { .. }));
    client.shutdown().await;
    client.renew(&handle, None).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_release_whose_reply_is_lost_succeeds_although_another_task_takes_the_lock() {
    let (store, client) = process(&MemoryStore::new());
    let mutex = client.mutex("job");
    let guard = mutex.lock().await.unwrap();
    store.inject_after(0, Fault::LoseReply);
    let latecomer = async {
        sleep(ms(10)).await;
        mutex.lock().await
    };
    let (released, next) = tokio::join!(guard.release(), latecomer);
    assert!(released.is_ok() && next.is_ok(), "{released:?}");
}

#[tokio::test(start_paused = true)]
async fn a_release_long_after_the_minimum_hold_keeps_the_queue() {
    let database = MemoryStore::new();
    let [holder, waiter] = [(); 2].map(|()| process(&database).1);
    let guard = holder.mutex("job").ttl(secs(60)).hold_at_least(secs(1)).lock().await.unwrap();
    let _waiting = tokio::spawn(async move { waiter.mutex("job").lock().await });
    sleep(ms(100)).await;
    guard.extend(secs(60)).await.unwrap();
    sleep(secs(5)).await;
    guard.release().await.unwrap();
    assert!(holder.mutex("job").try_lock().await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_release_long_after_another_reader_expired_keeps_the_queue() {
    let database = MemoryStore::new();
    let [reader, dead, writer] = [(); 3].map(|()| process(&database).1.rw_lock("job"));
    dead.read().fixed_lease(secs(1)).lock().await.unwrap().detach().await.unwrap();
    let guard = reader.read().ttl(secs(60)).lock().await.unwrap();
    let _waiting = tokio::spawn(async move { writer.write().lock().await });
    sleep(ms(100)).await;
    guard.extend(secs(60)).await.unwrap();
    sleep(secs(5)).await;
    guard.release().await.unwrap();
    assert!(reader.read().try_lock().await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_set_of_names_waits_on_when_one_poll_of_another_task_fails() {
    let database = MemoryStore::new();
    let (store, client) = process(&database);
    let guard = database.client().mutex("a").lock().await.unwrap();
    let mutex = client.mutex("a");
    tokio::spawn(async move { mutex.lock().await.map(drop) });
    sleep(secs(3)).await;
    store.inject_after(0, Fault::Fail(Failure::Transient));
    let before = store.usage().requests;
    while store.usage().requests == before {
        sleep(ms(1)).await;
    }
    sleep(ms(10)).await;
    let both = client.lock_all(["a", "b"]);
    let (taken, _) = tokio::join!(biased; both.lock(), guard.release());
    drop(taken.unwrap());
}

#[tokio::test(start_paused = true)]
async fn two_internal_errors_do_not_leave_a_commit_unknown() {
    let (store, client) = process(&MemoryStore::new());
    let guard = client.mutex("job").lock().await.unwrap();
    store.inject_after(0, Fault::Fail(Failure::Internal));
    store.inject_after(2, Fault::Fail(Failure::Internal));
    let result = guard.transact(write).await;
    assert_matches!(result, Err(Error::Unavailable(_)));
    assert_eq!(client.get(&key()).await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_pause_while_asking_after_a_commit_does_not_leave_it_unknown() {
    let (store, client) = process(&MemoryStore::new());
    let guard = client.mutex("job").lock().await.unwrap();
    store.inject_after(0, Fault::LoseReply);
    store.inject_after(1, Fault::PauseBefore(secs(60)));
    guard.transact(write).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn duplicates_in_one_client_take_over_from_a_failed_attempt_in_the_order_they_came() {
    let (scope, order) =
        (process(&MemoryStore::new()).1.idempotency("jobs"), Arc::new(Mutex::new(Vec::new())));
    let deliver = |number: u64| {
        let (operation, order) = (scope.key::<()>("job"), order.clone());
        tokio::spawn(async move {
            sleep(ms(number * 10)).await;
            let Ok(Begun::Run(attempt)) = operation.begin(IfInterrupted::Refuse).await else { return };
            order.lock().push(number);
            sleep(ms(100)).await;
            attempt.fail().await.unwrap();
        })
    };
    join_all((0..6).map(deliver)).await;
    assert_eq!(*order.lock(), [0, 1, 2, 3, 4, 5]);
}

#[tokio::test(start_paused = true)]
async fn a_set_of_names_with_a_fixed_lease_survives_a_pause_at_any_request() {
    for request in 0..20 {
        for pause in [Fault::PauseBefore(secs(3)), Fault::PauseAfter(secs(3))] {
            let database = MemoryStore::new();
            let (store, client) = process(&database);
            database.client().mutex("b").fixed_lease(ms(100)).lock().await.unwrap().detach().await.unwrap();
            store.inject_after(request, pause);
            let taken = client.lock_all(["a", "b"]).fixed_lease(secs(1)).lock().await;
            assert!(taken.as_ref().is_ok_and(Guard::is_held), "{pause:?} at request {request}: {taken:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn detaching_a_guard_that_a_sibling_found_revoked_is_a_loss() {
    let database = MemoryStore::new();
    let reader = process(&database).1.rw_lock("job").read();
    let (first, second) = (reader.lock().await.unwrap(), reader.lock().await.unwrap());
    database.client().force_release("job").await.unwrap();
    assert_matches!(first.checkpoint(write).await, Err(Error::Lost { .. }));
    assert_matches!(second.detach().await, Err(Error::Lost { .. }));
}

#[tokio::test(start_paused = true)]
async fn lock_all_gives_the_store_time_to_answer_its_last_try() {
    let database = MemoryStore::new();
    let (store, client) = process(&database);
    let (busy, both) = (database.client().mutex("a").fixed_lease(secs(3)), client.lock_all(["a", "b"]));
    let _guard = busy.lock().await.unwrap();
    store.inject_with(|request| match request {
        Request::Commit([write]) if write.key.name() == Some("b") => Some(Fault::DelayRequest(secs(1))),
        _ => None,
    });
    both.lock_timeout(ms(3500)).await.unwrap().release().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_try_finds_out_that_a_handle_has_released_the_share_of_its_own_client() {
    let database = MemoryStore::new();
    let (lock, (store, other)) = (process(&database).1.rw_lock("job"), process(&database));
    let handle = lock.read().lock().await.unwrap().detach().await.unwrap();
    // It deletes the share, and does not get to clear the record.
    store.inject_with(|request| matches!(request, Request::Commit(_)).then_some(Fault::CrashAfter));
    tokio::spawn(async move { other.release(&handle).await });
    sleep(ms(20)).await;
    assert!(lock.write().try_lock().await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_behind_a_dead_one_notices_an_expired_permit() {
    let database = MemoryStore::new();
    let [(dead, ahead), (_, holders), (_, behind)] = [(); 3].map(|()| process(&database));
    for lease in [secs(3), secs(60)] {
        holders.semaphore("job", 2).fixed_lease(lease).lock().await.unwrap().detach().await.unwrap();
    }
    tokio::spawn(ahead.semaphore("job", 2).lock());
    sleep(ms(100)).await;
    dead.crash();
    drop(behind.semaphore("job", 2).lock_timeout(secs(7)).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_first_waiter_that_loses_every_race_shows_that_it_is_alive() {
    let database = MemoryStore::new();
    let [(_, writer), (store, loser), (_, behind)] = [(); 3].map(|()| process(&database));
    writer.mutex("job").fixed_lease(secs(10)).lock().await.unwrap().detach().await.unwrap();
    let first = tokio::spawn(loser.rw_lock("job").read().lock_timeout(secs(15)));
    sleep(secs(1)).await;
    store.inject_with(|request| match request {
        Request::Commit(writes) if writes.iter().any(|write| write.key.parent().is_none()) => {
            Some(Fault::Fail(Failure::Conflict))
        }
        _ => None,
    });
    let second = behind.rw_lock("job").read().lock().await.unwrap();
    assert!(first.await.unwrap().unwrap().fence() <= second.fence());
}

#[tokio::test(start_paused = true)]
async fn an_attempt_whose_data_a_duplicate_has_changed_is_lost_and_no_conflict() {
    let database = MemoryStore::new();
    let [(store, paused), (_, other)] = [(); 2].map(|()| process(&database));
    let has_data = |writes: &[Write]| writes.iter().any(|write| write.key == key());
    let mut was_refused = false;
    // The pause comes while the client asks why its commit was refused.
    store.inject_with(move |request| match request {
        Request::Commit(writes) if has_data(writes) => {
            was_refused = true;
            Some(Fault::Fail(Failure::Conflict))
        }
        Request::Lookup(keys) if was_refused && keys == [key()] => Some(Fault::PauseBefore(secs(60))),
        _ => None,
    });
    let run = async |client: &Client| {
        let update = async |tx: &Transaction| tx.get(&key()).await.and(write(tx).await);
        client.idempotency("jobs").key::<()>("job").transact(update).await
    };
    let (first, second) = tokio::join!(run(&paused), async { sleep(secs(1)).then(|()| run(&other)).await });
    assert_matches!(first, Err(Error::Lost { .. }));
    assert!(!second.unwrap().is_replay());
}

#[tokio::test(start_paused = true)]
async fn a_reader_behind_a_writer_that_has_given_up_is_not_taken_for_dead() {
    let database = MemoryStore::new();
    let [(_, holder), (_, quitter), (slow, reader), (last, writer)] = [(); 4].map(|()| process(&database));
    let _guard = holder.rw_lock("job").read().ttl(secs(600)).lock().await.unwrap();
    let quitting = tokio::spawn(quitter.mutex("job").lock_timeout(secs(10)));
    sleep(secs(1)).await;
    let reading = tokio::spawn(reader.rw_lock("job").read().lock());
    sleep(secs(1)).await;
    let writing = tokio::spawn(writer.mutex("job").lock());
    sleep(ms(7900)).await;

    // Only a write of the record can grant a ticket, so any other deletion drops it.
    let dropped = Arc::new(Mutex::new(Vec::new()));
    let seen = dropped.clone();
    last.inject_with(move |request| {
        if let Request::Commit(writes) = request
            && writes.iter().all(|write| write.key.parent().is_some())
        {
            seen.lock()
                .extend(writes.iter().filter(|write| write.entity.is_none()).map(|write| write.key.clone()));
        }
        None
    });
    slow.pause();
    sleep(ms(1500)).await;
    slow.resume();
    assert_matches!(quitting.await.unwrap(), Err(Error::Busy(_)));
    let granted = timeout(secs(3), reading).await.unwrap().unwrap().unwrap();
    assert!(granted.is_held() && !writing.is_finished());
    assert_eq!(*dropped.lock(), []);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_joins_the_queue_again_does_not_pass_one_that_came_meanwhile() {
    for gap in 0..12 {
        let database = MemoryStore::new();
        let [holder, twice, between] = [(); 3].map(|()| process(&database).1);
        holder.mutex("job").fixed_lease(secs(2)).lock().await.unwrap().detach().await.unwrap();
        let cancelled = tokio::spawn(twice.rw_lock("job").read().lock());
        sleep(secs(1)).await;
        let take = |client: &Client| {
            let mutex = client.mutex("job");
            tokio::spawn(async move { mutex.lock_timeout(secs(10)).await.unwrap().fence() })
        };
        let first = take(&between);
        sleep(ms(100)).await;
        cancelled.abort();
        sleep(ms(gap)).await;
        let second = take(&twice);
        assert!(first.await.unwrap() < second.await.unwrap(), "after {gap} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn every_join_of_the_queue_is_followed_by_a_listing() {
    let database = MemoryStore::new();
    let _guard = database.client().mutex("job").ttl(secs(600)).lock().await.unwrap();
    let (store, client) = process(&database);
    // The tickets that the client has written, and how many of them it had when it last listed.
    let seen = Arc::new(Mutex::new((Vec::new(), 0)));
    let watched = seen.clone();
    store.inject_with(move |request| {
        let (tickets, listed) = &mut *watched.lock();
        match request {
            Request::Commit(writes) => {
                for write in writes.iter().filter(|write| write.entity.is_some()) {
                    let is_share = write.key.name().is_some_and(|name| name.contains("-seat"));
                    if write.key.parent().is_some() && !is_share && !tickets.contains(&write.key) {
                        tickets.push(write.key.clone());
                    }
                }
            }
            Request::Scan(_) => *listed = tickets.len(),
            Request::Lookup(_) => {}
        }
        None
    });
    let lock = client.rw_lock("job");
    let waits = [lock.read(), lock.write()].map(|lock| tokio::spawn(lock.lock()));
    for (joins, wait) in (1..).zip(waits) {
        sleep(ms(100)).await;
        let (tickets, listed) = seen.lock().clone();
        assert_eq!((tickets.len(), listed), (joins, joins), "{tickets:?}");
        wait.abort();
    }
}

#[tokio::test(start_paused = true)]
async fn a_loader_whose_claims_all_expire_on_arrival_has_lost_nothing() {
    let (store, client) = process(&MemoryStore::new());
    store.inject_with(|request| matches!(request, Request::Commit(_)).then(|| Fault::PauseAfter(secs(60))));
    let cache = client.cache::<u32>("pages");
    let loaded = cache.get_with("one", secs(60), async || Ok::<_, Error>(1)).await;
    assert_matches!(&loaded, Err(Error::Unavailable(cause)) if cause.contains("longer lease"));
}
