//! First come, first served.

use std::sync::{Arc, Mutex};

use datastore_lock::testing::MemoryStore;
use datastore_lock::{Client, Error, Lock};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::support::{Target, eventually, on_all_stores, on_emulators};
use crate::{LONG, secs, until_waiting, wait_for};

on_all_stores!(
    clients_are_served_in_order,
    a_busy_client_takes_turns_with_another,
    a_try_does_not_jump_the_queue,
    waiters_do_not_extend_the_lease
);

/// Holds `lock` for 10 ms, and adds `number` to `order`.
async fn take_turn(lock: Lock, order: Arc<Mutex<Vec<usize>>>, number: usize) -> Result<(), Error> {
    let guard = lock.lock().await?;
    order.lock().unwrap().push(number);
    sleep(secs(0.01)).await;
    guard.release().await
}

async fn clients_are_served_in_order(target: Target) {
    let client = target.client().await;
    let guard = client.mutex("x").ttl(LONG).lock().await.unwrap();
    let (order, mut tasks) = (Arc::new(Mutex::new(Vec::new())), Vec::new());
    for number in 0..6 {
        let (mutex, order) = (target.client().await.mutex("x"), order.clone());
        tasks.push(tokio::spawn(take_turn(mutex, order, number)));
        until_waiting(&client, "x", number + 1).await;
    }
    guard.release().await.unwrap();
    join_all(tasks).await.into_iter().for_each(|task| task.unwrap().unwrap());
    assert_eq!(*order.lock().unwrap(), [0, 1, 2, 3, 4, 5]);
}

async fn a_busy_client_takes_turns_with_another(target: Target) {
    let (busy, other) = (target.client().await, target.client().await);
    let guard = busy.mutex("x").ttl(LONG).lock().await.unwrap();
    let mut own: Vec<_> = (0..5).map(|_| wait_for(busy.mutex("x"))).collect();
    until_waiting(&busy, "x", 1).await;
    let outsider = wait_for(other.mutex("x"));
    until_waiting(&busy, "x", 2).await;

    guard.release().await.unwrap();
    let (first, _, rest) = futures_util::future::select_all(own).await;
    own = rest;
    first.unwrap().release().await.unwrap();
    let _second = outsider.await.unwrap();
    assert!(own.iter().all(|task| !task.is_finished()));
}

async fn a_try_does_not_jump_the_queue(target: Target) {
    let client = target.client().await;
    let guard = client.mutex("x").ttl(LONG).lock().await.unwrap();
    let waiter = wait_for(target.client().await.mutex("x"));
    until_waiting(&client, "x", 1).await;
    guard.release().await.unwrap();
    assert!(client.mutex("x").try_lock().await.unwrap().is_none());
    drop(waiter.await.unwrap());
}

async fn waiters_do_not_extend_the_lease(target: Target) {
    let client = target.client().await;
    let _guard = client.mutex("x").fixed_lease(LONG).lock().await.unwrap();
    let before = client.status("x").await.unwrap().holders;
    sleep(secs(0.05)).await;
    let _waiter = wait_for(target.client().await.mutex("x"));
    until_waiting(&client, "x", 1).await;
    assert_eq!(client.status("x").await.unwrap().holders, before);
}

#[tokio::test(start_paused = true)]
async fn tasks_of_one_client_are_served_in_order() {
    let client = Client::in_memory();
    let order = Mutex::new(Vec::new());
    let mutex = client.mutex("x");
    let task = async |number| {
        mutex
            .run(async |_| {
                order.lock().unwrap().push(number);
                Ok::<_, Error>(())
            })
            .await
            .unwrap()
    };
    join_all((0..25).map(task)).await;
    assert_eq!(*order.lock().unwrap(), (0..25).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn a_queue_of_many_listings_is_served_in_order() {
    let store = MemoryStore::new();
    let guard = store.client().mutex("x").ttl(LONG).lock().await.unwrap();
    let (order, mut tasks) = (Arc::new(Mutex::new(Vec::new())), Vec::new());
    for number in 0..262 {
        let (mutex, order) = (store.client().mutex("x"), order.clone());
        tasks.push(tokio::spawn(take_turn(mutex, order, number)));
        sleep(secs(0.002)).await;
    }
    assert_eq!(store.client().status("x").await.unwrap().waiters.len(), 262);
    guard.release().await.unwrap();
    join_all(tasks).await.into_iter().for_each(|task| task.unwrap().unwrap());
    assert_eq!(*order.lock().unwrap(), (0..262).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_behind_a_long_hold_is_granted_within_a_second() {
    let store = MemoryStore::new();
    for hold in [5.0, 5.2, 5.4, 61.0] {
        let guard = store.client().mutex("x").lock().await.unwrap();
        let waiter = wait_for(store.client().mutex("x"));
        sleep(secs(hold)).await;
        guard.release().await.unwrap();
        let released = Instant::now();
        waiter.await.unwrap().release().await.unwrap();
        assert!(released.elapsed() < secs(1.0));
    }
}

on_emulators!(live_waiters_between_dead_ones_are_all_served, many_waiting_tasks_read_no_more_than_one);

async fn live_waiters_between_dead_ones_are_all_served(target: Target) {
    let (client, proxy) = (target.client().await, target.proxy());
    let guard = client.mutex("x").ttl(LONG).lock().await.unwrap();
    let (mut live, mut dead) = (Vec::new(), Vec::new());
    for number in 0..12 {
        let (route, tasks) =
            if number % 4 == 3 { (target.clone(), &mut live) } else { (target.through(&proxy), &mut dead) };
        tasks.push(wait_for(route.client().await.mutex("x").owner(format!("waiter {number}"))));
        until_waiting(&client, "x", number + 1).await;
    }
    proxy.cut();
    dead.iter().for_each(|task| task.abort());
    // One that has only just been heard of would be handed the lock.
    sleep(secs(3.0)).await;
    guard.release().await.unwrap();

    // Each ticket's window depends on its round trip, so only paused time shows that all go at once.
    futures_util::future::join_all(
        live.into_iter().map(async |task| task.await.unwrap().release().await.unwrap()),
    )
    .await;
    let status = client.status("x").await.unwrap();
    assert!(status.waiters.is_empty() && !status.is_held(), "{status:?}");
}

async fn many_waiting_tasks_read_no_more_than_one(target: Target) {
    let (client, proxy) = (target.client().await, target.proxy());
    let _guard = client.mutex("x").ttl(LONG).lock().await.unwrap();
    let other = target.through(&proxy).client().await;
    let _tasks: Vec<_> = (0..200).map(|_| wait_for(other.mutex("x"))).collect();
    until_waiting(&client, "x", 1).await;
    proxy.next_request().await;
    // Polls slow down as a wait goes on.
    sleep(secs(2.0)).await;
    let started = Instant::now();
    proxy.take_counts();
    eventually("three polls", async || proxy.counts().lookups >= 3 && started.elapsed() >= secs(3.0)).await;
    let counts = proxy.counts();
    assert!(
        counts.commits == 0 && counts.lookups as f64 <= 2.0 * started.elapsed().as_secs_f64(),
        "{counts:?}"
    );
}
