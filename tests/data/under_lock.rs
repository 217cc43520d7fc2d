//! The client's writes inside a lock's `run` land only while the lock is held.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::idempotency::IfInterrupted;
use datastore_lock::schedule::{IfMissed, Timetable};
use datastore_lock::testing::{Failure, Fault, FaultyStore, MemoryStore, Request};
use datastore_lock::{Client, Error, Guard, Transaction};
use futures_util::future::{LocalBoxFuture, try_join_all};
use futures_util::{FutureExt, TryFutureExt};
use tokio::runtime::Handle;
use tokio::time::sleep;

use crate::support::{Target, on_all_stores};
use crate::{Item, is_invalid, item, key, price};

const LONG: Duration = Duration::from_mins(10);

on_all_stores!(
    writes_land_while_the_lock_is_held_and_not_after,
    every_lock_around_a_write_is_checked,
    blocking_work_is_checked_against_its_own_lock_and_its_callers,
    writes_side_by_side_all_land,
    only_the_work_and_its_own_client_are_checked,
    transact_under_is_checked_against_the_lock_that_it_re_enters,
);

const WRITES: [&str; 5] = ["put", "put_many", "save", "delete", "delete_many"];

/// Changes the item "a" in one of the ways of `WRITES`, and gives the price that it then has.
fn write<'a>(client: &'a Client, how: &str) -> LocalBoxFuture<'a, Result<Option<u32>, Error>> {
    let a = Item { key: key("a"), price: 1 };
    match how {
        "put" => client.put(item("a", 1)).map_ok(|()| Some(1)).boxed_local(),
        "put_many" => client.put_many([item("a", 1), item("b", 1)]).map_ok(|()| Some(1)).boxed_local(),
        "save" => async move { client.save(&a.key, &a).await.map(|()| Some(1)) }.boxed_local(),
        "delete" => async move { client.delete(&a.key).await.map(|()| None) }.boxed_local(),
        _ => async move { client.delete_many(&[a.key, key("b")]).await.map(|()| None) }.boxed_local(),
    }
}

#[track_caller]
fn is_lost<T: std::fmt::Debug>(result: Result<T, Error>, lock: &str) {
    assert_matches!(&result, Err(Error::Lost { name, .. }) if name == lock, "{lock}");
}

async fn writes_land_while_the_lock_is_held_and_not_after(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    for how in WRITES {
        other.put(item("a", 7)).await.unwrap();
        let work = async |guard: &Guard| {
            assert_eq!(write(&client, how).await.unwrap(), price(&other, "a").await, "{how}");
            assert_eq!(other.status("x").await?.holders[0].fence, guard.fence());
            other.force_release("x").await?;
            other.put(item("a", 7)).await?;
            write(&client, how).await
        };
        // Unlike `run`, `scope` does not stop the work, so the error is the write's own.
        let guard = client.mutex("x").ttl(LONG).lock().await.unwrap();
        is_lost(guard.scope(work(&guard)).await, "x");
        assert_eq!(price(&other, "a").await, Some(7), "{how}");
    }
}

/// Inside `run`, the loss can stop the work before the write has reported it.
#[track_caller]
fn is_stopped<T: std::fmt::Debug>(result: Result<T, Error>) {
    assert_matches!(result, Err(Error::Lost { .. } | Error::OutcomeUnknown(_)));
}

async fn every_lock_around_a_write_is_checked(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    for lost in ["leader", "all/1", "all/2", "read", "permit"] {
        let name = |name: &str| format!("{lost}: {name}");
        let locks = [
            client.election(name("leader")).candidate("me"),
            client.lock_all([name("all/1"), name("all/2")]),
            client.rw_lock(name("read")).read(),
            client.mutex(name("leader")),
            client.semaphore(name("permit"), 2),
        ];
        let mut work = async {
            client.put(item("a", 1)).await.unwrap();
            other.force_release(&name(lost)).await?;
            client.put(item("a", 2)).await
        }
        .boxed_local();
        for lock in locks.into_iter().rev() {
            work = lock.ttl(LONG).run(async move |_| work.await).boxed_local();
        }
        is_stopped(work.await);
        assert_eq!(price(&other, "a").await, Some(1), "{lost}");
    }
}

async fn blocking_work_is_checked_against_its_own_lock_and_its_callers(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    for lost in ["own", "outer"] {
        let (writer, rival, runtime) = (client.clone(), other.clone(), Handle::current());
        let work = move |_: &Guard| {
            runtime.block_on(async {
                writer.put(item("a", 1)).await.unwrap();
                rival.force_release(lost).await?;
                writer.put(item("a", 2)).await
            })
        };
        let outer = client.mutex("outer").ttl(LONG).lock().await.unwrap();
        is_lost(outer.scope(client.mutex("own").ttl(LONG).run_blocking(work)).await, lost);
        assert_eq!(price(&other, "a").await, Some(1), "{lost}");
    }
}

async fn writes_side_by_side_all_land(target: Target) {
    let client = target.client().await;
    let (both, permits) = (client.lock_all(["x", "y"]).ttl(LONG), client.semaphore("s", 3).ttl(LONG));
    let each = async |number: u32| {
        let (name, shared) = (number.to_string(), Item { key: key("shared"), price: number });
        let put = || client.put(item(&name, number));
        match number % 3 {
            0 => put().await?,
            1 => client.mutex("y").run(async |_| put().await).await?,
            _ => permits.run(async |_| put().await).await?,
        }
        client.save(&shared.key, &shared).await
    };
    both.run(async |_| permits.run(async |_| try_join_all((0..9).map(each)).await).await).await.unwrap();
    for number in 0..9 {
        assert_eq!(price(&client, &number.to_string()).await, Some(number));
    }
    assert!(price(&client, "shared").await.is_some());
}

async fn only_the_work_and_its_own_client_are_checked(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    let guard = client.mutex("x").ttl(LONG).lock().await.unwrap();
    other.force_release("x").await.unwrap();
    client.put(item("beside", 1)).await.unwrap();
    let work = async {
        other.put(item("other", 1)).await.unwrap();
        let client = client.clone();
        tokio::spawn(async move { client.put(item("spawned", 1)).await }).await.unwrap().unwrap();
    };
    guard.scope(work).await;
    for name in ["beside", "other", "spawned"] {
        assert_eq!(price(&other, name).await, Some(1));
    }
    let mutex = client.mutex("y");
    let inside_transaction = async |_: &Transaction| client.put(item("a", 1)).await;
    is_invalid(mutex.run(async |_| mutex.transact(inside_transaction).await).await, "inside a transaction");
}

async fn transact_under_is_checked_against_the_lock_that_it_re_enters(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    let (mutex, pay) = (client.mutex("x").ttl(LONG), client.idempotency("pay"));
    let set = |price: u32| {
        pay.key(price.to_string()).transact_under(&mutex, async move |tx| {
            tx.put(item("a", price));
            Ok::<_, Error>(())
        })
    };
    let work = async |_: &Guard| {
        set(1).await.unwrap();
        other.force_release("x").await?;
        set(2).await
    };
    is_stopped(mutex.run(work).await);
    assert_eq!((price(&other, "a").await, pay.status("2").await.unwrap()), (Some(1), None));
}

/// Gives `fault` to the next commit that writes an item.
fn at_next_write(store: &FaultyStore, fault: Fault) {
    let mut fault = Some(fault);
    store.inject_with(move |request| {
        fault.take_if(|_| matches!(request, Request::Commit(all) if all.iter().any(|it| it.key == key("a"))))
    });
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_is_paused_does_not_overwrite_its_successors_data() {
    // The write is sent after the pause, or is on its way during it.
    for fault in [Fault::PauseBefore(LONG), Fault::DelayRequest(LONG)] {
        for how in WRITES {
            let memory = MemoryStore::new();
            let (store, other) = (FaultyStore::new(memory.clone()), memory.client());
            let client = store.client();
            other.put(item("a", 7)).await.unwrap();
            at_next_write(&store, fault);
            let holder = client.mutex("x").run(async |_| write(&client, how).await);
            let successor = async {
                sleep(Duration::from_secs(1)).await;
                store.pause();
                other.mutex("x").run(async |_| other.put(item("a", 8)).await).await.unwrap();
                sleep(LONG).await;
                store.resume();
            };
            is_stopped(tokio::join!(store.run(holder), successor).0.unwrap());
            sleep(LONG).await;
            assert_eq!(price(&other, "a").await, Some(8), "{how}, {fault:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_scheduled_jobs_writes_are_checked_against_the_schedules_lock() {
    let memory = MemoryStore::new();
    let (client, other) = (memory.client(), memory.client());
    let schedule = client.schedule("job", Timetable::cron("* * * * *", "UTC").unwrap(), IfMissed::RunLatest);
    let job = async |_| {
        client.put(item("a", 1)).await?;
        other.force_release("dslock-schedule/job").await?;
        client.put(item("a", 2)).await
    };
    schedule.run_until(sleep(LONG), IfInterrupted::Refuse, job).await.unwrap();
    assert_eq!(price(&other, "a").await, Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_write_lands_once_whatever_becomes_of_its_request() {
    let late = Duration::from_secs(20);
    for fault in [Fault::LoseReply, Fault::LoseRequest, Fault::LandLate(late), Fault::Fail(Failure::Conflict)]
    {
        for how in WRITES {
            let store = FaultyStore::new(MemoryStore::new());
            let client = store.client();
            client.put(item("a", 7)).await.unwrap();
            at_next_write(&store, fault);
            let work = async |_: &Guard| {
                assert_eq!(write(&client, how).await?, price(&client, "a").await);
                client.put(item("a", 8)).await?;
                sleep(late * 2).await;
                Ok::<_, Error>(())
            };
            client.mutex("x").run(work).await.unwrap();
            assert_eq!(price(&client, "a").await, Some(8), "{how}, {fault:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_save_starts_again_if_the_entity_changes_and_keeps_that_change() {
    let memory = MemoryStore::new();
    let (store, other) = (FaultyStore::new(memory.clone()), memory.client());
    let client = store.client();
    at_next_write(&store, Fault::DelayRequest(Duration::from_secs(2)));
    let meddle =
        sleep(Duration::from_secs(1)).then(|()| other.put(item("a", 7).set("colour", "red").clone()));
    tokio::try_join!(client.mutex("x").run(async |_| write(&client, "save").await), meddle).unwrap();
    assert_eq!(other.get(&key("a")).await.unwrap().as_ref(), Some(&*item("a", 1).set("colour", "red")));
}

#[tokio::test(start_paused = true)]
async fn a_long_queue_of_writes_does_not_cost_the_lease() {
    let store = FaultyStore::new(MemoryStore::new());
    store.set_latency(Duration::from_millis(20)..=Duration::from_millis(30));
    let client = store.client();
    let puts = || try_join_all((0..200).map(|number| client.put(item("a", number))));
    client.lock_all(["x", "y"]).ttl(Duration::from_secs(1)).run(async |_| puts().await).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_put_is_one_request_and_a_save_two_and_the_size_limit_is_the_same() {
    let store = FaultyStore::new(MemoryStore::new());
    let client = store.client();
    let large =
        |count| (0..count).map(|n: u32| item(&n.to_string(), n).set("text", "x".repeat(1_000_000)).clone());
    let work = async |_: &Guard| {
        for (how, requests) in [("put", 1), ("put_many", 1), ("save", 2), ("delete", 1)] {
            let before = store.usage().requests;
            write(&client, how).await?;
            assert_eq!(store.usage().requests - before, requests, "{how}");
        }
        is_invalid(client.put_many(large(8)).await, "the limit is");
        client.put_many([]).await?;
        client.put_many(large(7)).await
    };
    client.mutex("x").run(work).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_read_and_a_save_inside_run_can_be_spawned_and_lose_no_update() {
    let memory = MemoryStore::new();
    memory.client().put(item("a", 0)).await.unwrap();
    let raise = async |client: Client| {
        let work = async |_: &Guard| {
            let mut a = client.get_as::<Item>(&key("a")).await?.unwrap();
            a.price += 1;
            sleep(Duration::from_millis(10)).await;
            client.save(&a.key, &a).await
        };
        client.mutex("x").run(work).await.unwrap();
    };
    try_join_all((0..5).map(|_| tokio::spawn(raise(memory.client())))).await.unwrap();
    assert_eq!(price(&memory.client(), "a").await, Some(5));
}
