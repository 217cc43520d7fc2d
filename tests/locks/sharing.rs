//! Read-write locks, semaphores, sets of names and elections.

use std::assert_matches;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use datastore_lock::testing::MemoryStore;
use datastore_lock::{Error, Guard, Key, Mode};
use futures_util::StreamExt;
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::support::{Target, on_all_stores, on_emulators};
use crate::{LONG, add_points, points, secs, until_waiting, wait_for, within_lease};

on_all_stores!(
    readers_share_and_queue_behind_a_writer,
    a_semaphore_admits_its_size_and_no_more,
    a_crashed_permit_comes_back,
    clients_that_disagree_on_the_size_get_an_error,
    transfers_in_opposite_orders_neither_deadlock_nor_lose_money,
    lock_all_holds_nothing_while_it_waits,
    observers_see_each_leader,
);

async fn readers_share_and_queue_behind_a_writer(target: Target) {
    let (one, two, three) = (target.client().await, target.client().await, target.client().await);
    let readers =
        join_all([&one, &one, &two].map(async |client| client.rw_lock("x").read().lock().await.unwrap()))
            .await;
    let writer = wait_for(three.rw_lock("x").write());
    until_waiting(&one, "x", 1).await;
    assert!(one.rw_lock("x").read().try_lock().await.unwrap().is_none());
    let late_readers = [wait_for(two.rw_lock("x").read()), wait_for(two.rw_lock("x").read())];
    until_waiting(&one, "x", 2).await;

    drop(readers);
    let writer = writer.await.unwrap();
    assert!(late_readers.iter().all(|reader| !reader.is_finished()));
    writer.release().await.unwrap();
    assert!(join_all(late_readers).await.iter().all(|reader| reader.as_ref().unwrap().is_held()));
}

async fn a_semaphore_admits_its_size_and_no_more(target: Target) {
    let clients = join_all((0..3).map(|_| target.client())).await;
    let tries =
        clients.iter().cycle().take(9).map(async |client| client.semaphore("x", 4).try_lock().await.unwrap());
    assert_eq!(join_all(tries).await.iter().flatten().count(), 4);

    let inside = AtomicU32::new(0);
    let work = async |_: &Guard| {
        assert!(inside.fetch_add(1, SeqCst) < 4);
        sleep(secs(0.02)).await;
        inside.fetch_sub(1, SeqCst);
        Ok::<_, Error>(())
    };
    join_all(
        clients
            .iter()
            .cycle()
            .take(30)
            .map(async |client| client.semaphore("x", 4).run(&work).await.unwrap()),
    )
    .await;
}

async fn a_crashed_permit_comes_back(target: Target) {
    let client = target.client().await;
    let live = client.semaphore("x", 2).lock().await.unwrap();
    within_lease(target.client().await.semaphore("x", 2), secs(2.0), Guard::detach).await;
    let second = client.semaphore("x", 2).lock_timeout(secs(60.0)).await.unwrap();
    assert!(live.is_held() && second.is_held());
}

async fn clients_that_disagree_on_the_size_get_an_error(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    let guard = client.semaphore("x", 8).lock().await.unwrap();
    for lock in
        [other.semaphore("x", 4), other.mutex("x"), client.semaphore("x", 9), other.lock_all(["w", "x"])]
    {
        let error = lock.lock().await.unwrap_err();
        assert_matches!(&error, Error::Mismatch { in_use: Mode::Permit(8), .. });
        assert!(error.is_retryable() && error.to_string().contains("semaphore of size 8"), "{error}");
    }
    guard.release().await.unwrap();
    other.semaphore("x", 4).lock().await.unwrap().release().await.unwrap();
}

async fn transfers_in_opposite_orders_neither_deadlock_nor_lose_money(target: Target) {
    let account = |name| Key::new("Account", name);
    let transfers = async |(from, to, amount): (&'static str, &'static str, i64)| {
        let both = target.client().await.lock_all([from, to]);
        for _ in 0..8 {
            let transfer = async |tx: &_| {
                add_points(tx, &account(from), -amount).await?;
                add_points(tx, &account(to), amount).await
            };
            both.transact(transfer).await.unwrap();
        }
    };
    join_all([("a", "b", 1), ("b", "a", 10), ("b", "c", 100), ("c", "a", 1000)].map(transfers)).await;
    let client = target.client().await;
    let balances = join_all(["a", "b", "c"].map(async |name| points(&client, &account(name)).await)).await;
    assert_eq!(balances, [8 * 1009, 8 * -109, 8 * -900]);
}

async fn lock_all_holds_nothing_while_it_waits(target: Target) {
    let (client, other) = (target.client().await, target.client().await);
    let busy = client.mutex("b").ttl(LONG).lock().await.unwrap();
    assert!(other.lock_all(["a", "b"]).try_lock().await.unwrap().is_none());
    let waiter = wait_for(other.lock_all(["c", "b", "a", "a"]));
    until_waiting(&client, "b", 1).await;
    client.lock_all(["a", "c"]).try_lock().await.unwrap().unwrap().release().await.unwrap();
    busy.release().await.unwrap();
    let all = waiter.await.unwrap();
    assert_eq!(Some(all.fence()), all.fence_of("c"));
    assert_eq!(client.list("").count().await, 3);
}

async fn observers_see_each_leader(target: Target) {
    let (one, two) = (target.client().await.election("x"), target.client().await.election("x"));
    let mut leaders = target.client().await.election("x").observe().map(Result::unwrap);
    assert_eq!(leaders.next().await.unwrap(), None);
    let first = one.campaign("10.0.0.1").await.unwrap();
    assert_eq!(leaders.next().await.unwrap().unwrap().value, "10.0.0.1");

    let second = wait_for(two.candidate("10.0.0.2"));
    one.resign(first).await.unwrap();
    let second = second.await.unwrap();
    let leader = leaders.next().await.unwrap().unwrap();
    assert_eq!((&*leader.value, leader.fence), ("10.0.0.2", second.fence()));
    two.resign(second).await.unwrap();
    assert_eq!(leaders.next().await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn lock_all_is_not_starved_by_names_that_are_never_free_together() {
    let store = MemoryStore::new();
    for name in ["a", "a", "b", "b"] {
        let mutex = store.client().mutex(name);
        tokio::spawn(async move {
            while mutex
                .run(async |_| {
                    sleep(secs(0.1)).await;
                    Ok::<_, Error>(())
                })
                .await
                .is_ok()
            {}
        });
    }
    sleep(secs(1.0)).await;
    assert!(store.client().lock_all(["b", "a"]).lock_timeout(secs(10.0)).await.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn a_reader_follows_a_writer_that_gives_up_whatever_the_mark_last_named() {
    let store = MemoryStore::new();
    let first = store.client().mutex("x").lock().await.unwrap();
    let holder = wait_for(store.client().rw_lock("x").read().ttl(LONG));
    sleep(secs(5.0)).await;
    // The reader lets itself in, and leaves a mark in case others follow.
    first.release().await.unwrap();
    let _holder = holder.await.unwrap();
    let writer = tokio::spawn(store.client().mutex("x").lock_timeout(secs(10.0)));
    sleep(secs(1.0)).await;
    let reader = wait_for(store.client().rw_lock("x").read());
    assert!(writer.await.unwrap().is_err());
    assert!(tokio::time::timeout(secs(2.0), reader).await.unwrap().unwrap().is_held());
}

on_emulators!(lock_all_is_one_request_when_the_names_are_free);
async fn lock_all_is_one_request_when_the_names_are_free(target: Target) {
    let proxy = target.proxy();
    let client = target.through(&proxy).client().await;
    let guard =
        client.lock_all((0..20).map(|number| format!("name {number}"))).ttl(LONG).lock().await.unwrap();
    assert_eq!(proxy.take_counts().requests(), 1);
    guard.release().await.unwrap();
    assert_eq!(proxy.take_counts().requests(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_permit_that_is_released_beside_another_serves_out_its_minimum_hold() {
    let store = MemoryStore::new();
    let semaphore = || store.client().semaphore("x", 2);
    let _other = semaphore().lock().await.unwrap();
    semaphore().hold_at_least(secs(60.0)).lock().await.unwrap().release().await.unwrap();
    sleep(secs(58.0)).await;
    assert!(semaphore().try_lock().await.unwrap().is_none());
    drop(semaphore().lock_timeout(secs(4.0)).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_permit_that_was_granted_to_a_cancelled_call_has_no_minimum_hold() {
    let store = MemoryStore::new();
    let semaphore = || store.client().semaphore("x", 2);
    let _other = semaphore().lock().await.unwrap();
    let mut call = Box::pin(semaphore().hold_at_least(secs(60.0)).lock());
    assert!(futures_util::FutureExt::now_or_never(&mut call).is_none());
    sleep(secs(1.0)).await;
    assert_eq!(store.client().status("x").await.unwrap().holders.len(), 2);
    drop(call);
    sleep(secs(1.0)).await;
    assert!(semaphore().try_lock().await.unwrap().is_some());
}
