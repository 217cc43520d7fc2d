//! Callers that could get in each other's way, on memory with latency and faults.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::testing::{Failure, Fault, FaultyStore, MemoryStore, Range, Request, Scope, Store};
use datastore_lock::{Client, Error, Lock};
use tokio::time::{sleep, timeout};

use crate::support::eventually;
use crate::{LONG, add_points, points, secs, user, wait_for};

/// A process whose requests take about `round_trip` milliseconds.
fn process(store: &MemoryStore, seed: u64, round_trip: u64) -> (FaultyStore, Client) {
    let process = FaultyStore::with_seed(store.clone(), seed);
    process.set_latency(Duration::from_micros(round_trip * 450)..=Duration::from_micros(round_trip * 550));
    let client = process.client();
    (process, client)
}

/// Has `tasks` take `lock` again and again, each time for `hold` seconds.
fn keep_busy(lock: &Lock, tasks: usize, hold: f64) {
    for lock in vec![lock.clone(); tasks] {
        tokio::spawn(async move {
            while let Ok(guard) = lock.lock().await {
                sleep(secs(hold)).await;
                guard.release().await.unwrap();
            }
        });
    }
}

fn fail_the_data_commit(process: &FaultyStore, fault: Fault) {
    let mut fault = Some(fault);
    process.inject_with(move |request| match request {
        Request::Commit(writes) if writes.iter().any(|write| write.key == user()) => fault.take(),
        _ => None,
    });
}

#[tokio::test(start_paused = true)]
async fn a_distant_client_gets_its_turn_among_busy_ones() {
    let busy_ways: [fn(&Client) -> Lock; 2] =
        [|client| client.mutex("x"), |client| client.rw_lock("x").read()];
    for (seed, busy) in (0..).step_by(100).zip(busy_ways) {
        for (clients, tasks, round_trip) in [(1, 4, 20), (1, 4, 150), (6, 1, 150), (3, 3, 60)] {
            let store = MemoryStore::new();
            let processes: Vec<_> = (1..=clients).map(|number| process(&store, seed + number, 20)).collect();
            processes.iter().for_each(|(_, client)| keep_busy(&busy(client), tasks, 0.01));
            sleep(secs(2.0)).await;
            let turn = process(&store, seed, round_trip).1.mutex("x").lock_timeout(secs(6.0)).await;
            assert!(turn.is_ok(), "{seed}: {clients} clients of {tasks} tasks, {round_trip} ms: {turn:?}");
            processes.iter().for_each(|(process, _)| process.crash());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_crowd_that_arrives_at_once_is_served_for_little_more_than_a_few_are() {
    let requests_a_grant = async |clients| {
        let store = MemoryStore::new();
        let processes: Vec<_> = (0..clients).map(|seed| process(&store, seed, 20)).collect();
        let turns = processes.iter().map(async |(_, client)| {
            for _ in 0..3 {
                let guard = client.mutex("x").lock().await.unwrap();
                sleep(secs(0.01)).await;
                guard.release().await.unwrap();
            }
        });
        futures_util::future::join_all(turns).await;
        processes.iter().map(|(process, _)| process.usage().requests).sum::<u64>() / clients / 3
    };
    let (few, many) = (requests_a_grant(8).await, requests_a_grant(100).await);
    assert!(many <= few * 3, "{few} and {many}");
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_arrives_as_queued_readers_are_let_in_does_not_spin() {
    let store = MemoryStore::new();
    let writer = store.client().mutex("x").lock().await.unwrap();
    let _queued = [(); 2].map(|()| wait_for(store.client().rw_lock("x").read()));
    sleep(secs(5.0)).await;
    writer.release().await.unwrap();
    let process = FaultyStore::new(store);
    let mut requests = 0;
    process.inject_with(move |_| {
        requests += 1;
        (requests > 30).then_some(Fault::Fail(Failure::Denied))
    });
    assert!(process.client().rw_lock("x").read().lock().await.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn the_tickets_of_dead_clients_delay_nobody_later() {
    let store = MemoryStore::new();
    let holder = store.client().mutex("x").fixed_lease(secs(1.0)).lock().await.unwrap();
    let dead: Vec<_> = (0..100).map(|seed| process(&store, seed, 20)).collect();
    let _waiting: Vec<_> = dead.iter().map(|(_, client)| wait_for(client.mutex("x"))).collect();
    let tickets =
        Range { kind: "dslock_tickets".into(), scope: Scope::Children, limit: 1000, ..Range::default() };
    let count = async || store.scan(tickets.clone()).await.unwrap().entities.len();
    timeout(secs(1.0), eventually("tickets", async || count().await == 100)).await.unwrap();
    dead.iter().for_each(|(process, _)| process.crash());
    holder.lost().await;
    sleep(secs(60.0)).await;

    let mutex = process(&store, 100, 20).1.mutex("x");
    keep_busy(&mutex, 4, 0.01);
    for _ in 0..30 {
        drop(mutex.lock_timeout(secs(1.0)).await.unwrap());
    }
    // Nobody's query reaches back to them, so they are left to `gc` and the TTL policy.
    sleep(secs(600.0)).await;
    store.client().gc().run(|_| {}).await.unwrap();
    assert!(count().await <= 1);
}

#[tokio::test(start_paused = true)]
async fn dead_waiters_between_live_ones_are_dropped_all_at_once() {
    let store = MemoryStore::new();
    let guard = store.client().mutex("x").ttl(LONG).lock().await.unwrap();
    let (mut live, mut dead) = (Vec::new(), Vec::new());
    for number in 0..12 {
        let process = FaultyStore::new(store.clone());
        let task = wait_for(process.client().mutex("x").owner(number.to_string()));
        if number % 4 == 3 {
            live.push(task)
        } else {
            dead.push(process)
        }
        sleep(secs(0.1)).await;
    }
    dead.iter().for_each(FaultyStore::crash);
    sleep(secs(3.0)).await;
    guard.release().await.unwrap();

    let _first = timeout(secs(3.0), live.remove(0)).await.unwrap().unwrap();
    let waiters = store.client().status("x").await.unwrap().waiters;
    assert_eq!(waiters.iter().map(|waiter| &*waiter.owner).collect::<Vec<_>>(), ["7", "11"]);
}

#[tokio::test(start_paused = true)]
async fn a_distant_reader_renews_and_releases_among_busy_ones() {
    let store = MemoryStore::new();
    let (near, far) = (process(&store, 1, 20).1, process(&store, 2, 80).1);
    let guard = far.rw_lock("x").read().lock().await.unwrap();
    let handle = far.rw_lock("x").read().fixed_lease(LONG).lock().await.unwrap().detach().await.unwrap();
    keep_busy(&near.rw_lock("x").read(), 4, 0.005);
    sleep(secs(65.0)).await;
    timeout(secs(5.0), guard.release()).await.unwrap().unwrap();
    timeout(secs(5.0), far.release(&handle)).await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_distant_reader_shortens_its_lease_among_busy_ones() {
    let store = MemoryStore::new();
    let guard = process(&store, 2, 80).1.rw_lock("x").read().lock().await.unwrap();
    keep_busy(&process(&store, 1, 20).1.rw_lock("x").read(), 4, 0.005);
    sleep(secs(1.0)).await;
    timeout(secs(0.5), guard.extend(secs(2.0))).await.unwrap().unwrap();
    assert!(timeout(secs(10.0), guard.lost()).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_lease_with_a_fraction_of_a_millisecond_is_extended_and_renewed_as_any_other() {
    let (process, client) = process(&MemoryStore::new(), 1, 20);
    let (writer, reader) =
        (client.mutex("w").lock().await.unwrap(), client.rw_lock("x").read().lock().await.unwrap());
    for guard in [&writer, &reader] {
        timeout(secs(1.0), guard.extend(secs(3.0005))).await.unwrap().unwrap();
    }
    // Only a lease that is made shorter goes into a reader's record.
    process.inject_with(|request| match request {
        Request::Commit(writes) if writes.iter().any(|write| write.key.name() == Some("x")) => {
            Some(Fault::CrashBefore)
        }
        _ => None,
    });
    sleep(secs(10.0)).await;
    assert!(writer.is_held() && reader.is_held());
}

#[tokio::test(start_paused = true)]
async fn a_lost_reply_to_a_checkpoint_does_not_cost_the_lease() {
    let (process, client) = process(&MemoryStore::new(), 1, 20);
    fail_the_data_commit(&process, Fault::LoseReply);
    let mutex = client.mutex("x").ttl(secs(4.0));
    mutex
        .run(async |guard| guard.checkpoint(async |tx| add_points(tx, &user(), 1).await).await)
        .await
        .unwrap();
    assert_eq!(points(&client, &user()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn losing_the_lock_during_a_nested_commit_is_an_unknown_outcome() {
    let store = MemoryStore::new();
    let (process, client) = process(&store, 1, 20);
    let mutex = client.mutex("x").ttl(secs(4.0));
    let result = mutex
        .run(async |_| {
            let work = async |tx: &_| {
                add_points(tx, &user(), 1).await.map(|()| process.inject_with(|_| Some(Fault::LoseReply)))
            };
            mutex.transact(work).await
        })
        .await;
    assert_matches!(result, Err(Error::OutcomeUnknown(_)));
    assert_eq!(points(&store.client(), &user()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn lock_all_does_not_hold_up_the_renewal_of_one_name_while_another_is_slow() {
    let (process, client) = process(&MemoryStore::new(), 1, 20);
    let guard = client.mutex("a").ttl(secs(3.0)).lock().await.unwrap();
    fail_the_data_commit(&process, Fault::LoseReply);
    let (slow, both) = (client.mutex("b"), client.lock_all(["a", "b"]));
    tokio::spawn(async move { slow.transact(async |tx| add_points(tx, &user(), 1).await).await });
    sleep(secs(0.1)).await;
    assert!(both.try_lock().await.unwrap().is_none());
    sleep(secs(5.0)).await;
    assert!(guard.is_held());
}

#[tokio::test(start_paused = true)]
async fn lock_all_starts_a_fixed_lease_when_it_has_every_name() {
    let store = MemoryStore::new();
    keep_busy(&store.client().mutex("a"), 2, 0.9);
    keep_busy(&store.client().mutex("b"), 2, 8.0);
    sleep(secs(0.01)).await;
    let guard =
        store.client().lock_all(["a", "b"]).fixed_lease(secs(10.0)).lock_timeout(secs(120.0)).await.unwrap();
    assert!(guard.valid_for() > secs(9.5));
    sleep(secs(10.0)).await;
    assert!(!guard.is_held());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_behind_its_own_clients_guard_notices_a_force_release() {
    let store = MemoryStore::new();
    let mutex = store.client().mutex("x").fixed_lease(LONG);
    let (forced, waiter) = (mutex.lock().await.unwrap(), wait_for(mutex));
    sleep(secs(5.0)).await;
    store.client().force_release("x").await.unwrap();
    assert!(timeout(secs(1.0), waiter).await.unwrap().unwrap().is_held() && !forced.is_held());
}

#[tokio::test(start_paused = true)]
async fn a_guard_that_detaches_in_a_run_of_brief_holds_is_not_passed_on() {
    let mutex = process(&MemoryStore::new(), 1, 20).1.mutex("x");
    let first = mutex.lock().await.unwrap();
    let (second, third) = (wait_for(mutex.clone()), wait_for(mutex));
    sleep(secs(0.001)).await;
    drop(first);
    let second = second.await.unwrap();
    sleep(secs(0.03)).await;
    second.detach().await.unwrap();
    assert!(timeout(secs(20.0), third).await.is_err());
}

#[test]
fn a_commit_whose_runtime_shuts_down_does_not_wedge_the_name() {
    let runtime =
        || tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let (lasting, brief) = (runtime(), runtime());
    let (process, client) = lasting.block_on(async { process(&MemoryStore::new(), 1, 2) });
    let guard = lasting.block_on(client.mutex("x").ttl(LONG).lock()).unwrap();
    let (sent, was_sent) = tokio::sync::oneshot::channel();
    let mut sent = Some(sent);
    process.inject_with(move |request| match request {
        Request::Commit(writes) if writes.iter().any(|write| write.key == user()) => {
            sent.take()?.send(()).ok().map(|()| Fault::LoseRequest)
        }
        _ => None,
    });
    brief.block_on(async {
        tokio::select! {
            biased;
            sent = was_sent => sent.unwrap(),
            result = guard.transact(async |tx| add_points(tx, &user(), 1).await) => panic!("{result:?}"),
        }
    });
    drop(brief);
    assert!(lasting.block_on(client.mutex("x").lock_timeout(secs(60.0))).unwrap().is_held());
}
