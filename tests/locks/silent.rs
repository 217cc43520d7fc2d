//! Waiters and holders that fall silent, for a while or for good.

use std::assert_matches;
use std::time::Duration;

use datastore_lock::testing::{
    Expect, Failure, Fault, FaultyStore, MemoryStore, Request, Store, TimedStore, Timing, Write,
};
use datastore_lock::{Client, Error, Guard, Key, Lock};
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::{LONG, add_points, secs, user, wait_for};

/// How long a writer's ticket can be silent behind readers, and two polls.
const WRITER_IS_MISSED: Duration = Duration::from_secs(9);

fn database() -> TimedStore {
    TimedStore::new(MemoryStore::new(), Timing::REGION, 1)
}

fn read_side(database: &TimedStore) -> Lock {
    database.process().client().rw_lock("x").read()
}

/// A new process that has queued for what `lock` gives.
async fn queued(database: &TimedStore, lock: impl Fn(Client) -> Lock) -> FaultyStore {
    let process = database.process();
    drop(wait_for(lock(process.client())));
    sleep(secs(1.0)).await;
    process
}

async fn long_reader_and_writers(database: &TimedStore, count: usize) -> (Guard, Vec<FaultyStore>) {
    let (reader, mut writers) = (read_side(database).lock().await.unwrap(), Vec::new());
    for _ in 0..count {
        writers.push(queued(database, |client| client.mutex("x").ttl(LONG)).await);
    }
    (reader, writers)
}

#[tokio::test(start_paused = true)]
async fn writers_keep_new_readers_out_only_while_they_are_alive() {
    for count in [1, 6] {
        let database = database();
        let (_reader, writers) = long_reader_and_writers(&database, count).await;
        let second = wait_for(read_side(&database));
        sleep(secs(100.0)).await;
        assert!(!second.is_finished() && read_side(&database).try_lock().await.unwrap().is_none());
        writers.iter().for_each(FaultyStore::crash);
        assert!(timeout(WRITER_IS_MISSED, second).await.unwrap().unwrap().is_held());
    }
}

#[tokio::test(start_paused = true)]
async fn a_single_try_to_read_gets_past_a_dead_writer() {
    let database = database();
    let (_reader, writers) = long_reader_and_writers(&database, 1).await;
    writers[0].crash();
    sleep(WRITER_IS_MISSED).await;
    assert!(timeout(secs(1.0), read_side(&database).try_lock()).await.unwrap().unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_reader_gets_past_a_dead_writer_and_the_dead_readers_behind_that() {
    // After a minimum hold's release, the record has a reader without a share.
    for (dead_readers, is_released) in [(4, false), (1, true)] {
        let database = database();
        let reader = read_side(&database).hold_at_least(LONG).lock().await.unwrap();
        let _reader = (!is_released).then_some(reader);
        let mut dead = vec![queued(&database, |client| client.mutex("x")).await];
        for _ in 0..dead_readers {
            dead.push(queued(&database, |client| client.rw_lock("x").read()).await);
        }
        dead.iter().for_each(FaultyStore::crash);
        let process = database.process();
        drop(
            timeout(WRITER_IS_MISSED + secs(3.0), process.client().rw_lock("x").read().lock())
                .await
                .unwrap()
                .unwrap(),
        );
        assert!(process.usage().requests < 100, "{:?}", process.usage());
    }
}

#[tokio::test(start_paused = true)]
async fn requests_that_keep_failing_do_not_keep_a_dead_waiter_in_the_queue() {
    for (fault, limit) in [(Fault::Fail(Failure::Unanswered), 6.0), (Fault::LoseRequest, 40.0)] {
        let database = database();
        let holder = database.process().client().mutex("x").lock().await.unwrap();
        queued(&database, |client| client.mutex("x")).await.crash();
        let (process, mut requests) = (database.process(), 0);
        let waiter = wait_for(process.client().mutex("x"));
        sleep(secs(5.0)).await;
        process.inject_with(move |_| {
            requests += 1;
            (requests % 4 == 0).then_some(fault)
        });
        drop(holder);
        assert!(timeout(secs(limit), waiter).await.is_ok(), "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn readers_get_past_the_mark_of_a_writer_whose_ticket_has_gone() {
    for is_next_dead in [false, true] {
        let database = database();
        let _reader = read_side(&database).lock().await.unwrap();
        let (writer, (ticket, written)) = (database.process(), tokio::sync::watch::channel(None::<Key>));
        writer.inject_with(move |request| {
            if let Request::Commit([write]) = request
                && write.key.parent().is_some()
            {
                ticket.send_replace(Some(write.key.clone()));
            }
            None
        });
        drop(wait_for(writer.client().mutex("x")));
        sleep(secs(1.0)).await;
        let next = queued(&database, |client| client.rw_lock("x").read()).await;
        writer.crash();
        is_next_dead.then(|| next.crash());
        // As a TTL policy would.
        let key = written.borrow().clone().unwrap();
        database.process().commit(vec![Write { key, expect: Expect::Any, entity: None }]).await.unwrap();

        drop(timeout(secs(5.0), read_side(&database).lock()).await.unwrap().unwrap());
        sleep(secs(1.0)).await;
        let status = database.process().client().status("x").await.unwrap();
        assert!(status.waiters.is_empty(), "{status:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_keep_their_order_through_an_outage_that_outlasts_the_holder() {
    for (seed, fault) in (0..).zip([Fault::LoseRequest, Fault::Fail(Failure::Unanswered)].repeat(8)) {
        let database = TimedStore::new(MemoryStore::new(), Timing::REGION, seed);
        let (processes, mut waiters) = ([(); 5].map(|()| database.process()), Vec::new());
        let _holder = processes[0].client().mutex("x").lock().await.unwrap();
        for process in &processes[1..] {
            waiters.push(wait_for(process.client().mutex("x")));
            sleep(secs(1.0)).await;
        }
        processes.iter().for_each(|process| process.inject_with(move |_| Some(fault)));
        sleep(secs(60.0 + seed as f64)).await;
        processes.iter().for_each(|process| process.inject_with(|_| None));
        for (rank, waiter) in waiters.into_iter().enumerate() {
            assert!(timeout(secs(15.0), waiter).await.is_ok(), "waiter {rank} with seed {seed}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_permit_that_is_left_behind_is_free_when_its_shortened_lease_ends() {
    for first_lease in [secs(2.0), LONG] {
        let (database, permit) = (database(), |process: &FaultyStore| process.client().semaphore("x", 2));
        let process = database.process();
        let client = process.client();
        let guard = client.semaphore("x", 2).fixed_lease(first_lease).lock().await.unwrap();
        guard.extend(LONG).await.unwrap();
        // These change the record, so the shorter lease loses its race for that.
        let _other = permit(&database.process()).lock().await.unwrap();
        let waiter = wait_for(permit(&database.process()));
        sleep(secs(4.0)).await;
        guard.extend(secs(5.0)).await.unwrap();
        guard.detach().await.unwrap();
        client.shutdown().await;
        process.crash();
        assert!(timeout(secs(6.0), waiter).await.unwrap().unwrap().is_held());
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_is_shortened_beside_a_write_of_the_record_ends_on_time() {
    let database = database();
    let process = database.process();
    let read = process.client().rw_lock("x").read().ttl(LONG);
    let (leaving, staying) = (read.lock().await.unwrap(), read.lock().await.unwrap());
    database.block(user(), secs(1.0));
    let shorten = async {
        sleep(secs(0.3)).await;
        staying.extend(secs(5.0)).await
    };
    let (committed, shortened) =
        tokio::join!(leaving.transact(async |tx| add_points(tx, &user(), 1).await), shorten);
    committed.and(shortened).unwrap();
    sleep(secs(1.0)).await;
    process.crash();
    drop(database.process().client().mutex("x").lock_timeout(secs(7.0)).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_wait_gives_a_silent_waiter_no_more_time_after_an_outage() {
    let database = database();
    let (process, permit) = (database.process(), |client: Client| client.semaphore("x", 3));
    let own = permit(process.client());
    let _kept = own.lock().await.unwrap();
    let others = try_join_all([(); 2].map(|()| permit(database.process().client()).lock())).await.unwrap();
    queued(&database, permit).await.crash();
    process.inject_with(|_| Some(Fault::Fail(Failure::Unanswered)));
    sleep(secs(20.0)).await;
    process.inject_with(|_| None);
    drop(others);
    sleep(secs(1.0)).await;
    assert!(timeout(secs(3.0), own.try_lock()).await.unwrap().unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_single_try_does_not_pass_a_waiter_that_the_same_outage_has_hit() {
    let database = database();
    let holder = database.process().client().mutex("x").lock().await.unwrap();
    let (waiter, trying) = (queued(&database, |client| client.mutex("x")).await, database.process());
    let client = trying.client();
    client.status("x").await.unwrap();
    sleep(secs(5.0)).await;
    for (process, length) in [(&waiter, 5.0), (&trying, 3.0)] {
        let mended = Instant::now() + secs(length);
        process.inject_with(move |_| (Instant::now() < mended).then_some(Fault::Fail(Failure::Unsent)));
    }
    drop(holder);
    assert!(client.mutex("x").try_lock().await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn an_outage_that_begins_with_a_waiters_ticket_is_not_reported_as_busy() {
    let database = database();
    let _holder = database.process().client().mutex("x").lock().await.unwrap();
    let (process, mut requests) = (database.process(), 0);
    // The refused insert and the read get through.
    process.inject_with(move |_| {
        requests += 1;
        (requests > 2).then_some(Fault::LoseRequest)
    });
    assert_matches!(process.client().mutex("x").lock_timeout(secs(4.0)).await, Err(Error::Unavailable(_)));
}

#[tokio::test(start_paused = true)]
async fn work_that_ended_in_time_succeeds_if_the_lease_runs_out_before_its_release_gets_through() {
    let database = database();
    let process = database.process();
    let guard = process.client().mutex("x").ttl(secs(3.0)).lock().await.unwrap();
    let successor = wait_for(database.process().client().mutex("x"));
    sleep(secs(0.5)).await;
    let mended = Instant::now() + secs(4.0);
    process.inject_with(move |_| (Instant::now() < mended).then_some(Fault::LoseRequest));
    guard.run(async |_| Ok::<_, Error>(())).await.unwrap();
    assert!(successor.is_finished());
}
