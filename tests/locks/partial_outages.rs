//! A store that fails one kind of request and answers the others.

use std::assert_matches;

use datastore_lock::Error;
use datastore_lock::testing::{Failure, Fault, FaultyStore, MemoryStore, Request};
use tokio::time::{sleep, timeout};

use crate::{LONG, secs, wait_for};

#[tokio::test(start_paused = true)]
async fn a_free_lock_is_not_called_busy_when_only_commits_go_unanswered() {
    for patience in [8.0, 13.0, 21.0, 34.0, 55.0] {
        let store = MemoryStore::new();
        let _holder = store.client().mutex("x").fixed_lease(secs(3.0)).lock().await.unwrap();
        let process = FaultyStore::new(store);
        let mutex = process.client().mutex("x");
        let waiter = tokio::spawn(async move { mutex.lock_timeout(secs(patience)).await });
        sleep(secs(2.0)).await;
        process.inject_with(|request| matches!(request, Request::Commit(_)).then_some(Fault::LoseRequest));
        let result = waiter.await.unwrap();
        assert_matches!(result, Err(Error::Unavailable(_)), "after {patience} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_writer_follows_readers_whose_releases_got_no_answer_or_no_follow_up() {
    for fault in [Fault::LoseReply, Fault::CrashAfter] {
        let store = MemoryStore::new();
        let mut readers = Vec::new();
        for process in [(); 2].map(|()| FaultyStore::new(store.clone())) {
            let guard = process.client().rw_lock("x").read().fixed_lease(secs(3600.0)).lock().await.unwrap();
            readers.push((process, guard));
        }
        let (process, last) = readers.pop().unwrap();
        let writer = wait_for(store.client().mutex("x"));
        sleep(secs(5.0)).await;
        for (process, guard) in [(process, last), readers.remove(0)] {
            let mut fault = Some(fault);
            process.inject_with(move |request| match request {
                Request::Commit([share]) if share.key.name() != Some("x") => fault.take(),
                _ => None,
            });
            tokio::spawn(guard.release());
        }
        let granted = timeout(secs(20.0), writer).await;
        assert!(granted.is_ok(), "{fault:?}: {:?}", store.client().status("x").await);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_has_lost_a_race_still_clears_away_the_share_of_a_dead_client() {
    let store = MemoryStore::new();
    let [holder, dead, live] = [(); 3].map(|()| FaultyStore::new(store.clone()));
    let guard = holder.client().semaphore("x", 1).ttl(LONG).lock().await.unwrap();
    let _dead = wait_for(dead.client().semaphore("x", 1));
    sleep(secs(1.0)).await;
    dead.crash();
    // The first commit releases the record with the share. After a lost race, the share goes alone.
    let mut faults = [Fault::Fail(Failure::Conflict), Fault::CrashAfter].into_iter();
    holder.inject_with(move |request| matches!(request, Request::Commit(_)).then(|| faults.next())?);
    tokio::spawn(guard.release());
    sleep(secs(5.0)).await;

    // Its first try at the record is the insert, and the next two are to tidy.
    let mut refusals = 0..3;
    live.inject_with(move |request| match request {
        Request::Commit(writes) if writes.iter().any(|write| write.key.name() == Some("x")) => {
            refusals.next().map(|_| Fault::Fail(Failure::Conflict))
        }
        _ => None,
    });
    assert!(live.client().semaphore("x", 1).lock_timeout(secs(15.0)).await.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn a_release_behind_a_renewal_that_was_shed_gets_a_try_of_its_own() {
    // Before the renewal's next try is planned, and after.
    for delay in [10.005, 11.0] {
        let process = FaultyStore::new(MemoryStore::new());
        let guard = process.client().mutex("x").lock().await.unwrap();
        process.inject_after(0, Fault::Fail(Failure::Transient));
        sleep(secs(delay)).await;
        guard.release().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_whose_queries_are_denied_stops_trying_to_tidy() {
    let store = MemoryStore::new();
    let _other = store.client().rw_lock("x").read().ttl(LONG).lock().await.unwrap();
    let process = FaultyStore::new(store);
    let guard = process.client().rw_lock("x").read().ttl(secs(5.0)).lock().await.unwrap();
    process
        .inject_with(|request| matches!(request, Request::Scan(_)).then_some(Fault::Fail(Failure::Denied)));
    guard.release().await.unwrap();
    sleep(secs(10.0)).await;
    let requests = process.usage().requests;
    sleep(secs(60.0)).await;
    assert_eq!(process.usage().requests, requests);
}

#[tokio::test(start_paused = true)]
async fn waiters_behind_many_readers_read_little() {
    let store = MemoryStore::new();
    let mut readers = Vec::new();
    for _ in 0..100 {
        readers.push(store.client().rw_lock("x").read().lock().await.unwrap());
        sleep(secs(0.1)).await;
    }
    let process = FaultyStore::new(store);
    let writer = wait_for(process.client().mutex("x"));
    sleep(secs(120.0)).await;
    assert!(!writer.is_finished());
    // It writes its ticket and the mark, and then shows every 5 s that it is alive.
    let usage = process.usage();
    assert!((20..=2 + 120 / 5).contains(&usage.writes), "{usage:?}");
    assert!((120..2 * 120 + 18).contains(&(usage.requests - usage.writes)), "{usage:?}");
}
